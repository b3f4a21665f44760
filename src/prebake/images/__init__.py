"""Images among a document's tokens: the table that shards keep of them, and the object that users get."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from prebake.order.arrays import Ints, ranges

if TYPE_CHECKING:
    import PIL.Image

PROCESSOR = "processor_config.json"  # among the files of a dataset's tokenizer, if it has images

# The columns of a table of images. It has a row for each place at which an image stands, in the order of the tokens.
START, STOP, WIDTH, HEIGHT, SIZE = range(5)
SPAN = slice(START, STOP + 1)
NAME = slice(5, 7)  # the 16 bytes that the image's file is named by
NO_IMAGES: Ints = np.zeros((0, 7), np.int64)


@dataclass(frozen=True)
class Image:
    """An image of a row or a document. It stands at `input_ids[start:stop]`, and `data` is its original file.

    `width` and `height` are those after any rotation that the file asks for.

    >>> [image] = data.documents()[0].images
    >>> image.open().show()
    """

    start: int
    stop: int
    width: int
    height: int
    data: bytes = field(repr=False)

    def open(self) -> "PIL.Image.Image":
        """The decoded image, upright, as the model's processor is given it. This needs Pillow."""
        from prebake.images.pictures import decode

        return decode(self.data)


def table_row(start: int, stop: int, width: int, height: int, size: int, name: str) -> list[int]:
    return [start, stop, width, height, size, *np.frombuffer(bytes.fromhex(name), "<i8").tolist()]


def names_of(table: Ints) -> list[str]:
    return [name.astype("<i8").tobytes().hex() for name in table[:, NAME]]


def lengths(table: Ints) -> Ints:
    """The tokens of each image."""
    return table[:, STOP] - table[:, START]


def alternating(table: Ints, tokens: int) -> Iterator[tuple[slice, Ints | None]]:
    """Each stretch of text in a document of so many tokens, with the image that follows it. The last has None."""
    for start, row in zip([0, *table[:, STOP].tolist()], [*table, None], strict=True):
        yield slice(start, tokens if row is None else int(row[START])), row


def gathered(table: Ints, starts: Ints, stops: Ints, places: Ints) -> Ints:
    """The table for the token ranges from `starts` to `stops`, once each range has been moved to begin at its place."""
    first, last = np.searchsorted(table[:, START], starts), np.searchsorted(table[:, START], stops)
    moved: Ints = table[ranges(first, last - first)]
    moved[:, SPAN] += np.repeat(places - starts, last - first)[:, None]
    return moved


def between(table: Ints, start: int, stop: int) -> Ints:
    """The images in one run of tokens, counted from its start."""
    return gathered(table, np.array([start]), np.array([stop]), np.zeros(1, np.int64))


def safe_cuts(table: Ints, cuts: Ints) -> Ints:
    """The same places, but each that lies inside an image is moved back to that image's start."""
    if not len(table):
        return cuts
    following = table[np.searchsorted(table[:, STOP], cuts, "right").clip(max=len(table) - 1)]
    return np.where((following[:, START] < cuts) & (cuts < following[:, STOP]), following[:, START], cuts)


def label(row: Ints) -> str:
    """What stands for an image in a document's text."""
    return f"⟨image {row[WIDTH]}×{row[HEIGHT]}, {row[STOP] - row[START]:,} tokens⟩"
