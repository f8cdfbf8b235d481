# The format of int6.py on the MLP.
weights:
  gate_up: int6.Int6
  down: int6.Int6
