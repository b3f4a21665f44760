"""What earlier releases stored. If a test here fails, the code is wrong: the files are never regenerated."""

import json
import shutil
from pathlib import Path
from urllib.parse import quote

import pytest
import xxhash

import prebake
from prebake.migrations.reasons import TODAYS_WORDS
from tests.golden import receipts
from tests.golden.readings import batches, batches_and_states, contents, loader_of, rest_of
from tests.support import dataset_files, run_here

HERE = Path(__file__).parent
CASES = ["chats", "fms", "transform", "rejects", "gzip", "csv", "parquet", "mix", "stride", "other-kinds"]
# Release 1 wrote the transform's absolute path into these shards, so no other folder gets their bytes.
FAILING = "failing-transform"
UNMATCHED = ["rejects", FAILING]  # their old shards held the words for their bad records
# These chats spell a control token, and lose reasoning. Release 1 trained them so, and today that must be asked for.
AS_THEN = {"chats": {"special_tokens": "parse", "ignore": ["reasoning"]}}
# Only its old folder knows by which rule a dataset held records out.
ANEW = AS_THEN | {case: {"validation_by": "tokens"} for case in ("fms", "mix")}
ALL_CASES = [*CASES, FAILING]
STREAMED_BY_0_2 = ["preference", "feedback", "decontaminated", "stages"]
CASES_OF_0_2 = [*STREAMED_BY_0_2, "deduplicated", "images"]
RESTS = json.loads((HERE / "recorded/rests.json").read_text())
RECORDED_LENDER = "/srv/golden/recorded/deduplicated/dataset"
AS_IF_IN_THE_RECORDED_FOLDER = """
from prebake.errors import BadRecord

plain = BadRecord.__init__
BadRecord.__init__ = lambda self, cause, *more: plain(self, cause.replace("{}", "/srv/golden/inputs"), *more)
"""
in_threads = pytest.mark.usefixtures("threaded_builders")


@pytest.fixture(autouse=True)
def inputs(tmp_path, monkeypatch):
    """A copy of the inputs as the working directory, where the paths of an fms config start."""
    folder = shutil.copytree(HERE / "inputs", tmp_path / "inputs")
    monkeypatch.chdir(folder)
    return folder


def stored(case):
    return HERE / "recorded" / case / "dataset"


def expected(case):
    return json.loads((HERE / "recorded" / case / "expected.json").read_text())


def readings(case, way):
    """What was recorded of each split, where `way` is "prepared" or "streamed"."""
    recorded = expected(case)
    names = {"train": way, "validation": f"{way} validation"}
    return {split: recorded[name] for split, name in names.items() if name in recorded}


def within(found, recorded):
    """`found` without the keys that later releases have added."""
    if isinstance(found, dict) and isinstance(recorded, dict):
        return {key: within(found[key], value) for key, value in recorded.items() if key in found}
    if isinstance(found, list) and isinstance(recorded, list) and len(found) == len(recorded):
        return [within(*pair) for pair in zip(found, recorded, strict=True)]
    return found


def manifest(folder):
    return json.loads((folder / "manifest.json").read_text())


def assert_contents(data, case):
    found, recorded = contents(data), expected(case)["contents"]
    assert list(found) == list(recorded)
    for name, source in recorded.items():
        source["skips"] = {TODAYS_WORDS.get(reason, reason): count for reason, count in source["skips"].items()}
        assert found[name] | {"notes": within(found[name]["notes"], source["notes"])} == source, name


def assert_resumes(rows, reading):
    assert batches(rows, reading["state"]) == reading["batches"][reading["state"]["step"] :]


def assert_leaves_the_rest(rows, state, name, allow_changes=False):
    """With weights, or a stride, another order ends on other tokens. tests/migrations follows such runs by token."""
    assert (found := rest_of(rows, state, allow_changes))[0]
    assert found == RESTS.get(name, found)


def assert_reads_as_recorded(data, case):
    assert_contents(data, case)
    for split, reading in readings(case, "prepared").items():
        assert_resumes(data.rows(split), reading)
        order = {key: value for key, value in reading["state"]["order"].items() if key != "stages"}
        digests, states = batches_and_states(
            data.rows(split), reading["state"] | {"step": 0, "rows": 0, "order": order}
        )
        assert digests == reading["batches"]
        assert batches(data.rows(split), states[-2:][0]) == digests[-2:]


def prepared_the_same(out, case):
    settings = (AS_THEN if out.exists() else ANEW).get(case, {})
    assert_contents(data := prebake.prepare(f"{case}.yaml", out, workers=1, **settings), case)
    assert rejected_places(out) == rejected_places(stored(case))
    return data


def rejected_places(folder):
    path = folder / "rejects.jsonl"
    rejects = map(json.loads, path.read_text().splitlines() if path.exists() else ())
    return [(reject["source"], reject["file"].rpartition("/inputs/")[2], reject["line"]) for reject in rejects]


@pytest.mark.parametrize("case", [*ALL_CASES, *CASES_OF_0_2])
def test_the_stored_dataset_opens_whole_verifies_and_resumes(tmp_path, case):
    folder = shutil.copytree(stored(case), tmp_path / "copy")
    assert_reads_as_recorded(prebake.open(folder), case)
    verified = run_here("verify", folder)
    assert verified.returncode == 0, verified.stdout + verified.stderr


@in_threads
@pytest.mark.parametrize("case", [*ALL_CASES, *CASES_OF_0_2])
def test_prepared_anew_it_has_the_same_documents_and_resumes(tmp_path, case):
    data = prepared_the_same(tmp_path / "out", case)
    if case not in UNMATCHED:
        assert_reads_as_recorded(data, case)


@in_threads
@pytest.mark.parametrize("case", UNMATCHED)
def test_with_bad_records_and_without_its_folder_a_state_needs_allow_changes(tmp_path, case):
    rows, state = (
        prebake.prepare(f"{case}.yaml", tmp_path / "out", workers=1).rows(),
        expected(case)["prepared"]["state"],
    )
    with pytest.raises(prebake.UsageError, match=r"(?s)bad records.*allow_changes=True"):
        batches(rows, state)
    assert_leaves_the_rest(rows, state, f"{case}/prepared/train", True)


def test_a_failing_transform_gives_the_same_bytes_in_any_folder(tmp_path, inputs):
    for number, folder in enumerate((inputs, shutil.copytree(inputs, tmp_path / "elsewhere"))):
        prebake.prepare(folder / f"{FAILING}.yaml", tmp_path / f"out-{number}", workers=1)
    assert dataset_files(tmp_path / "out-0/shards") == dataset_files(tmp_path / "out-1/shards")


def test_a_failing_transform_resumes_where_it_lay_under_release_1(tmp_path, inputs, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(AS_IF_IN_THE_RECORDED_FOLDER.format(inputs))
    monkeypatch.syspath_prepend(tmp_path)  # which the workers inherit
    assert_resumes(
        prebake.prepare(f"{FAILING}.yaml", tmp_path / "out", workers=1).rows(), expected(FAILING)["prepared"]
    )
    rows = prebake.stream(f"{FAILING}.yaml", tmp_path / "cache", workers=1)
    assert_leaves_the_rest(rows, expected(FAILING)["streamed"]["state"], f"{FAILING}/streamed/train")


@in_threads
@pytest.mark.parametrize("case", [*CASES, *STREAMED_BY_0_2])
def test_a_stream_resumes_on_an_empty_cache(tmp_path, case):
    for split, reading in readings(case, "streamed").items():
        rows = prebake.stream(f"{case}.yaml", tmp_path / split, split=split, workers=1, **ANEW.get(case, {}))
        assert_leaves_the_rest(rows, reading["state"], f"{case}/streamed/{split}", case in UNMATCHED)


@in_threads
@pytest.mark.parametrize("case", ALL_CASES)
def test_prepared_over_the_stored_dataset_it_resumes_and_keeps_its_version(tmp_path, case):
    out = shutil.copytree(stored(case), tmp_path / "out")
    assert_reads_as_recorded(prepared_the_same(out, case), case)
    assert_contents(prebake.open(out, version=manifest(stored(case))["checksum"]), case)


@in_threads
def test_chats_that_are_now_put_right_resume_with_allow_changes(tmp_path):
    rows = prebake.prepare("chats.yaml", shutil.copytree(stored("chats"), tmp_path / "out"), workers=1).rows()
    state = expected("chats")["prepared"]["state"]
    with pytest.raises(prebake.UsageError, match="allow_changes=True"):
        batches(rows, state)
    assert 0 < rest_of(rows, state, True)[0] < rest_of(rows, state | {"step": 0, "rows": 0}, True)[0]


@in_threads
@pytest.mark.parametrize("run_was", ["finished", "interrupted"])
def test_preparing_over_the_receipts_of_release_1_gives_the_same_documents(tmp_path, inputs, run_was):
    out = tmp_path / "out"
    receipts.restore(inputs, out)
    if run_was == "interrupted":
        for name in ("manifest.json", "rejects.jsonl", ".prebake/finished.json"):
            (out / name).unlink()
    prepared_the_same(out, receipts.CASE)


@in_threads
def test_a_borrowed_source_opens_and_resumes_as_stored_and_prepared_anew(tmp_path):
    lender = str(shutil.copytree(stored("deduplicated"), tmp_path / "recorded/deduplicated/dataset"))
    folder = shutil.copytree(stored("borrowed"), tmp_path / "copy")
    # The manifest holds the lender's address. It gets the present one, and a new checksum as docs/format.md defines it.
    body, key, rest = (folder / "manifest.json").read_text().rpartition('"checksum"')
    body = body.replace(RECORDED_LENDER, lender).replace(quote(RECORDED_LENDER, safe=""), quote(lender, safe=""))
    checksum = xxhash.xxh3_64_hexdigest(body.rpartition(",")[0].encode())
    (folder / "manifest.json").write_text(body + key + rest.replace(manifest(folder)["checksum"], checksum))
    assert_reads_as_recorded(prebake.open(folder), "borrowed")
    assert_reads_as_recorded(prebake.prepare("borrowed.yaml", tmp_path / "out", workers=1), "borrowed")


@in_threads
def test_a_state_after_a_change_resumes_on_the_stored_dataset_and_on_one_prepared_anew(tmp_path):
    reading = expected("changed")["prepared"]
    opened = prebake.open(shutil.copytree(stored("changed"), tmp_path / "copy"))
    prebake.prepare("before-change.yaml", tmp_path / "out", workers=1)
    for data in (opened, prebake.prepare("changed.yaml", tmp_path / "out", workers=1)):
        assert_contents(data, "changed")
        assert_leaves_the_rest(data.rows(), reading["state"], "changed/prepared/train")


@in_threads
def test_a_state_after_a_change_resumes_in_a_stream(tmp_path):
    reading = expected("changed")["streamed"]
    rows = prebake.stream("changed-stream.yaml", tmp_path / "cache", workers=1)
    assert_leaves_the_rest(rows, reading["state"], "changed/streamed/train")


@in_threads
def test_a_folder_of_release_1_that_cannot_be_written_to_is_used_as_it_is(tmp_path, inputs, monkeypatch, caplog):
    receipts.restore(inputs, out := tmp_path / "out")
    before = dataset_files(out)
    monkeypatch.setattr("prebake.builder.prepare.can_write", lambda _: False)
    assert_reads_as_recorded(prebake.prepare(f"{receipts.CASE}.yaml", out, workers=1), receipts.CASE)
    assert dataset_files(out) == before and "is used as it is" in caplog.text


@in_threads
@pytest.mark.parametrize("old_folder", [True, False])
def test_where_other_duplicates_are_dropped_a_state_needs_allow_changes(tmp_path, old_folder):
    if old_folder:
        shutil.copytree(stored("deduplicated"), tmp_path / "out")
    rows = prebake.prepare("deduplicated.yaml", tmp_path / "out", dedupe="exact", workers=1).rows()
    state, before = expected("deduplicated")["prepared"]["state"], prebake.open(stored("deduplicated")).rows()
    with pytest.raises(prebake.UsageError, match=r"(?s)not the same.*allow_changes=True"):
        batches(rows, state)
    start = state | {"step": 0, "rows": 0}
    read = rest_of(before, start)[0] - rest_of(before, state)[0]
    everything = rest_of(rows, loader_of(rows).state_dict())[0]
    assert read and rest_of(rows, state, True)[0] == everything - read * old_folder


@in_threads
def test_where_other_documents_hold_test_items_a_stream_needs_allow_changes(tmp_path, inputs):
    (inputs / "test-set.jsonl").write_text('{"question": "Who wrote Hamlet?"}')
    rows = prebake.stream("decontaminated.yaml", tmp_path / "cache", workers=1)
    state = expected("decontaminated")["streamed"]["state"]
    with pytest.raises(prebake.UsageError, match=r"(?s)Cannot resume.*allow_changes=True"):
        batches(rows, state)
    assert rest_of(rows, state, True)[0] > RESTS["decontaminated/streamed/train"][0]


@in_threads
@pytest.mark.parametrize("way", ["prepared", "streamed"])
def test_in_a_new_folder_a_state_asks_for_the_old_rule_of_holding_out(tmp_path, way):
    opened = (prebake.prepare if way == "prepared" else prebake.stream)("mix.yaml", tmp_path / "out", workers=1)
    for allow_changes in (False, True):
        with pytest.raises(prebake.UsageError, match="Set validation_by: tokens"):
            rest_of(opened.rows() if way == "prepared" else opened, expected("mix")[way]["state"], allow_changes)


@in_threads
def test_an_unfinished_folder_keeps_its_rule_of_holding_out(tmp_path):
    cache = shutil.copytree(stored("mix"), tmp_path / "cache")
    (cache / "manifest.json").unlink()
    (cache / ".prebake").mkdir(exist_ok=True)
    for _ in range(2):
        rows = prebake.stream("mix.yaml", cache, workers=1)
        assert_leaves_the_rest(rows, expected("mix")["streamed"]["state"], "mix/streamed/train")
