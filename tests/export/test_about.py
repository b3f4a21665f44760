"""The tokenizer, the records and the card that come with every export."""

import json
import re
import shutil

import pyarrow.parquet as pq
import pytest
from markdown_it import MarkdownIt

import prebake
from tests.support import GPT2, SMOL, gpt2_ids, ids_of, sentences, status_of, write_jsonl

pytestmark = pytest.mark.usefixtures("threaded_workers")

TEXTS = [f"{n} {text}" for n, text in enumerate(sentences(90))]
RECORDS = [{"text": text, "uuid": f"r{n}", "score": n / 2 if n % 3 else None} for n, text in enumerate(TEXTS)]


def export(dataset, to, destination, *flags):
    assert status_of("export", dataset, "--to", to, "-o", destination, *flags) == 0


def lines(about, split="train"):
    return [json.loads(line) for line in (about / f"records-{split}.jsonl").read_text().splitlines()]


def line_of(number):
    return {"source": "web", "id": f"r{number}", "columns": {"score": RECORDS[number]["score"]}}


@pytest.fixture(scope="module")
def web(tmp_path_factory):
    folder = tmp_path_factory.mktemp("about")
    source = {"name": "web", "paths": write_jsonl(folder / "web.jsonl", RECORDS), "id": "uuid", "keep": ["score"]}
    settings = {"tokenizer": GPT2, "seq_len": 64, "unit_size": 4000, "validation": 0.2}
    prebake.prepare({"sources": [source]}, folder / "out", **settings, workers=1)
    return folder / "out"


def test_each_document_has_its_record_and_the_data_no_new_column(web, tmp_path):
    export(web, "parquet", tmp_path, "--where", "score > 5")
    table, records = pq.read_table(tmp_path), lines(tmp_path / "__about__")
    numbers = [gpt2_ids(TEXTS).index(ids) for ids in table["input_ids"].to_pylist()]
    assert 30 < len(numbers) < 60
    assert records == [line_of(number) for number in numbers]
    assert table.column_names == ["input_ids", "labels"]


def test_each_row_has_the_records_of_its_documents(web, tmp_path):
    export(web, "megatron-bridge", tmp_path)
    rows = prebake.open(web).rows()
    expected = [[line_of(origin.line - 1) for origin in rows.origins(n)] for n in range(len(rows))]
    assert [line["documents"] for line in lines(tmp_path / "__about__")] == expected


def test_a_sample_that_mds_leaves_out_has_no_record(tmp_path):
    labels = {"a": [-100, 2, 3, 4], "b": [-100, -100, -100, 4], "c": [-100, 2, 3, 4]}
    records = [{"input_ids": [1, 2, 3, 4], "labels": own, "uuid": name} for name, own in labels.items()]
    prebake.prepare(write_jsonl(tmp_path / "d.jsonl", records), tmp_path / "out", tokenizer=GPT2, id="uuid", workers=1)
    export(tmp_path / "out", "mds", tmp_path / "m", "--seq-len", "2", "--overlong", "split", "--no-shuffle")
    [shard] = json.loads((tmp_path / "m/index.json").read_text())["shards"]
    ids = [line["documents"][0]["id"] for line in lines(tmp_path / "m/__about__")]
    assert (sorted(ids), shard["samples"]) == (["a", "a", "b", "c", "c"], 5)


@pytest.mark.parametrize(("to", "name"), [("parquet", ""), ("datasets", ""), ("megatron", "train")])
def test_prebake_reads_only_the_data_of_an_export(web, tmp_path, to, name):
    export(web, to, tmp_path / "x" / name)
    again = prebake.prepare(tmp_path / "x", tmp_path / "again", tokenizer=GPT2, workers=1)
    assert ids_of(again.documents()) == ids_of(prebake.open(web).documents())


def test_a_prefix_that_is_used_again_keeps_nothing_of_the_earlier_export(web, mixed, tmp_path):
    for prefix in ("a", "b"):
        export(web, "megatron", tmp_path / prefix)
    for path in tmp_path.glob("a.*"):
        path.unlink()
    export(mixed, "megatron", tmp_path / "a", "--drop-masks")
    assert [path.parent.name for path in tmp_path.rglob("*.jsonl")] == ["b"]


def test_the_template_is_that_of_the_exported_source(tmp_path):
    chat = [{"role": "user", "content": "Tide?"}, {"role": "assistant", "content": "Low."}]
    path = write_jsonl(tmp_path / "chats.jsonl", [{"messages": chat}])
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}<|im_end|>{% endfor %}"
    template += "{% if add_generation_prompt %}assistant:{% endif %}"
    sources = [{"name": "usual", "paths": path}, {"name": "own", "paths": path, "chat_template": template}]
    prebake.prepare({"sources": sources}, tmp_path / "out", tokenizer=SMOL, workers=1)
    export(tmp_path / "out", "parquet", tmp_path / "x", "--source", "own")
    assert (tmp_path / "x/__about__/tokenizer/chat_template.jinja").read_text() == template


def test_a_card_has_users_text_as_text_and_no_path(web, tmp_path):
    column, prefix = "`` <img src=x> [a](b)\n# c", "it's {a} ```"
    model = shutil.copytree(next(web.glob("tokenizers/*")), tmp_path / "private" / "<b>*tuned*")
    path = write_jsonl(tmp_path / "private/d.jsonl", [{"text": "Low tide", column: 1}])
    prebake.prepare(path, tmp_path / "out", tokenizer=model / "tokenizer.json", keep=[column], workers=1)
    export(tmp_path / "out", "megatron", tmp_path / "x" / prefix)
    blocks = MarkdownIt().parse((tmp_path / "x/__about__" / prefix / "README.md").read_text())
    spans = [span for block in blocks for span in block.children or ()]
    assert {span.type for span in spans} <= {"text", "code_inline", "softbreak"}
    assert {"<b>*tuned*", column.replace("\n", "\\n")} <= {span.content for span in spans}
    [code] = [block.content for block in blocks if block.type == "fence"]
    assert prefix in compile(code, "card", "exec").co_consts
    for file in filter(lambda path: path.is_file(), (tmp_path / "x").rglob("*")):
        assert tmp_path.name.encode() not in file.read_bytes()


@pytest.mark.slow
@pytest.mark.parametrize("to", ["parquet", "datasets", "megatron-bridge"])  # read_back.py runs the other two
def test_the_cards_code_runs_and_datasets_still_loads_the_folder(web, tmp_path, monkeypatch, to):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    export(web, to, tmp_path / "x", "--split", "validation", "--packing", "none", "--seq-len", "512")
    monkeypatch.chdir(tmp_path / "x")
    card, names = (tmp_path / "x/__about__/README.md").read_text(), {}
    assert f"`{GPT2}`" in card
    exec(re.search(r"(?ms)^```python\n(.*?)^```$", card)[1], names)
    ids = names["data"]["input_ids"].to_pylist() if to == "megatron-bridge" else list(names["data"]["input_ids"])
    texts = [TEXTS[int(line["documents"][0]["id"][1:])] for line in lines(tmp_path / "x/__about__", "validation")]
    assert texts
    assert names["tokenizer"].batch_decode(ids, skip_special_tokens=True) == texts
    if to != "datasets":
        loaded = datasets.load_dataset(str(tmp_path / "x"))
        assert {split: list(rows["input_ids"]) for split, rows in loaded.items()} == {"train": ids}
