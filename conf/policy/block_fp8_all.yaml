# block_fp8 on all four roles. The head stays as it is.
weights:
  qkv: block_fp8
  attn_out: block_fp8
  gate_up: block_fp8
  down: block_fp8
