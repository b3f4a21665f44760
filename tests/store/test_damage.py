"""No damaged byte reaches a row, a document or an export, and checking reads little more than was asked for."""

import os
import random
import shutil

import pytest
from msgspec.structs import replace

import prebake
from prebake.dedupe.census import count_repeats
from prebake.loading.dataset import stored_of
from prebake.migrations.shards import _written_the_old_way
from prebake.store import tensors
from prebake.store.checksums import CHUNK, encode_checksums
from prebake.store.folder import INDEX, Folder
from prebake.store.manifest import read_manifest
from tests.loading.made import replace_shard
from tests.support import GPT2, sentences, status_of, write_jsonl

PAIRS = [{"prompt": text[:30], "completion": text[30:] + "."} for text in sentences(3000, longest=200)]


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    """One shard of several chunks, with a loss mask."""
    folder = tmp_path_factory.mktemp("sound")
    prebake.prepare(write_jsonl(folder / "d.jsonl", PAIRS), folder / "out", tokenizer=GPT2, seq_len=1024, workers=1)
    assert only(folder / "out", "shards").stat().st_size > 3 * CHUNK
    return folder / "out"


@pytest.fixture
def out(prepared, tmp_path):
    return shutil.copytree(prepared, tmp_path / "out")


def only(folder, kind):
    [path] = (folder / kind).iterdir()
    return path


def flip(path, offset, bit=0):
    with open(path, "rb+") as file:
        byte = os.pread(file.fileno(), 1, offset)[0]
        os.pwrite(file.fileno(), bytes([byte ^ 1 << bit]), offset)


def as_release(number, out):
    """Old shards have a hash for each chunk. Release 2 kept page checksums in the companion, and 1 had none."""
    manifest, folder = read_manifest(str(out)), Folder(str(out))
    [shard] = manifest.sources[0].shards
    old = _written_the_old_way(folder, shard)[0]
    stored, companion = old.write(str(out), shard.path, replace=True), None
    if number == 2:
        file = folder.open(shard.companion.stored)
        metadata = file.metadata | {"shard_pages": encode_checksums(old.data)}
        written = tensors.serialize({name: file.read(name) for name in file.tensors}, metadata)
        written = written.write(str(out), shard.companion.stored.path, replace=True)
        companion = replace(shard.companion, size=written.size, checksum=written.checksum)
    replace_shard(out, 0, replace(shard, size=stored.size, checksum=stored.checksum, companion=companion, digest=""))


def read_everything(out):
    data = prebake.open(out)
    stored = stored_of(data)
    repeats = count_repeats(stored.folder, stored.manifest.sources, None)
    prebake.Batches(data.rows(), 1).state_dict()
    list(data.rows(share_prefixes=True))
    return list(data.rows()), list(data.documents()), data.documents()[5].origin, repeats


@pytest.mark.parametrize(
    "kind", ["shards", "shards of release 1", "shards of release 2", "layouts", "companions", "origins", INDEX]
)
def test_every_flipped_bit_is_an_error_that_names_the_file(out, kind):
    if "release" in kind:
        as_release(int(kind[-1]), out)
    path, rng = only(out, kind.split()[0]), random.Random(kind)
    size = path.stat().st_size
    for offset in (0, 3, 7, 40, size - 1, *rng.sample(range(size), 5)):
        flip(path, offset, bit := rng.randrange(8))
        with pytest.raises(prebake.StorageError, match=f"{path.name} is damaged"):
            read_everything(out)
        flip(path, offset, bit)
    read_everything(out)


@pytest.mark.parametrize("release", [1, 2, None])
def test_damage_after_a_first_sound_read_is_noticed(out, release):
    if release:
        as_release(release, out)
    rows = prebake.open(out).rows()
    list(rows)
    flip(only(out, "shards"), 300_000)
    with pytest.raises(prebake.StorageError, match="wrong checksum"):
        list(rows)


def test_the_loader_and_export_stop_at_damage(out, tmp_path, capsys):
    flip(only(out, "shards"), 300_000)
    with pytest.raises(prebake.StorageError, match="wrong checksum"):
        list(prebake.torch.Loader(prebake.open(out).rows(), 4, drop_last=False))
    assert status_of("export", out, "--to", "parquet", "-o", tmp_path / "export") == 1
    assert "wrong checksum" in capsys.readouterr().err
    assert not list(tmp_path.glob("export/**/*.parquet"))


def test_rows_need_no_companion(out, prepared):
    only(out, "companions").unlink()
    assert (prebake.open(out).rows()[3]["input_ids"] == prebake.open(prepared).rows()[3]["input_ids"]).all()


@pytest.mark.parametrize("release", [2, None])
def test_checking_widens_a_read_by_at_most_a_page_at_each_end(out, release, monkeypatch):
    if release:
        as_release(release, out)
    sizes, pread = [], os.pread
    monkeypatch.setattr(os, "pread", lambda number, size, offset: sizes.append(size) or pread(number, size, offset))
    rows = prebake.open(out).rows()
    for index in (200, 100):  # after more rows, the packing of a small window is read whole
        rows[index]
    assert 0 < max(sizes) <= 2 * 1024 + 2 * 4096


def test_a_file_can_be_opened_while_another_thread_closes_descriptors(prepared, monkeypatch):
    fstat = os.fstat
    monkeypatch.setattr(os, "fstat", lambda number: tensors.close_descriptors() or fstat(number))
    assert len(prebake.open(prepared).rows()[0]["input_ids"])


def test_a_damaged_receipt_does_not_reach_the_manifest(out, prepared):
    receipt = only(out, ".prebake/receipts")
    flip(receipt, receipt.read_bytes().index(b'"train":[3000') + 9)
    (out / "manifest.json").unlink()
    data = prebake.prepare(prepared.parent / "d.jsonl", out, tokenizer=GPT2, seq_len=1024, workers=1)
    assert len(data.documents()) == len(PAIRS)


def test_a_stream_builds_again_what_is_damaged_in_its_cache(tmp_path, caplog):
    path, cache = write_jsonl(tmp_path / "d.jsonl", sentences(300)), tmp_path / "cache"

    def read():
        rows = prebake.stream(path, cache, tokenizer=GPT2, seq_len=256, workers=1)
        return rows, ([row["input_ids"].tolist() for row in rows], rows.info()["tokens"])

    _keeps_the_builder, sound = read()
    flip(only(cache, "shards"), 9000)
    assert read()[1] == sound
    assert "has a wrong checksum. It is built again" in caplog.text


@pytest.mark.parametrize("kind", [INDEX, "layouts"])
@pytest.mark.parametrize(
    "spoil", [lambda path: flip(path, path.stat().st_size - 9), os.unlink], ids=["flipped", "gone"]
)
def test_verify_names_a_damaged_index_or_page_and_its_advice_works(out, prepared, kind, spoil, capsys):
    spoil(path := only(out, kind))
    assert status_of("verify", out) == 1
    assert path.name in (said := capsys.readouterr().err) and "run prebake prepare" in said
    if kind == INDEX:
        shards = list((out / "shards").iterdir())
        assert status_of("clean", out) == 1
        assert list((out / "shards").iterdir()) == shards
    path.unlink(missing_ok=True)
    prebake.prepare(prepared.parent / "d.jsonl", out, tokenizer=GPT2, seq_len=1024, workers=1)
    assert status_of("verify", out) == 0
