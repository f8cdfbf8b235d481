"""What every maker's config is parsed into."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from gates.checkpoint.safetensors.layouts import Layout, Plain
from gates.checkpoint.safetensors.schemes import Cache, Foreign, Inputs
from gates.checkpoint.tensors import TensorHeader


@dataclass(frozen=True)
class Quantization:
    maker: str | None = None
    """None where no weight is declared quantized."""
    layouts: Callable[[str], tuple[Layout, ...]] = lambda module: (Plain(),)
    """The layouts that a module may have. The first whose tensors are all there is taken."""
    inputs: Callable[[str, Layout], Inputs | Foreign] = lambda module, layout: Inputs()
    cache: Cache | Foreign | None = None
    zero_biases: bool = False
    """Its maker may store a bias of zeros for a matrix that has none."""
    ignores: Callable[[str], bool] = lambda module: False
    """Whether the config says outright that a module is left plain."""

    def layout_of(self, module: str, stored: Mapping[str, TensorHeader]) -> Layout:
        """Where none fits, the one to name in the refusal."""
        layouts = self.layouts(module)
        return next((layout for layout in layouts if _fits(layout, module, stored)), layouts[0])

    def demands_codes(self, names: Sequence[str]) -> bool:
        """Whether the config leaves a module of these names no way to be plain."""
        return not any(map(self.ignores, names)) and any(Plain() not in self.layouts(name) for name in names)

    def by_names(self, names: Mapping[str, Sequence[str]], stored: Mapping[str, TensorHeader]) -> Self:
        """For the modules in `names`, of which a config may use any. A module without a name is plain."""
        schemes = {module: self._scheme(module, each, stored) for module, each in names.items()}
        return replace(
            self, layouts=lambda module: schemes[module][:1], inputs=lambda module, layout: schemes[module][1]
        )

    def _scheme(
        self, module: str, names: Sequence[str], stored: Mapping[str, TensorHeader]
    ) -> tuple[Layout, Inputs | Foreign]:
        if not names or any(map(self.ignores, names)):
            return Plain(), Inputs()
        declaring = [name for name in names if self.layouts(name)[0] != Plain()] or names[:1]
        options = [(layout, name) for name in declaring for layout in self.layouts(name)]
        layout, name = next((each for each in options if _fits(each[0], module, stored)), options[0])
        return layout, self.inputs(name, layout)


def _fits(layout: Layout, module: str, stored: Mapping[str, TensorHeader]) -> bool:
    return all(
        (entry := stored.get(f"{module}.{part}")) and entry.dtype in expected.dtypes
        for part, expected in layout.tensors((1, 1)).items()
    )


class Unsupported(Exception):
    """Holds the setting, as `key=value`."""


def tile_size(value: Any, key: str) -> tuple[int, int]:
    sizes = value.split("x") if isinstance(value, str) else value  # compressed-tensors once wrote "128x128".
    if not isinstance(sizes, list) or len(sizes) != 2 or min(map(int, sizes)) < 1:
        raise ValueError(f"{key}={value} is not two positive sizes")
    return int(sizes[0]), int(sizes[1])


def group_size(value: Any) -> int | None:
    """None for a whole row."""
    if type(value) is not int or not (value > 0 or value == -1):
        raise ValueError(f"group_size={value} is neither a positive size nor -1")
    return None if value == -1 else value


def code_width(value: Any, method: str, widths: tuple[int, ...] = (4, 8)) -> int:
    if value not in widths:
        raise Unsupported(f"quant_method={method} and bits={value}")
    return int(value)
