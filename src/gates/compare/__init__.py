"""Two runners' tokens and logits, side by side. All modes share it."""
