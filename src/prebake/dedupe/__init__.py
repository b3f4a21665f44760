"""Finding documents that repeat each other, or that hold an item of a test set. It works on stored tokens.

    shard ──► signing.py ──► candidates.py ──► frames.py ──► duplicates.py ──► drop list
      └─────► contamination.py, with the items of screen.py ──────────────────────┘

held_out.py drops the copies of held-out documents, and census.py counts repeats, both from stored hashes.

Nothing here changes a shard. Each result is a drop list beside it (store/drops.py), which every reader follows.
"""
