"""From a recipe to a stream. Nothing is tokenized until a row is read."""

import logging
from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

from msgspec.structs import replace

from prebake import files, identity
from prebake.builder.borrowing import lent_sources
from prebake.builder.holding_out import remember_rules
from prebake.builder.inputs import find_inputs, list_inputs
from prebake.builder.output import reserve
from prebake.builder.plan import announce, make_plan
from prebake.builder.publish import holds_another_recipe, outline_of, store_tokenizer
from prebake.builder.queue import check_executor
from prebake.builder.screening import announce_test_sets
from prebake.errors import UsageError, printable
from prebake.loading.choosing import choose
from prebake.loading.order import Order, checked_split
from prebake.loading.sources import Data, Source, StoredSource
from prebake.order.windows import DEFAULT_WINDOW
from prebake.recipe.schema import Recipe, Split
from prebake.recipe.values import format_size
from prebake.runtime.rank import is_first_rank
from prebake.store.cache import ChunkCache
from prebake.store.folder import WORK, Folder
from prebake.store.index import stored_sizes
from prebake.store.manifest import opened_in, version_of
from prebake.store.outline import BORROWED, Outline, outline_path
from prebake.store.versions import read_version
from prebake.streaming.listing import SharedListing
from prebake.streaming.source import Stream, StreamedSource

_WINDOWS_IN_CACHE = 3  # the one that is read, the next, and room for readers that are behind
_open: WeakKeyDictionary[Stream, Split] = WeakKeyDictionary()  # the streams of this process


def start_stream(recipe: Recipe, cache: str, split: Split, limit: int | None, workers: int | None) -> Order:
    """The order of a recipe's rows, which are built in `cache` as they are read. It holds at most `limit` bytes."""
    check_executor("local", workers)
    checked_split(split)
    refuse_unstreamable(recipe)
    if files.is_remote(cache):
        raise UsageError(
            f"A stream's cache must be a folder on a mounted disk, not {files.display(cache)}.\n"
            "Name such a folder. To keep the tokens in a bucket, run prebake prepare into it and use prebake.follow."
        )
    with SharedListing(cache, recipe, split) as listing:
        inputs = find_inputs(recipe, listed := list_inputs(recipe, cache), output=cache)
        reserve(cache)
        if (agreed := listing.agree(listed)) != listed:
            inputs = find_inputs(recipe, agreed, output=cache)
        plan = make_plan(inputs)
        stream = Stream(cache, inputs, plan, workers, limit, listing.left_out)
        _check_other_split(stream, split)
        listing.keep_for(stream)

    outline, folder = outline_of(cache, plan), Folder(cache)
    version = identity.checksum_of(encoded := identity.canonical(outline))
    sources = [
        StreamedSource(folder, outline, each, version, recipe, folder.join(WORK, "streams", version))
        for each in outline.sources
    ]
    for source in sources:
        source.stream = stream
    data = data_of(folder, outline, plan.settings.recipe, sources, ChunkCache(None, None))
    if split == "train" and limit is not None:
        room = limit - sum(map(len, plan.settings.tokenizer.files.values()))
        fitting = max(room // _WINDOWS_IN_CACHE, recipe.unit_size)
        window = recipe.rows.shuffle_window or (fitting if fitting < DEFAULT_WINDOW else None)
        order = growing_order(data, replace(recipe, rows=replace(recipe.rows, shuffle_window=window)), split)
        order.chosen_window = recipe.rows.shuffle_window
        _check_limit(order, limit, room)
    else:
        order = growing_order(data, recipe, split)

    store_tokenizer(cache, plan.settings.tokenizer)
    remember_rules(cache, plan.settings.recipe)
    if not files.exists(path := folder.join(outline_path(version))):  # a later change of the files needs it
        files.write(path, [encoded])
    if split == "train" and is_first_rank():
        announce(inputs, plan)
        announce_test_sets(plan.settings.screen, None)
        if holds_another_recipe(cache, plan.settings):
            logging.getLogger("prebake").warning(
                f"{files.display(cache)} holds the finished dataset of another recipe or release. This stream leaves "
                "it in place, so prebake.open will still give that one. To replace it, run prebake prepare."
            )
    return order


def _check_other_split(stream: Stream, split: Split) -> None:
    """Refuse a pair of calls in which the train rows would hold the validation rows."""

    def shares(one: Stream) -> dict[Any, tuple[float, str | None]]:
        sources = one.planned()[0].recipe.sources
        return {(s.paths, s.dataset, s.config, s.split, s.name): (s.validation, s.validation_by) for s in sources}

    for other in [other for other, its in _open.items() if other.cache == stream.cache and its != split]:
        trained, validated = map(shares, (stream, other) if split == "train" else (other, stream))
        for source in trained.keys() & validated.keys():
            (left_out, rule), (wanted, other_rule) = trained[source], validated[source]
            if wanted and left_out < 1 and (left_out < wanted or rule != other_rule):
                raise UsageError(
                    f'The train rows of source "{source[-1]}" in {files.display(stream.cache)} would hold its '
                    "validation rows, since the two streams hold out different records.\n"
                    "Give both calls the same validation and validation_by, or put those in the recipe."
                )
    _open[stream] = split


def data_of(folder: Folder, outline: Outline, recipe: Recipe, growing: Sequence[Source], cache: ChunkCache) -> Data:
    """The sources of a build. A borrowed one is read from its lender, through the `cache` if that is remote."""
    if outline.refusal:
        raise UsageError(printable(outline.refusal))
    sources, changed = {source.name: source for source in growing}, {entry.name: entry for entry in outline.borrowed}
    for source in (source for source in recipe.sources if source.prepared):
        lender = read_version(url := source.prepared or "", source.version)
        remote = any(map(files.is_remote, [url, *(further.url for further in lender.lenders())]))
        theirs = Folder(url, cache if remote else None)
        entry, *others = lent_sources(source, opened_in(theirs, lender))
        if others:
            raise UsageError(
                f'Source "{source.name}" borrows several sources, which a stream or a follower cannot merge.\n'
                f"List it once for each, with `source` set to one of: {', '.join(e.name for e in (entry, *others))}."
            )
        if source.name in changed:
            theirs, entry = Folder(folder.join(BORROWED), theirs.cache or folder.cache), changed[source.name]
            entry = opened_in(theirs, replace(lender, sources=[entry])).sources[0]
        sources[source.name] = StoredSource(theirs, replace(entry, name=source.name), version_of(lender))
    return Data(folder, outline.tokenizer.used_by(outline.recipe), list(sources.values()))


def growing_order(data: Data, recipe: Recipe, split: Split) -> Order:
    """The order of a recipe's rows, whoever builds them."""
    chosen = choose(data, recipe.rows, {s.name: s.weight for s in recipe.sources if s.weight is not None} or None)
    sources, weights, settings = chosen
    if split == "validation":
        if not any(stored_sizes(source, split).any() for source in sources):
            raise UsageError("This recipe holds nothing out. Give it a share such as validation: 0.01.")
        return Order(data, sources, None, "train", settings).held_out(settings.num_rows, whole=True)
    trained = {source.name for source in sources if stored_sizes(source, "train").any()}
    mixes = [weights or dict.fromkeys(trained, 1), *(stage.weights for stage in settings.stages)]
    if not all(any(mix.get(name) for name in trained) for mix in mixes):
        raise UsageError("No source of this recipe has a share to train on. Check its weights and its validation.")
    return Order(data, chosen.read(), weights, split, settings, small_start=True)


def refuse_unstreamable(recipe: Recipe) -> None:
    if recipe.decontaminate and (borrowing := next((source for source in recipe.sources if source.prepared), None)):
        raise UsageError(
            f'Source "{borrowing.name}" is a prepared dataset, which a stream or a follower cannot decontaminate.\n'
            "Prepare this recipe, which tokenizes only its other sources, and open the result."
        )
    if recipe.dedupe:
        raise UsageError(
            "A stream or a follower cannot deduplicate across the corpus: it reads its first rows before the rest "
            "exists.\nPrepare this recipe and open the result, or leave out dedupe. decontaminate works in both."
        )


def _check_limit(order: Order, limit: int, room: int) -> None:
    """Refuse now what would fail hours later. A shard is about as large as its input; the builder checks exactly."""
    one = following = least = 0  # a window of every source, the largest that comes after one, and the smallest of all
    for reading in (reading for reading in order.readings.values() if reading.source.growing):
        whole = int(stored_sizes(reading.source, "train").sum())
        window = min(whole, max(reading.sizes.window, reading.sizes.unit))
        one, following, least = one + window, max(following, min(window, whole - window)), least + reading.sizes.unit
    if room < one + following:
        way_out = f"Raise cache_limit to {format_size(limit - room + _WINDOWS_IN_CACHE * max(one, 100_000))}"
        if (fitting := room / _WINDOWS_IN_CACHE) >= least:
            way_out += f", or lower shuffle_window to {format_size(fitting)}"
        elif least < one:
            smallest = format_size(limit - room + _WINDOWS_IN_CACHE * least)
            way_out += f", or to {smallest} with a shuffle_window of {format_size(least)}"
        window = order.settings.shuffle_window or DEFAULT_WINDOW
        raise UsageError(
            f"cache_limit is {format_size(limit)}, too small for a shuffle_window of {format_size(window)}: the cache "
            f"must hold the tokenizer, the window being read and the next.\n{way_out}."
        )
