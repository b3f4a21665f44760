"""Texts that get the same ids get the same hash, which decides their split."""

from collections import defaultdict
from itertools import product

import pytest

from prebake.documents import PROMPT
from tests.records.helpers import encode, ids
from tests.support import GPT2, SMOL

PARTS = ["a", " ", "\n", "▁", "\x04", "\ud83d", "\ufffd", "<s>", "</s>", "<mask>", "<|endoftext|>", "<|im_end|>"]
RECORDS = [{"text": "".join(parts)} for size in (1, 2, 3) for parts in product(PARTS, repeat=size)]


@pytest.mark.parametrize("special_tokens", ["auto", "parse", "text"])
@pytest.mark.parametrize("tokenizer", [GPT2, SMOL, "roberta-base", "llama2"])
def test_equal_ids_have_one_hash(request, tokenizer, special_tokens):
    if tokenizer == "llama2":
        tokenizer = str(request.getfixturevalue("public_data") / "tokenizers/llama2")
    encoded = encode(RECORDS, tokenizer, validation=0.1, special_tokens=special_tokens)
    lots = defaultdict(list)
    for document, lot in zip(ids(encoded), encoded.columns[PROMPT].tolist(), strict=True):
        lots[tuple(document)].append(lot)
    assert sum(len(some) > 1 for some in lots.values()) > 100
    assert [document for document, some in lots.items() if len(set(some)) > 1] == []
    assert len(set(encoded.columns[PROMPT].tolist())) > 100
