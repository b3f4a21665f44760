"""A run that changes gives each token of a source once a pass. Every token has its own id, so the tests can count."""

import json
import pickle
from collections import Counter
from itertools import chain, islice

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import prebake
from prebake.documents import DocumentBatch
from prebake.order import windows
from prebake.store.shard import serialize_shard, shard_path
from tests.loading.made import SOURCE_IDS, Made, ids, lengths, make, publish, write_shard

NAMES = ["web", "math", "chat"]


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    """So that a few hundred tokens fill several blocks and pages."""
    monkeypatch.setattr(windows, "BLOCK_ROWS", 4)
    monkeypatch.setattr("prebake.builder.indexing.PAGE_BLOCKS", 2)


class World:
    """A dataset that grows. As among small files, a document that is added regroups the shards after it."""

    def __init__(self, root, seed, tuning=()):
        self.root, self.tuning, self.random = root, tuning, np.random.default_rng(seed)
        self.documents = {name: [] for name in NAMES}
        for name, count in zip(NAMES, (24, 9, 5), strict=True):
            self.add(name, count)

    def add(self, name, count):
        documents = self.documents[name]
        for _ in range(count):
            first = NAMES.index(name) * SOURCE_IDS + 1 + sum(map(len, documents))
            tokens = list(range(first, first + int(self.random.integers(2, 22))))
            documents.insert(int(self.random.integers(len(documents) // 2, len(documents) + 1)), tokens)

    def tokens(self, name):
        return {token for document in self.documents[name] for token in document}

    def publish(self, names):
        return publish(self.root, {name: self._shards(name) for name in names}, self.tuning)

    def _shards(self, name):
        shards = []
        for start in range(0, len(self.documents[name]), 3):
            some = self.documents[name][start : start + 3]
            batch = DocumentBatch(np.concatenate(some).astype(np.uint32), np.cumsum([0, *map(len, some)]))
            shard, serialized = serialize_shard(batch, len(some), 2**31)
            serialized.write(str(self.root), shard.path)
            shards.append(shard)
        return shards


def rows_of(batches):
    return [[token for token in row if token] for batch in batches for row in batch["input_ids"].tolist()]


def loaded(rows, size, state, allow_changes=False, **options):
    loader = prebake.Batches(rows, size, prefetch=0, **options)
    if state:
        loader.load_state_dict(state, allow_changes=allow_changes)
    return loader


def saved(loader):
    return json.loads(json.dumps(loader.state_dict(), sort_keys=True))


def after(rows, size, steps):
    loader = loaded(rows, size, None)
    assert len(list(islice(loader, steps))) == steps
    return saved(loader)


WEIGHTS = st.none() | st.lists(st.sampled_from([0, 1, 1, 2.5, 7]), min_size=3, max_size=3)
CHANGES = st.one_of(
    st.fixed_dictionaries({"weights": WEIGHTS}),
    st.fixed_dictionaries({"names": st.lists(st.sampled_from(NAMES), min_size=1, unique=True)}),
    st.fixed_dictionaries({"size": st.sampled_from([2, 4, 6])}),
    st.fixed_dictionaries({"add": st.tuples(st.sampled_from(NAMES), st.integers(1, 6))}),
    st.fixed_dictionaries({"seq_len": st.sampled_from([5, 8, 16, 24])}),
    st.fixed_dictionaries({"packing": st.sampled_from(["best_fit", "concat", "none"])}),
    st.fixed_dictionaries({"seed": st.integers(0, 1), "shuffle": st.booleans()}),
    st.fixed_dictionaries({"shuffle_window": st.sampled_from([None, 300])}),
    st.fixed_dictionaries({"stage": st.tuples(st.sampled_from(["from_row", "from_tokens"]), st.integers(1, 200))}),
)
LEGS = st.lists(st.tuples(st.lists(CHANGES, max_size=3), st.integers(0, 9)), min_size=2, max_size=6)


@settings(max_examples=40)
@given(legs=LEGS, seed=st.integers(0, 3), weights=WEIGHTS, window=st.sampled_from([None, 400]))
def test_through_any_changes_each_token_comes_once_a_pass(tmp_path_factory, legs, seed, weights, window):
    world, state = World(tmp_path_factory.mktemp("world"), seed), None
    now = {"weights": weights, "names": NAMES[:2], "size": 4, "seq_len": 8, "shuffle_window": window, "stage": None}
    this_pass, passes = {name: set() for name in NAMES}, Counter()

    for changes, steps in [*legs, ([{"names": NAMES, "weights": [3, 1, 1], "stage": None, "size": 6}], 60)]:
        for change in changes:
            now |= change
            if added := now.pop("add", None):
                if this_pass[added[0]] == world.tokens(added[0]):
                    continue  # between two passes, the new documents may go with either
                world.add(*added)
        row_settings = {key: now[key] for key in now.keys() - {"weights", "names", "size", "stage"}}
        names = now["names"]
        mix = dict(zip(names, now["weights"], strict=False)) if now["weights"] else {}
        if now["stage"]:
            row_settings["stages"] = [{now["stage"][0]: now["stage"][1], "weights": dict.fromkeys(names, 1)}]
        rows = world.publish(names).rows(weights=mix if any(mix.values()) else None, num_rows=10**6, **row_settings)

        loader = loaded(rows, now["size"], state, allow_changes=True)
        first = rows_of(islice(loader, steps // 2))
        middle = saved(loader)
        second = rows_of(islice(loader, steps - steps // 2))
        state = saved(loader)
        # A later state needs no flag, and two ranks read what one did.
        ranks = [loaded(rows, now["size"], middle, rank=rank, world_size=2, balance=False) for rank in range(2)]
        batches = islice(zip(*ranks, strict=True), min(3, steps - steps // 2))
        again = rows_of(batch for both in batches for batch in both)
        assert again == second[: len(again)]

        for row in first + second:
            name = NAMES[row[0] // SOURCE_IDS]
            if this_pass[name] == world.tokens(name):
                this_pass[name], passes[name] = set(), passes[name] + 1
            assert len(set(row)) == len(row)
            assert this_pass[name].isdisjoint(row), "a token came again before all others had come"
            this_pass[name].update(row)
    assert all(passes[name] for name in NAMES)
    assert len(json.dumps(state)) < 3500


@pytest.mark.parametrize("shuffle", [True, False])
@pytest.mark.parametrize("steps", [3, 25, None])
def test_without_weights_the_last_epoch_ends_with_every_token_read_once(tmp_path, shuffle, steps):
    world, options = World(tmp_path, 0), {"shuffle": shuffle, "epochs": 2}
    loader = loaded(world.publish(NAMES[:2]).rows(seq_len=8, **options), 4, None, drop_last=False)
    before = Counter(token for row in rows_of(islice(loader, steps)) for token in row)
    old = world.tokens("web") | world.tokens("math")
    world.add("web", 5)
    resumed = loaded(world.publish(NAMES).rows(seq_len=16, **options), 6, saved(loader), True, drop_last=False)
    expected, batches = len(resumed) - resumed.step, list(resumed)
    assert len(batches) == expected
    counts = before + Counter(token for row in rows_of(batches) for token in row)
    new = (world.tokens("web") | world.tokens("chat")) - old
    assert counts == dict.fromkeys(old, 2) | dict.fromkeys(new, 2 if steps == 3 else 1)


def test_new_documents_mix_evenly_into_the_rest_of_the_pass(tmp_path):
    world = World(tmp_path, 0)
    world.add("web", 900)
    state, old = after(world.publish(["web"]).rows(seq_len=8), 2, 200), world.tokens("web")
    world.add("web", 600)
    rest = rows_of(loaded(world.publish(["web"]).rows(seq_len=8), 2, state, True))
    shares = [np.mean(part) for part in np.array_split([row[0] not in old for row in rest], 4)]
    assert max(shares) - min(shares) < 0.1 < min(shares)


def test_a_strides_overlap_is_trained_once(tmp_path):
    data = make(tmp_path, Made([400, 90, 300], per_shard=1))
    loader = loaded(data.rows(packing="concat", stride=5), 2, None)
    trained = [label for batch in islice(loader, 30) for label in batch["labels"].ravel().tolist() if label > 0]
    rest = rows_of(loaded(data.rows(seq_len=64), 1, saved(loader), True))
    counts = Counter(trained + [token for row in rest for token in row])
    assert set(counts.values()) == {1}
    assert set(range(1, 791)) - set(counts) <= {1, 401, 491}  # a document's first token has no label


def test_in_longer_rows_unread_chats_come_whole_and_cut_ones_do_not_come_again(tmp_path):
    world = World(tmp_path, 0, tuning=["web"])
    data = world.publish(["web"])
    loader = loaded(data.rows(seq_len=8, packing="none"), 2, None)
    read = {row[0] for row in rows_of(islice(loader, 6))}
    rest = rows_of(loaded(data.rows(seq_len=32, packing="none"), 1, saved(loader), True))
    assert sorted(rest) == sorted(document for document in world.documents["web"] if document[0] not in read)


def test_a_chat_that_was_cut_after_a_reply_is_done_with(tmp_path):
    tokens, mask = np.arange(1, 49, dtype=np.uint32), np.arange(48) % 6 >= 3
    shard = write_shard(
        tmp_path, shard_path("chats"), tokens=tokens, offsets=np.arange(0, 49, 12), mask=mask, train_documents=4
    )
    data = publish(tmp_path, {"chats": [shard]}, ["chats"])
    options = {"overlong": "cut_at_reply", "packing": "none", "shuffle": False}
    state = after(data.rows(seq_len=8, **options), 1, 3)
    assert rows_of(loaded(data.rows(seq_len=16, **options), 1, state, True)) == [list(range(37, 49))]


@pytest.fixture
def data(tmp_path):
    sources = {name: Made(lengths(150, seed=n), weight=w) for n, (name, w) in enumerate({"a": 0.7, "b": 0.1}.items())}
    return make(tmp_path / "data", {**sources, "c": Made(lengths(80), weight=0)}, num_rows=400)


def test_another_batch_size_alone_keeps_the_rows(data, caplog):
    loader = loaded(data.rows(), 6, after(data.rows(), 8, 5), True)
    assert "step 5, row 40:\n  global_batch_size was 8 and is now 6" in caplog.text
    assert [batch.step for batch in islice(loader, 2)] == [5, 6]
    resumed = loaded(data.rows(), 6, saved(loader))
    assert (len(resumed), rows_of(resumed)) == (65, ids(data.rows()[52:400]))
    assert rows_of(islice(resumed, 1)) == ids(data.rows(num_rows=406)[400:])  # after its end, a loader goes on


def test_equivalent_weights_need_no_flag(data, tmp_path):
    state = after(data.rows(), 8, 5)
    expected = ids(data.rows()[40:])
    assert rows_of(loaded(data.rows(weights={"a": 7, "b": 1, "c": 0}), 8, state)) == expected
    sources = {"a": Made(lengths(150, seed=0), weight=70), "b": Made(lengths(150, seed=1), weight=10)}
    other = make(tmp_path / "other", {**sources, "d": Made([5], weight=0)}, num_rows=400)
    assert rows_of(loaded(other.rows(), 8, state)) == expected
    with pytest.raises(prebake.UsageError, match=r"(?s)weights were a 0\.7, b 0\.1, c 0 and .*allow_changes=True"):
        loaded(data.rows(weights={"a": 7, "b": 1.01, "c": 0}), 8, state)


@pytest.mark.parametrize("allow_changes", [False, True])
def test_a_state_that_is_damaged_or_contradicts_itself_is_refused(data, allow_changes):
    state = after(data.rows(), 4, 20)
    for wrong in ({"global_batch_size": 8}, {"step": 3}, {"rows": 3}, {"step": -1}, {"rows": "80"}):
        with pytest.raises(prebake.UsageError, match="contradicts itself"):
            loaded(data.rows(), 8, state | wrong, allow_changes)
    for ledger in (state["ledger"][:-8], state["ledger"].swapcase(), "", None, 3):
        with pytest.raises(prebake.UsageError, match="damaged"):
            loaded(data.rows(), 4, state | {"ledger": ledger}, allow_changes)


def test_skipped_steps_stay_skipped(data):
    rows = data.rows()
    loader, read = prebake.Batches(rows, 4, 2), []
    for batch in loader:
        read += rows_of([batch])
        if batch.ends_step and batch.step == 1:
            loader.skip(90)
            state = saved(loader)
    assert read == ids(rows[:8] + rows[368:])
    assert rows_of(loaded(rows, 4, state)) == ids(rows[368:])
    ended = loaded(rows, 4, state)
    ended.skip(1000)
    assert list(loaded(rows, 4, saved(ended))) == []
    with pytest.raises(prebake.UsageError, match="steps cannot be -1"):
        ended.skip(-1)


def test_the_rows_of_a_changed_run_can_be_pickled(data):
    loader = loaded(data.rows(seq_len=24), 4, after(data.rows(), 4, 20), True)
    rows = pickle.loads(pickle.dumps(loader.rows))
    assert ids(rows[80:]) == ids(rows) == rows_of(loader)
    with pytest.raises(IndexError, match="changed at row 80"):
        rows[79]


def test_the_info_of_a_changed_run_has_its_length(tmp_path):
    data = make(tmp_path, {"a": Made(lengths(150)), "b": Made(lengths(80))})
    for weights in (None, {"a": 1, "b": 3}):
        loader = loaded(data.rows(seq_len=40, weights=weights), 4, after(data.rows(), 4, 20), True, drop_last=False)
        assert loader.rows.info()["rows"] == len(loader.rows) == 80 + sum(map(bool, rows_of(loader)))


ANNEAL = {"a": 1, "b": 0, "c": 3}


def test_a_stage_is_the_change_planned_ahead(data):
    staged = data.rows(stages=[{"from_row": 120, "weights": ANNEAL}])
    changed = loaded(data.rows(weights=ANNEAL), 4, after(data.rows(), 4, 30), True)
    assert ids(staged) == ids(data.rows()[:120]) + rows_of(changed)
    assert ids(staged[::-7]) == ids(staged)[::-7]

    first, second = staged.info(8)["stages"]
    assert [(s["from_row"], s["rows"], s["from_step"], s["steps"]) for s in (first, second)] == [
        (0, 120, 0, 15),
        (120, 280, 15, 35),
    ]
    counted = Counter(row.source for row in staged[120:])
    assert {name: use["rows_used"] for name, use in second["sources"].items()} == {"b": 0, **counted}
    assert second["sources"]["c"]["token_share"] == pytest.approx(0.75, abs=0.01)


def test_a_stage_by_tokens_begins_where_so_many_have_gone_by_also_after_a_change(data):
    stages = [{"from_tokens": "3k", "weights": {"a": 0, "b": 0, "c": 1}}]
    loader = loaded(data.rows(stages=stages), 1, None)
    read = rows_of(islice(loader, 80))
    for rest in (loader, loaded(data.rows(stages=stages, seq_len=40), 1, saved(loader), True)):
        before = [row for row in read + rows_of(rest) if row[0] < 2 * SOURCE_IDS]
        assert sum(map(len, before)) == pytest.approx(3000, rel=0.03)


def test_only_a_stage_that_lies_wholly_ahead_needs_no_flag(data):
    def staged(*starts, weights=ANNEAL):
        return data.rows(stages=[{"from_row": row, "weights": weights} for row in starts])

    for before, later in [((), (40,)), ((41,), (80, 90)), ((20, 60), (20,)), ((40,), ())]:
        assert rows_of(loaded(staged(*later), 4, after(staged(*before), 4, 10))) == ids(staged(*later)[40:])
    for before, later in [
        (staged(), staged(39)),
        (staged(39), staged()),
        (staged(8), staged(8, weights=ANNEAL | {"b": 1})),
    ]:
        with pytest.raises(prebake.UsageError, match="stage"):
            loaded(later, 4, after(before, 4, 10))


@pytest.mark.parametrize(
    ("stages", "message"),
    [
        ({"from_row": 5}, "must be a list"),
        ([{"weights": ANNEAL}], "stage 1: a stage needs either"),
        ([{"from_step": 5, "weights": ANNEAL}], "Give from_row"),
        ([{"from_tokens": "lots", "weights": ANNEAL}], "from_tokens cannot be 'lots'.*500M"),
        ([{"from_row": 5, "weights": {"a": 1}}], 'source "b" has no weight'),
        ([{"from_row": 5, "weights": ANNEAL | {"d": 1}}], 'no source "d"'),
        ([{"from_row": 5, "weights": dict.fromkeys(ANNEAL, 0)}], "at least one above 0"),
        ([{"from_row": 5, "weights": ANNEAL}, {"from_row": 5, "weights": ANNEAL}], "higher from_row"),
    ],
)
def test_wrong_stages_are_refused(data, stages, message):
    with pytest.raises(prebake.UsageError, match=message):
        data.rows(stages=stages)


def test_a_stage_that_is_never_reached_is_warned_of(data):
    assert "Stage 1 is not reached" in data.info(stages=[{"from_row": 400, "weights": ANNEAL}])["warnings"][-1]


def test_validation_rows_resume_and_take_longer_rows(tmp_path):
    data = make(tmp_path, {"a": Made(lengths(300), held_out=9), "b": Made(lengths(90), held_out=9)})
    rows = ids(data.rows("validation"))
    for steps in (5, len(rows) // 2 - 3):
        state = after(data.rows("validation"), 2, steps)
        assert list(filter(None, rows_of(loaded(data.rows("validation"), 2, state)))) == rows[2 * steps :]
        rest = rows_of(loaded(data.rows("validation", seq_len=50), 2, state, True))
        assert sorted(chain(*rows[: 2 * steps], *rest)) == sorted(chain(*rows))
    with pytest.raises(prebake.UsageError, match="split was 'validation'"):
        loaded(data.rows(), 2, state, True)
