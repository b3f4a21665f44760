import gzip
import json
import os
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import prebake
from prebake.messages import UNUSED
from tests.support import GPT2, dataset_files, gpt2_ids, ids_of, run, run_here, sentences, write_jsonl

SMALL = {"tokenizer": GPT2, "unit_size": "20kB"}


def prepare_json(*args, start=run_here):
    done = start("prepare", *args, "--tokenizer", GPT2, "--unit-size", "20kB", "--json")
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_documents_have_the_reference_ids_in_input_order(tmp_path):
    first, second, third = sentences(400, 1), sentences(300, 2), sentences(5, 3)
    write_jsonl(tmp_path / "web/a.jsonl", first)
    pq.write_table(pa.table({"text": second}), tmp_path / "web/b.parquet", row_group_size=50)
    write_jsonl(tmp_path / "more.jsonl", third)
    recipe = tmp_path / "recipe.yaml"
    recipe.write_text(
        f"tokenizer: {GPT2}\nunit_size: 20kB\nsources:\n"
        "- {name: web, paths: [web]}\n- {name: more, paths: ['m*.jsonl']}"
    )
    data = prebake.prepare(recipe, tmp_path / "out")
    expected = gpt2_ids(first + second + third)
    assert ids_of(data.documents()) == expected
    assert ids_of(data.documents("more")) == expected[-5:]
    assert data.info()["tokens"] == sum(map(len, expected))


@pytest.mark.parametrize("name", ["d.jsonl", "d.jsonl.gz"])
def test_one_worker_and_two_write_the_same_bytes(tmp_path, name):
    text = write_jsonl(tmp_path / "plain", sentences(1500)).read_bytes()
    (tmp_path / name).write_bytes(gzip.compress(text) if name.endswith("gz") else text)
    for workers in (1, 2):
        prebake.prepare(tmp_path / name, tmp_path / f"out{workers}", workers=workers, validation=0.1, **SMALL)
    assert len(list((tmp_path / "out1/shards").iterdir())) > 5
    assert dataset_files(tmp_path / "out1") == dataset_files(tmp_path / "out2")


def test_only_what_changed_is_built_again(tmp_path):
    path = write_jsonl(tmp_path / "in/b.jsonl", sentences(600))
    arguments = (tmp_path / "in", "-o", tmp_path / "out")
    shards = prepare_json(*arguments, start=run)["shards_built"]
    assert shards > 3

    def built(*more):
        result = prepare_json(*arguments, *more)
        return result["shards_built"], result["shards_reused"]

    assert built() == (0, shards)
    assert built("--seq-len", "77", "--packing", "concat") == (0, shards)
    path.touch()
    assert built() == (0, shards)
    write_jsonl(tmp_path / "in/a.jsonl", sentences(3, seed=9))
    assert built() == (1, shards)
    assert built("--end-token", "!") == (shards + 1, 0)


@pytest.mark.usefixtures("threaded_workers")
def test_an_edit_that_keeps_size_and_mtime_is_noticed(tmp_path):
    texts = sentences(600)
    path = write_jsonl(tmp_path / "d.jsonl", texts)
    prepare_json(path, "-o", tmp_path / "out")
    before = path.stat()
    with path.open("r+b") as file:
        file.seek(path.read_bytes().index(b"Log 0.300:"))
        file.write(b"Fog")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert prepare_json(path, "-o", tmp_path / "out")["shards_built"] == 1
    texts[300] = "Fog" + texts[300][3:]
    assert ids_of(prebake.open(tmp_path / "out").documents()) == gpt2_ids(texts)


@pytest.mark.usefixtures("threaded_workers")
def test_a_copy_of_the_input_elsewhere_reuses_every_shard(tmp_path):
    path = write_jsonl(tmp_path / "d.jsonl", sentences(600))
    prepare_json(path, "-o", tmp_path / "out")
    assert prepare_json(shutil.copy(path, tmp_path / "copy.jsonl"), "-o", tmp_path / "out")["shards_built"] == 0


def test_an_edited_transform_or_helper_module_is_noticed(tmp_path):
    write_jsonl(tmp_path / "d.jsonl", ["tide"])
    (tmp_path / "fix.py").write_text("import words\ndef fix(record): return {'text': record['text'] + words.TAIL}")
    recipe = tmp_path / "r.yaml"
    recipe.write_text(f"tokenizer: {GPT2}\nsources: [{{paths: [d.jsonl], transform: 'fix:fix'}}]")
    for tail in (" in", " up"):
        (tmp_path / "words.py").write_text(f"TAIL = {tail!r}")
        assert ids_of(prebake.prepare(recipe, tmp_path / "out").documents()) == gpt2_ids(["tide" + tail])


@pytest.mark.usefixtures("threaded_workers")
def test_an_open_reader_is_not_disturbed_by_a_later_prepare(tmp_path):
    texts = sentences(300)
    path = write_jsonl(tmp_path / "d.jsonl", texts)
    old = prebake.prepare(path, tmp_path / "out", **SMALL)
    write_jsonl(path, sentences(100, seed=5))
    assert len(prebake.prepare(path, tmp_path / "out", **SMALL).documents()) == 100
    assert ids_of(old.documents()) == gpt2_ids(texts)
    assert sum(len(row["input_ids"]) for row in old.rows()) == sum(map(len, gpt2_ids(texts)))


@pytest.mark.usefixtures("threaded_workers")
def test_validation_takes_its_share_and_duplicates_never_straddle(tmp_path):
    texts = sentences(20_000, longest=2)
    write_jsonl(tmp_path / "a.jsonl", texts)
    write_jsonl(tmp_path / "b.jsonl", texts[::-1])
    data = prebake.prepare(
        [tmp_path / "a.jsonl", tmp_path / "b.jsonl"], tmp_path / "out", tokenizer=GPT2, validation=0.002
    )
    train, held_out = ids_of(data.documents()), ids_of(data.documents(split="validation"))
    assert sorted(train + held_out) == sorted(2 * gpt2_ids(texts))
    assert not set(map(tuple, train)) & set(map(tuple, held_out))
    assert 20 <= len(held_out) / 2 <= 60  # 40 expected, within three deviations


@pytest.mark.usefixtures("threaded_workers")
def test_a_train_share_leaves_out_the_rest_and_counts_it(tmp_path):
    pairs = [{"prompt": text, "completion": " yes"} for text in sentences(2000, longest=3)]
    path = write_jsonl(tmp_path / "d.jsonl", pairs)
    data = prebake.prepare(path, tmp_path / "out", tokenizer=GPT2, validation=0.2, train=0.5)
    train, held_out = data.documents(), data.documents(split="validation")
    assert (len(train), len(held_out)) == (pytest.approx(1000, abs=70), pytest.approx(400, abs=55))
    assert data.info()["sources"]["data"]["skips"] == {UNUSED: 2000 - len(train) - len(held_out)}
    for document in (*train, *held_out):
        assert np.flatnonzero(document.loss_mask).tolist() == [len(document.input_ids) - 2, len(document.input_ids) - 1]


@pytest.mark.usefixtures("threaded_workers")
def test_limit_takes_a_sources_first_records(tmp_path):
    first, second = sentences(200, 1), sentences(200, 2)
    write_jsonl(tmp_path / "in/a.jsonl", first)
    write_jsonl(tmp_path / "in/b.jsonl", second)
    data = prebake.prepare(tmp_path / "in", tmp_path / "out", limit=250, **SMALL)
    assert ids_of(data.documents()) == gpt2_ids(first + second[:50])


def test_a_folder_of_other_files_is_refused_and_untouched(tmp_path):
    path = write_jsonl(tmp_path / "mine/d.jsonl", ["one"])
    (tmp_path / "mine/manifest.json").write_text("{}")
    with pytest.raises(prebake.UsageError, match="not a prebake dataset"):
        prebake.prepare(path, tmp_path / "mine", tokenizer=GPT2)
    assert sorted(os.listdir(tmp_path / "mine")) == ["d.jsonl", "manifest.json"]


@pytest.mark.usefixtures("threaded_workers")
def test_an_output_inside_the_input_folder_is_not_read_as_input(tmp_path):
    write_jsonl(tmp_path / "d.jsonl", ["one"])
    for seq_len in (8, 16):
        assert len(prebake.prepare(tmp_path, tmp_path / "out", tokenizer=GPT2, seq_len=seq_len).documents()) == 1


@pytest.mark.usefixtures("threaded_workers")
def test_a_missing_or_cut_shard_is_built_again(tmp_path):
    path = write_jsonl(tmp_path / "d.jsonl", sentences(600))
    prepare_json(path, "-o", tmp_path / "out")
    whole = dataset_files(tmp_path / "out")
    gone, cut, *_ = sorted((tmp_path / "out/shards").iterdir())
    gone.unlink()
    cut.write_bytes(cut.read_bytes()[:-10])
    assert prepare_json(path, "-o", tmp_path / "out")["shards_built"] == 2
    assert dataset_files(tmp_path / "out") == whole
