"""What a whole build asks of the hub, and what later runs and other ranks ask."""

import io
import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
import pytest
from pyarrow import parquet

import prebake
from prebake import StorageError, UsageError
from prebake.builder import hub_listings
from prebake.files import remote
from prebake.recipe.schema import Source
from tests.services.hub import DATASET
from tests.support import GPT2, gpt2_ids, ids_of, reference, sentences, status_of

pytestmark = pytest.mark.usefixtures("quick_retries")

TEXTS = sentences(400)
SOURCE = Source(name="web", dataset=DATASET)


def as_parquet(texts):
    sink = io.BytesIO()
    parquet.write_table(pa.table({"text": texts}), sink, row_group_size=20, compression=None)
    return sink.getvalue()


def corpus(texts):
    return {"README.md": "", "data/0.parquet": as_parquet(texts[:200]), "data/1.parquet": as_parquet(texts[200:])}


@pytest.fixture
def hub(hub, monkeypatch):
    hub.page = 1000
    hub.first = hub.commit(corpus(TEXTS))
    monkeypatch.setattr(remote, "_clients", {})
    return hub


@pytest.fixture(scope="module")
def recipe(tmp_path_factory):
    reference(GPT2).save(path := str(tmp_path_factory.mktemp("tokenizer") / "gpt2.json"))
    return {"tokenizer": path, "end_token": "<|endoftext|>", "unit_size": 4000, "sources": [{"dataset": DATASET}]}


def test_only_the_train_split_is_trained_and_another_may_be_held_out(hub, recipe, tmp_path, threaded_workers):
    splits = {"train": TEXTS[:50], "validation": TEXTS[40:60], "test": TEXTS[60:70]}
    hub.commit({f"data/{name}-00000-of-00001.parquet": as_parquet(texts) for name, texts in splits.items()})
    assert ids_of(prebake.prepare(recipe, tmp_path / "a", workers=1).documents()) == gpt2_ids(TEXTS[:50])
    sources = [*recipe["sources"], {"name": "dev", "dataset": DATASET, "split": "validation", "validation": 1}]
    data = prebake.prepare(recipe | {"sources": sources}, tmp_path / "b", workers=1)
    assert ids_of(data.documents()) == gpt2_ids(TEXTS[:40])
    assert ids_of(data.documents(split="validation")) == gpt2_ids(TEXTS[40:60])


def as_a_new_process(hub):
    remote._clients.clear()
    hub.forget()


def go_offline(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)


def test_a_build_asks_for_each_file_once_and_a_finished_one_needs_no_hub(hub, recipe, tmp_path, monkeypatch, caplog):
    out = tmp_path / "out"
    assert ids_of(prebake.prepare(recipe, out, workers=2).documents()) == gpt2_ids(TEXTS)
    assert len(list(out.glob("shards/*"))) > 8
    assert hub.counted == {"api": 2, "resolvers": 3}  # the commit and its listing; the card and the two files

    as_a_new_process(hub)
    prebake.prepare(recipe, out)
    assert hub.counted == {"api": 1} and not caplog.messages

    hub.inject(503, 503)
    assert len(prebake.prepare(recipe, out).documents()) == len(TEXTS)
    hub.token = "hf_anotherToken456"
    with pytest.raises(StorageError, match="denied"):
        prebake.prepare(recipe, out)
    go_offline(monkeypatch)
    assert len(prebake.prepare(recipe, out).documents()) == len(TEXTS)
    assert [hub.first in message for message in caplog.messages] == [True, True]
    with pytest.raises(StorageError, match="HF_HUB_OFFLINE"):
        prebake.prepare(recipe, out, truncate=5, workers=1, unit_size=2**20)


def test_a_stream_asks_for_each_file_once(hub, recipe, tmp_path):
    rows = prebake.stream(recipe, tmp_path / "cache", workers=1, seq_len=64, num_rows=4)
    assert len(rows[3]["input_ids"]) == 64
    assert hub.counted["api"] == 2 and hub.counted["resolvers"] <= 4  # the reader looks into the first file too


def test_offline_the_stored_tokenizer_stands_in_for_one_that_is_not_cached(hub, recipe, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    model = tmp_path / "hub/models--owner--model/snapshots/main"
    model.mkdir(parents=True)
    shutil.copy(recipe["tokenizer"], model / "tokenizer.json")
    recipe = recipe | {"tokenizer": "owner/model", "unit_size": 2**20}
    with monkeypatch.context() as patch:
        patch.setattr("prebake.tokenizer.finding._download_others", lambda *_: None)
        prebake.prepare(recipe, tmp_path / "out", workers=1)
    manifest = (tmp_path / "out/manifest.json").stat().st_mtime_ns
    shutil.rmtree(tmp_path / "hub")
    go_offline(monkeypatch)
    assert len(prebake.prepare(recipe, tmp_path / "out").documents()) == len(TEXTS)
    assert (tmp_path / "out/manifest.json").stat().st_mtime_ns == manifest
    with pytest.raises(StorageError, match="not cached"):
        prebake.prepare(recipe, tmp_path / "out", tokenizer="owner/other")


def test_a_new_commit_is_noticed_and_a_named_one_asks_nothing(hub, tmp_path):
    pinned = Source(name="web", dataset=DATASET, revision=hub.first)
    before = hub_listings.list_once(str(tmp_path), SOURCE)
    assert hub_listings.list_once(str(tmp_path), pinned) == before
    second = hub.commit(corpus(TEXTS[::-1]))
    assert all(second in file.url for file in hub_listings.list_once(str(tmp_path), SOURCE))
    as_a_new_process(hub)
    assert hub_listings.list_once(str(tmp_path), pinned) == before and not hub.counted


def test_the_ranks_of_a_job_share_one_answer(hub, tmp_path, monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "64")
    with ThreadPoolExecutor(64) as ranks:
        listings = set(ranks.map(lambda _: tuple(hub_listings.list_once(f"{tmp_path}/out", SOURCE)), range(64)))
    assert len(listings) == 1 and hub.counted == {"api": 2, "resolvers": 1}
    second = hub.commit(corpus(TEXTS[::-1]))
    monkeypatch.setattr(hub_listings, "SHARED_SECONDS", 0)
    assert second in hub_listings.list_once(f"{tmp_path}/out", SOURCE)[0].url


@pytest.mark.parametrize("world_size", ["1", "2"])
def test_no_listing_is_put_into_a_folder_of_the_users(hub, recipe, tmp_path, monkeypatch, world_size):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", world_size)
    (tmp_path / "notes.txt").touch()
    with pytest.raises(UsageError, match="not empty"):
        prebake.prepare(recipe, tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


def test_an_fms_config_keeps_whether_there_is_a_test_split(hub, recipe, tmp_path, monkeypatch):
    config, out = tmp_path / "config.json", tmp_path / "out"
    config.write_text(json.dumps({"datasets": [{"name": "web", "data_paths": [DATASET]}]}))
    settings = {"tokenizer": recipe["tokenizer"], "end_token": recipe["end_token"], "workers": 1}
    assert list(prebake.prepare(config, out, **settings).info()["sources"]) == ["web"]
    as_a_new_process(hub)
    with monkeypatch.context() as patch:
        patch.setenv("RANK", "1")
        patch.setenv("WORLD_SIZE", "4")
        for _ in range(4):
            prebake.prepare(config, out, **settings)
        assert hub.counted == {"api": 2}  # the commit, once for each split
    with monkeypatch.context() as patch:
        go_offline(patch)
        assert len(prebake.prepare(config, out, **settings).documents()) == len(TEXTS)

    hub.commit({"data/train.parquet": as_parquet(TEXTS[:9]), "data/test.parquet": as_parquet(TEXTS[9:12])})
    assert len(prebake.prepare(config, out, **settings).documents(split="validation")) == 3
    go_offline(monkeypatch)
    flags = ["--tokenizer", recipe["tokenizer"], "--end-token", recipe["end_token"]]
    assert status_of("prepare", config, "-o", out, *flags) == 0


def test_a_partial_split_is_among_the_stored_warnings(hub, recipe, tmp_path, caplog):
    hub.commit({"fr/partial-train/0000.parquet": as_parquet(TEXTS[:9])}, "refs/convert/parquet")
    prebake.prepare(recipe, tmp_path / "out", revision="refs/convert/parquet", split="partial-train", workers=1)
    (warning,) = (warning for warning in prebake.open(tmp_path / "out").info()["warnings"] if "first 5 GB" in warning)
    assert "fr/partial-train" in warning and caplog.messages.count(warning) == 1


@pytest.mark.slow
def test_a_hub_test_set_screens_records_on_their_way_to_a_bucket(hub, recipe, s3):
    texts = [" ".join(f"word{n}x{k}" for k in range(20)) for n in range(6)]

    def prepared(items):
        hub.commit({"README.md": "", "train.parquet": as_parquet(texts[:1]), "test.parquet": as_parquet(items)})
        as_a_new_process(hub)
        sources = [{"records": [{"text": text} for text in texts * 2]}]
        keys = {"sources": sources, "dedupe": "near", "decontaminate": [{"dataset": DATASET}]}
        return ids_of(prebake.prepare({**recipe, **keys}, s3, workers=1).documents())

    assert prepared(texts[5:]) == gpt2_ids(texts[:5])
    assert prepared(texts[4:]) == gpt2_ids(texts[:4])
