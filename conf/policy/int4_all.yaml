# int4 on all four roles. The head stays as it is.
weights:
  qkv: int4
  attn_out: int4
  gate_up: int4
  down: int4
