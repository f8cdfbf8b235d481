"""The decoder, its KV cache, and greedy generation."""
