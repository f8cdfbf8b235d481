"""The backends by name. Each is imported when a side first asks for it."""

from pkgutil import resolve_name

from gates.checkpoint.architecture import UnsupportedModel
from gates.checkpoint.base import Model
from gates.common.errors import require_one_of
from gates.engines.protocols import Backend
from gates.settings.model import ModelSettings

BACKENDS = {
    "gates": "gates.engines.native.backend:NativeBackend",
    "transformers": "gates.engines.transformers.backend:TransformersBackend",
}
"""Those that `model.engine` chooses from."""
REMOTE = "gates.engines.server.backend:ServerBackend"
TEXT = "gates.engines.text.backend:TextBackend"


def make_backend(name: str, remote: bool = False) -> Backend:
    return resolve_name(REMOTE if remote else BACKENDS[name])()


def text_backend() -> Backend:
    return resolve_name(TEXT)()


def open_model(settings: ModelSettings, remote: bool = False) -> tuple[str, Backend, Model]:
    """The engine's name, its backend, and the model. `auto` takes transformers where only that runs it."""
    require_one_of("model.engine", settings.engine, ("auto", *BACKENDS))
    engine = "gates" if settings.engine == "auto" else settings.engine
    backend = make_backend(engine, remote)
    try:
        return engine, backend, backend.open(settings)
    except UnsupportedModel:
        if settings.engine != "auto":
            raise
        backend = make_backend("transformers")
        model = backend.open(settings)
        model.notes += (f"The gates engine does not run {model.name}, so transformers ran it, in fp32.",)
        return "transformers", backend, model
