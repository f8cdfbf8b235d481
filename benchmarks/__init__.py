"""Speed measurements. Run each from the repository root, on a GPU: `python -m benchmarks.decode`."""
