"""The entries of `exclude`, and the documents that each names: by its record's id, by its line, or by its file."""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence

import numpy as np

from prebake import files
from prebake.errors import UsageError, first_few
from prebake.loading.sources import Source, Unit
from prebake.order.arrays import Ints
from prebake.store.companion import NUMBER, SECTION, CompanionReader

_LINE = re.compile(r"(.+):(\d{1,18})", re.DOTALL)


def listed_entries(exclude: tuple[str, ...] | str) -> tuple[str, ...]:
    """The entries themselves, in one order. A string names a file that has one on each line."""
    if isinstance(exclude, str):
        try:
            lines = files.read(files.absolute(exclude)).decode("utf-8-sig").splitlines()
        except (FileNotFoundError, IsADirectoryError, UnicodeDecodeError):
            raise UsageError(
                f"exclude is one string, so it must name a text file in UTF-8, and {files.display(exclude)} is none.\n"
                "Check the path. To leave out a single id or file, give it in a list."
            ) from None
        exclude = tuple(filter(None, map(str.strip, lines)))
    return tuple(sorted(set(exclude)))


class Exclusions:
    """Finds the documents of some entries. A file is named by the end of its path, or by a path that leads to it."""

    def __init__(self, entries: Sequence[str]) -> None:
        self._entries = frozenset(entries)
        self.lines: dict[str, dict[int, str]] = defaultdict(dict)  # the entries that may be lines, by file and line
        self._files: dict[str, str] = {}
        for entry in entries:
            path, line = found.groups() if (found := _LINE.fullmatch(entry)) else (entry, "")
            for name in {path, files.absolute(path) if path.startswith((".", "~")) else path}:
                if line:
                    self.lines[name][int(line)] = entry
                else:
                    self._files[name] = entry
        self.matched: set[str] = set()
        self.at_lines: dict[str, dict[str, tuple[Unit, int]]] = defaultdict(dict)  # by entry and file, a document

    def documents(self, source: Source, unit: Unit) -> Ints:
        """The numbers of a unit's documents that some entry names."""
        if not (self._entries and unit.shard.companion):
            return np.zeros(0, np.int64)
        companion = CompanionReader(source.folder.open(unit.shard.companion.stored))
        ids = ["" if name is None else str(name) for name in companion.ids()]
        self.matched |= (named := self._entries.intersection(ids))
        found = [number for number, name in enumerate(ids) if name in named] if named else []
        for section, place in enumerate(unit.origins.sections()):
            whole, lines = self._of_file(place.url)
            if not (whole or lines):
                continue
            numbers, sections = companion.column(NUMBER), companion.column(SECTION)
            assert numbers is not None
            own = np.arange(len(numbers)) if sections is None else np.flatnonzero(sections == section)
            found += own.tolist() if whole else []
            self.matched.update(whole if len(own) else ())
            first = (place.first or source.first_line(unit, place, max(lines))) if lines else 0
            for number in own[np.isin(first + numbers[own], list(lines))].tolist():
                for entry in lines[first + int(numbers[number])]:
                    self.matched.add(entry)
                    self.at_lines[entry][place.url] = unit, number
                    if len(urls := sorted(self.at_lines[entry])) > 1:
                        raise UsageError(
                            f'The entry "{entry}" of exclude fits both {files.display(urls[0])} and '
                            f"{files.display(urls[1])}.\nGive more of its path."
                        )
                found.append(number)
        return np.array(found, np.int64)

    def lines_in(self, url: str) -> list[str]:
        """The entries that name lines of a file."""
        return [entry for entries in self._of_file(url)[1].values() for entry in entries]

    def _of_file(self, url: str) -> tuple[list[str], dict[int, list[str]]]:
        """The entries that name a whole file, and those that name each line of it."""
        names = [url, *(url[slash.end() :] for slash in re.finditer("/", url))]
        lines = defaultdict(list)
        for line, entry in (pair for name in names for pair in self.lines.get(name, {}).items()):
            lines[line].append(entry)
        return [self._files[name] for name in names if name in self._files], lines


def unmatched_error(entries: Collection[str]) -> UsageError:
    named = first_few([f'"{entry}"' for entry in sorted(entries)], 1)
    return UsageError(
        f"The entry {named} of exclude matches no document.\nCorrect or remove it. Name a file by the "
        "end of its path, as in web/03.jsonl, and a line as FILE:LINE, as prebake show numbers it. An id needs the "
        "recipe's id to name its column."
    )


def changed_line_error(entry: str) -> UsageError:
    return UsageError(
        f'The entry "{entry}" of exclude names a line of a file that has changed since, so it may now be another '
        "record.\nRemove it, or name the record by its id or its present line."
    )
