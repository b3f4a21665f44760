"""Shuffling, packing and mixing as pure functions on arrays."""
