"""How often gate=tasks promotes, on prompts drawn from the result.json of real runs of it.

A run's prompts stand for all prompts. Its gained ones are kept, and its lost ones are weighted so that the
true drop is right at `max_drop`, or is zero.
"""

from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.common import markdown, parser, save
from gates.compare.accuracy import Paired
from gates.results.result import read_result
from gates.results.tasks import TasksCheck

COUNTS = (200, 1000, 5000)


def drawn(check: TasksCheck, drop: float, count: int, draws: int) -> list[Paired]:
    gained = check["gained"] / check["prompts"]
    shares = [gained + drop, gained, 1 - 2 * gained - drop]
    samples = np.random.default_rng(0).multinomial(count, shares, draws)
    return [Paired(count, lost, won) for lost, won, _ in samples.tolist()]


def rates(check: TasksCheck, count: int, draws: int) -> dict[str, str]:
    limit = check["max_drop"]
    at_limit, harmless = (drawn(check, drop, count, draws) for drop in (limit, 0))
    outcomes = {
        "At the limit, promoted": [each.is_within(limit) for each in at_limit],
        "At the limit, rejected": [each.is_beyond(limit) for each in at_limit],
        "No drop, promoted": [each.is_within(limit) for each in harmless],
        "No drop, rejected": [each.is_beyond(limit) for each in harmless],
    }
    return {name: f"{np.mean(found):.1%}" for name, found in outcomes.items()}


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("results", type=Path, nargs="+")
    arguments.add_argument("--draws", type=int, default=20_000)
    given = arguments.parse_args()
    checks = {path.parent.name: read_result(path)["gates"]["tasks"] for path in given.results}
    rows = [
        {"Run": name, "Prompts": count} | rates(check, count, given.draws)
        for name, check in checks.items()
        for count in COUNTS
    ]
    save(text := markdown(pd.DataFrame(rows)), given.out / "task_rates.md")
    print(text)


if __name__ == "__main__":
    main()
