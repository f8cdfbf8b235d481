"""A GGUF file, read through the `gguf` package."""
