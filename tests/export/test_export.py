import errno
import json
import os
import shutil
import signal
import struct
import subprocess
from itertools import accumulate, chain, pairwise
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

import prebake
from prebake.documents import DocumentBatch
from prebake.export import chunks, mds, megatron, run, tables
from tests.fms.configs import examples
from tests.support import GPT2, gpt2_ids, ids_of, python_of, status_of, write_jsonl

FORMATS = ["parquet", "datasets", "megatron", "megatron-bridge", "mds"]


def export(dataset, to, destination, *flags):
    return status_of("export", dataset, "--to", to, "-o", destination, *flags)


def columns(folder):
    return pq.read_table(folder).to_pydict()


def samples(folder):
    """The values of an MDS folder's one column, by the format's description."""
    for shard in json.loads((folder / "index.json").read_text())["shards"]:
        data = (folder / shard["raw_data"]["basename"]).read_bytes()
        assert len(data) == shard["raw_data"]["bytes"] <= shard["size_limit"]
        count, *offsets = struct.unpack_from(f"<{shard['samples'] + 2}I", data)
        yield from (data[offsets[i] + 4 : offsets[i + 1]] for i in range(count))


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_TOKENS", 300)
    monkeypatch.setattr(tables, "FILE_TOKENS", 2000)
    monkeypatch.setattr(mds, "SHARD_SIZE", 4000)
    monkeypatch.setattr(megatron, "_STEP", 7)


def test_parquet_holds_the_documents_and_their_masks(mixed, tmp_path, capsys):
    assert export(mixed, "parquet", tmp_path / "new/p") == 0
    assert list(zip(*columns(tmp_path / "new/p").values(), strict=True)) == examples(prebake.open(mixed))
    assert len(list(tmp_path.glob("new/p/*.parquet"))) > 1
    said = capsys.readouterr()
    assert "weights are not applied" in said.err
    assert "--split validation" in said.out


def test_a_split_and_a_source_are_chosen(mixed, tmp_path, capsys):
    assert export(mixed, "parquet", tmp_path, "--split", "validation", "--source", "notes") == 0
    assert columns(tmp_path)["input_ids"] == ids_of(prebake.open(mixed).documents("notes", "validation"))
    assert export(mixed, "parquet", tmp_path / "none", "--split", "validation", "--source", "pairs") == 1
    assert "no validation documents" in capsys.readouterr().err


def test_parquet_rows_are_the_loaders_rows(mixed, tmp_path, capsys):
    assert export(mixed, "parquet", tmp_path, "--seq-len", "16", "--seed", "3", "--overlong", "cut") == 0
    rows = list(prebake.open(mixed).rows(seq_len=16, seed=3, overlong="cut"))
    assert columns(tmp_path) == {key: [row[key].tolist() for row in rows] for key in rows[0]}
    warnings = capsys.readouterr().err
    assert "lets attention cross" in warnings
    assert "are cut" in warnings


@pytest.mark.parametrize("flags", [(), ("--packing", "none")])
def test_masks_are_dropped_on_request(mixed, tmp_path, flags):
    assert export(mixed, "parquet", tmp_path, "--drop-masks", *flags) == 0
    ids, labels = columns(tmp_path).values()
    assert [row[1:] for row in ids] == [row[1:] for row in labels]


@pytest.mark.parametrize(
    ("to", "flags", "words"),
    [
        ("megatron", (), '"pairs" has loss masks'),
        ("megatron", ("--rows", "--drop-masks"), "its own rows"),
        ("mds", ("--source", "notes", "--stride", "64"), "overlap"),
        ("parquet", ("--source", "note"), 'Did you mean "notes"'),
    ],
)
def test_what_a_format_cannot_hold_is_refused(mixed, tmp_path, capsys, to, flags, words):
    assert export(mixed, to, tmp_path / "x", *flags) == 2
    assert words in capsys.readouterr().err
    assert not os.listdir(tmp_path)


def test_megatrons_index_points_at_each_document(mixed, tmp_path):
    assert export(mixed, "megatron", tmp_path / "m", "--drop-masks") == 0
    documents = ids_of(prebake.open(mixed).documents())
    count, lengths = len(documents), [len(ids) for ids in documents]
    starts = [2 * sum(lengths[:number]) for number in range(count)]
    layout = f"<9sQBQQ{count}i{count}q{count + 1}q"
    expected = struct.pack(layout, b"MMIDIDX\0\0", 1, 8, count, count + 1, *lengths, *starts, *range(count + 1))
    assert (tmp_path / "m.idx").read_bytes() == expected
    assert np.fromfile(tmp_path / "m.bin", "<u2").tolist() == [*chain(*documents)]


@pytest.mark.parametrize(
    "settings", [{}, {"packing": "none"}, {"seq_len": 16, "packing": "concat", "stride": 8, "source": "notes"}]
)
def test_megatron_bridge_would_train_on_the_labels_of_the_rows(mixed, tmp_path, capsys, settings):
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]
    assert export(mixed, "megatron-bridge", tmp_path, *flags) == 0
    assert "attention" not in capsys.readouterr().err
    schema = pq.read_schema(tmp_path / "part-00000.idx.parquet")
    types = {field.name: str(field.type.value_type) for field in schema}
    assert types == {"input_ids": "int32", "loss_mask": "int8", "seq_start_id": "int32"}
    for packed, row in zip(pq.read_table(tmp_path).to_pylist(), prebake.open(mixed).rows(**settings), strict=True):
        ids, mask, starts = packed.values()
        assert (ids, len(mask)) == (row["input_ids"].tolist(), len(ids))
        assert starts == [0, *accumulate(row["seq_lengths"][:-1].tolist())]
        for start, stop in pairwise([*starts, len(ids)]):
            # Its collator pairs each sequence's mask, less the last value, with the ids from the second on.
            labels = np.where(mask[start : stop - 1], ids[start + 1 : stop], -100)
            assert (labels.tolist(), mask[stop - 1]) == (row["labels"][start + 1 : stop].tolist(), 0)


def test_mds_for_pretraining_holds_every_token_in_rows(mixed, tmp_path):
    assert export(mixed, "mds", tmp_path, "--source", "notes") == 0
    rows = [np.frombuffer(value[2:], "<i4").tolist() for value in samples(tmp_path)]
    assert [*chain(*rows)] == [*chain(*ids_of(prebake.open(mixed).documents("notes")))]
    assert max(map(len, rows)) == 128


def test_mds_for_fine_tuning_keeps_the_masks_as_turns(tmp_path, capsys):
    ready = [([1, 2, 3, 4, 5, 6], [-100, 2, 3, -100, 5, -100]), ([7, 8], [7, 8])]
    records = write_jsonl(tmp_path / "d.jsonl", [{"input_ids": ids, "labels": labels} for ids, labels in ready])
    prebake.prepare([records], tmp_path / "data", tokenizer=GPT2)
    assert export(tmp_path / "data", "mds", tmp_path / "m") == 0
    assert [json.loads(value) for value in samples(tmp_path / "m")] == [
        [{"input_ids": [1], "labels": [2, 3]}, {"input_ids": [4], "labels": [5]}],
        [{"input_ids": [], "labels": [7, 8]}],
    ]
    warnings = capsys.readouterr().err
    assert "target_responses: all" in warnings
    assert "1 samples lose" in warnings


@pytest.mark.parametrize(
    ("to", "destination", "status"),
    [("parquet", ".", 2), ("mds", "m.bin", 2), ("megatron", "m", 2), ("megatron", "m.bin/x", 1), ("megatron", "n/", 2)],
)
def test_the_users_files_are_left_alone(mixed, tmp_path, to, destination, status):
    (tmp_path / "m.bin").write_text("mine")
    assert export(mixed, to, f"{tmp_path}/{destination}", "--drop-masks") == status
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"m.bin": "mine"}


@pytest.mark.parametrize("to", FORMATS)
@pytest.mark.parametrize("ending", ["full disk", signal.SIGINT, signal.SIGTERM])
def test_a_failed_export_leaves_nothing(mixed, tmp_path, monkeypatch, capsys, to, ending):
    reader = "row_chunks" if to == "megatron-bridge" else "document_chunks"

    def failing(*arguments):
        yield from getattr(chunks, reader)(*arguments)
        if ending == "full disk":
            raise OSError(errno.ENOSPC, "full")
        signal.raise_signal(ending)

    monkeypatch.setattr(run, reader, failing)
    try:
        status = export(mixed, to, tmp_path / "x", *(["--drop-masks"] if to == "megatron" else []))
    except SystemExit as exit:
        status = exit.code
    assert status == (1 if ending == "full disk" else 130)
    assert "Nothing was exported" in capsys.readouterr().err
    assert not os.listdir(tmp_path)


def stamps(folder):
    return {path: (path.stat().st_ino, path.stat().st_mtime_ns) for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("to", FORMATS)
def test_the_same_export_again_succeeds_without_writing(mixed, tmp_path, capsys, to):
    flags = ["--source", "notes"]
    assert export(mixed, to, tmp_path / "out/x", *flags) == 0
    before = stamps(tmp_path / "out")
    shutil.copytree(mixed, tmp_path / "moved")
    if to not in ("mds", "megatron-bridge"):  # whose rows are packed first
        shutil.rmtree(tmp_path / "moved/shards")  # so nothing is read either
    assert export(tmp_path / "moved", to, tmp_path / "out/x", *flags) == 0
    assert "already. Nothing was written" in capsys.readouterr().out

    for other in (["--drop-masks"], [*flags, "--split", "validation"], [*flags, "--seed", "5"]):
        assert export(mixed, to, tmp_path / "out/x", *other) == 2
    assert stamps(tmp_path / "out") == before


def test_an_export_of_other_data_or_with_changed_files_is_refused(tmp_path, capsys):
    for name, text in (("a", "High tide"), ("b", "Low tide")):
        prebake.prepare([write_jsonl(tmp_path / "d.jsonl", [text])], tmp_path / name, tokenizer=GPT2, workers=1)
    assert export(tmp_path / "a", "parquet", tmp_path / "x") == 0
    assert export(tmp_path / "b", "parquet", tmp_path / "x") == 2
    assert "holds another export" in capsys.readouterr().err

    part = tmp_path / "x/part-00000.parquet"
    whole, later = part.read_bytes(), part.stat().st_mtime + 60
    for content, status in ((whole, 0), (whole[::-1], 2), (whole[:-1], 2)):
        part.write_bytes(content)
        os.utime(part, (later, later))
        assert export(tmp_path / "a", "parquet", tmp_path / "x") == status


@pytest.mark.parametrize("to", FORMATS)
def test_an_export_that_was_killed_among_its_moves_is_finished(mixed, tmp_path, to):
    assert export(mixed, to, tmp_path / "x", "--drop-masks") == 0
    whole = {path: path.read_bytes() for path in stamps(tmp_path)}
    max(whole).unlink()
    assert export(mixed, to, tmp_path / "x", "--drop-masks") == 0
    assert {path: path.read_bytes() for path in stamps(tmp_path)} == whole


def test_two_that_export_the_same_at_once_both_succeed(mixed, tmp_path, monkeypatch):
    def overtaken(*arguments):
        monkeypatch.setattr(run, "document_chunks", chunks.document_chunks)
        assert export(mixed, "parquet", tmp_path / "x") == 0
        yield from chunks.document_chunks(*arguments)

    monkeypatch.setattr(run, "document_chunks", overtaken)
    assert export(mixed, "parquet", tmp_path / "x") == 0
    assert os.listdir(tmp_path) == ["x"]
    assert columns(tmp_path / "x")["input_ids"] == ids_of(prebake.open(mixed).documents())


@pytest.mark.slow
def test_datasets_opens_both_splits_from_disk(mixed, tmp_path):
    import datasets

    data = prebake.open(mixed)
    assert export(mixed, "datasets", tmp_path / "d") == 0
    loaded = datasets.load_from_disk(tmp_path / "d")
    assert len(loaded["train"].cache_files) > 1
    for split in ("train", "validation"):
        expected = [{"input_ids": i, "labels": y, "attention_mask": [1] * len(i)} for i, y in examples(data, split)]
        assert list(loaded[split]) == expected
    loaded.map(lambda row: row)  # which leaves its cache in the folder
    assert export(mixed, "datasets", tmp_path / "d") == 0

    assert export(mixed, "datasets", tmp_path / "rows", "--seq-len", "32", "--num-rows", "500") == 0
    loaded = datasets.load_from_disk(tmp_path / "rows")
    for split, more in (("train", {"num_rows": 500}), ("validation", {})):
        rows = data.rows(split, seq_len=32, packing="none", **more)
        assert [row["labels"] for row in loaded[split]] == [row["labels"].tolist() for row in rows]


@pytest.mark.slow
def test_datasets_loads_the_parquet_folder(mixed, tmp_path):
    import datasets

    assert export(mixed, "parquet", tmp_path / "p") == 0
    paths = sorted(map(str, (tmp_path / "p").glob("*.parquet")))
    loaded = datasets.Dataset.from_parquet(paths, cache_dir=str(tmp_path / "cache"))
    assert [(row["input_ids"], row["labels"]) for row in loaded] == examples(prebake.open(mixed))


@pytest.mark.slow
def test_megatron_and_mosaic_read_what_they_would_write(mixed, tmp_path, monkeypatch):
    python, data = python_of("readers"), prebake.open(mixed)
    assert export(mixed, "megatron", tmp_path / "narrow", "--drop-masks") == 0
    wide = DocumentBatch(np.array([70000, 1, 2]), np.array([0, 2, 3]), np.ones(3, bool))
    megatron.write_megatron([wide], str(tmp_path / "wide"), 70001)
    assert export(mixed, "mds", tmp_path / "turns", "--source", "pairs") == 0
    monkeypatch.setattr(mds, "SHARD_SIZE", 2**26)
    assert export(mixed, "mds", tmp_path / "tokens", "--source", "notes", "--seq-len", "300") == 0
    environment = {**os.environ, "HF_HUB_OFFLINE": "1", "TMPDIR": str(tmp_path)}
    script = Path(__file__).with_name("read_back.py")
    done = subprocess.run([python, script, tmp_path], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]

    read = json.loads((tmp_path / "read.json").read_text())
    assert read["vocabularies"] == [50257] * 3
    assert (read["narrow"], read["wide"]) == (ids_of(data.documents()), [[70000, 1], [2]])
    assert [*chain(*read["tokens"])] == [*chain(*ids_of(data.documents("notes")))]
    pairs = [(turn["input_ids"], turn["labels"]) for (turn,) in read["turns"]]
    assert pairs == [
        (d.input_ids[~d.loss_mask].tolist(), d.input_ids[d.loss_mask].tolist()) for d in data.documents("pairs")
    ]
    for name in ("narrow{}.idx", "narrow{}.bin", "wide{}.idx", "tokens{}/index.json", "tokens{}/shard.00000.mds"):
        assert (tmp_path / name.format("")).read_bytes() == (tmp_path / name.format("-rewritten")).read_bytes()


@pytest.mark.slow
def test_fms_hf_tuning_trains_from_the_parquet_folder(mixed, tmp_path):
    from transformers import AutoModelForCausalLM, LlamaConfig

    python = python_of("fms")
    assert export(mixed, "parquet", tmp_path / "p", "--packing", "none") == 0
    config = LlamaConfig(
        vocab_size=50257, hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=1
    )
    AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path / "model")
    for path in tmp_path.glob("p/__about__/tokenizer/tokenizer*.json"):
        shutil.copy(path, tmp_path / "model")
    (tmp_path / "c.yaml").write_text("datasets: [{name: baked, data_paths: [p]}]")
    flags = {
        "model_name_or_path": "model",
        "data_config_path": "c.yaml",
        "output_dir": "run",
        "max_steps": 2,
        "per_device_train_batch_size": 1,
        "logging_strategy": "steps",
        "logging_steps": 1,
        "use_flash_attn": False,
        "use_cpu": True,
        "bf16": False,
        "torch_dtype": "float32",
        "report_to": "none",
    }
    command = [python, "-m", "tuning.sft_trainer", *(f"--{key}={value}" for key, value in flags.items())]
    environment = {**os.environ, "HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "hf")}
    environment["TERMINATION_LOG_FILE"] = str(tmp_path / "error.log")
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    assert done.stdout.count("'loss'") == 2


def test_a_source_of_weight_0_is_left_out_unless_a_stage_reads_it(tmp_path, capsys):
    weights = {"web": 1, "never": 0, "later": 0}
    sources = [
        {"name": name, "paths": [str(write_jsonl(tmp_path / f"{name}.jsonl", [name]))], "weight": weight}
        for name, weight in weights.items()
    ]
    stages = [{"from_row": 5, "weights": weights | {"later": 1}}]
    prebake.prepare({"tokenizer": GPT2, "sources": sources, "stages": stages}, tmp_path / "out", workers=1)
    assert export(tmp_path / "out", "parquet", tmp_path / "all") == 0
    assert columns(tmp_path / "all")["input_ids"] == gpt2_ids(["web", "later"])
    assert "weight of 0: never" in capsys.readouterr().out
    assert export(tmp_path / "out", "parquet", tmp_path / "one", "--source", "never") == 0
    assert columns(tmp_path / "one")["input_ids"] == gpt2_ids(["never"])


def test_fine_tuning_rows_in_mds_hold_one_document_each(tmp_path):
    records = [{"prompt": f"Mood {number}:", "completion": " calm"} for number in range(5)]
    prebake.prepare(write_jsonl(tmp_path / "d.jsonl", records), tmp_path / "out", tokenizer=GPT2, workers=1)
    assert export(tmp_path / "out", "mds", tmp_path / "mds", "--rows") == 0
    assert len(list(samples(tmp_path / "mds"))) == 5
