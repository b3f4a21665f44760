"""A shard: the documents of one unit, train split first. No other module knows the names of its tensors."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np
from msgspec.structs import astuple
from numpy.typing import NDArray

from prebake.documents import STORED_COLUMNS, DocumentBatch
from prebake.identity import content_key, key_of, shard_key
from prebake.images import NO_IMAGES, between
from prebake.order.arrays import Ints
from prebake.recipe.schema import Split
from prebake.store.folder import COMPANIONS, SHARDS
from prebake.store.tensors import Serialized, Stored, TensorFile, serialize


class Counts(msgspec.Struct, frozen=True, array_like=True, gc=False):
    documents: int = 0
    tokens: int = 0
    trained_tokens: int = 0  # by the loss mask, before any packing


class CompanionEntry(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """A shard's companion as the manifest lists it."""

    key: str
    size: int
    checksum: str

    @property
    def stored(self) -> Stored:
        return Stored(companion_path(self.key), self.size, self.checksum)


class DropsEntry(Stored, frozen=True, gc=False):
    """A shard's drop list as the manifest lists it."""

    documents: str  # stands for which documents it drops, whatever for
    counts: Counts  # of its train documents
    reasons: dict[str, int]
    validation: Counts | msgspec.UnsetType = msgspec.UNSET  # of its held-out ones, if it has any


class Shard(Stored, frozen=True, gc=False):
    """A shard as the manifest lists it."""

    train: Counts = Counts()
    validation: Counts = Counts()
    companion: CompanionEntry | None = None  # release 0.1 wrote none
    drops: DropsEntry | msgspec.UnsetType = msgspec.UNSET
    columns: Stored | msgspec.UnsetType = msgspec.UNSET  # the file of those that its source keeps
    images: int | msgspec.UnsetType = msgspec.UNSET  # how many its documents hold, if any
    digest: str = ""  # its `shard_digest`, which formats 1 and 2 lack

    def counts(self, split: Split) -> Counts:
        """Of all that the shard stores for a split."""
        return self.train if split == "train" else self.validation

    def kept(self, split: Split) -> Counts:
        """The same without the dropped documents."""
        dropped = self.drops and (self.drops.counts if split == "train" else self.drops.validation)
        stored = self.counts(split)
        return Counts(*map(operator.sub, astuple(stored), astuple(dropped))) if dropped else stored

    @property
    def content(self) -> str:
        """Stands for what would be trained: the documents, their split, and which of them are dropped.

        Without a digest the file's checksum stands in, which covers all of that too.
        """
        return (self.digest or self.checksum) + (self.drops.documents if self.drops else "")

    def documents(self, split: Split) -> range:
        """The numbers of a split's documents in this shard."""
        first = 0 if split == "train" else self.train.documents
        return range(first, first + self.counts(split).documents)

    @property
    def checksums_file(self) -> Stored | None:
        return self.companion.stored if self.companion and not self.digest else None

    def files(self) -> list[Stored]:
        """The shard, its companion, its drop list and its kept columns. store/images.py finds its images."""
        beside = self.companion and self.companion.stored, self.drops, self.columns
        return [self, *(file for file in beside if file)]

    def slices(self, split: Split, start: int, stop: int) -> Sequence[tuple[Stored, str, int, int]]:
        """What `Folder.prefetch` must fetch so that these tokens can be read."""
        masked = self.counts(split).trained_tokens < self.counts(split).tokens
        return [(self, "tokens", start, stop), (self, "loss_mask", start // 8, (stop + 7) // 8)][: 1 + masked]


def token_dtype(vocab_size: int) -> np.dtype[Any]:
    return np.dtype("<u2" if vocab_size <= 2**16 else "<u4")


def shard_path(key: str) -> str:
    return f"{SHARDS}/{key}.safetensors"


def companion_path(key: str) -> str:
    return f"{COMPANIONS}/{key}.safetensors"


def split_counts(documents: DocumentBatch, train_documents: int) -> tuple[Counts, Counts]:
    """The counts of the first so many documents, and of the others."""

    def count(first: int, last: int) -> Counts:
        start, stop, mask = int(documents.offsets[first]), int(documents.offsets[last]), documents.mask
        return Counts(last - first, stop - start, stop - start if mask is None else int(mask[start:stop].sum()))

    return count(0, train_documents), count(train_documents, len(documents))


def shard_digest(documents: DocumentBatch, train_documents: int) -> str:
    """Stands for the documents' ids, masks, stored values, images and split, however a file holds them."""
    parts = {"tokens": documents.tokens.astype("<u4", copy=False), "offsets": documents.offsets}
    parts |= documents.stored_columns() | {"images": documents.images}
    if documents.mask is not None and not documents.mask.all():
        parts["mask"] = np.packbits(documents.mask)
    hashes = {name: content_key([np.ascontiguousarray(part).data])[0] for name, part in parts.items() if len(part)}
    return key_of(train_documents, hashes)


def serialize_shard(
    documents: DocumentBatch, train_documents: int, vocab_size: int, unit: str = ""
) -> tuple[Shard, Serialized]:
    """A shard's entry, still without a companion, and its bytes. `unit` is the `unit_key` of its input."""
    tensors = {"tokens": documents.tokens.astype(token_dtype(vocab_size)), "offsets": documents.offsets}
    tensors |= documents.stored_columns()
    if documents.mask is not None:
        tensors["loss_mask"] = np.packbits(documents.mask, bitorder="little")
    if len(documents.images):
        tensors["images"] = documents.images
    train, validation = split_counts(documents, train_documents)
    digest, images = shard_digest(documents, train_documents), len(documents.images) or msgspec.UNSET
    serialized = serialize(tensors, {"train": train, "validation": validation, "digest": digest})
    file = serialized.describe(shard_path(shard_key(unit, serialized.checksum)))
    return Shard(file.path, file.size, file.checksum, train, validation, images=images, digest=digest), serialized


class ShardReader:
    """Reads parts of an open shard. Documents are given by their numbers, and tokens by their offsets in the shard."""

    def __init__(self, file: TensorFile) -> None:
        self.file = file
        self.masked = "loss_mask" in file.tensors
        self.token_size = file.tensors["tokens"].stride
        # The loader joins many short reads before it converts them, which is much quicker than an array for each.
        self.token_bytes = file.slicer("tokens")
        self.mask_bytes = file.slicer("loss_mask" if self.masked else "tokens")  # the first token has the lowest bit

    @functools.cached_property
    def images(self) -> Ints:
        """The table of all its images."""
        return self.file.read("images") if "images" in self.file.tensors else NO_IMAGES

    def documents(self, numbers: range | None = None) -> DocumentBatch:
        """Consecutive documents, or all of them."""
        offsets = self.offsets(numbers)
        start, stop = int(offsets[0]), int(offsets[-1])
        mask = self.mask(start, stop) if self.masked else None
        images = between(self.images, start, stop) if len(self.images) else NO_IMAGES
        return DocumentBatch(self.tokens(start, stop), offsets - start, mask, None, self.columns(numbers), images)

    def columns(self, numbers: range | None = None) -> dict[str, NDArray[Any]]:
        """What is stored beside these documents. Only pairs and feedback have anything."""
        bounds = () if numbers is None else (numbers.start, numbers.stop)
        return {name: self.file.read(name, *bounds) for name in STORED_COLUMNS if name in self.file.tensors}

    def offsets(self, numbers: range | None = None) -> Ints:
        """Where each of these documents starts, and last where they end."""
        return self.file.read("offsets", *(() if numbers is None else (numbers.start, numbers.stop + 1)))

    def tokens(self, start: int, stop: int) -> NDArray[Any]:
        return self.file.read("tokens", start, stop)

    def mask(self, start: int, stop: int) -> NDArray[np.bool_]:
        """Which of these tokens are trained."""
        if not self.masked:
            return np.ones(stop - start, np.bool_)
        bits = np.unpackbits(self.file.read("loss_mask", start // 8, (stop + 7) // 8), bitorder="little")
        return bits[start % 8 : start % 8 + stop - start].view(np.bool_)
