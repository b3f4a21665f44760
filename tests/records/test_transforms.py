import pickle
import shutil
from contextlib import nullcontext

import pytest

from prebake import UsageError
from prebake.records.encoder import Encoder
from prebake.records.transform.code import collect_transform
from prebake.records.transform.running import Transform
from tests.records.helpers import encode, engine, shown, source
from tests.support import ROOT

END = "<|endoftext|>"


def write_package(folder, word):
    (folder / "parts").mkdir(parents=True, exist_ok=True)
    (folder / "fix.py").write_text("def fix(record):\n    import parts.outer\n    return {'text': parts.outer.WORD}\n")
    (folder / "parts/outer.py").write_text("from .inner import WORD\n")
    (folder / "parts/inner.py").write_text(f"WORD = {word!r}\n")


def test_an_edit_to_an_imported_module_changes_the_key_and_the_result(tmp_path):
    keys = set()
    for word in ("one", "two"):
        write_package(tmp_path, word)
        keys.add(collect_transform(source(transform="fix:fix"), str(tmp_path)).key)
        assert shown(encode([{}], folder=tmp_path, transform="fix:fix")) == [word + END]
    assert len(keys) == 2


def test_a_transform_runs_without_its_files(tmp_path):
    write_package(tmp_path / "code", "one")
    given = source(transform="code/fix.py:fix", kind="text", text="text")
    code = pickle.dumps(collect_transform(given, str(tmp_path)))
    shutil.rmtree(tmp_path / "code")
    assert shown(Encoder(engine(), given, pickle.loads(code)).encode([{}])[0]) == ["one" + END]


def test_arguments_drops_and_failures(tmp_path):
    (tmp_path / "fix.py").write_text(
        "def fix(record, tokenizer, most):\n"
        "    return record if len(tokenizer.encode(record['text'])) <= most else None\n"
    )
    records = [{"text": "one"}, {"text": "one two three"}, {}]
    encoded = encode(records, folder=tmp_path, transform="fix:fix", transform_args={"most": 2})
    assert shown(encoded) == ["one" + END]
    assert encoded.skips == {"dropped by the transform": 1}
    assert "fix.py, line 2: KeyError" in encoded.rejects[0][1].cause
    for name, word in (("fix:fix", "most"), ("fix:fox", 'Did you mean "fix"'), ("fox:fix", "fox"), ("fix", "module:")):
        with pytest.raises(UsageError, match=word):
            encode(records, folder=tmp_path, transform=name)


def test_the_wikitext_example_undoes_the_spacing():
    text = " The \" Gull \" , a 1 @,@ 000 @-@ ton ship ( 1912 ) , was n't Leith 's . \n"
    encoded = encode([{"text": text}], folder=ROOT, transform="examples/wikitext.py:restore")
    assert shown(encoded) == ["The \"Gull\", a 1,000-ton ship (1912), wasn't Leith's.\n" + END]


@pytest.mark.parametrize(
    ("body", "ignore", "refused"),
    [
        ("return {'messages': r['messages']}", (), True),
        ("yield {'messages': r['messages']} if r['tools'] else None", (), True),
        ("return {'messages': r['messages']}", ("tools",), False),
        ("return {**r, 'messages': r['messages']}", (), False),
        ("return {'messages': r['messages'], 'functions': r['tools']}", (), False),
        ("return {'messages': [{'role': 'system', 'content': str(r['tools'])}, *r['messages']]}", (), False),
        ("del r['tools']; return r", (), False),
        ("return {'text': r['messages'][0]['content']}", (), False),
    ],
)
def test_a_chat_does_not_lose_its_tools_unnoticed(tmp_path, body, ignore, refused):
    (tmp_path / "fix.py").write_text(f"def fix(r):\n    {body}\n")
    given = source(transform="fix:fix", ignore=ignore)
    transform = Transform(collect_transform(given, str(tmp_path)), given, engine().spec)
    chat = [{"role": "user", "content": "Oban?"}, {"role": "assistant", "tool_calls": [{"name": "tide_table"}]}]
    with pytest.raises(UsageError, match="--ignore tools") if refused else nullcontext():
        assert len(transform({"id": 1, "messages": chat, "tools": [{"name": "tide_table"}]})) == 1
