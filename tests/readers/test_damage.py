import bz2
import gzip
import json
import lzma
import os
import tracemalloc
from contextlib import suppress

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from prebake import DataError, readers
from tests.readers.reading import put, records, source_of, tasks_of, texts, write_table
from tests.support import sentences, write_jsonl

COMPRESS = {
    "gz": gzip.compress,
    "bz2": bz2.compress,
    "xz": lambda data: lzma.compress(data, preset=0),
    "zst": lambda data: pa.compress(data, "zstd", asbytes=True),
}
TEXTS = sentences(50)
LINES = "".join(json.dumps({"text": text}) + "\n" for text in TEXTS).encode()


@pytest.mark.parametrize("suffix", COMPRESS)
def test_every_member_is_read(tmp_path, suffix):
    members = [COMPRESS[suffix](data) for data in (LINES[:1000], b"", LINES[1000:])]
    assert texts(put(tmp_path / f"A.JSONL.{suffix.upper()}", b"".join(members) + bytes(8))) == TEXTS


@pytest.mark.parametrize("suffix", COMPRESS)
def test_a_cut_or_damaged_member_is_never_a_shorter_dataset(tmp_path, suffix):
    member = COMPRESS[suffix](LINES)
    cuts = [member[:size] for size in (1, 3, 12, len(member) // 2, len(member) - 5, len(member) - 1)]
    for content in (b"", *cuts, *(member + cut for cut in cuts), member + b"?" + member[1:]):
        with pytest.raises(DataError, match=f"a.jsonl.{suffix}"):
            records(put(tmp_path / f"a.jsonl.{suffix}", content))


def test_a_wrong_gzip_checksum_is_noticed(tmp_path):
    with pytest.raises(DataError, match="damaged"):
        records(put(tmp_path / "a.jsonl.gz", gzip.compress(LINES, 0).replace(b"harbour", b"harbouR", 1)))


@pytest.mark.parametrize("unit_size", [100, 2**23])
@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.jsonl", gzip.compress(LINES), "uncompressed, but is gzip"),
        ("a.jsonl.gz", LINES, "gzip, but is not compressed"),
        ("a.jsonl.gz", bz2.compress(LINES), "but is bz2"),
        ("a.jsonl.gz", gzip.compress(gzip.compress(LINES)), "compressed twice"),
        ("a.parquet", LINES, "not parquet"),
        ("a.jsonl", b"PAR1\x15\x04" + bytes(200), "is parquet"),
        ("a.txt", LINES, "holds JSON"),
        ("a.csv", LINES, "holds JSON"),
        ("a.csv", b"PK\x03\x04", "workbook"),
        ("a.parquet", b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        ("a.dat", b"Tide is out.", "--format"),
        ("a.csv", b"\n<!DOCTYPE html>\n<html>\n<p>Sign in</p>\n", "web page"),
    ],
    ids=range(12),
)
def test_a_mislabelled_file_is_refused_by_name(tmp_path, name, content, cause, unit_size):
    with pytest.raises(DataError, match=f"(?s){name}: .*{cause}"):
        records(put(tmp_path / name, content), unit_size=unit_size)


def test_the_content_decides_where_the_name_is_silent_or_overruled(tmp_path):
    assert texts(put(tmp_path / "a.jsonl", gzip.compress(LINES)), format="jsonl", unit_size=100) == TEXTS
    assert texts(put(tmp_path / "export", gzip.compress(LINES))) == TEXTS
    assert texts(write_table(tmp_path / "a.parquet", pa.table({"text": TEXTS})).rename(tmp_path / "0000")) == TEXTS


SCRAPS = [
    *(bytes([byte]) for byte in b'{}[]",;:\\\n\r\t a1\0\xff'),
    b'"text"',
    b"\xff\xfe",
    b"\x1f\x8b",
    b"\xef\xbb\xbf",
]


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv", "a.tsv", "a.txt", "a.gz", "a"])
@given(st.lists(st.sampled_from(SCRAPS), max_size=30), st.integers(1, 20), st.sampled_from(["line", "paragraph"]))
def test_any_bytes_give_the_same_at_any_unit_size_and_no_traceback(tmp_path, name, scraps, unit_size, per):
    def outcome(size):
        with suppress(DataError):
            return records(path, unit_size=size, document_per=per)

    path = put(tmp_path / name, b"".join(scraps))
    assert outcome(unit_size) == outcome(2**20)


@pytest.mark.parametrize("name", ["a.parquet", "a.arrow", "a.feather"])
@given(st.integers(0, 10**6), st.binary(min_size=1, max_size=4))
def test_a_damaged_table_gives_no_traceback(tmp_path, name, position, noise):
    data = write_table(tmp_path / name, pa.table({"text": ["one", "two"], "ids": [[1], [2, 3]]}), 1).read_bytes()
    position %= len(data)
    try:
        records(put(tmp_path / name, data[:position] + noise + data[position + len(noise) :]))
    except DataError as error:
        assert name in str(error)


@pytest.mark.parametrize("change", ["edit", "truncate", "delete"])
@pytest.mark.parametrize("unit_size", [1000, 2**23])
def test_a_file_that_changes_after_listing_is_an_error(tmp_path, change, unit_size):
    path = write_jsonl(tmp_path / "a.jsonl", TEXTS)
    source = source_of(path)
    task, before = tasks_of(source, unit_size)[-1], path.stat()
    if change == "delete":
        path.unlink()
    while path.exists() and path.stat().st_ctime_ns == before.st_ctime_ns:  # until the clock has ticked
        put(path, LINES.replace(b"tide", b"tidy") if change == "edit" else LINES[:100])
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(DataError, match=r"a\.jsonl: the file changed"):
        next(readers.read_units(task, source, None, unit_size))


@pytest.mark.parametrize(
    ("name", "head", "body", "tail"),
    [
        ("a.jsonl.gz", b"", LINES, b""),
        ("a.json.gz", b"[", LINES.replace(b"\n", b","), b"]"),
        ("a.csv.gz", b"text\n", b'"tide\nand time"\n' + b"tide " * 200 + b"\n", b""),
        ("a.jsonl.gz", b'{"text": "', b"tide ", b'"}'),
    ],
    ids=["lines", "array", "csv", "one line"],
)
def test_memory_does_not_grow_with_the_file(tmp_path, name, head, body, tail):
    members = gzip.compress(head) + gzip.compress(body * (2**20 // len(body)), 1) * 48 + gzip.compress(tail)
    source = source_of(put(tmp_path / name, members), max_record_size=2**20)
    tracemalloc.start()
    try:
        assert sum(1 for _ in readers.read_units(tasks_of(source)[0], source, None, 2**20))
        assert tracemalloc.get_traced_memory()[1] < 16 * 2**20
    finally:
        tracemalloc.stop()
