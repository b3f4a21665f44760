"""Whether a source has images. Chats of text alone may come first, so this looks further than recognition does."""

import re
from collections.abc import Iterable
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from prebake.errors import BadRecord
from prebake.images import pictures
from prebake.records.columns import Record, as_list, holds_messages
from prebake.records.image_layouts import (
    Reference,
    column_with_images,
    is_inline,
    mark_images,
    references,
    without_images,
)

_ENOUGH = 8  # records with images
_FIRST = 100  # records in which a column of images with an unusual name is looked for
_ENDINGS = (".jpg", ".jpeg", ".png", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".avif")


class FoundImages(NamedTuple):
    column: str
    in_files: bool  # as opposed to inside the records
    seen: bool  # false if the user has named the column, and none of these records has an image


def find_images(records: Iterable[Record], named: str | None) -> FoundImages | None:
    """How these records hold their images, if any has one. `named` is the column that the user gave."""
    column, seen = named, list[Reference]()
    for record in records:
        if (own := column_with_images(record)) or named:
            column = column or own
            seen += _images_in(record, named or own or "")
            if len(seen) >= _ENOUGH:
                break
    return FoundImages(column, not all(map(is_inline, seen)), bool(seen)) if column else None


def column_like_images(records: Iterable[Record]) -> str | None:
    """A column whose values are images, or the names of image files, whatever its own name."""
    for record in islice(records, _FIRST):
        for name, value in record.items():
            with suppress(BadRecord):
                if any(map(_is_like_an_image, references(value))):
                    return name
    return None


def has_img_tags(records: Iterable[Record]) -> bool:
    """Whether these records name images in their text, as those for the first Qwen-VL do."""
    return any(re.search(r"<img>[^<>]+</img>", str(record)) for record in islice(records, _FIRST))


def _is_like_an_image(value: Reference) -> bool:
    if isinstance(value, bytes):
        return pictures.is_image(value)
    if value.startswith("data:"):
        return value.startswith("data:image")
    if len(value.split(maxsplit=3)) > 3:  # prose
        return False
    return is_inline(value) or value.lower().endswith(_ENDINGS)


def _images_in(record: Record, column: str) -> list[Reference]:
    try:
        rest, listed = without_images(record, column)
        chats = [chat for chat in map(as_list, rest.values()) if chat and holds_messages(chat)]
        return references(listed) or [image for chat in chats for image in mark_images(chat, [], True)[1]]
    except BadRecord:  # the run reports it with its place
        return []
