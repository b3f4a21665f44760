import json
import random
from itertools import islice

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import prebake
from prebake.api import load_recipe
from prebake.dedupe import contamination
from prebake.dedupe.contamination import ItemIndex
from tests.support import GPT2, SMOL, dataset_files, gpt2_ids, ids_of, sentences, status_of, write_jsonl

pytestmark = pytest.mark.usefixtures("threaded_builders")

QUESTION = "Naomi's café sold 1,250 pastries in April, and half as many in May. How many did the café sell altogether?"
SHORT = "Name the longest river that flows through the whole of Portugal."
CHINESE = "小明有五个苹果，他吃了两个以后又买了三个，现在他一共有多少个苹果？"
SMALL = {"tokenizer": GPT2, "unit_size": "4kB", "packing": "none", "workers": 1}


@pytest.mark.parametrize(
    ("text", "item"),
    [
        (f"Exercise 4. {QUESTION} Answer: 1875", 0),
        (QUESTION.upper().replace(" ", "\n  "), 0),
        ("naomis cafe sold 1250 pastries in april and half as many in may", 0),
        ("…ＳＯＬＤ 1 250 pastries—in April,and half-as-many in May; how many did", 0),
        (f"Quiz: {SHORT.lower()}", 1),
        (f"题目 {CHINESE[3:22].replace('，', ' ')}", 2),
        (json.dumps(json.dumps(QUESTION.replace(" ", "\n\t"))), 0),
        (json.dumps(CHINESE), 2),
        ("sold 1,250 pastries in April, and half as many in June. How many did the café sell altogether?", None),
        ("Name the longest river that flows through the whole of Spain.", None),
        ("What is 2 + 2? Yes. 1 2 3 4 5 6 7 8 9 10 11 12 13 14", None),
    ],
)
def test_only_the_words_count(text, item):
    index = ItemIndex([QUESTION, SHORT, CHINESE, "What is 2 + 2?", "Yes", "1 2 3 4 5 6 7 8 9 10 11 12 13 14", ""])
    assert index.unused == [3, 4, 5, 6]
    assert index.search(["Something before.", text]) == ({} if item is None else {1: item})


def test_the_frame_of_a_test_is_no_item():
    frame = "The following are multiple choice questions with answers about the natural history of the oceans. "
    index = ItemIndex([f"{frame}Which animal is number {number} of all?" for number in range(100, 130)])
    assert index.search([frame + "Which plant?", f"{frame}Which animal is number 117 of all?"]) == {1: 17}


PHRASES = st.lists(st.lists(st.sampled_from(["alpha", "brine"]), max_size=22), min_size=1, max_size=4)


@settings(max_examples=40)
@given(PHRASES, PHRASES, st.integers(8, 200))
def test_the_search_equals_one_over_sets_of_words(items, others, block):
    documents = [*others, *(other[:3] + item[1:] for other in others for item in items)]
    runs = [" ".join(item[n : n + 13]) for item in items if len(item) >= 8 for n in range(max(1, len(item) - 12))]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(contamination, "_BLOCK", block)
        found = ItemIndex(list(map(" ".join, items))).search(list(map(" ".join, documents)))
    assert sorted(found) == [n for n, words in enumerate(documents) if any(run in " ".join(words) for run in runs)]


@pytest.fixture
def recipe(tmp_path):
    """With the texts that hold no item."""
    texts = sentences(150, longest=12)
    clean = list(texts)
    for place, text in ((7, QUESTION.lower()), (90, f"See: {SHORT}"), (91, QUESTION)):
        texts.insert(place, text)
    write_jsonl(tmp_path / "train.jsonl", texts)
    write_jsonl(tmp_path / "math.jsonl", [{"question": "Why?", "answer": 1}, {"question": QUESTION, "answer": 2}])
    write_jsonl(tmp_path / "chat.jsonl", [{"messages": [{"role": "user", "content": SHORT}]}])
    (tmp_path / "other.csv").write_text(f"id,ask\n1,{CHINESE}\n")
    sets = "[math.jsonl, chat.jsonl, {name: zh, paths: [other.csv], text: ask}]"
    (tmp_path / "r.yaml").write_text(f"{{decontaminate: {sets}, sources: [{{paths: [train.jsonl]}}]}}")
    return tmp_path / "r.yaml", clean


def test_documents_that_hold_an_item_go_and_nothing_is_tokenized_again(recipe, tmp_path, capsys):
    (path, clean), out = recipe, tmp_path / "out"
    prebake.prepare(path, out, decontaminate=[], **SMALL)
    before = dataset_files(out / "companions"), [p.stat().st_ino for p in sorted(out.glob("companions/*"))]
    data = prebake.prepare(path, out, **SMALL)
    assert (dataset_files(out / "companions"), [p.stat().st_ino for p in sorted(out.glob("companions/*"))]) == before
    assert ids_of(data.documents()) == gpt2_ids(clean)
    assert data.info()["sources"]["data"]["skips"] == {
        "holds an item of math.jsonl": 2,
        "holds an item of chat.jsonl": 1,
    }
    said = capsys.readouterr().err
    assert '"math.jsonl": 2 items, of which 1 is too short' in said and '"zh": 1 item; no train document' in said
    assert status_of("show", out, "--dropped", "--json") == 0
    drops = [(drop["origin"]["line"], drop["match"]["origin"]) for drop in json.loads(capsys.readouterr().out)]
    assert drops == [(8, "math.jsonl, line 2"), (91, "chat.jsonl, line 1"), (92, "math.jsonl, line 2")]

    write_jsonl(tmp_path / "math.jsonl", [{"question": "Why so?"}])
    assert len(prebake.prepare(path, out, **SMALL).documents()) == len(clean) + 2


def test_a_stream_and_a_follower_decontaminate(recipe, tmp_path):
    path, clean = recipe
    streamed = prebake.stream(path, tmp_path / "cache", **SMALL)
    rows = [row["input_ids"].tolist() for row in streamed]
    assert sorted(rows) == sorted(gpt2_ids(clean))
    assert streamed.info()["sources"]["data"]["skips"]["holds an item of math.jsonl"] == 2
    prebake.prepare(path, tmp_path / "out", **SMALL)
    assert [row["input_ids"].tolist() for row in prebake.follow(tmp_path / "out")] == rows


def test_mistakes_are_named(tmp_path):
    rng = random.Random(0)
    path = write_jsonl(tmp_path / "d.jsonl", [" ".join(f"w{rng.random()}" for _ in range(20)) for _ in range(5)])
    odd = write_jsonl(tmp_path / "odd.jsonl", [{"ask": "Why?"}])
    for sets, message in (
        (odd, "odd.jsonl, line 1: cannot tell which column"),
        (path, "Every train document is dropped"),
    ):
        with pytest.raises(prebake.DataError, match=message):
            prebake.prepare(path, tmp_path / "out", decontaminate=sets, **SMALL)


def test_test_sets_with_one_file_name_are_counted_apart(tmp_path):
    texts = [" ".join(f"word{n}x{k}" for k in range(20)) for n in range(4)]
    for name, own in (("math", texts[:1]), ("code", texts[1:3])):
        (tmp_path / name).mkdir()
        write_jsonl(tmp_path / name / "test.jsonl", own)
    sets = [tmp_path / "math/test.jsonl", tmp_path / "code/test.jsonl"]
    data = prebake.prepare(write_jsonl(tmp_path / "d.jsonl", texts), tmp_path / "out", decontaminate=sets, **SMALL)
    skips = {"holds an item of math/test.jsonl": 1, "holds an item of code/test.jsonl": 2}
    assert data.info()["sources"]["data"]["skips"] == skips

    sets = [{"dataset": "a/b", "config": "x"}, {"dataset": "a/b", "config": "y"}, {"dataset": "a/c"}]
    recipe = load_recipe([str(tmp_path / "d.jsonl")], {"tokenizer": GPT2, "decontaminate": sets})
    assert [test_set.name for test_set in recipe.decontaminate] == ["a/b x", "a/b y", "a/c"]


def test_records_are_no_test_set(tmp_path):
    for sets in (iter([{"question": "Why?"}]), [{"records": [{"question": "Why?"}]}]):
        with pytest.raises(prebake.UsageError, match="to a file"):
            prebake.prepare(tmp_path / "d.jsonl", tmp_path / "out", decontaminate=sets, **SMALL)


def test_showing_a_recipe_says_that_nothing_is_dropped_yet(recipe, capsys, caplog):
    assert status_of("show", recipe[0], "--tokenizer", GPT2, "-n", "1") == 0
    assert "shown before dedupe and decontaminate" in capsys.readouterr().err + caplog.text


@pytest.mark.parametrize("way", ["stream", "follow"])
def test_a_test_set_that_is_added_midway_is_no_longer_trained_and_nothing_repeats(tmp_path, way):
    texts = [f"Item {n}: " + " ".join(f"w{n}x{word}" for word in range(20)) for n in range(200)]
    train, test = write_jsonl(tmp_path / "train.jsonl", texts), write_jsonl(tmp_path / "test.jsonl", texts[::5])

    def batches(test_sets):
        settings = SMALL | {"decontaminate": test_sets, "unit_size": "2kB", "shuffle_window": "8kB"}
        if way == "stream":
            return prebake.torch.Loader(prebake.stream(train, tmp_path / "out", **settings), 1, flatten=True)
        prebake.prepare(train, tmp_path / "out", **settings)
        return prebake.torch.Loader(prebake.follow(tmp_path / "out"), 1, flatten=True)

    plain = batches([])
    seen = [batch["input_ids"][0].tolist() for batch in islice(plain, 70)]
    screened = batches([test])
    with pytest.raises(prebake.UsageError, match=r"(?s)not the same.*allow_changes=True"):
        screened.load_state_dict(plain.state_dict())
    screened.load_state_dict(plain.state_dict(), allow_changes=True)
    wanted = gpt2_ids([text for text in texts if text not in texts[::5]])
    assert sorted(batch["input_ids"][0].tolist() for batch in screened) == sorted(i for i in wanted if i not in seen)


def chat(*turns):
    return {"messages": [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(turns)]}


@pytest.fixture
def kept(tmp_path):
    """The numbers of the records that stay."""

    def call(records, items, **settings):
        train, test = write_jsonl(tmp_path / "train.jsonl", records), write_jsonl(tmp_path / "test.jsonl", items)
        data = prebake.prepare(train, tmp_path / "out", decontaminate=[test], **SMALL | settings)
        return [document.origin.line - 1 for document in data.documents()]

    return call


@pytest.mark.parametrize("train_on", ["replies", "everything"])
@pytest.mark.parametrize(
    "marks", [None, ("[INST] ", " [/INST] "), ("USER: ", " ASSISTANT: "), ("### Instruction:\n", "\n\n### Response:\n")]
)
def test_a_short_item_is_found_as_a_whole_turn(kept, marks, train_on):
    template = marks and (
        "{% for m in messages %}{% if m.role == 'user' %}"
        + marks[0]
        + "{{ m.content }}"
        + marks[1]
        + "{% else %}{{ m.content + eos_token }}{% endif %}{% endfor %}"
    )
    items = [{"question": text} for text in ("Who wrote Hamlet?", "What is 12 + 3?", "Yes")]
    chats = [chat("who wrote hamlet", "He did."), chat("Hi", "Hello", "What is 12+3?", "15")]
    chats += [chat("Who wrote Hamlet in Danish?", "Nobody."), chat("What is 12 * 3?", "36"), chat("Yes", "Yes")]
    assert kept(chats, items, tokenizer=SMOL, chat_template=template, train_on=train_on) == [2, 3, 4]


def test_a_short_item_is_found_as_a_whole_text_or_prompt(kept):
    items = [{"question": "Who wrote Hamlet?"}]
    assert kept(["Who wrote Hamlet?", "Ask who wrote Hamlet."], items) == [1]
    assert kept([{"prompt": f"Who wrote {play}?", "completion": " He."} for play in ("Hamlet", "Lear")], items) == [1]


@pytest.mark.parametrize("others", [1, 20])
def test_an_instruction_that_items_share_is_not_the_item(kept, others):
    task = "Read the following question with care, and then give the answer as a single number with nothing else."
    inputs = [QUESTION, "Six sevens?", *sentences(others)]
    texts = [f"{task} Naomi has how many?", QUESTION, f"{task}\nSix sevens?", task]
    assert kept(texts, [{"instruction": task, "input": text} for text in inputs]) == [0, 3]


def test_each_column_of_an_item_is_found_alone(kept):
    assert kept([f"Quiz: {SHORT} Tagus.", QUESTION, "Other."], [{"instruction": SHORT, "input": QUESTION}]) == [2]


@pytest.mark.parametrize(
    "items",
    [
        [{"question": word, "ask": QUESTION} for word in ("a1", "", "b2")],
        [{"prompt": SHORT, "ask": QUESTION + "?" * n} for n in range(11)],
    ],
)
def test_a_test_set_of_which_nothing_can_be_looked_for_is_refused(kept, tmp_path, items):
    with pytest.raises(prebake.DataError, match=r'(?s)Nothing .*"test.jsonl".*text: COLUMN'):
        kept([QUESTION, "Other."], items)
    named = [{"paths": [tmp_path / "test.jsonl"], "text": "ask"}]
    data = prebake.prepare(tmp_path / "train.jsonl", tmp_path / "out", decontaminate=named, **SMALL)
    assert ids_of(data.documents()) == gpt2_ids(["Other."])


def test_an_item_is_found_wherever_a_long_document_is_cut(kept, monkeypatch):
    monkeypatch.setattr("prebake.dedupe.screen._DECODED", 7)
    assert kept([*("a " * n + CHINESE for n in range(8)), "Other."], [{"question": CHINESE}]) == [8]
