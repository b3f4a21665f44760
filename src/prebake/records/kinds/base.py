"""What every kind of data declares, and what it is shown in order to recognise itself."""

import functools
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

from prebake.recipe.schema import KindName, Source
from prebake.records.columns import Pairs, Record
from prebake.records.fields import Field
from prebake.tokenizer.spec import TokenizerSpec

T = TypeVar("T")
Found = dict[str, Any] | None  # the settings that name a kind's columns, or None if the record is not of that kind


class Candidate(NamedTuple):
    """A record whose kind is sought, with the source as the user wrote it and the kinds that its settings allow."""

    record: Record
    names: dict[str, str]  # the record's columns as written, by their folded names
    source: Source
    allowed: Sequence[KindName]

    def first_of(self, usual: Iterable[str]) -> str | None:
        """The first of these columns that the record has, as it spells it."""
        return next((self.names[name] for name in usual if name in self.names), None)

    def pair(self, usual: Pairs) -> Found:
        """The first of these pairs of columns that the record has. A column that the user named takes its place."""
        for first, second in usual:
            prompt = self.source.prompt or self.names.get(first)
            completion = self.source.completion or self.names.get(second)
            if prompt and completion:
                return {"prompt": prompt, "completion": completion}
        return None


class Kind(Generic[T]):
    """A kind of data. The class recognises and describes it, and an instance reads the records of one source."""

    name: ClassVar[KindName]
    settings: ClassVar[tuple[str, ...]]  # the recipe keys that name its columns
    other_columns: ClassVar[tuple[str, ...]] = ()  # also read; a change to this list renames every shard
    later_columns: ClassVar[tuple[str, ...]] = ()  # also read, without renaming any shard, so add new ones here
    description: ClassVar[str]  # for the user, with each of the settings in braces
    takes_images: ClassVar[bool] = False
    # Raise it when a result is corrected or a note is added. This kind's units are then tokenized again.
    revision: ClassVar[int] = 0

    @classmethod
    def find(cls, candidate: Candidate) -> Found:
        """Recognise the kind by the usual names of its columns."""
        raise NotImplementedError

    @classmethod
    def guess(cls, candidate: Candidate) -> Found:
        """Recognise the kind by the shape of the values, after no kind has found its columns by name."""
        return None

    @classmethod
    def named_in(cls, source: Source) -> dict[str, str]:
        """The column or the template that a source gives for each of the `settings`, if it gives one."""
        return {name: given for name in cls.settings if (given := getattr(source, name))}

    @classmethod
    def description_of(cls, source: Source) -> str:
        """The `description` that fits a recognised source."""
        return cls.description

    @classmethod
    def is_fine_tuning(cls, source: Source) -> bool:
        """Whether a document is one example, which must not be split across rows."""
        return True

    @classmethod
    def uses_template(cls, source: Source, records: Sequence[Record], has_template: bool) -> bool:
        """Whether records like these go through a chat template."""
        return False

    def __init__(self, source: Source, spec: TokenizerSpec) -> None:
        self.source = source
        self.spec = spec

    @functools.cached_property
    def fields(self) -> dict[str, Field]:
        """What reads each of the `settings` from a record."""
        source, roles = self.source, self.spec.roles
        return {n: Field(getattr(source, n) or n, n, roles, source.max_record_size) for n in self.settings}

    @property
    def unnamed_columns(self) -> Sequence[str]:
        """The columns that this source's documents take in, although no setting names them."""
        return ()

    def __call__(self, record: Record, notes: Counter[str]) -> T | str:
        """Turn a record into what the encoder tokenizes, or into the code of a reason to skip it. Raises BadRecord."""
        raise NotImplementedError

    def results(self, record: Record, notes: Counter[str]) -> list[T | str]:
        """All the results of a record. A kind that can make several documents of one record overrides this."""
        return [self(record, notes)]

    def all_at_once(self, records: Sequence[Record], notes: Counter[str]) -> list[T] | None:
        """A quicker way to the results of many records. None means that each record must be handled on its own."""
        return None
