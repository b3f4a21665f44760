"""One unit's records become its documents."""

import functools
import shlex
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import compress, count, repeat
from operator import is_not
from typing import Any

import numpy as np
from numpy.typing import NDArray

from prebake import messages
from prebake.documents import PROMPT, RECORD, RESULT, DocumentBatch, Tally
from prebake.errors import BadRecord
from prebake.images import safe_cuts
from prebake.order.arrays import Ints, offsets_of
from prebake.recipe.schema import Source
from prebake.records.columns import Record, follows_fms
from prebake.records.framing import Framer, each, holders
from prebake.records.images.expanding import Expander, ImageReader
from prebake.records.judging import join_sides, tokenize_sides
from prebake.records.kinds import kind_of
from prebake.records.kinds.drafts import Draft, DraftedKind
from prebake.records.kinds.judged import JudgedKind
from prebake.records.kinds.tokens import ReadyIds
from prebake.records.masks import Masker
from prebake.records.prompts import prompt_lots
from prebake.records.transform.code import TransformCode
from prebake.records.transform.running import Skip, Transform
from prebake.records.whole import WholeRecords
from prebake.tokenizer.engine import Engine
from prebake.tokenizer.specials import holding_any


class Encoder:
    """Encodes the records of one source, whose kind has been recognised."""

    def __init__(self, engine: Engine, source: Source, code: TransformCode | None) -> None:
        self._engine = engine
        self._spec = engine.spec
        self._source = source
        self._transform = Transform(code, source, engine.spec, engine) if code else None
        self._kind = kind_of(source)(source, engine.spec)
        self._whole = WholeRecords(self._kind)
        self._framer = Framer(engine)

    @functools.cached_property
    def _masker(self) -> Masker:
        return Masker(self._engine)

    @functools.cached_property
    def _expander(self) -> Expander:
        return Expander(self._engine)

    def encode(self, records: Sequence[Record], read_images: ImageReader | None = None) -> tuple[DocumentBatch, Tally]:
        """The documents, each with the index of its record in the column RECORD, and what became of the others.

        A source with images needs `read_images`.
        """
        tally = Tally(self._engine.name)
        usable, indices, results = self._sift(records, tally)
        if usable and read_images:
            usable, kept = self._expander.expand(usable, indices, read_images, tally)
            indices, results = kept, results[np.isin(indices, kept)]
        earlier = len(tally.rejects)
        documents = self._documents(usable, tally)
        tally.rejects[earlier:] = [(int(indices[number]), error) for number, error in tally.rejects[earlier:]]
        numbers = documents.columns[RECORD]
        columns = {**documents.columns, RECORD: indices[numbers], RESULT: results[numbers]}
        return replace(documents, columns=columns), tally

    def transformed(self, record: Record) -> list[Record]:
        """The records that the source's transform makes of one. Raises Skip and BadRecord."""
        return self._transform(record) if self._transform else [record]

    def _documents(self, usable: list[Any], tally: Tally) -> DocumentBatch:
        """Tokenize what `_sift` has made. The column RECORD and any new rejects hold indices into `usable`."""
        indices = np.arange(len(usable))
        if not usable:
            return DocumentBatch(columns={RECORD: indices})
        drafted, judged = isinstance(self._kind, DraftedKind), isinstance(self._kind, JudgedKind)
        if self._source.validation_by == "prompt":
            tally.notes += Counter({messages.ENDS_ANYWHERE: self._ending_anywhere(usable)})
        if judged:
            documents = tokenize_sides(usable, indices, self._tokenize, tally)
        else:
            documents = self._tokenize(usable, indices, tally) if drafted else _joined(usable, indices)
        if self._source.min_tokens or self._source.max_tokens:
            documents = _within_lengths(documents, self._source, tally)
        if judged:
            documents = join_sides(documents, usable, self._source.truncate, tally)
        elif self._source.truncate:
            documents = _truncated(documents, self._source.truncate, tally)
        if documents.mask is not None and documents.mask.all():
            documents = replace(documents, mask=None)
        return documents

    def _ending_anywhere(self, usable: list[Any]) -> int:
        """How many have no `prompt_layout`. In these kinds, that may differ from one record to the next."""
        if self._source.kind == "tokens":
            return sum(not trained.all() for examples in usable for _, trained in examples)
        if isinstance(self._kind, JudgedKind):
            return sum(judged.drafts[0].framed for judged in usable)
        return sum(each("framed", usable)) if self._source.kind == "completion" else 0

    def _sift(self, records: Sequence[Record], tally: Tally) -> tuple[list[Any], Ints, Ints]:
        """Run the transform and the kind on each record, and count those that are skipped or bad.

        Returns what the kind made, with each item's record (the column RECORD) and number within it (RESULT).
        """
        if not self._transform and (every := self._whole.all_at_once(records, tally.notes)) is not None:
            return every, np.arange(len(every)), np.zeros(len(every), np.int64)
        usable, indices, numbers = [], [], []
        for index, given in enumerate(records):
            try:  # if one of a transform's results is bad, none of them is used
                made = self.transformed(given)
                results = [(n, one) for n, new in enumerate(made) for one in self._whole.results(new, tally.notes)]
            except Skip as skip:
                tally.skips[str(skip)] += 1
            except BadRecord as error:
                tally.rejects.append((index, error.with_traceback(None)))
            except RecursionError:
                tally.rejects.append((index, BadRecord("this record is nested too deeply")))
            else:
                if self._transform and (self._source.keep or self._source.validation_by):
                    tally.made[index] = made
                for number, result in results:
                    if isinstance(result, str):
                        tally.skips[result] += 1
                    else:
                        usable.append(result)
                        indices.append(index)
                        numbers.append(number)
        return usable, np.array(indices, np.int64), np.array(numbers, np.int64)

    def _tokenize(self, drafts: list[Draft], indices: Ints, tally: Tally) -> DocumentBatch:
        columns: dict[str, NDArray[Any]] = {RECORD: indices}
        if self._transform and (tokenizer := self._transform.tokenizer) and tokenizer.has_quoted:
            texts = zip(drafts, map(tokenizer.unquoted, each("text", drafts)), strict=True)
            drafts = [draft if text == draft.text else draft._replace(text=text, literal=True) for draft, text in texts]
        if 0 < self._source.validation < 1 or self._source.train:
            columns[PROMPT] = prompt_lots(drafts, self._engine)
        if self._framer.end_is_fragile:
            drafts = [self._framer.without_unmatched_end(draft) for draft in drafts]
        literal = frozenset(compress(count(), each("literal", drafts)))
        result = self._engine.encode(list(each("text", drafts)), literal)
        tally.engine, tally.disagreed = result.engine, result.disagreed
        for number, cause in result.failures.items():
            tally.rejects.append((int(indices[number]), BadRecord(f"the tokenizer cannot encode this text: {cause}")))
        documents = DocumentBatch(result.ids, offsets_of(result.counts), columns=columns)
        lacking = self._lacking(drafts, documents)
        tally.notes += Counter({messages.SURROGATES: result.surrogates, messages.LACKING: lacking})
        if len(filled := np.flatnonzero(result.counts)) < len(drafts):  # a normalizer can leave nothing of a text
            tally.skips += Counter({messages.EMPTY: len(drafts) - len(filled) - len(result.failures)})
            drafts, documents = [drafts[number] for number in filled], documents.take(filled)
        if any(map(is_not, each("spans", drafts), repeat(None))):
            documents = replace(documents, mask=self._masker(drafts, documents.tokens, documents.offsets))
            if not all(draft.framed for draft in drafts):
                drafts, documents = self._that_stop(drafts, documents, tally)
        if self._source.images:
            return self._expander.locate(drafts, documents)
        return self._framer.frame(drafts, documents) if drafts else documents

    def _that_stop(
        self, drafts: list[Draft], documents: DocumentBatch, tally: Tally
    ) -> tuple[list[Draft], DocumentBatch]:
        """Reject the chats that train no added token, since a model would not learn to stop. Return the rest."""
        marks = np.zeros(self._spec.vocab_size, np.bool_)
        marks[[self._spec.end_id, *(token.id for token in self._spec.added)]] = True
        ended = np.logical_or.reduceat(marks[documents.tokens] & documents.trained, documents.offsets[:-1])
        endless = [number for number in np.flatnonzero(~ended) if not drafts[number].framed]
        if not endless or follows_fms(self._source):
            tally.notes += Counter({messages.NO_END_TOKEN: len(endless)})
            return drafts, documents
        fragile = [token.content for token in self._spec.added if token.normalized and token.content in self._spec.stop]
        error = BadRecord(
            "the tokenizer takes the end of this chat's replies for plain text, so a model would not learn to stop",
            f"Make it a token that is found anywhere, with --add-special-tokens {shlex.join(fragile) or 'TOKEN'}",
        )
        rejected = np.unique(documents.columns[RECORD][endless])
        tally.rejects += [(number, error) for number in rejected.tolist()]
        kept = np.flatnonzero(~np.isin(documents.columns[RECORD], rejected))
        return [drafts[number] for number in kept], documents.take(kept)

    def _lacking(self, drafts: list[Draft], documents: DocumentBatch) -> int:
        """How many texts lose a character: the reference drops it, or gives the unknown token."""
        losing = holding_any(list(each("text", drafts)), self._spec.lacking)
        if self._spec.unknown_id is not None:
            losing.update(holders(self._spec.unknown_id, documents.tokens, documents.offsets))
        return len(losing)


def _joined(ready: list[ReadyIds], indices: Ints) -> DocumentBatch:
    ids, masks = zip(*(example for examples in ready for example in examples), strict=True)
    indices = np.repeat(indices, list(map(len, ready)))
    offsets = offsets_of([len(some) for some in ids])
    return DocumentBatch(np.concatenate(ids), offsets, np.concatenate(masks), columns={RECORD: indices})


def _within_lengths(documents: DocumentBatch, source: Source, tally: Tally) -> DocumentBatch:
    """Skip the documents that are too short or too long. Both sides of a pair are skipped together."""
    least, most = source.min_tokens or 0, source.max_tokens or documents.offsets[-1]
    groups = np.arange(len(documents)) if documents.groups is None else documents.groups
    long = np.unique(groups[documents.lengths > most])
    short = np.setdiff1d(groups[documents.lengths < least], long)
    tally.skips += Counter({messages.TOO_FEW_TOKENS.format(least): len(short)})
    tally.skips += Counter({messages.TOO_MANY_TOKENS.format(most): len(long)})
    return documents.take(np.flatnonzero(~np.isin(groups, np.concatenate([short, long]))))


def _truncated(documents: DocumentBatch, limit: int, tally: Tally) -> DocumentBatch:
    """The first tokens of each document. One that keeps nothing to train is skipped."""
    long = np.flatnonzero(documents.lengths > limit)
    if not len(long):
        return documents
    starts = documents.offsets[:-1]
    lengths = safe_cuts(documents.images, starts + np.minimum(documents.lengths, limit)) - starts
    emptied = [number for number in long.tolist() if not documents.document(number)[1][: lengths[number]].any()]
    tally.skips += Counter({messages.NOTHING_TRAINED_BEFORE_CUT.format(limit): len(emptied)})
    tally.notes += Counter({messages.CUT.format(limit): len(long) - len(emptied)})
    kept = np.delete(np.arange(len(documents)), emptied)
    return documents.take(kept, lengths[kept])
