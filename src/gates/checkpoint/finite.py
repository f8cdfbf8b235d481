from gates.checkpoint.tensors import require_finite as require_finite
