"""The plug-in inside vLLM's own loader and layers, against transformers. It needs `pip install vllm`."""

import multiprocessing
import os
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from importlib.util import find_spec
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support import in_vllm
from support.tiny import load_reference, write_variant

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not find_spec("vllm"), reason="needs vLLM")]

SHORT, LONG = list(range(5, 25)), list(range(5, 205))
LOSSLESS, BF16 = {"quantization": "gates_lossless"}, {"quantization": "gates_bf16"}


@contextmanager
def workers(ranks, folder):
    """Gives a function that calls its first argument on every rank, and returns the first rank's answer."""

    def on_each(function, *arguments, **options):
        calls = [pool.submit(function, *arguments, **options) for pool in pools]
        return [call.result(600) for call in calls][0]  # noqa: RUF015 (every rank must succeed)

    spawning = partial(ProcessPoolExecutor, 1, multiprocessing.get_context("spawn"), in_vllm.start)
    with ExitStack() as stack:
        pools = [stack.enter_context(spawning((rank, ranks, folder / "store"))) for rank in range(ranks)]
        yield on_each


@pytest.fixture(scope="module")
def worker(tmp_path_factory):
    with workers(1, tmp_path_factory.mktemp("worker")) as on_each:
        yield on_each


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return lambda name: write_variant(tmp_path_factory.mktemp(name), name, head_dim=64, sliding_window=None)


def check_against_stock(run, folder, **options):
    """The plug-in is as close to fp32 as stock vLLM is, and its two formats have the same bits."""
    reference = load_reference(folder)
    stock, plain, packed = (
        run(in_vllm.logits, folder, [SHORT, LONG], **options | chosen) for chosen in ({}, BF16, LOSSLESS)
    )
    for index, prompt in enumerate((SHORT, LONG)):
        exact = reference(torch.tensor([prompt])).logits[0].detach().numpy()
        stock_error, error = (np.linalg.norm(each[index][0] - exact) for each in (stock, packed))
        assert error < 1.5 * stock_error < 0.1 * np.linalg.norm(exact)
        assert np.array_equal(packed[index][0], plain[index][0])
    assert [calls for _, calls in stock] == [{}, {}]
    return [calls for _, calls in packed]


@pytest.mark.parametrize("name", ["llama", "llama_biases", "qwen2", "qwen3", "phi3"])
def test_it_computes_what_stock_vllm_does(name, worker, tiny):
    """Three layers have four matrices each. A long prompt unpacks those for cuBLAS, but never the head."""
    assert check_against_stock(worker, tiny(name)) == [{"kernel": 13}, {"unpacked": 12, "kernel": 1}]


def test_a_tied_head_keeps_sharing_the_embedding(worker, tiny):
    assert check_against_stock(worker, tiny("llama_tied")) == [{"kernel": 12}, {"unpacked": 12}]


@pytest.mark.parametrize("name", ["llama_biases", "qwen3"])
def test_it_runs_under_vllms_compiler(name, worker, tiny):
    calls = check_against_stock(worker, tiny(name), compiled=True)
    assert calls[1] == {"unpacked": 12, "kernel": 1}


def test_each_rank_packs_its_shard_and_a_bias_is_added_once(tiny, tmp_path):
    with workers(2, tmp_path) as on_both:
        assert check_against_stock(on_both, tiny("llama_biases"))[0] == {"kernel": 13}


@pytest.mark.parametrize("name", ["llama_biases", "qwen3"])
def test_loading_holds_one_plain_matrix_at_a_time(name, worker, tiny):
    _, plain = worker(in_vllm.loading, tiny(name), **LOSSLESS)
    assert plain == [1] * 12 + [0, 0]  # at each projection, at the head, and at the end
    assert worker(in_vllm.loading, tiny(name))[1] == [12]


def test_the_log_counts_the_layers_that_are_not_packed(worker, tiny):
    (line,), _ = worker(in_vllm.loading, tiny("qwen3_moe"), **LOSSLESS)
    assert line == (
        "gates_lossless runs 7 layers on its kernels. These keep vLLM's own method: "
        "3 GateLinear, 3 RoutedExperts, 1 VocabParallelEmbedding."
    )


def old_gpu(*_):
    return SimpleNamespace(to_int=lambda: 75)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dtype": "float16"}, "float16 is not supported for quantization method gates_lossless"),
        ({"enable_lora": True}, "cannot run with --enable-lora"),
        ({"cpu_offload_gb": 1}, "Remove --cpu-offload-gb"),
        ({"load_format": "sharded_state"}, "cannot pack what --load-format sharded_state loads"),
        ({"reload": "from disk"}, "cannot load other weights into a running server"),
        ({"reload": "from a trainer"}, "cannot load other weights into a running server"),
        (
            {
                "patches": {
                    "gates.serving.layers.current_platform": SimpleNamespace(is_cuda=bool, device_name="rocm")
                }
            },
            "needs an NVIDIA GPU, and this vLLM runs on rocm",
        ),
        ({"patches": {"vllm.__version__": "0.37.0"}}, "needs vLLM 0.36, and this is 0.37.0"),
        (
            {"patches": {"vllm.platforms.current_platform.get_device_capability": old_gpu}},
            "Minimum capability: 80",
        ),
    ],
)
def test_what_it_cannot_do_is_a_clear_error(options, message, worker, tiny):
    assert message in worker(in_vllm.refusal, tiny("llama"), **LOSSLESS | options)


@pytest.mark.parametrize("options", [{}, {"load_format": "dummy"}])
def test_a_plain_server_starts(options, worker, tiny):
    assert worker(in_vllm.refusal, tiny("llama"), **LOSSLESS | options) is None


def test_vllm_finds_it_and_imports_no_kernels_until_it_is_chosen():
    script = (
        "import sys, vllm.plugins; vllm.plugins.load_general_plugins();"
        "from vllm.model_executor.layers.quantization import QUANTIZATION_METHODS as known;"
        "print(*(name for name in [*known, *sys.modules] if name.startswith('gates')))"
    )
    environment = os.environ | {"VLLM_TARGET_DEVICE": "cpu", "VLLM_LOGGING_LEVEL": "ERROR"}
    names = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True).split()
    modules = {"gates", "gates.common", "gates.serving", "gates.serving.plugin"}
    assert set(names) == modules | {"gates_bf16", "gates_lossless"}
