"""Sides that give no token ids: a chat endpoint, and the samples that lm-evaluation-harness logged."""
