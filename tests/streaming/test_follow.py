"""Following a build that runs elsewhere. A stream of the same recipe is the reference."""

import gzip
import json
import pickle
import shutil
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import prebake
from tests.support import GPT2, GPT2_END, PREBAKE, gpt2_ids, run_here, sentences, wait_until, write_jsonl

SMALL = {"tokenizer": GPT2, "unit_size": "10kB", "seq_len": 128, "shuffle_window": "100kB"}

# A worker stops after so many records, for as long as the file `closed` is there.
GATE = """
import itertools, os, time
seen = itertools.count()
def wait(record):
    if next(seen) == 900:
        open("at-gate", "w").close()
        while os.path.exists("closed"):
            time.sleep(0.02)
        assert not os.path.exists("broken"), "the gate is broken"
    return record
"""


def contents(rows):
    return [(row.source, row["input_ids"].tolist(), row["labels"].tolist()) for row in rows]


def stamps(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*")}


def write_gzip(path, texts):
    path.write_bytes(gzip.compress("".join(json.dumps({"text": text}) + "\n" for text in texts).encode()))


@pytest.fixture(autouse=True)
def own_machine_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("PREBAKE_CACHE", str(tmp_path / "machine"))


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """A mix of short and long tasks that two parts have prepared, and what its stream gives. The input is gone."""
    folder = tmp_path_factory.mktemp("followed")
    raw = folder / "raw"
    write_jsonl(raw / "web/a.jsonl", sentences(1200))
    write_gzip(raw / "web/b.jsonl.gz", sentences(400, 1))
    write_jsonl(raw / "web/empty.jsonl", [""] * 2000)
    pq.write_table(pa.table({"text": sentences(600, 2)}), raw / "notes.parquet", row_group_size=200)
    sources = [
        {"name": "web", "paths": [str(raw / "web")], "weight": 3, "validation": 0.05},
        {"name": "notes", "paths": [str(raw / "notes.parquet")], "weight": 1},
    ]
    recipe = {**SMALL, "sources": sources, "epochs": 2}
    (written := folder / "recipe.yaml").write_text(json.dumps(recipe))
    for part in ("0/2", "1/2"):
        assert run_here("prepare", written, "-o", folder / "out", "--workers", 1, "--part", part).returncode == 0
    assert run_here("clean", folder / "out", "--old-versions").returncode == 0
    rows = prebake.stream(recipe, folder / "cache", workers=1)
    loader = prebake.torch.Loader(rows, 8)
    for _ in zip(range(70), loader, strict=False):
        pass
    expected = {
        "state": loader.state_dict(),
        "rows": contents(rows),
        "origins": rows.origins(700),
        "info": rows.info(),
        "validation": contents(prebake.stream(recipe, folder / "cache", split="validation", workers=1)),
    }
    shutil.rmtree(raw)
    return folder / "out", expected


def test_the_rows_are_those_of_a_stream_and_the_folder_is_only_read(built):
    out, expected = built
    before, rows = stamps(out), prebake.follow(out)
    assert contents(rows) == expected["rows"]
    assert rows.origins(700) == expected["origins"]
    assert rows.info() == expected["info"]
    held_out = prebake.follow(out, split="validation")
    assert contents(held_out) == expected["validation"]
    assert held_out.origins(0)[0].source == "web"
    assert contents(pickle.loads(pickle.dumps(rows))[300:310]) == expected["rows"][300:310]
    assert stamps(out) == before


def test_a_streams_state_resumes_over_http_on_a_new_machine(built, serve):
    out, expected = built
    loader = prebake.torch.Loader(prebake.follow(serve(out).url), 8)
    loader.load_state_dict(expected["state"])
    assert loader.state_dict() == expected["state"]
    first = expected["state"]["rows"]
    for ids, (_, wanted, _) in zip(next(iter(loader))["input_ids"], expected["rows"][first : first + 8], strict=True):
        assert ids[: len(wanted)].tolist() == wanted


def test_a_follower_loads_no_tokenizer_and_no_reader_of_input(built):
    script = (
        "import sys, prebake\nprint(prebake.follow(sys.argv[1], num_rows=9)[8]['input_ids'].tolist())\n"
        "assert not {'tokenizers', 'gigatoken', 'pyarrow'} & set(sys.modules)"
    )
    assert json.loads(subprocess.check_output([sys.executable, "-c", script, built[0]])) == built[1]["rows"][8][1]


def test_a_damaged_shard_is_an_error_and_stays(built, tmp_path):
    out = shutil.copytree(built[0], tmp_path / "out")
    shards = list(out.glob("shards/*"))
    for shard in shards:
        data = shard.read_bytes()
        shard.write_bytes(data[:-3000] + bytes(byte ^ 1 for byte in data[-3000:]))
    with pytest.raises(prebake.StorageError, match="is damaged"):
        list(prebake.follow(out))
    assert all(shard.exists() for shard in shards)


@pytest.fixture
def gated(tmp_path):
    """gated(*arguments) starts a build of 1,500 records in `out`, which stops at the gate."""
    (tmp_path / "gate.py").write_text(GATE)
    (tmp_path / "closed").touch()
    write_jsonl(tmp_path / "d.jsonl", sentences(1500))
    started = []

    def start(*arguments, inputs=("d.jsonl",)):
        settings = [f"--{key.replace('_', '-')}={value}" for key, value in SMALL.items()]
        command = [*PREBAKE, "prepare", *inputs, *settings, "--workers=1", "--transform=gate:wait", *arguments]
        started.append(subprocess.Popen(command, cwd=tmp_path))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.wait()


def test_a_follower_starts_first_and_trains_before_the_build_ends(tmp_path, gated):
    with ThreadPoolExecutor(1) as thread:
        opening = thread.submit(prebake.follow, tmp_path / "out", timeout=120)
        builder = gated("-o", "out")
        rows = opening.result()
    assert len(rows[:50]) == 50
    assert not (tmp_path / "out/manifest.json").exists()
    (tmp_path / "closed").unlink()
    tokens = sorted(token for row in rows for token in row["input_ids"].tolist())
    assert tokens == sorted(token for ids in gpt2_ids(sentences(1500)) for token in ids)
    assert builder.wait() == 0


def test_a_failed_build_is_an_error_with_its_cause(tmp_path, gated, monkeypatch):
    monkeypatch.setattr("prebake.streaming.follow.RESTART_SECONDS", 0.1)
    (tmp_path / "closed").rename(tmp_path / "broken")
    (tmp_path / "gate.py").write_text(GATE.replace("== 900", ">= 900"))
    gated("-o", "out")
    rows = prebake.follow(tmp_path / "out", timeout=120)
    with pytest.raises(prebake.DataError, match=r"(?s)out has failed:\n.*d\.jsonl, line .*gate is broken"):
        list(rows)


@pytest.mark.slow
def test_a_dead_part_is_an_error_and_the_rows_go_on_once_it_has_run_again(tmp_path, gated):
    write_jsonl(tmp_path / "d.jsonl", sentences(2400))
    part = gated("-o", "out", "--part", "1/2")
    wait_until((tmp_path / "at-gate").exists)
    part.kill()
    part.wait()
    rows = prebake.follow(tmp_path / "out", timeout=0.3)
    with pytest.raises(prebake.PrebakeError, match=r"Part 0/2 .*not running"):
        list(rows)
    (tmp_path / "closed").unlink()
    assert gated("-o", "out", "--part", "0/2").wait() == 0
    with pytest.raises(prebake.PrebakeError, match=r"Part 1/2 .*sign of life"):
        list(rows)
    assert gated("-o", "out").wait() == 0
    assert sum(len(row["input_ids"]) for row in rows) == sum(map(len, gpt2_ids(sentences(2400))))


def test_one_long_file_is_followed_before_its_end(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "gate.py").write_text(GATE)
    (tmp_path / "closed").touch()
    write_gzip(tmp_path / "d.jsonl.gz", sentences(1500))
    with ThreadPoolExecutor(1) as thread:
        building = thread.submit(prebake.prepare, "d.jsonl.gz", "out", workers=1, transform="gate:wait", **SMALL)
        try:
            assert len(prebake.follow("out", timeout=120)[:50]) == 50
            assert not building.done()
        finally:
            (tmp_path / "closed").unlink()
        building.result()
    assert not list(tmp_path.glob("out/.prebake/receipts/*-*"))


@pytest.mark.parametrize(
    ("packing", "settings"),
    [("best_fit", {"share_prefixes": True}), ("best_fit", {"overlong": "slide"}), ("concat", {"stride": 8})],
)
def test_a_follower_takes_the_settings_that_suit_the_recipes_packing(tmp_path, packing, settings):
    records = [{"prompt": "Say something:", "completion": f" {text[:20]}"} for text in sentences(30)]
    data = prebake.prepare(records, tmp_path / "out", tokenizer=GPT2, seq_len=32, packing=packing, workers=1)
    assert contents(prebake.follow(tmp_path / "out", **settings)) == contents(data.rows(**settings))


def test_what_cannot_be_followed_is_refused(tmp_path):
    with pytest.raises(prebake.PrebakeError, match="has not begun"):
        prebake.follow(tmp_path / "out", timeout=0.1)
    for arguments in ({"timeout": 0}, {"split": "test"}, {"seq_length": 5}, {"cache": "s3://bucket"}):
        with pytest.raises(prebake.UsageError):
            prebake.follow(tmp_path / "out", **arguments)
    prebake.prepare(write_jsonl(tmp_path / "d.jsonl", ["one"]), tmp_path / "out", tokenizer=GPT2, workers=1)
    rows = prebake.follow(tmp_path / "out")
    with pytest.raises(prebake.UsageError, match="holds nothing out"):
        prebake.follow(tmp_path / "out", split="validation")
    prebake.prepare(write_jsonl(tmp_path / "d.jsonl", ["another"]), tmp_path / "out", tokenizer=GPT2, workers=1)
    with pytest.raises(prebake.DataError, match="now prepared from other files"):
        rows[0]
    shutil.rmtree(tmp_path / "out/.prebake")
    with pytest.raises(prebake.UsageError, match="cannot be followed"):
        prebake.follow(tmp_path / "out")


@pytest.mark.slow
def test_a_build_in_a_bucket_is_followed(tmp_path, gated, s3):
    builder = gated("-o", s3)
    rows = prebake.follow(s3, timeout=120)
    first = contents(rows[:50])
    assert builder.poll() is None
    (tmp_path / "closed").unlink()
    expected = contents(prebake.stream(tmp_path / "d.jsonl", tmp_path / "cache", workers=1, **SMALL))
    assert (first, contents(rows)) == (expected[:50], expected)


@pytest.mark.slow
def test_the_trainer_trains_evaluates_and_resumes(built, tmp_path):
    from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments, set_seed

    def train(folder, checkpoint=None):
        set_seed(0)
        model = GPT2LMHeadModel(GPT2Config(n_positions=128, n_embd=8, n_layer=1, n_head=1))
        steps = {"max_steps": 4, "save_steps": 2, "logging_steps": 1, "eval_strategy": "steps", "eval_steps": 4}
        args = TrainingArguments(tmp_path / folder, per_device_train_batch_size=2, use_cpu=True, report_to=[], **steps)
        rows = prebake.follow(built[0], cache=tmp_path / folder / "cache")
        trainer = Trainer(model=model, **prebake.hf.trainer_kwargs(rows, args))
        trainer.train(resume_from_checkpoint=checkpoint)
        return [entry[key] for entry in trainer.state.log_history for key in ("loss", "eval_loss") if key in entry]

    losses = train("first")
    assert len(losses) == 5
    assert train("second", str(tmp_path / "first/checkpoint-2")) == losses


@pytest.mark.slow
def test_files_that_are_added_to_a_followed_build_do_not_strand_its_checkpoint(tmp_path, gated):
    builder = gated("-o", "out")
    batches = prebake.Batches(prebake.follow(tmp_path / "out", timeout=120), 8, drop_last=False, prefetch=0)
    seen = [batch["input_ids"] for batch in islice(batches, 9)]
    state = batches.state_dict()
    builder.kill()
    builder.wait()
    (tmp_path / "closed").unlink()
    write_jsonl(tmp_path / "a.jsonl", sentences(300, 1))
    assert gated("-o", "out", inputs=["a.jsonl", "d.jsonl"]).wait() == 0
    assert run_here("clean", tmp_path / "out", "--old-versions").returncode == 0
    batches = prebake.Batches(prebake.follow(tmp_path / "out"), 8, drop_last=False)
    with pytest.raises(prebake.UsageError, match="allow_changes=True"):
        batches.load_state_dict(state)
    batches.load_state_dict(state, allow_changes=True)
    tokens = Counter(token for ids in [*seen, *(batch["input_ids"] for batch in batches)] for token in ids.flat)
    expected = Counter(token for ids in gpt2_ids(sentences(1500) + sentences(300, 1)) for token in ids)
    assert {**tokens, GPT2_END: 0} == {**expected, GPT2_END: 0}  # which pads too


@pytest.mark.usefixtures("threaded_workers")
def test_a_named_build_is_waited_for_although_the_folder_holds_an_earlier_one(tmp_path, monkeypatch):
    def build(text, **more):
        prebake.prepare([{"text": text}], tmp_path / "out", tokenizer=GPT2, workers=1, **more)

    def followed():
        return [row["input_ids"].tolist() for row in prebake.follow(tmp_path / "out", timeout=0.2)]

    build("old")
    monkeypatch.setenv("PREBAKE_BUILD", "second")
    with pytest.raises(prebake.PrebakeError, match="PREBAKE_BUILD names has not begun"):
        followed()
    build("new")
    assert followed() == gpt2_ids(["new"])
    with pytest.raises(prebake.DataError):
        build("")  # it begins, and leaves the finished dataset in place
    monkeypatch.setenv("PREBAKE_BUILD", "third")
    build("new")
    assert followed() == gpt2_ids(["new"])
