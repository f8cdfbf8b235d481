# llm-compressor's FP8_DYNAMIC: weights in FP8 by the row, and their inputs by the token.
weights:
  qkv: row_fp8
  attn_out: row_fp8
  gate_up: row_fp8
  down: row_fp8
activations: fp8_token
