"""Shuffling, packing and mixing: pure functions on arrays."""

# Raised whenever row `i` of the same data and settings changes. Saved states and stored layouts name it.
ORDER_VERSION = 1
