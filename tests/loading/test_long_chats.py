"""Chats that are longer than a row: cut after a whole reply, slid, split with a warning, or refused."""

import json
import re
from itertools import groupby, islice

import pytest
from transformers import AutoTokenizer

import prebake
from tests.support import SMOL, reference, run_here

CHAT = [{"role": role, "content": f"{role} {'says ' * n}"} for n in (1, 5, 3) for role in ("user", "assistant")]

pytestmark = pytest.mark.usefixtures("threaded_workers")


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


def trace(number, turns):
    said = [("system", "Use the charts."), ("user", f"Plan voyage {number}.")]
    for turn in range(turns):
        said += [("assistant", f"Leg {number}-{turn}: {'north ' * (turn % 4)}."), ("user", f"Log {turn}: calm.")]
    return [{"role": role, "content": text} for role, text in said[:-1]]


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    return tmp_path_factory.mktemp("traces") / "out"


@pytest.fixture(scope="module")
def traces(out):
    records = [{"messages": trace(number, turns)} for number, turns in enumerate([1, 14, 2, 23, 9, 1])]
    return prebake.prepare(records, out, tokenizer=SMOL, workers=1)


def replies_of(rows):
    """The text of each run of labels."""
    tokenizer = reference(SMOL)
    runs = (run for row in rows for trained, run in groupby(row["labels"].ravel().tolist(), (-100).__ne__) if trained)
    return sorted(tokenizer.decode(list(run), skip_special_tokens=False) for run in runs)


ALL_REPLIES = sorted(
    f"{message['content']}<|im_end|>"
    for number, turns in enumerate([1, 14, 2, 23, 9, 1])
    for message in trace(number, turns)[2::2]
)


@pytest.mark.parametrize("settings", [{}, {"packing": "none"}, {"share_prefixes": True}])
def test_sliding_trains_every_reply_once(traces, settings):
    rows = traces.rows(seq_len=128, overlong="slide", **settings)
    assert replies_of(rows) == ALL_REPLIES
    assert max(len(row["input_ids"]) for row in rows) <= 128
    info = rows.info()
    assert (info["cut_documents"], info["dropped_documents"], info["split_documents"]) == (0, 0, 3)
    assert info["row_trained_tokens"] == info["trained_tokens"]


def test_a_slid_row_is_the_chat_of_the_opening_and_as_many_of_the_latest_turns_as_fit(traces):
    tokenizer, rows = AutoTokenizer.from_pretrained(SMOL), traces.rows(seq_len=128, overlong="slide", packing="none")

    def ids(chat):
        return tokenizer.encode(tokenizer.apply_chat_template(chat, tokenize=False).rstrip())

    for position, row in enumerate(rows):
        [origin] = rows.origins(position)
        legs = [int(leg) for leg in re.findall(r"Leg \d+-(\d+)", tokenizer.decode(row["input_ids"]))]
        chat, first = trace(origin.line - 1, legs[-1] + 1), 2 + 2 * legs[0]
        expected = ids(chat[:2] + chat[first:])
        assert row["input_ids"].tolist()[: len(expected)] == expected
        assert row["position_ids"].tolist() == list(range(*row["seq_lengths"]))
        assert first == 2 or len(ids(chat[:2] + chat[first - 2 :])) > 128


@pytest.mark.parametrize("seq_len", [100, 1024])
def test_a_change_in_the_midst_of_slid_chats_repeats_and_loses_no_reply(traces, seq_len):
    before = prebake.Batches(traces.rows(seq_len=128, overlong="slide"), 1)
    read = list(islice(before, 7))
    after = prebake.Batches(traces.rows(seq_len=seq_len, overlong="slide"), 1)
    after.load_state_dict(before.state_dict(), allow_changes=True)
    assert replies_of([*read, *after]) == ALL_REPLIES


@pytest.mark.parametrize("seq_len", [100, 1024])
def test_replies_that_were_read_before_a_change_are_not_said_to_be_cut(traces, out, seq_len, caplog):
    before = prebake.Batches(prebake.follow(out, seq_len=128, overlong="slide"), 1)
    for _ in islice(before, len(traces.rows(seq_len=128, overlong="slide")) - 1):
        after = prebake.Batches(prebake.follow(out, seq_len=seq_len, overlong="slide"), 1)
        after.load_state_dict(before.state_dict(), allow_changes=True)
        assert list(after)
    assert "Raise seq_len" not in caplog.text


def test_a_last_reply_alone_slides_past_the_untrained_ones(tmp_path):
    data = prebake.prepare([{"messages": trace(0, 20)}], tmp_path, tokenizer=SMOL, train_on="last_reply", workers=1)
    [row] = data.rows(seq_len=128, overlong="slide")
    text = reference(SMOL).decode(row["input_ids"].tolist())
    assert replies_of([row]) == ["Leg 0-19: north north north .<|im_end|>"]
    assert "Plan voyage 0." in text and "Log 18" in text and "Log 3:" not in text


def test_by_default_a_run_that_would_lose_much_is_refused_with_the_length_that_is_enough(traces):
    longest = max(map(len, traces.documents()))
    with pytest.raises(prebake.UsageError, match=f"Raise seq_len to {longest}, which keeps 99%"):
        next(iter(prebake.Batches(traces.rows(seq_len=128), 1)))
    assert "Training refuses to start" in " ".join(traces.info(seq_len=128)["warnings"])
    assert replies_of(prebake.Batches(traces.rows(seq_len=longest), 1)) == ALL_REPLIES
    assert replies_of(prebake.Batches(traces.rows(seq_len=longest - 30), 1))  # one reply is no reason to refuse


def test_a_state_brings_its_own_way_with_long_chats(traces):
    before = prebake.Batches(traces.rows(seq_len=128, overlong="cut"), 1)
    next(iter(before))
    after = prebake.Batches(traces.rows(seq_len=128), 1)
    after.load_state_dict(before.state_dict())
    assert replies_of(after) == replies_of(before)


def test_show_lists_the_chats_that_are_too_long(traces, out):
    shown = run_here("show", out, "--dropped", "--seq-len", "128", "--json").stdout
    assert [(one["origin"]["line"], "and cut to" in one["reason"]) for one in json.loads(shown)] == [
        (2, True),
        (4, True),
        (5, True),
    ]
