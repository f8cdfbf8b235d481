"""How much of the full KL its lower bound over the top k comes to, on local runs where both are known.

    python -m benchmarks.top_k_bound MODEL [--policies NAME ...]

`chosen` is a server's top k scored by a side with all logits. `shared` is two servers' top k.
"""

import argparse
from collections.abc import Iterable
from pathlib import Path

import pandas as pd
import torch

from gates.compare.logits import compare_pairs
from gates.compare.top_k import compare_tops
from gates.config.app import App
from gates.engines.protocols import Top
from gates.sides.job import open_job

KS = (1, 5, 20, 100)
POLICIES = ("fp8_int4_all", "block_fp8_all", "fp8_dynamic", "fp8_kv", "nvfp4_all")


def ratios(overrides: list[str]) -> Iterable[dict[str, object]]:
    job = open_job(App().plan(overrides, multirun=False).tasks[0].settings, Path())
    baseline, candidate = (side.engine() for side in job.sides)
    prompts, generation = job.prompt_tokens, job.settings.generation
    sequences = [each.tokens for each in candidate.generate(prompts, generation, job.model.end_tokens)]
    arguments = prompts, sequences, generation.batch_size
    (full,) = compare_pairs([(baseline, candidate)], *arguments)

    tops = []
    for engine in (baseline, candidate):
        best = [
            Top(torch.empty(len(s), max(KS), dtype=torch.int64), torch.empty(len(s), max(KS)))
            for s in sequences
        ]
        for step, live, output in engine.score(*arguments):
            logprobs, ids = (each.cpu() for each in output.logits.double().log_softmax(1).topk(max(KS)))
            for row, prompt in enumerate(live):
                best[prompt].ids[step], best[prompt].logprobs[step] = ids[row], logprobs[row]
        tops.append(best)
    for k in KS:
        first, second = ([Top(top.ids[:, :k], top.logprobs[:, :k]) for top in side] for side in tops)
        for way, scored in (("chosen", baseline.score_top(*arguments, second)), ("shared", first)):
            bound = compare_tops(scored, second)
            yield {
                "policy": job.candidate.policy.name,
                "full": full.kl.mean(),
                "k": k,
                "way": way,
                "ratio": bound.kl.mean() / full.kl.mean(),
                "covered": bound.covered.mean(),
                "largest_excess": (bound.kl - full.kl).max(),
            }


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--policies", nargs="+", default=POLICIES)
    parser.add_argument("--overrides", nargs="+", default=["prompts=large", "generation.batch_size=64"])
    options = parser.parse_args()
    rows = [
        row
        for policy in options.policies
        for row in ratios([f"model.path={options.model}", f"policy={policy}", *options.overrides])
    ]
    table = pd.DataFrame(rows)
    for figure in ("ratio", "covered"):
        print(
            figure, table.pivot_table(figure, ["policy", "full"], ["k", "way"]).round(3).to_string(), sep="\n"
        )
    print(f"The bound exceeds the full KL of a step by at most {table.largest_excess.max():.1e}.")


if __name__ == "__main__":
    main()
