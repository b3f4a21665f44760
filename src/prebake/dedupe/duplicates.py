"""Find the train documents that repeat an earlier one, in bounded memory and on any number of workers.

All documents are put in one order: the held-out ones, then the train documents by source and in input order. One is
dropped if it matches any earlier one. That needs no table of clusters, and no step depends on who runs it:

    for each batch of documents    their keys: one for the whole document, and one for each band of its signature
    for each partition of keys     pairs of documents that share a key
    for each batch again           compare the signatures of its pairs, and write its drop lists

A document's id is the number of its piece (one split of one shard) in the high bits, and its number in the shard.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from prebake import files, identity, messages
from prebake.dedupe import disk_sort, minhash
from prebake.dedupe.disk_sort import OnWorkers, Run, Slice
from prebake.dedupe.signing import Signed, signature_path
from prebake.errors import StorageError
from prebake.order.arrays import Ints, batches, groups, offsets_of
from prebake.recipe.schema import Split
from prebake.store.drops import Drop, kept_documents, with_drops
from prebake.store.folder import MATCHING, Folder
from prebake.store.sealed import read_sealed, seal
from prebake.store.shard import Shard
from prebake.store.tensors import serialize

BATCH_DOCUMENTS = 100_000
_BATCH_PIECES = 32  # so that long documents, of which a shard has few, are shared among workers too
_PARTITION_KEYS = 1_500_000
_MOST_SENT = 8  # documents of a batch with one key; the others have been paired within the batch
_AT_ONCE = 2048  # signatures
_PIECE = 2**32


class Piece(NamedTuple):
    """The documents of one shard that belong to one split."""

    source: int
    position: int  # of the shard in its source
    split: Split
    shard: Shard
    signatures: str  # their key


class _Search(NamedTuple):
    """The settings of one search, which each of its steps is given."""

    work: str  # the folder for this search's own files
    threshold: float | None  # None to match equal documents only
    held_out_pieces: int


def drop_duplicates(
    folder: Folder, pieces: Sequence[Piece], threshold: float | None, on_workers: OnWorkers
) -> list[Shard]:
    """The shard of each train piece, with its duplicates added to its drop list. The held-out pieces come first."""
    key = identity.search_key(threshold, pieces)
    search = _Search(f"{MATCHING}/{key}", threshold, sum(piece.split == "validation" for piece in pieces))
    result = folder.join(f"{search.work}.json")
    if (found := _read_result(folder, result)) is None:
        try:
            found = _search(folder, search, pieces, on_workers)
        except (FileNotFoundError, StorageError):  # another process has finished, and removed the working files
            if (found := _read_result(folder, result)) is None:
                raise
        files.write(result, [seal(found)])
    for file in files.walk(folder.join(search.work)):
        files.remove(file.url)
    return found


def _read_result(folder: Folder, url: str) -> list[Shard] | None:
    """What an earlier search found, if all its drop lists are still there."""
    found = read_sealed(url, list[Shard])
    with suppress(FileNotFoundError):
        if all(files.stat(folder.address(s.drops.path)).size == s.drops.size for s in found or () if s.drops):
            return found
    return None


def _search(folder: Folder, search: _Search, pieces: Sequence[Piece], on_workers: OnWorkers) -> list[Shard]:
    table = [(piece.source, piece.position, *np.frombuffer(bytes.fromhex(piece.signatures), "<i8")) for piece in pieces]
    serialize({"pieces": np.array(table, np.int64)}, {}).write(folder.url, f"{search.work}/pieces", replace=True)
    sizes = [piece.shard.counts(piece.split).documents for piece in pieces]
    batched = [(batch.start, pieces[batch]) for batch in batches(sizes, BATCH_DOCUMENTS, _BATCH_PIECES)]
    keys_each = 1 + (minhash.BINS // minhash.band_size(search.threshold) if search.threshold else 0)
    count = 1 + keys_each * sum(sizes) // _PARTITION_KEYS
    by_key = [-(2**63) + number * 2**64 // count for number in range(count)]
    by_document = [first * _PIECE for first, _ in batched]
    key_cuts, pair_cuts = disk_sort.next_cuts(by_key), disk_sort.next_cuts(by_document)

    sent = list(on_workers(_send_keys, ((search, first, some, key_cuts, pair_cuts) for first, some in batched)))
    shared = list(disk_sort.partitions([keys for keys, _ in sent], by_key, search.work, on_workers))
    paired = on_workers(_pair, ((search, number, slices, pair_cuts) for number, slices in enumerate(shared)))
    pairs = list(disk_sort.partitions([*(within for _, within in sent), *paired], by_document, search.work, on_workers))
    calls = ((search, first, some, slices) for (first, some), slices in zip(batched, pairs, strict=True))
    return list(chain.from_iterable(on_workers(_compare, calls)))


def _send_keys(
    folder: Folder, search: _Search, first: int, pieces: Sequence[Piece], key_cuts: list[int], pair_cuts: list[int]
) -> tuple[Run, Run]:
    """A batch's keys, and the pairs within it. Of a text that it holds a million times, only a few copies travel."""

    @cache
    def keys() -> Ints:
        rows = (_keys(folder, search, number, piece) for number, piece in enumerate(pieces, first))
        return disk_sort.distinct(np.concatenate([np.zeros((0, 2), np.int64), *chain.from_iterable(rows)]))

    def sent() -> Ints:
        return keys()[np.arange(len(keys())) - _bucket_starts(keys()) < _MOST_SENT]

    return (
        disk_sort.write_run(folder, f"{search.work}/keys-{first}", key_cuts, sent),
        disk_sort.write_run(folder, f"{search.work}/within-{first}", pair_cuts, lambda: _pairs(keys())),
    )


def _keys(folder: Folder, search: _Search, number: int, piece: Piece) -> Iterator[Ints]:
    """Rows of a key and the id of its document. Documents that are dropped already match nothing."""
    signed = Signed(folder.open_path(signature_path(piece.signatures)))
    kept = kept_documents(folder, piece.shard, piece.split)
    for start in range(0, len(kept), _AT_ONCE):
        documents = kept[start : start + _AT_ONCE]
        yield np.stack((signed.digests(documents)[:, 0], number * _PIECE + documents), axis=1)
        if search.threshold:
            signatures = signed.minhash(documents)
            long = signatures.any(axis=1)
            keys = minhash.band_keys(signatures[long], minhash.band_size(search.threshold)).view(np.int64)
            yield np.stack((keys.ravel(), np.repeat(number * _PIECE + documents[long], keys.shape[1])), axis=1)


def _pair(folder: Folder, search: _Search, number: int, slices: list[Slice], cuts: list[int]) -> Run:
    def pairs() -> Ints:
        return _pairs(disk_sort.distinct(disk_sort.read_slices(folder, slices)))

    return disk_sort.write_run(folder, f"{search.work}/pairs-{number}", cuts, pairs)


def _bucket_starts(keys: Ints) -> Ints:
    """For each of these ordered rows, the first that has its key."""
    starts: Ints = np.maximum.accumulate(np.arange(len(keys)) * (keys[:, 0] != np.roll(keys[:, 0], 1)))
    return starts


def _pairs(keys: Ints) -> Ints:
    """Rows of a document and an earlier one with the same key: the first such, and the one just before it."""
    starts = _bucket_starts(keys)
    later = np.flatnonzero(starts < np.arange(len(keys)))
    apart = later[starts[later] < later - 1]
    return keys[:, 1][np.stack((np.concatenate([later, apart]), np.concatenate([starts[later], apart - 1])), axis=1)]


def _compare(folder: Folder, search: _Search, first: int, pieces: Sequence[Piece], slices: list[Slice]) -> list[Shard]:
    """Drop those of a batch's documents that match the earlier one of a pair. Returns the batch's train shards."""
    pairs = disk_sort.distinct(disk_sort.read_slices(folder, slices))
    pairs = pairs[pairs[:, 0] >= search.held_out_pieces * _PIECE]
    table = folder.open_path(f"{search.work}/pieces")
    known = {number: table.read("pieces", number, number + 1)[0] for number in np.unique(pairs // _PIECE).tolist()}

    def look_up(part: Any, ids: Ints) -> Any:
        """Some part of these documents' signatures."""
        wanted, places = np.unique(ids, return_inverse=True)
        rows = [
            part(Signed(folder.open_path(signature_path(known[number][2:].tobytes().hex()))), wanted[own] % _PIECE)
            for number, own in groups(wanted // _PIECE)
        ]
        return np.concatenate(rows)[places.reshape(ids.shape)]

    alike = np.zeros(len(pairs))
    for start in range(0, len(pairs), 16 * _AT_ONCE):
        some, scores = pairs[start : start + 16 * _AT_ONCE], alike[start : start + 16 * _AT_ONCE]
        if search.threshold:
            scores[:] = np.minimum(minhash.similarity(*look_up(Signed.minhash, some).swapaxes(0, 1)), 0.999)
        scores[np.equal(*look_up(Signed.digests, some).swapaxes(0, 1)).all(axis=1)] = 1
    matching = np.flatnonzero(alike >= min(search.threshold or 1, 0.999))
    chosen = matching[np.unique(pairs[matching, 0], return_index=True)[1]]  # the earliest match of each document

    def drop(index: int) -> Drop:
        (later, earlier), score = pairs[index].tolist(), float(alike[index])
        reason = messages.DUPLICATE if score == 1 else messages.NEAR_DUPLICATE
        source, position = known[earlier // _PIECE][:2].tolist()
        held_out = earlier // _PIECE < search.held_out_pieces
        return Drop(
            later % _PIECE, messages.HELD_OUT if held_out else reason, (source, position, earlier % _PIECE), score
        )

    edges = offsets_of(np.bincount(pairs[chosen, 0] // _PIECE - first, minlength=len(pieces))).tolist()
    return [
        with_drops(folder, piece.shard, list(map(drop, chosen[edges[number] : edges[number + 1]].tolist())))
        for number, piece in enumerate(pieces)
        if piece.split == "train"
    ]
