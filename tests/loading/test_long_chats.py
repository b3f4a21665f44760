"""Chats that are longer than a row: cut after a whole reply, or split with a warning."""

import pytest
from transformers import AutoTokenizer

import prebake
from tests.support import SMOL

CHAT = [{"role": role, "content": f"{role} {'says ' * n}"} for n in (1, 5, 3) for role in ("user", "assistant")]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("long") / "out"
    prebake.prepare([{"messages": CHAT}], folder, tokenizer=SMOL, overlong="cut_at_reply", workers=1)
    return folder


def test_a_chat_is_cut_after_its_last_whole_reply_that_fits(folder):
    tokenizer, data = AutoTokenizer.from_pretrained(SMOL), prebake.open(folder)
    texts = [tokenizer.apply_chat_template(CHAT[:size], tokenize=False).rstrip() for size in (2, 4, 6)]
    one, two, three = (tokenizer.encode(text) for text in texts)
    for seq_len, expected in [(len(one), one), (len(two) - 1, one), (len(two), two), (len(three), three)]:
        assert [row["input_ids"].tolist() for row in data.rows(seq_len=seq_len)] == [expected]
        assert data.info(seq_len=seq_len)["cut_documents"] == 1
    assert data.info(seq_len=len(one) - 1)["dropped_documents"] == 1


def test_a_split_chat_is_warned_of(folder):
    data = prebake.open(folder)
    assert any("lose the system prompt" in warning for warning in data.info(seq_len=40, overlong="split")["warnings"])
    assert not data.info(overlong="split")["warnings"]


def test_a_pair_that_is_too_long_is_dropped(tmp_path):
    pair = {"prompt": CHAT[:1], "chosen": CHAT[1:2], "rejected": CHAT[3:4]}
    data = prebake.prepare([pair], tmp_path / "out", tokenizer=SMOL, workers=1)
    seq_len = int(data.rows()[0]["seq_lengths"].max()) - 3
    assert [data.info(seq_len=seq_len, overlong=way)["dropped_documents"] for way in ("cut", "cut_at_reply")] == [0, 1]
