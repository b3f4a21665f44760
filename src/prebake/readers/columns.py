"""Which columns of a table are read."""

from collections.abc import Iterable
from typing import Self


class Columns(frozenset[str]):
    """The names of the columns that make up a unit, and so decide where it ends and what its shard is called.

    The columns in `beside` are read too, but stay out of the unit's bytes. So a release can begin to read a column
    without renaming any shard, and an edit to that column is still noticed, through the key of the companion.
    """

    beside: frozenset[str]

    def __new__(cls, names: Iterable[str], beside: Iterable[str] = ()) -> Self:
        columns = super().__new__(cls, names)
        columns.beside = frozenset(beside)
        return columns
