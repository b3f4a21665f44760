"""A state meets a dataset that was prepared again from other files or settings."""

import json
import re
import shutil
from itertools import islice

import numpy as np
import pytest

import prebake
from prebake.torch import Loader
from tests.support import GPT2, ROOT, SMOL, gpt2_ids, ids_of, sentences, status_of, write_jsonl

pytestmark = pytest.mark.usefixtures("threaded_workers")

FILES = {name: sentences(30, seed, longest=20) for seed, name in enumerate("ace")}


def documents_in(batches):
    found = []
    for batch in batches:
        starts = np.flatnonzero(batch["position_ids"][0].numpy() == 0)[1:]
        found += [ids.tolist() for ids in np.split(batch["input_ids"][0].numpy(), starts)]
    return found


def loaded(data, state=None, allow_changes=False):
    loader = Loader(data.rows(), 1, flatten=True, prefetch=0)
    if state:
        loader.load_state_dict(json.loads(json.dumps(state)), allow_changes=allow_changes)
    return loader


def prepare(root, **settings):
    return prebake.prepare(root / "in", root / "out", workers=1, **{"tokenizer": GPT2, "seq_len": 128, **settings})


@pytest.fixture
def begun(tmp_path):
    """The version, the documents and the state of a run that has taken six steps."""
    for name, texts in FILES.items():
        write_jsonl(tmp_path / f"in/{name}.jsonl", texts)
    loader = loaded(data := prepare(tmp_path))
    return data.version, documents_in(islice(loader, 6)), loader.state_dict()


def test_a_new_file_among_small_ones_joins_the_pass(tmp_path, begun):
    version, read, state = begun
    new = [*sentences(20, 9, longest=20), FILES["c"][0]]  # with a copy of an old record, which is a record too
    write_jsonl(tmp_path / "in/b.jsonl", new)
    data = prepare(tmp_path)
    with pytest.raises(prebake.UsageError) as refusal:
        loaded(data, state)
    assert re.search(rf"b.jsonl\.\n.*version='{version}'.*allow_changes=True", str(refusal.value))
    old = [text for texts in FILES.values() for text in texts]
    as_before = documents_in(loaded(prebake.open(tmp_path / "out", version=version), state))
    assert sorted(read + as_before) == sorted(gpt2_ids(old))

    loader = loaded(data, state, allow_changes=True)
    read += documents_in(islice(loader, 2))
    within, rest = loader.state_dict(), documents_in(loader)
    assert sorted(read + rest) == sorted(gpt2_ids(old + new))

    assert status_of("clean", tmp_path / "out", "--old-versions") == 0
    assert list(loaded(data, loader.state_dict())) == []
    assert documents_in(loaded(data, within)) == rest


def test_other_changes_to_the_data_need_allowing_and_another_tokenizer_is_refused(tmp_path, begun):
    version, read, state = begun
    path = tmp_path / "in/c.jsonl"
    for texts, settings, reason in [
        (["Another.", *FILES["c"][1:]], {}, "c.jsonl"),
        ([*FILES["c"], "One more."], {}, "c.jsonl"),
        (None, {}, "has lost c.jsonl"),
        (FILES["c"], {"truncate": 9}, "the data is not the same"),
    ]:
        write_jsonl(path, texts) if texts else path.unlink()
        data = prepare(tmp_path, **settings)
        with pytest.raises(prebake.UsageError, match=f"(?s){reason}.*version='{version}'"):
            loaded(data, state)
        unread = [ids for ids in ids_of(data.documents()) if ids not in read]
        assert sorted(documents_in(loaded(data, state, True))) == sorted(unread)
    for allow_changes in (False, True):
        with pytest.raises(prebake.UsageError, match=f"tokenizer is another .it was {GPT2}"):
            loaded(prepare(tmp_path, tokenizer=SMOL), state, allow_changes)


def test_a_state_of_the_first_release_takes_a_new_file_and_longer_rows(tmp_path):
    golden = ROOT / "tests/golden"
    inputs = shutil.copytree(golden / "inputs", tmp_path / "inputs")
    out = shutil.copytree(golden / "recorded/gzip/dataset", tmp_path / "out")
    state = json.loads((golden / "recorded/gzip/expected.json").read_text())["prepared"]["state"]
    (unchanged := Loader(prebake.open(out).rows(), 4, flatten=True, drop_last=False)).load_state_dict(state)
    unread = [token for batch in unchanged for token in batch["input_ids"][0].tolist()]
    before = sum(len(document.input_ids) for document in prebake.open(out).documents())

    shutil.copy(inputs / "gzip/small-0.jsonl.gz", inputs / "gzip/small-00.jsonl.gz")
    data = prebake.prepare(inputs / "gzip.yaml", out, workers=1)
    added = [d.input_ids for d in data.documents() if d.origin.file.endswith("small-00.jsonl.gz")]
    assert 0 < sum(map(len, added)) == sum(len(document.input_ids) for document in data.documents()) - before
    loader = Loader(data.rows(seq_len=2 * state["order"]["seq_len"]), 1, flatten=True)
    loader.load_state_dict(state, allow_changes=True)
    rest = [token for batch in loader for token in batch["input_ids"][0].tolist()]
    assert sorted(rest) == sorted(unread + np.concatenate(added).tolist())
