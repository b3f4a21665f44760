"""What the commands do with a dataset besides building and reading it."""
