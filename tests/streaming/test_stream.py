import gzip
import json
import pickle
from collections import Counter
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

import prebake
from prebake.identity import key_of
from prebake.order.spread import NOBODY, spread, turns_for
from tests.support import GPT2, GPT2_END, ROOT, SMOL, gpt2_ids, ids_of, run_here, sentences, write_jsonl

pytestmark = pytest.mark.usefixtures("threaded_builders")

TEXTS = sentences(4000)
SMALL = {"tokenizer": GPT2, "unit_size": "10kB", "seq_len": 256, "shuffle_window": "100kB"}
ONE_WORKER = {**SMALL, "workers": 1}  # each further worker loads the tokenizer again


def documents_in(rows):
    """Rows that hold whole documents, taken apart again."""
    return [ids.tolist() for row in rows for ids in np.split(row["input_ids"], np.cumsum(row["seq_lengths"])[:-1])]


def batches_of(rows, state=None):
    batches = prebake.Batches(rows, 4, prefetch=0)
    if state:
        batches.load_state_dict(json.loads(json.dumps(state)))
    return batches


def read(batches, steps=None):
    return [batch["input_ids"].tolist() for batch in islice(batches, steps)]


def write(folder, form):
    folder.mkdir()
    lines = [json.dumps({"text": text}) + "\n" for text in TEXTS]
    if form == "jsonl":
        (folder / "d.jsonl").write_text("".join(lines))
    elif form == "parquet":
        pq.write_table(pa.table({"text": TEXTS[:2000]}), folder / "a.parquet", row_group_size=40)
        pq.write_table(pa.table({"text": TEXTS[2000:]}), folder / "one-row-group.parquet")
    else:
        for number in range(4):
            (folder / f"{number}.jsonl.gz").write_bytes(gzip.compress("".join(lines[number::4]).encode(), mtime=0))
    return folder


@pytest.mark.parametrize("form", ["jsonl", "parquet", pytest.param("gzip", marks=pytest.mark.slow)])
def test_an_epoch_holds_each_document_once_and_leaves_a_dataset(tmp_path, form):
    inputs = write(tmp_path / "in", form)
    streamed = documents_in(prebake.stream(inputs, tmp_path / "cache", **SMALL))
    assert sorted(streamed) == sorted(gpt2_ids(TEXTS))
    assert sorted(ids_of(prebake.open(tmp_path / "cache").documents())) == sorted(streamed)
    again = run_here("prepare", inputs, "-o", tmp_path / "cache", "--tokenizer", GPT2, "--unit-size", "10kB", "--json")
    assert json.loads(again.stdout)["shards_built"] == 0


@pytest.mark.parametrize("form", ["jsonl", pytest.param("gzip", marks=pytest.mark.slow)])
def test_resuming_on_an_empty_cache_builds_only_the_present_window(tmp_path, form):
    inputs = write(tmp_path / "in", form)
    batches = batches_of(prebake.stream(inputs, tmp_path / "first", workers=2, epochs=2, **SMALL))
    read(batches, 110)
    state, rest = batches.state_dict(), read(batches)

    moved = inputs.rename(tmp_path / "elsewhere")
    resumed = batches_of(prebake.stream(moved, tmp_path / "second", workers=1, epochs=2, **SMALL), state)
    assert read(resumed, 1) == rest[:1]
    # This window and the one built ahead hold 10 units each.
    assert (
        len(list(tmp_path.glob("second/shards/*.safetensors"))) <= 22 < len(list(tmp_path.glob("first/shards/*"))) / 3
    )
    assert read(resumed) == rest[1:]


def test_a_state_from_other_content_of_the_same_size_is_refused(tmp_path):
    path = write_jsonl(tmp_path / "d.jsonl", TEXTS[:100])
    read(batches := batches_of(prebake.stream(path, tmp_path / "first", **ONE_WORKER)), 1)
    path.write_text(path.read_text().replace("tide", "time"))
    rows = prebake.stream(path, tmp_path / "second", **ONE_WORKER)
    with pytest.raises(prebake.UsageError, match="not the same"):
        batches_of(rows, batches.state_dict())
    assert len(rows[3]["input_ids"])


@pytest.mark.slow
def test_the_order_is_pinned(tmp_path):
    """Saved states depend on it: a change here needs a new order version, and the old order kept."""
    orders = {}
    for form in ("jsonl", "gzip"):
        inputs = write(tmp_path / form, form)
        for path in inputs.glob("*.gz"):  # stored, not deflated: sizes must not depend on the zlib at hand
            path.write_bytes(gzip.compress(gzip.decompress(path.read_bytes()), compresslevel=0, mtime=0))
        rows = prebake.stream(inputs, tmp_path / f"{form}-cache", seed=3, epochs=2, **SMALL)
        orders[form] = key_of([row["input_ids"].tolist() for row in rows])
    assert orders == {"jsonl": "483e4f08a3ef4c9167ce0cf697085645", "gzip": "c7b3757146bdcccdfa3096c41f229a7c"}


def test_every_epoch_is_shuffled_anew_also_where_one_window_holds_it_all(tmp_path):
    path = write_jsonl(tmp_path / "d.jsonl", TEXTS[:60])
    rows = list(prebake.stream(path, tmp_path / "cache", **{**ONE_WORKER, "packing": "none", "epochs": 3}))
    epochs = [documents_in(rows[start : start + 60]) for start in (0, 60, 120)]
    assert len(rows) == 180
    assert all(sorted(epoch) == sorted(gpt2_ids(TEXTS[:60])) for epoch in epochs)
    assert epochs[0] != epochs[1] != epochs[2]


def test_without_shuffling_documents_come_in_input_order(tmp_path):
    rows = prebake.stream(write(tmp_path / "in", "parquet"), tmp_path / "cache", shuffle=False, packing="none", **SMALL)
    assert documents_in(rows) == gpt2_ids(TEXTS)


def test_only_num_rows_gives_a_length_and_estimates_say_so(tmp_path):
    path = write_jsonl(tmp_path / "d.jsonl", TEXTS)
    open_ended = prebake.stream(path, tmp_path / "cache", **ONE_WORKER)
    with pytest.raises(TypeError, match="num_rows"):
        len(open_ended)
    info = open_ended.info()
    assert {"tokens", "rows"} <= set(info["estimated"])
    assert info["tokens"] == pytest.approx(sum(map(len, gpt2_ids(TEXTS))), rel=0.05)
    count = sum(1 for _ in open_ended)
    assert (open_ended.info()["rows"], open_ended.info()["estimated"]) == (count, [])

    rows = prebake.stream(path, tmp_path / "cache", num_rows=count + 50, **ONE_WORKER)
    assert len(rows) == sum(1 for _ in rows) == count + 50
    assert documents_in(rows[:20]) == documents_in(open_ended[:20])


@pytest.mark.parametrize("mix_by", ["tokens", "documents"])
def test_weights_hold_and_a_small_source_repeats(tmp_path, mix_by):
    sources = [
        {"name": "long", "paths": [write_jsonl(tmp_path / "a.jsonl", TEXTS)], "weight": 3},
        {"name": "short", "paths": [write_jsonl(tmp_path / "b.jsonl", ["short " * 5] * 70)], "weight": 1},
    ]
    rows = prebake.stream({"sources": sources, "mix_by": mix_by, **SMALL}, tmp_path / "cache", workers=1)
    short, amounts = gpt2_ids(["short " * 5])[0], Counter()
    documents = documents_in(rows)
    for document in documents:
        amounts[document == short] += len(document) if mix_by == "tokens" else 1
    assert amounts[True] / amounts.total() == pytest.approx(0.25, abs=0.02)
    assert sorted(document for document in documents if document != short) == sorted(gpt2_ids(TEXTS))


@pytest.mark.parametrize("settings", [{"seq_len": 32}, {"packing": "concat", "stride": 100}])
def test_the_counts_of_a_streamed_epoch_are_those_of_the_dataset(tmp_path, settings):
    path = write_jsonl(tmp_path / "d.jsonl", [{"prompt": "Say:", "completion": text} for text in TEXTS[:100]])
    streamed = prebake.stream(path, tmp_path / "cache", **ONE_WORKER | settings).info(8)
    prepared = prebake.prepare(path, tmp_path / "out", **ONE_WORKER | settings).rows().info(8)
    totals = prepared.keys() - {"sources", "warnings"}
    assert {key: streamed[key] for key in totals} == {key: prepared[key] for key in totals}


def test_a_state_does_not_depend_on_how_far_its_rank_has_read_ahead(tmp_path):
    path, states = write_jsonl(tmp_path / "d.jsonl", TEXTS), []
    for ahead in (0, 900):
        rows = prebake.stream(path, tmp_path / "cache", num_rows=999, **ONE_WORKER)
        rows[ahead]
        batches = prebake.Batches(rows, 1, prefetch=0)
        states.append([batches.state_dict() for _ in islice(batches, 250)])
    assert states[0] == states[1]


def test_an_overlong_document_is_blamed_on_its_source(tmp_path):
    path = write_jsonl(tmp_path / "d.jsonl", [{"prompt": "Say:", "completion": " word" * 300}])
    recipe = {**SMALL, "overlong": "error", "sources": [{"name": "answers", "paths": [path]}]}
    for start in (prebake.prepare, prebake.stream):
        with pytest.raises(prebake.DataError, match=r'Source "answers": .*d.jsonl, line 1: .*fine-tuning'):
            start(recipe, tmp_path / "out")[0]


def test_chats_stream_with_the_masks_that_prepare_gives(tmp_path):
    recipe = {"tokenizer": SMOL, "packing": "none", "sources": [{"paths": [ROOT / "examples/data/chats.jsonl"]}]}
    streamed = sorted(row["labels"].tolist() for row in prebake.stream(recipe, tmp_path / "cache"))
    documents = prebake.prepare(recipe, tmp_path / "out").documents()
    assert streamed == sorted(np.where(d.loss_mask, d.input_ids, -100).tolist() for d in documents)


@pytest.mark.slow
def test_validation_comes_from_a_fixed_few_units_and_is_never_trained_on(tmp_path):
    inputs = write(tmp_path / "in", "jsonl")
    settings = {**ONE_WORKER, "validation": 0.1}
    held_out = documents_in(prebake.stream(inputs, tmp_path / "cache", split="validation", **settings))
    assert held_out == documents_in(prebake.stream(inputs, tmp_path / "other", split="validation", seed=5, **settings))
    assert len(list(tmp_path.glob("cache/shards/*"))) == 32

    trained = documents_in(prebake.stream(inputs, tmp_path / "cache", **settings))
    prepared = prebake.prepare(inputs, tmp_path / "out", **settings)
    assert sorted(trained) == sorted(ids_of(prepared.documents()))
    all_held_out = ids_of(prepared.documents(split="validation"))
    assert 0 < len(held_out) < len(all_held_out) / 2
    assert all(document in all_held_out for document in held_out)


def test_rows_pickle_small_and_a_copy_reads_on_its_own(tmp_path):
    rows = prebake.stream(write(tmp_path / "in", "jsonl"), tmp_path / "cache", **ONE_WORKER)
    pickled = pickle.dumps(rows)
    assert len(pickled) < 10_000
    first = documents_in(islice(pickle.loads(pickled), 5))
    assert first == documents_in(rows[:5])
    assert all(document[-1] == GPT2_END for document in first)


def test_a_source_that_gives_no_row_is_an_error_not_a_wait(tmp_path):
    path = write_jsonl(tmp_path / "d.jsonl", ["", " "])
    with pytest.raises(prebake.DataError, match="empty"):
        prebake.stream(path, tmp_path / "cache", num_rows=5, **SMALL)[0]


@given(st.integers(0, 600), st.integers(0, 9))
def test_spread_is_a_permutation_whose_start_samples_all_parts(size, seed):
    order = [block for block in spread(size, np.arange(turns_for(size)), seed).tolist() if block != NOBODY]
    assert sorted(order) == list(range(size))
    if size >= 8:
        assert max(np.diff([-1, *sorted(order[:8]), size])) <= size / 4 + 2
