# The format of int6.py on the MLP. Both spellings mean the same.
weights:
  gate_up: int6.Int6
  down: {_target_: int6.Int6}
