"""What `prebake show` prints: the first documents, random ones, those that hold a text, or those of a run's rows."""

import heapq
import json
import math
import os
import random
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from prebake.documents import CHOSEN_TOKENS, IGNORE, IMAGES, LABEL, MARGIN
from prebake.errors import UsageError, suggestion
from prebake.images import between
from prebake.loading.choosing import Chosen
from prebake.loading.dataset import Dataset, stored_of
from prebake.loading.documents import Document, read_documents, values_of
from prebake.loading.printing import decode
from prebake.loading.reader import trace_row
from prebake.loading.resuming import saved_order
from prebake.loading.rows import Rows, order_of
from prebake.loading.run import Run
from prebake.loading.selection import columns_of
from prebake.loading.sources import Source, Unit
from prebake.loading.stored import StoredDataset
from prebake.order.arrays import Ints, offsets_of, run_of
from prebake.places import Origin
from prebake.recipe.schema import Split
from prebake.recipe.where import OWN_COLUMNS
from prebake.store.columns import Column
from prebake.store.drops import kept_documents
from prebake.store.versions import earlier_versions


class Shown(NamedTuple):
    """A document, or the piece of one that lies in a row."""

    source: str
    ids: NDArray[Any]
    mask: NDArray[np.bool_]
    origin: Origin | None
    number: int | None = None  # among the documents of its source
    row: int | None = None
    values: Mapping[str, Any] = {}  # in the columns of pairs and of feedback
    side: str = ""  # which side of a pair it is, or its label
    columns: Mapping[str, Any] = {}  # those that its source keeps


def _numbered(documents: Iterable[Document], numbers: Iterable[int]) -> Iterator[Shown]:
    for one, number in zip(documents, numbers, strict=False):
        yield Shown(one.source, one.input_ids, one.loss_mask, one.origin, number, None, values_of(one), "", one.columns)


def chosen_documents(data: StoredDataset, chosen: Chosen, split: Split) -> Iterator[Shown]:
    """The documents that some filters leave, in input order."""
    return (shown for part in data.selected(chosen, split) for shown in _shown(data, *part, split))


def highest(
    data: StoredDataset, chosen: Chosen, split: Split, count: int, keys: Callable[[Unit], Column], lowest: bool = False
) -> Iterator[Shown]:
    """The documents with the highest, or the `lowest`, of their unit's `keys`. Those without one are left out."""

    def candidates() -> Iterator[tuple[Any, Source, Unit, int]]:
        for source, unit, numbers in data.selected(chosen, split):
            numbers = numbers[~(column := keys(unit)).missing[numbers]]
            ranks = column.values[numbers]
            ranks = ranks if column.labels is None else np.argsort(np.argsort(column.labels))[ranks]
            for number in numbers[np.argsort(ranks if lowest else -ranks, kind="stable")[:count]].tolist():
                yield column.value(number), source, unit, number

    for _, source, unit, number in (heapq.nsmallest if lowest else heapq.nlargest)(count, candidates(), lambda c: c[0]):
        yield from _shown(data, source, unit, np.array([number]), split)


def column_named(data: StoredDataset, sources: Sequence[Source], name: str) -> Callable[[Unit], Column]:
    for source in sources:
        if name not in (known := [*OWN_COLUMNS, *source.kept]):
            raise UsageError(
                f'Source "{source.base}" keeps no column "{name}" to sort by. {suggestion(name, known)}\n'
                f"To keep it, prepare again with --keep {name}, which tokenizes nothing."
            )
    return lambda unit: columns_of(data.folder, unit.shard)[name]


def random_keys(seed: str | None) -> Callable[[Unit], Column]:
    generator = np.random.default_rng(random.Random(seed).getrandbits(64))
    return lambda unit: Column(generator.random(unit.shard.train.documents + unit.shard.validation.documents), None)


def _shown(data: StoredDataset, source: Source, unit: Unit, numbers: Ints, split: Split) -> Iterator[Shown]:
    """A document is numbered among all of its source's, as in `Dataset.documents`."""
    if not len(numbers):
        return iter(())
    shards = data.sources(source.base)[0].shards[: unit.origins.position]
    places = np.searchsorted(kept_documents(data.folder, unit.shard, split), numbers)
    places += sum(shard.kept(split).documents for shard in shards)
    return _numbered(read_documents(data.tokenizer, source.name, unit, numbers.tolist()), places.tolist())


def in_turn(sources: dict[str, Iterator[Shown]], count: int) -> list[Shown]:
    """The sources give a document each in turn, until there are `count`. They are listed source by source."""
    taken: dict[str, list[Shown]] = {name: [] for name in sources}
    while count and sources:
        for name in list(islice(sources, count)):
            if (document := next(sources[name], None)) is None:
                del sources[name]
            else:
                taken[name].append(document)
                count -= 1
    return [document for documents in taken.values() for document in documents]


def at_random(sources: Sequence[Sequence[Document]], count: int, seed: str | None) -> Iterator[Shown]:
    """Each document of all these sources is equally likely."""
    firsts = offsets_of([len(documents) for documents in sources])
    chosen = np.array(sorted(random.Random(seed).sample(range(firsts[-1]), min(count, firsts[-1]))), np.int64)
    for source, number in zip(run_of(firsts, chosen).tolist(), chosen.tolist(), strict=True):
        yield from _numbered([sources[source][number - firsts[source]]], [int(number - firsts[source])])


def holding(text: str, documents: Iterator[Shown], tokenizer_json: bytes) -> Iterator[Shown]:
    """The documents whose decoded text holds this one. Ids would miss it wherever it is cut into other tokens."""
    return (d for d in documents if any(text in whole for whole, _ in decode(tokenizer_json, d.ids, None)))


def in_rows(rows: Rows, positions: range) -> Iterator[Shown]:
    """The pieces of these rows. What has a label counts as trained."""
    if positions.start >= (stop := order_of(rows).available(positions.stop)):
        raise UsageError(
            f"There is no row {positions.start:,}: there are {stop:,}, counted from 0.\n"
            "Pass the row settings of the run, such as --seq-len and --epochs."
        )
    for position in range(positions.start, stop):
        row, start, path = rows[position], 0, np.zeros(0, np.int64)
        pieces = []
        for origin, length in trace_row(order_of(rows), position):
            ids, labels = (row[key][start : start + length] for key in ("input_ids", "labels"))
            depth = int(row["position_ids"][start]) * rows.settings.share_prefixes  # a shared beginning is shown again
            path = np.append(path[:depth], ids)
            values: dict[str, Any] = {LABEL: bool(row["label"])} if "label" in row else {}
            if "images" in row:
                table = np.array([(i.start, i.stop, i.width, i.height) for i in row["images"]], np.int64).reshape(-1, 4)
                values = {IMAGES: between(table, start, start + length)}
            mask = np.append(np.zeros(depth, np.bool_), labels != IGNORE)
            pieces.append(Shown(str(row.source), path, mask, origin, row=position, values=values))
            start += length
        yield from map(_pair, pieces[::2], pieces[1::2], row["margin"].ravel()) if "margin" in row else pieces


def _pair(chosen: Shown, rejected: Shown, margin: float) -> Shown:
    ids, mask = np.append(chosen.ids, rejected.ids), np.append(chosen.mask, rejected.mask)
    return chosen._replace(
        ids=ids, mask=mask, values={CHOSEN_TOKENS: len(chosen.ids), MARGIN: float(margin) or math.nan}
    )


def rows_of_step(path: str, file: str, step: int | None, row: int | None) -> tuple[Dataset, Rows, range]:
    """The version of the dataset at `path` that a run read, the run's rows, and the positions of a step or a row."""
    saved = _read_state(file)
    refusal = None
    for version in (None, *earlier_versions(stored_of(Dataset(path)).folder.url)):
        data = Dataset(path, version=version)
        try:
            run, _ = Run(Rows(saved_order(stored_of(data).data, saved)), saved["global_batch_size"]).resumed(saved)
            break
        except UsageError as error:
            refusal = refusal or error
    else:
        cause = str(refusal).partition("\n")[0].removeprefix("Cannot resume: ")
        raise UsageError(f"No version of this dataset is the one that {file} was saved on: {cause}\nName that one.")
    if step is None:
        positions = range(row or 0, (row or 0) + 1)
    elif steps := saved.get("trainer_steps"):  # a Trainer ends each of its epochs with a short step
        here, epoch_steps, epoch_rows = steps
        before = [
            n // epoch_steps * epoch_rows + n % epoch_steps * run.global_batch_size for n in (here, step, step + 1)
        ]
        positions = range(*(saved["position"] + rows - before[0] for rows in before[1:]))
    else:
        positions = range(run.first_row(step), run.first_row(step + 1))
    first = max(order_of(run.rows).marks[0].row, 0 if step is None else run.steps_from[1])
    if positions.start < first:
        raise UsageError(
            f"The run changed at row {first:,}, and its state keeps no record of what came before.\n"
            "Give a state that was saved before that change."
        )
    return data, run.rows.with_settings(num_rows=positions.stop), positions


def _read_state(file: str) -> Mapping[str, Any]:
    path = os.path.join(file, "trainer_state.json") if os.path.isdir(file) else file
    way_out = "Give a Trainer's checkpoint folder, or a file that json.dump(loader.state_dict(), file) has written."
    try:
        with open(path, "rb") as opened:
            found = [json.load(opened)]
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.\n{way_out}") from None
    except ValueError:
        raise UsageError(f"{path} is not JSON.\n{way_out}") from None
    for value in found:  # the state may stand anywhere among those of the model and the optimizer
        if isinstance(value, dict):
            if {"step", "order", "global_batch_size"} <= value.keys():
                return value
            found += value.values()
    raise UsageError(f"{path} holds no state of prebake's.\n{way_out}")
