"""Read the test sets that a recipe names under `decontaminate`."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from prebake import files, readers
from prebake.builder.progress import say
from prebake.builder.rejects import explain_record
from prebake.dedupe.screen import Item, Screen, item_text
from prebake.errors import BadRecord, DataError
from prebake.files import FileInfo
from prebake.messages import CONTAMINATED
from prebake.readers import FileRange, Task
from prebake.recipe.schema import Source

MOST_CHARACTERS = 100_000_000  # of all items together: every worker holds an index of them
_UNIT_SIZE = 2**20


def read_screen(test_sets: Sequence[Source], listed: Sequence[Sequence[FileInfo]]) -> Screen | None:
    """The items of all test sets, whose files are `listed`, or None if there is no test set."""
    items: list[Item] = []
    characters = 0
    for test_set, own in zip(test_sets, listed, strict=True):
        before = len(items)
        for item in _items(test_set, own):
            items.append(item)
            if (characters := characters + len(item.text)) > MOST_CHARACTERS:
                raise DataError(
                    f'With "{test_set.name}", the test sets hold more than {MOST_CHARACTERS:,} characters.\n'
                    "List test sets under decontaminate, and not a corpus. To remove overlap with that, use dedupe."
                )
        if len(items) == before:
            raise DataError(f'The test set "{test_set.name}" has no items.\nCheck its paths and its split.')
    return Screen(items) if items else None


def announce_test_sets(screen: Screen | None, drops: Mapping[str, int] | None) -> None:
    """Print a line for each test set. `drops` are counted by reason, if they are known yet."""
    if not screen:
        return
    unused = Counter(screen.items[number].test_set for number in screen.index.unused)
    for name, count in Counter(item.test_set for item in screen.items).items():
        line = f'Test set "{name}": {count:,} item{"s" * (count != 1)}'
        if unused[name]:
            verb = "is" if unused[name] == 1 else "are"
            line += f", of which {unused[name]:,} {verb} too short or too alike to be looked for"
        if drops is not None:
            hits = drops.get(CONTAMINATED.format(name))
            holders = f"{hits:,} train documents hold" if hits and hits > 1 else f"{hits or 'no'} train document holds"
            line += f"; {holders} one"
        say(line)


def _items(test_set: Source, listed: Sequence[FileInfo]) -> Iterator[Item]:
    task = Task(tuple(FileRange(file, 0, file.size) for file in listed), limit=test_set.limit)
    for unit in readers.read_units(task, test_set, None, _UNIT_SIZE):
        for section, number, record in unit.records():
            place = unit.places[section]
            try:
                if isinstance(record, BadRecord):
                    raise record
                text = item_text(record, test_set).encode(errors="replace").decode()
            except BadRecord as bad:
                raise DataError(explain_record(place, number, bad)) from None
            name = files.redact(place.url).rpartition("/")[2]
            yield Item(test_set.name, f"{name}, {place.noun} {(place.first or 1) + number}", text)
