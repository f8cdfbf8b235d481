"""How far the worst row of a healthy quantized embedding lies from those that the large suite reaches."""

import argparse

import gguf
import torch

from gates.checkpoint import open_checkpoint
from gates.checkpoint.spec import EMBEDDING
from gates.config.app import App
from gates.modes.gate.differences.token_rows import FAR, wrong_rows
from gates.prompts import encode_prompts

TYPES = ("Q8_0", "Q5_0", "Q4_0")


def main() -> None:
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("models", nargs="+", metavar="MODEL")
    for path in arguments.parse_args().models:
        settings = App().plan([f"model.path={path}", "prompts=large"], multirun=False).tasks[0].settings
        model = open_checkpoint(settings.model)
        reached = torch.tensor(
            sorted({t for each in encode_prompts(settings.prompts, model, 1) for t in each.tokens})
        )
        rows = model.matrix(EMBEDDING, torch.device("cpu")).dequantize()
        norms = rows.norm(dim=1)
        for name in TYPES:
            kind = gguf.GGMLQuantizationType[name]
            rounded = torch.from_numpy(gguf.dequantize(gguf.quantize(rows.numpy(), kind), kind))
            errors = (rounded - rows).norm(dim=1) / norms.clamp(min=norms.median())
            print(
                f"{path} {name}: the worst row is off by {errors.max():.1%}, or "
                f"{errors.max() / errors[reached].quantile(0.9):.2f} times the usual error (limit {FAR}); "
                f"{int(wrong_rows(rows, rounded, reached).sum())} rows raise an alarm"
            )


if __name__ == "__main__":
    main()
