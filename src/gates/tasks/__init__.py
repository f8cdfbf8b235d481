"""Task accuracy: a side's answers, their scorers, and the samples that lm-evaluation-harness scored."""
