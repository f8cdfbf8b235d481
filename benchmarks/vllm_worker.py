"""The process that runs vLLM for `vllm_peer`. It imports nothing of `gates`, so any environment will do."""

import json
import os
import random
import statistics
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

SPAN = 16  # tokens between two looks at the clock
REPEATS = 3
MIDDLE = SPAN + REPEATS * SPAN // 2  # the tokens that a row has generated, half way through the timed steps
BLOCK = 16  # tokens in a block of vLLM's cache
LEAST_CHUNK = 8192  # vLLM prefills at least this many tokens in a step, while earlier rows decode
LONGEST_DEVICE_GAP_NS = 10_000  # a longer pause between two kernels is a wait for the host


def new_tokens(batch: int, length: int) -> int:
    """Enough that the first row still decodes when the last has been timed."""
    return (1 + REPEATS) * SPAN + batch * length // LEAST_CHUNK + 4


def busy_seconds(name: str, work: Callable[[], object]) -> float:
    """From the first kernel's start to the last one's end, less the waits for the host.

    It also logs each kernel's share of that: the time by which it ends later than all before it.
    """
    import torch

    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        work()
        torch.cuda.synchronize()
    events, gpu = profile.profiler.kineto_results.events(), torch.autograd.DeviceType.CUDA
    kernels = sorted(
        (each.start_ns(), each.end_ns(), each.name()) for each in events if each.device_type() == gpu
    )
    busy, reached = Counter[str](), 0
    for start, end, kernel in kernels:
        if start - reached > LONGEST_DEVICE_GAP_NS:
            reached = start
        busy[kernel[:60]] += max(end - reached, 0)
        reached = max(end, reached)
    print(
        f"Profile of {name}, in µs:",
        *(f"{ns / 1000:10.0f} {kernel}" for kernel, ns in busy.most_common(12)),
        sep="\n",
        flush=True,
    )
    return busy.total() / 1e9


class Worker:
    def __init__(
        self, config: dict[str, Any], cases: Sequence[tuple[int, int]], folder: Path, **options: Any
    ):
        """A case is a batch, and the length of its rows half way through the timed steps."""
        # The profiler must be in the process that launches the kernels.
        os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
        import vllm
        from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

        architecture = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[config["model_type"]]
        (folder / "config.json").write_text(json.dumps(config | {"architectures": [architecture]}))
        # Given only its name, vLLM would start another Python to look at the class.
        module = import_module(f"vllm.model_executor.models.{config['model_type']}")
        vllm.ModelRegistry.register_model(architecture, getattr(module, architecture))

        rows = [(batch, length - MIDDLE + new_tokens(batch, length) + 2 * BLOCK) for batch, length in cases]
        head = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
        token_bytes = config["num_hidden_layers"] * config["num_key_value_heads"] * head * 4
        batches = sorted({batch for batch, _ in cases})
        defaults = {
            "load_format": "dummy",
            "dtype": "bfloat16",
            "skip_tokenizer_init": True,
            "enable_prefix_caching": False,
            "attention_backend": "FLASH_ATTN",
            "max_model_len": max(length for _, length in rows),
            "max_num_seqs": batches[-1],
            "compilation_config": {"cudagraph_capture_sizes": batches},
            "kv_cache_memory_bytes": token_bytes * max(batch * length for batch, length in rows),
            # With a cache of a fixed size, this is only what must be free at the start.
            "gpu_memory_utilization": 0.01,
        }
        self._llm, self._vocabulary = vllm.LLM(str(folder), **defaults | options), config["vocab_size"]
        self._random = random.Random(0)
        self.version: str = vllm.__version__

    def step_seconds(self, batch: int, length: int) -> float:
        with self._decoding(batch, length) as advance:
            return statistics.median(_seconds(advance) for _ in range(REPEATS)) / SPAN

    def device_step_seconds(self, batch: int, length: int) -> float:
        """A step's time if the GPU never waited for the host. The profiler slows all later launches."""
        with self._decoding(batch, length) as advance:
            advance()
            return busy_seconds(f"{SPAN} steps at batch {batch}", advance) / SPAN

    def prefill_seconds(self, length: int) -> float:
        self._prefill(length)
        return statistics.median(_seconds(partial(self._prefill, length)) for _ in range(REPEATS))

    def device_prefill_seconds(self, length: int) -> float:
        return busy_seconds("prefill", partial(self._prefill, length))

    def _prefill(self, length: int) -> None:
        self._llm.generate(self._prompt(length), _greedy(1), use_tqdm=False)

    def _prompt(self, length: int) -> dict[str, list[int]]:
        return {"prompt_token_ids": self._random.choices(range(self._vocabulary), k=length)}

    @contextmanager
    def _decoding(self, batch: int, length: int) -> Iterator[Callable[[], None]]:
        """A function that gives each of `batch` rows `SPAN` more tokens."""
        from vllm.sampling_params import RequestOutputKind

        engine, limit, generated = self._llm.llm_engine, new_tokens(batch, length), 0
        for row in range(batch):  # the last row starts last, and it alone reports each token
            kind = RequestOutputKind.DELTA if row == batch - 1 else RequestOutputKind.FINAL_ONLY
            engine.add_request(str(row), self._prompt(length - MIDDLE), _greedy(limit, output_kind=kind))

        def advance() -> None:
            nonlocal generated
            goal = generated + SPAN
            while generated < goal:
                for output in engine.step():
                    if output.finished:
                        raise RuntimeError(f"vLLM did not decode all {batch} rows together.")
                    generated += len(output.outputs[0].token_ids)

        advance()
        yield advance
        last: set[int] = set()
        while engine.has_unfinished_requests():
            last.update(output.outputs[0].token_ids[-1] for output in engine.step() if output.finished)
        print(f"{batch} rows ended on {len(last)} different tokens.", flush=True)  # equal rows share experts


def _greedy(tokens: int, **options: Any) -> Any:
    from vllm import SamplingParams

    return SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True, detokenize=False, **options)


def _seconds(work: Callable[[], None]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def main() -> None:
    """Answers each (method, arguments) that comes through the pipe, until the process is ended."""
    pipe = Connection(int(sys.argv[1]))
    config, cases, folder, options = pipe.recv()
    worker = Worker(config, cases, Path(folder), **options)
    pipe.send(worker.version)
    while True:
        method, arguments = pipe.recv()
        pipe.send(getattr(worker, method)(*arguments))


if __name__ == "__main__":
    main()
