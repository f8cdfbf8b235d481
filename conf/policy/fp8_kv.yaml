# The weights as stored, over a KV cache in FP8: vLLM's --kv-cache-dtype fp8.
kv_cache: fp8
