"""Runs a checkpoint with vLLM's own loader, layers and compiler, on the CPU.

There is no engine, and torch stands in for attention and for the kernels. vLLM patches torch as it is
imported, so only worker processes may call these functions.
"""

import gc
import os
from collections import Counter
from contextlib import ExitStack
from types import SimpleNamespace
from unittest import mock

import torch
import torch.nn.functional as F

WORKER = SimpleNamespace(rank=0, ranks=1, store=None, calls=Counter())


def start(rank, ranks, store):
    WORKER.rank, WORKER.ranks, WORKER.store = rank, ranks, store
    os.environ.update(VLLM_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo", VLLM_TARGET_DEVICE="cpu")
    os.environ.update(VLLM_NO_USAGE_STATS="1", HF_HUB_OFFLINE="1", VLLM_CACHE_ROOT=f"{store}.cache")
    from vllm.compilation.passes.utility.fix_functionalization import FixFunctionalizationPass
    from vllm.model_executor.layers import utils
    from vllm.model_executor.layers.attention import Attention
    from vllm.model_executor.layers.fused_moe import UnquantizedFusedMoEMethod
    from vllm.platforms import current_platform

    from gates.serving import layers, method, plugin

    class TorchMatrix(method.PackedMatrix):
        def __init__(self, parts):
            super().__init__(parts)
            self.values = torch.cat([slab.dequantize() for slab in parts[0]])

        def to_bf16(self):
            WORKER.calls["unpacked"] += 1
            return self.values.bfloat16()

        def multiply_bf16(self, x, bias):
            WORKER.calls["kernel"] += 1
            return F.linear(x.float(), self.values, None if bias is None else bias.float()).bfloat16()

    plugin.register()
    Attention.forward = _attend
    # It would ask for the CPU's engine, and for another compiler than a GPU gets.
    type(current_platform).check_and_update_config = lambda *_: None
    # These look for kernels that only vLLM's CPU build has.
    FixFunctionalizationPass.__call__ = lambda *_: None
    utils.check_cpu_sgl_kernel = UnquantizedFusedMoEMethod.process_weights_after_loading = lambda *_: None
    method.PackedMatrix, method.architecture = TorchMatrix, lambda device: 80
    layers.current_platform = SimpleNamespace(is_cuda=lambda: True)
    torch.cuda.synchronize = lambda device: None


def _attend(self, *qkv):
    q, k, v = (each.reshape(each.shape[0], -1, self.head_size).transpose(0, 1).float() for each in qkv)
    mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=self.impl.scale, enable_gqa=True)
    return mixed.transpose(0, 1).flatten(1).bfloat16()


def _load(folder, compiled=False, **options):
    from vllm.config import set_current_vllm_config
    from vllm.distributed import (
        destroy_model_parallel,
        init_distributed_environment,
        initialize_model_parallel,
    )
    from vllm.engine.arg_utils import EngineArgs
    from vllm.model_executor.model_loader import get_model

    compiling = {
        "custom_ops": ["none"],
        "cudagraph_mode": "NONE",
        "compile_sizes": [],
        "mode": 3 if compiled else 0,
    }
    options = {"skip_tokenizer_init": True, "max_model_len": 1024, "compilation_config": compiling} | options
    config = EngineArgs(str(folder), tensor_parallel_size=WORKER.ranks, **options).create_engine_config()
    with set_current_vllm_config(config):
        init_distributed_environment(WORKER.ranks, WORKER.rank, f"file://{WORKER.store}", WORKER.rank, "gloo")
        destroy_model_parallel()  # a mixture needs other groups
        initialize_model_parallel(WORKER.ranks)
        return config, get_model(vllm_config=config)


def logits(folder, prompts, **options):
    """Of every position of each prompt, and how often a matrix was unpacked and a kernel ran for it."""
    from vllm.config import set_current_vllm_config
    from vllm.forward_context import set_forward_context

    (config, model), answers = _load(folder, **options), []
    for prompt in prompts:
        WORKER.calls.clear()
        with torch.no_grad(), set_current_vllm_config(config), set_forward_context(None, config):
            hidden = model(input_ids=torch.tensor(prompt), positions=torch.arange(len(prompt)))
            answers.append((model.compute_logits(hidden).float().numpy(), dict(WORKER.calls)))
    return answers


def loading(folder, **options):
    """The plug-in's log, and the number of layers that hold a plain weight at each packing and at the end."""
    from vllm.model_executor.layers.linear import LinearBase

    from gates.serving import layers, method

    def linear_layers():
        return {each for each in gc.get_objects() if issubclass(type(each), LinearBase)}

    def count_plain(*_):
        held = (each.weight for each in linear_layers() - of_earlier_models)
        plain.append(sum(not each.is_meta and each.numel() > 64 for each in held))

    plain, pack, of_earlier_models = [], method.PackedMatrix, linear_layers()
    with (
        mock.patch.object(method, "PackedMatrix", lambda parts: count_plain() or pack(parts)),
        mock.patch.object(layers.log, "info_once") as logged,
    ):
        count_plain(_load(folder, **options))
    return {call.args[0] % call.args[1:] for call in logged.call_args_list}, plain


def refusal(folder, patches=(), reload=None, **options):
    """The error with which it fails to load, if any. `patches` maps names to the values that replace them."""
    from vllm.config import set_current_vllm_config
    from vllm.model_executor.model_loader import get_model_loader
    from vllm.model_executor.model_loader.reload import initialize_layerwise_reload
    from vllm.model_executor.model_loader.reload.inplace import reload_weights

    with ExitStack() as stack:
        for name, value in dict(patches).items():
            stack.enter_context(mock.patch(name, value))
        try:
            config, model = _load(folder, **options)
            with set_current_vllm_config(config):
                if reload == "from disk":
                    reload_weights(config, model, None, None, is_checkpoint_format=True)
                elif reload == "from a trainer":
                    initialize_layerwise_reload(model)
                    get_model_loader(config.load_config).load_weights(model, config.model_config)
        except (ValueError, RuntimeError) as error:
            return str(error)
    return None
