import gzip
import random

import pyarrow as pa
import pytest

from tests.readers.reading import put, texts, units, write_table
from tests.services.web import Static
from tests.support import sentences, write_jsonl


@pytest.fixture
def server(tmp_path):
    pytest.importorskip("aiohttp")
    with Static(tmp_path) as server:
        yield server


@pytest.mark.parametrize("unit_size", [3000, 2**23])
def test_remote_files_give_the_units_of_local_ones(tmp_path, server, unit_size):
    written = sentences(100)
    lines = write_jsonl(tmp_path / "a.jsonl", written).read_bytes()
    put(tmp_path / "b.jsonl.gz", gzip.compress(lines))
    put(tmp_path / "c.csv", "\n".join(["text", *written]))
    for name in ("d.parquet", "e.arrow", "f.feather"):
        write_table(tmp_path / name, pa.table({"text": written}))
    urls = [f"{server.url}/{path.name}?signature=x.y" for path in sorted(tmp_path.iterdir())]
    assert texts(*urls, unit_size=unit_size) == written * 6
    remote, local = (units(*paths, unit_size=unit_size) for paths in (urls, [tmp_path]))
    assert [unit.digest for unit in remote] == [unit.digest for unit in local]


def test_unused_parquet_columns_are_not_downloaded(tmp_path, server):
    rng = random.Random(0)
    table = pa.table({"text": sentences(100), "image": [rng.randbytes(100_000) for _ in range(100)]})
    path = write_table(tmp_path / "a.parquet", table, 50)
    assert texts(f"{server.url}/a.parquet", columns=["text"]) == sentences(100)
    assert server.downloaded() < path.stat().st_size / 4
    assert len(server.requests) < 20
