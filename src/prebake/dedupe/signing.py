"""A shard's signatures. They are kept among the working files, so that adding input signs only the new shards."""

from bisect import bisect_right
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from prebake import identity
from prebake.dedupe import minhash
from prebake.documents import CHOSEN_TOKENS, OPENING, SHARED_TOKENS, DocumentBatch
from prebake.errors import StorageError
from prebake.order.arrays import Ints, offsets_of, ranges
from prebake.store.companion import CompanionReader
from prebake.store.folder import SIGNATURES, Folder
from prebake.store.shard import Shard, ShardReader
from prebake.store.tensors import TensorFile, serialize
from prebake.tokenizer.decoding import decoder
from prebake.tokenizer.finding import MAIN
from prebake.tokenizer.spec import TokenizerSpec


@dataclass(frozen=True)
class Signed:
    """The signatures of one shard. `digests` stand for the whole of each document, and `minhash` for its parts."""

    file: TensorFile

    def digests(self, numbers: Ints) -> Ints:
        return self._rows("digests", numbers)

    def minhash(self, numbers: Ints) -> minhash.Signatures:
        return self._rows("minhash", numbers)

    def _rows(self, name: str, numbers: Ints) -> NDArray[Any]:
        first, last = int(numbers.min()), int(numbers.max())
        if last - first < 64 * len(numbers):
            return self.file.read(name, first, last + 1)[numbers - first]
        return np.concatenate([self.file.read(name, number, number + 1) for number in numbers.tolist()])


def signature_path(key: str) -> str:
    return f"{SIGNATURES}/{key}.safetensors"


def sign_shard(folder: Folder, tokenizer: TokenizerSpec, shard: Shard, near: bool) -> str:
    """Write a shard's signatures unless they are there, and return their key."""
    key = identity.signature_key(shard.checksum, near)
    with suppress(FileNotFoundError, StorageError):
        folder.open_path(signature_path(key)).verify()
        return key
    documents = ShardReader(folder.open(shard)).documents()
    openings = CompanionReader(folder.open(shard.companion.stored)).column(OPENING) if shard.companion else None
    tokens, offsets = documents.tokens, documents.offsets
    if openings is not None or shard.images:
        openings = np.zeros(len(documents), np.int64) if openings is None else openings
        tokens, offsets = _what_is_said(documents, openings, tokenizer)
    data = tokens.data
    digests = [identity.document_digest(data[start:stop]) for start, stop in pairwise(offsets.tolist())]
    tokens = tokens.astype(np.uint32) if shard.images else tokens
    for number, names in documents.image_names().items():  # the same words about another image are no copy
        digests[number] = identity.document_digest(digests[number] + names)
        tokens[offsets[number] : offsets[number + 1]] ^= identity.split_lot(names) >> 32
    tensors: dict[str, NDArray[Any]] = {"digests": np.frombuffer(b"".join(digests), np.int64).reshape(-1, 2)}
    if near:
        tensors["minhash"] = minhash.sign(tokens, offsets)
    serialize(tensors, {}).write(folder.url, signature_path(key), replace=True)
    return key


def _what_is_said(documents: DocumentBatch, openings: Ints, tokenizer: TokenizerSpec) -> tuple[NDArray[Any], Ints]:
    """Chats without their special tokens, and without all that precedes the first turn: system prompt and tools.

    What is left of a template between two turns is a few tokens, too few to make shingles of their own.
    """
    starts, skipped = documents.offsets[:-1], _opening_tokens(documents, openings, tokenizer)
    special = np.zeros(tokenizer.vocab_size, np.bool_)
    special[[tokenizer.end_id, *(token.id for token in tokenizer.added if not token.content.isspace())]] = True
    kept = ~special[documents.tokens]
    kept[ranges(starts, skipped)] = False
    if CHOSEN_TOKENS in documents.columns:  # a pair holds its prompt twice
        second, shared = (documents.columns[name].astype(np.int64) for name in (CHOSEN_TOKENS, SHARED_TOKENS))
        kept[ranges(starts + second, shared)] = False
    # A chat that was cut within its opening is compared as it is.
    emptied = np.flatnonzero(np.diff(offsets_of(kept)[documents.offsets]) == 0)
    kept[ranges(starts[emptied], documents.lengths[emptied])] = True
    return documents.tokens[kept], offsets_of(kept)[documents.offsets]


def _opening_tokens(documents: DocumentBatch, openings: Ints, tokenizer: TokenizerSpec) -> Ints:
    """How many of each document's tokens lie within the first so many characters of its text."""
    decode = decoder(tokenizer.files[MAIN])
    known: dict[int, NDArray[Any]] = {}  # by their number of characters: most chats open alike
    counts = []
    for (start, stop), characters in zip(pairwise(documents.offsets.tolist()), openings.tolist(), strict=True):
        ids, opening = documents.tokens[start:stop], known.get(characters)
        if opening is None or ids[: len(opening)].tobytes() != opening.tobytes():
            lengths = range(1, min(len(ids), 4 * characters) + 1)
            count = bisect_right(lengths, characters, key=lambda n, ids=ids: len(decode(ids[:n].tolist())))  # type: ignore[misc]
            opening = known[characters] = ids[:count]
        counts.append(len(opening))
    return np.array(counts, np.int64)
