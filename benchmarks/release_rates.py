"""How often mean KL's interval lies within the budget, on prompts drawn from `benchmarks.release steps`.

A candidate's prompts stand for all prompts, so its true mean is known, and the budget is set from that.
It also writes `real_kl.csv`, which the tests resample.
"""

from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.common import markdown, parser, save
from gates.compare.confidence import estimate_mean
from gates.results.release import LEAST_PROMPTS, LEAST_STEPS

FOR_TESTS = ["block_fp8", "fp8_kv"]
# Answers of this length give the fewest prompts just about the fewest steps.
SHORT = 60


def upper_ends(steps: pd.DataFrame, count: int, draws: int) -> np.ndarray:
    """In true means. Draws with too few steps for a verdict are left out."""
    sums, counts = steps.groupby("prompt").kl.agg(["sum", "size"]).to_numpy().T
    drawn = np.random.default_rng(0).integers(len(sums), size=(draws, count))
    ends = [
        estimate_mean(sums[each], counts[each]).high for each in drawn if counts[each].sum() >= LEAST_STEPS
    ]
    return np.array(ends) / steps.kl.mean()


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("files", type=Path, nargs="+")
    arguments.add_argument("--draws", type=int, default=1000)
    given = arguments.parse_args()
    everything = pd.concat(map(pd.read_parquet, given.files))
    kept = everything[everything.candidate.isin(FOR_TESTS)].groupby(["model", "candidate", "prompt"])
    save(kept.kl.agg(steps="size", mean_kl="mean").to_csv(float_format="%.3g"), given.out / "real_kl.csv")
    rates = {}
    for name, steps in everything.groupby(["model", "candidate"]):
        short = upper_ends(steps[steps.step < SHORT], LEAST_PROMPTS, given.draws)
        few, many = (upper_ends(steps, count, given.draws) for count in (LEAST_PROMPTS, 64))
        rates[" ".join(name)] = {
            f"At the budget, {LEAST_PROMPTS} short": np.mean(short <= 1),
            f"At the budget, {LEAST_PROMPTS}": np.mean(few <= 1),
            "At the budget, 64": np.mean(many <= 1),
            "At half, 64": np.mean(many <= 2),
        }
    table = pd.DataFrame(rates).T
    table = pd.concat([table, table.agg(["min", "mean", "max"])]).map("{:.1%}".format)
    save(text := markdown(table.reset_index(names="Candidate")), given.out / "release_rates.md")
    print(text)


if __name__ == "__main__":
    main()
