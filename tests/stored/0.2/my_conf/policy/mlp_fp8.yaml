# my_conf/policy/mlp_fp8.yaml
weights:
  gate_up: block_fp8
  down: block_fp8
layers:
  3: {down: bf16}
head: certified_fp8
