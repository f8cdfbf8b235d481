"""How often mean KL's interval lies within the budget, on prompts drawn from `benchmarks.release steps`.

A candidate's prompts stand for all prompts, so its true mean is known, and the budget is set from that.
With an incumbent, each pair of one model's candidates is scaled so that the second is right at its limit.
It also writes `real_kl.csv`, which the tests resample.
"""

from itertools import permutations
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.common import markdown, parser, save
from gates.compare.confidence import estimate_mean
from gates.modes.gate.checks.regression import paired_means
from gates.results.release import LEAST_PROMPTS, LEAST_STEPS
from gates.settings.gate import ReleaseSettings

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


def budget_rates(everything: pd.DataFrame, draws: int) -> pd.DataFrame:
    rates = {}
    for name, steps in everything.groupby(["model", "candidate"]):
        short = upper_ends(steps[steps.step < SHORT], LEAST_PROMPTS, draws)
        few, many = (upper_ends(steps, count, draws) for count in (LEAST_PROMPTS, 64))
        rates[" ".join(name)] = {
            f"At the budget, {LEAST_PROMPTS} short": np.mean(short <= 1),
            f"At the budget, {LEAST_PROMPTS}": np.mean(few <= 1),
            "At the budget, 64": np.mean(many <= 1),
            "At half, 64": np.mean(many <= 2),
        }
    return pd.DataFrame(rates).T


def promoted_at_the_limit(own: pd.DataFrame, theirs: pd.DataFrame, count: int, draws: int) -> float:
    share, random, promoted = ReleaseSettings.max_regression, np.random.default_rng(0), 0
    own = own.assign(kl=own.kl * (1 + share) * theirs.kl.mean() / own.kl.mean())
    rows = own.groupby("prompt").indices  # both have the same steps, those of the baseline's answers
    for _ in range(draws):
        drawn = [rows[prompt] for prompt in random.choice(list(rows), count)]
        prompt = np.repeat(range(count), list(map(len, drawn)))
        sides = (
            pd.DataFrame({"prompt": prompt, "kl": e.kl.to_numpy()[np.concatenate(drawn)]})
            for e in (own, theirs)
        )
        promoted += paired_means(next(sides), next(sides), share, 0)[0]["outcome"] in ("better", "no_worse")
    return promoted / draws


def incumbent_rates(everything: pd.DataFrame, draws: int) -> pd.DataFrame:
    rates = {
        f"{model} {name} after {before}": {
            f"{count} prompts": promoted_at_the_limit(own, theirs, count, draws)
            for count in (LEAST_PROMPTS, 64)
        }
        for model, steps in everything.groupby("model")
        for (name, own), (before, theirs) in permutations(list(steps.groupby("candidate")), 2)
    }
    return pd.DataFrame(rates).T


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("files", type=Path, nargs="+")
    arguments.add_argument("--draws", type=int, default=1000)
    arguments.add_argument("--incumbent", action="store_true", help="the rates against an incumbent instead")
    given = arguments.parse_args()
    everything = pd.concat(map(pd.read_parquet, given.files))
    kept = everything[everything.candidate.isin(FOR_TESTS)].groupby(["model", "candidate", "prompt"])
    save(kept.kl.agg(steps="size", mean_kl="mean").to_csv(float_format="%.3g"), given.out / "real_kl.csv")
    table = (incumbent_rates if given.incumbent else budget_rates)(everything, given.draws)
    table = pd.concat([table, table.agg(["min", "mean", "max"])]).map("{:.1%}".format)
    save(text := markdown(table.reset_index(names="Candidate")), given.out / "release_rates.md")
    print(text)


if __name__ == "__main__":
    main()
