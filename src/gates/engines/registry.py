"""The backends by name. Each is imported when a side first asks for it."""

from pkgutil import resolve_name

from gates.common.errors import require_one_of
from gates.engines.protocols import Backend

BACKENDS = {
    "gates": "gates.engines.native.backend:NativeBackend",
    "transformers": "gates.engines.transformers.backend:TransformersBackend",
}
"""Those that `model.engine` chooses from."""
REMOTE = "gates.engines.server.backend:ServerBackend"


def make_backend(name: str, remote: bool = False) -> Backend:
    require_one_of("model.engine", name, BACKENDS)
    return resolve_name(REMOTE if remote else BACKENDS[name])()
