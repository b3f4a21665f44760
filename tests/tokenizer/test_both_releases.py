"""`tokenizers` 1.0, in an environment of its own, beside the 0.x of this one."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest
from tokenizers import Tokenizer

import prebake
from prebake.tokenizer.finding import read_files
from tests.golden.test_golden import ANEW, assert_contents
from tests.support import GPT2, ROOT, SMOL, python_of, run, write_jsonl

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("threaded_workers")]

GOLDEN = ["chats", "fms", "transform", "rejects", "other-kinds"]  # the others differ only in how files are read
AWKWARD = [
    " The tide's out.",
    "naïve cafe\u0301 ﬁ ½ ",
    "港の灯 🙂 a  1",
    "x\x04 y",
    "ends in </s>",
    "<|im_end|> <mask>",
]
# Llama 2 finds its end token only after a space.
TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }} {{ eos_token }}\n{% endfor %}"
MASKED = ["t5", "bert", "smol", "llama2"]


def shards(folder):
    return {path.name: path.read_bytes() for path in folder.glob("shards/*")}


@pytest.fixture(scope="module")
def folder(tmp_path_factory, public_data):
    """A folder of recipes, after under_1.py has run in it."""
    folder = shutil.copytree(ROOT / "tests/golden/inputs", tmp_path_factory.mktemp("releases") / "inputs")
    names = {"t5": "t5-small", "bert": "bert-base-uncased", "smol": SMOL, "gpt2": GPT2, "roberta": "roberta-base"}
    names["llama2"] = str(public_data / "tokenizers/llama2")
    (folder / "originals").mkdir()
    for case, name in names.items():
        (folder / f"originals/{case}.json").write_bytes(read_files(name)[1]["tokenizer.json"])
    seams = [(before, after) for before in AWKWARD for after in AWKWARD]
    write_jsonl(folder / "seams.jsonl", [{"prompt": before, "completion": after} for before, after in seams])
    chats = [[{"role": "user", "content": a}, {"role": "assistant", "content": b}] * 2 for a, b in seams]
    write_jsonl(folder / "turns.jsonl", [{"messages": chat} for chat in chats])
    sources = [
        {"name": "seams", "paths": ["seams.jsonl"], "special_tokens": "text"},
        {"name": "turns", "paths": ["turns.jsonl"], "chat_template": TEMPLATE},
    ]
    for case in MASKED:
        (folder / f"{case}.yaml").write_text(json.dumps({"tokenizer": names[case], "sources": sources}))
    cases = {case: ANEW.get(case, {}) for case in (*GOLDEN, *MASKED)}
    script = [python_of("tokenizers1"), Path(__file__).with_name("under_1.py"), json.dumps(cases)]
    result = subprocess.run(script, cwd=folder, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    (folder / "printed.txt").write_text(result.stdout)
    return folder


@pytest.mark.parametrize("case", GOLDEN)
def test_golden_recipes_give_the_recorded_documents(folder, case):
    assert_contents(prebake.open(folder / "new" / case), case)


@pytest.mark.parametrize("case", MASKED)
def test_masks_that_need_offsets_are_the_same(folder, case):
    data = prebake.prepare(folder / f"{case}.yaml", folder / "old" / case, workers=1)
    assert all(0 < document.loss_mask.sum() < len(document.loss_mask) for document in data.documents("turns"))
    assert shards(folder / "new" / case) == shards(folder / "old" / case)


def test_show_and_report_decode_alike(folder):
    shown = run("show", "new/chats", cwd=folder).stdout  # origins are shown from the working directory
    assert "assistant" in shown
    assert shown in (folder / "printed.txt").read_text()
    assert "assistant" in (folder / "report.html").read_text()


def test_a_tokenizer_object_is_stored_in_the_format_that_all_read(folder):
    for path in (folder / "originals").iterdir():
        original, converted = (Tokenizer.from_file(str(file)) for file in (path, folder / f"converted-{path.name}"))
        for text in AWKWARD:
            assert converted.encode(text).ids == (ids := original.encode(text).ids), path.name
            assert converted.decode(ids) == original.decode(ids)
