"""Files on disk -> a model description and named tensors."""
