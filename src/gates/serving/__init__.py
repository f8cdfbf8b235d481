"""The vLLM plug-in, which serves bf16 weights on the project's kernels. Only vLLM imports its modules."""

LOSSLESS, BF16 = "gates_lossless", "gates_bf16"
"""Its names for vLLM's `--quantization`."""
VLLM_SERIES = "0.36"
"""The one that it supports, since it uses parts of vLLM that change between releases."""
