"""A reader's saved place: small JSON, from which a run goes on on any number of ranks."""

import base64
import functools
import zlib
from collections.abc import Callable, Mapping
from typing import Annotated, Any

import msgspec
import numpy as np
from msgspec.structs import replace

from prebake import identity
from prebake.errors import UsageError
from prebake.loading.order import Order, SourceState
from prebake.loading.reading import Reading
from prebake.order.mixing import Mark
from prebake.order.progress import squeezed
from prebake.recipe.schema import Positive, RowSettings, Split, Stage
from prebake.store.index import Listing
from prebake.store.manifest import TokenizerEntry, read_tokenizer
from prebake.tokenizer.spec import vocabulary_of

ORDER_VERSION = 2
Count = Annotated[int, msgspec.Meta(ge=0)]

# A state's keys never change, so later settings are not among those that it shows.
_DESCRIBED = (
    "seq_len",
    "packing",
    "stride",
    "attend_across",
    "overlong",
    "seed",
    "shuffle",
    "shuffle_window",
    "mix_by",
)
READING = (*_DESCRIBED, "share_prefixes")  # the settings that decide one source's rows
_LISTED_TASKS = 2**20
_LISTED_SIZE = 400_000  # bytes


class Vocabulary(msgspec.Struct, frozen=True, array_like=True):
    name: str
    file: str  # the checksum of tokenizer.json
    size: int
    digest: str


class Setup(msgspec.Struct, frozen=True, kw_only=True):
    """The part of a state that stays the same from step to step."""

    split: Split
    settings: RowSettings  # with the stages that have begun
    later_stages: tuple[Stage, ...]  # as they were planned; a resumed run may change them freely
    weights: dict[str, float] | None
    small_start: bool
    vocabulary: Vocabulary
    read: list[str]  # the sources of those stages
    sources: dict[str, SourceState]  # also of those that are no longer read, in case they come back
    start: Mark  # where the run began, or last changed
    earlier: dict[str, list[SourceState]] = {}  # as in an `Order`
    lists: list[tuple[str, ...]] = []  # of exclusions; in a stored state, the sources have only their numbers
    former: Any = None  # for `migrations`, if the run keeps the order of an earlier release


class Position(msgspec.Struct, frozen=True, kw_only=True):
    """The part of a state that moves."""

    order_version: int = ORDER_VERSION
    step: Count
    global_batch_size: Positive
    steps_from: tuple[Count, Count]
    mark: Mark
    again: tuple[Count, Count] | None = None


def state_of(order: Order, position: Position, given: Order) -> dict[str, Any]:
    """The state of a reader that was `given` one order, and has come to a position in this one.

    torch.distributed.checkpoint loads only the keys that a new reader's state has. So the keys never change, in a run
    or between releases, and all that matters is in the string "ledger". Only the "weights" have keys that depend on
    the mix, by which the checkpoints of release 2 are loaded.
    """
    if (stage := position.mark.stage or 0) not in order.encoded:
        lists: dict[tuple[str, ...], tuple[str, ...]] = {}  # a long one would else be stored for each source
        setup = _with_exclusions(setup_of(order, stage), lambda own: lists.setdefault(own, (str(len(lists)),)))
        order.encoded[stage] = _encoded(replace(setup, lists=list(lists)))
    text = f"{_encoded(position)}:{order.encoded[stage]}"
    return {
        "step": position.step,
        "rows": position.mark.row,
        "global_batch_size": position.global_batch_size,
        "order": {"order_version": ORDER_VERSION, **described_order(given)},
        "ledger": f"{identity.checksum_of(text.encode())}:{text}",
    }


def described_order(order: Order) -> dict[str, Any]:
    """What decides the first rows of an order, for people and for exports."""
    data = identity.key_of(
        [(source.name, source.fingerprint.content or source.fingerprint.plan) for source in order.sources]
    )
    weights = dict(order.weights) if order.weights else None
    settings = {name: getattr(order.settings, name) for name in _DESCRIBED}
    return {"data": data, "split": order.split, "weights": weights, **settings}


def reading_settings(settings: RowSettings) -> dict[str, Any]:
    return {name: getattr(settings, name) for name in READING} | {"overlong": settings.cutting}


def sources_read(order: Order, stage: int) -> list[str]:
    """The sources that have a share in the first so many stages, or before them."""
    mixes = [order.weights, *(each.weights for each in order.settings.stages[:stage])]
    return [name for name in order.readings if any(not weights or weights.get(name) for weights in mixes)]


def setup_of(order: Order, stage: int) -> Setup:
    read = sources_read(order, stage)
    readings = [order.readings[name] for name in read]
    listings = [b""] * len(read)
    if sum(len(reading.source.column("splits")) for reading in readings) <= _LISTED_TASKS:
        listings = [_listing(reading) for reading in readings]
        listings = listings if sum(map(len, listings)) <= _LISTED_SIZE else [b""] * len(read)
    return Setup(
        split=order.split,
        settings=replace(order.settings, stages=order.settings.stages[:stage]),
        later_stages=order.settings.stages[stage:],
        weights=dict(order.weights) if order.weights else None,
        small_start=order.small_start,
        vocabulary=vocabulary(order.folder.url, order.tokenizer),
        read=read,
        sources={**order.states, **dict(zip(read, map(source_state, readings, listings), strict=True))},
        start=order.marks[0],
        earlier={name: list(states) for name, states in order.earlier.items()},
        former=order.former,
    )


def source_state(reading: Reading, listing: bytes = b"") -> SourceState:
    source, settings = reading.source, reading_settings(reading.settings)
    how = settings, reading.sizes, reading.key, reading.epoch, reading.progress
    chosen = reading.selection, reading.repeat
    return SourceState(source.fingerprint, source.version, *how, listing, *chosen, digests=source.digests)


def vocabulary(root: str, entry: TokenizerEntry, size: int | None = None) -> Vocabulary:
    """Stands for what the first so many ids mean."""
    file, size = entry.files.get("tokenizer.json", ""), size or entry.vocab_size
    return Vocabulary(entry.name, file, size, file and _digest(read_tokenizer(root, entry), size))


def read_state(saved: Mapping[str, Any]) -> tuple[Setup, Position]:
    """The two parts of a state. It is refused if it is damaged, or contradicts itself."""
    checksum, _, text = saved["ledger"].partition(":")
    if checksum != identity.checksum_of(text.encode()):
        raise damaged("it does not match its checksum")
    moving, steady = (zlib.decompress(base64.b64decode(part)) for part in text.split(":"))
    if (version := msgspec.msgpack.decode(moving)["order_version"]) != ORDER_VERSION:
        raise other_version(version)
    position = msgspec.msgpack.decode(moving, type=Position)
    stated = {"step": position.step, "rows": position.mark.row, "global_batch_size": position.global_batch_size}
    if other := next((key for key, value in stated.items() if saved.get(key, value) != value), None):
        raise contradiction(f"it was saved with {other} {stated[other]:,}, and now has {saved[other]!r}")
    setup = msgspec.msgpack.decode(steady, type=Setup)
    return _with_exclusions(setup, lambda number: setup.lists[int(number[0])]), position


def damaged(cause: str) -> UsageError:
    return UsageError(f"The saved state is damaged: {cause}.\nLoad another checkpoint.")


def other_version(version: Any) -> UsageError:
    return UsageError(
        f"Cannot resume: the state is for version {version} of the order of rows, and this prebake has version "
        f"{ORDER_VERSION}.\nResume with the release that saved it."
    )


def contradiction(cause: str) -> UsageError:
    return UsageError(
        f"Cannot resume: the state contradicts itself: {cause}.\nLoad it as it was saved. For another batch size "
        "pass allow_changes=True, and to pass over steps use loader.skip."
    )


def _encoded(part: Setup | Position) -> str:
    return base64.b64encode(zlib.compress(msgspec.msgpack.encode(part), 1)).decode()


def _with_exclusions(setup: Setup, change: Callable[[tuple[str, ...]], tuple[str, ...]]) -> Setup:
    def changed(state: SourceState) -> SourceState:
        own = state.selection.exclude
        return replace(state, selection=replace(state.selection, exclude=change(own))) if own else state

    sources = {name: changed(state) for name, state in setup.sources.items()}
    return replace(setup, sources=sources, earlier={name: [*map(changed, own)] for name, own in setup.earlier.items()})


def _listing(reading: Reading) -> bytes:
    columns = (reading.source.column(name).astype(np.int64) for name in Listing._fields)
    return msgspec.msgpack.encode([squeezed(np.diff(column, prepend=0)) for column in columns])


@functools.lru_cache(maxsize=2)
def _digest(tokenizer_json: bytes, size: int) -> str:
    return identity.key_of(sorted((n, token) for token, n in vocabulary_of(tokenizer_json).items() if n < size))
