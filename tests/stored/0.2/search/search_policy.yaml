# Passed its confirmation.
# search against bf16 on model, gate=quality, CPU (AMD EPYC, 1 thread)
# A policy with 76.1% of the baseline's bytes held passes on 2 unseen prompts. Over 8 steps, all limits hold: mean KL 0, top-1 agreement 100.0%.
weights: {qkv: lossless12, attn_out: lossless12, gate_up: lossless12, down: lossless12}
layers: {}
head: lossless12
kernels: invariant
prefill: same
activations: stored
kv_cache: stored
