# int8 on all four roles. The head stays as it is.
weights:
  qkv: int8
  attn_out: int8
  gate_up: int8
  down: int8
