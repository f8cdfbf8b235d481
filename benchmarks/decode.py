"""Decode and prefill speed of every shipped policy and of transformers, against the bandwidth limit."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from typing import Any

import pandas as pd
import torch

from benchmarks import own_engine, peer
from benchmarks.common import SHAPES, gpu, parser, random_store, save, shipped_policies
from benchmarks.decode_report import COMPILED, EAGER, FP8_EVERYWHERE, VENDOR, write_report
from benchmarks.peer import Case
from gates.engines.devices import describe_device, read_bandwidth
from gates.engines.native.engine import NativeEngine
from gates.settings.policy import Policy

PREFILL_TOKENS = 2048
MOST_CACHED_TOKENS = 32 * 4096  # 17 GB at the 8B shape

Row = dict[str, Any]


def _decode_row(engine: str, case: Case, seconds: float) -> Row:
    speed = {"tokens_per_s": case.batch / seconds, "weight_bytes": math.nan, "limit": math.nan}
    return {"engine": engine, "phase": "decode", **case._asdict(), **speed}


def _prefill_row(engine: str, shape: str, seconds: float) -> Row:
    case = Case(shape, 1, PREFILL_TOKENS)
    return {"engine": engine, "phase": "prefill", **case._asdict(), "tokens_per_s": PREFILL_TOKENS / seconds}


def known_policies() -> dict[str, Policy]:
    # Rounded inputs and an fp8 cache are run to judge them, and no speed is claimed for either.
    policies = {
        name: policy
        for name, policy in shipped_policies().items()
        if policy.activations == policy.kv_cache == "stored"
    }
    policies[VENDOR] = Policy(kernels="vendor")
    policies[FP8_EVERYWHERE] = replace(policies["block_fp8_all"], head="block_fp8")
    return policies


def measure_policies(shape: str, names: list[str], cases: list[Case], device: torch.device) -> Iterator[Row]:
    policies, store = known_policies(), random_store(shape, device)
    baseline = NativeEngine(store, policies["bf16"])
    for name in names:
        engine = baseline if name == "bf16" else NativeEngine(store, policies[name])
        for case in cases:
            step_bytes = engine.bytes_read + case.batch * engine.cache_bytes_read(case.context)
            yield _decode_row(name, case, own_engine.step_seconds(engine, case.batch, case.context)) | {
                "weight_bytes": engine.bytes_read,
                "limit": case.batch * read_bandwidth(device) / step_bytes,
            }
        yield _prefill_row(name, shape, own_engine.prefill_seconds(engine, PREFILL_TOKENS))
        del engine


def measure_eager(models: dict[str, Any], cases: list[Case]) -> Iterator[Row]:
    for shape, model in models.items():
        yield _prefill_row(EAGER, shape, peer.prefill_seconds(model, PREFILL_TOKENS))
    for case in cases:
        yield _decode_row(EAGER, case, peer.eager_step_seconds(models[case.shape], case))


def measure_compiled(models: dict[str, Any], cases: list[Case]) -> Iterator[Row]:
    for case, seconds in peer.compiled_step_seconds(models, cases):
        yield _decode_row(COMPILED, case, seconds)


PEERS = {"eager": measure_eager, "compiled": measure_compiled}


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    options.add_argument("--batches", nargs="+", type=int, default=[1, 8, 32, 64, 128, 256])
    options.add_argument("--contexts", nargs="+", type=int, default=[256, 4096])
    options.add_argument("--engines", nargs="+", choices=["gates", *PEERS], default=["gates", *PEERS])
    options.add_argument("--policies", nargs="+", choices=known_policies(), default=list(known_policies()))
    chosen, device = options.parse_args(), gpu()
    cases = [Case(*case) for case in product(chosen.shapes, chosen.batches, chosen.contexts)]
    if left_out := [case for case in cases if case.batch * case.context > MOST_CACHED_TOKENS]:
        print(f"Left out, with more than {MOST_CACHED_TOKENS:,} tokens in the cache: {left_out}")
    cases = [case for case in cases if case not in left_out]
    run = {"device": describe_device(device), "bandwidth": read_bandwidth(device)}
    rows: list[Row] = []

    def record(measured: Iterator[Row]) -> None:
        for row in measured:
            rows.append(row | run)
            save(pd.DataFrame(rows).to_csv(index=False, float_format="%.6g"), chosen.out / "decode.csv")
        torch.cuda.empty_cache()

    for shape in chosen.shapes if "gates" in chosen.engines else ():
        record(
            measure_policies(shape, chosen.policies, [case for case in cases if case.shape == shape], device)
        )
    if peers := [measure for name, measure in PEERS.items() if name in chosen.engines]:
        models = {shape: peer.random_model(shape, device) for shape in chosen.shapes}
        for measure in peers:
            record(measure(models, cases))
    print(write_report(pd.DataFrame(rows), chosen.out))


if __name__ == "__main__":
    main()
