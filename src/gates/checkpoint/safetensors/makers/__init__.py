"""A file for each maker of quantized checkpoints: its config, and the layouts that only it has."""
