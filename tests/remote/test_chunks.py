import multiprocessing
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from prebake import StorageError
from prebake.errors import MissingFile
from prebake.identity import checksum_of
from prebake.store import cache as cache_module
from prebake.store.cache import ChunkCache
from prebake.store.checksums import CHUNK
from prebake.store.folder import Folder
from prebake.store.tensors import FIRST_READ, lay_out, serialize, with_header

pytestmark = pytest.mark.usefixtures("quick_retries")

VALUES = np.random.default_rng(0).integers(0, 256, 20 * CHUNK + 5, np.uint8)


@pytest.fixture(params=["format 3", "format 1"])
def stored(tmp_path, request):
    serialized = serialize({"x": VALUES}, {})
    if request.param == "format 1":
        chunks = [checksum_of(VALUES[start : start + CHUNK].data) for start in range(0, len(VALUES), CHUNK)]
        serialized = with_header(*lay_out({"x": VALUES}), {"chunks": chunks})
    return serialized.write(f"{tmp_path}/data", "f")


@pytest.fixture
def server(serve, tmp_path):
    return serve(tmp_path / "data")


@pytest.fixture
def folder(server, tmp_path):
    return lambda limit=None: Folder(server.url, ChunkCache(f"{tmp_path}/cache", limit))


def touch(file, *chunks):
    for chunk in chunks:
        assert file.read("x", chunk * CHUNK + 1, chunk * CHUNK + 2) == VALUES[chunk * CHUNK + 1]


@pytest.mark.parametrize("cached", [True, False])
def test_slices_are_right_through_corrupt_downloads(stored, server, folder, cached):
    server.inject("cut", None, "flip", "flip", None, "reset", "flip")
    file = (folder() if cached else Folder(server.url)).open(stored)
    for start, stop in [(0, 0), (7, 9), (CHUNK - 1, CHUNK + 1), (CHUNK, 2 * CHUNK), (0, len(VALUES))]:
        assert np.array_equal(file.read("x", start, stop), VALUES[start:stop])


def test_a_warm_read_downloads_and_hashes_nothing(stored, server, folder, monkeypatch):
    touch(folder().open(stored), 3)
    assert server.downloaded() < CHUNK + FIRST_READ + 1
    server.forget()
    touch(file := folder().open(stored), 3)
    monkeypatch.setattr(file.checksums, "is_sound", lambda *_: pytest.fail("checked again"))
    touch(file, 3)
    assert not server.requests


def test_damage_in_the_cache_is_downloaded_again(stored, folder, tmp_path):
    touch(file := folder().open(stored), 3, 3)
    for path in tmp_path.glob("cache/*/?/*"):
        path.write_bytes(bytes(path.stat().st_size - 1))
    touch(file, 3)
    touch(folder().open(stored), 3)


def test_damage_in_the_store_is_an_error(stored, folder, tmp_path):
    path, file = tmp_path / "data/f", folder().open(stored)
    touch(file, 20)
    whole = path.read_bytes()
    path.write_bytes(whole[:-1] + bytes([whole[-1] ^ 1]))
    with pytest.raises(StorageError, match="wrong checksum"):
        file.verify()
    path.write_bytes(whole[:CHUNK])
    with pytest.raises(StorageError, match="cut short"):
        touch(file, 0)
    path.unlink()
    with pytest.raises(MissingFile):
        touch(file, 0)


@pytest.mark.parametrize("quirks", [(), ("no ranges",)])
def test_readers_at_the_same_moment_download_once(stored, server, folder, quirks):
    server.quirks = set(quirks)
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda _: touch(folder().open(stored), *range(21)), range(4)))
    assert server.downloaded() < stored.size + FIRST_READ


def test_a_dead_downloader_blocks_nobody(stored, folder, monkeypatch):
    monkeypatch.setattr(cache_module, "PATIENCE", 10**6)
    cache, key = folder().cache, f"{stored.checksum}-0"
    child = multiprocessing.get_context("fork").Process(target=cache.claim, args=(key,))
    child.start()
    child.join()
    touch(folder().open(stored), 0)


def test_the_cache_is_bounded_and_keeps_what_is_used(stored, server, folder, tmp_path, monkeypatch):
    monkeypatch.setattr(cache_module, "_TOUCH_AFTER", 0)
    readers = [folder(6 * CHUNK).open(stored) for _ in range(3)]
    for chunk in range(1, 20):
        touch(readers[chunk % 3], chunk, 0)
        assert sum(path.stat().st_size for path in tmp_path.glob("cache/*/?/*")) <= 6 * CHUNK
    assert server.downloaded() < stored.size + FIRST_READ


def test_thrashing_is_warned_of_once(stored, folder, caplog):
    touch(folder(4 * CHUNK).open(stored), *list(range(8)) * 4)
    assert caplog.text.count("thrashing") == 1


def test_a_cache_that_cannot_be_written_is_done_without(stored, folder, tmp_path, caplog):
    (tmp_path / "cache").write_text("a file")
    touch(folder().open(stored), 0, 1)
    assert caplog.text.count("Cannot write to the cache") == 1


def test_prefetching_joins_neighbours(stored, server, folder):
    reader = folder()
    reader.prefetch([(stored, "x", chunk * CHUNK, chunk * CHUNK + 9) for chunk in (2, 3, 4, 9)])
    while not (reader.is_open(stored) and all(map(reader.open(stored).is_cached, (4, 9)))):
        time.sleep(0.01)
    touch(reader.open(stored), 2, 3, 4, 9)
    assert len(server.requests) == 3
