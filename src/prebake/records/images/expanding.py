"""Each image's placeholder becomes the text that the model's processor writes for it, before anything is tokenized.

Splicing ids in afterwards would not be exact, since that text may begin with characters that join those before it.
"""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from prebake.documents import DocumentBatch, Tally
from prebake.errors import BadRecord, DataError
from prebake.images import NO_IMAGES, table_row
from prebake.images.pictures import UnusableImage
from prebake.order.arrays import Ints, offsets_of
from prebake.records.chat.messages import subtract
from prebake.records.columns import IMAGE
from prebake.records.images.reading import Named, Picture, bad_image
from prebake.records.kinds.drafts import Draft
from prebake.tokenizer.engine import Engine
from prebake.tokenizer.processor import shared_processor

ImageReader = Callable[[Iterable[Named]], dict[Named, Picture | BadRecord]]


class Expanded(NamedTuple):
    picture: Picture
    text: str


class Expander:
    """Writes each image's tokens into a draft's text, and finds them again among the ids."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._processor = shared_processor(engine.spec)

    def expand(self, drafts: list[Draft], indices: Ints, read: ImageReader, tally: Tally) -> tuple[list[Draft], Ints]:
        """The drafts with their images' text, and with an `Expanded` for each image. A bad image rejects its record."""
        owned = list(zip(drafts, indices.tolist(), strict=True))
        found = read((image, index) for draft, index in owned for image in draft.images)
        expanded, rejected = [], dict[int, BadRecord]()
        for draft, index in owned:
            try:
                expanded.append(self._expanded(draft, [self._with_text(found[one, index]) for one in draft.images]))
            except BadRecord as error:
                rejected.setdefault(index, error.with_traceback(None))
                expanded.append(draft)
        tally.rejects += rejected.items()
        kept = np.flatnonzero(~np.isin(indices, list(rejected)))
        return [expanded[number] for number in kept], indices[kept]

    def locate(self, drafts: Sequence[Draft], documents: DocumentBatch) -> DocumentBatch:
        """The tokenized drafts with the table of their images, and with the leading tokens that a processor adds."""
        documents = self._with_leading(documents)
        texts = list(dict.fromkeys(image.text for draft in drafts for image in draft.images))
        if not texts:
            return documents
        alone = self._engine.encode(texts, frozenset())
        pieces = np.split(alone.ids.astype(np.uint32), offsets_of(alone.counts)[1:-1])
        cores = {text: ids[self._processor.core(ids)].tobytes() for text, ids in zip(texts, pieces, strict=True)}
        table = []
        for number, draft in enumerate(drafts):
            ids, first, stop = documents.document(number)[0].astype(np.uint32).tobytes(), documents.offsets[number], 0
            for picture, text in draft.images:
                start = ids.find(cores[text], stop)
                while start > 0 and start % 4:
                    start = ids.find(cores[text], start + 1)
                if start < 0:
                    raise DataError(
                        f"The tokenizer {self._engine.spec.name} gives an image other tokens in a chat than alone.\n"
                        "Add its image tokens with normalized: false, or give the processor object as the tokenizer."
                    )
                stop = start + len(cores[text])
                table.append(table_row(first + start // 4, first + stop // 4, *picture[:4]))
        return replace(documents, images=np.array(table, NO_IMAGES.dtype))

    def _with_text(self, picture: Picture | BadRecord) -> Expanded:
        if isinstance(picture, BadRecord):
            raise picture
        try:
            return Expanded(picture, self._processor.text_for(picture.width, picture.height))
        except UnusableImage as error:
            raise bad_image(picture.shown, error) from None

    def _expanded(self, draft: Draft, images: list[Expanded]) -> Draft:
        placeholder, text = self._processor.placeholder, draft.text
        mark = IMAGE if IMAGE in text else placeholder  # a template that takes no parts has passed the marks on
        around = text.split(mark)
        opening, closing = self._processor.brackets if mark == IMAGE else ("", "")
        if len(around) > len(images) + 1 or any(token in piece for token in self._processor.tokens for piece in around):
            raise BadRecord(
                "the text spells the model's image token where there is no image",
                "To keep it, pass --special-tokens text",
            )
        if len(around) <= len(images):
            raise BadRecord(
                "the chat template drops an image",
                "Put it into a user's message, or name another template with --chat-template",
            )
        if not images:
            return draft
        places = [match.span() for match in re.finditer(re.escape(mark), text)]
        written = [opening + image.text + closing for image in images]

        def moved(position: int) -> int:
            earlier = (new for (start, _), new in zip(places, written, strict=True) if start < position)
            return position + sum(len(new) - len(mark) for new in earlier)

        trained = subtract(draft.spans or [(0, len(text))], places)  # an image is never trained
        text = "".join(before + new for before, new in zip(around, [*written, ""], strict=True))
        return draft._replace(text=text, spans=[(moved(a), moved(b)) for a, b in trained], images=tuple(images))

    def _with_leading(self, documents: DocumentBatch) -> DocumentBatch:
        """Unlike a tokenizer, a processor puts the start token before a chat whose template has not, as in LLaVA."""
        if not (leading := self._engine.spec.leading) or not len(documents):
            return documents
        lacking = documents.tokens[documents.offsets[:-1]] != leading[0]
        places = np.repeat(documents.offsets[:-1][lacking], len(leading))
        return replace(
            documents,
            tokens=np.insert(documents.tokens, places, np.tile(leading, lacking.sum())),
            offsets=offsets_of(documents.lengths + lacking * len(leading)),
            mask=None if documents.mask is None else np.insert(documents.mask, places, False),
        )
