"""The sides of a run: opening and loading them, what they compute, and the result that describes them."""
