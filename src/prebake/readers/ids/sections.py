"""Documents of ids as a section: their number and their lengths, each an int64, and then all their ids."""

from collections import Counter
from itertools import pairwise

import numpy as np

from prebake import messages
from prebake.order.arrays import Ints, offsets_of
from prebake.places import Place
from prebake.readers.unit import Numbered, Parser, Section, too_large

TOO_LARGE = -1  # in place of the length of a document that was not read


class IdDocuments(Parser, frozen=True, tag="IdDocuments"):
    dtype: str
    end_id: int | None  # a document that lacks this last id is counted
    by_token: bool = False  # a record's number is the offset of its first id

    def records(self, section: Section, notes: Counter[str]) -> Numbered:
        count = int.from_bytes(section.data[:8], "little")
        lengths = np.frombuffer(section.data, "<i8", count, 8)
        ids = np.frombuffer(section.data, self.dtype, offset=8 + lengths.nbytes)
        for index, (start, stop) in enumerate(pairwise(offsets_of(np.maximum(lengths, 0)).tolist())):
            number = start if self.by_token else index
            if lengths[index] == TOO_LARGE:
                yield number, too_large(self.max_size)
                continue
            if start < stop and self.end_id is not None and int(ids[stop - 1]) != self.end_id:
                notes[messages.UNENDED_IDS] += 1
            yield number, {"input_ids": ids[start:stop] if start < stop else []}

    def section(self, place: Place, lengths: Ints, ids: bytes | memoryview) -> Section:
        head = np.concatenate([[len(lengths)], lengths]).astype("<i8")
        return Section.of(place, self, b"".join([head.data, ids]))
