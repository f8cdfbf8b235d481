# The weights as stored. The default baseline, and as a candidate a control run.
weights:
  qkv: bf16
  attn_out: bf16
  gate_up: bf16
  down: bf16
head: bf16
