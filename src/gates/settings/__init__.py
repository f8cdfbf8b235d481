"""Typed settings, one file for each section of the config. Nothing here imports torch or Hydra."""
