"""Pairs and feedback: their layouts, what is skipped, and how they are stored, counted, shown and exported."""

import json
from itertools import count

import pyarrow.parquet as pq
import pytest

import prebake
from tests.support import GPT2, SMOL, reference, sentences, status_of, write_jsonl

pytestmark = pytest.mark.usefixtures("threaded_builders")

END = "<|endoftext|>"
TEMPLATE = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
TEMPLATE += "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"


def say(role, content):
    return {"role": role, "content": content}


def turn(role, content):
    return f"<|im_start|>{role}\n{content}<|im_end|>\n"


def trained(content):
    return f"<|im_start|>assistant\n⟦{content}<|im_end|>⟧\n"


ASKED = [say("user", "Hi"), say("assistant", "Hello"), say("user", "Tide?")]
LOW, NO = say("assistant", "Low."), say("assistant", "No.")
PROMPT = turn("user", "Hi") + turn("assistant", "Hello") + turn("user", "Tide?")
SHAREGPT = [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Hello"}, {"from": "human", "value": "Tide?"}]
TRANSCRIPT = "\n\nHuman: Hi\n\nAssistant: Hello\n\nHuman: Tide?\n\nAssistant:"
LAYOUTS = {
    "lists": {"prompt": ASKED, "chosen": [LOW], "rejected": [NO]},
    "strings after a list": {"prompt": ASKED, "chosen": "Low.", "rejected": "No."},
    "whole chats": {"chosen": [*ASKED, LOW], "rejected": [*ASKED, NO]},
    "UltraFeedback": {"prompt": "Hi", "chosen": [*ASKED, LOW], "rejected": [*ASKED, NO], "messages": [*ASKED, LOW]},
    "repeated prompt": {"prompt": ASKED, "chosen": [*ASKED, LOW], "rejected": [*ASKED, NO]},
    "JSON in cells": {"prompt": json.dumps(ASKED), "chosen": json.dumps([LOW]), "rejected": json.dumps([NO])},
    "hh-rlhf": {"chosen": f"{TRANSCRIPT} Low.", "rejected": f"{TRANSCRIPT} No."},
    "ShareGPT": {
        "conversations": SHAREGPT,
        "chosen": {"from": "gpt", "value": "Low."},
        "rejected": {"from": "gpt", "value": "No."},
    },
    "Alpaca": {"instruction": "Tide?", "input": "", "history": [["Hi", "Hello"]], "chosen": "Low.", "rejected": NO},
    "chosen_messages": {"chosen_messages": [*ASKED, LOW], "rejected_messages": [*ASKED, NO]},
    "ms-swift": {"messages": [*ASKED, LOW], "rejected_response": "No."},
    "ms-swift, whole": {"messages": [*ASKED, LOW], "rejected_messages": [*ASKED, NO]},
    "OpenAI": {"input": {"messages": ASKED}, "preferred_output": [LOW], "non_preferred_output": [NO]},
}
FEEDBACK = {
    "lists": {"prompt": ASKED, "completion": [LOW], "label": False},
    "messages": {"messages": [*ASKED, LOW], "label": "false"},
    "kto_tag": {"instruction": "Tide?", "history": [["Hi", "Hello"]], "output": "Low.", "kto_tag": 0},
}


@pytest.fixture
def prepare(tmp_path):
    numbers = count()

    def prepare(records, tokenizer=GPT2, **settings):
        number = next(numbers)
        path = write_jsonl(tmp_path / f"{number}.jsonl", records)
        return prebake.prepare([path], tmp_path / f"out-{number}", tokenizer=tokenizer, workers=1, **settings)

    return prepare


def of_each(tmp_path, layouts, **settings):
    """One source for each layout."""
    paths = {name: write_jsonl(tmp_path / f"{n}.jsonl", [layouts[name]]) for n, name in enumerate(layouts)}
    recipe = {"sources": [{"name": name, "paths": [path], **settings.get(name, {})} for name, path in paths.items()]}
    data = prebake.prepare(recipe, tmp_path / "out", tokenizer=SMOL, chat_template=TEMPLATE, workers=1)
    return {document.source: document for document in data.documents()}


def texts(data):
    return [(str(pair.chosen), str(pair.rejected)) for pair in data.documents()]


def pair(prompt, chosen, rejected, **more):
    return {"prompt": prompt, "chosen": chosen, "rejected": rejected, **more}


def test_every_layout_gives_the_same_pair(tmp_path):
    found = of_each(tmp_path, LAYOUTS)
    expected = (PROMPT + trained("Low."), PROMPT + trained("No."))
    assert {name: (str(one.chosen), str(one.rejected)) for name, one in found.items()} == dict.fromkeys(
        LAYOUTS, expected
    )
    assert found["OpenAI"].rejected.input_ids.tolist() == reference(SMOL).encode(PROMPT + turn("assistant", "No.")).ids


def test_every_layout_gives_the_same_feedback(tmp_path):
    found = {name: (str(one), one.label, one.chosen) for name, one in of_each(tmp_path, FEEDBACK).items()}
    assert found == dict.fromkeys(FEEDBACK, (f"labelled false: {PROMPT}" + trained("Low."), False, None))


def test_naming_one_side_fine_tunes_on_it(tmp_path):
    named = {
        "lists": {"prompt": "prompt", "completion": "chosen"},
        "UltraFeedback": {"prompt": "prompt", "completion": "chosen"},
        "ShareGPT": {"prompt": "conversations", "completion": "chosen"},
        "OpenAI": {"prompt": "input", "completion": "preferred_output"},
        "ms-swift": {"messages": "messages", "train_on": "last_reply"},
    }
    found = of_each(tmp_path, {name: LAYOUTS[name] for name in named}, **named)
    assert {name: (str(one), one.chosen) for name, one in found.items()} == dict.fromkeys(
        named, (PROMPT + trained("Low."), None)
    )
    assert status_of("verify", tmp_path / "out", "--retokenize", "--workers", "1") == 0


def test_a_question_or_a_system_prompt_makes_a_chat_and_plain_strings_are_warned_of(prepare):
    orca = {"system": "Be brief.", "question": "Tide?", "chosen": "Low.", "rejected": "No."}
    assert texts(prepare([orca], SMOL))[0][1] == turn("system", "Be brief.") + turn("user", "Tide?") + trained("No.")
    plain = prepare([pair("Tide?", " Low.", " No.")], SMOL)
    assert texts(plain) == [("Tide?⟦ Low.<|im_end|>⟧", "Tide?⟦ No.<|im_end|>⟧")]
    assert "--chat-template default" in " ".join(plain.info()["warnings"])


def test_an_implicit_prompt_ends_at_a_turn_or_between_words(prepare):
    sides = [
        (f"{TRANSCRIPT} I can help", f"{TRANSCRIPT} I cannot"),
        ("Well, I can help", "Well, I cannot"),
        ("Yes", "No"),
    ]
    data = prepare([{"chosen": chosen, "rejected": rejected} for chosen, rejected in sides])
    assert texts(data) == [
        (f"{TRANSCRIPT}⟦ I can help{END}⟧", f"{TRANSCRIPT}⟦ I cannot{END}⟧"),
        (f"Well, I⟦ can help{END}⟧", f"Well, I⟦ cannot{END}⟧"),
        (f"⟦Yes{END}⟧", f"⟦No{END}⟧"),
    ]


def test_both_sides_follow_the_same_ids_where_one_merges_with_the_prompt(prepare):
    assert texts(prepare([pair("I like foot", "ball", " rubs")])) == [
        (f"I like⟦ football{END}⟧", f"I like⟦ foot rubs{END}⟧")
    ]


def test_sides_of_several_turns_train_their_replies_and_other_prompts_are_warned_of(prepare):
    longer = [LOW, say("user", "Sure?"), say("assistant", "Yes.")]
    records = [
        {"chosen": ASKED + longer, "rejected": [*ASKED, NO]},
        {"chosen": [ASKED[0], LOW], "rejected": [ASKED[2], NO]},
    ]
    data = prepare(records, SMOL, chat_template=TEMPLATE)
    assert texts(data)[0][0] == PROMPT + trained("Low.") + turn("user", "Sure?") + trained("Yes.")
    assert texts(data)[1] == (turn("user", "Hi") + trained("Low."), turn("user", "Tide?") + trained("No."))
    assert "differ before their replies (once)" in " ".join(data.info()["warnings"])


def test_a_pair_is_skipped_and_cut_as_one(prepare):
    records = [
        pair("A", " a", ""),
        pair("B", " same", " same"),
        pair("C", " one two three four five", " one two three four six"),
        pair("D d d d d", " yes", " no"),
        pair("E", " one two three four five", " no"),
        pair("F", " yes", " x" * 30),
        pair("G", " yes", " no", margin="wide"),
        {"prompt": "H", "chosen": " alone"},
    ]
    data = prepare(records, truncate=4, max_tokens=20, on_error="skip")
    assert texts(data) == [("E⟦ one two three⟧", f"E⟦ no{END}⟧")]
    skips = data.info()["sources"]["data"]["skips"]
    assert sum(skips.values()) == 7
    assert (skips["equal sides"], skips["equal sides in the first 4 tokens"], skips["bad record"]) == (1, 1, 2)

    whole = prepare(records[2:5], overlong="cut")
    [row] = whole.rows(seq_len=4)
    assert row["seq_lengths"].tolist() == [4, 3]
    assert row["position_ids"].tolist() == [0, 1, 2, 3, 0, 1, 2]
    assert reference(GPT2).decode(row["labels"][row["labels"] >= 0].tolist(), False) == f" one two three no{END}"
    info = whole.info(seq_len=4)
    assert (info["cut_documents"], info["dropped_documents"], info["split_documents"], info["padding"]) == (1, 2, 0, 0)
    assert info["equal_pairs"] == info["sources"]["data"]["equal_pairs"] == 1
    assert any("1 pairs whose sides are equal in their first 4 tokens" in warning for warning in info["warnings"])
    assert "equal_pairs" not in whole.info()
    assert whole.info(seq_len=4, overlong="drop")["rows"] == 0
    with pytest.raises(prebake.DataError, match=r"were dropped\. Raise seq_len\.$"):  # pairs refuse overlong: split
        whole.rows(seq_len=4, overlong="drop")
    with pytest.raises(prebake.DataError, match=r"line 1.*7 tokens"):
        whole.rows(seq_len=4, overlong="error")
    with pytest.raises(prebake.UsageError, match="row of its own"):
        whole.rows(packing="concat")
    with pytest.raises(prebake.UsageError, match=r"\nSet overlong to auto, cut or drop\.$"):
        whole.rows(overlong="slide")


def test_an_empty_question_is_kept_with_a_warning(tmp_path):
    empty = {
        "text": pair(" ", "Low.", "No."),
        "null": pair(None, "Low.", "No."),
        "text before chats": pair("", [LOW], [NO]),
        "last turn": pair([*ASKED[:2], say("user", "")], [LOW], [NO]),
        "both chats": {"chosen": [say("user", " "), LOW], "rejected": [say("user", " "), NO]},
        "instruction": {"instruction": "", "input": "", "chosen": "Low.", "rejected": "No."},
    }
    asked = {**LAYOUTS, "input alone": {"instruction": "", "input": "Tide?", "chosen": "Low.", "rejected": "No."}}
    assert of_each(tmp_path, empty | asked).keys() == (empty | asked).keys()
    warnings = prebake.open(tmp_path / "out").info()["warnings"]
    assert [warning.split('"')[1] for warning in warnings if "empty question" in warning] == list(empty)


def test_a_lone_pair_whose_prompts_differ_leaves_a_dataset_that_opens(tmp_path):
    of_each(tmp_path, {"data": {"chosen": [say("user", "Tide?"), LOW], "rejected": [say("user", "Wind?"), NO]}})
    assert any("differ before their replies (once)" in one for one in prebake.open(tmp_path / "out").info()["warnings"])


def test_what_no_trainer_takes_is_refused(tmp_path, prepare):
    with pytest.raises(prebake.UsageError, match="No trainer takes both"):
        of_each(tmp_path, {"pairs": LAYOUTS["lists"], "chats": {"messages": [*ASKED, LOW]}})
    with pytest.raises(prebake.UsageError, match="train_on"):
        prepare([pair("A", " a", " b")], train_on="everything")
    with pytest.raises(prebake.DataError, match="--chosen and --rejected"):
        prepare([{"prompt": "A", "good": " a", "rejected": " b"}])
    with pytest.raises(prebake.DataError, match="images"):
        prepare([pair("A", " a", " b", images=["a.png"])])
    assert (
        len(
            prepare(
                [{"q": "A", "good": " a", "bad": " b"}], prompt="Q: {{ q }}", chosen="good", rejected="bad"
            ).documents()
        )
        == 1
    )


def test_a_label_of_0_or_1_is_feedback_on_request(prepare):
    records = [{"prompt": "A", "completion": " a", "label": n} for n in (1, 0, 2)]
    with pytest.raises(prebake.DataError, match=r"(?s)line 2.*--kind feedback.*--ignore label"):
        prepare(records)
    assert [one.label for one in prepare(records, ignore="label").documents()] == [None] * 3
    data = prepare(records, kind="feedback", on_error="skip")
    assert (
        [one.label for one in data.documents()]
        == [bool(row["label"]) for row in data.rows(shuffle=False)]
        == [True, False]
    )
    assert data.info()["sources"]["data"]["labelled_true"] == 0.5


RECORDS = [
    pair(
        f"Question {number % 20}: ",
        "It is " + text * (number % 10 > 0),
        "1" + "\n" * 5,
        margin=number / 2 or None,
        n=number,
    )
    for number, text in enumerate(sentences(100, longest=20))
]
SETTINGS = {"tokenizer": GPT2, "validation": 0.3, "unit_size": 3000, "id": "n", "workers": 1}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pairs")
    prebake.prepare([write_jsonl(folder / "pairs.jsonl", RECORDS)], folder / "out", **SETTINGS)
    return folder


def ids(record, side):
    return reference(GPT2).encode(record["prompt"] + record[side] + END).ids


def records_of(documents):
    return [RECORDS[one.origin.line - 1] for one in documents]


def test_pairs_of_one_prompt_share_a_split(folder):
    data = prebake.open(folder / "out")
    train, held_out = ({r["prompt"] for r in records_of(data.documents(split=s))} for s in ("train", "validation"))
    assert train and held_out and not train & held_out
    assert [one.margin for one in data.documents()] == [record["margin"] for record in records_of(data.documents())]
    assert status_of("verify", folder / "out", "--retokenize", "--workers", "1") == 0


def test_prepared_and_streamed_rows_hold_each_pair_with_its_origin(folder):
    data = prebake.open(folder / "out")
    for rows in (data.rows(), prebake.stream([folder / "pairs.jsonl"], folder / "cache", **SETTINGS)):
        lines = []
        for index, row in enumerate(rows):
            first, second = rows.origins(index)
            record = RECORDS[first.id]
            assert first == second
            assert row["input_ids"].tolist() == ids(record, "chosen") + ids(record, "rejected")
            assert row["margin"] == (record["margin"] or 0)
            lines.append(first.id + 1)
        assert sorted(lines) == [one.origin.line for one in data.documents()]
        assert (rows.info()["padding"], rows.info()["sources"]["data"]["chosen_longer"]) == (0, 0.9)


def test_the_loader_gives_the_chosen_sides_and_then_the_rejected(folder):
    rows = prebake.open(folder / "out").rows("validation")
    batches = list(prebake.torch.Loader(rows, 2 * len(rows) + 2, rank=0, world_size=2, prefetch=0))
    [batch], real = batches, -(-len(rows) // 2)
    records = [RECORDS[rows.origins(index)[0].line - 1] for index in range(real)]
    chosen, rejected = batch["input_ids"].chunk(2)
    for side, sequences, lengths in zip(
        ("chosen", "rejected"), (chosen, rejected), batch.lengths.chunk(2), strict=True
    ):
        assert [row[:n].tolist() for row, n in zip(sequences[:real], lengths, strict=False)] == [
            ids(r, side) for r in records
        ]
    assert batch.margin.tolist() == [r["margin"] or 0 for r in records] + [0] * (len(chosen) - real)
    assert int((batch["labels"] != -100).sum()) == batch.trained_tokens
    collated = prebake.torch.Collator(rows, flatten=True)(rows[:2])
    sides = [ids(record, side) for side in ("chosen", "rejected") for record in records[:2]]
    assert collated["input_ids"].tolist() == [[token for side in sides for token in side]]
    assert collated["cu_seq_lens_q"].diff().tolist() == list(map(len, sides))


def test_show_info_and_the_report_give_both_sides(folder, capsys):
    out = str(folder / "out")
    for source in (
        [out, "-n", "1"],
        [out, "--row", "3"],
        [str(folder / "pairs.jsonl"), "--tokenizer", GPT2, "-n", "1"],
    ):
        assert status_of("show", *source, "--json") == 0
        chosen, rejected = json.loads(capsys.readouterr().out)
        record = RECORDS[chosen["origin"]["line"] - 1]
        assert [(side["side"], side["input_ids"], side["margin"]) for side in (chosen, rejected)] == [
            (side, ids(record, side), record["margin"]) for side in ("chosen", "rejected")
        ]
    assert status_of("show", out) == status_of("info", out) == status_of("report", out, "-o", folder / "r.html") == 0
    said, page = capsys.readouterr(), (folder / "r.html").read_text()
    assert said.out.count(", rejected: ") == 3
    assert "the longer one in 90.0%" in said.out
    assert "the longer one in 90" in page
    assert "longer reply in 90%" in said.err
    assert page.count("rejected · ") == 3


@pytest.mark.parametrize("flags", [[], ["--no-shuffle"]])
def test_the_export_carries_both_sides_and_the_margin(folder, tmp_path, flags):
    assert status_of("export", folder / "out", "--to", "parquet", "-o", tmp_path / "p", *flags) == 0
    table, records = pq.read_table(tmp_path / "p").to_pydict(), records_of(prebake.open(folder / "out").documents())
    for side in ("chosen", "rejected"):
        assert table[f"{side}_input_ids"] == [ids(record, side) for record in records]
        assert all(labels[:3] == [-100] * 3 and labels[-1] == 50256 for labels in table[f"{side}_labels"])
    assert table["margin"] == [record["margin"] or 0 for record in records]
    assert status_of("export", folder / "out", "--to", "mds", "-o", tmp_path / "m") == 2


def test_a_run_with_another_seq_len_repeats_no_pair_and_loses_none(folder):
    data = prebake.open(folder / "out")
    before = prebake.torch.Loader(data.rows(seq_len=12, overlong="cut"), 4, prefetch=0)
    seen = [margin for _, batch in zip(range(5), before, strict=False) for margin in batch.margin.tolist()]
    after = prebake.torch.Loader(data.rows(seq_len=256), 1, prefetch=0)
    after.load_state_dict(before.state_dict(), allow_changes=True)
    seen += [batch.margin.item() for batch in after]
    assert sorted(seen) == sorted(one.margin or 0 for one in data.documents())


def test_a_repeated_pair_is_dropped_whole_and_pairs_can_be_borrowed(prepare, folder, tmp_path):
    data = prepare([pair("A", " a", " b"), pair("A", " a", " c"), pair("A", " a", " b")], dedupe="exact")
    assert [reference(GPT2).decode(row["input_ids"].tolist()) for row in data.rows(shuffle=False)] == [
        "A aA b",
        "A aA c",
    ]
    recipe = {"tokenizer": GPT2, "sources": [{"prepared": str(folder / "out")}]}
    borrowed, own = (
        one.rows(shuffle=False) for one in (prebake.prepare(recipe, tmp_path / "b"), prebake.open(folder / "out"))
    )
    assert [row["margin"] for row in borrowed] == [row["margin"] for row in own]
