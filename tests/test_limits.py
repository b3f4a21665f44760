"""Input past a stated limit is refused quickly, and below it the cost grows no faster than the job."""

import sys
import tracemalloc

import pytest

import prebake
from prebake.recipe.load import read_recipe
from prebake.streaming.client import BuilderClient
from prebake.tokenizer.engine import MAX_WORD
from tests.loading.made import Made, make
from tests.support import GPT2, SMOL, gpt2_ids, status_of, write_jsonl

NESTED = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{', '.join([f'*a{n}'] * 9)}]\n" for n in range(10))
MERGED = "a0: &a0 {x: 1}\n" + "".join(f"a{n + 1}: &a{n + 1} {{<<: [*a{n}, *a{n}]}}\n" for n in range(40))
LONG = f"a: &a {'x' * 10_000}\nb: &b [{'*a, ' * 100}]\nc: [{'*b, ' * 100}]"


@pytest.mark.parametrize("text", [NESTED, MERGED, LONG, "a: &a [*a]"], ids=["nested", "merged", "long", "circular"])
def test_aliases_that_stand_for_too_much_are_refused(tmp_path, text):
    (tmp_path / "r.yaml").write_text(text)
    with pytest.raises(prebake.UsageError, match=r"r\.yaml is refused: .*alias"):
        read_recipe(tmp_path / "r.yaml")


def test_a_thousand_sources_can_share_settings_by_an_alias(tmp_path):
    lines = ["sources:", "- &shared {name: first, text: body}", *(f"- {{<<: *shared, name: s{n}}}" for n in range(999))]
    (tmp_path / "r.yaml").write_text("\n".join(lines))
    assert read_recipe(tmp_path / "r.yaml")[0]["sources"][-1] == {"name": "s998", "text": "body"}


def test_the_loaders_memory_does_not_grow_with_how_far_it_has_read(tmp_path, monkeypatch):
    monkeypatch.setattr("prebake.loading.reader._MOST_TOKENS_AHEAD", 2 * 8192)
    data = make(tmp_path, Made([2] * 16_384, per_shard=16_384), seq_len=8192, packing="concat")
    loader = prebake.torch.Loader(data.rows(num_rows=64), 1, prefetch=0)
    tracemalloc.start()
    assert sum(batch.tokens for batch in loader) == 64 * 8192
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 5e6  # 32 rows planned at once take over 20 MB


def test_a_stream_of_many_weighted_sources_waits_for_its_builder_once(tmp_path, monkeypatch):
    waits, wait = [], BuilderClient._wait
    monkeypatch.setattr(BuilderClient, "_wait", lambda client: waits.append(client._reader.awaited) or wait(client))
    texts = [f"Source {n:02}" for n in range(70)]
    sources = [{"paths": [write_jsonl(tmp_path / f"{text}.jsonl", [text])], "weight": 1} for text in texts]
    rows = prebake.stream({"sources": sources}, tmp_path / "cache", tokenizer=GPT2, workers=1)
    assert {tuple(row["input_ids"]) for row in rows} == set(map(tuple, gpt2_ids(texts)))
    assert [len(pieces) for pieces in waits] == [70, 0]  # the second is for the manifest


@pytest.mark.usefixtures("threaded_workers")
@pytest.mark.parametrize("kind", ["pair", "chat"])
def test_an_overlong_word_is_refused_in_fine_tuning_data_too(tmp_path, kind):
    word = "a" * (MAX_WORD + 1)
    chat = {"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": word}]}
    path = write_jsonl(tmp_path / "d.jsonl", [chat if kind == "chat" else {"prompt": "Hi ", "completion": word}])
    with pytest.raises(prebake.DataError, match=r"line 1: .*a word larger than 8 MiB"):
        prebake.prepare(path, tmp_path / "out", tokenizer=SMOL, workers=1)


def test_an_exception_holds_no_terminal_code(tmp_path):
    with pytest.raises(prebake.PrebakeError) as raised:
        prebake.prepare(tmp_path / "a\x1b]0;title\x07.jsonl", tmp_path / "out", tokenizer=GPT2, **{"\x1b[2J": 1})
    assert "\\x1b" in str(raised.value)
    assert "\x1b" not in str(raised.value) + repr(raised.value)


@pytest.mark.parametrize("key", ["k" * 1_300_000, "k\n" * 20_000], ids=["one line", "many lines"])
def test_an_exception_is_short_and_keeps_its_place_and_its_way_out(tmp_path, key):
    with pytest.raises(prebake.UsageError, match=r"(?s)^recipe.*characters left out.*Choose from") as raised:
        prebake.prepare({key: 1}, tmp_path / "out")
    assert len(str(raised.value)) <= 10_000


def test_windows_gets_one_line(monkeypatch, capsys):
    monkeypatch.setattr(sys, "platform", "win32")
    assert status_of("info", "out") == 2
    with pytest.raises(prebake.UsageError, match="does not support Windows") as raised:
        prebake.open("out")
    assert capsys.readouterr().err.splitlines() == [str(raised.value)]
