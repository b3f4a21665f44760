import csv
import gzip
import json
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from prebake import readers
from prebake.files import FileInfo
from tests.readers.reading import UNIT, put, records, source_of, texts, units, write_table
from tests.support import sentences, write_jsonl


def digests(*paths, **settings):
    return [unit.digest for unit in units(*paths, **settings)]


def test_planning_opens_no_file_and_covers_every_byte_once():
    sizes = {"a.jsonl": 5 * UNIT + 1, "b.parquet": 3 * UNIT, "c.jsonl.gz": 9 * UNIT, "d.csv": 2 * UNIT, "e.txt": 0}
    listed = [FileInfo(f"/nowhere/{name}", size, "") for name, size in sizes.items()]
    tasks = readers.plan_tasks(listed, source_of("/nowhere"), UNIT)
    assert [task.ranges[0].file.url[9] for task in tasks] == list("aaaaaabbbbbbcde")
    assert sum(task.size for task in tasks) == sum(sizes.values())


def test_small_files_are_grouped_and_an_added_one_disturbs_only_its_neighbours():
    listed = [FileInfo(f"/nowhere/{number:05}.txt", 20_000 + number, "") for number in range(10_000)]
    before, after = (
        readers.plan_tasks(files, source_of("/nowhere"), UNIT) for files in (listed[:9] + listed[10:], listed)
    )
    assert [piece.file for task in after for piece in task.ranges] == listed
    assert 30 < len(after) < 200
    assert max(task.size for task in after) <= UNIT
    assert len(set(after) - set(before)) <= 3


def test_a_digest_follows_content_and_parsing_but_not_place(tmp_path):
    for number, text in enumerate(sentences(40)):
        put(tmp_path / "a" / f"{number}.txt", text)
    write_jsonl(tmp_path / "a" / "large.jsonl", sentences(100))
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    original = digests(tmp_path / "a", unit_size=4000)
    assert digests(tmp_path / "b", unit_size=4000) == original
    assert digests(tmp_path / "b", unit_size=4000, document_per="line") != original
    put(tmp_path / "b" / "7.txt", (tmp_path / "b" / "7.txt").read_text().swapcase())
    assert len(set(digests(tmp_path / "b", unit_size=4000)) - set(original)) == 1


@pytest.mark.parametrize("unit_size", [300, UNIT])
@pytest.mark.parametrize("limit", [1, 10, 11, 25, 30, 99])
def test_limit_takes_the_first_records_across_files(tmp_path, limit, unit_size):
    written = sentences(30)
    write_jsonl(tmp_path / "a.jsonl", written[:10])
    write_table(tmp_path / "b.parquet", pa.table({"text": written[10:20]}), 3)
    put(tmp_path / "c.csv", "\n\n".join(["text", *written[20:]]))
    assert texts(tmp_path, limit=limit, unit_size=unit_size) == written[:limit]
    assert digests(tmp_path, limit=limit) != digests(tmp_path, limit=2)


def test_limit_leaves_later_files_unread(tmp_path):
    write_jsonl(tmp_path / "a.jsonl", ["one", "two"])
    put(tmp_path / "b.jsonl.gz", "damaged")
    assert texts(tmp_path, limit=2) == ["one", "two"]


def test_an_array_planned_as_ranges_is_read_by_the_first(tmp_path):
    path = put(tmp_path / "a.json", json.dumps([{"text": text} for text in sentences(100)]))
    source = source_of(path)
    first, *rest = readers.plan_tasks(readers.list_files(source), source, 1000)
    assert readers.extent(first, source) == path.stat().st_size
    assert {readers.extent(task, source) for task in rest} == {0}
    assert sum(unit.progress for unit in units(path, unit_size=1000)) == path.stat().st_size


def test_public_files_read_as_their_own_libraries_read_them(public_data):
    readers = {
        ".json": lambda path: json.loads(path.read_bytes()),
        ".jsonl": lambda path: [json.loads(line) for line in path.read_bytes().splitlines() if line.strip()],
        ".gz": lambda path: [json.loads(line) for line in gzip.decompress(path.read_bytes()).splitlines()],
        ".zst": lambda path: [json.loads(pa.input_stream(path, "zstd").read())],
        ".csv": lambda path: list(csv.DictReader(path.read_text().splitlines(keepends=True))),
        ".parquet": lambda path: pq.read_table(path).to_pylist(),
        ".txt": lambda path: [{"text": path.read_text()}],
    }
    for path in (public_data / "files").iterdir():
        assert records(path, unit_size=50_000) == readers[path.suffix](path), path.name
