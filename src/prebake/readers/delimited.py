"""CSV and TSV: finding the delimiter and the header, which may lie below a title, and reading the rows as text.

The csv module cannot find a row's end without building its cells, and limits their size for the whole process.
"""

import functools
import re
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from typing import ClassVar, NamedTuple

from prebake import messages
from prebake.errors import BadRecord, UsageError
from prebake.places import Place
from prebake.readers.stored import BLOCK, Blocks, peek, refusal, skip, with_line_feeds
from prebake.readers.unit import Needed, Numbered, Parser, Record, Section, not_utf8, too_large
from prebake.recipe.schema import Source

_QUOTED = r'"(?:[^"]++|"")*+"'
_NO_QUOTING = "If the file's quotes are only text, pass --no-quoting"
_SAMPLE = 60  # rows
_USUAL_NAMES = frozenset(
    ("text", "content", "contents", "body", "document", "prompt", "completion", "response", "input", "output")
) | frozenset(("question", "answer", "instruction", "messages", "conversations", "input_ids"))


class _Grammar(NamedTuple):
    rows: re.Pattern[bytes]  # as many rows as are certainly complete
    next_row: re.Pattern[bytes]  # one such row
    row: re.Pattern[bytes]  # one row, in text that is known to end with a row
    cell: re.Pattern[str]


@functools.cache
def _grammar(delimiter: str, quoting: bool) -> _Grammar:
    """A cell is quoted only if its closing quote ends it. Any other quote is a character like the rest.

    A delimiter such as ", " stands for its first character, with or without the space.
    """
    mark = re.escape(delimiter[0])
    between = mark + " ?+" * len(delimiter[1:])
    quoted, bare = rf"{_QUOTED}(?![^{mark}\n])", rf"[^{mark}\n]*+"
    certain = rf'(?>{quoted}|(?!"){bare}|(?={_QUOTED}){bare})'
    if not quoting:
        quoted, certain = "(?!)", bare
    next_row = rf"{certain}(?:{between}{certain})*+\n"
    cell = rf"(?>{quoted}|{bare})"
    return _Grammar(
        re.compile(rf"(?:{next_row})*+".encode()),
        re.compile(next_row.encode()),
        re.compile(rf"(?!\Z){cell}(?:{between}{cell})*+\n?".encode()),
        re.compile(rf"(?:({quoted})|({bare})){between}"),
    )


def _split_rows(data: bytes, delimiter: str, quoting: bool = True) -> Iterator[bytes]:
    """Each row with its line end."""
    return (match[0] for match in _grammar(delimiter, quoting).row.finditer(data))


def _split_cells(row: str, delimiter: str, quoting: bool = True) -> tuple[list[str], bool]:
    """The cells, and whether one opens with a quote that does not enclose it."""
    row = row.removesuffix("\n")
    if '"' not in row and len(delimiter) == 1:
        return row.split(delimiter), False
    found = _grammar(delimiter, quoting).cell.findall(row + delimiter[0])
    cells = [quoted[1:-1].replace('""', '"') if quoted else bare for quoted, bare in found]
    return cells, quoting and any(bare.startswith('"') for _, bare in found)


class Delimited(Parser, frozen=True, tag="Delimited"):
    delimiter: str
    header: tuple[str, ...]  # ("text", "") is one column whose rows are padded with a delimiter
    titles: int = 0  # rows above the header, for the first section to report

    quoting: ClassVar[bool] = True

    def records(self, section: Section, notes: Counter[str]) -> Numbered:
        if self.titles:
            notes[messages.TITLE_ROW] += self.titles
        number = 0
        for row in _split_rows(bytes(section.view), self.delimiter, self.quoting):
            if (record := self._record(row, notes)) is not None:
                yield number, record
            number += row.count(b"\n")

    def _record(self, row: bytes, notes: Counter[str]) -> Record | BadRecord | None:
        if len(row) > self.max_size + 1:
            return too_large(self.max_size)
        try:
            line = (text := row.decode()).removesuffix("\n")
        except UnicodeDecodeError as error:
            return not_utf8(error)
        if len(self.header) == 1 and "\n" not in line and not (self.quoting and line.startswith('"')):
            cells, stray_quote = [line], False  # one column has no delimiter, so every comma is text
        else:
            cells, stray_quote = _split_cells(text, self.delimiter, self.quoting)
        if not "".join(cells).strip(" \t\x1a"):
            return None
        if row.strip() == b"```":  # a table pasted from Markdown; the opening fence counts as a title
            notes[messages.CODE_FENCE] += 1
            return None
        if stray_quote and self.delimiter != "\t":  # TSV is often written with no quoting at all
            return BadRecord("a quoted cell goes on after its closing quote", 'Write a quote inside a cell as ""')
        header = self.header if self.header[-1] else self.header[:-1]
        if len(cells) < (width := len(header)) or any(cells[width:]):
            return BadRecord(
                f"the row has {len(cells)} {'cell' if len(cells) == 1 else 'cells'} and the header has {width}",
                f"Put quotes around cells that hold {self.delimiter[0]!r} or a line break, or set --delimiter",
            )
        if width > 1 and cells[1] == header[1] and (cells[0].lstrip("\ufeff"), *cells[1:]) == header:
            notes[messages.REPEATED_HEADER] += 1  # files joined with cat
            return None
        return dict(zip(header, cells, strict=False))


class Unquoted(Delimited, frozen=True, tag="Unquoted"):
    """With `quoting: false`, every line is a row and a quote is a character like any other."""

    quoting = False


def _cut_rows(blocks: Blocks, parser: Delimited, url: str, line: int, unit_size: int) -> Iterator[Section]:
    """Runs of rows that end with the row that crosses `unit_size`. `line` is the number of the first line."""
    grammar = _grammar(parser.delimiter, parser.quoting)
    buffer = bytearray()
    wanted = unit_size
    ended = False
    while not ended or buffer:
        while not ended and len(buffer) <= wanted:
            block = next(blocks, None)
            ended = block is None
            buffer += block or (b"\n" if ended and buffer and not buffer.endswith(b"\n") else b"")
        end = _end_of(grammar.rows, buffer, 0, buffer.rfind(b"\n", 0, unit_size) + 1)
        stop = _end_of(grammar.next_row, buffer, end, buffer.rfind(b"\n") + 1)
        if stop == end < len(buffer):
            at = line + buffer.count(b"\n", 0, end)
            if len(buffer) - end > parser.max_size + 1:
                cause = f"line {at}: {too_large(parser.max_size).cause}, or a quote is never closed"
                raise refusal(url, cause, f"Correct the row, or raise --max-record-size. {_NO_QUOTING}")
            if ended:
                cause = f"the quote that opens in the row at line {at} is never closed"
                raise refusal(url, cause, f"Close it, or copy the file again if it is cut. {_NO_QUOTING}")
            wanted = len(buffer) + min(len(buffer) - end, parser.max_size // 8)
            continue
        if stop:
            run = bytes(memoryview(buffer)[:stop])
            del buffer[:stop]
            yield Section.of(Place(url, "line", line), parser, run)
            line += run.count(b"\n")
            parser, wanted = type(parser)(parser.max_size, parser.delimiter, parser.header), unit_size


def _without_doubtful_quotes(section: Section, width: int) -> Section:
    """Refuse TSV in which a quoted cell takes in lines that look like rows. Many TSV files use no quoting at all."""
    number = section.place.first or 1
    for row in _split_rows(section.data, "\t") if b'"' in section.data else ():
        tabs = [line.count(b"\t") for line in row.split(b"\n") if line]
        if len(tabs) > 1 and tabs[0] == tabs[-1] >= width - 1 and 2 * tabs.count(tabs[0]) > len(tabs):
            cause = f"line {number}: a quote joins {len(tabs):,} lines into one row, although they look like rows"
            raise refusal(section.place.url, cause, f"{_NO_QUOTING}. If they enclose cells, pass --quoting")
        number += row.count(b"\n")
    return section


def _end_of(pattern: re.Pattern[bytes], buffer: bytearray, start: int, stop: int) -> int:
    match = pattern.match(buffer, start, stop)
    return match.end() if match else start


class _Row(NamedTuple):
    start: int
    stop: int
    cells: list[str]
    after_gap: bool


class _Guess(NamedTuple):
    score: tuple[bool, bool, float, int]
    delimiter: str
    header: _Row
    titles: int


def delimited_sections(
    blocks: Blocks, url: str, tabs: bool, source: Source, columns: Needed, unit_size: int
) -> Iterator[Section]:
    head, blocks = peek(with_line_feeds(blocks), BLOCK)
    hint = re.match(rb'"?sep=([^\w\n"\x80-\xff])"?\n', head)  # Excel's
    delimiters = _checked(source.delimiter) or (hint[1].decode() if hint else "\t,;|" if tabs else ",;\t|")
    named = (source.text, source.prompt, source.completion, source.messages, source.input_ids)
    known = _USUAL_NAMES | {name.lower() for name in named if name}
    start = hint.end() if hint else 0
    quoting = source.quoting is not False
    guesses = [guess for delimiter in delimiters if (guess := _guess(head, start, delimiter, known, quoting))]
    if not guesses:
        if len(head) < BLOCK:
            return
        raise refusal(url, "there is no header near the start", "Put the names of the columns in the first row")
    best = max(guesses, key=lambda guess: guess.score)
    written, spaced = head[best.header.start : best.header.stop], best.delimiter + " "
    if spaced != "\t " and 0 < written.count(best.delimiter.encode()) == written.count(spaced.encode()):
        best = _guess(head, start, spaced, known, quoting) or best
    _, delimiter, row, titles = best
    line = head.count(b"\n", 0, row.start) + 1
    if row.stop == BLOCK:
        raise refusal(url, f"line {line} is too long for a header", "Put the names of the columns in the first row")
    try:
        head[row.start : row.stop].decode()
    except UnicodeDecodeError as error:
        bad = not_utf8(error)
        raise refusal(url, f"line {line}: {bad.cause}", bad.way_out) from None
    header = tuple(row.cells)
    while not header[-1] and len(header) > 2:
        header = header[:-1]
    needed = known if columns is None else {name.lower() for name in columns}
    for name, count in Counter(header).items():
        if count > 1 and name.lower() in needed:
            raise refusal(url, f'{count} columns are named "{name}"', "Give each its own name")
    parser = (Delimited if quoting else Unquoted)(source.max_record_size, delimiter, header, titles)
    doubtful = source.quoting is None and delimiter == "\t"
    for section in _cut_rows(skip(blocks, row.stop), parser, url, head.count(b"\n", 0, row.stop) + 1, unit_size):
        yield _without_doubtful_quotes(section, len(header)) if doubtful else section


def _checked(delimiter: str | None) -> str | None:
    if delimiter in ("\\t", "tab"):
        return "\t"
    if delimiter is not None and (len(delimiter) != 1 or not delimiter.isascii() or delimiter in '"\r\n'):
        raise UsageError(f"The delimiter cannot be {delimiter!r}. Give one ASCII character, such as ; or \\t.")
    return delimiter


def _sample(head: bytes, start: int, delimiter: str, quoting: bool) -> Iterator[_Row]:
    """The rows that are not blank."""
    after_gap = True
    for raw in _split_rows(head[start:], delimiter, quoting):
        cells = [cell.strip() for cell in _split_cells(raw.decode(errors="replace"), delimiter, quoting)[0]]
        if any(cells):
            yield _Row(start, start + len(raw), cells, after_gap)
        start, after_gap = start + len(raw), not any(cells)


def _guess(head: bytes, start: int, delimiter: str, known: frozenset[str], quoting: bool) -> _Guess | None:
    """The header under this delimiter: the first row as wide as most, unless a row near it has familiar names."""
    rows = list(islice(_sample(head, start, delimiter, quoting), _SAMPLE))
    if not rows:
        return None
    widths = Counter(len(row.cells) for row in rows)
    width = max(widths, key=lambda size: (widths[size], size))
    fitting = (row for row in rows if len(row.cells) == width and (width == 1 or any(row.cells[1:])))
    first = next(fitting, rows[0])
    near = [row for index, row in enumerate(rows) if row.start <= first.start or _below_titles(rows[: index + 1])]
    familiar = [row for row in near if not known.isdisjoint(cell.lower() for cell in row.cells)]
    header = next((row for row in familiar if len(row.cells) > 1), familiar[0] if familiar else first)
    titles = rows.index(header)
    below = rows[titles:]
    agreement = sum(len(row.cells) == len(header.cells) for row in below) / len(below)
    several = len(header.cells) > 1 and (bool(familiar) or (agreement > 0.8 and len(below) > titles))
    return _Guess((bool(familiar), several, agreement, -titles), delimiter, header, titles)


def _below_titles(rows: list[_Row]) -> bool:
    """Whether the rows above the last one look like titles, so that the last one may be the header."""
    *above, row = rows
    most = max(sum(map(bool, row.cells)) // 2, 1)
    sparse = len(above) < 3 and all(sum(map(bool, title.cells)) <= most for title in above)
    # As in "Details,,Values" above "id,text,score". Only the first column, an index, is often left unnamed.
    spanning = len(above) == 1 and all(row.cells) and not all(above[0].cells[1:])
    return sparse or spanning or (row.after_gap and len(above) < 8)
