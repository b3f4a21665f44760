"""Which records are held out, and that none of them is trained."""

from itertools import islice, pairwise

import datasets
import pytest

import prebake
from prebake.builder import holding_out
from tests.support import GPT2, gpt2_ids, ids_of, reference, run_here, sentences, write_jsonl

pytestmark = pytest.mark.usefixtures("threaded_workers")

CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUICK = {"tokenizer": GPT2, "workers": 1}
TEXTS = [f"Text {number}: {text}" for number, text in enumerate(sentences(120, longest=8))]
QUESTIONS = [f"What is number {number // 3}?" for number in range(150)]  # each has three answers
ANSWERS = [f"It is answer {number}." for number in range(150)]
CHATS = [
    {"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]}
    for question, answer in zip(QUESTIONS, ANSWERS, strict=True)
]


def held_out_lines(data):
    return sorted(document.origin.line - 1 for document in data.documents(split="validation"))


def prepared(tmp_path, name, records, **settings):
    path = write_jsonl(tmp_path / f"{name}.jsonl", records)
    return prebake.prepare(path, tmp_path / name, **{**QUICK, "validation": 0.3, **settings})


def texts_of(documents):
    return sorted(reference(GPT2).decode(ids[:-1]) for ids in ids_of(documents))


def test_two_tokenizers_hold_out_the_same_texts(tmp_path):
    first = held_out_lines(prepared(tmp_path, "a", TEXTS))
    assert 20 < len(first) < 55
    assert held_out_lines(prepared(tmp_path, "b", TEXTS, tokenizer=CHAT_MODEL)) == first
    assert held_out_lines(prepared(tmp_path, "c", TEXTS, validation_by="tokens")) != first


def test_a_prompt_decides_whatever_the_layout_and_the_template(tmp_path):
    lines = held_out_lines(prepared(tmp_path, "chats", CHATS, tokenizer=CHAT_MODEL))
    held_out = {QUESTIONS[line] for line in lines}
    assert 5 < len(held_out) < 25 and lines == [n for n, question in enumerate(QUESTIONS) if question in held_out]
    template = "{% for m in messages %}[{{ m.role }}] {{ m.content }}{{ eos_token }}{% endfor %}"
    both = list(zip(QUESTIONS, ANSWERS, strict=True))
    others = {
        "template": (CHATS, {"chat_template": template}),
        "each": (CHATS, {"tokenizer": CHAT_MODEL, "train_on": "each_reply"}),
        "alpaca": ([{"instruction": q, "output": a} for q, a in both], {}),
        "plain": ([{"prompt": q + "\n", "completion": a} for q, a in both], {"train_on": "everything"}),
        "pairs": ([{"question": q, "chosen": a, "rejected": "No."} for q, a in both], {"tokenizer": CHAT_MODEL}),
    }
    for name, (records, settings) in others.items():
        assert held_out_lines(prepared(tmp_path, name, records, **settings)) == lines, name


def test_a_greeting_that_opens_every_chat_is_no_prompt(tmp_path):
    chats = [{"messages": [{"role": "assistant", "content": "Hello."}, *chat["messages"]]} for chat in CHATS]
    assert 15 < len(held_out_lines(prepared(tmp_path, "chats", chats, tokenizer=CHAT_MODEL))) < 75


def test_ready_ids_are_held_out_by_their_untrained_beginning(tmp_path):
    records = [{"input_ids": [9, 100 + n // 3, 1000 + n], "labels": [-100, -100, 1000 + n]} for n in range(150)]
    lines = held_out_lines(prepared(tmp_path, "ids", records))
    assert 15 < len(lines) < 75 and len(lines) == 3 * len({line // 3 for line in lines})


def test_a_column_keeps_its_records_together_in_any_format(tmp_path):
    records = [{"text": text, "meta": {"user": number % 20}} for number, text in enumerate(TEXTS)]
    lines = held_out_lines(prepared(tmp_path, "json", records, validation_by="meta.user"))
    assert 0 < len(lines) == 6 * len({line % 20 for line in lines}) < len(TEXTS)
    table = datasets.Dataset.from_list(records)
    data = prebake.prepare(table, tmp_path / "table", validation=0.3, validation_by="meta.user", **QUICK)
    assert held_out_lines(data) == lines
    with pytest.raises(prebake.DataError, match=r'line 1: no "usr" column.*\n.*--validation-by'):
        prepared(tmp_path, "typo", records, validation_by="usr")


def test_a_folder_keeps_its_rule(tmp_path):
    first = held_out_lines(prepared(tmp_path, "a", TEXTS, validation_by="tokens"))
    done = run_here("prepare", tmp_path / "a.jsonl", "--tokenizer", GPT2, "--validation", 0.3, "-o", tmp_path / "a")
    assert "up to date" in done.stdout + done.stderr
    more = [*TEXTS, "One more."]
    assert [line for line in held_out_lines(prepared(tmp_path, "a", more)) if line < len(TEXTS)] == first
    assert run_here("verify", tmp_path / "a", "--retokenize").returncode == 0
    changed = held_out_lines(prepared(tmp_path, "a", more, validation_by="prompt"))
    assert changed == held_out_lines(prepared(tmp_path, "b", more))


def read_texts(rows):
    return sorted(reference(GPT2).decode(row["input_ids"][:-1].tolist()) for row in rows)


def split_up(record):
    return [{"text": text} for text in record["text"].split("|")]


def lent(tmp_path, path, **settings):
    prebake.prepare(path, tmp_path / "lender", unit_size=2000, **QUICK, **settings)
    return {"name": "lent", "prepared": tmp_path / "lender"}


def of_users(tmp_path):
    records = [{"text": text, "user": number % 23} for number, text in enumerate([*TEXTS, *TEXTS[::2], "Other."])]
    return [{"paths": [write_jsonl(tmp_path / "c.jsonl", records)], "validation": 0.3, "validation_by": "user"}]


def in_twos(tmp_path, alone=()):
    path = write_jsonl(tmp_path / "c.jsonl", [*alone, *(f"{a}|{b}" for a, b in pairwise([*TEXTS, "Other."]))])
    return [{"paths": [path], "validation": 0.2, "transform": split_up}]


def as_ids(tmp_path, path):
    records = [{"input_ids": ids} for ids in gpt2_ids([*TEXTS[::2], "Other."])]
    return [{"paths": [one], "validation": 0.3} for one in (path, write_jsonl(tmp_path / "c.jsonl", records))]


# Each recipe reads TEXTS and "Other.", and some of them twice. `path` holds TEXTS, and `copy` every fourth and "Other."
COPIES = {
    "files": lambda tmp, path, copy: [{"paths": [path], "validation_paths": [copy]}],
    "whole source": lambda tmp, path, copy: [{"paths": [path]}, {"paths": [copy], "validation": 1}],
    "other share": lambda tmp, path, copy: [{"paths": [path]}, {"paths": [copy], "validation": 0.5}],
    "other rule": lambda tmp, path, copy: [
        {"paths": [path], "validation": 0.4},
        {"paths": [copy], "validation": 0.4, "validation_by": "tokens"},
    ],
    "column": lambda tmp, path, copy: of_users(tmp),
    "several documents": lambda tmp, path, copy: in_twos(tmp),
    "ready ids": lambda tmp, path, copy: as_ids(tmp, path),
    "held out by a lender": lambda tmp, path, copy: [lent(tmp, copy, validation=0.5), {"paths": [path]}],
    "borrowed copies": lambda tmp, path, copy: [lent(tmp, path), {"paths": [copy], "validation": 0.5}],
    "borrowed copies of files": lambda tmp, path, copy: [lent(tmp, path), {"paths": [copy], "validation": 1}],
}


def recipe_of(tmp_path, name):
    path, copy = write_jsonl(tmp_path / "a.jsonl", TEXTS), write_jsonl(tmp_path / "b.jsonl", [*TEXTS[::4], "Other."])
    return {"tokenizer": GPT2, "packing": "none", "unit_size": 2000, "sources": COPIES[name](tmp_path, path, copy)}


def check_trained(data):
    """The dataset's train texts, which are all but the held-out ones."""
    held_out, trained = set(texts_of(data.documents(split="validation"))), texts_of(data.documents())
    assert len(held_out) > 8 and set(trained) == {*TEXTS, "Other."} - held_out
    assert any(source["skips"].get("matches a held-out document") for source in data.info()["sources"].values())
    return trained


@pytest.mark.parametrize("name", COPIES)
def test_a_stream_a_follower_and_the_dataset_drop_the_same_copies(tmp_path, name, monkeypatch):
    monkeypatch.setattr(holding_out, "_LITTLE", 0)  # none of these depends on the input being tiny
    data = prebake.prepare(recipe := recipe_of(tmp_path, name), tmp_path / "out", workers=1)
    trained = check_trained(data)
    for rows in (prebake.follow(tmp_path / "out"), prebake.stream(recipe, tmp_path / "cache", workers=1)):
        assert read_texts(rows) == trained
        batches = prebake.Batches(rows, 4)
        next(iter(batches))
        prebake.Batches(data.rows(), 4).load_state_dict(batches.state_dict())


def test_other_records_that_give_the_same_ids_are_copies_too(tmp_path):
    halves = [{"prompt": text[:4], "completion": text[4:]} for text in (*TEXTS, "Other.") if text[4] == " "]
    paths = write_jsonl(tmp_path / "a.jsonl", [*TEXTS, "Other."]), write_jsonl(tmp_path / "b.jsonl", halves)
    recipe = {"tokenizer": GPT2, "packing": "none", "validation": 0.3, "sources": [{"paths": [p]} for p in paths]}
    trained = check_trained(prebake.prepare(recipe, tmp_path / "out", workers=1))
    assert read_texts(prebake.stream(recipe, tmp_path / "cache", workers=1)) == trained


def test_texts_that_are_equal_once_they_are_cut_are_copies_too(tmp_path, monkeypatch):
    path = write_jsonl(tmp_path / "a.jsonl", [f"{n} is a number, and {end}" for n in range(60) for end in "ab"])
    settings = {**QUICK, "validation": 0.3, "truncate": 4, "packing": "none"}
    data = prebake.prepare(path, tmp_path / "out", **settings)
    held_out = set(texts_of(data.documents(split="validation")))
    trained = sorted(2 * list({f"{n} is a" for n in range(60)} - held_out))
    assert held_out and read_texts(prebake.stream(path, tmp_path / "a", **settings)) == trained
    assert texts_of(data.documents()) == trained
    monkeypatch.setattr(holding_out, "_MOST", 100)
    with pytest.raises(prebake.UsageError, match="validation_by: tokens"):
        prebake.stream(path, tmp_path / "b", **settings)
    assert read_texts(prebake.stream(path, tmp_path / "c", validation_by="tokens", **settings))


@pytest.mark.parametrize("name", ["other share", "other rule", "column", "several documents", "borrowed copies"])
def test_what_is_too_large_to_read_first_is_prepared_and_not_streamed(tmp_path, name, monkeypatch):
    monkeypatch.setattr(holding_out, "_LITTLE", 0)
    monkeypatch.setattr(holding_out, "_MOST", 100)
    check_trained(prebake.prepare(recipe := recipe_of(tmp_path, name), tmp_path / "out", workers=1))
    with pytest.raises(prebake.UsageError, match=r"copies of.*\n.*[Pp]repare this recipe"):
        prebake.follow(tmp_path / "out")
    with pytest.raises(prebake.UsageError, match=r"copies of.*\n.*[Pp]repare this recipe"):
        prebake.stream(recipe, tmp_path / "cache", workers=1)


@pytest.mark.parametrize("name", ["other share", "other rule", "column", "held out by a lender"])
def test_one_share_and_one_rule_are_streamed_at_any_size(tmp_path, name, monkeypatch):
    monkeypatch.setattr(holding_out, "_LITTLE", 0)
    monkeypatch.setattr(holding_out, "_MOST", 100)
    recipe = recipe_of(tmp_path, name)
    for source in (source for source in recipe["sources"] if "paths" in source):
        source |= {"validation": 0.5, "validation_by": "prompt"}
    trained = set(read_texts(prebake.stream(recipe, tmp_path / "cache", workers=1)))
    held_out = set(read_texts(prebake.stream(recipe, tmp_path / "cache", split="validation", workers=1)))
    assert len(held_out) > 8 and trained == {*TEXTS, "Other."} - held_out


def test_a_small_source_is_read_first_beside_a_large_one(tmp_path, monkeypatch):
    recipe = recipe_of(tmp_path, "other share")
    monkeypatch.setattr(holding_out, "_LITTLE", 0)
    monkeypatch.setattr(holding_out, "_MOST", (tmp_path / "b.jsonl").stat().st_size)
    trained = check_trained(prebake.prepare(recipe, tmp_path / "out", workers=1))
    assert read_texts(prebake.stream(recipe, tmp_path / "cache", workers=1)) == trained


def test_a_late_record_of_several_documents_stops_a_stream(tmp_path):
    recipe = {"tokenizer": GPT2, "packing": "none", "sources": in_twos(tmp_path, alone=TEXTS)}
    check_trained(prebake.prepare(recipe, tmp_path / "out", workers=1))
    for rows in (prebake.follow(tmp_path / "out"), prebake.stream(recipe, tmp_path / "cache", workers=1)):
        with pytest.raises(prebake.UsageError, match=r"several documents.*\n.*validation_by"):
            next(iter(rows))
    recipe["sources"][0]["validation_by"] = "text"
    held_out = set(read_texts(prebake.stream(recipe, tmp_path / "next", split="validation", workers=1)))
    trained = set(read_texts(prebake.stream(recipe, tmp_path / "next", workers=1)))
    assert held_out and trained == {*TEXTS, "Other."} - held_out


def with_a_late_record(tmp_path):
    """A recipe and its texts. Only the last records give several documents, which repeat the first texts."""
    texts = [f"Tide {number} is out." for number in range(1500)]
    late = [f"Late {number}.|{text}" for number, text in enumerate(texts[:60])]
    source = {"paths": [write_jsonl(tmp_path / "c.jsonl", texts + late)], "validation": 0.3, "transform": split_up}
    rows = {"packing": "none", "seq_len": 16, "shuffle": False, "shuffle_window": 2000}
    return {"tokenizer": GPT2, "unit_size": 2000, "sources": [source], **rows}, {*"|".join(texts + late).split("|")}


def test_what_a_stream_trained_before_it_stopped_is_not_held_out_by_the_dataset(tmp_path):
    recipe, everything = with_a_late_record(tmp_path)
    data = prebake.prepare(recipe, tmp_path / "out", workers=1)
    held_out, trained = texts_of(data.documents(split="validation")), texts_of(data.documents())
    assert {*held_out} == everything - {*trained}
    assert read_texts(data.rows("validation")) == held_out
    assert data.info()["validation"]["documents"] == len(held_out)
    assert 5 < data.info()["sources"]["data"]["skips"]["held out, but matches a train document"] < 30

    for rows in (prebake.follow(tmp_path / "out"), prebake.stream(recipe, tmp_path / "cache", workers=1)):
        early = []
        with pytest.raises(prebake.UsageError, match="several documents"):
            early.extend(rows)
        assert len(early) > 100 and {*read_texts(early)}.isdisjoint(held_out)

        stopped, resumed = prebake.Batches(rows, 1), prebake.Batches(data.rows(), 1)
        assert len(list(islice(stopped, 100))) == 100
        resumed.load_state_dict(stopped.state_dict())
        rest = [{"input_ids": batch["input_ids"][0]} for batch in islice(resumed, len(trained) - 100)]
        assert read_texts(early[:100] + rest) == trained


def test_a_validation_stream_stops_at_a_late_record_too(tmp_path):
    recipe, _ = with_a_late_record(tmp_path)
    with pytest.raises(prebake.UsageError, match="several documents"):
        list(prebake.stream({**recipe, "unit_size": 4000}, tmp_path / "cache", split="validation", workers=1))


@pytest.mark.parametrize("dedupe", [None, "exact"])
def test_a_borrower_still_trains_what_left_the_validation_split(tmp_path, dedupe):
    recipe, everything = with_a_late_record(tmp_path)
    held_out = texts_of(prebake.prepare(recipe, tmp_path / "lender", workers=1).documents(split="validation"))
    sources = [{"name": "lent", "prepared": tmp_path / "lender"}]
    data = prebake.prepare({"sources": sources, "dedupe": dedupe}, tmp_path / "out", **QUICK)
    assert texts_of(data.documents(split="validation")) == held_out
    assert {*texts_of(data.documents())} == everything - {*held_out}


def test_a_changed_validation_file_brings_copies_back_without_a_new_train_shard(tmp_path):
    path, dev = write_jsonl(tmp_path / "a.jsonl", TEXTS), write_jsonl(tmp_path / "b.jsonl", TEXTS[:10])
    prebake.prepare(path, tmp_path / "out", validation_paths=[dev], **QUICK)
    write_jsonl(dev, TEXTS[5:20])
    data = prebake.prepare(path, tmp_path / "out", validation_paths=[dev], **QUICK)
    assert ids_of(data.documents()) == gpt2_ids(TEXTS[:5] + TEXTS[20:])
    assert len(list((tmp_path / "out/shards").iterdir())) == 3


def test_two_streams_must_hold_out_the_same(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", TEXTS)
    rows = prebake.stream(path, tmp_path / "cache", **QUICK)
    with pytest.raises(prebake.UsageError, match="Give both calls the same validation"):
        prebake.stream(path, tmp_path / "cache", split="validation", validation=0.2, **QUICK)
    rows = prebake.stream(path, tmp_path / "cache", validation=0.2, packing="none", **QUICK)
    held_out = prebake.stream(path, tmp_path / "cache", split="validation", validation=0.2, packing="none", **QUICK)
    assert sorted(read_texts(rows) + read_texts(held_out)) == sorted(TEXTS)


def test_splits_with_a_suffix_belong_together(tmp_path):
    def splits(*names):
        parts = {name: {"text": [f"This is {name}."]} for name in names}
        return datasets.DatasetDict({name: datasets.Dataset.from_dict(part) for name, part in parts.items()})

    all_four = splits("train_gen", "test_gen", "train_sft", "test_sft")
    for number, (given, split) in enumerate([(splits("test_sft", "train_sft"), None), (all_four, "train_sft")]):
        data = prebake.prepare(given, tmp_path / str(number), split=split, **QUICK)
        assert texts_of(data.documents()) == ["This is train_sft."]
        assert texts_of(data.documents(split="validation")) == ["This is test_sft."]
    with pytest.raises(prebake.UsageError, match="Set split"):
        prebake.prepare(all_four, tmp_path / "unclear", **QUICK)


def test_validation_records_may_come_from_memory(tmp_path):
    records = [{"text": text} for text in TEXTS]
    (csv := tmp_path / "data.txt").write_text("text\n" + "".join(f'"{text}"\n' for text in TEXTS))
    for name, given, settings in (("memory", records, {}), ("file", csv, {"format": "csv"})):
        data = prebake.prepare(given, tmp_path / name, validation_records=iter(records[100:]), **settings, **QUICK)
        assert ids_of(data.documents()) == gpt2_ids(TEXTS[:100])
        assert ids_of(data.documents(split="validation")) == gpt2_ids(TEXTS[100:])
    with pytest.raises(prebake.UsageError, match="Name files in validation_paths"):
        prebake.prepare(records, tmp_path / "wrong", validation_records="dev.jsonl", **QUICK)
