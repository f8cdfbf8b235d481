"""What every source of weights offers. Opening one checks it, but reads no weights."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from gates.checkpoint.quant_config import QuantConfig
from gates.checkpoint.serving import Serving
from gates.checkpoint.spec import ModelSpec, Site
from gates.formats.base import Weight
from gates.results.artifact import ArtifactDifference
from gates.settings.policy import ROLES

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


class Model(ABC):
    """What a run must know of a model, whichever engine runs it."""

    name: str
    """The hub id, path or preset, as the user gave it."""
    vocab_size: int
    layer_count: int
    context: int
    """The most positions that the model was made for."""
    end_tokens: frozenset[int]
    random: bool = False
    notes: tuple[str, ...] = ()
    """Sentences that a report puts beside the verdict."""
    fingerprint: Callable[[], str]
    """A hash of all weights and of the config, computed once."""
    tokenizer: Callable[[], "PreTrainedTokenizerBase | None"]
    """Loaded once. None where the model comes without one."""
    serving_issues: tuple[ArtifactDifference, ...] = ()
    """The ways in which a server would run it differently. A candidate's go to the artifact check."""
    spec: ModelSpec | None = None
    """None unless the project's own decoder can run it."""
    quant_config: QuantConfig = QuantConfig()
    """Its matrices' stored formats, and the schemes of their inputs and of its cache."""

    @property
    def sites(self) -> list[Site]:
        """The matrices of its layers that a policy can name."""
        return [(role, layer) for layer in range(self.layer_count) for role in ROLES]

    def vocabulary(self) -> dict[str, int]:
        """Token -> id. Empty where the model comes without a tokenizer."""
        tokenizer = self.tokenizer()
        return {} if tokenizer is None else tokenizer.get_vocab()

    def serving(self) -> Serving | None:
        """None for a model without files."""
        return None

    def tokenizer_fingerprint(self) -> str | None:
        """A hash of the files that `fingerprint` leaves out, where there are such."""
        return None

    def rest_fingerprint(self) -> str | None:
        """A hash of the weights that no text runs, such as a vision tower's, where there are such."""
        return None

    def config_differences(self, other: "Model") -> Iterator[str]:
        """Differences from the config of `other` that `spec` does not show."""
        return iter(())


class Checkpoint(Model):
    """A model of a family that the project's own decoder runs. Tensors go by their Hugging Face names.

    Both readers raise `InputError` on a value that is not finite.
    """

    spec: ModelSpec
    stored_bits: Mapping[str, float]
    """By module, the bits a weight as `matrix` returns it, for estimates of memory. A tied head has none."""

    @property
    def sites(self) -> list[Site]:
        return self.spec.sites()

    @abstractmethod
    def matrix(self, module: str, device: torch.device) -> Weight:
        """The weight of a module such as `model.layers.0.mlp.up_proj`, in the format it is stored in."""

    def encoded(self, module: str, device: torch.device) -> Weight:
        """`matrix`, with `Encoded` in place of `Dequantized` where torch can decode its codes."""
        return self.matrix(module, device)

    def encoded_bits(self, module: str) -> float:
        """The bits a weight of `encoded`, for estimates of memory."""
        return self.stored_bits[module]

    @abstractmethod
    def vector(self, name: str, device: torch.device) -> Tensor:
        """A norm's weight or a bias, such as `model.norm.weight`, in fp32."""


def _count(labels: Iterable[str]) -> str:
    return ", ".join(f"{count} in {label}" for label, count in Counter(labels).most_common())


def storage_notes(
    source: str, *, rounded: Iterable[str] = (), kept: Iterable[str] = (), dequantized: Iterable[str] = ()
) -> Iterator[str]:
    """Notes on how a checkpoint's matrices run. Each argument lists a stored format for each matrix."""
    if text := _count(rounded):
        yield f"{source}: matrices are rounded to bf16 ({text})."
    if text := _count(kept):
        yield f"{source}: stored codes and scales ({text}) are kept where no policy changes them."
    if text := _count(dequantized):
        yield (
            f"{source}: matrices run dequantized to bf16 ({text}), so in the gates engine their speed and "
            "memory are bf16's."
        )
