"""The entry point, which vLLM loads in each of its processes, and the two quantization configs.

Whatever may fail in another vLLM is either imported at the top, where vLLM logs a failure and goes on without
the plug-in, or runs only once a user has chosen it. The kernels are not imported before then.
"""

from collections import Counter
from typing import Any, ClassVar, Self

import torch
import vllm
from vllm.model_executor.layers.quantization import register_quantization_config
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig, QuantizeMethodBase

from gates.serving import BF16, LOSSLESS, VLLM_SERIES

FIRST_CAPABILITY = 80


class Bf16Config(QuantizationConfig):
    name: ClassVar[str] = BF16
    format: ClassVar[str] = "bf16"

    def __init__(self) -> None:
        super().__init__()
        if not vllm.__version__.startswith(f"{VLLM_SERIES}."):
            raise ValueError(
                f"--quantization {self.name} needs vLLM {VLLM_SERIES}, and this is {vllm.__version__}. "
                f"Install 'vllm=={VLLM_SERIES}.*', or remove the option."
            )
        self.packed = 0
        self.kept: Counter[str] = Counter()
        """The layers that keep vLLM's own method, by their class."""

    def get_name(self) -> str:
        return self.name

    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        return [torch.bfloat16]

    @classmethod
    def get_min_capability(cls) -> int:
        return FIRST_CAPABILITY

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        return cls()

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> QuantizeMethodBase | None:
        from gates.serving.layers import method_for

        return method_for(layer, self)


class LosslessConfig(Bf16Config):
    name = LOSSLESS
    format = "lossless12"


def register() -> None:
    for config in (Bf16Config, LosslessConfig):
        register_quantization_config(config.name)(config)
