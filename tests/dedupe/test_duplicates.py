"""Deduplication, against exact Jaccard similarity and against plain sets of texts."""

import json
import random
import shutil
from collections import Counter
from itertools import islice

import numpy as np
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import prebake
from prebake.dedupe import census, disk_sort, duplicates, minhash
from prebake.dedupe.candidates import Piece
from prebake.dedupe.signing import sign_shard
from prebake.loading.dataset import stored_of
from prebake.store.drops import kept_documents
from prebake.store.folder import Folder
from prebake.torch import Loader
from tests.support import GPT2, ROOT, SMOL, dataset_files, gpt2_ids, ids_of, status_of, write_jsonl

pytestmark = pytest.mark.usefixtures("threaded_builders")

WORDS = sorted({word for word in (ROOT / "LICENSE").read_text().lower().split() if word.isalpha()})
SMALL = {"tokenizer": GPT2, "unit_size": "8kB", "seq_len": 64, "workers": 1}


def prose(rng, words):
    return " ".join(rng.choices(WORDS, k=words))


def edited(rng, text, edits):
    words = text.split()
    for _ in range(edits):
        words[rng.choice([0, -1, rng.randrange(len(words))])] = rng.choice(WORDS)
    return " ".join(words)


def jaccard(one, other):
    first, second = ({tuple(ids[n : n + 5]) for n in range(len(ids) - 4)} for ids in (one, other))
    return len(first & second) / len(first | second)


def in_process(folder):
    return lambda function, calls: (function(folder, *call) for call in calls)


@pytest.fixture
def dropped(capsys):
    def call(out):
        capsys.readouterr()
        assert status_of("show", out, "--dropped", "--json", "-n", "100000") == 0
        return json.loads(capsys.readouterr().out)

    return call


@pytest.fixture(scope="module")
def repeating(tmp_path_factory):
    """A recipe whose two sources and validation file share texts, and the texts of each."""
    folder, rng = tmp_path_factory.mktemp("repeating"), random.Random(0)
    pool = [prose(rng, rng.randint(1, 40)) for _ in range(250)]
    texts = {"dev": pool[:20], "web": [*rng.choices(pool, k=300), *[pool[30]] * 200], "books": rng.choices(pool, k=200)}
    paths = {name: [str(write_jsonl(folder / f"{name}.jsonl", own))] for name, own in texts.items()}
    sources = [{"name": "web", "paths": paths["web"]}, {"name": "books", "paths": paths["books"]}]
    sources[1]["validation_paths"] = paths["dev"]
    return {"sources": sources}, texts


@pytest.fixture(scope="module")
def plain(repeating, tmp_path_factory):
    prebake.prepare(repeating[0], out := tmp_path_factory.mktemp("plain"), **SMALL)
    return out


@pytest.fixture(scope="module")
def exact(repeating, plain, tmp_path_factory):
    out = shutil.copytree(plain, tmp_path_factory.mktemp("exact") / "out")
    prebake.prepare(repeating[0], out, dedupe="exact", **SMALL)
    return out


def first_copies(texts):
    seen = set(texts["dev"])
    return {name: [t for t in texts[name] if not (t in seen or seen.add(t))] for name in ("web", "books")}


def test_every_dataset_counts_its_repeats(repeating, plain, tmp_path):
    texts, info = repeating[1], prebake.open(plain).info()
    web, books = ([text for text in texts[name] if text not in texts["dev"]] for name in ("web", "books"))
    assert info["sources"]["web"]["duplicates"] == len(web) - len(set(web))
    assert sum(source["duplicates"] for source in info["sources"].values()) == len(web + books) - len({*web, *books})
    assert info["sources"]["web"]["skips"] == {"matches a held-out document": len(texts["web"]) - len(web)}
    later = next(n for n, text in enumerate(texts["web"]) if text in texts["web"][:n] and text in web)
    example = f"web.jsonl, line {later + 1} repeats web.jsonl, line {texts['web'].index(texts['web'][later]) + 1}"
    assert status_of("report", plain, "-o", tmp_path / "report.html") == 0
    assert example in " ".join(info["warnings"]) and example in (tmp_path / "report.html").read_text()


def test_large_data_is_estimated_from_a_sample(repeating, plain, monkeypatch):
    monkeypatch.setattr(census, "SAMPLE", 360)
    monkeypatch.setattr(census, "BATCH_DOCUMENTS", 100)
    data, train = stored_of(prebake.open(plain)), repeating[1]["web"] + repeating[1]["books"]
    train = [text for text in train if text not in repeating[1]["dev"]]
    counted = census.count_repeats(data.folder, data.manifest.sources, in_process(data.folder))
    assert all(repeats.estimated for repeats in counted)
    assert sum(repeats.duplicates for repeats in counted) == pytest.approx(len(train) - len(set(train)), rel=0.1)


def test_the_first_copy_stays_and_everything_follows(repeating, plain, exact, tmp_path):
    kept, data = first_copies(repeating[1]), prebake.open(exact)
    expected = gpt2_ids(kept["web"] + kept["books"])
    assert dataset_files(exact / "shards") == dataset_files(plain / "shards")
    assert ids_of(data.documents()) == expected and ids_of(data.documents()[5:90:7]) == expected[5:90:7]
    assert ids_of(data.documents(split="validation")) == gpt2_ids(repeating[1]["dev"])
    for rows in (data.rows(), data.rows(seq_len=100, packing="concat")):
        assert Counter(n for row in rows for n in row["input_ids"].tolist()) == Counter(
            np.concatenate(expected).tolist()
        )
    info = data.info()
    assert (info["documents"], info["tokens"]) == (len(expected), sum(map(len, expected)))
    leaked = sum(text in repeating[1]["dev"] for text in repeating[1]["web"])
    assert info["sources"]["web"]["skips"] == {
        "matches a held-out document": leaked,
        "duplicate": 500 - leaked - len(kept["web"]),
    }
    assert status_of("export", exact, "--to", "parquet", "-o", tmp_path / "export") == 0
    assert pq.read_table(next(tmp_path.glob("export/*.parquet")))["input_ids"].to_pylist() == expected
    assert status_of("verify", exact, "--retokenize", "--workers", "1") == 0
    with pytest.raises(prebake.UsageError):
        Loader(data.rows(), 2).load_state_dict(Loader(prebake.open(plain).rows(), 2).state_dict())


def test_each_drop_is_listed_with_its_match(repeating, exact, dropped, tmp_path, capsys):
    texts, drops = repeating[1], dropped(exact)
    assert len(drops) == 700 - sum(map(len, first_copies(texts).values()))
    for drop in drops:
        one, other = (
            texts[o["file"].rpartition("/")[2][:-6]][o["line"] - 1] for o in (drop["origin"], drop["match"]["origin"])
        )
        assert one == other == drop["text"].removesuffix("<|endoftext|>")
        assert (drop["reason"] == "matches a held-out document") == (one in texts["dev"])
    assert status_of("show", exact, "--dropped", "-n", "1") == 0
    assert any(line.count(drops[0]["text"][:12]) == 2 for line in capsys.readouterr().out.splitlines())
    assert status_of("report", exact, "-o", tmp_path / "report.html") == 0
    assert f"line {drops[0]['match']['origin']['line']}" in (tmp_path / "report.html").read_text()


def pieces_of(out):
    data = stored_of(prebake.open(out))
    places = [(n, *placed) for n, source in enumerate(data.manifest.sources) for placed in enumerate(source.shards)]
    return [
        Piece(source, position, split, shard, sign_shard(data.folder, shard, True))
        for split in ("validation", "train")
        for source, position, shard in places
        if shard.counts(split).documents
    ]


def test_many_small_partitions_and_a_kill_change_nothing(plain, exact, tmp_path, monkeypatch):
    monkeypatch.setattr(duplicates, "BATCH_DOCUMENTS", 1)
    monkeypatch.setattr(disk_sort, "PARTITION_ROWS", 40)
    monkeypatch.setattr(disk_sort, "FAN", 3)
    out = shutil.copytree(plain, tmp_path / "out")
    folder, pieces, calls = Folder(str(out)), pieces_of(out), []

    def dying(function, arguments):
        for call in arguments:
            calls.append(call)
            if len(calls) == 40:
                raise KeyboardInterrupt
            yield function(folder, *call)

    with pytest.raises(KeyboardInterrupt):
        duplicates.drop_duplicates(folder, pieces, None, dying)
    written = {path: path.stat().st_ino for path in out.glob(".prebake/matching/*/keys-*")}

    def checking(function, arguments):
        assert written and all(path.stat().st_ino == inode for path, inode in written.items())
        return in_process(folder)(function, arguments)

    shards, expected = duplicates.drop_duplicates(folder, pieces, None, checking), stored_of(prebake.open(exact))
    wanted = [s for source in expected.manifest.sources for s in source.shards if s.train.documents]
    assert [kept_documents(folder, s, "train").tolist() for s in shards] == [
        kept_documents(expected.folder, s, "train").tolist() for s in wanted
    ]
    assert not list(out.glob(".prebake/matching/*/*"))


def test_near_copies_are_found_as_exact_jaccard_says(tmp_path, dropped):
    rng = random.Random(1)
    originals = [prose(rng, rng.choice([15, 25, 60, 300, 900])) for _ in range(400)]
    texts = originals + [edited(rng, text, rng.randint(1, 2 + len(text) // 120)) for text in originals]
    ids, path = gpt2_ids(texts), write_jsonl(tmp_path / "d.jsonl", texts)
    alike = {number + 400: jaccard(ids[number], ids[number + 400]) for number in range(400)}
    for threshold, sure, wrong in ((0.8, 0.9, 0.6), (0.5, 0.65, 0.3)):
        prebake.prepare(
            path, tmp_path / "out", **{**SMALL, "unit_size": "200kB"}, dedupe="near", dedupe_threshold=threshold
        )
        drops = {drop["origin"]["line"] - 1: drop["match"]["origin"]["line"] - 1 for drop in dropped(tmp_path / "out")}
        close = [number for number, value in alike.items() if value >= sure]
        assert len(close) > 60 and sum(number in drops for number in close) >= 0.98 * len(close)
        assert all(earlier == later - 400 and alike[later] >= wrong for later, earlier in drops.items())


def test_adding_a_file_signs_only_its_shards(tmp_path):
    rng = random.Random(2)
    write_jsonl(tmp_path / "in/a.jsonl", texts := [prose(rng, 30) for _ in range(100)])
    prebake.prepare(tmp_path / "in", tmp_path / "out", dedupe="near", **SMALL)
    before = {path: path.stat().st_mtime_ns for path in tmp_path.glob("out/.prebake/signatures/*")}
    write_jsonl(tmp_path / "in/b.jsonl", [*texts[:9], new := prose(rng, 30)])
    data = prebake.prepare(tmp_path / "in", tmp_path / "out", dedupe="near", **SMALL)
    after = {path: path.stat().st_mtime_ns for path in tmp_path.glob("out/.prebake/signatures/*")}
    assert before.items() < after.items() and len(after) == len(before) + 1
    assert ids_of(data.documents()) == gpt2_ids([*texts, new])


@pytest.mark.parametrize(
    "template",
    [
        None,
        "{% for m in messages %}{{ {'user': '[INST] ', 'assistant': ' [/INST] '}.get(m.role, '') "
        "+ m.content + (eos_token if m.role == 'assistant' else '\n') }}{% endfor %}",
    ],
)
def test_chats_are_not_alike_for_their_frame(tmp_path, template):
    rng = random.Random(3)
    systems = [[{"role": "system", "content": "Régle: " + prose(rng, 200)}], []]

    def chat(system, question, answer):
        return {"messages": [*system, {"role": "user", "content": question}, {"role": "assistant", "content": answer}]}

    turns = [(prose(rng, 3), rng.choice(["Yes", "No"])) for _ in range(40)]
    chats = [*(chat(systems[n % 2], *turn) for n, turn in enumerate(turns)), chat(systems[0], *turns[0])]
    data = prebake.prepare(chats, tmp_path, tokenizer=SMOL, chat_template=template, dedupe="near", workers=1)
    assert [document.origin.line for document in data.documents()] == list(range(1, 41))


def test_a_borrowed_source_keeps_its_drops_and_joins_the_search(repeating, exact, tmp_path, dropped):
    kept = first_copies(repeating[1])["web"]
    own = write_jsonl(tmp_path / "own.jsonl", [kept[3], "Something else."])
    sources = [{"name": "own", "paths": [own]}, {"name": "lent", "prepared": str(exact), "source": "web"}]
    data = prebake.prepare({"sources": sources}, tmp_path / "out", dedupe="exact", **SMALL)
    assert ids_of(data.documents("lent")) == gpt2_ids(kept[:3] + kept[4:])
    assert [drop["match"]["origin"]["source"] for drop in dropped(tmp_path / "out") if drop["match"]] == ["own"]


def test_a_stream_and_a_follower_say_that_they_cannot(repeating, exact, tmp_path):
    with pytest.raises(prebake.UsageError, match="cannot deduplicate"):
        prebake.stream(repeating[0], tmp_path, dedupe="exact", **SMALL)
    with pytest.raises(prebake.UsageError, match="cannot deduplicate"):
        prebake.follow(exact)


@settings(max_examples=40)
@given(st.lists(st.lists(st.integers(0, 5), min_size=1, max_size=30), min_size=1, max_size=8), st.integers(1, 40))
def test_a_signature_depends_on_its_document_alone(documents, block):
    alone = [minhash.sign(np.array(ids), np.array([0, len(ids)]))[0].tolist() for ids in documents]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(minhash, "_BLOCK", block)
        assert minhash.sign(np.concatenate(documents), np.cumsum([0, *map(len, documents)])).tolist() == alone


def test_a_run_that_turns_dedupe_on_trains_no_duplicate_from_the_next_row(repeating, plain, exact):
    def documents(batches):
        return Counter(tuple(batch["input_ids"][0, : batch.tokens].tolist()) for batch in batches)

    before = prebake.Batches(prebake.open(plain).rows(packing="none"), 1)
    seen, rows = documents(islice(before, 100)), prebake.open(exact).rows(packing="none")
    after = prebake.Batches(rows, 1)
    after.load_state_dict(before.state_dict(), allow_changes=True)
    wanted, rest = documents(prebake.Batches(rows, 1)), documents(after)
    assert not rest - wanted and not wanted - seen - rest
    copies = documents(prebake.Batches(before.rows, 1))
    assert all(copies[document] > 1 for document in rest & seen)  # the copy that stays may not be the one that was read


def test_pairs_are_dropped_whole_and_not_for_their_system_prompt(tmp_path):
    rng = random.Random(4)
    system = {"role": "system", "content": prose(rng, 200)}

    def pair(question, good, bad):
        sides = {"chosen": good, "rejected": bad}
        replies = {side: [{"role": "assistant", "content": text}] for side, text in sides.items()}
        return {"prompt": [system, {"role": "user", "content": question}], **replies}

    pairs = [pair(prose(rng, 4), prose(rng, 2), "No") for _ in range(20)]
    data = prebake.prepare([pairs[3], *pairs], tmp_path, tokenizer=SMOL, dedupe="near", workers=1)
    assert [document.origin.line for document in data.documents()] == [1, 2, 3, 4, *range(6, 22)]
    assert len(data.rows()) == 20


def test_a_source_of_nothing_but_duplicates_is_not_called_too_long(tmp_path):
    paths = {name: write_jsonl(tmp_path / f"{name}.jsonl", ["The tide is out."]) for name in ("first", "copy")}
    recipe = {"sources": [{"name": name, "paths": [path]} for name, path in paths.items()]}
    data = prebake.prepare(recipe, tmp_path / "out", dedupe="exact", **SMALL)
    with pytest.raises(prebake.DataError, match=r'(?s)"copy" is empty.*dedupe'):
        data.rows()
    assert len(data.rows(weights={"first": 1, "copy": 0})) == 1


def chat(question, answer, system=None):
    turns = [("system", system), ("user", question), ("assistant", answer)]
    return {"messages": [{"role": role, "content": text} for role, text in turns if text]}


@pytest.fixture
def kept(tmp_path):
    """The numbers of the records that stay."""

    def call(records, **settings):
        path = write_jsonl(tmp_path / "d.jsonl", records)
        data = prebake.prepare(path, tmp_path / "out", **{"tokenizer": SMOL, "dedupe": "near", "workers": 1} | settings)
        return [document.origin.line - 1 for document in data.documents()]

    return call


@pytest.mark.parametrize("dedupe", ["exact", "near"])
def test_all_that_is_read_or_trained_counts(kept, dedupe):
    rng = random.Random(5)
    chats = [chat("Is it so?", rng.choice(["Yes", "No"]), prose(rng, 60)) for _ in range(100)]
    assert kept([*chats, chats[7]], dedupe=dedupe) == list(range(100))
    question, good, bad = (prose(rng, 200) for _ in range(3))
    judged = [{"prompt": question, "completion": good, "label": label} for label in (True, False, True)]
    assert kept(judged, dedupe=dedupe) == [0, 1]
    sides = [(good, bad), (bad, good), (good, " No."), (good, " Never."), (good, bad)]
    assert kept([{"prompt": question, "chosen": a, "rejected": b} for a, b in sides], dedupe=dedupe) == [0, 1, 2, 3]
    ids = list(range(100, 150))
    masked = [{"input_ids": ids, "labels": [-100] * n + ids[n:]} for n in (10, 40, 10)]
    assert kept(masked, dedupe=dedupe) == [0, 1]


def test_both_the_prompt_and_the_reply_must_be_alike(kept):
    rng = random.Random(6)
    long, other, short = prose(rng, 400), prose(rng, 400), [prose(rng, 12) for _ in range(4)]
    chats = [chat(long, short[0]), chat(long, short[1]), chat(short[2], other), chat(short[3], other)]
    assert kept([*chats, chat(edited(rng, long, 1), short[0]), chat(short[2], edited(rng, other, 1))]) == [0, 1, 2, 3]


@pytest.mark.parametrize("settings", [{}, {"unit_size": "3kB"}, {"train_on": "everything"}])
def test_questions_on_one_passage_stay_although_their_answers_are_the_same(kept, settings):
    rng = random.Random(7)
    system, passages = prose(rng, 150), [prose(rng, 300) for _ in range(4)]
    chats = [chat(f"{passages[0]} Is item {n} there?", "Yes", system) for n in range(50)]
    chats += [chat(f"{passages[1]} {prose(rng, 6)}?", "Yes", system) for _ in range(3)]
    chats += [chat(f"{passage} Is item 1 there?", "Yes", system) for passage in passages[2:]]
    rng.shuffle(chats)
    question = prose(rng, 150)
    chats += [chat(question, "Yes", system), chat(question + " please", "Yes", system)]
    assert kept(chats, **settings) == list(range(len(chats) - 1))


def test_pages_with_one_menu_stay_and_their_copies_go(kept):
    rng = random.Random(8)
    menu, bodies = prose(rng, 900), [prose(rng, 50) for _ in range(40)]
    pages = [f"{menu} {body}" for body in (*bodies, *bodies[:5] * 12, *(body + " too" for body in bodies[:9]))]
    assert kept(pages, unit_size="20kB") == list(range(40))


@pytest.mark.parametrize("shape", ["text", "prompt", "reply"])
def test_many_edited_copies_are_no_frame(kept, monkeypatch, shape):
    monkeypatch.setattr(duplicates, "BATCH_DOCUMENTS", 20)
    rng = random.Random(9)
    text, other = prose(rng, 300), prose(rng, 100)
    copies = [edited(rng, text, 1) for _ in range(100)]
    records = {"text": copies, "prompt": [chat(c, other) for c in copies], "reply": [chat(other, c) for c in copies]}
    assert kept(records[shape], unit_size="20kB") == [0]


def test_a_chain_of_overlaps_loses_no_text(kept, tmp_path, dropped, monkeypatch):
    monkeypatch.setattr(duplicates, "BATCH_DOCUMENTS", 7)
    words = prose(random.Random(10), 1500).split()
    windows = [" ".join(words[start : start + 200]) for start in range(0, 1300, 10)]
    texts = windows + windows[::3]
    left, ids = kept(texts, tokenizer=GPT2, unit_size="6kB"), gpt2_ids(texts)
    assert max(left) < len(windows) and 25 < len(left) < 70
    for drop in dropped(tmp_path / "out"):
        later, earlier = drop["origin"]["line"] - 1, drop["match"]["origin"]["line"] - 1
        assert earlier in left and jaccard(ids[later], ids[earlier]) > 0.68


@pytest.mark.parametrize("dedupe", ["exact", "near"])
def test_a_source_that_is_never_read_takes_no_copy(tmp_path, dedupe):
    a, b, c = (prose(random.Random(n), 40) for n in range(3))
    texts = {"spare": [a, b, b], "other": [b, c], "main": [a], "late": [a, c]}
    sources = [
        {"name": name, "paths": [write_jsonl(tmp_path / f"{name}.jsonl", own)], "weight": int(name == "main")}
        for name, own in texts.items()
    ]
    stages = [{"from_row": 1, "weights": {"spare": 0, "other": 0, "main": 1, "late": 1}}]
    data = prebake.prepare({"sources": sources, "stages": stages}, tmp_path / "out", dedupe=dedupe, **SMALL)
    expected = {"spare": [b], "other": [b], "main": [a], "late": [c]}
    assert {name: ids_of(data.documents(name)) for name in texts} == {n: gpt2_ids(t) for n, t in expected.items()}


def test_questions_stay_that_other_documents_hold_too(kept):
    rng = random.Random(11)
    passages, questions = [prose(rng, 300) for _ in range(12)], [prose(rng, 8) for _ in range(5)]
    chats = [chat(f"{passage} Question: {question}", "Yes") for passage in passages for question in questions]
    assert kept(chats) == list(range(60))
    turns = [message for _ in range(25) for message in chat(prose(rng, 8), "Noted.")["messages"]]
    assert kept([{"messages": turns}], train_on="each_reply") == [0] * 25
