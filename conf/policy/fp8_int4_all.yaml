# fp8_int4 on all four roles. The head stays as it is.
weights:
  qkv: fp8_int4
  attn_out: fp8_int4
  gate_up: fp8_int4
  down: fp8_int4
