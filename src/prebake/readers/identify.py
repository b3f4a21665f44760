"""Tell a file's compression, encoding and format from its first bytes, and refuse it if its name says otherwise."""

import codecs
import json
import re
from typing import Literal, NamedTuple

from prebake.readers import stored
from prebake.readers.jsonl import is_bare_chat
from prebake.readers.names import label_of
from prebake.readers.stored import COPY_AGAIN, Blocks, peek, refusal
from prebake.recipe.schema import Format

HEAD = 2**16

Syntax = Literal["lines", "array", "objects", "csv", "tsv", "text", "parquet", "arrow"]

_COMPRESSED = re.compile(
    rb"(?P<gzip>\x1f\x8b)|(?P<zstd>\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18)"
    rb"|(?P<bz2>BZh[1-9](?:1AY&SY|\x17rE8P\x90))|(?P<xz>\xfd7zXZ\x00)"
)
_COLUMNAR = re.compile(rb"(?P<parquet>PAR1[\x00-\x1f])|(?P<arrow>ARROW1\x00|\xff\xff\xff\xff)")
_FOREIGN = {
    re.compile(rb"PK\x03\x04"): ("a zip archive or a workbook", "Unpack it, or save it as CSV"),
    re.compile(rb"\xd0\xcf\x11\xe0"): ("an Office document", "Save it as CSV or text"),
    re.compile(rb"(?s).{257}ustar(?:\x00|  \x00)"): ("a tar archive", "Unpack it"),
    re.compile(rb"%PDF-"): ("a PDF document", "Extract its text first"),
    re.compile(rb"version https://git-lfs"): ("a Git LFS pointer, not the data", "Fetch it with git lfs pull"),
    _COMPRESSED: ("compressed twice", "Decompress it once"),
}
_CONTROL = re.compile(rb"[\x00-\x07\x10-\x19]")  # those that no text is full of
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}


class Content(NamedTuple):
    syntax: Syntax
    blocks: Blocks  # decompressed; text is UTF-8 without a byte order mark
    as_stored: bool  # the blocks are the stored bytes, that mark aside


def identify(url: str, blocks: Blocks, named_format: Format | None, named_encoding: str | None) -> Content:
    label = label_of(url)
    form = named_format or label.format
    head, blocks = peek(blocks, HEAD)
    compression = _kind(_COMPRESSED, head)
    if compression:
        head, blocks = peek(stored.decompress(blocks, compression, url), HEAD)
    for pattern, (what, way_out) in _FOREIGN.items():
        if pattern.match(head):
            raise refusal(url, f"this is {what}", way_out)
    columnar = _kind(_COLUMNAR, head)
    if columnar and compression:
        raise refusal(url, f"this is {columnar} inside {compression}", "Decompress it")
    if compression != label.compression and not named_format and any(label):
        if not head:
            raise refusal(url, "the file is empty", COPY_AGAIN)
        raise refusal(
            url,
            f"it is named as {label.compression or 'uncompressed'}, but is {compression or 'not compressed'}",
            "Rename it, or name its format with --format",
        )
    if columnar and form not in (None, columnar):
        raise refusal(url, f"this is {columnar}, not {form}", f"Rename it, or pass --format {columnar}")
    if columnar:
        return Content("parquet" if columnar == "parquet" else "arrow", blocks, True)
    if form in ("parquet", "arrow"):
        cause = f"this is not {form}" if head else "the file is empty"
        raise refusal(url, cause, "Copy it again, or name its real format with --format")

    encoding = _encoding(head, named_encoding)
    if form in (None, "text") and _is_binary(head, encoding, named_encoding):
        from prebake.images import pictures  # which loads NumPy

        if pictures.is_image(bytes(head)) and not head.startswith((b"BM", b"RIFF")):  # other files begin so too
            way_out = 'Give a file of records that name the images, such as a CSV file with "image" and "caption"'
            raise refusal(url, "this is an image, not a data file", way_out)
        way_out = "If it is one of Megatron's .bin files, put its .idx beside it. Save other token ids as a .npy array"
        raise refusal(url, "this is binary data, not text", way_out)
    if encoding != "utf-8":
        head, blocks = peek(stored.transcode(blocks, encoding, url), HEAD)
    if head.startswith(codecs.BOM_UTF8):
        head, blocks = head[3:], stored.skip(blocks, 3)
    old_mac = b"\n" not in head and b"\r" in head[:-1]
    if old_mac:
        head, blocks = peek(stored.with_line_feeds(blocks), HEAD)
    syntax = _syntax(url, head, form, named=named_format is not None)
    return Content(syntax, blocks, not compression and encoding == "utf-8" and not old_mac)


def _kind(pattern: re.Pattern[bytes], head: bytes) -> str | None:
    match = pattern.match(head)
    return match.lastgroup if match else None


def _encoding(head: bytes, named: str | None) -> str:
    named = named and stored.codec_name(named)
    for mark, encoding in _MARKS.items():
        if head.startswith(mark):
            return encoding
    if named and named != "utf-16":
        return named
    # UTF-16 without a mark: the high byte of every ASCII character is zero.
    start = head[:1024]
    even, odd = start[::2].count(0), start[1::2].count(0)
    if named or (abs(even - odd) * 8 > len(start) and len(head) % 2 == 0):
        return "utf-16-be" if even > odd else "utf-16-le"
    return "utf-8"


def _is_binary(head: bytes, encoding: str, named: str | None) -> bool:
    """Whether these bytes are no text, even if they decode. Small numbers of 16 bits look much like UTF-16."""
    start = head[:4096]
    if not encoding.startswith(("utf-16", "utf-32")):
        return len(_CONTROL.findall(start)) > max(16, len(start) // 20)
    if named or start.startswith(tuple(_MARKS)):
        return False
    narrow = re.findall(r"\r\n|[\x00-\xff]", start.decode(encoding, errors="replace"))
    usual = sum(" " <= character <= "~" or character in ("\n", "\t", "\r\n") for character in narrow)
    return usual < 0.7 * len(narrow)


def _syntax(url: str, head: bytes, form: Format | None, named: bool) -> Syntax:
    head = head.lstrip()
    if form != "text" and not named and re.match(rb"(?i)<(!doctype html|html[\s>]|\?xml )", head):
        raise refusal(url, "this is a web page or XML, as a failed download leaves", "Download the data itself")
    if form in ("csv", "tsv", "text"):
        if not named and _holds_records(head):
            raise refusal(url, f"it is named as {form}, but holds JSON", f"Pass --format jsonl, or --format {form}")
        return form
    if head.startswith(b"["):
        return "lines" if _is_chat_on_a_line(head) else "array"
    if head.startswith(b"{"):
        return "objects" if _spans_lines(head) else "lines"
    if form is None:
        raise refusal(url, "its name does not tell its format", "Name it with --format text, csv, tsv or jsonl")
    return "lines"


def _first_value(head: bytes) -> tuple[str, bool]:
    """The text as far as it reads as one JSON value, and whether that value is complete."""
    text = head.decode(errors="replace")
    try:
        return text[: json.JSONDecoder(parse_int=str).raw_decode(text)[1]], True
    except json.JSONDecodeError as error:
        return text[: error.pos], False
    except RecursionError:
        return "", False


def _holds_records(head: bytes) -> bool:
    if not re.match(rb'(?:\[\s*)?\{\s*"', head):
        return False
    value, complete = _first_value(head)
    if not complete:
        return len(head) > HEAD // 2 and b"\n" not in head  # a record longer than the head
    return head[len(value.encode()) :].lstrip()[:1] in (b"", b"{")


def _is_chat_on_a_line(head: bytes) -> bool:
    """Whether the first line is a list of messages that is a record of its own, and not an array of all the records."""
    line, _, rest = head.partition(b"\n")
    try:
        return rest.lstrip()[:1] in (b"", b"[") and is_bare_chat(json.loads(line))
    except (ValueError, RecursionError):
        return False


def _spans_lines(head: bytes) -> bool:
    """Whether the first object is written over several lines. A damaged first line of JSON lines does not count."""
    value, complete = _first_value(head)
    return "\n" in value and (complete or not head.partition(b"\n")[2].lstrip(b"\r\n").startswith(b"{"))
