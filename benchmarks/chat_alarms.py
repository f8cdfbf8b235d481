"""The chat check's false alarms on healthy servers, and the errors in temperature that it catches.

Each run has its own seed, and takes the next candidate. An error in temperature needs no further request: a
healthy run's samples are judged again as if another temperature had been asked for.
"""

import argparse
import gzip
import json
import multiprocessing
import time
import traceback
from collections import Counter
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from gates.chat.judge import judge_chat, plan_for, probe_servers
from gates.chat.records import Report, Transcript
from gates.chat.sampler import judge_sampler
from gates.config.app import App
from gates.engines.server.backend import ServerBackend
from gates.engines.server.probe import connect
from gates.engines.server.remote import Findings
from gates.prompts import encode_prompts

SCALES = (0.8, 0.85, 0.9, 1.1, 1.15, 1.2)
"""The temperature that ran, over that asked for."""


def one_run(options: argparse.Namespace, seed: int) -> dict[str, Any]:
    url = options.candidate[seed % len(options.candidate)]
    row: dict[str, Any] = {"seed": seed, "candidate": url}
    overrides = [f"model.path={options.model}", f"gate.chat.seed={seed}", *options.overrides]
    (task,) = App().plan([f"policy.server.url={url}", *overrides], multirun=False).tasks
    settings = task.settings
    model = ServerBackend().open(settings.model)
    prompts = encode_prompts(settings.prompts, model, settings.generation.max_new_tokens)
    plan, servers = plan_for(model, prompts, settings.gate.chat, settings.generation), {}
    try:
        candidate = servers["candidate"] = connect(settings.policy.server, model)
        if options.baseline:
            servers["baseline"] = connect(replace(settings.policy.server, url=options.baseline), model)
        start = time.perf_counter()
        probe_servers(plan, candidate, servers.get("baseline"))
        report = judge_chat(
            plan, model, candidate, servers.get("baseline"), settings.gate.release.max_mean_kl
        )
        row |= {
            "seconds": time.perf_counter() - start,
            "differences": [{"name": each.name, "summary": each.summary} for each in report.differences],
            "not_exercised": report.not_exercised,
            "length_tried": report.length_tried,
            "statistics": report.statistics,
            "rates": report.rates,
            "failures": Counter(
                f"{e.probe}: {e.reply.error}" for e in candidate.findings.chat or () if e.reply.error
            ),
            "caught": {scale: caught(candidate.findings, scale) for scale in SCALES},
        }
    except Exception:  # the other runs still count, and this one counts as failed
        row["error"] = traceback.format_exc()
    if row.get("differences") or "error" in row or seed - options.first_seed < len(options.candidate):
        findings = {name: each.findings for name, each in servers.items()}
        path = options.out.with_name(f"{options.out.stem}-{seed}.json.gz")
        path.write_bytes(gzip.compress(TypeAdapter(dict[str, Findings]).dump_json(findings), 3))
        row["answers"] = path.name
    return row


def caught(findings: Findings, scale: float) -> bool:
    """Whether these answers raise the alarm if their temperature is `scale` times that asked for."""
    relabelled = [
        replace(each, body=each.body | {"temperature": each.body["temperature"] / scale})
        for each in findings.chat or ()
        if "temperature" in each.body
    ]
    judge_sampler(Transcript("", 0, Findings(chat=relabelled)), report := Report())
    return any(each.name == "temperature" for each in report.differences)


def summary(rows: list[dict[str, Any]]) -> dict[str, Any]:
    judged = [row for row in rows if "error" not in row]
    scores: dict[str, float] = {}
    for each in (each for row in judged for each in row["statistics"]):
        scores[each["name"]] = round(max(each["score"], scores.get(each["name"], each["score"])), 2)
    return {
        "runs": len(rows),
        "failed": len(rows) - len(judged),
        "alarms": sum(bool(row["differences"]) for row in judged),
        "caught": {scale: sum(row["caught"][scale] for row in judged) for scale in SCALES},
        "highest_scores": scores,
    }


def main() -> None:
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    arguments.add_argument(
        "--baseline", metavar="URL", help="without one, each candidate is judged by itself"
    )
    arguments.add_argument(
        "--candidate", metavar="URL", action="append", required=True, help="may be repeated"
    )
    arguments.add_argument("--runs", type=int, default=40)
    arguments.add_argument("--first-seed", type=int, default=0)
    arguments.add_argument("--at-once", type=int, default=6, help="the runs that go side by side")
    arguments.add_argument("--out", type=Path, default=Path("outputs/chat_alarms.json"))
    arguments.add_argument("overrides", nargs="*", help="for every run, such as prompts.file=log.jsonl")
    options = arguments.parse_args()
    options.out.parent.mkdir(parents=True, exist_ok=True)
    rows, seeds = [], range(options.first_seed, options.first_seed + options.runs)
    with multiprocessing.get_context("fork").Pool(options.at_once) as pool:
        for row in pool.imap_unordered(partial(one_run, options), seeds):
            rows.append(row)
            # After each run, so that a run that is cut short leaves its figures.
            options.out.write_text(json.dumps({"summary": summary(rows), "runs": rows}, indent=1))
            found = row.get("error") or [each["summary"] for each in row["differences"]] or "no alarm"
            print(
                f"seed {row['seed']}, {row['candidate']}, {row.get('seconds', 0):.0f} s: {found}", flush=True
            )
    print(json.dumps(totals := summary(rows), indent=1))
    if totals["alarms"] or totals["failed"]:
        raise SystemExit(f"{totals['alarms']} runs raised an alarm, and {totals['failed']} failed.")


if __name__ == "__main__":
    main()
