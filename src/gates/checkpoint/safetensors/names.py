"""The decoder's name of each module and vector -> the name under which a folder stores it."""

from collections import Counter
from collections.abc import Collection

from gates.checkpoint.architecture import matrix_shapes
from gates.checkpoint.families import FAMILIES
from gates.checkpoint.safetensors.fused import RowRange
from gates.checkpoint.safetensors.layouts import CODES
from gates.checkpoint.spec import EMBEDDING, HEAD, ModelSpec

_BODY = "model."
_WRAPPED_BODY = "model.language_model."
_OLD_WRAPPER = "language_model."


class Names:
    """`tensors` are a folder's, unstacked. A module that is not among them gets the name that vLLM loads."""

    def __init__(self, family: str, tensors: Collection[str] = (), wrapped: bool = False) -> None:
        self.family, self._tensors, self._wrapped = FAMILIES[family], tensors, wrapped
        self._old = any(name.startswith(f"{_OLD_WRAPPER}{EMBEDDING}.") for name in tensors)

    def module(self, module: str) -> str:
        options = [self._on_disk(name) for name in self.family.spellings(module)]
        stored = (name for name in options if any(f"{name}.{part}" in self._tensors for part in CODES))
        return next(stored, options[0])

    def vector(self, name: str) -> str:
        return self._on_disk(self.family.spellings(name)[0])

    def row_ranges(self, spec: ModelSpec) -> dict[str, RowRange]:
        """Where each of the decoder's matrices is stored."""
        shapes, rows, found = matrix_shapes(spec), Counter[str](), {}
        for module, (count, _) in shapes.items():
            stored = self.module(module)
            found[module] = stored, rows[stored]
            rows[stored] += count
        return {
            module: RowRange(stored, (rows[stored], shapes[module][1]), start, start + shapes[module][0])
            for module, (stored, start) in found.items()
        }

    def aliases(self, module: str) -> list[str]:
        """The names that transformers and vLLM may give the module. A quantization config may use any."""
        leaves = {name.rpartition(".")[2] for name in (module, self.module(module))}
        return [
            self._in_wrapper(name)
            for name in self.family.spellings(module)
            if name.rpartition(".")[2] in leaves
        ]

    def _on_disk(self, name: str) -> str:
        return _OLD_WRAPPER + name if self._wrapped and self._old else self._in_wrapper(name)

    def _in_wrapper(self, name: str) -> str:
        return (
            _WRAPPED_BODY + name.removeprefix(_BODY) if self._wrapped and not name.startswith(HEAD) else name
        )
