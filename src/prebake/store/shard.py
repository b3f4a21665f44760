"""A shard: the documents of one unit, train split first. No other module knows the names of its tensors."""

import functools
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
import numpy as np
from msgspec.structs import astuple
from numpy.typing import NDArray

from prebake.documents import STORED_COLUMNS, DocumentBatch
from prebake.images import NO_IMAGES, between
from prebake.order.arrays import Ints
from prebake.recipe.schema import Split
from prebake.store.checksums import PAGE
from prebake.store.folder import COMPANIONS, SHARDS
from prebake.store.tensors import Serialized, Stored, TensorFile, json_tensor, serialize

_SHORT_READ = 128  # bytes


class Counts(msgspec.Struct, frozen=True, array_like=True, gc=False):
    documents: int = 0
    tokens: int = 0
    trained_tokens: int = 0  # by the loss mask, before any packing


class CompanionEntry(msgspec.Struct, frozen=True, array_like=True, omit_defaults=True, gc=False):
    """A shard's companion as the manifest lists it."""

    key: str
    size: int
    checksum: str
    # Release 0.1 wrote libraries' messages into shards. Where it would have, this is the checksum that its states hold.
    former_shard_checksum: str = ""

    @property
    def stored(self) -> Stored:
        return Stored(companion_path(self.key), self.size, self.checksum)


class DropsEntry(Stored, frozen=True, gc=False):
    """A shard's drop list as the manifest lists it."""

    documents: str  # stands for which documents it drops, whatever for
    counts: Counts
    reasons: dict[str, int]


class Shard(Stored, frozen=True, gc=False):
    """A shard as the manifest lists it."""

    train: Counts = Counts()
    validation: Counts = Counts()
    companion: CompanionEntry | None = None  # release 0.1 wrote none
    drops: DropsEntry | msgspec.UnsetType = msgspec.UNSET
    images: int | msgspec.UnsetType = msgspec.UNSET  # how many its documents hold, if any

    def counts(self, split: Split) -> Counts:
        """Of all that the shard stores for a split."""
        return self.train if split == "train" else self.validation

    def kept(self, split: Split) -> Counts:
        """The same without the dropped documents."""
        if not self.drops or split != "train":
            return self.counts(split)
        return Counts(*map(operator.sub, astuple(self.train), astuple(self.drops.counts)))

    @property
    def content(self) -> str:
        """Stands for the documents that readers get, in the keys of layouts and in saved states."""
        return self.checksum + self.drops.documents if self.drops else self.checksum

    def documents(self, split: Split) -> range:
        """The numbers of a split's documents in this shard."""
        first = 0 if split == "train" else self.train.documents
        return range(first, first + self.counts(split).documents)

    @property
    def companion_file(self) -> Stored | None:
        return self.companion.stored if self.companion else None

    def files(self) -> list[Stored]:
        """The shard, its companion and its drop list. store/images.py finds its images."""
        return [self, *([self.companion.stored] if self.companion else ()), *([self.drops] if self.drops else ())]

    @property
    def former_checksum(self) -> str:
        """The checksum by which a state of release 0.1 knows this shard."""
        return (self.companion.former_shard_checksum if self.companion and not self.drops else "") or self.content

    def slices(self, split: Split, start: int, stop: int) -> Sequence[tuple[Stored, str, int, int]]:
        """What `Folder.prefetch` must fetch so that these tokens can be read."""
        masked = self.counts(split).trained_tokens < self.counts(split).tokens
        return [(self, "tokens", start, stop), (self, "loss_mask", start // 8, (stop + 7) // 8)][: 1 + masked]


class Reject(msgspec.Struct, frozen=True, array_like=True):
    """A bad record, placed within its unit, so that a shard does not depend on where its input lies."""

    section: int
    number: int
    cause: str
    way_out: str


def token_dtype(vocab_size: int) -> np.dtype[Any]:
    return np.dtype("<u2" if vocab_size <= 2**16 else "<u4")


def shard_path(key: str) -> str:
    return f"{SHARDS}/{key}.safetensors"


def companion_path(key: str) -> str:
    return f"{COMPANIONS}/{key}.safetensors"


def image_count(table: Ints) -> int | msgspec.UnsetType:
    """For a shard's entry, which says nothing of images unless it has some."""
    return len(table) or msgspec.UNSET


def split_counts(documents: DocumentBatch, train_documents: int) -> tuple[Counts, Counts]:
    """The counts of the first so many documents, and of the others."""

    def count(first: int, last: int) -> Counts:
        start, stop, mask = int(documents.offsets[first]), int(documents.offsets[last]), documents.mask
        return Counts(last - first, stop - start, stop - start if mask is None else int(mask[start:stop].sum()))

    return count(0, train_documents), count(train_documents, len(documents))


def serialize_shard(
    documents: DocumentBatch,
    train_documents: int,
    vocab_size: int,
    skips: Mapping[str, int] = {},
    notes: Mapping[str, int] = {},
    rejects: Sequence[Reject] = (),
) -> Serialized:
    tensors = {"tokens": documents.tokens.astype(token_dtype(vocab_size)), "offsets": documents.offsets}
    tensors |= documents.stored_columns()
    if documents.mask is not None:
        tensors["loss_mask"] = np.packbits(documents.mask, bitorder="little")
    if len(documents.images):
        tensors["images"] = documents.images
    if rejects:
        tensors["rejects"] = json_tensor(rejects)
    train, validation = split_counts(documents, train_documents)
    metadata = {"train": train, "validation": validation, "skips": dict(skips), "notes": dict(notes)}
    return serialize(tensors, metadata, pages=False)


class ShardReader:
    """Reads parts of an open shard. Documents are given by their numbers, and tokens by their offsets in the shard."""

    def __init__(self, file: TensorFile) -> None:
        self.file = file
        self.masked = "loss_mask" in file.tensors
        _, _, self._first_byte, self.token_size = file.tensors["tokens"]
        self._short_tokens, self._short_masks = _ShortReads(file), _ShortReads(file)

    def entry(self, path: str) -> Shard:
        """The shard as a manifest would list it under this path, without a companion."""
        train, validation = (Counts(*self.file.metadata[split]) for split in ("train", "validation"))
        return Shard(path, self.file.size, self.file.checksum, train, validation, images=image_count(self.images))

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
        bits = np.unpackbits(self.mask_bits(start, stop), bitorder="little")
        return bits[start % 8 : start % 8 + stop - start].view(np.bool_)

    # The loader joins many short reads before it converts them, which is much quicker than an array for each.

    def token_bytes(self, start: int, stop: int) -> bytes:
        offset, size = self._first_byte + start * self.token_size, (stop - start) * self.token_size
        return self.file.read_bytes(offset, size) if size > _SHORT_READ else self._short_tokens.read(offset, size)

    def mask_bits(self, start: int, stop: int) -> NDArray[np.uint8]:
        """The bytes that hold these tokens' bits of the mask. The first token has bit `start % 8`."""
        first, size = self.file.tensors["loss_mask"].offset + start // 8, (stop + 7) // 8 - start // 8
        read = self.file.read_bytes if size > _SHORT_READ else self._short_masks.read
        return np.frombuffer(read(first, size), np.uint8)


class _ShortReads:
    """A row of tiny documents takes thousands of pieces from each page, so the page that was read last is kept."""

    def __init__(self, file: TensorFile) -> None:
        self._file = file
        self._kept = 0, b""  # one value, so that threads never see an offset with another's bytes

    def read(self, offset: int, size: int) -> bytes:
        start, data = self._kept
        if offset < start or offset + size > start + len(data):
            file = self._file
            start = offset - (offset - file.data_start) % PAGE
            data = file.read_bytes(start, min(max(PAGE, offset + size - start), file.size - start))
            self._kept = start, data
        return data[offset - start : offset - start + size]
