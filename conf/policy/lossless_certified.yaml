# Lossless layers under the certified head: the tokens are those of bf16.
weights:
  qkv: lossless12
  attn_out: lossless12
  gate_up: lossless12
  down: lossless12
head: certified_fp8
