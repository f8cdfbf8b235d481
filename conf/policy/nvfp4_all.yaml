# nvfp4 on all four roles. The head stays as it is.
weights:
  qkv: nvfp4
  attn_out: nvfp4
  gate_up: nvfp4
  down: nvfp4
