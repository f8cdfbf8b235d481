"""Times transformers' `generate`: eager, and with a static cache under `torch.compile` with CUDA graphs.

Each batch size and context gets a compilation of its own, with static shapes. Those take a minute each, so
they run in parallel processes that share the weights, and are then timed one at a time.
"""

import os
import statistics
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from multiprocessing.connection import wait
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor, multiprocessing
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.common import SHAPES, Case
from benchmarks.own_engine import median_seconds

WARM_STEPS = 6
STEPS = 20


def random_model(shape: str, device: torch.device) -> Any:
    config = transformers.AutoConfig.for_model(**SHAPES[shape], eos_token_id=None)
    with device:
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    return model.eval().requires_grad_(False)


def step_seconds(
    model: Any, case: Case, on_step: Callable[[int], None] | None = None, **options: str
) -> float:
    """The median time from one token to the next."""
    events: list[torch.cuda.Event] = []

    def mark(ids: Tensor, scores: Tensor) -> Tensor:
        if on_step:
            on_step(len(events))
        events.append(torch.cuda.Event(enable_timing=True))
        events[-1].record()
        return scores

    ids = torch.randint(model.config.vocab_size, (case.batch, case.context), device=model.device)
    greedy = {"max_new_tokens": WARM_STEPS + STEPS, "do_sample": False, "logits_processor": [mark]}
    model.generate(ids, attention_mask=torch.ones_like(ids), **greedy, **options)
    torch.cuda.synchronize()
    return statistics.median(a.elapsed_time(b) for a, b in pairwise(events[WARM_STEPS:])) / 1000


def eager_step_seconds(model: Any, case: Case) -> float:
    """Without cuDNN's attention, which would make a new plan at each step, as the cache has a new length."""
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]):
        return step_seconds(model, case)


def prefill_seconds(model: Any, length: int) -> float:
    ids = torch.arange(length, device=model.device)[None]
    return median_seconds(lambda: model(ids, use_cache=True, logits_to_keep=1))


class _Signals(NamedTuple):
    start: Any
    prefilled: Any
    all_here: Any
    turn: Any
    results: Any


def _compile_and_time(model: Any, case: Case, signals: _Signals) -> None:
    """Reports None if the GPU had no room for this case beside the others."""
    has_turn = False

    def on_step(step: int) -> None:
        nonlocal has_turn
        if step == 0:
            torch.cuda.empty_cache()
            signals.prefilled.set()
        elif step == WARM_STEPS - 2:
            torch.cuda.synchronize()
            signals.all_here.wait()
            has_turn = signals.turn.acquire()

    signals.start.wait()
    seconds = None
    try:
        seconds = step_seconds(model, case, on_step, cache_implementation="static")
    except RuntimeError as error:
        if "out of memory" not in str(error):
            raise
    if seconds and not hasattr(model, "_compiled_call"):
        raise RuntimeError("transformers did not compile the model.")
    signals.results.put((case, seconds))
    if has_turn:
        signals.turn.release()
    else:
        torch.cuda.empty_cache()
        signals.prefilled.set()
        signals.all_here.wait()
    signals.all_here.wait()  # a process that ends would disturb those still being timed


def _run_together(models: dict[str, Any], cases: list[Case]) -> dict[Case, float | None]:
    spawn = multiprocessing.get_context("spawn")
    shared = spawn.Barrier(len(cases)), spawn.Lock(), spawn.SimpleQueue()
    # Prefills run one at a time, the hungriest while the others have no cache yet.
    ordered = sorted(cases, key=lambda case: -case.batch * case.context * SHAPES[case.shape]["hidden_size"])
    chain = [spawn.Event() for _ in range(len(cases) + 1)]
    chain[0].set()
    workers = [
        spawn.Process(target=_compile_and_time, args=(models[case.shape], case, _Signals(*link, *shared)))
        for case, link in zip(ordered, pairwise(chain), strict=True)
    ]
    with ThreadPoolExecutor(len(workers)) as pool:  # each start waits for its process's imports
        list(pool.map(lambda worker: worker.start(), workers))
    try:
        while running := [worker for worker in workers if worker.is_alive()]:
            if any(worker.exitcode for worker in workers):
                break
            wait([worker.sentinel for worker in running], timeout=1)
        if any(worker.exitcode for worker in workers):
            raise RuntimeError("A compiled run failed. Its error is above.")
    finally:
        for worker in workers:
            worker.kill()
    return dict(shared[-1].get() for _ in cases)


def compiled_step_seconds(models: dict[str, Any], cases: list[Case]) -> Iterator[tuple[Case, float]]:
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    while cases:
        timed = {case: seconds for case, seconds in _run_together(models, cases).items() if seconds}
        if not timed:
            raise MemoryError(f"transformers has too little GPU memory for {cases}.")
        yield from timed.items()
        cases = [case for case in cases if case not in timed]
