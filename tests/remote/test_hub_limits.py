"""How often the hub is asked, and what happens at its limits."""

import time
from types import SimpleNamespace

import pytest

from prebake import StorageError, UsageError, files
from prebake.files.remote import client
from prebake.readers import list_files
from prebake.readers.converted import partial_split_warnings
from prebake.recipe.schema import Source
from tests.services.hub import DATASET, SIGNED_FOR, WINDOW

ROOT = f"hf://datasets/{DATASET}"
DUMPS = [f"data/{dump:03}/{part}.parquet" for dump in range(60) for part in range(3)]
CONVERTED = "refs/convert/parquet"


@pytest.fixture
def hub(hub, monkeypatch):
    """The stand-in with pages as long as the hub's, on a clock that prebake's pauses move."""
    hub.page = 1000
    monkeypatch.setattr(client, "time", SimpleNamespace(sleep=hub.skip, monotonic=hub.now, time=time.time))
    monkeypatch.setattr(client, "_said_until", 0.0)
    return hub


def names(**keys):
    listed = list_files(Source(name="web", **({} if "paths" in keys else {"dataset": DATASET}), **keys))
    return [file.url.split("/", 5)[5] for file in listed]


@pytest.mark.parametrize(
    ("keys", "most"),
    [
        ({"config": "glob"}, 2),
        ({"config": "each"}, 6),
        ({"paths": (f"{ROOT}/data",)}, 3),
        ({"paths": (f"{ROOT}@main/data/*/*.parquet",)}, 6),
        ({"paths": tuple(f"{ROOT}/{name}" for name in DUMPS)}, 6),
    ],
    ids=["a glob in the card", "each file in the card", "a folder", "a glob", "each file"],
)
def test_listing_takes_a_handful_of_calls_however_files_are_named(hub, keys, most):
    card = (
        f"---\nconfigs: [{{config_name: glob, data_files: data/*/*}}, {{config_name: each, data_files: {DUMPS}}}]\n---"
    )
    hub.commit({"README.md": card} | dict.fromkeys(DUMPS, "x"))
    assert names(**keys) == DUMPS
    assert hub.counted["api"] <= most


def test_one_folder_of_a_large_dataset_is_listed_alone(hub):
    hub.page = 10
    hub.commit(dict.fromkeys(DUMPS, "x"))
    assert names(paths=(f"{ROOT}/data/007/*.parquet",)) == DUMPS[21:24]
    assert hub.counted["api"] == 2


def test_a_file_is_resolved_once_and_again_when_its_signature_has_expired(hub):
    hub.commit({"a.jsonl": bytes(range(250))})
    (file,) = list_files(Source(name="web", dataset=DATASET))
    hub.forget()
    assert [files.read(file.url, at, at + 1)[0] for at in range(20)] == list(range(20))
    assert hub.counted == {"resolvers": 1}
    hub.skip(SIGNED_FOR + 1)
    assert files.read(file.url, 7, 9) == b"\x07\x08"
    hub.skip(SIGNED_FOR + 1)
    hub.token = "hf_anotherToken456"
    with pytest.raises(StorageError, match=r"(?s)denied.*HF_TOKEN"):
        files.read(file.url, 7, 9)
    assert hub.counted == {"resolvers": 3}


@pytest.mark.parametrize(("kind", "words"), [("api", "500 API calls"), ("resolvers", "3000 file requests")])
def test_a_limit_is_waited_out_once_and_said(hub, kind, words, monkeypatch, caplog):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    hub.commit({"a.jsonl": "x"})
    hub.use_up(kind)
    assert names() == ["a.jsonl"]
    (warning,) = caplog.messages
    assert warning.startswith("Waiting ") and f"limit of {words} in 300 seconds" in warning and "HF_TOKEN" in warning
    assert hub.now() >= WINDOW and hub.skipped < WINDOW + 2


def test_a_limit_that_never_lifts_ends_in_an_error(hub, monkeypatch):
    hub.commit({"a.jsonl": "x"})
    monkeypatch.setattr("tests.services.hub.LIMITS", {"api": (0, 0)})
    with pytest.raises(StorageError, match="limit of 0 API calls"):
        names()
    assert 3600 < hub.skipped < 7200


def test_the_converted_branch_has_configs_and_splits(hub, caplog):
    paths = ["en/train-part0/0000", "en/train-part1/0000", "en/dev/0000", "fr/partial-train/0000", "it/train_sft/0000"]
    paths = [f"{path}.parquet" for path in (*paths, "it/train_gen/0000", "old/corpus-train", "old/corpus-test")]
    hub.commit({".gitattributes": ""} | dict.fromkeys(paths, "x"), CONVERTED)
    with pytest.raises(UsageError, match=r"(?s)several configs.*en, fr, it, old"):
        names(revision=CONVERTED)
    with pytest.raises(UsageError, match=r'(?s)no split "train".*train_gen, train_sft'):
        names(revision=CONVERTED, config="it")
    assert names(revision=CONVERTED, config="en") == paths[:2]
    assert names(revision=CONVERTED, config="en", split="validation") == [paths[2]]
    assert names(revision=CONVERTED, config="it", split="train_sft") == [paths[4]]
    assert names(revision=CONVERTED, config="old") == [paths[6]]
    assert not caplog.messages
    with pytest.raises(UsageError, match="--split partial-train"):
        names(revision=CONVERTED, config="fr")
    partial = {"revision": CONVERTED, "config": "fr", "split": "partial-train"}
    assert names(**partial) == names(paths=(f"{ROOT}@{CONVERTED}/fr",)) == [paths[3]]
    for keys in ({"dataset": DATASET, **partial}, {"paths": (f"{ROOT}@{CONVERTED}/fr",)}):
        (warning,) = partial_split_warnings("web", list_files(Source(name="web", **keys)))
        assert "fr/partial-train" in warning and "first 5 GB" in warning


def test_a_commit_of_the_converted_branch_is_not_merged_silently(hub, caplog):
    paths = ["en/train/0000.parquet", "fr/train/0000.parquet"]
    commit = hub.commit(dict.fromkeys(paths, "x"), CONVERTED)
    assert (names(revision=commit, config="fr"), caplog.messages) == (paths[1:], [])
    with pytest.raises(UsageError, match=r"--config default.*en, fr"):
        names(revision=commit)
    assert names(revision=commit, config="default") == paths
