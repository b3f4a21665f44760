"""Where records keep their images: in a column, on a message or in a part of its content.

An image's place in a message becomes the mark IMAGE in its text. The chat's dialect makes a part of it again.
"""

import os
import re
import sys
from collections.abc import Iterable
from typing import Any, NamedTuple

from prebake import files
from prebake.errors import BadRecord
from prebake.images import pictures
from prebake.records import columns
from prebake.records.columns import IMAGE, Record, holds_messages, role_of
from prebake.records.values import as_list, is_blank, map_strings

Reference = str | bytes  # a path, an address or base64 text, or the bytes of a file

_TAG = "<image>"  # how LLaVA's and LLaMA-Factory's files mark an image's place
_PART_TYPES = ("image", "image_url", "input_image")
_GEMINI_PARTS = ("inline_data", "inlinedata", "file_data", "filedata")
_HOLDERS: tuple[str, ...] = ("bytes", "data", "base64", "image", "image_url", "url", "path", "source", *_GEMINI_PARTS)
_HOLDERS += ("fileuri", "file_uri", "s3location", "uri", "value")  # Vertex, Bedrock and LLaMA-Factory
BASE64_STARTS = ("data:", "/9j/", "iVBORw0K", "R0lGOD", "UklGR")  # the last four are JPEG, PNG, GIF and WebP
_LONGEST_PATH = 4096  # longer text is base64, whatever its format
_MISMATCH = "the number of images is not that of their placeholders"
_ENOUGH = 8  # images that `find_images` looks at


def column_with_images(record: Record) -> str | None:
    """The column that holds a record's images. That is the one with its messages, if they hold them themselves."""
    spelled = columns.spellings(record)
    listing = (spelled[name] for name in columns.IMAGE_COLUMNS if name in spelled)
    chats = (name for name, value in record.items() if holds_messages(chat := as_list(value)) and _has_images(chat))
    return next((name for name in listing if not is_blank(record[name])), None) or next(chats, None)


def without_images(record: Record, column: str) -> tuple[Record, Any]:
    """The record without its columns of images, and what the first of those holds. `column` is the source's."""
    spelled = columns.spellings(record)
    keys = [spelled[name] for name in (columns.fold(column), *columns.IMAGE_COLUMNS) if name in spelled]
    keys = [key for key in keys if not holds_messages(as_list(record[key]))]
    listed = next((record[key] for key in keys if not is_blank(record[key])), None)
    rest = {key: value for key, value in record.items() if key not in keys}
    if isinstance(listed, dict) and listed and all(str(key).startswith("<") for key in listed):
        return _by_placeholder(rest, {key: image for key, image in listed.items() if image is not None})
    return rest, listed


def _by_placeholder(record: Record, named: dict[str, Any]) -> tuple[Record, list[Any]]:
    """MiniCPM-V lists its images by placeholder. Rewrite each placeholder as <image>, and list the images in order."""
    met: list[str] = []

    def mark(match: re.Match[str]) -> str:
        met.append(match[0])
        return _TAG

    pattern = re.compile("|".join(map(re.escape, named)) or "(?!)")
    record = map_strings(record, lambda text: pattern.sub(mark, text))
    return record, [named[name] for name in (*met, *(name for name in named if name not in met))]


def references(value: Any) -> list[Reference]:
    """The images in a value that holds none, one, or a list of them."""
    listed = None if is_pil(value) else as_list(value)
    values = [value] if listed is None else listed
    found = list(map(_reference, values))
    for one, image in zip(values, found, strict=True):
        if not image and isinstance(one, dict) and any(one.values()):
            raise BadRecord(
                f"an image is an object with {columns.quoted_names(one)}, and not with a path, a url or bytes",
                "Make a list of paths of it in a transform",
            )
    return list(filter(None, found))


def mark_images(entries: list[Any], listed: list[Reference], tags_are_text: bool) -> tuple[list[Any], list[Reference]]:
    """Messages with IMAGE wherever an image belongs, and those images in order.

    Placeholders take the `listed` images in turn. If there is none, the images go before the first question, as in TRL.
    With `tags_are_text`, the text <image> is a placeholder only if nothing else is one.
    """
    tags_count = not tags_are_text or (listed and not _has_images(entries))
    marked, places = _marked(entries, _TAG if tags_count else None)
    bare = [place for place in places if not isinstance(place, str | bytes)]
    if listed and not places and (first := next((one for one in marked if role_of(one) == "user"), None)):
        _put_first(first, len(listed))
        return marked, listed
    if len(bare) != len(listed) and (bare or len(places) != len(listed)):  # some files name each image in both ways
        names = "".join(f", {describe(one)}" for one in listed[:3]) + ", and more" * (len(listed) > 3)
        raise BadRecord(
            f"{_MISMATCH}: the messages have {len(bare)}, and the record lists {len(listed)}{names}",
            f"Give each image one placeholder. If {_TAG} is meant as text, pass --special-tokens text",
        )
    in_turn = iter([listed[n] for n in bare] if set(bare) == set(range(len(listed))) else listed)  # type: ignore[index]
    return marked, [place if isinstance(place, str | bytes) else next(in_turn) for place in places]


def is_inline(reference: Reference) -> bool:
    """Whether this is the image itself, and not the name of its file."""
    if isinstance(reference, bytes):
        return True
    too_long = len(reference) > _LONGEST_PATH and "://" not in reference
    return too_long or (reference.startswith(BASE64_STARTS) and "." not in reference[-6:])


def describe(reference: Reference) -> str:
    """An image as a message names it before its file is found."""
    return "one held in the record" if is_inline(reference) else f'"{files.redact(str(reference))[:200]}"'


def _marked(entries: list[Any], tag: str | None) -> tuple[list[Any], list[Reference | int | None]]:
    """Copy the messages with IMAGE at each image's place. Also list each place's image, or its index, or None."""
    places: list[Reference | int | None] = []

    def text(value: Any) -> Any:
        if not tag or not isinstance(value, str):
            return value
        places.extend([None] * value.count(tag))
        return value.replace(tag, IMAGE)

    def part(value: Any) -> Any:
        if not isinstance(value, dict):
            return text(value)
        if not _is_image_part(value):
            return {key: text(item) if key in ("text", "value") else item for key, item in value.items()}
        index = value.get("index")
        places.append(_reference(value) or (index if type(index) is int else None))
        return {"type": "text", "text": IMAGE}

    def message(entry: Any) -> Any:
        if not isinstance(entry, dict):
            return entry
        entry, own = without_images(entry, "images")
        places.extend(attached := references(own))
        body = entry.get(key := _content_key(entry))
        if body is not None:
            entry[key] = list(map(part, body)) if isinstance(body, list) else part(body)
        if attached:
            _put_first(entry, len(attached))
        return entry

    return list(map(message, entries)), places


def _put_first(message: Record, count: int) -> None:
    body = message.get(key := _content_key(message)) or ""
    message[key] = [IMAGE * count, *(body if isinstance(body, list) else [body])]


def _content_key(message: Record) -> str:
    keys = filter(None, map(columns.spellings(message).get, columns.CONTENT_KEYS))
    return next((key for key in keys if message[key] is not None), "content")


def _has_images(entries: Any) -> bool:
    for entry in (entry for entry in entries if isinstance(entry, dict)):
        body = entry.get(_content_key(entry))
        parts = [part for part in (body if isinstance(body, list) else [body]) if isinstance(part, dict)]
        if any(map(_is_image_part, parts)) or without_images(entry, "images")[1] is not None:
            return True
    return False


def _is_image_part(part: Record) -> bool:
    if kind := part.get("type"):
        return kind in _PART_TYPES
    if isinstance(held := next(filter(None, (columns.optional(part, key) for key in _GEMINI_PARTS)), None), dict):
        return str(held.get("mime_type") or held.get("mimeType")).startswith("image/")
    return any(part.get(key) is not None for key in ("image", "image_url"))


def _reference(value: Any) -> Reference | None:
    if isinstance(value, dict):
        for key in _HOLDERS:
            if found := _reference(columns.optional(value, key)):
                return f"data:;base64,{found}" if key in ("data", "base64") and isinstance(found, str) else found
        return None
    if value is None or isinstance(value, str | bytes):
        return value or None
    if isinstance(value, os.PathLike):
        return str(value)
    if is_pil(value):  # from a transform
        return pictures.encode(value)
    raise BadRecord("an image is neither a path, nor an address, nor base64 text, nor the bytes of a file")


def is_pil(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("PIL.Image"), "Image", ()))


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


def _images_in(record: Record, column: str) -> list[Reference]:
    try:
        rest, listed = without_images(record, column)
        chats = [chat for chat in map(as_list, rest.values()) if chat and holds_messages(chat)]
        return references(listed) or [image for chat in chats for image in mark_images(chat, [], True)[1]]
    except BadRecord:  # the run reports it with its place
        return []
