"""Our KL over the top 20 for each FP8 scheme, beside that of a vLLM server which runs the scheme.

The original generates here. Every candidate then scores those tokens, and is compared with the original on
the original's 20 likeliest. vLLM serves the FP8_DYNAMIC checkpoint, the original with `--kv-cache-dtype fp8`,
and the checkpoint with that flag:

    python -m benchmarks.served_kl --checkpoint FOLDER --fp8-dynamic URL --fp8-kv URL --both URL
"""

import argparse
from pathlib import Path

import pandas as pd
import torch

from benchmarks.common import markdown, parser, save
from gates.compare.top_k import compare_tops
from gates.config.app import App
from gates.engines.protocols import Top
from gates.sides.job import Job, open_job

TOP = 20
MOST_DIFFERENCE = 0.15
SCHEMES = {
    "fp8_dynamic": ["policy=fp8_dynamic"],
    "fp8_kv": ["policy=fp8_kv"],
    "both": ["policy=fp8_dynamic", "policy.kv_cache=fp8"],
}


def open_with(options: argparse.Namespace, *overrides: str) -> Job:
    common = [f"model.path={options.model}", "prompts=large", *options.overrides]
    (task,) = App().plan([*common, *overrides], multirun=False).tasks
    return open_job(task.settings, options.out)


def likeliest(job: Job) -> tuple[list[list[int]], list[Top]]:
    """The baseline's sequences, and its top at each of their steps."""
    baseline, prompts, settings = job.baseline.engine(), job.prompt_tokens, job.settings.generation
    sequences = [each.tokens for each in baseline.generate(prompts, settings, job.model.end_tokens)]
    tops = [Top(torch.empty(len(each), TOP).long(), torch.empty(len(each), TOP)) for each in sequences]
    for step, live, output in baseline.score(prompts, sequences, settings.batch_size):
        logprobs, ids = output.logits.log_softmax(1).topk(TOP)
        for row, prompt in enumerate(live):
            tops[prompt].ids[step], tops[prompt].logprobs[step] = ids[row], logprobs[row]
    return sequences, tops


def mean_kl(job: Job, sequences: list[list[int]], tops: list[Top]) -> float:
    """That of the job's candidate, from the baseline whose `tops` these are."""
    batch = job.settings.generation.batch_size
    scored = job.candidate.load().score_top(job.prompt_tokens, sequences, batch, tops)
    return float(compare_tops(tops, scored).kl.mean())


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    arguments.add_argument("--checkpoint", help="the model in llm-compressor's FP8_DYNAMIC, to run here too")
    for name in SCHEMES:
        arguments.add_argument(f"--{name.replace('_', '-')}", metavar="URL", help="its server")
    arguments.add_argument("overrides", nargs="*", help="for every run, such as device=cpu")
    options = arguments.parse_args()
    sequences, tops = likeliest(open_with(options))

    def kl_with(*overrides: str) -> float:
        return mean_kl(open_with(options, *overrides), sequences, tops)

    rows = {}
    for name, overrides in SCHEMES.items():
        row = rows[name] = {"policy": kl_with(*overrides)}
        if options.checkpoint and name != "fp8_kv":
            row["checkpoint"] = kl_with(f"policy.checkpoint={options.checkpoint}", *overrides[1:])
        if url := getattr(options, name):
            row["vLLM"] = kl_with(f"policy.server.url={url}", f"policy.server.top_k={TOP}")
    table = pd.DataFrame.from_dict(rows, orient="index").reindex(columns=["policy", "checkpoint", "vLLM"])
    text = markdown(table.round(5).astype(object).fillna("").reset_index(names="scheme"))
    print(f"Mean KL over the top {TOP}, in {sum(map(len, sequences))} steps\n{text}")
    save(text, Path(options.out, "served_kl.md"))
    differences = table[["policy", "checkpoint"]].div(table["vLLM"], axis=0) - 1
    if (worst := differences.abs().max().max()) > MOST_DIFFERENCE:
        raise SystemExit(f"Ours differs from vLLM's by up to {worst:.0%}, more than {MOST_DIFFERENCE:.0%}.")


if __name__ == "__main__":
    main()
