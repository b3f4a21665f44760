"""Whether a source's work is mostly encoding, which lets go of the GIL, so that threads can share it."""

from collections.abc import Sequence
from itertools import islice

from prebake.files import FileInfo
from prebake.readers import Unit
from prebake.recipe.schema import Source

_SAMPLE_RECORDS = 32
_LONG_TEXT = 1000  # characters; Python's work for a record takes as long as encoding a few hundred
_LARGE_FILE = 2**16  # bytes; likewise for a file


def is_mostly_encoding(source: Source, listed: Sequence[FileInfo], first: Unit) -> bool:
    """True for long plain texts in a format that is quick to parse, judged by the source's first records.

    A wrong guess costs time and changes no result. Transforms and templates are never run by threads.
    """
    section = first.sections[0]
    if source.kind != "text" or source.transform or not section.parser.is_quick or section.place.noun == "record":
        return False
    records = [record for _, _, record in islice(first.records(), _SAMPLE_RECORDS) if isinstance(record, dict)]
    text = sum(len(value) for record in records if isinstance(value := record.get(source.text or ""), str))
    rest = sum(len(str(value)) for record in records for name, value in record.items() if name != source.text)
    return text > max(rest, _LONG_TEXT * len(records)) and sum(f.size for f in listed) >= _LARGE_FILE * len(listed)
