# tile_fp8 on all four roles. The head stays as it is.
weights:
  qkv: tile_fp8
  attn_out: tile_fp8
  gate_up: tile_fp8
  down: tile_fp8
