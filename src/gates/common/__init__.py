"""What any package may need: errors, paths, files, hashes, text and progress. Nothing here imports torch."""

VERSION = "0.3.0"
