"""What runs a model: the protocols, and a folder for each backend."""
