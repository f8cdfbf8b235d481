"""A vLLM layer's weight as a `PackedMatrix`: packed as it loads, and multiplied inside one custom op."""

import sys
from collections.abc import Callable
from typing import Any
from weakref import WeakValueDictionary

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from vllm import envs
from vllm.model_executor.layers.linear import LinearBase, LinearMethodBase, UnquantizedLinearMethod
from vllm.model_executor.layers.vocab_parallel_embedding import UnquantizedEmbeddingMethod
from vllm.model_executor.model_loader.reload.layerwise import initialize_online_processing
from vllm.model_executor.model_loader.reload.types import WeightReloadValidator
from vllm.utils.torch_utils import direct_register_custom_op

from gates.formats.bf16 import Bf16
from gates.formats.registry import find_format
from gates.kernels.linear import PackedMatrix
from gates.kernels.nvrtc import HOPPER, architecture
from gates.kernels.tiling import PASS_ROWS, batches_for_each_tiling

# The most rows for our kernels. Past that, it is faster to unpack the matrix for cuBLAS. On an H200 the two
# meet near 512 rows. The other limit is an estimate: unpacking moves the bytes of four passes of `linear`.
MOST_ROWS, MOST_ROWS_ON_HOPPER = 4 * PASS_ROWS, 512
LOAD_BYTES = 16  # the kernels read activations in pieces of this size, which must be aligned


class _NoReload(nn.Module, WeightReloadValidator):
    """vLLM asks each such module before it writes new weights."""

    def validate_weight_reload(self) -> None:
        raise RuntimeError(
            "The gates plug-in cannot load other weights into a running server, as their packed size "
            "differs. Start the server again."
        )


class PackedMethod(LinearMethodBase):
    """It is no subclass of vLLM's unquantized methods, since vLLM reads the `weight` of those directly."""

    def __init__(self, format: str, head: bool, on_packed: Callable[[], None]) -> None:
        self._format, self._head, self._on_packed = find_format(format), head, on_packed
        # A head waits on the GPU until all is loaded, as a model may yet tie it or take rows from it.
        self.uses_meta_device = not head
        self._handle: Tensor | None = None

    def create_weights(self, layer: LinearBase, *sizes: Any, **attributes: Any) -> None:
        layer.no_reload = _NoReload()
        if self._head:
            UnquantizedEmbeddingMethod().create_weights(layer, *sizes, **attributes)
            return
        with torch.device("meta"):
            UnquantizedLinearMethod().create_weights(layer, *sizes, **attributes)
        initialize_online_processing(layer)

    def process_weights_after_loading(self, layer: LinearBase) -> None:
        """vLLM calls it once the layer is loaded, and again once the model is."""
        if layer.weight is self._handle:
            return
        if self._handle is not None:  # vLLM does not ask before it loads weights from a trainer
            layer.no_reload.validate_weight_reload()
        weight = layer.weight.data
        slabs = self._format.quantize_slabs(weight)
        smaller = sum(slab.nbytes for slab in slabs) < weight.nbytes
        self._matrix = PackedMatrix([slabs if smaller else [Bf16(weight)]])
        self._out, self._most_rows = len(weight), self._most_rows_on(weight.device)
        # vLLM compiles one layer and reuses it for the others, so a tensor of fixed size names the matrix.
        layer.weight = self._handle = nn.Parameter(weight.new_zeros(8, 8), requires_grad=False)
        _BY_HANDLE[self._handle.data_ptr()] = self
        self._compile_kernels(weight)
        self._on_packed()

    def apply(self, layer: LinearBase, x: Tensor, bias: Tensor | None = None) -> Tensor:
        products = torch.ops.vllm.gates_linear(x.reshape(-1, x.shape[-1]), layer.weight, bias, self._out)
        return products.view(*x.shape[:-1], self._out)

    def multiply(self, x: Tensor, bias: Tensor | None) -> Tensor:
        if not 0 < len(x) <= self._most_rows:
            return F.linear(x, self._matrix.to_bf16(), bias)
        return self._matrix.multiply_bf16(x.clone() if x.data_ptr() % LOAD_BYTES else x, bias)

    def _most_rows_on(self, device: torch.device) -> int:
        # vLLM sets no memory aside for an unpacked head, and cuBLAS is not batch-invariant.
        if self._head or envs.VLLM_BATCH_INVARIANT:
            return sys.maxsize
        return MOST_ROWS_ON_HOPPER if architecture(device) == HOPPER else MOST_ROWS

    def _compile_kernels(self, weight: Tensor) -> None:
        """At the start, so that no request waits for the compiler."""
        torch.cuda.synchronize(weight.device)  # the kernels read weights without waiting for their packing
        for rows in batches_for_each_tiling(min(self._most_rows, MOST_ROWS_ON_HOPPER)):
            self.multiply(weight.new_zeros(rows, weight.shape[1]), None)


_BY_HANDLE: WeakValueDictionary[int, PackedMethod] = WeakValueDictionary()


def _linear(x: Tensor, handle: Tensor, bias: Tensor | None, out: int) -> Tensor:
    return _BY_HANDLE[handle.data_ptr()].multiply(x, bias)


def _linear_shape(x: Tensor, handle: Tensor, bias: Tensor | None, out: int) -> Tensor:
    return x.new_empty(x.shape[0], out)


direct_register_custom_op("gates_linear", _linear, fake_impl=_linear_shape)
