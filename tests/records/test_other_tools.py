"""Ids, pairs, tables and tokenizers as other tools write them."""

import json
import shutil
import struct

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import prebake
from prebake import DataError, messages
from prebake.errors import BadRecord
from tests.records.helpers import encode, ids, shown
from tests.support import GPT2, ROOT, SMOL, ids_of, reference, sentences, write_jsonl

pytestmark = pytest.mark.usefixtures("threaded_workers")

PACKED = {"input_ids": [5, 6, 7, 8, 9, 0], "labels": [-100, 6, 7, -100, 9, -100], "attention_mask": [1, 1, 1, 1, 1, 0]}


def prepare(path, tokenizer=GPT2, **settings):
    return prebake.prepare(path, path.parent / "out", tokenizer=tokenizer, workers=1, **settings)


@pytest.mark.parametrize(
    "boundaries",
    [
        {"seq_lengths": [3, 2]},
        {"seq_lens": [3, 2, 1]},
        {"position_ids": [0, 1, 2, 0, 1, 0]},
        {"attention_mask": [1, 1, 1, 2, 2, 0]},
    ],
)
def test_packed_ids_become_their_examples(boundaries):
    encoded = encode([PACKED | boundaries, PACKED])
    assert ids(encoded) == [[5, 6, 7], [8, 9], [5, 6, 7, 8, 9]]
    assert encoded.mask[:5].tolist() == [False, True, True, False, True]
    assert encoded.columns["record"].tolist() == [0, 0, 1]


def test_lengths_that_do_not_fit_are_refused_and_an_untrained_example_is_counted():
    assert "adds up to 4" in encode([PACKED | {"seq_lengths": [3, 1]}]).rejects[0][1].cause
    encoded = encode([PACKED | {"seq_lengths": [3, 1, 1]}])
    assert (ids(encoded), encoded.notes[messages.UNTRAINED_EXAMPLE]) == ([[5, 6, 7], [9]], 1)


def test_packed_ids_in_a_table_name_their_row(tmp_path):
    pq.write_table(pa.Table.from_pylist([PACKED | {"seq_lengths": [3, 2]}] * 2), tmp_path / "ids.parquet")
    documents = prepare(tmp_path / "ids.parquet").documents()
    assert ids_of(documents) == [[5, 6, 7], [8, 9]] * 2
    assert [document.origin.line for document in documents] == [1, 1, 2, 2]


def test_masks_may_be_floats_but_not_fractions():
    record = {"input_ids": [5, 6, 7], "attention_mask": [1.0, 1.0, 0.0], "loss_mask": [0.0, 1.0, 1.0]}
    encoded = encode([record, record | {"loss_mask": [0.0, 0.5, 1.0]}])
    assert (ids(encoded), encoded.mask.tolist()) == ([[5, 6]], [False, True])
    assert "loss_mask" in encoded.rejects[0][1].cause


def test_a_table_of_single_messages_is_not_taken_for_text():
    rows = [{"id": 1, "role": "prompter", "text": "Why?"}, {"id": 2, "role": "assistant", "text": "Because."}]
    with pytest.raises(BadRecord, match="single message"):
        encode(rows)
    assert len(ids(encode(rows, text="text"))) == 2
    assert len(ids(encode([{"role": "Harbour master", "text": "Keeps the port."}]))) == 1


def test_the_advice_for_a_nested_list_keeps_what_stands_beside_it():
    with pytest.raises(BadRecord) as caught:
        encode([{"Definition": "Add.", "Instances": [{"input": "2 2", "output": "4"}]}])
    assert "jq -c 'del(.Instances) + .Instances[]'" in caught.value.way_out
    assert '"Definition"' in caught.value.way_out


def test_pairs_that_bypass_a_chat_template_are_noted_unless_they_are_laid_out():
    record = {"prompt": "Sum?", "completion": " 4"}
    assert encode([record], SMOL).notes == {messages.WITHOUT_TEMPLATE: 1}
    assert not encode([record], SMOL, prompt="Q: {{ prompt }}").notes
    as_chat = encode([{"input": "Sum?", "output": "4"}], SMOL, kind="alpaca")
    assert not as_chat.notes
    assert shown(as_chat, SMOL)[0].endswith("user\nSum?<|im_end|>\n<|im_start|>assistant\n⟦4<|im_end|>⟧\n")


@pytest.mark.parametrize(("glued", "warned"), [(3, True), (1, False)])
def test_seams_inside_words_are_warned_of_if_most_are(tmp_path, glued, warned):
    records = [{"input": "It rains", "output": "sad"}] * glued + [{"input": "下雨", "output": "了"}] * 2
    warnings = prepare(write_jsonl(tmp_path / "a.jsonl", records)).info()["warnings"]
    assert any("For a space" in warning for warning in warnings) == warned


@pytest.mark.parametrize("settings", [{}, {"format": "text"}, {"format": "text", "encoding": "latin-1"}])
@pytest.mark.parametrize("width", ["H", "i"])
def test_raw_token_ids_are_not_read_as_text(tmp_path, settings, width):
    tokens = reference(GPT2).encode(",.\n".join(sentences(40, longest=8))).ids
    (tmp_path / "a.bin").write_bytes(struct.pack(f"<{len(tokens)}{width}", *tokens))
    with pytest.raises(DataError, match="binary data"):
        prepare(tmp_path / "a.bin", **settings)


def tokenizer_with(tmp_path, config, **more_files):
    folder = shutil.copytree(ROOT / "tests/golden/inputs/tokenizer", tmp_path / "tokenizer")
    given = json.loads((folder / "tokenizer_config.json").read_text())
    given.pop("added_tokens_decoder", None)
    for stem, content in {"tokenizer_config": given | config, **more_files}.items():
        (folder / f"{stem}.json").write_text(json.dumps(content))
    return folder


@pytest.mark.parametrize("place", ["tokenizer_config", "added_tokens"])
def test_tokens_added_outside_tokenizer_json_get_the_ids_that_transformers_gives(tmp_path, place):
    from transformers import PreTrainedTokenizerFast

    size = PreTrainedTokenizerFast.from_pretrained(
        ROOT / "tests/golden/inputs/tokenizer"
    ).backend_tokenizer.get_vocab_size()
    new = {"</plan>": size + 1, "<plan>": size}
    listed = {"added_tokens_decoder": {number: {"content": token, "special": False} for token, number in new.items()}}
    folder = (
        tokenizer_with(tmp_path, listed)
        if place == "tokenizer_config"
        else tokenizer_with(tmp_path, {}, added_tokens=new)
    )
    expected = PreTrainedTokenizerFast.from_pretrained(folder).encode("a<plan>b</plan>")
    data = prepare(write_jsonl(tmp_path / "a.jsonl", ["a<plan>b</plan>"]), folder)
    assert ids_of(data.documents())[0][:-1] == expected
    assert expected[-1] == size + 1


def test_an_add_bos_token_that_contradicts_tokenizer_json_is_warned_of(tmp_path, caplog):
    folder = tokenizer_with(tmp_path, {"add_bos_token": True, "bos_token": "<|im_start|>"})
    prepare(write_jsonl(tmp_path / "a.jsonl", ["a"]), folder)
    assert "add_bos_token: true" in caplog.text
