import datetime
import decimal

import pyarrow as pa
import pytest

from prebake import DataError, UsageError, readers
from tests.readers.reading import placed, put, records, source_of, tasks_of, texts, units, write_table
from tests.support import sentences

TEXTS = sentences(300)
TABLE = pa.table({"Text": TEXTS, "id": range(300)})


def write(path, table=TABLE, rows=40):
    return write_table(path, table, rows)


@pytest.mark.parametrize("name", ["a.parquet", "a.arrow", "a.feather"])
@pytest.mark.parametrize("rows", [7, 300])
@pytest.mark.parametrize("unit_size", [500, 8000, 2**23])
def test_every_row_comes_once_with_its_number(tmp_path, name, rows, unit_size):
    path = write(tmp_path / name, rows=rows)
    assert placed(path, unit_size=unit_size, columns=["text"]) == [(i, {"Text": t}) for i, t in enumerate(TEXTS, 1)]
    assert max(unit.size for unit in units(path, unit_size=unit_size)) < 2 * unit_size + 1000


def test_extent_tells_which_range_holds_a_large_row_group(tmp_path):
    source = source_of(write(tmp_path / "a.parquet", rows=300))
    first, *rest = (readers.extent(task, source) for task in tasks_of(source, 2000))
    assert first == pytest.approx(TABLE.nbytes, rel=0.2)
    assert set(rest) == {0}


@pytest.mark.parametrize("name", ["a.parquet", "a.arrow"])
def test_a_missing_column_leaves_the_others_to_be_listed(tmp_path, name):
    assert list(records(write(tmp_path / name), columns=["body"])[0]) == ["Text", "id"]


def test_values_are_those_that_json_would_give(tmp_path):
    columns = {
        "day": [datetime.date(2024, 3, 1)],
        "price": [decimal.Decimal("1.10")],
        "score": pa.array([0.1], pa.float32()),
        "raw": ["naïve".encode()],
        "label": pa.array(["calm"]).dictionary_encode(),
        "map": pa.array([[("k", 1)]], pa.map_(pa.string(), pa.int8())),
        "turns": [[{"role": "user"}, {"name": "x"}]],
        "tools": pa.ListArray.from_arrays([0, 1], pa.array(['{"by": 2}'], pa.json_())),
    }
    assert records(write(tmp_path / "a.parquet", pa.table(columns))) == [
        {
            "day": "2024-03-01",
            "price": "1.10",
            "score": 0.1,
            "raw": "naïve",
            "label": "calm",
            "map": {"k": 1},
            "turns": [{"role": "user", "name": None}, {"role": None, "name": "x"}],
            "tools": [{"by": 2}],
        }
    ]


def test_a_bad_row_leaves_its_neighbours(tmp_path):
    table = pa.table({"text": pa.array([b"one", b"caf\xe9", b"x" * 5000, b"two"]).view(pa.string())})
    with pytest.raises(DataError, match=r"a\.arrow: .*UTF8"):  # Arrow's validation stops at the first fault
        records(write(tmp_path / "a.arrow", table))
    first, invalid, large, last = records(write(tmp_path / "a.parquet", table), max_record_size=1000)
    assert (first, last) == ({"text": "one"}, {"text": "two"})
    assert "UTF-8" in invalid
    assert "larger than" in large


@pytest.mark.parametrize("name", ["a.parquet", "a.arrow", "a.feather"])
@pytest.mark.parametrize("missing", [1, 8, 3000, 10**9])
def test_a_cut_file_is_an_error(tmp_path, name, missing):
    path = write(tmp_path / name)
    with pytest.raises(DataError, match=name):
        records(put(path, path.read_bytes()[:-missing]))


def test_an_unused_column_is_no_part_of_the_digest(tmp_path):
    other = write(tmp_path / "b.parquet", pa.table({"Text": TEXTS, "id": range(1, 301)}))
    (first,), (second,) = (units(path, columns=["text"]) for path in (write(tmp_path / "a.parquet"), other))
    assert first.digest == second.digest


def test_folders_saved_by_datasets_are_read_by_split(tmp_path):
    datasets = pytest.importorskip("datasets")
    splits = {"train": TEXTS[:20], "test": TEXTS[20:25]}
    saved = datasets.DatasetDict({name: datasets.Dataset.from_dict({"text": rows}) for name, rows in splits.items()})
    saved.save_to_disk(tmp_path, num_shards={"train": 2, "test": 1})
    write(tmp_path / "train" / "cache-0123.arrow")
    assert texts(tmp_path) == texts(tmp_path / "train") == splits["train"]
    assert texts(tmp_path, split="test") == texts(tmp_path / "test") == splits["test"]
    with pytest.raises(UsageError, match=r'no split "tset".*"test"'):
        texts(tmp_path, split="tset")
    (tmp_path / "train" / "data-00001-of-00002.arrow").unlink()
    with pytest.raises(DataError, match=r"data-00001-of-00002\.arrow is missing"):
        texts(tmp_path)
