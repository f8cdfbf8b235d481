"""The chat check: requests to a server's /v1/chat/completions, and the tests of its answers."""
