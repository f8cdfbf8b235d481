"""A running server, or a recording of one, as a side."""
