# block_fp8 on the MLP's gate and up projections, the largest role.
weights:
  gate_up: block_fp8
