"""Wall time and GPU memory of whole `python -m gates` runs, and how they grow with the work.

Each run is a new process with no cached baseline. Memory is all that the driver gave it, polled from outside.
"""

import json
import os
import random
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import pandas as pd
import torch

from benchmarks.common import CONF, gpu, markdown, parser, read_yaml, save
from gates.checkpoint import open_checkpoint
from gates.settings.model import ModelSettings

COMMAND = ["policy=lossless", "prompts=large", "gate=quality", "gate.cache_baseline=false"]
WARM_UP = ["model.random.num_hidden_layers=2"]  # the same kernels and imports, in little time and memory
LONG_PROMPTS = 8
GB = 1e9


class Run(NamedTuple):
    name: str
    checkout: Path
    overrides: list[str]
    folder: Path


def _start(run: Run, more: list[str]) -> subprocess.Popen[bytes]:
    path = os.pathsep.join(filter(None, [str(run.checkout / "src"), os.environ.get("PYTHONPATH")]))
    return subprocess.Popen(
        [sys.executable, "-m", "gates", *COMMAND, *run.overrides, *more, f"hydra.run.dir='{run.folder}'"],
        cwd=run.checkout,
        env=os.environ | {"PYTHONPATH": path},
        stdout=subprocess.DEVNULL,
    )


def planned(model: str, against: Path | None, out: Path) -> list[Run]:
    """The suite, also under another checkout, and then more and longer prompts."""
    here, out = CONF.parent.resolve(), out.resolve() / "verdict"

    def from_file(name: str, prompts: list[object], *more: str) -> tuple[str, Path, list[str]]:
        save("".join(f"{json.dumps(prompt)}\n" for prompt in prompts), file := out / f"{name}.jsonl")
        return name, here, [f"prompts.file='{file}'", *more]

    def long(length: int) -> tuple[str, Path, list[str]]:
        ids = random.Random(0)
        prompts: list[object] = [{"tokens": ids.choices(range(1000), k=length)} for _ in range(LONG_PROMPTS)]
        return from_file(f"{length}-tokens", prompts, f"generation.batch_size={LONG_PROMPTS}")

    texts = read_yaml(CONF / "prompts/large.yaml")["texts"]
    runs = [
        ("suite", here, []),
        *([("suite-against", against.resolve(), [])] if against else []),
        from_file("ten-times", [{"prompt": f"{copy}. {text}"} for copy in range(10) for text in texts]),
        long(8000),
        long(800),
    ]
    return [Run(name, checkout, [f"model={model}", *more], out / name) for name, checkout, more in runs]


def warm_up(model: str, runs: list[Run]) -> None:
    """Leaves on disk what an earlier run would: the kernels, the bytecode and the model's description."""
    warming = [run._replace(folder=run.folder.with_name(f"{run.name}-warm-up")) for run in runs]
    with ThreadPoolExecutor(len(runs)) as pool:
        codes = pool.map(lambda run: _start(run, WARM_UP).wait(), warming)
        open_checkpoint(ModelSettings(**read_yaml(CONF / f"model/{model}.yaml")))
    if failed := [run.name for run, code in zip(runs, codes, strict=True) if code]:
        raise SystemExit(f"The warm-up of {', '.join(failed)} failed, with the errors above.")


def measure(run: Run, device: torch.device) -> dict[str, object]:
    free = least = torch.cuda.mem_get_info(device)[0]
    start = time.perf_counter()
    with _start(run, []) as process:
        while process.poll() is None:
            least = min(least, torch.cuda.mem_get_info(device)[0])
            time.sleep(0.02)
    seconds = time.perf_counter() - start
    if process.returncode:
        raise SystemExit(f"The run {run.name} exited with {process.returncode}. See {run.folder}.")
    result = json.loads((run.folder / "result.json").read_text())
    prompts = result["prompts"]
    return {
        "Run": run.name,
        "Prompts": len(prompts),
        "Prompt tokens": f"{sum(len(prompt['prompt_tokens']) for prompt in prompts):,}",
        "New tokens": f"{sum(len(prompt['baseline_tokens']) for prompt in prompts):,}",
        "Wall time": f"{seconds:.1f} s",
        "In `result.json`": f"{result['seconds']:.1f} s",
        "Peak memory": f"{(free - least) / GB:.1f} GB",
    }


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--model", default="random_llama_8b", help="a preset with random weights")
    options.add_argument("--against", type=Path, help="another checkout, which runs the suite too")
    chosen, device = options.parse_args(), gpu()
    if chosen.against and not (chosen.against / "src/gates").is_dir():
        options.error(f"{chosen.against} has no src/gates. Give the root of a checkout.")
    runs, rows = planned(chosen.model, chosen.against, chosen.out), []
    warm_up(chosen.model, runs)
    for run in runs:
        print(run.name, flush=True)
        rows.append(measure(run, device))
        save(markdown(pd.DataFrame(rows)), chosen.out / "verdict.md")
    print(markdown(pd.DataFrame(rows)))


if __name__ == "__main__":
    main()
