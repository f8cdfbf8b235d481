"""Decode and prefill speed of the shipped policies, transformers and vLLM, against the bandwidth limit.

Ours is greedy decode from a cache of random values: the median of three runs of 8 steps, after a warm-up.
vLLM has dummy bf16 weights, its default compilation, FlashAttention and no prefix cache. Its clock runs
between two lengths of the last row, 16 tokens apart. Its device time is one more such span under torch's
profiler, less every gap of over 10 µs between kernels, and its log has that profile. transformers' is the
median time between 20 tokens.
"""

import json
import sys
import time
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import pandas as pd
import torch

from benchmarks import own_engine
from benchmarks.common import SHAPES, Case, gpu, parser, random_store, save, shipped_policies
from benchmarks.decode_report import COMPILED, EAGER, FP8_EVERYWHERE, ON_DEVICE, VENDOR, write_report
from benchmarks.own_engine import Quiet
from benchmarks.vllm_peer import Vllm, paused
from gates.engines.devices import describe_device, read_bandwidth
from gates.engines.native.engine import NativeEngine
from gates.settings.policy import Policy

PREFILL_TOKENS = 2048
MOST_CACHED_TOKENS = 32 * 8192  # 34 GB at the 8B shape

Row = dict[str, Any]


class Results:
    """The rows so far, saved after each, so that an engine that fails loses only its own."""

    def __init__(self, folder: Path, device: torch.device) -> None:
        self.rows: list[Row] = []
        self.failed: list[str] = []
        self._path, self._start = folder / "decode.csv", time.monotonic()
        self._machine = {"device": describe_device(device), "bandwidth": read_bandwidth(device)}

    def record(self, name: str, measured: Iterator[Row]) -> None:
        try:
            for row in measured:
                self.rows.append(row | self._machine)
                save(pd.DataFrame(self.rows).to_csv(index=False, float_format="%.6g"), self._path)
                torch.cuda.empty_cache()
        except Exception:
            traceback.print_exc(limit=-4)
            self.failed.append(name)
        print(f"{time.monotonic() - self._start:4.0f} s  {name}", flush=True)


def _decode_row(engine: str, case: Case, seconds: float) -> Row:
    speed = {"tokens_per_s": case.batch / seconds, "weight_bytes": None, "limit": None}
    return {"engine": engine, "phase": "decode", **case._asdict(), **speed}


def _prefill_row(engine: str, shape: str, seconds: float) -> Row:
    return _decode_row(engine, Case(shape, 1, PREFILL_TOKENS), seconds / PREFILL_TOKENS) | {
        "phase": "prefill"
    }


def known_policies() -> dict[str, Policy]:
    policies = shipped_policies()
    policies[VENDOR] = Policy(kernels="vendor")
    policies[FP8_EVERYWHERE] = replace(policies["block_fp8_all"], head="block_fp8")
    return policies


def record_policies(
    results: Results, names: list[str], cases: list[Case], device: torch.device, quiet: Quiet
) -> None:
    """`cases` are of one shape."""
    shape, policies = cases[0].shape, known_policies()
    store, held = random_store(shape, device), []

    def measure(name: str) -> Iterator[Row]:
        engine = NativeEngine(store, policies[name])
        if engine.describe().simulates_inputs:
            print(f"Left out: {name}, whose rounded inputs are only simulated on this GPU.")
            return
        if name == "bf16":  # later policies share its matrices, or are made from them
            held.append(engine)
        for case in cases:
            seconds, weights = own_engine.step_cost(engine, case.batch, case.context, quiet)
            step_bytes = weights + case.batch * engine.cache_bytes_read(case.context)
            limit = case.batch * read_bandwidth(device) / step_bytes
            yield _decode_row(name, case, seconds) | {"weight_bytes": weights, "limit": limit}
        yield _prefill_row(name, shape, own_engine.prefill_seconds(engine, PREFILL_TOKENS, quiet))

    for name in names:
        results.record(f"{shape} {name}", measure(name))


def vllm_cases(cases: list[Case]) -> list[tuple[int, int]]:
    """Its rows are as long as ours in the timed steps. The last case makes room for the prefill."""
    return [(case.batch, case.context + own_engine.MIDDLE) for case in cases] + [(1, PREFILL_TOKENS)]


def measure_vllm(peer: Vllm, cases: list[Case], others: list[Vllm]) -> Iterator[Row]:
    name = " ".join([f"vLLM {peer.version()}", *(f"{key}={value}" for key, value in peer.options.items())])
    asked = list(zip(cases, vllm_cases(cases), strict=False))
    with paused(others):
        for case, arguments in asked:
            yield _decode_row(name, case, peer.ask("step_seconds", *arguments))
        yield _prefill_row(name, cases[0].shape, peer.ask("prefill_seconds", PREFILL_TOKENS))
        for case, arguments in asked:
            yield _decode_row(name + ON_DEVICE, case, peer.ask("device_step_seconds", *arguments))
        yield _prefill_row(
            name + ON_DEVICE, cases[0].shape, peer.ask("device_prefill_seconds", PREFILL_TOKENS)
        )


def measure_transformers(engines: list[str], cases: list[Case], device: torch.device) -> Iterator[Row]:
    from benchmarks import transformers_peer as peer

    models = {
        shape: peer.random_model(shape, device) for shape in dict.fromkeys(case.shape for case in cases)
    }
    if "eager" in engines:
        for shape, model in models.items():
            yield _prefill_row(EAGER, shape, peer.prefill_seconds(model, PREFILL_TOKENS))
        for case in cases:
            yield _decode_row(EAGER, case, peer.eager_step_seconds(models[case.shape], case))
    if "compiled" in engines:
        for case, seconds in peer.compiled_step_seconds(models, cases):
            yield _decode_row(COMPILED, case, seconds)


def main() -> None:
    options, engines = parser(__doc__), ["gates", "eager", "compiled"]
    options.add_argument("--shapes", nargs="+", choices=SHAPES, default=["135M", "1B", "8B"])
    options.add_argument("--batches", nargs="+", type=int, default=[1, 8, 32, 64, 128, 256])
    options.add_argument("--contexts", nargs="+", type=int, default=[256, 4096])
    options.add_argument("--engines", nargs="+", choices=[*engines, "vllm"], default=engines)
    options.add_argument("--policies", nargs="+", choices=known_policies(), default=list(known_policies()))
    options.add_argument("--vllm-python", default=sys.executable, help="a Python that has vLLM")
    options.add_argument(
        "--vllm-options",
        nargs="+",
        type=json.loads,
        default=[{}],
        help="for each vLLM, its arguments as JSON",
    )
    chosen, device = options.parse_args(), gpu()
    cases = [Case(*case) for case in product(chosen.shapes, chosen.batches, chosen.contexts)]
    if left_out := [case for case in cases if case.batch * case.context > MOST_CACHED_TOKENS]:
        print(f"Left out, with more than {MOST_CACHED_TOKENS:,} tokens in the cache: {left_out}")
    if not (cases := [case for case in cases if case not in left_out]):
        options.error("No case is left. Choose a smaller batch or context.")
    by_shape = {shape: [case for case in cases if case.shape == shape] for shape in chosen.shapes}
    results = Results(chosen.out, device)

    with ExitStack() as stack:
        peers: dict[tuple[str, int], Vllm] = {}
        variants = list(enumerate(chosen.vllm_options)) if "vllm" in chosen.engines else []
        for shape, (number, arguments) in product(by_shape, variants):
            start = SHAPES[shape], vllm_cases(by_shape[shape]), chosen.out / f"vllm-{shape}-{number}"
            peers[shape, number] = stack.enter_context(closing(Vllm(*start, chosen.vllm_python, arguments)))
        for shape, its_cases in by_shape.items():
            if "gates" in chosen.engines:
                record_policies(results, chosen.policies, its_cases, device, partial(paused, peers.values()))
            for number, _ in variants:
                peer = peers.pop((shape, number))
                results.record(f"{shape} vLLM", measure_vllm(peer, its_cases, list(peers.values())))
                peer.close()
    if {"eager", "compiled"} & set(chosen.engines):
        results.record("transformers", measure_transformers(chosen.engines, cases, device))
    if results.rows:
        print(write_report(pd.DataFrame(results.rows), chosen.out))
    if results.failed:
        raise SystemExit(f"These failed, with the errors above: {', '.join(results.failed)}.")


if __name__ == "__main__":
    main()
