"""Every record here spells its own file and line, so the text of a document says what its origin must be."""

import csv
import gzip
import json
import pickle
import random
import re
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from tokenizers import Tokenizer

import prebake
from tests.support import ROOT, dataset_files, status_of, write_jsonl

pytestmark = pytest.mark.usefixtures("threaded_builders")

GOLDEN = ROOT / "tests/golden"
TOKENIZER = Tokenizer.from_file(str(GOLDEN / "inputs/tokenizer/tokenizer.json"))
SETTINGS = {"tokenizer": str(GOLDEN / "inputs/tokenizer"), "unit_size": 1500, "seq_len": 128, "on_error": "skip"}


def record(name, number):
    return {"key": f"{name}#{number}", "text": f"<{name} {number}>" + " the" * (number % 7)}


def untidy_lines(name, count):
    """JSON lines among blank, empty and broken ones."""
    rng = random.Random(name)
    others = ["", "  ", '{"text": ""}', "{broken", "[1, 2]"]
    lines = (rng.choice(others) if n > 3 and rng.random() < 0.3 else json.dumps(record(name, n)) for n in count)
    return "".join(line + rng.choice(["\n", "\r\n"]) for line in lines).encode()


def places_in(ids):
    return [(name, int(number)) for name, number in re.findall(r"<(\S+) (\d+)>", TOKENIZER.decode(list(ids)))]


def place_of(origin):
    return origin.file.rpartition("/")[2], origin.line


@pytest.fixture(scope="module")
def recipe(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    (folder / "long.jsonl").write_bytes(untidy_lines("long.jsonl", range(1, 200)))
    (folder / "packed.jsonl.gz").write_bytes(gzip.compress(untidy_lines("packed.jsonl.gz", range(1, 120))))
    for name in ("small-a.jsonl", "small-b.jsonl", "small-c.jsonl"):
        (folder / name).write_bytes(untidy_lines(name, range(1, 9)))
    (folder / "array.json").write_text(json.dumps([record("array.json", n) for n in range(1, 60)], indent=2))
    table = pa.Table.from_pylist([record("table.parquet", n) for n in range(1, 150)])
    pq.write_table(table, folder / "table.parquet", row_group_size=40)
    with (folder / "sheet.csv").open("w", newline="") as file:
        # After the header, each record takes two lines.
        rows = [{**(r := record("sheet.csv", n)), "text": r["text"] + "\nmore"} for n in range(2, 160, 2)]
        writer = csv.DictWriter(file, ["key", "text"])
        writer.writeheader()
        writer.writerows(rows)
    patterns = ("long*", "packed*", "small*", "array*", "table*", "sheet*")
    return {**SETTINGS, "sources": [{"name": p[:-1], "paths": [str(folder / p)]} for p in patterns]}


@pytest.fixture(scope="module")
def out(recipe, tmp_path_factory):
    folder = tmp_path_factory.mktemp("out")
    prebake.prepare(recipe, folder, id="key", validation=0.2, workers=1)
    return folder


@pytest.fixture
def show(capsys):
    def call(*words):
        assert status_of("show", *words, "--json") == 0
        return json.loads(capsys.readouterr().out)

    return call


@pytest.mark.parametrize("split", ["train", "validation"])
def test_every_document_names_its_record(out, split):
    documents = list(prebake.open(out).documents(split=split))
    assert {document.source for document in documents} == {"long", "packed", "small", "array", "table", "sheet"}
    for document in documents:
        [(name, number)], origin = places_in(document.input_ids), document.origin
        assert (place_of(origin), origin.id, origin.source) == ((name, number), f"{name}#{number}", document.source)
        noun = {"array": "record", "table": "row"}.get(document.source, "line")
        assert f", {noun} {number} " in str(origin)


@pytest.mark.parametrize("settings", [{}, {"packing": "none"}, {"split": "validation"}, {"seq_len": 64, "seed": 3}])
def test_a_row_names_a_record_for_each_of_its_segments(out, settings):
    rows = prebake.open(out).rows(**settings)
    for position in range(0, len(rows), 3):
        origins = rows.origins(position)
        assert list(map(place_of, origins)) == places_in(rows[position]["input_ids"])
        assert {origin.source for origin in origins} == {rows[position].source}


def test_a_document_that_runs_over_rows_is_named_in_each(out):
    data = prebake.open(out)
    rows = data.rows(source="long", packing="concat", seq_len=8, shuffle=False)
    segments = [pair for i, row in enumerate(rows) for pair in zip(rows.origins(i), row["seq_lengths"], strict=True)]
    found = [origin.line for origin, length in segments for _ in range(length)]
    expected = [places_in(d.input_ids)[0][1] for d in data.documents("long") for _ in d.input_ids]
    assert found == expected[: len(found)] and len(expected) - len(found) < 8


def test_a_stream_gives_a_line_or_else_the_offset_of_that_line(recipe, tmp_path):
    rows = prebake.stream(recipe, tmp_path, num_rows=40, workers=1)
    pairs = [pair for i in range(40) for pair in zip(rows.origins(i), places_in(rows[i]["input_ids"]), strict=True)]
    assert any(origin.line is None for origin, _ in pairs) and any(origin.line for origin, _ in pairs)
    for origin, (name, number) in pairs:
        if origin.line is None:
            with open(origin.file, "rb") as file:
                assert file.read(origin.offset).count(b"\n") + 1 == number
                assert json.loads(file.readline()) == record(name, number)
        else:
            assert place_of(origin) == (name, number)


def test_naming_an_id_changes_no_shard(recipe, out, tmp_path):
    data = prebake.prepare(recipe, tmp_path, validation=0.2, workers=1)
    assert dataset_files(tmp_path / "shards") == dataset_files(out / "shards")
    assert data.documents()[0].origin.id is None


def test_lines_follow_an_edit_above_them_although_their_shards_are_reused(tmp_path):
    path = tmp_path / "d.jsonl"
    path.write_text("".join(f"{json.dumps(record('d', n)):<49}\n" for n in range(1, 121)))
    before = [d.origin.line for d in prebake.prepare(path, tmp_path / "out", **SETTINGS, workers=1).documents()]
    lines = path.read_text().splitlines(keepends=True)
    path.write_text("".join(["\n" * len(lines[0]), *lines[1:]]))
    after = [d.origin.line for d in prebake.prepare(path, tmp_path / "out", **SETTINGS, workers=1).documents()]
    assert before == list(range(1, 121))
    assert after == [line + len(lines[0]) - 1 for line in before[1:]]


def test_a_dataset_of_release_1_gets_origins_from_prepare(tmp_path, caplog):
    out = shutil.copytree(GOLDEN / "recorded/gzip/dataset", tmp_path / "out")
    shards, old = dataset_files(out / "shards"), prebake.open(out)
    assert old.documents()[0].origin is None and set(old.rows().origins(0)) == {None}
    assert status_of("show", out) == 0
    assert "prebake prepare again" in caplog.text
    data = prebake.prepare(GOLDEN / "inputs/gzip.yaml", out, workers=1)
    assert all(document.origin.line for document in data.documents())
    assert dataset_files(out / "shards").items() >= shards.items()


def test_a_document_prints_as_its_text_also_after_pickling(tmp_path):
    path = write_jsonl(tmp_path / "d.jsonl", [{"prompt": "Say \x1b[2J:", "completion": " tide"}])
    document = pickle.loads(pickle.dumps(prebake.prepare(path, tmp_path / "out", **SETTINGS).documents()[0]))
    assert str(document) == r"Say \x1b[2J:⟦ tide<|im_end|>⟧"
    assert repr(document).endswith(f"d.jsonl, line 1\n{document}")


def test_show_traces_the_rows_that_a_loader_gives_at_a_step(out, show):
    from prebake.torch import Loader

    rows = prebake.open(out).rows(seed=5)
    batch = next(batch for batch in Loader(rows, 4) if batch.step == 2)
    shown = show(out, "--step", 2, "--global-batch-size", 4, "--seed", 5)
    places = [(piece["origin"]["file"].rpartition("/")[2], piece["origin"]["line"]) for piece in shown]
    assert places == places_in(batch["input_ids"].flatten().tolist())
    assert batch.sources == list({piece["row"]: piece["source"] for piece in shown}.values())
    assert show(out, "--row", 9, "--seed", 5) == [piece for piece in shown if piece["row"] == 9]


def test_show_searches_text_and_draws_at_random(out, show):
    found = show(out, "--search", "rquet 1", "-n", 500)
    expected = [d.origin.line for d in prebake.open(out).documents("table") if str(d.origin.line).startswith("1")]
    assert [piece["origin"]["line"] for piece in found] == expected != []
    drawn = [show(out, "--random", "-n", 12, "--seed", seed) for seed in (1, 1, 2)]
    assert drawn[0] == drawn[1] != drawn[2]
    assert all(places_in(piece["input_ids"])[0][1] == piece["origin"]["line"] for piece in drawn[2])


@pytest.mark.parametrize(("flags", "column"), [([], "origin"), (["--rows"], "origins")])
def test_a_parquet_export_can_carry_origins(out, tmp_path, flags, column):
    assert status_of("export", out, "--to", "parquet", "--origins", *flags, "-o", tmp_path / "export") == 0
    exported = pq.read_table(next((tmp_path / "export").glob("*.parquet"))).to_pylist()
    for row in exported:
        origins = row[column] if flags else [row[column]]
        assert [(o["file"].rpartition("/")[2], o["line"]) for o in origins] == places_in(row["input_ids"]) != []


def test_the_report_names_the_records_of_its_samples(out, tmp_path):
    assert status_of("report", out, "-o", tmp_path / "report.html") == 0
    page = (tmp_path / "report.html").read_text()
    named = re.findall(r"([\w.-]+), (?:line|row|record) (\d+) \(id ", page)
    assert named and all(f"&lt;{name} {number}&gt;" in page for name, number in named)
