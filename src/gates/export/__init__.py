"""Writes a promoted candidate as a compressed-tensors checkpoint that vLLM loads."""
