"""Records to tokens."""
