"""Wall time and GPU memory of whole `python -m gates` runs, and how they grow with the work.

Each run is a new process with no cached baseline. Memory is all that the driver gave it, polled from outside.
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pandas as pd
import torch

from benchmarks.common import CONF, gpu, markdown, parser, read_yaml, save, shipped_policies
from gates.checkpoint import open_checkpoint
from gates.engines.native import memory
from gates.settings.model import ModelSettings
from gates.settings.policy import Policy

POLICY = "lossless"
BATCH = 16
RUNS = [  # model, prompts, new tokens
    ("random_llama_8b", 64, 128),
    ("random_llama_1b", 64, 128),
    ("random_llama_1b", 640, 128),
    ("random_llama_1b", 64, 1280),
]
GB = 1e9


def _watch(command: list[str], device: torch.device) -> tuple[float, int]:
    """Its seconds, and the most memory that it took."""
    free = least = torch.cuda.mem_get_info(device)[0]
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            least = min(least, torch.cuda.mem_get_info(device)[0])
            time.sleep(0.02)
    if process.returncode:
        raise SystemExit(f"{' '.join(command)} exited with {process.returncode}.")
    return time.perf_counter() - start, free - least


def measure(model: str, prompts: int, tokens: int, folder: Path, device: torch.device) -> dict[str, object]:
    suite = read_yaml(CONF / "prompts/large.yaml")["texts"]
    texts = [f"{index // len(suite)}. {suite[index % len(suite)]}" for index in range(prompts)]
    (folder / "prompts.json").write_text(json.dumps(texts))
    overrides = {
        "model": model,
        "policy": POLICY,
        "prompts.file": folder / "prompts.json",
        "generation.max_new_tokens": tokens,
        "generation.batch_size": BATCH,
        "gate.cache_baseline": "false",
        "hydra.run.dir": folder / "run",
    }
    print(f"{model}: {prompts} × {tokens}", flush=True)
    seconds, peak = _watch(
        [sys.executable, "-m", "gates", *(f"{k}={v}" for k, v in overrides.items())], device
    )
    result = json.loads((folder / "run/result.json").read_text())
    lengths = sorted(len(prompt["prompt_tokens"]) + tokens for prompt in result["prompts"])[-BATCH:]
    checkpoint = open_checkpoint(ModelSettings(**read_yaml(CONF / f"model/{model}.yaml")))
    needed = memory.weight_bytes(checkpoint, [Policy(), shipped_policies()[POLICY]], device)
    needed += memory.cache_bytes(checkpoint.spec, lengths, device)
    return {
        "Model": f"`{model}`",
        "Prompts × tokens": f"{prompts} × {tokens:,}",
        "Wall time": f"{seconds:.0f} s",
        "In `result.json`": f"{result['seconds']:.0f} s",
        "Peak memory": f"{peak / GB:.1f} GB",
        "Weights and cache": f"{needed / GB:.1f} GB",
    }


def main() -> None:
    out, device = parser(__doc__).parse_args().out, gpu()
    with tempfile.TemporaryDirectory() as folder:
        for model in dict.fromkeys(model for model, _, _ in RUNS):  # so that every kernel is compiled
            measure(model, BATCH, 4, Path(folder), device)
        rows = []
        for run in RUNS:
            rows.append(measure(*run, Path(folder), device))
            save(markdown(pd.DataFrame(rows)), out / "verdict.md")
    print(markdown(pd.DataFrame(rows)))


if __name__ == "__main__":
    main()
