"""Users' own formats: the public base class, and the `Weight` that runs one from an fp32 copy."""

import ast
import inspect
import logging
import math
import sys
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, Self

import torch
from hydra.utils import get_class
from torch import Tensor

from gates.common.errors import InputError
from gates.common.hashing import digest, file_digest
from gates.formats.base import Weight, matrix_shape
from gates.formats.registry import FOUR_BIT_ERROR, FP8_ERROR


class Format(ABC):
    """A weight format of your own. It is built without arguments, and anew for each call."""

    bits: ClassVar[float]
    """Per weight, scales included."""
    error: ClassVar[float | None] = None
    """The most relative L2 that its rounding gives one product. By default `bits` decides."""

    @abstractmethod
    def quantize(self, weight: Tensor) -> dict[str, Tensor]:
        """All that is stored of a whole [out, in] fp32 matrix. These tensors' bytes are its size."""

    @abstractmethod
    def dequantize(self, stored: dict[str, Tensor], shape: tuple[int, int]) -> Tensor:
        """The matrix that `stored` stands for, in any float type."""


@dataclass(frozen=True, eq=False)
class Plugged(Weight):
    """A matrix that has been through a user's format. `plug` makes a subclass for each."""

    has_kernel = False
    definition: ClassVar[type[Format]]

    values: Tensor  # [out, in] fp32
    stored_bytes: int

    @classmethod
    def quantize(cls, weight: Tensor) -> Self:
        shape = matrix_shape(weight)
        # A copy, which the user's code may write to: the baseline holds the original.
        stored = cls.definition().quantize(weight.to(torch.float32, copy=True))
        if not isinstance(stored, dict) or not all(isinstance(each, Tensor) for each in stored.values()):
            raise InputError(f"quantize of the format {cls.name} must return a dict of tensors. Correct it.")
        stored_bytes = sum(each.nbytes for each in stored.values())
        values = cls.definition().dequantize(stored, shape)
        if not isinstance(values, Tensor) or values.shape != shape or not values.is_floating_point():
            found = f"{list(values.shape)} {values.dtype}" if isinstance(values, Tensor) else type(values)
            raise InputError(
                f"dequantize of the format {cls.name} returned {found}. Make it return floats of the "
                f"matrix's shape, {list(shape)}, without any padding."
            )
        values = values.detach().to(weight.device, torch.float32)
        if not values.isfinite().all():
            raise InputError(
                f"dequantize of the format {cls.name} returned a NaN or an infinity. Look for a scale of 0, "
                "as a group of zeros has, or a cast that overflows."
            )
        return cls(values, stored_bytes)

    @classmethod
    def quantize_slabs(cls, weight: Tensor) -> list[Self]:
        """One slab, since a scale may span all rows."""
        return [cls.quantize(weight)]

    def dequantize(self) -> Tensor:
        return self.values

    @property
    def nbytes(self) -> int:
        return self.stored_bytes


def plug(name: str, path: str, setting: str) -> type[Plugged]:
    """The format at an import path, under the name that `setting` gives it."""
    log = logging.getLogger("hydra.utils")  # it would print the error too, without a remedy
    was_disabled, log.disabled = log.disabled, True
    try:
        definition = get_class(path)
    except (ImportError, ValueError) as error:
        raise InputError(
            f"{setting}={name} cannot be imported: {error.__cause__ or error}. Give the path as "
            "module.Class, and install the module or put its folder on PYTHONPATH."
        ) from error
    finally:
        log.disabled = was_disabled
    complete = issubclass(definition, Format) and not inspect.isabstract(definition)
    bits, limit = getattr(definition, "bits", None), getattr(definition, "error", None)
    if not (complete and isinstance(bits, int | float) and 0 < bits < math.inf):
        raise InputError(
            f"{setting}={name} is not a format. Make it a subclass of gates.Format with quantize, "
            "dequantize and a number of bits above 0."
        )
    if not isinstance(limit, int | float | None):
        raise InputError(f"{setting}={name} has an `error` that is no number. Correct it, or remove it.")
    facts = {
        "name": name,
        "bits": bits,
        "error": limit or (FP8_ERROR if bits >= 8 else FOUR_BIT_ERROR),
        "definition": definition,
        "source_digest": digest([path, sorted(map(file_digest, _source_files(definition)))]),
    }
    return type(definition.__name__, (Plugged,), facts)


def _source_files(definition: type) -> set[Path]:
    """The packages of the class and of its bases. A lone module brings the neighbours that it imports."""
    places: list[Path] = []
    for base in set(definition.__mro__) - set(Format.__mro__):
        top = sys.modules[base.__module__.partition(".")[0]]
        if not hasattr(top, "__file__"):
            raise InputError(f"The format {definition.__name__} has no source file. Move it into a module.")
        places += map(Path, getattr(top, "__path__", [top.__file__]))
    files: set[Path] = set()
    while places:
        if (place := places.pop()).is_dir():
            files.update(place.rglob("*.py"))
        elif place.is_file() and place not in files:
            files.add(place)
            places += [place.with_name(name + end) for name in _imports(place) for end in ("", ".py")]
    return files


def _imports(file: Path) -> set[str]:
    """The top-level names."""
    nodes = list(ast.walk(ast.parse(file.read_bytes()))) if file.suffix == ".py" else []
    names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    names += [node.module for node in nodes if isinstance(node, ast.ImportFrom) and node.module]
    return {name.partition(".")[0] for name in names}
