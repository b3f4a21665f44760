"""The index of a build that is under way: an outline of its tasks, and a receipt for each that is built."""

from contextlib import suppress
from itertools import count
from typing import Any

import msgspec

from prebake import files
from prebake.identity import checksum_of
from prebake.places import Place
from prebake.store.folder import WORK, Folder
from prebake.store.manifest import SourceEntry, TokenizerEntry
from prebake.store.sealed import read_sealed
from prebake.store.shard import Shard

RECEIPTS = f"{WORK}/receipts"
OUTLINES = f"{WORK}/outlines"
BORROWED = f"{WORK}/borrowed"


class FirstValue(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """The type of a kept column in a unit, and the record that shows it."""

    type: str
    section: int
    number: int


class BuiltUnit(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    """What became of a unit."""

    shard: Shard
    size: int  # bytes of records
    progress: int  # stored bytes
    lines: int  # counted only where the unit could be a byte range of a file
    skips: dict[str, int] = {}
    notes: dict[str, int] = {}
    places: tuple[Place, ...] = ()  # of its sections, without credentials
    records: int = 0  # good and bad; one may give several documents or skips
    engine: str = ""
    disagreed: bool = False  # the fast engine was caught giving other ids than the reference
    kept: dict[str, FirstValue] = {}  # for each kept column that has a value
    reused: bool = True  # False only for the run that has just written the shard

    @property
    def has_documents(self) -> bool:
        """A manifest lists only the shards of such units."""
        return bool(self.shard.train.documents or self.shard.validation.documents)


class Receipt(msgspec.Struct, frozen=True, gc=False):
    """What became of a task. Its name leaves out its files' inodes, which some mounts number anew on each machine.

    A long task that is under way, or that a stream built, has one for each unit, and an empty one marks its end.
    """

    units: list[BuiltUnit]
    extent: int  # as `readers.extent` gives it, which a follower cannot ask
    host: str
    stamps: str  # a hash of its files' stamps with their inodes, which is compared only on that host


class SourceOutline(msgspec.Struct, frozen=True, kw_only=True):
    name: str
    kind: str
    fine_tuning: bool
    first_task: int  # among those of all sources
    # For each task. The first three are those of a `Listing`.
    sizes: list[int]
    splits: list[int]
    keys: list[int]
    receipts: list[str]
    validation_by: str = ""  # as in a manifest
    keep: list[str] = []  # the names of its kept columns


class Outline(msgspec.Struct, frozen=True, kw_only=True):
    """What a build writes before it starts: enough to read its receipts, without the raw data."""

    recipe: dict[str, Any]  # as in a manifest
    tokenizer: TokenizerEntry
    test_sets: str  # a hash of their items
    sources: list[SourceOutline]
    borrowed: list[SourceEntry] = []  # those that lose copies of held-out documents. Their files lie in BORROWED
    knows_held_out: bool = True  # the workers read all held-out documents first
    refusal: str = ""  # why it cannot be read before it is finished, if so


def outline_path(version: str) -> str:
    return f"{OUTLINES}/{version}.json"


def read_outline(folder: Folder, version: str) -> Outline | None:
    """The outline of this version, which is its checksum. None if it is missing or damaged."""
    with suppress(FileNotFoundError, msgspec.DecodeError):
        if checksum_of(data := files.read(folder.join(outline_path(version)))) == version:
            return msgspec.json.decode(data, type=Outline)
    from prebake.migrations.manifests import upgraded_outline

    return upgraded_outline(folder, version)


def receipt_path(name: str, unit: int | None = None) -> str:
    return f"{RECEIPTS}/{name}{'' if unit is None else f'-{unit}'}.json"


def read_units(folder: Folder, name: str, first: int = 0, stop: int | None = None) -> Receipt | None:
    """A receipt for these units of a task, if all are built. It lists fewer only where the task ends."""
    if whole := read_sealed(folder.join(receipt_path(name)), Receipt):
        return msgspec.structs.replace(whole, units=whole.units[first:stop])
    units: list[BuiltUnit] = []
    stamps: dict[str, str] = {}  # by host; units that were read from a file since replaced must not pass with the rest
    for number in count(first):
        if not (one := read_sealed(folder.join(receipt_path(name, number)), Receipt)):
            break
        if stamps.setdefault(one.host, one.stamps) != one.stamps:
            break
        units += one.units
        if not one.units or number + 1 == stop:
            return msgspec.structs.replace(one, units=units)
    return None
