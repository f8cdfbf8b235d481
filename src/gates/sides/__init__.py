"""The two sides of a run: opened, described, loaded and accounted for."""
