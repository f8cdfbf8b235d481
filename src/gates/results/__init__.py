"""The typed result of a run, as result.json holds it. Nothing here imports torch."""
