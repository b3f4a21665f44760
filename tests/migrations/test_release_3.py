"""Datasets and states that release 3 stored. As those of release 2, they are never recorded again."""

import functools
import json
import shutil
import tarfile
from itertools import takewhile
from pathlib import Path

import pytest

import prebake
from tests.golden.readings import contents
from tests.migrations.reading import digests, with_loader, with_trainer
from tests.migrations.release_3 import cases, reading
from tests.migrations.release_3.cases import RECIPES, RUNS
from tests.support import run_here

RECORDED = json.loads((reading.RECORDED / "runs.json").read_text())
FOLDERS = ["stored", "prepared-over", "new"]

pytestmark = pytest.mark.usefixtures("threaded_builders")


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    folder = tmp_path_factory.mktemp("release-3")
    with tarfile.open(reading.RECORDED / "folders.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder


@pytest.fixture(autouse=True)
def among_the_inputs(scratch, monkeypatch):
    monkeypatch.chdir(scratch / "inputs")


@pytest.fixture(scope="module")
def folder_of(scratch):
    """Tests only read these, so each is prepared once."""

    @functools.cache
    def folder_of(name, where):
        stored, out = scratch / "datasets" / name, scratch / f"{name}-{where}"
        if where == "stored":
            return stored
        if where == "prepared-over":
            shutil.copytree(stored, out)
        prebake.prepare(RECIPES[name], out, workers=1)
        return out

    return folder_of


def rows_in(folder_of, name, where):
    leg = RUNS[name][-1]
    return prebake.open(folder_of(leg.recipe, where)).rows(**leg.settings)


def steps_after(name, rows):
    return map(reading.rows_of, reading.batches_at(rows, RUNS[name][-1].batch_size, RECORDED[name]["state"]))


def assert_no_token_is_repeated_or_lost(name, steps):
    leg, saved = RUNS[name][-1], RECORDED[name]["places"]
    places = {
        source: place | {"read": {token for start, stop in place["read"] for token in range(start, stop)}}
        for source, place in saved.items()
    }
    tokens = reading.tokens_of_a_pass(leg, RECORDED["held_out"])
    assert all(places[source]["read"] < tokens[source] for source in tokens)

    def still_in_their_pass():
        return [source for source in tokens if places[source]["passes"] == saved[source]["passes"]]

    if "num_rows" in RECIPES[leg.recipe] | leg.settings:
        # With weights, passes end at different times. Reading on after the last would only cost time.
        reading.follow(places, tokens, takewhile(lambda _: still_in_their_pass(), steps))
        assert not still_in_their_pass()
    else:
        reading.follow(places, tokens, steps)
        ends = {source: (place["passes"], len(place["read"])) for source, place in places.items()}
        assert ends == dict.fromkeys(tokens, (RECIPES[leg.recipe]["epochs"], 0))


@pytest.mark.parametrize("name", cases.DATASETS)
def test_a_stored_dataset_opens_whole_and_verifies(folder_of, name):
    data = prebake.open(folder := folder_of(name, "stored"))
    assert run_here("verify", folder).returncode == 0
    for source in RECIPES[name]["sources"]:
        assert data.info()["sources"][source["name"]]["weight"] == source.get("weight")
        for split in ("train", "validation"):
            records = reading.records_of(source, split, RECORDED["held_out"])
            for document, record in zip(data.documents(source["name"], split), records, strict=True):
                assert reading.own(document.input_ids.tolist()) == reading.own_ids(record)
                assert reading.records_in(Path(document.origin.file).name)[document.origin.line - 1] == record
                assert (document.margin, document.label) == (record.get("margin"), record.get("label"))
                images = [Path(path).read_bytes() for path in record.get("images", ())]
                assert [bytes(image.data) for image in document.images] == images
                if "keep" in source:
                    assert document.origin.id == record["id"]
                    assert document.columns == {"score": record["score"], "meta.language": record["meta"]["language"]}
    for source, recorded in RECORDED["contents"][name].items():  # with the masks, and the ids that records share
        found = contents(data)[source]
        assert (found["train"], found["validation"]) == (recorded["train"], recorded["validation"])
        assert sorted(found["skips"].values()) == sorted(recorded["skips"].values())
    settings = RECORDED["row_settings"][name]
    assert json.loads(json.dumps({key: data.info()["settings"][key] for key in settings})) == settings


@pytest.mark.parametrize("where", FOLDERS)
@pytest.mark.parametrize("name", cases.PLAIN)
def test_a_plain_state_goes_on_in_the_very_same_order(folder_of, name, where):
    steps = list(steps_after(name, rows_in(folder_of, name, where)))
    assert digests(steps) == RECORDED[name]["rest"]
    assert_no_token_is_repeated_or_lost(name, steps)


@pytest.mark.parametrize("name", ["plain-one-source", "plain-weighted", "plain-by", "plain-chats"])
def test_a_loader_takes_a_plain_state_and_then_a_change(folder_of, name):
    leg, rows = RUNS[name][-1], rows_in(folder_of, name, "stored")
    steps, state = with_loader(rows, leg.batch_size, RECORDED[name]["state"], 2)
    assert digests(steps) == RECORDED[name]["rest"][:2]
    longer = prebake.open(folder_of(leg.recipe, "prepared-over")).rows(**leg.settings, seq_len=96)
    assert_no_token_is_repeated_or_lost(name, steps + reading.with_batches(longer, 6, state, 400, True)[0])


@pytest.mark.parametrize("where", FOLDERS)
@pytest.mark.parametrize("name", cases.CHANGED)
def test_a_changed_run_repeats_and_loses_no_token(folder_of, name, where):
    assert_no_token_is_repeated_or_lost(name, steps_after(name, rows_in(folder_of, name, where)))


@pytest.mark.parametrize("where", ["stored", "new"])
@pytest.mark.parametrize("name", cases.STREAMED)
def test_a_stream_repeats_and_loses_no_token(scratch, tmp_path, name, where):
    leg, cache = RUNS[name][-1], tmp_path / "cache"
    if where == "stored":
        shutil.copytree(scratch / "caches" / name, cache)
    rows = prebake.stream(RECIPES[leg.recipe], cache, workers=1, **leg.settings)
    assert_no_token_is_repeated_or_lost(name, steps_after(name, rows))


@pytest.mark.parametrize("where", FOLDERS)
@pytest.mark.parametrize("name", cases.FOLLOWED)
def test_a_follower_repeats_and_loses_no_token(folder_of, tmp_path, name, where):
    leg = RUNS[name][-1]
    rows = prebake.follow(folder_of(leg.recipe, where), cache=tmp_path, timeout=10, **leg.settings)
    assert_no_token_is_repeated_or_lost(name, steps_after(name, rows))


@pytest.mark.parametrize("where", ["stored", "new"])
@pytest.mark.parametrize("name", cases.TRAINED)
def test_a_trainer_goes_on_from_its_checkpoint(folder_of, tmp_path, name, where):
    steps, _ = with_trainer(
        tmp_path, rows_in(folder_of, name, where), RUNS[name][-1].batch_size, RECORDED[name]["state"]
    )
    if name in cases.SAME_ORDER:
        assert digests(steps) == RECORDED[name]["rest"]
    assert_no_token_is_repeated_or_lost(name, steps)
