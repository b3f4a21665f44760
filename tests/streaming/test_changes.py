"""A stream takes other weights, sources and batch sizes, and each source goes on as if nothing had happened."""

import json
from itertools import islice

import pytest

import prebake
from prebake.torch import Loader
from tests.support import GPT2, GPT2_END, sentences, write_jsonl

SMALL = {"tokenizer": GPT2, "unit_size": "2kB", "seq_len": 128, "shuffle_window": "12kB", "workers": 1}

pytestmark = pytest.mark.usefixtures("threaded_builders")


@pytest.fixture(scope="module")
def stream(tmp_path_factory):
    root = tmp_path_factory.mktemp("streams")
    for seed, name in enumerate("abcd"):
        write_jsonl(root / f"{name}.jsonl", sentences(200, seed, longest=30))

    def opened(weights, cache="cache", files={}, **settings):  # noqa: B006
        sources = [
            {"name": name, "paths": [root / f"{file}.jsonl" for file in files.get(name, name)], "weight": weight}
            for name, weight in weights.items()
        ]
        return prebake.stream({"sources": sources}, root / cache, **{**SMALL, **settings})

    return opened


def read(rows, size, steps, state=None, allow_changes=False):
    """Each row's source and tokens, and the state after them."""
    loader = Loader(rows, size, flatten=False, prefetch=0)
    if state:
        loader.load_state_dict(state, allow_changes=allow_changes)
    found = [
        (source, tuple(tokens[:length]))
        for batch in islice(loader, steps)
        for source, tokens, length in zip(batch.sources, batch["input_ids"].tolist(), lengths(batch), strict=True)
    ]
    return found, json.loads(json.dumps(loader.state_dict(), sort_keys=True))


def lengths(batch):
    return [int(row.nonzero().max()) + 2 for row in batch["input_ids"] != GPT2_END]


def of(source, found):
    return [tokens for name, tokens in found if name == source]


@pytest.mark.slow
def test_each_source_goes_on_through_changes_and_stages(stream, caplog):
    rows = stream({"b": 1, "a": 3}, epochs=9)
    unbroken, _ = read(rows, 4, 150)
    first, state = read(rows, 4, 10)
    with pytest.raises(prebake.UsageError, match=r'(?s)"b" .*no longer.*"c" is added.*allow_changes'):
        read(stream({"c": 1, "a": 1}), 6, 0, state)
    del rows

    second, state = read(stream({"c": 1, "a": 1}, epochs=9), 6, 8, state, True)
    assert '"a" is in pass 1' in caplog.text
    assert len(of("c", second)) == pytest.approx(24, abs=1)

    # With "b" back in a stage that lies ahead, which needs no flag, and on a cache that holds nothing.
    stages = [{"from_row": 100, "weights": {"a": 1, "b": 2, "c": 0}}]
    rows = stream({"c": 10, "a": 10, "b": 0}, "empty", epochs=9, stages=stages)
    third, _ = read(rows, 6, 12, state)
    assert {name for name, _ in third[:12]} == {"a", "c"}
    assert {name for name, _ in third[12:]} == {"a", "b"}
    assert read(rows, 6, 3, read(rows, 6, 9, state)[1])[0] == third[54:]

    found = first + second + third
    for source in "ab":
        assert of(source, found) == of(source, unbroken)[: len(of(source, found))]
    assert len(set(of("c", found))) == len(of("c", found))


def test_stages_keep_the_rows_before_them_and_are_counted(stream):
    stages = [{"from_tokens": 4000, "weights": {"a": 0, "b": 1}}]
    plain, _ = read(stream({"a": 1, "b": 0}), 1, 50)
    rows = stream({"a": 1, "b": 0}, stages=stages)
    found, _ = read(rows, 1, None)
    start = len(of("a", found))
    assert found[:start] == plain[:start]
    assert sum(map(len, of("a", found))) == pytest.approx(4000, rel=0.05)
    assert sum(tokens.count(GPT2_END) for tokens in of("b", found)) == 200
    assert [(s["from_row"], s["rows"]) for s in rows.info()["stages"]] == [(0, start), (start, len(found) - start)]
