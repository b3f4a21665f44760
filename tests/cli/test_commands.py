import json
import os
import pty
import subprocess
import sys

import pytest
from safetensors.numpy import load_file

import prebake
from prebake import identity
from prebake.builder.once import folder_lease
from prebake.store.manifest import read_manifest
from tests.loading.made import replace_shard, write_shard
from tests.support import GPT2, PREBAKE, dataset_files, gpt2_ids, ids_of, run, sentences, status_of, write_jsonl

pytestmark = pytest.mark.usefixtures("threaded_workers")

TEXTS = sentences(300)
HEAVY = {"numpy", "pyarrow", "torch", "transformers", "tokenizers", "gigatoken", "jinja2", "fsspec", "rich", "ray"}


@pytest.fixture
def command(capsys):
    def call(*words):
        status = status_of(*words)
        return status, *capsys.readouterr()

    return call


@pytest.fixture
def out(tmp_path, capsys):
    prebake.prepare(write_jsonl(tmp_path / "d.jsonl", TEXTS), tmp_path / "out", tokenizer=GPT2, unit_size="20kB")
    capsys.readouterr()
    return tmp_path / "out"


def imported_by(*words):
    done = subprocess.run([sys.executable, "-X", "importtime", *map(str, words)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return {line.rpartition("|")[2].strip().partition(".")[0] for line in done.stderr.splitlines()}


def test_each_command_imports_only_what_it_needs(tmp_path, out):
    assert not HEAVY & imported_by("-c", "import prebake")
    assert not HEAVY & imported_by("-m", "prebake", "--help")
    assert not HEAVY & imported_by("-m", "prebake", "prepare", "--help")
    assert HEAVY & imported_by("-m", "prebake", "info", out) == {"numpy"}
    preparing = imported_by(
        "-m", "prebake", "prepare", tmp_path / "d.jsonl", "--tokenizer", GPT2, "-o", tmp_path / "new"
    )
    assert not preparing & {"torch", "transformers", "pyarrow", "ray"}


def test_results_go_to_stdout_and_progress_to_stderr(tmp_path, command):
    path = write_jsonl(tmp_path / "d.jsonl", [*TEXTS, ""])
    status, result, progress = command("prepare", path, "--tokenizer", GPT2, "-o", tmp_path / "out")
    assert status == 0
    for fact in ("documents  300", f"tokens     {sum(map(len, gpt2_ids(TEXTS))):,}", "1 (empty)", "is small"):
        assert fact in result
    assert "Reading" in progress
    assert "\x1b" not in progress + result


def test_a_warning_is_shown_beside_json_too(tmp_path, command):
    path = write_jsonl(tmp_path / "d.jsonl", [f"{number} <|endoftext|> two" for number in range(20)])
    _, result, said = command("prepare", path, "--tokenizer", GPT2, "-o", tmp_path / "out", "--json")
    assert json.loads(result)["sources"]["data"]["notes"] == {"spells a control token, which stays text": 20}
    assert "--special-tokens text" in said


def test_a_lack_of_memory_is_told_without_a_traceback(tmp_path, command, monkeypatch):
    def exhausted(*_):
        raise MemoryError

    monkeypatch.setattr("prebake.builder.prepare.make_plan", exhausted)
    path = write_jsonl(tmp_path / "d.jsonl", TEXTS)
    status, _, said = command("prepare", path, "--tokenizer", GPT2, "-o", tmp_path / "out")
    assert status == 1 and "ran out of memory" in said and "Traceback" not in said


def test_a_terminal_gets_a_bar_with_rate_and_time_left(tmp_path):
    ours, theirs = pty.openpty()
    path = write_jsonl(tmp_path / "d.jsonl", TEXTS)
    words = [*PREBAKE, "prepare", path, "--tokenizer", GPT2, "-o", tmp_path / "out"]
    subprocess.run(words, stderr=theirs, env={**os.environ, "TERM": "xterm", "COLUMNS": "120"}, check=True)
    shown = os.read(ours, 1 << 20).decode()
    assert all(part in shown for part in ("━", "100%", "tokens/s", "left"))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "commands:"),
        (["prepar"], 'Did you mean "prepare"'),
        (["prepare", "d.jsonl", "--tokenizer", GPT2], "--output"),
        (["prepare", "d.jsonl", "-o", "out"], "--tokenizer"),
        (["prepare", "-o", "out", "--tokenizer", GPT2], "needs paths"),
        (["prepare", "d.jsonl", "-o", "out", "--tokeniser", GPT2], 'Did you mean "--tokenizer"'),
        (["prepare", "d.jsonl", "-o", "out", "--tokenizer", GPT2, "--seq-len", "long"], "seq_len"),
        (["prepare", "d.jsonl", "-o", "out", "--tokenizer", GPT2, "--seq-len", "long"], "'long'. Give a whole number."),
        (["prepare", "d.jsonl", "-o", "out", "--tokenizer", GPT2, "--seq-len", "0"], "a whole number, 2 or more."),
        (["prepare", "d.jsonl", "-o", "out", "--tokenizer", GPT2, "--workers", "0"], "above 0"),
        (["prepare", "d.jsonl", "-o", "out", "--tokenizer", GPT2, "--executor", "spark"], "local, ray"),
        (["prepare", "recipe.yaml", "-o", "out"], "no such recipe"),
    ],
)
def test_bad_usage_has_status_2_and_writes_nothing(tmp_path, monkeypatch, command, words, message):
    monkeypatch.chdir(tmp_path)
    status, result, said = command(*words)
    assert (status, result) == (2, "")
    assert message in said
    assert not os.listdir(tmp_path)


def test_a_path_of_the_wrong_kind_is_explained(tmp_path, out, command):
    (tmp_path / "link").symlink_to(tmp_path / "unmounted")
    (tmp_path / "tabs.yaml").write_text("sources:\n\t- paths: [d.jsonl]\n")
    for words, message in (
        (["prepare", tmp_path / "d.jsonl", "--tokenizer", GPT2, "-o", tmp_path / "link" / "out"], "Cannot write"),
        (["report", out, "-o", tmp_path / "link" / "pages" / "report.html"], "Cannot write"),
        (["info", tmp_path / "d.jsonl"], "is a file, not a prebake dataset"),
        (["prepare", tmp_path / "tabs.yaml", "-o", tmp_path / "new"], "Indent with spaces"),
    ):
        status, _, said = command(*words)
        assert status and message in said


def test_info_warns_of_rows_too_few_for_a_step(out, command):
    assert "do not fill one step" in command("info", out, "--global-batch-size", 1000)[2]
    assert "do not fill one step" not in command("info", out, "--global-batch-size", 1)[2]


def test_info_reads_no_token(out, command):
    for path in out.glob("shards/*"):
        path.unlink()
    status, result, _ = command("info", out, "--global-batch-size", 2, "--json")
    info = json.loads(result)
    assert (status, info["documents"], info["tokens"]) == (0, 300, sum(map(len, gpt2_ids(TEXTS))))
    assert f"{info['tokens']:,}" in command("info", out)[1]
    assert info["version"] == prebake.open(out).version


def test_show_marks_the_trained_text_and_previews_write_nothing(tmp_path, command, monkeypatch):
    path = write_jsonl(tmp_path / "d.jsonl", [{"prompt": "Mood \x1b[2J⟦:", "completion": " calm"}])
    _, preview, _ = command("show", path, "--tokenizer", GPT2)
    assert r"Mood \x1b[2J\u27e6:⟦ calm<|endoftext|>⟧" in preview
    assert os.listdir(tmp_path) == ["d.jsonl"]
    command("prepare", path, "--tokenizer", GPT2, "-o", tmp_path / "out")
    assert command("show", tmp_path / "out")[1] == preview
    (document,) = json.loads(command("show", tmp_path / "out", "--json")[1])
    assert document["input_ids"] == gpt2_ids(["Mood \x1b[2J⟦: calm"])[0]
    assert document["trained"] == [" calm<|endoftext|>"]
    monkeypatch.setenv("FORCE_COLOR", "1")
    assert "\x1b[32m⟦ calm" in command("show", tmp_path / "out")[1]


def test_verify_finds_a_flipped_bit_and_says_how_to_mend_it(tmp_path, out, command):
    assert command("verify", out, "--retokenize")[0] == 0
    shard = next(out.glob("shards/*"))
    whole = shard.read_bytes()
    shard.write_bytes(whole[:-1] + bytes([whole[-1] ^ 1]))
    status, _, said = command("verify", out)
    assert status == 1
    assert f"{shard.name} is damaged" in said
    shard.unlink()
    command("prepare", tmp_path / "d.jsonl", "--tokenizer", GPT2, "-o", out, "--unit-size", "20kB")
    assert shard.read_bytes() == whole


def test_retokenize_finds_a_wrong_id_under_right_checksums(out, command, monkeypatch):
    manifest = read_manifest(str(out))
    shard = manifest.sources[0].shards[1]
    tensors = load_file(out / shard.path)
    tensors["tokens"][tensors["offsets"][7] + 2] += 1
    forged = write_shard(
        str(out), shard.path, **tensors, mask=None, train_documents=shard.train.documents, replace=True
    )
    # A build that went wrong would have named the shard by its own checksum.
    named, checksums = identity.shard_key, {forged.checksum: shard.checksum}
    monkeypatch.setattr(identity, "shard_key", lambda unit, checksum: named(unit, checksums.get(checksum, checksum)))
    replace_shard(out, 1, forged)
    assert command("verify", out)[0] == 0
    status, _, said = command("verify", out, "--retokenize")
    assert status == 1
    assert f"{shard.path}, document 7" in said


def test_retokenize_tells_a_changed_input_from_a_wrong_id(tmp_path, out, command):
    write_jsonl(tmp_path / "d.jsonl", TEXTS[::-1])
    status, _, said = command("verify", out, "--retokenize")
    assert status == 1
    assert "has changed since" in said


def test_clean_leaves_what_a_fresh_run_would_write_and_the_users_own(tmp_path, out, command):
    path = write_jsonl(tmp_path / "d.jsonl", TEXTS[:200])
    for folder in (out, tmp_path / "fresh"):
        prebake.prepare(path, folder, tokenizer=GPT2, unit_size="20kB", seq_len=99)
    (out / "shards/notes.txt").write_text("mine")
    lease = folder_lease(str(out))
    assert lease.take()
    assert command("clean", out, "--old-versions")[0] == 1
    lease.release()
    assert command("clean", out, "--old-versions")[0] == 0
    assert dataset_files(out) == {**dataset_files(tmp_path / "fresh"), "shards/notes.txt": b"mine"}
    assert ids_of(prebake.open(out).documents()) == gpt2_ids(TEXTS[:200])


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda text: text.replace(b'"prebake_format":3', b'"prebake_format":4'), "Upgrade prebake"),
        (lambda text: text.replace(b'"end_id":50256', b'"end_id":50255'), "checksum is wrong"),
        (lambda text: text[:100], "is damaged"),
        (lambda _: b"\xff\x00", "is damaged"),
        (lambda _: b"[]", "not prebake's"),
    ],
)
def test_a_damaged_or_newer_manifest_gets_a_clear_error(out, command, spoil, message):
    (out / "manifest.json").write_bytes(spoil((out / "manifest.json").read_bytes()))
    status, _, said = command("info", out)
    assert status == 1
    assert message in said


def test_a_cut_shard_is_an_error_when_read(out):
    shard = next(out.glob("shards/*"))
    shard.write_bytes(shard.read_bytes()[:-2])
    with pytest.raises(prebake.StorageError, match=f"{shard.name} is damaged"):
        list(prebake.open(out).documents())


def test_opening_a_dataset_runs_no_transform(tmp_path):
    (tmp_path / "step.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()\ndef step(record): return record")
    path = write_jsonl(tmp_path / "d.jsonl", ["one"])
    run("prepare", path, "--tokenizer", GPT2, "--transform", "step:step", "-o", "out", cwd=tmp_path)
    (tmp_path / "ran").unlink()
    for name in ("info", "show", "verify", "clean"):
        assert run(name, "out", cwd=tmp_path).returncode == 0
    assert not (tmp_path / "ran").exists()
