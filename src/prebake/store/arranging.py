"""Decides how much of each document of a block is kept, and in which row."""

from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from prebake.documents import CHOSEN_TOKENS, LABEL, SHARED_TOKENS
from prebake.errors import DataError, UsageError
from prebake.order import packing
from prebake.order.arrays import Ints, ranges
from prebake.order.packing import Segments
from prebake.order.permutation import Permutation
from prebake.order.prefixes import common_with_previous, fold
from prebake.order.sliding import slides
from prebake.places import Origin
from prebake.recipe.schema import RowSettings
from prebake.store.block import Block
from prebake.store.shard import Shard


class Overlong(DataError):
    """A document does not fit a row under `overlong: error`. Whoever knows its origin explains it."""

    def __init__(self, shard: Shard, document: int, length: int, seq_len: int, choices: str) -> None:
        super().__init__(shard, document, length, seq_len, choices)
        self.shard, self.document = shard, document

    def explained(self, source: str, origin: Origin | None) -> DataError:
        return DataError(
            f'Source "{source}": {f"{origin}: " if origin else ""}A fine-tuning document has {self.args[2]:,} tokens, '
            f"and a row holds {self.args[3]:,}.\n"
            f"Raise seq_len, or set overlong to {self.args[4]}. Either tokenizes nothing again."
        )


class Arranged(NamedTuple):
    kept: Ints  # tokens of each document
    segments: Segments
    depth: Ints  # for each segment, how many tokens of the sequence before it in its row it attends to
    shared: Ints  # how many of those are its own document's beginning, which is therefore not stored again


def arrange(block: Block, settings: RowSettings, overlong: str, shuffle: tuple[int | str, ...] = ()) -> Arranged:
    """With a `shuffle` key, `concat` gives the documents other neighbours."""
    seq_len = settings.seq_len
    if settings.share_prefixes and (len(block.images) or LABEL in block.columns):
        raise UsageError(
            "Chats with images and labelled replies cannot share their prefixes.\nLeave out share_prefixes."
        )
    if block.columns:
        kept, segments = _one_example_per_row(block, settings)
        plain = Arranged(kept, segments, 0 * segments.row, 0 * segments.row)
        return _folded_pairs(block, plain, seq_len) if settings.share_prefixes else plain
    kept = _kept_lengths(block, seq_len, overlong, settings.packing != "concat")
    owners, starts, lengths = block.pieces(kept)
    if len(block.images):
        owners, starts, lengths = _split_between_images(block, owners, starts, lengths, settings)
    if settings.packing == "concat":
        if shuffle:
            order = Permutation(len(owners), *shuffle)(np.arange(len(owners)))
            owners, starts, lengths = owners[order], starts[order], lengths[order]
        packed = packing.concat(lengths, seq_len, settings.stride or seq_len)
    else:
        packed = packing.one_per_row(lengths, seq_len)
    pieces = packed._replace(document=owners[packed.document], start=starts[packed.document] + packed.start)
    opening = 0 * pieces.row
    if settings.packing == "concat":  # which neither slides nor shares
        return Arranged(kept, pieces, opening, opening)
    if overlong == "slide":
        pieces, opening = _with_slides(block, pieces, kept, seq_len)

    # Pieces are packed as if they were documents, numbered in their present order.
    placed = pieces._replace(document=np.arange(len(opening)), length=pieces.length + opening)
    shared = np.zeros_like(opening)
    if settings.share_prefixes:
        shareable = np.minimum(block.first_trained(pieces.document) - 1, pieces.length - 1) * (pieces.start == 0)
        lending = pieces.length * (pieces.start == 0)
        placed, shared = _folded(block, pieces.document, placed, shareable, lending, seq_len)
    elif settings.packing == "best_fit":
        placed = packing.best_fit(placed.length, seq_len)
    segments, opening = pieces.take(placed.document)._replace(row=placed.row), opening[placed.document]
    return _with_openings(Arranged(kept, _without_shared(segments, shared), shared + opening, shared), opening)


def _without_shared(segments: Segments, shared: Ints) -> Segments:
    row, document, start, length, overlap = segments
    return Segments(row, document, start + shared, length - shared, np.maximum(overlap - shared, 0))


def _folded(
    block: Block, documents: Ints, pieces: Segments, shareable: Ints, lending: Ints, seq_len: int
) -> tuple[Segments, Ints]:
    """Pack pieces so that neighbours hold a common beginning once. Also gives how many tokens each one saves.

    `shareable` is how many tokens a piece may take from the one before it: those that it does not train, less one for
    its first label to follow. `lending` is how many of its own tokens the next piece may take.
    """
    ranks, common = block.beginnings(True)  # type: ignore[misc]
    order = np.lexsort((ranks[documents], lending == 0))
    common = common_with_previous(common, ranks[documents[order]])
    common = np.minimum(common, np.minimum(shareable[order].clip(0), np.roll(lending[order], 1)))
    rows = fold(pieces.length[order], common, seq_len)
    placed = packing.in_rows(pieces._replace(document=np.arange(len(order))), rows)
    shared = common_with_previous(common, placed.document) * (np.diff(placed.row, prepend=-1) == 0)
    return placed._replace(document=order[placed.document]), shared


def _folded_pairs(block: Block, plain: Arranged, seq_len: int) -> Arranged:
    """The sides of a pair share their prompt, and a row holds as many pairs as fit."""
    chosen, rejected = (plain.segments.take(np.arange(side, len(plain.depth), 2)) for side in (0, 1))
    pairs = chosen.document
    inner = np.minimum(block.columns[SHARED_TOKENS][pairs], block.first_trained(pairs, rejected.start) - 1).clip(0)
    whole = chosen._replace(length=chosen.length + rejected.length - inner)
    placed, outer = _folded(block, pairs, whole, block.first_trained(pairs) - 1, inner, seq_len)
    segments = plain.segments.take(ranges(2 * placed.document, np.full_like(outer, 2)))
    shared = np.stack((outer, inner[placed.document]), axis=1).ravel()
    return Arranged(plain.kept, _without_shared(segments._replace(row=placed.row.repeat(2)), shared), shared, shared)


def _with_slides(block: Block, pieces: Segments, kept: Ints, seq_len: int) -> tuple[Segments, Ints]:
    """Replace the pieces of each chat that is too long by overlapping ones, as `overlong: slide` makes them.

    Also gives how many of its chat's first tokens each piece repeats as its opening, and corrects `kept`.
    """
    whole = pieces.take(pieces.length == block.length[pieces.document])
    found = []
    for document in np.setdiff1d(np.flatnonzero(block.length), whole.document).tolist():
        begins, replies, wanted = block.replies(document)
        own = list(slides(begins, replies, wanted, seq_len)) if replies else []
        for start, new, stop in own:
            start, opening = (0, 0) if start == begins[0] else (start, begins[0])
            found.append((0, document, start, stop - start, max(new - start, 0), opening))
        # Neither the replies that were read before a change are missed, nor what follows the last reply.
        turns = pairwise([0, *(stop for _, stop in replies)])
        done = [turn for turn, unread in zip(turns, wanted, strict=True) if not unread] + [one[1:] for one in own]
        kept[document] = sum(stop - new for new, stop in done)
        if any(stop == replies[-1][1] for _, stop in done):
            kept[document] += block.length[document] - replies[-1][1]
        if replies and not any(wanted):  # as good as wholly read
            kept[document] = block.length[document] = 0
    table = np.vstack((np.stack((*whole, 0 * whole.row), axis=1), np.array(found, np.int64).reshape(-1, 6)))
    *columns, opening = table[np.argsort(table[:, 1], kind="stable")].T
    return Segments(*columns)._replace(row=np.arange(len(table))), opening


def _with_openings(arranged: Arranged, opening: Ints) -> Arranged:
    """Put an untrained segment with its chat's first tokens before each segment that has an `opening`."""
    if not len(at := np.flatnonzero(opening)):
        return arranged
    kept, segments, depth, shared = arranged
    added: tuple[Any, ...] = (segments.row[at], segments.document[at], 0, opening[at], opening[at])
    columns = (np.insert(column, at, values) for column, values in zip(segments, added, strict=True))
    return Arranged(kept, Segments(*columns), np.insert(depth, at, 0), np.insert(shared, at, 0))


def _split_between_images(
    block: Block, owners: Ints, starts: Ints, lengths: Ints, settings: RowSettings
) -> tuple[Ints, Ints, Ints]:
    """The same pieces, with those longer than a row divided where no image stands."""
    if settings.packing == "concat":
        raise UsageError(
            "packing: concat ends a row anywhere, also inside an image.\n"
            "Set packing to best_fit or none. Either tokenizes nothing again."
        )
    done = []
    while len(owners):
        size = block.before_images(owners, starts + np.minimum(lengths, settings.seq_len)) - starts
        done.append(np.stack((owners, starts, size)))
        owners, starts, lengths = np.stack((owners, starts + size, lengths - size))[:, lengths > size]
    pieces = np.concatenate([np.zeros((3, 0), np.int64), *done], axis=1)
    owners, starts, lengths = pieces[:, np.lexsort((pieces[1], pieces[0]))]
    return owners, starts, lengths


def _one_example_per_row(block: Block, settings: RowSettings) -> tuple[Ints, packing.Segments]:
    """How much of each pair or labelled reply is kept, and its row. `seq_len` is the limit of each side."""
    seq_len = settings.seq_len
    if settings.packing == "concat" or settings.overlong in ("split", "slide"):
        advice = "Leave out packing: concat." if settings.packing == "concat" else "Set overlong to auto, cut or drop."
        raise UsageError(f"A pair or a labelled reply has a row of its own, and cannot go on in the next.\n{advice}")
    owners, _, left = block.pieces(block.length)
    block.length = block.length * (np.bincount(owners, left, len(block.length)) == block.length)  # all of it, or none
    chosen = block.columns.get(CHOSEN_TOKENS)
    starts = np.stack([0 * block.length] if chosen is None else [0 * chosen, np.minimum(chosen, block.length)], axis=1)
    lengths = np.diff(starts, append=block.length[:, None])
    long = lengths.max(axis=1) > seq_len
    if settings.overlong == "error" and long.any():
        raise Overlong(*block.locate(int(lengths.max(axis=1).argmax())), int(lengths.max()), seq_len, "cut or drop")
    kept, every = np.minimum(lengths, seq_len), np.arange(len(lengths))
    trained = [block.trained(every, start + 1, start + size) for start, size in zip(starts.T, kept.T, strict=True)]
    # A cut must leave something to train on each side, and something in which the sides differ.
    usable = np.all(trained, axis=0) & (block.columns.get(SHARED_TOKENS, 0) < seq_len)
    kept[~usable | (long & (settings.overlong != "cut"))] = 0
    segments = packing.one_per_row(kept[:, 0], seq_len) if chosen is None else packing.pair_per_row(chosen, kept)
    return kept.sum(axis=1), segments


def _kept_lengths(block: Block, seq_len: int, overlong: str, may_slide: bool) -> Ints:
    """How much of each document goes into rows."""
    long = np.flatnonzero(block.length > seq_len)
    kept: Ints = block.length.copy()
    if overlong == "split" or not len(long):
        kept[block.with_images_above(seq_len)] = 0
        return kept
    if overlong == "error":
        longest = int(block.length.argmax())
        choices = "cut_at_reply, slide or drop" if may_slide else "cut_at_reply or drop"
        raise Overlong(*block.locate(longest), int(block.length[longest]), seq_len, choices)
    if overlong == "cut_at_reply":
        kept[long] = [block.end_of_reply(document, seq_len) for document in long.tolist()]
    else:
        cuts = block.before_images(long, seq_len)
        kept[long] = np.where(block.trained(long, 1, cuts) > 0, cuts, 0) if overlong == "cut" else 0
    return kept
