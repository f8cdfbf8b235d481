# fp8_int4 on the MLP's gate and up projections, the largest role.
weights:
  gate_up: fp8_int4
