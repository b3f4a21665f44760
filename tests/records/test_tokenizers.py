import socket

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer

from prebake import UsageError
from prebake.tokenizer.decoding import marked_pieces
from prebake.tokenizer.engine import Engine
from prebake.tokenizer.fast import Fast
from prebake.tokenizer.spec import load_tokenizer
from tests.records.helpers import encode, engine, ids
from tests.support import GPT2, GPT2_END, SMOL, reference

AWKWARD = st.sampled_from(
    [" ", "  ", "\n", "a", "'s", "1", "23", "½", "٣", "𝟗", "é", "港", "\0", "\x04", "🙂", "<|im_end|>"]
)
TEXTS = st.lists(AWKWARD | st.text(max_size=3), min_size=1, max_size=12).map("".join)


@pytest.mark.parametrize("name", [GPT2, SMOL])
@given(texts=st.lists(TEXTS, min_size=1, max_size=6))
def test_the_fast_engine_gives_the_references_ids(name, texts):
    result = engine(name).encode(texts)
    expected = [reference(name).encode(text).ids for text in texts]
    assert result.engine == "gigatoken"
    assert result.counts.tolist() == [len(part) for part in expected]
    assert result.ids.tolist() == [number for part in expected for number in part]


@pytest.mark.parametrize("name", ["bert-base-uncased", "t5-small", "roberta-base"])
def test_a_post_processors_tokens_are_added_once(name):
    expected = reference(name).encode("The tide is out.").ids
    assert ids(encode([{"text": "The tide is out."}], name)) == [expected]


def test_an_end_token_in_the_text_is_not_doubled():
    texts = ["Hello", "Hello<|endoftext|>", "Hello<|endoftext|>\n", "<|endoftext|>Hello"]
    encoded = encode([{"text": text} for text in texts])
    end = GPT2_END
    assert ids(encoded) == [[15496, end], [15496, end], [15496, end, 198], [end, 15496, end]]
    assert encoded.notes == {"spells a special token": 3}


def test_a_leading_token_in_the_text_is_not_doubled():
    texts = ["<s>Hello", "\n<s>Hello"]
    expected = [[*reference("roberta-base").encode(text, add_special_tokens=False).ids, 2] for text in texts]
    assert ids(encode([{"text": text} for text in texts], "roberta-base")) == expected


def test_llama_gets_one_begin_and_one_end_token(public_data):
    name = str(public_data / "tokenizers/llama2")
    assert ids(encode([{"text": text} for text in ("Hello", "<s> Hello", "Hello</s>")], name)) == [[1, 16644, 2]] * 3


def test_changed_characters_are_counted():
    encoded = encode([{"text": "cut \ud83d"}, {"text": "a\x04b"}], SMOL)
    assert ids(encoded) == [[*reference(SMOL).encode(text).ids, 2] for text in ("cut \ufffd", "a\x04b")]
    assert encoded.notes == {"lone surrogates replaced": 1, "has characters that the vocabulary lacks": 1}


def test_a_wrong_fast_engine_is_caught_by_the_sample(monkeypatch):
    right = Fast.encode
    engine()
    monkeypatch.setattr(Fast, "encode", lambda self, texts: right(self, [text.upper() for text in texts]))
    encoded = encode([{"text": "Hello"}])
    assert encoded.disagreed
    assert ids(encoded) == [[15496, GPT2_END]]


def test_stored_files_load_to_the_same_key(tmp_path):
    spec = load_tokenizer(SMOL, "<|endoftext|>")
    for name, content in spec.files.items():
        (tmp_path / name).write_bytes(content)
    assert load_tokenizer(tmp_path).key == spec.key != load_tokenizer(SMOL).key
    assert load_tokenizer(tmp_path / "tokenizer.json").end_id == 0


def test_a_cached_name_needs_no_network(monkeypatch):
    key = load_tokenizer(GPT2).key
    monkeypatch.setattr("prebake.tokenizer.finding._download", lambda *_: pytest.fail("asked the hub"))
    monkeypatch.setattr(socket, "socket", None)
    assert load_tokenizer(GPT2).key == key


def test_an_object_counts_with_its_added_tokens_and_without_its_truncation():
    tokenizer = Tokenizer.from_str(reference(GPT2).to_str())
    tokenizer.add_tokens(["<keel>"])
    expected = tokenizer.encode("a <keel> b c").ids
    tokenizer.enable_truncation(2)
    with pytest.raises(UsageError, match="--end-token"):
        load_tokenizer(tokenizer)
    spec = load_tokenizer(tokenizer, "<|endoftext|>")
    assert spec.vocab_size == 50258
    assert Engine(spec).ids("a <keel> b c") == expected


def test_a_wrong_path_or_file_is_explained(tmp_path):
    with pytest.raises(UsageError, match="no tokenizer at"):
        load_tokenizer(tmp_path / "missing")
    with pytest.raises(UsageError, match=r"holds no tokenizer\.json"):
        load_tokenizer(tmp_path)
    (tmp_path / "tokenizer.json").write_text("<html>")
    with pytest.raises(UsageError, match="damaged"):
        load_tokenizer(tmp_path)


@given(text=TEXTS, data=st.data())
def test_marked_pieces_join_to_the_document(text, data):
    numbers = reference(GPT2).encode(text).ids
    mask = data.draw(st.lists(st.booleans(), min_size=len(numbers), max_size=len(numbers)))
    assert "".join(piece for piece, _ in marked_pieces(engine().spec.files["tokenizer.json"], numbers, mask)) == text
