# Every bit of every weight, in about 12 bits. The logits are those of bf16.
weights:
  qkv: lossless12
  attn_out: lossless12
  gate_up: lossless12
  down: lossless12
head: lossless12
