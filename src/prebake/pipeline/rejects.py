"""Say where a bad record lies. Units number their records from their own start; people count from the file's."""

from collections.abc import Mapping

from prebake import files, sources
from prebake.store.shard import Reject

# (file, offset of a byte range) -> the lines before it, where finished tasks tell that without another read
KnownLines = Mapping[tuple[str, int], int]


class Rejected(Exception):
    """A bad record stops the run."""

    def __init__(self, origin: sources.Origin, reject: Reject) -> None:
        super().__init__(origin, reject)
        self.origin = origin
        self.reject = reject


def number_in_file(origin: sources.Origin, number: int, known: KnownLines | None) -> int:
    if origin.first is not None:
        return origin.first + number
    before = (known or {}).get((files.redact(origin.url), origin.start))
    return 1 + number + (sources.lines_before(origin.url, origin.start) if before is None else before)


def place_of(origin: sources.Origin, number: int, known: KnownLines | None = None) -> str:
    return f"{files.display(origin.url)}, {origin.noun} {number_in_file(origin, number, known)}"


def explain(rejected: Rejected, known: KnownLines | None = None, *, offer_skip: bool = True) -> str:
    reject = rejected.reject
    offer = ", or pass --on-error skip to set such records aside" if offer_skip else ""
    return f"{place_of(rejected.origin, reject.number, known)}: {reject.cause}.\n{reject.way_out}{offer}."
