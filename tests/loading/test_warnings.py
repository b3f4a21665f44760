"""One list of warnings, in every place where a user looks."""

import html
import json

import pytest

import prebake
from prebake.torch import Loader
from tests.support import SMOL, status_of, write_jsonl

WARNINGS = ("2 are cut and 1 dropped, of 9", "of a message is not read (9 times)", "1 set aside")

pytestmark = pytest.mark.usefixtures("threaded_builders")


def chat(question, answer):
    return {"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": answer, "wieght": 1}]}


@pytest.fixture(scope="module")
def chats(tmp_path_factory):
    records = [chat(f"Tide {n}?", "Out.") for n in range(6)] + [chat("Why?", f"{n} " + "salt " * 90) for n in range(2)]
    records += [chat("rope " * 90, "No."), {"messages": 7}]
    return write_jsonl(tmp_path_factory.mktemp("chats") / "chats.jsonl", records)


@pytest.fixture(scope="module")
def data(chats):
    return prebake.prepare(
        chats, chats.parent / "out", tokenizer=SMOL, seq_len=64, overlong="cut", on_error="skip", workers=1
    )


def test_every_command_shows_the_same_warnings(chats, data, capsys, tmp_path):
    out, expected = str(chats.parent / "out"), data.info()["warnings"]
    assert all(any(part in warning for warning in expected) for part in WARNINGS)
    prepare = ["prepare", str(chats), "-o", out, "--tokenizer", SMOL, "--seq-len", "64", "--on-error", "skip"]
    prepare += ["--overlong", "cut"]
    for command in (prepare, ["info", out], ["show", out], ["show", out, "--row", "0"]):
        capsys.readouterr()
        assert status_of(*command) == 0
        lines = [line for line in capsys.readouterr().err.splitlines() if "an unchanged run" not in line]
        assert [line.partition("warning: ")[2] for line in lines] == expected
    status_of(*prepare)
    assert "too long   2 cut and 1 dropped, at a seq_len of 64" in capsys.readouterr().out
    status_of(*prepare, "--json")
    assert json.loads(capsys.readouterr().out)["warnings"] == expected
    status_of("report", out, "-o", tmp_path / "report.html")
    assert all(warning in html.unescape((tmp_path / "report.html").read_text()) for warning in expected)


def test_a_preview_warns_of_the_records_that_it_read(chats, capsys):
    status_of("show", chats, "--tokenizer", SMOL, "--on-error", "skip")
    assert capsys.readouterr().err.count(WARNINGS[1]) == 1


def test_the_loader_warns_once_and_on_the_first_rank_alone(data, caplog):
    rows = data.rows(seq_len=60)
    Loader(rows, 2, rank=1, world_size=2)
    assert not caplog.text
    for _ in range(2):
        Loader(rows, 2, rank=0, world_size=2)
    assert caplog.text.count("longer than 60 tokens: 2 are cut and 1 dropped") == 1


def test_a_doubtful_setting_is_warned_of_once_and_stays_in_the_list(tmp_path, caplog):
    pairs = write_jsonl(tmp_path / "pairs.jsonl", [{"prompt": "Tide?", "completion": " Out."}])
    for run in (1, 2):  # the second finds nothing to do
        prebake.prepare(pairs, tmp_path / "out", tokenizer=SMOL, prompt=r"{{ prompt }}\n", validation=0.001, workers=1)
        assert caplog.text.count("holds a backslash") == caplog.text.count("none is held out") == run
    assert "holds a backslash" in prebake.open(tmp_path / "out").info()["warnings"][0]


@pytest.mark.slow
def test_a_stream_warns_also_of_what_was_built_before_and_limits_bad_records(chats, tmp_path, caplog):
    settings = {"tokenizer": SMOL, "seq_len": 64, "overlong": "cut", "on_error": "skip", "workers": 1}
    list(prebake.stream(chats, tmp_path, **settings))
    caplog.clear()
    list(Loader(rows := prebake.stream(chats, tmp_path, **settings), 2))
    assert all(cause in caplog.text for cause in ("cut documents", "dropped documents", "is not read", "bad record"))
    assert all(part in str(rows.info()["warnings"]) for part in WARNINGS)
    with pytest.raises(prebake.DataError, match="1 bad records of 10"):
        prebake.stream(chats, tmp_path, max_bad_records=0.05, **settings)[0]
