"""The texts that the report quotes: sample documents, and dropped ones beside their matches. All are shortened."""

from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from prebake import images
from prebake.dedupe.contamination import ItemIndex
from prebake.errors import UsageError
from prebake.images import pictures
from prebake.inspection.dropped import Dropped, Quoted
from prebake.inspection.report.sample import Sample, evenly
from prebake.loading.printing import sides
from prebake.order.arrays import Ints, offsets_of, run_of
from prebake.places import without_folder
from prebake.recipe.schema import Split
from prebake.store.companion import origins_of
from prebake.store.drops import kept_documents
from prebake.store.folder import Folder
from prebake.store.images import image_files, read_image
from prebake.store.shard import Shard, ShardReader
from prebake.tokenizer.decoding import marked_pieces

_PAGE_TOKENS = 24_000  # shared by all sources, down to one short excerpt each
_MOST_DOCUMENTS = 3
_MOST_TOKENS, _FEWEST_TOKENS = 400, 80  # of one document
_MOST_THUMBNAILS, _THUMBNAIL_SIDE = 4, 160  # of one document, and in pixels
_AROUND_EDGE = 10  # tokens on either side, at least
_CHARACTERS_PER_TOKEN = 12  # far above prose; a token of blanks or dashes can hold hundreds
_SHOWN = 600  # characters of each side
_WINDOW, _STEP = 300, 100  # a run of words is looked for in overlapping windows of so many characters


class Piece(NamedTuple):
    text: str
    kind: Literal["trained", "untrained", "gap", "image"]
    thumbnail: str = ""  # of an image, as an address that holds it


class Excerpt(NamedTuple):
    split: Split
    tokens: int
    trained_tokens: int
    pieces: list[Piece]
    origin: str | None
    side: str  # of a pair, or the label of feedback


def excerpts(folder: Folder, tokenizer: bytes, sample: Sample, sources: int) -> list[Excerpt]:
    """Evenly spread documents of one of so many sources. One that is all held out shows those."""
    split: Split = "train" if sample.shards else "validation"
    shards: Sequence[Shard] = sample.shards or sample.source.shards
    allowed = _PAGE_TOKENS // sources
    count = min(max(allowed // _MOST_TOKENS, 1), _MOST_DOCUMENTS)
    room = min(max(allowed // count, _FEWEST_TOKENS), _MOST_TOKENS)

    first = offsets_of([shard.kept(split).documents for shard in shards])
    numbers = np.array(evenly(count, int(first[-1])), np.int64)
    found = []
    for number, place in zip(numbers.tolist(), run_of(first, numbers).tolist(), strict=True):
        reader, document = (
            ShardReader(folder.open(shards[place])),
            int(kept_documents(folder, shards[place], split)[number - int(first[place])]),
        )
        start, stop = reader.offsets(range(document, document + 1)).tolist()
        parts = sides({name: one.item() for name, one in reader.columns(range(document, document + 1)).items()})
        origin = origins_of(folder, sample.source, sample.source.shards.index(shards[place])).of(document)
        named = without_folder(origin) if origin else None
        for name, part in parts:
            tokens = range(start, stop)[part]
            mask = reader.mask(tokens.start, tokens.stop)
            table, pieces = images.between(reader.images, tokens.start, tokens.stop), list[Piece]()
            each = max(room // (len(parts) + len(table)), _FEWEST_TOKENS)
            for shown, (text, image) in enumerate(images.alternating(table, len(mask))):
                pieces += _pieces(tokenizer, reader, tokens.start + text.start, mask[text], each)
                if image is not None:
                    thumbnail = _thumbnail(folder, shards[place], image) if shown < _MOST_THUMBNAILS else ""
                    pieces.append(Piece(images.label(image), "image", thumbnail))
            found.append(Excerpt(split, len(mask), int(mask.sum()), pieces, named, name))
    return found


def _thumbnail(folder: Folder, shard: Shard, image: Ints) -> str:
    try:
        return pictures.thumbnail(read_image(folder, *image_files(image[None], shard.path)), _THUMBNAIL_SIDE)
    except UsageError:  # Pillow is not installed, and the image's name must do
        return ""


def _windows(mask: NDArray[np.bool_], room: int) -> list[tuple[int, int]]:
    """Runs of about `room` tokens in all: the start, the end, and around the first and last edges of the mask."""
    if len(mask) <= room:
        return [(0, len(mask))]
    edges = np.flatnonzero(mask[1:] != mask[:-1]) + 1
    each_end = (room // (2 * _AROUND_EDGE) - 1) // 2
    centres = sorted({0, *edges[:each_end].tolist(), *edges[-each_end:].tolist(), len(mask)})
    reach = room // (2 * (len(centres) - 1))
    windows: list[tuple[int, int]] = []
    for centre in centres:
        start, stop = max(0, centre - reach), min(len(mask), centre + reach)
        if windows and start - windows[-1][1] < _AROUND_EDGE:  # the note of a gap would be longer than the gap
            start = windows.pop()[0]
        windows.append((start, stop))
    return windows


def _pieces(tokenizer: bytes, reader: ShardReader, first: int, mask: NDArray[np.bool_], room: int) -> Iterator[Piece]:
    done = 0
    for start, stop in _windows(mask, room):
        if start > done:
            yield Piece(f"{start - done:,} tokens, {np.count_nonzero(mask[done:start]):,} trained", "gap")
        runs = marked_pieces(tokenizer, reader.tokens(first + start, first + stop), mask[start:stop], escaped=True)
        longest = _CHARACTERS_PER_TOKEN * room
        for number, (text, trained) in enumerate(runs):
            # Half a character at a window's end is the excerpt's doing, and must not pass for damaged data.
            text = text.lstrip("\ufffd") if start and not number else text
            text = text.rstrip("\ufffd") if stop < len(mask) and number == len(runs) - 1 else text
            kind: Literal["trained", "untrained"] = "trained" if trained else "untrained"
            if len(text) > longest:
                yield Piece(text[:room], kind)
                yield Piece(f"{len(text) - 2 * room:,} characters", "gap")
                text = text[-room:]
            yield Piece(text, kind)
        done = stop


def shortened(pair: Dropped) -> Dropped:
    """Duplicates are shown from their start. A document and a test item are shown from near the words they share."""
    document, match = pair.document, pair.match
    if match is None or pair.similarity is not None:
        return pair._replace(document=_passage(document, 0), match=match and _passage(match, 0))
    document = _passage(document, _shared_start(document.text, match.text))
    return pair._replace(document=document, match=_passage(match, _shared_start(match.text, document.text)))


def _shared_start(text: str, other: str) -> int:
    """Where the first window of `text` begins that holds a run of the other's words, or 0 if none does."""
    windows = [text[start : start + _WINDOW] for start in range(0, len(text), _STEP)]
    return min(ItemIndex([other]).search(windows), default=0) * _STEP


def _passage(side: Quoted, start: int) -> Quoted:
    before, after = "[…] " if start else "", " […]" if start + _SHOWN < len(side.text) else ""
    return side._replace(text=before + side.text[start : start + _SHOWN] + after)
