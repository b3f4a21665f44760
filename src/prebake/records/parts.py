"""Telling whether a column holds something that bears on training, such as replies or images, or only metadata."""

import functools
import json
import re
import shlex
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple

from prebake.errors import BadRecord
from prebake.images import pictures
from prebake.records import columns
from prebake.records.columns import quoted_names, way_past
from prebake.records.image_layouts import BASE64_STARTS, is_pil
from prebake.records.values import first_item, from_json

_TAG = re.compile(r"[!-~]*[\w/]", re.ASCII)  # such as an id, a category, an address or "off"
_IMAGE_FILE = re.compile(r"\.(jpe?g|png|webp|gif|bmp|tiff?|avif)(\?\S*)?$", re.IGNORECASE)
_MEDIA_FILE = re.compile(r"\.(wav|mp3|flac|ogg|m4a|mp4|webm|avi|mov|mkv)(\?\S*)?$", re.IGNORECASE)
_FORMS = ("content", "text", "list", "json", "str", "trace", "path", "paths", "file", "url", "bytes", "base64")
_NOT_SAID = ("role", "from", "type", "id", "name", "label", "signature")  # keys whose values a document need not repeat
_FIRST = 100  # records in which a column of images with an unusual name is looked for
_SHORT_ANSWER = 40  # characters; a shorter answer beside a reply is the final result, kept for checking


class Part(NamedTuple):
    """A sort of content that must not be left out unnoticed, and how to recognise it."""

    what: str  # its name in messages
    way_in: str  # how to use a column that holds it, whose name stands for {0}
    nouns: str  # what the names of such columns end in
    test: Callable[[Any], bool]  # whether a value under such a name really is one


def said(value: Any) -> Iterator[str]:
    """The texts in a value, without the roles and ids around them."""
    if isinstance(value := from_json(value), str):
        yield from filter(None, [value.strip()])
    elif isinstance(value, dict):
        yield from (text for key, item in value.items() if key not in _NOT_SAID for text in said(item))
    elif isinstance(value, list | tuple):
        yield from (text for item in value for text in said(item))


def stands_in(value: Any, texts: list[str]) -> bool:
    """Whether all the texts of a value occur in `texts`. A short one counts only as a whole word."""
    own, whole = list(said(value)), "\0".join(texts)

    def is_there(text: str) -> bool:
        is_short = len(text) < 20 and text.isascii()
        return text in whole and not (is_short and not re.search(rf"(?<!\w){re.escape(text)}(?!\w)", whole, re.ASCII))

    return bool(own) and all(map(is_there, own))


def has_prose(value: Any) -> bool:
    return not all(map(_TAG.fullmatch, said(value)))


def _has_text(value: Any) -> bool:
    return any(said(value))


def _has_entries(value: Any) -> bool:
    return bool(value) and isinstance(value, list | dict)


def _are_choices(value: Any) -> bool:
    """An object of nothing but numbers is rather a set of options such as the temperature."""
    return _has_entries(value) and (isinstance(value, list) or _has_text(value))


def _are_passages(value: Any) -> bool:
    first = value[0] if isinstance(value, list) and value else None
    return isinstance(first, dict) and "title" in first and has_prose(first.get("text") or first.get("content"))


def _number(value: Any) -> float | None:
    with suppress(TypeError, ValueError, OverflowError):
        return None if (number := float(value)) != number else number
    return None


def _names_file(endings: re.Pattern[str], value: Any) -> bool:
    if not isinstance(value, str):
        return any(_names_file(endings, text) for text in said(value))
    return len(value) < 2000 and value.count(" ") < 3 and endings.search(value) is not None


def _is_image(value: Any) -> bool:
    if isinstance(value, list | dict):
        return any(map(_is_image, value.values() if isinstance(value, dict) else value[:4]))
    if isinstance(value, str):
        inline = value.startswith(("data:image", *BASE64_STARTS[1:])) and " " not in value[:100]
        return inline or _names_file(_IMAGE_FILE, value)
    return pictures.is_image(value) if isinstance(value, bytes) else is_pil(value)


def _is_chat(value: Any) -> bool:
    if not isinstance(first := first_item(value), dict):
        return False
    return bool(columns.role_of(first) and _has_text(first)) or first.keys() >= {"user", "assistant"}


def _is_tool(value: Any) -> bool:
    if not isinstance(first := first_item(value), dict):
        return False
    schema = not first.keys().isdisjoint(("parameters", "input_schema", "arguments"))
    return isinstance(first.get("function"), dict) or (schema and "name" in first)


_IN_THE_PROMPT = "put it into a template, as in --prompt '{{{{ {0} }}}} ...' with --completion"
MESSAGES = Part(
    "messages",
    "name it with --messages, --prompt, --chosen or --rejected, or join it to the chat in a transform",
    "messages conversation conversations history dialog dialogue chat turns",
    has_prose,
)
REPLIES = Part(
    "replies",
    "name it with --completion {0}, or name a pair with --prompt, --chosen and --rejected",
    "response responses completion completions reply replies",
    _has_text,
)
TOOLS = Part(
    "tools",
    'make chats of the records with --kind alpaca, and keep definitions in "tools" and calls in a reply',
    "tools functions toolconfig calls call",
    lambda value: has_prose(value) or (_has_entries(value) and isinstance(next(iter(value)), dict)),
)
IMAGES = Part(
    "images",
    "give a vision model as the tokenizer, and pass --images {0}",
    "image images img imgs picture pictures pic photo photos screenshot figure jpg jpeg png filename",
    _is_image,
)
CHOICES = Part("choices", _IN_THE_PROMPT, "choices options endings distractors", _are_choices)
PROMPT = Part("a part of the prompt", _IN_THE_PROMPT + ", or pass --kind alpaca", "", has_prose)
VERDICT = Part(
    "a verdict against the reply",
    'pass --kind feedback for KTO, which reads "label", or drop such records in a transform',
    "label verdict feedback thumbs vote preference correct accepted desirable good passed resolved success",
    lambda value: columns.verdict_of(value) is False,
)
WEIGHT = Part(
    "a weight",
    "drop or repeat records by it in a transform, or give replies a weight of 0 or 1",
    "",
    lambda value: any(_number(one) not in (None, 1) for one in (value if isinstance(value, list) else [value])),
)
PASSAGE = Part(
    "a passage",
    _IN_THE_PROMPT + ", or into a message in a transform",
    "context contexts ctxs passage passages paragraph paragraphs document documents docs article story evidence "
    "retrieved snippets background",
    has_prose,
)
_ANSWER = REPLIES._replace(nouns="answer answers", test=lambda value: any(len(s) > _SHORT_ANSWER for s in said(value)))
_ONE_CHOICE = CHOICES._replace(nouns="choice option ending distractor", test=lambda value: value not in (None, ""))
_MEDIA = Part(
    "audio or video",
    "turn it into text in a transform, since prebake supports neither",
    "audio audios video videos filename",
    functools.partial(_names_file, _MEDIA_FILE),
)
_PARTS = (
    *(MESSAGES, REPLIES, _ANSWER, TOOLS, IMAGES, _MEDIA, CHOICES, VERDICT, PASSAGE),
    CHOICES._replace(test=has_prose),
    MESSAGES._replace(nouns="contents", test=_is_chat),
    # A number under these names is a score.
    VERDICT._replace(
        nouns="rating judgement judgment grade quality outcome",
        test=lambda value: VERDICT.test(value) and (value is False or _number(value) is None),
    ),
    REPLIES._replace(
        nouns="output outputs generation generations candidates solution solutions chosen rejected", test=has_prose
    ),
    Part("boxes", "write them into the text in a transform", "bbox bboxes box boxes polygons", _has_entries),
    Part(
        "reasoning",
        "put it into a template, as in --completion '{{{{ {0} }}}} ...', or into its reply as reasoning_content",
        "reasoning thinking thought thoughts think cot rationale explanation scratchpad",
        has_prose,
    ),
)
# Names that count only as a whole: a "molecular_weight" or an "original_question" is metadata.
_WHOLE_NAMES = {
    **dict.fromkeys(
        ("system", "systemprompt", "systemmessage", "instructions", "instruction", "prompt", "input"), PROMPT
    ),
    **dict.fromkeys(("question", "query", "hint"), PROMPT),
    **dict.fromkeys(("weight", "weights", "sampleweight", "exampleweight", "lossweight", "lossscale"), WEIGHT),
    **dict.fromkeys(("lossmask", "trainable"), WEIGHT),
    **dict.fromkeys(("opa", "opb", "opc", "opd"), _ONE_CHOICE),
    **dict.fromkeys(("thumbsup", "ktotag"), VERDICT),
}


def _words(name: Any) -> list[str]:
    return re.findall(r"[a-z]+|\d+", re.sub(r"(?<=[a-z])(?=[A-Z][a-z])", " ", str(name)).lower()) or [""]


def is_one_of_several(name: Any) -> bool:
    """Whether a name such as "image_2" or "wrong_answer" says that the record has another of its kind."""
    first, *others = _words(name)
    numbered = any(len(word) == 1 or word.isdigit() for word in others)
    return numbered or (bool(others) and first in ("rejected", "wrong", "bad", "incorrect", "other", "worse"))


def noun_of(name: Any) -> str:
    """The word that says what a column holds: "response" in "gpt4_response", "response_b" and "responseText"."""
    words = _words(name)
    while len(words) > 1 and (words[-1] in _FORMS or len(words[-1]) == 1 or words[-1].isdigit()):
        words.pop()
    return "filename" if words[-2:] == ["file", "name"] else words[-1]


@functools.lru_cache(maxsize=4096)
def parts_named(name: Any) -> tuple[Part, ...]:
    """What a column of this name may hold."""
    if whole := _WHOLE_NAMES.get("".join(_words(name))):
        return (whole,)
    noun = noun_of(name)
    numbered = (_ONE_CHOICE, REPLIES._replace(nouns=_ANSWER.nouns)) if is_one_of_several(name) else ()
    return tuple(part for part in (*_PARTS, *numbered) if noun in part.nouns.split())


def matters_to_text(name: Any) -> bool:
    """Whether such a column may matter beside a plain text. Its class, or the prompt that generated it, does not."""
    return any(part.what not in (VERDICT.what, PROMPT.what) for part in parts_named(name))


def part_in(name: Any, value: Any, by_shape: bool = True) -> Part | None:
    """What a value holds, going by its name and, with `by_shape`, also by its form alone."""
    if value is None or (type(value) in (int, float, bool) and not parts_named(name)):
        return None
    value = from_json(value)
    for part in parts_named(name):
        if part.test(value):
            return part
    if not by_shape or is_metadata(name):
        return None
    if isinstance(value, str):
        return IMAGES if _is_image(value) else None
    for part, test in ((MESSAGES, _is_chat), (TOOLS, _is_tool), (PASSAGE, _are_passages), (IMAGES, _is_image)):
        if test(value):
            return part
    inner = first_item(value)
    held = (part_in(key, item) for key, item in inner.items()) if isinstance(inner, dict) else ()
    return next((part for part in held if part and part.what not in (VERDICT.what, WEIGHT.what, PROMPT.what)), None)


def column_like_images(records: Iterable[columns.Record]) -> str | None:
    """A column whose values are images, or the names of image files, whatever its own name."""
    found = (item for record in islice(records, _FIRST) for item in record.items())
    return next((name for name, value in found if part_in(name, value) is IMAGES), None)


@functools.lru_cache(maxsize=4096)
def is_metadata(name: Any) -> bool:
    """Whether the name says that this is about the record, whatever its value looks like."""
    return noun_of(name) in ("meta", "metadata", "info", "id", "uid", "url", "uri", "link", "source", "title")


def refusal(name: Any, part: Part) -> BadRecord:
    """The bad record for a column that holds this part, and that nothing uses."""
    word = name if str(name).isidentifier() else f"record[{json.dumps(str(name))}]"
    way_in = part.way_in.format(word if "{{" in part.way_in else shlex.quote(str(name)))
    return BadRecord(
        f"{quoted_names([name])} holds {part.what}, which would be left out",
        f"To use it, {way_in}. {way_past(name)}",
    )
