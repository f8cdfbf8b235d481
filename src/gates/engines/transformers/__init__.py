"""The backend over any causal LM that transformers runs."""
