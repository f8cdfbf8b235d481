# mxfp4 on all four roles. The head stays as it is.
weights:
  qkv: mxfp4
  attn_out: mxfp4
  gate_up: mxfp4
  down: mxfp4
