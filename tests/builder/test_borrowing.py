"""Sources that are another prepared dataset."""

import json
import pickle
import shutil
from itertools import islice
from pathlib import Path

import pytest
from tokenizers import Tokenizer

import prebake
from prebake import DataError, StorageError, UsageError
from prebake.torch import Loader
from tests.support import GPT2, ROOT, gpt2_ids, ids_of, reference, sentences, status_of, write_jsonl

pytestmark = pytest.mark.usefixtures("threaded_builders")

TEXTS = sentences(90)
WEB, BOOKS, OWN = TEXTS[:30], TEXTS[30:60], TEXTS[60:]
PAIRS = [{"prompt": text[:20] + "\n", "completion": text} for text in TEXTS[:10]]
SETTINGS = {"tokenizer": GPT2, "workers": 1, "unit_size": 4000, "seq_len": 128}


def prepare(out, *sources, **settings):
    return prebake.prepare({"sources": list(sources)}, out, **{**SETTINGS, **settings})


def files_of(folder, **records):
    for name, some in records.items():
        write_jsonl(folder / f"{name}.jsonl", some)
    return [{"name": name, "paths": [folder / f"{name}.jsonl"]} for name in records]


def rows_of(data):
    return [(row["input_ids"].tolist(), row["labels"].tolist()) for row in data.rows()]


@pytest.fixture(scope="module")
def team(tmp_path_factory):
    """A folder with the inputs, and `tokens`, which has them as two sources."""
    folder = tmp_path_factory.mktemp("team")
    prepare(folder / "tokens", *files_of(folder, web=WEB, books=BOOKS))
    return folder


def test_borrowed_rows_equal_those_of_tokenizing_again_and_nothing_is_copied(team, tmp_path, capsys):
    (own,) = files_of(tmp_path, own=OWN)
    borrowed = {"name": "books", "prepared": team / "tokens", "source": "books", "weight": 3}
    data = prepare(tmp_path / "out", borrowed, {**own, "weight": 1}, seq_len=96)
    direct = {"name": "books", "paths": [team / "books.jsonl"], "weight": 3}
    expected = prepare(tmp_path / "direct", direct, {**own, "weight": 1}, seq_len=96)
    assert rows_of(data) == rows_of(expected) and data.info() == expected.info()
    assert pickle.loads(pickle.dumps(data.rows(seq_len=50)))[3]["input_ids"].tolist() == (
        expected.rows(seq_len=50)[3]["input_ids"].tolist()
    )
    assert not {path.name for path in tmp_path.glob("out/shards/*")} & {p.name for p in team.glob("tokens/shards/*")}
    manifests = [json.loads((tmp_path / name / "manifest.json").read_text()) for name in ("out", "direct")]
    assert [manifest["prebake_format"] for manifest in manifests] == [3, 3]

    out = str(tmp_path / "out")
    assert status_of("verify", out, "--retokenize", "--workers", "1") == 0
    assert status_of("clean", out) == status_of("show", out) == status_of("report", out, "-o", f"{out}.html") == 0
    assert status_of("export", out, "--to", "megatron", "-o", f"{out}-ids") == 0
    capsys.readouterr()
    assert prepare(out, borrowed, {**own, "weight": 1}, seq_len=96).version == data.version
    assert "is ready" not in capsys.readouterr().err


def test_a_whole_dataset_is_one_source_also_from_a_server_and_at_second_hand(team, tmp_path, serve):
    prepare(tmp_path / "first", {"prepared": f"{serve(team).url}/tokens/"})
    data = prepare(tmp_path / "second", {"prepared": tmp_path / "first"})
    assert ids_of(data.documents()) == gpt2_ids(WEB + BOOKS)
    origin = data.documents()[34].origin
    assert (origin.source, Path(origin.file).name, origin.line) == ("data", "books.jsonl", 5)
    assert rows_of(prebake.open(tmp_path / "second")) == rows_of(prebake.open(tmp_path / "first"))
    assert not list(tmp_path.glob("*/shards/*"))


@pytest.mark.slow
def test_a_lender_in_a_bucket_keeps_its_masks_and_its_validation_split(s3, tmp_path):
    lender = prepare(f"{s3}/tokens", *files_of(tmp_path, pairs=PAIRS), validation=0.3)
    data = prepare(tmp_path / "out", {"name": "pairs", "prepared": f"{s3}/tokens"}, validation=0.01)
    assert rows_of(data) == rows_of(lender) and any(-100 in labels[1:] for _, labels in rows_of(data))
    assert ids_of(data.documents(split="validation")) == ids_of(lender.documents(split="validation")) != []


def test_the_version_stays_until_it_is_gone(tmp_path, caplog):
    lender, out = tmp_path / "tokens", tmp_path / "out"
    prepare(lender, *files_of(tmp_path, web=WEB))
    first = prepare(out, {"prepared": lender})
    prepare(lender, *files_of(tmp_path, web=WEB), seq_len=64)
    assert status_of("clean", lender, "--old-versions") == 0  # the version goes, and its shards stay
    assert rows_of(first) == rows_of(prepare(out, {"prepared": lender}))

    changed = prepare(lender, *files_of(tmp_path, web=BOOKS))
    assert ids_of(prepare(out, {"prepared": lender}).documents()) == gpt2_ids(WEB)
    assert f'version: "{changed.version}"' in caplog.text
    assert status_of("clean", lender, "--old-versions") == 0
    with pytest.raises(StorageError, match=r"borrows from .*tokens.* shards/"):
        prebake.open(out).rows()
    with pytest.raises(DataError, match=f'(?s)has changed.*version: "{changed.version}"'):
        prepare(out, {"prepared": lender})
    data = prepare(out, {"prepared": lender, "version": changed.version})
    assert ids_of(data.documents()) == gpt2_ids(BOOKS)
    state = Loader(data.rows(), 2).state_dict()

    shutil.move(lender, tmp_path / "moved")
    with pytest.raises(StorageError, match="borrows from"):
        prebake.open(out).documents()[0]
    with pytest.raises(StorageError, match="cannot be opened"):
        prepare(out, {"prepared": lender})
    data = prepare(out, {"prepared": tmp_path / "moved"})
    assert ids_of(data.documents()) == gpt2_ids(BOOKS)
    Loader(data.rows(), 2).load_state_dict(state)


def test_the_tokenizer_may_have_more_tokens_but_no_other_ids(team, tmp_path):
    larger = Tokenizer.from_str(reference(GPT2).to_str())
    larger.add_special_tokens(["<tool>"])
    source, end = {"prepared": team / "tokens"}, "<|endoftext|>"
    assert len(prepare(tmp_path / "out", source, tokenizer=larger, end_token=end).documents()) == 60
    swapped = json.loads(larger.to_str())
    vocabulary = swapped["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    with pytest.raises(UsageError, match="There 'a' is id 64, and in Tokenizer it is id 65"):
        prepare(tmp_path / "out", source, tokenizer=Tokenizer.from_str(json.dumps(swapped)), end_token=end)


def test_what_cannot_be_borrowed_is_refused(team, tmp_path):
    source, out = {"prepared": team / "tokens"}, tmp_path / "out"
    prepare(tmp_path / "mixed", {**source, "source": "web", "weight": 1}, {**source, "source": "books", "weight": 2})
    for keys, words in [
        ({"source": "book"}, 'Did you mean "books"'),
        ({"limit": 5}, "takes no limit"),
        ({"prepared": out}, "the output itself"),
        ({"prepared": tmp_path / "mixed"}, "(?s)have weights.*source-1, source-2"),
        ({"prepared": "http://me:hunter2@127.0.0.1:9/tokens"}, "from http://127.0.0.1:9/tokens, whose password"),
    ]:
        with pytest.raises(UsageError, match=words):
            prepare(out, {**source, **keys})
    with pytest.raises(StorageError, match="has no version"):
        prepare(out, {**source, "version": "0" * 16})
    with pytest.raises(UsageError, match=r"(?s)cannot merge.*web, books"):
        prebake.stream({"sources": [source]}, out, tokenizer=GPT2)
    with pytest.raises(UsageError, match="cannot decontaminate"):
        prebake.stream({"sources": [source]}, out, tokenizer=GPT2, decontaminate=[team / "web.jsonl"])


@pytest.mark.parametrize("remote", [False, True])
def test_a_stream_and_a_follower_read_a_borrowed_source_from_its_lender(team, tmp_path, serve, remote):
    lender = shutil.copytree(team / "tokens", tmp_path / "lender")
    borrowed = {"name": "lent", "prepared": serve(lender).url if remote else lender, "source": "books", "weight": 3}
    recipe = {"sources": [borrowed, files_of(tmp_path, own=OWN)[0] | {"weight": 1}]}
    data = prepare(tmp_path / "out", *recipe["sources"])
    expected = [batch["input_ids"].tolist() for batch in prebake.Batches(data.rows(), 2)]
    streamed = prebake.stream(recipe, tmp_path / "cache", **SETTINGS)
    for rows in (streamed, pickle.loads(pickle.dumps(streamed)), prebake.follow(tmp_path / "out")):
        batches, opened = prebake.Batches(rows, 2), prebake.Batches(data.rows(), 2)
        first = [batch["input_ids"].tolist() for batch in islice(batches, 5)]
        opened.load_state_dict(batches.state_dict())
        assert first + [batch["input_ids"].tolist() for batch in opened] == expected
        lent = [n for n in range(8) if rows[n].source == "lent"]
        assert [rows.origins(n) for n in lent] == [data.rows().origins(n) for n in lent] != []
        assert rows.info()["tokens"] == data.info()["tokens"]
    assert rows_of(prebake.open(tmp_path / "cache")) == rows_of(data)


def test_a_stream_leaves_a_lenders_damaged_shard_alone(team, tmp_path):
    lender = shutil.copytree(team / "tokens", tmp_path / "lender")
    recipe = {"sources": [{"prepared": lender, "source": "books"}, *files_of(tmp_path, own=OWN)]}
    for shard in (shards := list(lender.glob("shards/*"))):
        shard.write_bytes(shard.read_bytes()[:-9] + b"x" * 9)
    with pytest.raises(StorageError, match="is damaged"):
        list(prebake.stream(recipe, tmp_path / "cache", **SETTINGS))
    assert all(shard.exists() for shard in shards)


@pytest.mark.parametrize("place", ["recipe", "tokenizer"])
def test_the_saved_tokenizer_has_the_template_that_rendered_borrowed_chats(tmp_path, place):
    template = "{% for m in messages %}{{ mark + m.role + ': ' + m.content + '<|im_end|>' }}{% endfor %}"
    ours = ROOT / "tests/golden/inputs/tokenizer"
    theirs = shutil.copytree(ours, tmp_path / "tokenizer")
    if place == "tokenizer":
        (theirs / "chat_template.jinja").write_text(template)
    chat = {"messages": [{"role": "user", "content": "tide"}, {"role": "assistant", "content": "rope"}]}
    settings = {"template_args": {"mark": "#"}, "chat_template": template if place == "recipe" else None}
    lender = prepare(tmp_path / "lender", *files_of(tmp_path, chats=[chat]), tokenizer=theirs, **settings)
    prepare(tmp_path / "first", {"prepared": tmp_path / "lender"}, tokenizer=ours)
    prepare(tmp_path / "second", {"prepared": tmp_path / "first"}, tokenizer=ours)
    lender.save_tokenizer(tmp_path / "expected")
    expected = (tmp_path / "expected/chat_template.jinja").read_text()
    assert expected.endswith(template) and "'#'" in expected
    for name in ("first", "second"):
        prebake.open(tmp_path / name).save_tokenizer(tmp_path / f"{name}-model")
        assert (tmp_path / f"{name}-model/chat_template.jinja").read_text() == expected
    assert status_of("verify", tmp_path / "second", "--retokenize", "--workers", "1") == 0
