"""Transforms that are functions, that give several records or reasons, and that read files; filters on length."""

import functools
import importlib
import os
import pickle
import re
import sys
import threading

import numpy as np
import pytest

import prebake
from prebake.records.transform.functions import pickle_function
from tests.readers.reading import put
from tests.support import GPT2, gpt2_ids, ids_of, sentences, status_of, write_jsonl

CELL = """
import dataclasses, functools, logging, re
import numpy as np

LIMIT, WORDS, PATTERN, TABLE = 5, {"a", "b"}, re.compile("x+"), np.arange(3)
log = logging.getLogger("cell")
unused = 1

@dataclasses.dataclass
class Rule:
    weight: float = 0.5
    def holds(self, text):
        return len(text) > 1

@functools.cache
def depth(n):
    return 0 if n < 1 else depth(n - 1)

def make(suffix, rule):
    def fix(record, extra=("e",)):
        log.debug("%s", [word for word in WORDS if PATTERN.match(word)])
        return {"text": record["text"][:LIMIT] + suffix} if rule.holds(record["text"]) or depth(TABLE[0]) else None
    return fix

transform = make("!", Rule(weight=0.25))
"""


def key_of(cell, name="<cell 1>"):
    names = {"__name__": "__main__"}
    exec(compile(cell, name, "exec"), names)
    return pickle_function(names["transform"]).key


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("= 5,", "= 6,"),
        ('"b"}', '"c"}'),
        ('"x+"', '"x*"'),
        ("arange(3)", "arange(4)"),
        ("> 1", "> 2"),
        ("n < 1", "n <= 1"),
        ('("e",)', '("f",)'),
        ('"!"', '"?"'),
        ("0.25", "0.75"),
        ("[:LIMIT]", "[LIMIT:]"),
    ],
)
def test_a_change_of_code_or_of_a_captured_value_is_noticed(old, new):
    assert key_of(CELL.replace(old, new)) != key_of(CELL)


def test_running_a_cell_again_elsewhere_changes_nothing():
    assert key_of("\n# moved\n" + CELL.replace("unused = 1", "unused = 2"), "<cell 9>") == key_of(CELL)


def test_partials_and_objects_count_with_their_values():
    class Cut:
        def __init__(self, length):
            self.length = length

        def __call__(self, record):
            return {"text": record["text"][: self.length]}

    for make in (Cut, lambda n: Cut(n).__call__, lambda n: functools.partial(np.add, n)):
        assert pickle_function(make(1)).key == pickle_function(make(1)).key != pickle_function(make(2)).key


@pytest.mark.parametrize("use", ["import tools.tidy\ndef transform(r):", "def transform(r):\n import tools.tidy"])
def test_a_local_module_counts_too(tmp_path, monkeypatch, use):
    (tmp_path / "tools").mkdir()
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    keys = set()
    for method in ("upper", "casefold"):
        (tmp_path / "tools/tidy.py").write_text(f"def tidy(text):\n    return text.{method}()\n")
        importlib.invalidate_caches()
        keys.add(key_of(f"{use}\n return tools.tidy.tidy(r)"))
        sys.modules.pop("tools", None), sys.modules.pop("tools.tidy", None)
    assert len(keys) == 2


def test_workers_get_a_module_as_it_is_in_memory(tmp_path, monkeypatch):
    (tmp_path / "gone.py").write_text("def shout(record):\n    return record.upper()\n")
    monkeypatch.syspath_prepend(tmp_path)
    pickled = pickle_function(importlib.import_module("gone").shout).pickled
    (tmp_path / "gone.py").unlink()
    del sys.modules["gone"]
    assert pickle.loads(pickled)("a") == "A"


def test_what_cannot_be_sent_is_named():
    guard = threading.Lock()
    with pytest.raises(prebake.UsageError, match=r'cannot be sent .*"guard"'):
        pickle_function(lambda record: guard and record)


def test_a_closure_gives_several_records_and_counted_reasons(tmp_path, capsys):
    def halves(record, glue):
        if record["number"] % 10 == 1:
            raise prebake.Skip("ends in \x1b one")
        if record["number"] == 5:
            yield {"text": "first half of a record that fails"}
            raise KeyError("lost")
        for side in sides[: record["number"] % 3]:
            yield {"text": f"{side}{glue}{record['number']}"}

    sides = ["left", "right"]
    records = [{"number": number} for number in range(60)]
    settings = {"transform": halves, "transform_args": {"glue": " "}, "validation": 0.4, "on_error": "skip"}
    data = prebake.prepare(records, tmp_path, tokenizer=GPT2, workers=1, **settings)

    kept = [n for n in range(60) if n % 10 != 1 and n != 5]
    train, held_out = data.documents(), data.documents(split="validation")
    assert sorted(ids_of([*train, *held_out])) == sorted(gpt2_ids([f"{s} {n}" for n in kept for s in sides[: n % 3]]))
    assert held_out and {d.origin.line for d in train}.isdisjoint(d.origin.line for d in held_out)
    dropped = sum(n % 3 == 0 for n in kept)
    assert data.info()["sources"]["data"]["skips"] == {
        r"ends in \x1b one": 6,
        "dropped by the transform": dropped,
        "bad record": 1,
    }
    assert re.search(r"test_functions.py, line \d+: KeyError", (tmp_path / "rejects.jsonl").read_text())
    assert b"pickled" not in (tmp_path / "manifest.json").read_bytes()
    assert status_of("verify", tmp_path, "--retokenize") == 2
    assert "had records from Python" in capsys.readouterr().err


def test_a_reason_for_each_record_is_refused(tmp_path):
    def drop(record):
        raise prebake.Skip(f"bad: {record['text']}")

    with pytest.raises(prebake.UsageError, match="own values"):
        prebake.prepare([{"text": text} for text in sentences(200)], tmp_path, tokenizer=GPT2, transform=drop)


def test_a_file_that_the_transform_reads_is_watched(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_jsonl(tmp_path / "d.jsonl", texts := sentences(5))
    (tmp_path / "tests").mkdir()
    (tmp_path / "unseen.py").write_text(
        "import pathlib\nTESTS = [path.read_text() for path in pathlib.Path('tests').iterdir()]\n"
        "def keep(record):\n    return None if record['text'] in TESTS else record\n"
    )
    flags = ["--tokenizer", GPT2, "--transform", "unseen.py:keep", "--transform-files", "tests", "--workers", "1"]
    for known in (1, 2):
        (tmp_path / f"tests/{known}.txt").write_text(texts[known - 1])
        assert status_of("prepare", "d.jsonl", *flags, "-o", "out") == 0
        assert ids_of(prebake.open("out").documents()) == gpt2_ids(texts[known:])
    with pytest.raises(prebake.UsageError, match="in transform_files: no such file"):
        prebake.prepare("d.jsonl", "out", tokenizer=GPT2, transform="unseen.py:keep", transform_files="nowhere")


def test_lengths_are_filtered_in_tokens(tmp_path):
    ids = gpt2_ids(texts := sentences(200))
    path = write_jsonl(tmp_path / "d.jsonl", texts)
    data = prebake.prepare(path, tmp_path / "out", tokenizer=GPT2, min_tokens=20, max_tokens=60, truncate=50, workers=1)
    assert ids_of(data.documents()) == [some[:50] for some in ids if 20 <= len(some) <= 60]
    short, long = sum(len(some) < 20 for some in ids), sum(len(some) > 60 for some in ids)
    assert data.info()["sources"]["data"]["skips"] == {"fewer than 20 tokens": short, "more than 60 tokens": long}


@pytest.mark.parametrize("statement", ["from kit import words", "from . import words", "from .words import BANNED"])
def test_a_module_of_a_package_that_the_function_imports_is_watched(statement, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "kit").mkdir()
    (tmp_path / "kit/__init__.py").touch()
    names = {"__name__": "kit.cleaning", "__package__": "kit"}
    exec(f"def clean(record):\n    {statement}\n    return record", names)
    keys = []
    for banned in ("a", "a", "b"):
        (tmp_path / "kit/words.py").write_text(f"BANNED = {banned!r}")
        keys.append(pickle_function(names["clean"]).key)
    assert keys[0] == keys[1] != keys[2]


WATCHED = """
import functools, pathlib, tempfile
import house_style

@functools.cache
def banned():
    return [path.read_text() for path in pathlib.Path("lists").iterdir()]

def fix(record):
    with open("log.txt", "a") as log, tempfile.NamedTemporaryFile() as scratch:
        log.write(open(scratch.name).read() + "seen")
    return None if record["text"] in banned() else {"text": record["text"] + house_style.END}
"""


def test_what_a_transform_opens_or_imports_is_watched_unasked(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path / "shared")
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path}/shared{os.pathsep}{os.environ.get('PYTHONPATH', '')}")
    monkeypatch.delitem(sys.modules, "house_style", raising=False)
    write_jsonl(tmp_path / "d.jsonl", texts := sentences(40))
    put(tmp_path / "fix.py", WATCHED)

    def prepared(path, content):
        put(tmp_path / path, content)
        importlib.invalidate_caches()
        data = prebake.prepare("d.jsonl", "out", tokenizer=GPT2, transform="fix.py:fix", unit_size="2kB", workers=1)
        return ids_of(data.documents())

    put(tmp_path / "shared/house_style.py", "END = '!'")
    assert prepared("lists/a", texts[0]) == gpt2_ids([f"{text}!" for text in texts[1:]])
    calls = (tmp_path / "log.txt").read_text()
    prepared("lists/a", texts[0])
    assert (tmp_path / "log.txt").read_text() == calls
    assert status_of("clean", "out") == 0
    assert prepared("lists/a", texts[-1]) == gpt2_ids([f"{text}!" for text in texts[:-1]])
    assert prepared("lists/b", texts[-2]) == gpt2_ids([f"{text}!" for text in texts[:-2]])
    assert prepared("shared/house_style.py", "END = '...'") == gpt2_ids([f"{text}..." for text in texts[:-2]])
