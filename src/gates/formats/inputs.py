"""How a matrix's input is rounded before the product. A row's codes depend on that row alone."""

from dataclasses import dataclass

import torch
from torch import Tensor

from gates.formats.base import BLOCK, E4M3_MAX, block_amax, scale_for, spread, to_e4m3
from gates.formats.nvfp4 import E2M1_MAX, GROUP

INT8_MAX = 127.0
SMALLEST_TOKEN_SCALE = 1 / (E4M3_MAX * 512)
SMALLEST_GROUP_AMAX = 1e-10


@dataclass(frozen=True)
class InputScheme:
    name: str = "bf16"
    """`bf16`; vLLM's `fp8_token`, `fp8_group`, `fp8_static`, `int8_token`, `int8_static` and `nvfp4`; or
    ggml's `q8_0` and `q8_k`."""
    scale: float | None = None
    """The checkpoint's, as a multiplier. Without one, `nvfp4` takes its global scale from each row."""
    group: int = BLOCK
    """The columns that share a scale, in a scheme that is `grouped`."""

    @property
    def grouped(self) -> bool:
        """Whether a row has a scale for each group of columns, and not one for all."""
        return self.name in ("fp8_group", "q8_0", "q8_k")

    def quantize(self, x: Tensor, stored: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """[rows, in] -> codes that are exact in bf16, and fp32 scales: [rows, groups] or [rows, 1].

        `stored` [rows, 1] stands for `scale` where the rows go to different experts.
        """
        x = x.bfloat16().float()
        if self.name == "fp8_group":
            scales = scale_for(block_amax(x, self.group).clamp(min=SMALLEST_GROUP_AMAX), E4M3_MAX)
            return to_e4m3(x / spread(scales, x.shape[1], self.group)).bfloat16(), scales
        if self.grouped:
            scales = scale_for(block_amax(x, self.group), INT8_MAX)
            codes = (x / spread(scales, x.shape[1], self.group)).round().bfloat16()
            # A Q8_0 block stores its scale in fp16, after the codes are chosen.
            return codes, scales.half().float() if self.name == "q8_0" else scales
        scales = self._row_scales(x) if stored is None else stored
        if self.name == "nvfp4":
            codes = _nvfp4_codes(x, scales)
        elif self.name.startswith("int8"):
            codes = (x / scales).round().clamp(-INT8_MAX - 1, INT8_MAX)
        else:
            codes = to_e4m3(x / scales)
        return codes.bfloat16(), scales

    def round(self, x: Tensor) -> Tensor:
        """[..., in] -> the fp32 values that its codes stand for. `bf16` gives `x` itself."""
        if self == UNROUNDED:
            return x
        codes, scales = self.quantize(x.reshape(-1, x.shape[-1]))
        steps = spread(scales, x.shape[-1], self.group) if self.grouped else scales
        return (codes.float() * steps).view(x.shape)

    def _row_scales(self, x: Tensor) -> Tensor:
        if self.scale is not None:
            return x.new_full((len(x), 1), self.scale)
        amax = x.abs().amax(1, keepdim=True)
        if self.name == "fp8_token":
            return scale_for(amax, E4M3_MAX).clamp(min=SMALLEST_TOKEN_SCALE)
        return scale_for(amax, {"int8_token": INT8_MAX, "nvfp4": E2M1_MAX * E4M3_MAX}[self.name])


UNROUNDED = InputScheme()
Q8_0, Q8_K = InputScheme("q8_0", group=32), InputScheme("q8_k", group=256)


def _nvfp4_codes(x: Tensor, scales: Tensor) -> Tensor:
    """Each E2M1 value times its group's E4M3 scale: 6 significant bits."""
    groups = spread(to_e4m3(block_amax(x, GROUP) / (E2M1_MAX * scales)).float(), x.shape[1], GROUP)
    values = torch.where(groups == 0, 0.0, x / (groups * scales)).clamp(-E2M1_MAX, E2M1_MAX)
    spacing = torch.where(values.abs() < 2, 0.5, torch.where(values.abs() < 4, 1.0, 2.0))
    return (values / spacing).round() * spacing * groups
