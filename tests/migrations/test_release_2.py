"""Datasets and states that release 2 stored. If a test here fails, the code is wrong: they are never recorded again.

A stored dataset opens whole. A plain state of a prepared dataset goes on in the very same order. Any other state may
go on in another order, but within each source's pass it repeats and loses no token.
"""

import functools
import json
import pickle
import shutil
import tarfile
from itertools import chain, takewhile

import pytest

import prebake
from tests.migrations import cases, reading
from tests.migrations.cases import RECIPES, RUNS
from tests.support import run_here, write_jsonl

RECORDED = json.loads((reading.HERE / "recorded/runs.json").read_text())
FOLDERS = ["stored", "prepared-over", "new"]
NEEDS_THE_EARLIER_VERSION = pytest.mark.xfail(
    raises=prebake.UsageError, strict=True, reason="after files were added, a state needs the version without them"
)

pytestmark = pytest.mark.usefixtures("threaded_builders")


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    folder = tmp_path_factory.mktemp("release-2")
    with tarfile.open(reading.HERE / "recorded/folders.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    reading.copy_inputs(folder / "inputs")
    return folder


@pytest.fixture(autouse=True)
def among_the_inputs(scratch, monkeypatch):
    monkeypatch.chdir(scratch / "inputs")


@pytest.fixture(scope="module")
def dataset(scratch):
    """Gives a dataset and its folder. Tests only read them, so each is prepared once."""

    @functools.cache
    def dataset(name, where, **settings):
        stored = scratch / "datasets" / name
        if where == "stored":
            return prebake.open(stored), stored
        out = scratch / "-".join([name, where, *settings])
        if where == "prepared-over":
            shutil.copytree(stored, out, dirs_exist_ok=True)
        if where == "new-after-the-earlier-recipe":
            prebake.prepare(RECIPES[cases.EARLIER[name]], out, workers=1)
        return prebake.prepare(RECIPES[name], out, workers=1, **settings), out

    return dataset


def loaded_steps(rows, batch_size, state):
    """Only the first step is read at once, since a refusal may come with it."""
    steps = map(reading.rows_of, reading.loader_at(rows, batch_size, state))
    return chain([next(steps)], steps)


def resumed(name, where, rows_with, read=loaded_steps):
    """The steps after a run's state, on the rows that `rows_with(**recipe_settings)` gives."""
    leg, state = RUNS[name][-1], RECORDED[name]["state"]
    try:
        return read(rows_with(), leg.batch_size, state)
    except prebake.PrebakeError as refusal:
        # Only its old folder or cache knows by which rule a run held records out. The refusal must name the setting.
        if not (where == "new" and "validation" in RECIPES[leg.recipe] and "validation_by" in str(refusal)):
            raise
    return read(rows_with(validation_by="tokens"), leg.batch_size, state)


def resumed_on_dataset(dataset, name, where, read=loaded_steps):
    leg = RUNS[name][-1]
    return resumed(name, where, lambda **keys: dataset(leg.recipe, where, **keys)[0].rows(**leg.settings), read)


def assert_no_token_is_repeated_or_lost(name, steps):
    recipe, saved = RUNS[name][-1].recipe, RECORDED[name]["places"]
    places = {
        source: place | {"read": {token for start, stop in place["read"] for token in range(start, stop)}}
        for source, place in saved.items()
    }
    tokens = reading.tokens_of_a_pass(recipe, RECORDED["held_out"])
    assert all(places[source]["read"] < tokens[source] for source in tokens)

    def still_in_their_pass():
        return [source for source in tokens if places[source]["passes"] == saved[source]["passes"]]

    if epochs := RECIPES[recipe].get("epochs"):
        reading.follow_passes(places, tokens, steps)
        ends = {source: (place["passes"], len(place["read"])) for source, place in places.items()}
        assert ends == dict.fromkeys(tokens, (epochs, 0))
    else:
        # With weights, passes end at different times. Reading on after the last would only cost time.
        reading.follow_passes(places, tokens, takewhile(lambda _: still_in_their_pass(), steps))
        assert not still_in_their_pass()


@pytest.mark.parametrize("name", cases.DATASETS)
def test_a_stored_dataset_opens_whole(dataset, name):
    data, _ = dataset(name, "stored")
    recipe, info = RECIPES[name], data.info()
    held_out = RECORDED["held_out"] if "validation" in recipe else ()
    for source_name, source in zip(info["sources"], recipe["sources"], strict=True):
        assert source_name == source.get("name", source_name)
        assert info["sources"][source_name]["weight"] == source.get("weight")
        for split in ("train", "validation"):
            found = [(each.input_ids.tolist(), each.loss_mask.tolist()) for each in data.documents(source_name, split)]
            assert found == [
                (record["input_ids"], [label != -100 for label in record.get("labels", record["input_ids"])])
                for record in reading.records_of(source, split, held_out)
            ]
    settings = {key: value for key, value in RECORDED["row_settings"][name].items() if value not in (None, [])}
    for stage in settings.get("stages", ()):
        stage.setdefault("from_tokens", None)
    assert json.loads(json.dumps({key: info["settings"][key] for key in settings})) == settings


@pytest.mark.parametrize("name", ["one", "concat", "weighted"])
def test_the_validation_rows_of_a_stored_dataset_hold_what_it_held_out(dataset, name):
    recipe = RECIPES[name]
    held_out = RECORDED["held_out"] if "validation" in recipe else ()
    records = [record for source in recipe["sources"] for record in reading.records_of(source, "validation", held_out)]
    found = [token for row in dataset(name, "stored")[0].rows("validation") for token in row["input_ids"].tolist()]
    assert sorted(found) == sorted(token for record in records for token in record["input_ids"])


@pytest.mark.parametrize("where", FOLDERS)
@pytest.mark.parametrize("name", cases.PLAIN)
def test_a_plain_state_goes_on_in_the_very_same_order(dataset, name, where):
    steps = list(resumed_on_dataset(dataset, name, where))
    assert reading.digests(steps) == RECORDED[name]["rest"]
    assert_no_token_is_repeated_or_lost(name, steps)


@pytest.mark.parametrize("name", cases.PLAIN)
def test_a_plain_state_keeps_its_order_when_it_is_saved_again_and_moves_between_folders(dataset, name):
    leg, state, steps = RUNS[name][-1], RECORDED[name]["state"], []
    for where, count in zip(["stored", "new", "stored", "prepared-over"], (1, 2, 1, None), strict=True):
        rows = dataset(leg.recipe, where)[0].rows(**leg.settings)
        read, state = reading.with_loader(rows, leg.batch_size, state, count)
        steps += read
    assert reading.digests(steps) == RECORDED[name]["rest"]
    assert reading.with_loader(pickle.loads(pickle.dumps(rows)), leg.batch_size, state)[0] == []


@pytest.mark.parametrize("change", [{"seq_len": 12}, {"seed": 3, "shuffle_window": 9000}], ids=str)
@pytest.mark.parametrize("name", ["plain-one-source", "plain-concat-second-epoch", "plain-weighted", "plain-unpacked"])
def test_a_plain_state_that_was_saved_again_takes_a_change(dataset, name, change):
    leg = RUNS[name][-1]
    steps, state = reading.with_loader(
        dataset(leg.recipe, "stored")[0].rows(), leg.batch_size, RECORDED[name]["state"], 2
    )
    rows = dataset(leg.recipe, "prepared-over")[0].rows(**change)
    more, state = reading.with_loader(rows, 24, state, 2, allow_changes=True)
    assert_no_token_is_repeated_or_lost(name, chain(steps, more, loaded_steps(rows, 24, state)))


def test_the_rows_of_a_run_in_the_old_order_can_be_pickled_counted_and_shown(dataset, tmp_path):
    (data, folder), state = dataset("weighted", "prepared-over"), RECORDED["plain-weighted"]["state"]
    loader = reading.loader_at(data.rows(), 32, state)
    step = [row["input_ids"] for row in reading.rows_of(next(iter(loader)))]
    rows = pickle.loads(pickle.dumps(loader.rows))
    assert [row["input_ids"].tolist() for row in rows[15 * 32 : 16 * 32]] == step
    assert rows.info()["rows"] == len(rows)
    for saved in (state, loader.state_dict()):
        (tmp_path / "state.json").write_text(json.dumps(saved))
        shown = json.loads(run_here("show", folder, "--json", "--state", tmp_path / "state.json", "--step", 15).stdout)
        assert [token for piece in shown for token in piece["input_ids"]] == list(chain(*step))


def test_a_trainers_state_of_the_first_release_goes_on_from_its_position(dataset):
    rows, state = dataset("one", "stored")[0].rows(), RECORDED["plain-one-source"]["state"]
    start = reading.loader_at(rows, 32, RECORDED["plain-at-the-start"]["state"]).rows
    [step], _ = reading.with_loader(rows, 32, state | {"position": 470}, 1)  # an epoch ended with a short step
    assert [row["input_ids"] for row in step] == [row["input_ids"].tolist() for row in start[470:502]]


def changed_runs_and_folders():
    for name, legs in cases.CHANGED.items():
        if legs[-1].recipe in cases.EARLIER:
            yield from ((name, where) for where in ("stored", "prepared-over", "new-after-the-earlier-recipe"))
            yield pytest.param(name, "new", marks=NEEDS_THE_EARLIER_VERSION)
        else:
            yield from ((name, where) for where in FOLDERS)


@pytest.mark.parametrize(("name", "where"), list(changed_runs_and_folders()))
def test_a_changed_run_repeats_and_loses_no_token(dataset, name, where):
    assert_no_token_is_repeated_or_lost(name, resumed_on_dataset(dataset, name, where))


@pytest.mark.slow
@pytest.mark.parametrize("where", ["stored", "new"])
@pytest.mark.parametrize("name", cases.STREAMED)
def test_a_stream_repeats_and_loses_no_token(scratch, tmp_path, name, where):
    def rows_with(**settings):
        cache = tmp_path / "-".join(["cache", *settings])
        if where == "stored":
            shutil.copytree(scratch / "caches" / name, cache)
        return prebake.stream(RECIPES[leg.recipe], cache, workers=1, **leg.settings, **settings)

    leg = RUNS[name][-1]
    assert_no_token_is_repeated_or_lost(name, resumed(name, where, rows_with))


@pytest.mark.parametrize("where", FOLDERS)
@pytest.mark.parametrize("name", cases.FOLLOWED)
def test_a_follower_repeats_and_loses_no_token(dataset, tmp_path, name, where):
    def rows_with(**settings):
        return prebake.follow(dataset(leg.recipe, where, **settings)[1], cache=tmp_path, timeout=10, **leg.settings)

    leg = RUNS[name][-1]
    assert_no_token_is_repeated_or_lost(name, resumed(name, where, rows_with))


@pytest.mark.parametrize("where", FOLDERS)
@pytest.mark.parametrize("name", cases.TRAINED)
def test_a_trainer_goes_on_from_its_checkpoint(dataset, tmp_path, name, where):
    steps = resumed_on_dataset(dataset, name, where, lambda *run: reading.with_trainer(tmp_path, *run)[0])
    if name in cases.SAME_ORDER:
        assert reading.digests(steps) == RECORDED[name]["rest"]
    assert_no_token_is_repeated_or_lost(name, steps)


def test_a_state_that_trained_copies_of_held_out_records_loads_in_a_new_folder_with_allow_changes(dataset, tmp_path):
    leg, state = RUNS["plain-one-source"][-1], RECORDED["plain-one-source"]["state"]
    copies = reading.records_of(cases.source("web"), "train", RECORDED["held_out"])[::9]
    recipe = {key: value for key, value in RECIPES["one"].items() if key != "validation"}
    dev = {"name": "dev", "paths": [write_jsonl(tmp_path / "dev.jsonl", copies)], "validation": 1}
    recipe["sources"] = [cases.source("web", validation=0.1, validation_by="tokens"), dev]
    rows = prebake.prepare(recipe, tmp_path / "out", workers=1).rows()
    with pytest.raises(prebake.UsageError, match="allow_changes=True"):
        reading.with_loader(rows, leg.batch_size, state, 1)

    def tokens(rows, **keys):
        steps, _ = reading.with_loader(rows, leg.batch_size, state, **keys)
        return sorted(token for step in steps for row in step for token in row["input_ids"])

    gone = {token for record in copies for token in record["input_ids"]}
    rest = [token for token in tokens(dataset("one", "stored")[0].rows()) if token not in gone]
    assert tokens(rows, allow_changes=True) == rest
