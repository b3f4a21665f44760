import pytest

from prebake import DataError, StorageError, UsageError, files
from prebake.readers.hub import list_dataset
from prebake.recipe.schema import Source
from tests.services.hub import DATASET

CARD = """---
configs:
- config_name: default
  data_files:
  - {split: train, path: data/*/*}
  - {split: test, path: [held/b.jsonl, held/a.jsonl]}
- config_name: sample-10BT
  data_files: sample/**/*.jsonl
- config_name: folder
  data_dir: other
---
A corpus.
"""
CARDED = (
    "data/x/1.jsonl data/x/.2.jsonl data/y/1.jsonl data/top.jsonl held/a.jsonl held/b.jsonl sample/0.jsonl "
    "sample/10BT/0.jsonl sample/__old/0.jsonl other/train.jsonl other/dev.jsonl"
)
LAYOUTS = [
    (CARD, None, CARDED),
    (CARD, "sample-10BT", CARDED),
    (CARD, "folder", CARDED),
    ("", None, "data/train-00000-of-00002.jsonl data/train-00001-of-00002.jsonl data/odd-00000-of-00001-ab.jsonl"),
    ("", None, "train/a.jsonl x/my_train/b.jsonl val1/a.jsonl test.jsonl constraint/a.jsonl"),
    ("", None, "train.jsonl a/x_train_1.jsonl valid.jsonl contest.jsonl eval0.jsonl"),
    ("", None, "a.jsonl b/c.jsonl d.json notes.txt .hidden/a.jsonl config.json"),
]


def listed(**keys):
    return list_dataset(Source(name="hub", dataset=DATASET, **keys))


def contents(card, names):
    return {"README.md": card} | {name: f'{{"text": "{name}"}}\n' for name in names.split()}


@pytest.mark.parametrize(("card", "config", "names"), LAYOUTS, ids=range(len(LAYOUTS)))
def test_files_are_those_that_datasets_chooses(hub, tmp_path, card, config, names):
    import datasets

    commit = hub.commit(contents(card, names))
    for name, data in hub.commits[commit].items():
        files.write(f"{tmp_path}/corpus/{name}", [data])
    builder = datasets.load_dataset_builder(f"{tmp_path}/corpus", config, cache_dir=f"{tmp_path}/cache")
    assert builder.config.data_files
    for split, paths in builder.config.data_files.items():
        expected = [path.replace(f"{tmp_path}/corpus", f"hf://datasets/{DATASET}@{commit}") for path in paths]
        assert [file.url for file in listed(config=config, split=str(split))] == expected


def test_a_commit_is_pinned_and_only_changed_files_get_new_stamps(hub):
    first = hub.commit({"a.jsonl": "old", "b.jsonl": "same"})
    before, moving = listed(), files.stat(f"hf://datasets/{DATASET}/a.jsonl")
    assert moving in files.walk(f"hf://datasets/{DATASET}")
    hub.commit({"a.jsonl": "new", "b.jsonl": "same"})
    assert [old.stamp == new.stamp for old, new in zip(before, listed(), strict=True)] == [False, True]
    assert listed(revision=first) == before
    assert files.reader(before[0]).read() == b"old"
    with pytest.raises(StorageError, match="changed"):
        files.reader(moving).read()


def test_paths_are_matched_and_read_through_faults(hub, quick_retries):
    hub.commit(contents("", CARDED))
    root = f"hf://datasets/{DATASET}"
    hub.inject(500, "cut", 429)
    assert files.glob(f"{root}/data/*/*.jsonl") == [f"{root}/data/x/1.jsonl", f"{root}/data/y/1.jsonl"]
    hub.inject("cut", "reset", only="blobs")
    assert files.read(f"{root}/held/a.jsonl", 10, 14) == b"held"
    assert files.exists(f"{root}/data") and not files.exists(f"{root}/dat")


def test_mistakes_list_what_there_is(hub):
    hub.commit(contents(CARD, CARDED))
    with pytest.raises(UsageError, match="default, sample-10BT, folder"):
        listed(config="sample-10B")
    with pytest.raises(UsageError, match="train, test"):
        listed(split="validation")
    with pytest.raises(UsageError, match='revision "v2"'):
        listed(revision="v2")
    hub.commit(contents(CARD.replace("default", "all"), CARDED))
    with pytest.raises(UsageError, match="no default"):
        listed()
    hub.commit({"corpus.py": ""})
    with pytest.raises(DataError, match="scripts are not run"):
        listed()


def test_a_gated_dataset_needs_the_token(hub, monkeypatch):
    hub.commit({"a.jsonl": "x"})
    hub.token = "hf_anotherToken456"
    with pytest.raises(StorageError, match="HF_TOKEN"):
        listed()
    monkeypatch.setenv("HF_TOKEN", hub.token)
    assert files.read(listed()[0].url) == b"x"
