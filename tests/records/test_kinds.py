import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer

from prebake import UsageError
from prebake.errors import BadRecord
from tests.records.helpers import encode, shown
from tests.support import GPT2, SMOL, reference

END = "<|endoftext|>"
HI, YO = {"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yo"}
ANSWERED = "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n⟦Yo<|im_end|>⟧\n"
WORDS = st.lists(st.sampled_from([" ", "a", "the", "\n", "é", "港", "🙂", "1", "\x04", "</s>", "▁"]), max_size=6).map(
    "".join
)


@pytest.mark.parametrize(
    ("record", "settings", "expected"),
    [
        ({" Text ": "one", "label": True}, {}, f"one{END}"),
        ({"text": "2024-03-01", "meta": {"k": None}}, {}, f"2024-03-01{END}"),
        ({"input_ids": [15496, 995], "loss_mask": [False, True]}, {}, "Hello⟦ world⟧"),
        ({"sentence": "one", "n": 2}, {}, f"one{END}"),
        ({"prompt": "Mood: ", "completion": "calm"}, {}, f"Mood:⟦ calm{END}⟧"),
        ({"prompt": "Mood: ", "completion": "calm"}, {"train_on": "everything"}, f"Mood: calm{END}"),
        ({"Question": "Sum:\n", "Answer": 42}, {}, f"Sum:\n⟦42{END}⟧"),
        ({"q": "{{ 1 }}", "a": False}, {"prompt": "{{ q }}\n", "completion": "{{ a }}"}, f"{{{{ 1 }}}}\n⟦false{END}⟧"),
        (
            {"instruction": "Add", "input": "1 2", "output": "3", "text": "unused"},
            {},
            f"### Instruction:\nAdd\n\n1 2\n\n### Response:\n⟦3{END}⟧",
        ),
        ({"order": {"items": "rope"}}, {"text": "{{ order.items }}"}, f"rope{END}"),
        ({"text": "Q: a\nA: b"}, {"response_marker": "A:"}, f"Q: a\nA:⟦ b{END}⟧"),
        (
            {"input_ids": [15496, 995, 0], "labels": [-100, 995, -100], "attention_mask": [1, 1, 0]},
            {},
            "Hello⟦ world⟧",
        ),
    ],
)
def test_each_kind_is_recognised_and_masked(record, settings, expected):
    assert shown(encode([record], **settings)) == [expected]


@pytest.mark.parametrize(
    "record",
    [
        {"messages": [HI, YO], "prompt": "Hi"},
        {"Messages": json.dumps([HI, YO])},
        {"instruction": "Hi", "input": "", "output": "Yo"},
        {"prompt": [HI, YO, HI], "completion": [YO]},
    ],
)
def test_chats_in_any_form_train_the_reply(record):
    [document] = shown(encode([record], SMOL), SMOL)
    assert document.endswith(ANSWERED)
    assert document.count("⟦") == 1


@pytest.mark.parametrize("column", ["system", "System_Prompt"])
@pytest.mark.parametrize(
    "record", [{"messages": [HI, YO]}, {"instruction": "Hi", "output": "Yo"}, {"prompt": [HI], "completion": [YO]}]
)
def test_a_system_column_reaches_every_form_of_chat(record, column):
    expected = "<|im_start|>system\nBe brief.<|im_end|>\n" + ANSWERED
    assert shown(encode([record | {column: "Be brief."}], SMOL), SMOL) == [expected]


def check_mask(name, oracle, prompt, completion):
    encoded = encode([{"prompt": prompt, "completion": completion}], name)
    expected = oracle.encode(prompt + completion, add_special_tokens=False)
    mask = [True] * len(encoded.tokens) if encoded.mask is None else encoded.mask.tolist()
    added = len(mask) - 1 - len(expected.ids)
    assert mask[added:] == [stop > len(prompt) for _, stop in expected.offsets] + [True]


@pytest.mark.parametrize("name", [GPT2, SMOL])
@given(prompt=WORDS, completion=WORDS)
def test_masks_agree_with_the_references_offsets(name, prompt, completion):
    check_mask(name, reference(name), prompt, completion + "x")


def test_masks_allow_for_llamas_leading_space(public_data):
    folder = public_data / "tokenizers/llama2"
    oracle = Tokenizer.from_file(str(folder / "tokenizer.json"))
    for prompt in ("Mood: ", "港", " a </s> b", "a▁", "é\n"):
        check_mask(str(folder), oracle, prompt, "calm 🙂")


def test_every_record_is_a_document_a_skip_or_a_reject():
    encoded = encode([{"text": None}, {"text": " \n"}, {"TEXT": "one"}, {"text": ["a"]}, {"body": "two"}])
    assert shown(encoded) == [f"one{END}"]
    assert encoded.skips == {"empty": 2}
    assert [index for index, _ in encoded.rejects] == [3, 4]
    assert '"body"' in encoded.rejects[1][1].cause


@pytest.mark.parametrize(
    ("extra", "word"),
    [({"rejected": "no"}, "preference"), ({"label": False}, "preference"), ({"images": ["a"]}, "images")],
)
def test_half_a_record_is_never_trained(extra, word):
    good = {"prompt": "a", "completion": "b"}
    with pytest.raises(BadRecord, match=word):
        encode([good | extra], kind="completion")
    [(index, error)] = encode([good, good | extra]).rejects
    assert index == 1
    assert word in error.cause


@pytest.mark.parametrize(
    ("record", "settings", "word"),
    [
        ({"input_ids": [5, 70000]}, {}, "70000"),
        ({"input_ids": [5, 6], "labels": [6, -100]}, {}, "shifted"),
        ({"input_ids": [5.5]}, {}, "whole numbers"),
        ({"a": None}, {"text": "x {{ a ~ 'y' }}"}, "null"),
        ({"a": "b"}, {"text": "{{ c }}"}, "undefined"),
        ({"a": "b"}, {"text": "{{ a.strip }}"}, "method"),
        ({"a": ["b"]}, {"text": "{{ a | map('upper') }}"}, "join"),
        ({"a": [HI, YO]}, {"text": "a"}, "--messages a"),
        ({"a": "b"}, {"text": "{{ a.__class__ }}"}, "unsafe"),
    ],
)
def test_a_bad_record_says_why(record, settings, word):
    [(_, error)] = encode([record], **settings).rejects
    assert word in str(error)


@pytest.mark.parametrize(
    ("record", "settings", "word"),
    [
        (HI, {}, "single message"),
        ({"tokens": [1, 2]}, {}, "--input-ids"),
        ({"The tide is out": "The boats are in"}, {}, "no header"),
        ({"version": "1", "data": [{"text": "a"}]}, {}, "jq -c"),
        ({"version": "1", "data": {"a": {"text": "b"}}}, {}, "cannot tell"),
        ({"page": {"body": "a"}}, {"text": "page.body"}, "{{ page.body }}"),
        ({"q": "a"}, {"text": "Q: {q}"}, "double braces"),
    ],
)
def test_what_only_resembles_text_is_refused_with_a_way_out(record, settings, word):
    with pytest.raises(BadRecord) as refusal:
        encode([record], **settings)
    assert word in f"{refusal.value.cause} {refusal.value.way_out}"


def test_what_cannot_be_settled_is_asked():
    with pytest.raises(BadRecord, match="--text"):
        encode([{"text": "a", "question": "b", "answer": "c"}])
    with pytest.raises(BadRecord, match=r"contents.*body"):
        encode([{"body": "a", "url": "b"}], text="contents")
    with pytest.raises(UsageError, match="different kinds"):
        encode([{"a": "b"}], text="a", messages="a")
    with pytest.raises(UsageError, match="--chat-template"):
        encode([{"messages": [HI, YO]}])
