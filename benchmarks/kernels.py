"""The decode linear kernel against cuBLAS in bf16, and the certified head against the bf16 head."""

from collections.abc import Callable, Sequence
from functools import partial

import pandas as pd
import torch
from torch import Tensor

from benchmarks.common import gpu, markdown, parser, save
from benchmarks.own_engine import median_seconds
from gates.engines.native.heads import make_head, score_slack
from gates.engines.native.session import GraphPool
from gates.formats.registry import BUILT_IN, find_format
from gates.kernels import ops
from gates.kernels.linear import PackedMatrix

WEIGHTS = {"qkv": (6144, 4096), "attn_out": (4096, 4096), "gate_up": (28672, 4096), "down": (4096, 14336)}
HEAD = (128256, 4096)
BATCHES = (1, 8, 32, 64, 128, 256)
HEAD_BATCHES = (1, 8, 32)
ROTATED_WEIGHTS = 1 << 29  # even at 4.5 bits, six times an H100's L2
SURVIVORS = (2, 137)  # the median and the most on SmolLM2-135M


def microseconds(calls: Sequence[Callable[[], object]], device: torch.device) -> float:
    """For each call, with all of them in one CUDA graph."""

    def work() -> None:
        for call in calls:
            call()

    work()
    graph, _ = GraphPool(device).capture(work)
    return median_seconds(graph.replay, repeats=9) / len(calls) * 1e6


def _random(rows: int, columns: int, device: torch.device) -> Tensor:
    return torch.randn(rows, columns, dtype=torch.bfloat16, device=device)


def _packed(format: str, weight: Tensor) -> PackedMatrix:
    return PackedMatrix([find_format(format).quantize_slabs(weight)])


def linear_table(device: torch.device) -> pd.DataFrame:
    lines = []
    for role, (out, columns) in WEIGHTS.items():
        weights = [
            0.02 * _random(out, columns, device) for _ in range(-(-ROTATED_WEIGHTS // (out * columns)))
        ]
        packed = {format: [_packed(format, weight) for weight in weights] for format in BUILT_IN}
        for rows in BATCHES:
            x = _random(rows, columns, device)
            cublas = microseconds([partial(torch.mm, x, weight.T) for weight in weights], device)
            line = {"Weight": f"{role} {out}×{columns}", "Batch": rows, "cuBLAS": f"{cublas:.1f} µs"}
            for format, matrices in packed.items():
                own = microseconds([partial(matrix.multiply, x) for matrix in matrices], device)
                line[format] = f"{cublas / own:.2f}×"
            lines.append(line)
    return pd.DataFrame(lines)


def head_table(device: torch.device) -> pd.DataFrame:
    """Random rows have no clear winner, so each input gets its own close contenders, at scattered ids."""
    lines = []
    for rows in HEAD_BATCHES:
        for survivors in SURVIVORS:
            weight, x = 0.02 * _random(*HEAD, device), _random(rows, HEAD[1], device)
            weight[torch.randperm(HEAD[0], device=device)[: rows * survivors].view(survivors, rows)] = (
                0.004 * x
            )
            approximate, exact = _packed("block_fp8", weight), _packed("bf16", weight)
            head = make_head("certified_fp8", (approximate, exact), partial(score_slack, weight), ops)
            rescored = (head(x) != approximate.multiply(x)).sum().item() / rows
            plain, certified = (
                microseconds([partial(call, x)] * 4, device) for call in (exact.multiply, head)
            )
            timings = {"bf16": f"{plain:.0f} µs", "certified_fp8": f"{certified:.0f} µs"}
            lines.append(
                {
                    "Batch": rows,
                    "Survivors a row": f"{rescored:.0f}",
                    **timings,
                    "Speed-up": f"{plain / certified:.2f}×",
                }
            )
    return pd.DataFrame(lines)


def main() -> None:
    folder, device = parser(__doc__).parse_args().out, gpu()
    torch.manual_seed(0)
    text = f"{markdown(linear_table(device))}\n{markdown(head_table(device))}"
    save(text, folder / "kernels.md")
    print(text)


if __name__ == "__main__":
    main()
