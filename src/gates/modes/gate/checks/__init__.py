"""The checks behind a verdict: engines and recorded runs in, entries of result.json out."""
