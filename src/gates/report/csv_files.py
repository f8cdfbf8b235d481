"""throughput.csv and summary.csv."""

import csv
import io
import json
import re
from collections.abc import Sequence
from typing import Any

from gates.common.text import one_line
from gates.report import outcome
from gates.results.choice import weight_bytes
from gates.results.result import NamedResult, Result, quality_of, throughput_of
from gates.results.throughput import Timing

# Where a spreadsheet would start a formula. In many countries it splits cells at semicolons.
_FORMULA = re.compile(r"""(^|;)(?=[\s"]*[-+=@])""")
# Programs may read columns by position, so these stay last.
_LATER_COLUMNS = ("weight_bytes_in_format", "latency_seconds", "latency_spread")


def throughput_csv(result: Result) -> str:
    """A row for each timing. With timing off, a row for each side, which holds only its memory."""
    check = throughput_of(result)
    assert check is not None
    untimed = [dict.fromkeys(Timing.__annotations__) | {"side": side} for side in ("baseline", "candidate")]
    timings: Sequence[Any] = check["timings"] or untimed
    rows = []
    for timing in timings:
        side = timing["side"]
        ran, memory = (
            (result["baseline"], check["baseline"])
            if side == "baseline"
            else (result["candidate"], check["candidate"])
        )
        rows.append(
            {
                "side": side,
                "policy": ran["policy"],
                **timing,
                **memory,
                "model": outcome.model_name(result),
                "random_weights": outcome.has_random_weights(result),
                "fingerprint": ran["fingerprint"],
                "device": ran["device_name"],
                "versions": ", ".join(f"{name} {each}" for name, each in result["versions"].items()),
            }
        )
        rows[-1] |= {key: rows[-1].pop(key, None) for key in _LATER_COLUMNS}
    return _to_csv(rows)


def summary_csv(jobs: Sequence[NamedResult]) -> str:
    return _to_csv([_summary_row(job) for job in jobs])


def _summary_row(job: NamedResult) -> dict[str, Any]:
    result = job.result
    tokens, throughput = result["gates"].get("tokens"), throughput_of(result)
    divergence, quality = tokens["first_divergence"] if tokens else None, quality_of(result)
    routing, checks = result.get("routing"), outcome.checks(result)
    needed = [
        each["prompts_needed"] for each in checks.values() if each.get("prompts_needed") and each["decides"]
    ]
    tasks = checks.get("tasks")
    return {
        "job": job.name,
        "mode": result["mode"],
        "verdict": outcome.verdict_word(result),
        "expect": result["config"].get("expect", "promote"),
        "exit_code": outcome.job_exit_code(result),
        "policy": outcome.policy_name(result),
        "baseline": outcome.baseline_name(result),
        "model": outcome.model_name(result),
        "gate": outcome.setting(result, "gate", "name"),
        "device": result.get("device"),
        "control": result.get("control"),
        "random_weights": result["model"]["random"] if "model" in result else None,
        "tokens_compared": result.get("tokens_compared"),
        "divergence_prompt": divergence["prompt"] if divergence else None,
        "divergence_step": divergence["step"] if divergence else None,
        "mean_kl": quality["mean_kl"] if quality else None,
        "speedup": throughput["speedup"] if throughput else None,
        "weight_bytes_held": throughput["candidate"]["weight_bytes_held"] if throughput else None,
        "peak_bytes": throughput["candidate"]["peak_bytes"] if throughput else None,
        "seconds": result.get("seconds"),
        "summary": result["summary"],
        "folder": str(job.folder),
        "date": result.get("date"),
        "commit": result.get("commit"),
        "labels": _labels(result),
        "weight_bytes_in_format": weight_bytes(result),
        "kl_top_k": quality.get("top_k") if quality else None,
        "prompts_needed": max(needed, default=None),
        "experts": routing["experts"] if routing else None,
        "experts_reached": routing["reached"] if routing else None,
        "routing_differs": routing["differing_share"] if routing else None,
        "checks": " ".join(f"{name}={outcome.check_status(check).text}" for name, check in checks.items()),
        "baseline_accuracy": tasks["baseline"]["accuracy"] if tasks else None,
        "accuracy": tasks["candidate"]["accuracy"] if tasks else None,
        "token_ratio": tasks["token_ratio"] if tasks else None,
    }


def _labels(result: Result) -> str | None:
    labels = result["config"].get("labels")
    return json.dumps(labels, ensure_ascii=False) if labels else None


def _to_csv(rows: list[dict[str, Any]]) -> str:
    text = io.StringIO()
    writer = csv.DictWriter(text, list({key: None for row in rows for key in row}), lineterminator="\n")
    writer.writeheader()
    writer.writerows({key: _cell(value) for key, value in row.items()} for row in rows)
    return text.getvalue()


def _cell(value: object) -> object:
    return _FORMULA.sub(r"\1'", one_line(value)) if isinstance(value, str) else value
