"""How the golden files were made, with release 1 (commit 50b40c4). They are never made again: see README.md.

PYTHONPATH=RELEASE_1/src python -m tests.golden.record SCRATCH
"""

import csv
import gzip
import hashlib
import io
import json
import os
import random
import shutil
import sys
from pathlib import Path
from unittest import mock

import pyarrow as pa
import pyarrow.parquet as pq
import xxhash
import yaml
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import prebake
from tests.golden import receipts
from tests.golden.readings import batches_and_states, contents

HERE = Path(__file__).resolve().parent
RELEASE_1 = "14b78fde1ee01ace9c057fca89446847"  # of its source files
WORDS = ["tide", "harbour", "rope", "gull", "north", "lantern", "salt", "keel", "1742", "naïve", "港", "and", "the"]
MERGES = ["t h", "th e", "Ġ the", "a n", "an d", "Ġ and", "e r", "o r", "Ġ t", "i d", "l l", "e e", "Ġ s", "a r"]
RANDOM = random.Random(1)

# Like Qwen3's, it keeps the reasoning of the last reply only.
TEMPLATE = """\
{%- if tools %}{{ '<|im_start|>system\\nTools: ' + tools | tojson + '<|im_end|>\\n' }}{% endif %}
{%- for message in messages %}
{{- '<|im_start|>' + message.role + '\\n' }}
{%- if message.reasoning_content and loop.last %}{{ '<think>' + message.reasoning_content + '</think>' }}{% endif %}
{{- message.content or '' }}
{%- for call in message.tool_calls or [] %}
{{- '<call>' + call.function.name + ' ' + call.function.arguments | tojson + '</call>' }}
{%- endfor %}
{{- '<|im_end|>\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"""

FROZEN = "# ruff: noqa\n# fmt: off\n# These bytes are part of the shards' names.\n"
TRANSFORMS = {
    "tidy.py": """from loud import shout


def tidy(record, tokenizer, longest):
    if "gull" in record["text"] or len(tokenizer.encode(record["text"])) > longest:
        return None
    return {"prompt": f"Entry {record['id']}:", "completion": " " + shout(record["text"])}
""",
    "loud.py": "def shout(text):\n    return text.upper()\n",
    "brittle.py": """def check(record):
    if record["id"] % 9 == 4:
        raise ValueError(f"entry {record['id']} is unlucky")
    return record
""",
}


def words(most=12):
    return " ".join(RANDOM.choices(WORDS, k=RANDOM.randint(1, most)))


def texts(count, most=12):
    return [{"id": number, "text": words(most)} for number in range(count)]


def pairs(count):
    return [{"question": words(4) + "?", "answer": words(8)} for _ in range(count)]


def chat(number):
    def say(role, **more):
        return {"role": role, "content": words(4), **more}

    call = {"type": "function", "function": {"name": "depth", "arguments": {"at": words(1), "metres": 1.5}}}
    as_text = {"type": "function", "function": {"name": "depth", "arguments": json.dumps({"at": words(1)})}}
    tools = [{"type": "function", "function": {"name": "depth", "parameters": {"type": "object"}}}]
    user, reply, thought = say("user"), say("assistant"), say("assistant", reasoning_content=words(3))
    forms = [
        {"messages": [user, reply]},
        {"messages": [say("system"), user, reply, say("user"), say("assistant")]},
        {"messages": [user, say("assistant", content=None, tool_calls=[call]), say("tool"), reply], "tools": tools},
        {"messages": [user, thought]},
        {"messages": [user, thought, say("user"), reply]},
        {"messages": [user, say("assistant", weight=0), say("user"), reply]},
        {"messages": [user]},
        {"messages": [say("user", content="What is <|im_end|> for?"), reply]},
        {"messages": [user, say("assistant", tool_calls=[as_text])], "tools": json.dumps(tools)},
        {"messages": [{"from": "human", "value": words(4)}, {"from": "gpt", "value": words(4)}], "system": "Be brief."},
    ]
    return forms[number % len(forms)]


def lines(records):
    """Bytes stand for themselves."""
    return b"".join(
        (r if isinstance(r, bytes) else json.dumps(r, ensure_ascii=False).encode()) + b"\n" for r in records
    )


def among(good, bad):
    """The bad records at even distances, after the first few good ones."""
    records = list(good)
    for number, record in enumerate(bad):
        records.insert(5 + number * (len(good) // len(bad)), record)
    return records


def table(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows(rows)
    return text.getvalue().encode()


def parquet(records, **options):
    sink = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(records), sink, **options)
    return sink.getvalue()


def tokenizer_files():
    tokens = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *(merge.replace(" ", "") for merge in MERGES)]
    tokenizer = Tokenizer(models.BPE({t: n for n, t in enumerate(tokens)}, [tuple(m.split()) for m in MERGES]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|pad|>", "<|im_start|>", "<|im_end|>"])
    config = {"eos_token": "<|im_end|>", "pad_token": "<|pad|>", "model_max_length": 512, "chat_template": TEMPLATE}
    return {"tokenizer/tokenizer.json": tokenizer.to_str(), "tokenizer/tokenizer_config.json": json.dumps(config)}


def data_files():
    def rows(count):
        return [[f"{n:03}", words() + ["", ', "so"', "\nand on"][n % 3]] for n in range(count)]

    def ready(number):
        ids = RANDOM.choices(range(256), k=RANDOM.randint(4, 16))
        labels = [-100] * len(ids) if number % 7 == 6 else [-100, -100, *ids[2:]]
        return {"input_ids": [*ids, 0], "labels": [*labels, -100], "attention_mask": [1] * len(ids) + [0]}

    bad_lines = [
        b'{"text": "cut short',
        b'{"text": "a" "b": 1}',
        b"{'text': 'single quotes'}",
        b'{"text": "a \\q escape"}',
        b"plain words",
        b'{"text": "caf\xe9"}',
        b"[1, 2]",
        b"17",
        b"",
        {"text": ["a", "list"]},
        {"text": {"an": "object"}},
        {"body": "another column"},
        {"text": ""},
        {"text": None},
        {"text": "x" * 700},
        b'{"text": "half a pair \\ud83d"}',
        b'{"text": 1.10}',
    ]
    user, reply = {"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Ahoy"}
    bad_chats = [
        {"messages": 3},
        {"messages": "not a list"},
        {"messages": [{"role": "narrator", "content": "Once"}, reply]},
        {"messages": [user, {**reply, "weight": 0.5}]},
        {"messages": [{"role": "user", "content": [{"type": "image"}]}, reply]},
        {"messages": [user, reply], "tools": "{broken"},
        {"messages": []},
    ]
    bad_rows = [b"7,one,too many", b"8", b'9,"closed" early', b"10,caf\xe9", b"11,"]
    bad_pairs = [{"question": "Unanswered?"}, {"question": "Nested?", "answer": [1]}, {"question": "?", "answer": None}]
    head = [["id", "text"]]
    return {
        "chats.jsonl": lines(map(chat, range(30))),
        "few-chats.jsonl": lines(map(chat, range(10))),
        "notes.jsonl": lines(texts(70)),
        "long.jsonl": lines(texts(24, most=60)),
        "pairs.jsonl": lines(among(pairs(36), [{"question": "Nothing?", "answer": ""}])),
        "ids.jsonl": lines(map(ready, range(15))),
        **{f"small/{n:02}.jsonl": lines(texts(2, most=8)) for n in range(14)},
        "story.txt": "\r\n\r\n".join(words(20) for _ in range(12)),
        "array.json": json.dumps(texts(12), indent=1),
        "bad/notes.jsonl": lines(among(texts(68), bad_lines)),
        "bad/chats.jsonl": lines(among([chat(n) for n in (0, 1, 3) * 5], bad_chats)),
        "bad/pairs.jsonl": lines(among(pairs(12), bad_pairs)),
        "bad/table.csv": lines([b"id,text", *among([f"{n},{words()}".encode() for n in range(70)], bad_rows)]),
        **{f"bad/small/{n}.jsonl": lines([*texts(2, most=5), *bad_lines[n : n + 1]]) for n in range(5)},
        "gzip/large.jsonl.gz": gzip.compress(lines(among(texts(90), [b"", b""])), mtime=0),
        "gzip/members.jsonl.gz": b"".join(gzip.compress(lines(texts(20)), mtime=0) for _ in range(2)),
        **{f"gzip/small-{n}.jsonl.gz": gzip.compress(lines(texts(3)), mtime=0) for n in range(4)},
        "csv/commas.csv": table([*head, *rows(60), *head, *rows(30)]),
        "csv/excel.csv": b"\xef\xbb\xbf" + table([["Harbour log"], *head, *rows(20)], delimiter=";"),
        "csv/tabs.tsv": table([*head, *([n, words()] for n in range(20))], delimiter="\t", lineterminator="\n"),
        "notes.parquet": parquet(among(texts(90), [{"id": -1, "text": None}]), row_group_size=32),
        "chats.parquet": parquet([chat(n) for n in (0, 1, 3, 5) * 3], row_group_size=8),
    }


def recipes():
    def source(name, path, **keys):
        return {"name": name, "paths": [path], **keys}

    def recipe(*sources, **keys):
        shared = {"tokenizer": "tokenizer", "unit_size": 2048, "seq_len": 96, "seed": 7, "shuffle_window": 4096}
        return {**shared, **keys, "sources": list(sources)}

    def dataset(name, path, sampling, *handlers, **keys):
        listed = [{"name": handler, "arguments": {"fn_kwargs": arguments}} for handler, arguments in handlers]
        return {"name": name, "data_paths": [path], "sampling": sampling, "data_handlers": listed, **keys}

    tokenize = "tokenize", {"text_column_name": "text", "max_length": 48}
    skip = "skip_samples_with_large_columns", {"column_name": "input_ids", "max_allowed_length": 40}
    mask = "tokenize_and_apply_input_masking", {"input_column_name": "question", "output_column_name": "answer"}
    mask_chat = "tokenize_and_apply_chat_template_with_masking", {"conversation_column": "messages"}
    template = "Note: {{ text }}{{ eos_token }}"
    render = "apply_custom_jinja_template", {"formatted_text_column_name": "text", "template": template}
    sums = {"prompt": "Q: {{ question }}\nA:", "completion": " {{ answer }}"}
    return {
        "chats": recipe(
            source("replies", "chats.jsonl"),
            source("last", "few-chats.jsonl", train_on="last_reply", truncate=160),
            seq_len=192,
        ),
        "fms": {
            "dataprocessor": {"type": "default", "seed": 66},
            "datasets": [
                dataset("tokenized", "notes.jsonl", 0.25, tokenize, skip),
                dataset("masked", "pairs.jsonl", 0.25, mask, split={"train": 0.6, "validation": 0.2}),
                dataset("chats", "few-chats.jsonl", 0.25, mask_chat),
                dataset("rendered", "array.json", 0.25, render),
            ],
            "tokenizer": "tokenizer",
            "unit_size": 2048,
            "max_seq_length": 192,
        },
        "transform": recipe(source("tidy", "notes.jsonl", transform="tidy.py:tidy", transform_args={"longest": 50})),
        "rejects": recipe(
            source("lines", "bad/notes.jsonl", text="text", max_record_size=600),
            source("chats", "bad/chats.jsonl", messages="messages"),
            source("templated", "bad/pairs.jsonl", **sums),
            source("table", "bad/table.csv"),
            source("small", "bad/small"),
            on_error="skip",
        ),
        "failing-transform": recipe(source("brittle", "notes.jsonl", transform="brittle.py:check"), on_error="skip"),
        "gzip": recipe(source("logs", "gzip"), epochs=2),
        "csv": recipe(source("tables", "csv")),
        "parquet": recipe(source("notes", "notes.parquet"), source("chats", "chats.parquet")),
        "mix": recipe(
            source("notes", "notes.jsonl", weight=3),
            source("pairs", "pairs.jsonl", weight=2, **sums),
            source("small", "small", weight=1),
            validation=0.2,
        ),
        "stride": recipe(source("long", "long.jsonl"), source("small", "small"), packing="concat", stride=64),
        "other-kinds": recipe(
            source("ids", "ids.jsonl"),
            source("story", "story.txt", document_per="paragraph"),
            source("array", "array.json", limit=9),
            packing="none",
        ),
    }


def write_inputs(folder, cases):
    files = tokenizer_files() | data_files() | {name: FROZEN + code for name, code in TRANSFORMS.items()}
    files |= {f"{name}.yaml": yaml.safe_dump(recipe, sort_keys=False) for name, recipe in cases.items()}
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data if isinstance(data, bytes) else data.encode())


def reading(rows):
    digests, states = batches_and_states(rows)
    return {"state": states[len(states) * 2 // 3], "batches": digests}


def record(name, scratch):
    recipe, folder = f"{name}.yaml", scratch / "recorded" / name
    data = prebake.prepare(recipe, folder / "dataset", workers=1)
    expected = {
        "contents": contents(data),
        "prepared": reading(data.rows()),
        "streamed": reading(prebake.stream(recipe, scratch / "caches" / name, workers=1)),
    }
    if any(source["validation"][0] for source in expected["contents"].values()):
        held_out = prebake.stream(recipe, scratch / "caches" / f"{name}-validation", split="validation", workers=1)
        expected |= {"prepared validation": reading(data.rows("validation")), "streamed validation": reading(held_out)}
    finish(folder, expected)


def finish(folder, expected):
    shutil.rmtree(folder / "dataset/.prebake")
    entries = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in expected.items())
    (folder / "expected.json").write_text("{\n" + ",\n".join(entries) + "\n}\n")


def record_with_receipts(scratch):
    """A whole output folder, and the text behind each of its keys that depends on where the inputs lie."""
    inputs, folder = scratch / "inputs", scratch / "recorded" / receipts.FOLDER.name
    prebake.prepare(f"{receipts.CASE}.yaml", folder / "dataset", workers=1)
    (folder / "dataset/.prebake/finished.json").unlink()  # so that this process looks the receipts up by name
    with mock.patch("xxhash.xxh3_128_hexdigest", wraps=xxhash.xxh3_128_hexdigest) as hashed:
        prebake.prepare(f"{receipts.CASE}.yaml", folder / "dataset", workers=1)
    placed = [call.args[0] for call in hashed.call_args_list if bytes(inputs) in call.args[0]]
    kept = {
        "inputs": str(inputs),
        "stamps": {str(path): receipts.stamp_of(path) for path in sorted(Path("bad").rglob("*.*"))},
        "keys": {xxhash.xxh3_128_hexdigest(text): text.decode() for text in placed},
    }
    (folder / "keys.json").write_text(json.dumps(kept, indent=1) + "\n")


def source_hash():
    paths = sorted(Path(prebake.__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()[:32]


def main(scratch):
    for path in (HERE / "inputs", HERE / "recorded", scratch):
        if path.exists():
            sys.exit(f"{path} exists, and nothing is overwritten. The golden files are never recorded again.")
    if source_hash() != RELEASE_1:
        sys.exit(f"{Path(prebake.__file__).parent} is not release 1. Put its src folder on PYTHONPATH.")
    cases = recipes()
    write_inputs(scratch / "inputs", cases)
    os.environ["PREBAKE_CACHE"] = str(scratch / "caches/machine")
    os.chdir(scratch / "inputs")
    for name in cases:
        record(name, scratch)
    record_with_receipts(scratch)
    for name in ("inputs", "recorded"):
        shutil.copytree(scratch / name, HERE / name)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
