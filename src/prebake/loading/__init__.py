"""Documents and rows from a finished dataset."""
