"""Runs a command line's jobs, and gives each a result whatever happens to it. No Hydra in here."""
