"""How a run goes on after its mix, its data or its rows have changed, with each token still once a pass.

A change ends one order and starts another at the same position. All that crosses over is a `Start`, with one `Cursor`
for each source, so a state holds no history beyond the passes that are under way.

New weights, and sources that come or go, only move on from the cursors. When a source itself changes, the remainder of
its pass becomes a `Rest` made of portions, and ordinary passes follow it:

    read so far     the rest of the pass                                        later passes
    # # # # # #     the unread rows as they were, or their tokens packed anew   all documents, as the recipe packs them
                    the documents of added files

    saved.py        what a state holds
    resuming.py     the steps of resuming a prepared order
    cursors.py      from an order to cursors, and from cursors to changed sources
    rest.py         the rows of a rest
    additions.py    which documents of a source are new, and whether any are gone
    earlier.py      finding the data that a state was saved on, and saying how it differs
"""
