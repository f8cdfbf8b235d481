"""Where the artifact check looks, besides the files of the sides, once they have run."""
