"""Ranks the parts in which the candidate differs by the KL that each costs."""
