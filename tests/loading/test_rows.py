import pickle
import shutil
import subprocess
import sys
from collections import Counter
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import prebake
from tests.loading.made import SOURCE_IDS, Made, flat, ids, lengths, make

PACKINGS = ["best_fit", "concat", "none"]


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    return make(tmp_path_factory.mktemp("text"), Made(lengths(900), held_out=5))


@pytest.fixture(scope="module")
def mix(tmp_path_factory):
    sources = {"long": Made(lengths(400), weight=3, held_out=5), "short": Made(lengths(300, 5), weight=1, held_out=9)}
    return make(tmp_path_factory.mktemp("mix"), sources)


def sources_of(rows):
    return [int(row["input_ids"][0]) // SOURCE_IDS for row in rows]


@given(
    st.lists(st.integers(1, 60), min_size=1, max_size=80),
    st.integers(2, 20),
    st.sampled_from(PACKINGS),
    st.sampled_from([None, 0, 3]),
    st.sampled_from([None, 1, 5000]),
)
def test_an_epoch_holds_each_token_once(tmp_path_factory, sizes, seq_len, packing, prompt, window):
    made = Made(sizes, per_shard=17, prompt=prompt)
    data = make(tmp_path_factory.mktemp("once"), made, seq_len=seq_len, packing=packing, overlong="split")
    rows = list(data.rows(shuffle_window=window))
    assert sorted(flat(rows)) == list(range(1, sum(sizes) + 1))
    places = [(number, place) for number, size in enumerate(sizes) for place in range(size)]
    for row in rows:
        assert {array.dtype for array in row.values()} == {np.dtype(np.int64)}
        assert row["seq_lengths"].sum() == len(row["input_ids"]) <= seq_len
        assert packing != "none" or len(row["seq_lengths"]) == 1
        for start, stop in pairwise([0, *row["seq_lengths"].cumsum()]):
            tokens = row["input_ids"][start:stop].tolist()
            assert tokens == list(range(tokens[0], tokens[0] + stop - start))
            assert places[tokens[0] - 1][0] == places[tokens[-1] - 1][0]
            assert row["position_ids"][start:stop].tolist() == list(range(stop - start))
            labels = [token if places[token - 1][1] >= (prompt or 0) else -100 for token in tokens[1:]]
            assert row["labels"][start:stop].tolist() == [-100, *labels]
    info = data.info()
    assert (info["rows"], info["tokens"], info["documents"]) == (len(rows), sum(sizes), len(sizes))
    # With concat, each shuffled pass has other tokens at the start of a row, where they have no label.
    counted = data.rows(shuffle=False) if packing == "concat" else rows
    assert info["row_trained_tokens"] == sum(label != -100 for label in flat(counted, "labels"))
    assert info["padding"] == pytest.approx(1 - sum(sizes) / len(rows) / seq_len)


def test_rows_run_across_many_pages(tmp_path, monkeypatch):
    monkeypatch.setattr("prebake.builder.indexing.PAGE_BLOCKS", 2)
    data = make(tmp_path, Made([30] * 120, per_shard=10), seq_len=2, packing="concat")
    assert len(list((tmp_path / "layouts").iterdir())) > 2
    assert flat(data.rows(shuffle=False)) == sorted(flat(data.rows())) == list(range(1, 3601))


@pytest.mark.parametrize("across", [False, True])
@pytest.mark.parametrize("stride", [1, 5, 15])
def test_a_stride_trains_each_token_once(tmp_path, stride, across):
    sizes = lengths(20)
    data = make(tmp_path, Made(sizes, per_shard=3), packing="concat", stride=stride, attend_across=across)
    rows, total = list(data.rows(shuffle=False)), sum(sizes)
    assert ids(rows) == [list(range(1 + i * stride, min(17 + i * stride, total + 1))) for i in range(len(rows))]
    firsts = {1} if across else set(np.cumsum([1, *sizes]))
    trained = [label for label in flat(rows, "labels") if label != -100]
    assert trained == [token for token in range(1, total + 1) if token not in firsts]
    assert data.info()["row_trained_tokens"] == len(trained)
    assert not across or all(row["seq_lengths"].tolist() == [row["position_ids"][-1] + 1] for row in rows)


def test_overlong_documents_are_cut_dropped_split_or_refused(tmp_path):
    data = make(tmp_path, {"a": Made([10, 30], prompt=4), "b": Made([20, 25], prompt=18)}, seq_len=20)
    names = ["cut_documents", "cut_tokens", "dropped_documents", "dropped_tokens", "split_documents"]
    for overlong, counts in {"cut": [2, 15, 0, 0, 0], "drop": [0, 0, 2, 55, 0], "split": [0, 0, 0, 0, 2]}.items():
        assert [data.info(overlong=overlong)[name] for name in names] == counts
        assert len(flat(data.rows(overlong=overlong))) == 85 - counts[1] - counts[3]
    assert ids(data.rows(source="a", shuffle=False)) == [list(range(1, 11)), list(range(11, 31))]
    assert data.info(seq_len=18)["sources"]["b"]["dropped_documents"] == 2  # nothing is left to train
    with pytest.raises(prebake.DataError, match=r'(?s)"b" is empty.*Raise seq_len'):
        data.rows(seq_len=18)
    with pytest.raises(prebake.DataError, match=r'"a".* 30 tokens'):
        data.rows(overlong="error")


def test_the_order_is_pinned(text, mix):
    """If this fails, saved states no longer resume exactly: raise ORDER_VERSION."""

    def firsts(rows):
        return [int(rows[i]["input_ids"][0]) for i in (0, 1, 2, 3, -1)]

    found = [
        firsts(text.rows()),
        firsts(text.rows(packing="concat", seq_len=2, seed=7, epochs=2)),
        firsts(text.rows(seq_len=4, shuffle_window=20_000)),
        firsts(mix.rows(num_rows=10**12)),
        firsts(mix.rows("validation", num_rows=10)),
    ]
    assert prebake.Batches(text.rows(), 1).state_dict()["order"]["order_version"] == 2
    assert found == [
        [14359, 8737, 11807, 14969, 13382],
        [2713, 17611, 16284, 7971, 6628],
        [2805, 17800, 7983, 10573, 16302],
        [5166, 892, 10000009, 1821, 1200],
        [2076, 1015, 6925, 5130, 6971],
    ]


def test_epochs_and_seeds_shuffle_anew_and_extend_each_other(text):
    one, two = ids(text.rows()), ids(text.rows(epochs=2))
    assert two[: len(one)] == one != two[len(one) :] != ids(text.rows(seed=1))
    assert sorted(two[len(one) :]) == sorted(one)
    assert ids(text.rows(num_rows=len(one) + 5)) == two[: len(one) + 5]


def test_a_shuffle_mixes_the_whole_input(text):
    rows, total = text.rows(), max(flat(text.rows()))
    quarters = Counter(int(row["input_ids"][0]) * 4 // (total + 1) for row in rows[:200])
    assert all(25 < quarters[quarter] < 75 for quarter in range(4))


def test_any_way_of_indexing_gives_the_same_rows(text):
    rows = text.rows()
    expected = ids(text.rows())
    picks = np.random.default_rng(0).integers(-len(rows), len(rows), 60)
    assert ids(rows[i] for i in picks) == ids(rows.__getitems__(picks)) == [expected[i] for i in picks]
    for part in (slice(5, 90, 7), slice(-9, None), slice(None, None, -50), slice(3, 10**9), slice(40, 2, -3)):
        assert ids(rows[part]) == expected[part]
    for index in (len(rows), -len(rows) - 1):
        with pytest.raises(IndexError):
            rows[index]


@pytest.mark.parametrize("packing", PACKINGS)
def test_weights_are_shares_of_tokens_or_documents(mix, packing):
    tokens = Counter(token // SOURCE_IDS for token in flat(mix.rows(packing=packing, num_rows=3000)))
    assert tokens[0] / tokens.total() == pytest.approx(0.75, abs=0.01)
    firsts = {int(document.input_ids[0]) for document in mix.documents()}
    served = flat(mix.rows(packing=packing, mix_by="documents", num_rows=3000))
    documents = Counter(token // SOURCE_IDS for token in served if token in firsts)
    assert documents[0] / documents.total() == pytest.approx(0.75, abs=0.02)


def test_a_weighted_epoch_ends_with_all_sources_or_the_first(mix):
    sizes = [len(mix.rows(source=name)) for name in ("long", "short")]
    through, early = sources_of(mix.rows()), sources_of(mix.rows(epoch_end="first"))
    assert (through.count(0), through[-1]) == (sizes[0], 0)
    assert (early.count(1), early[-1]) == (sizes[1], 1)
    assert mix.info()["sources"]["short"]["passes"] == through.count(1) / sizes[1]
    assert set(sources_of(mix.rows(weights={"long": 0, "short": 2}))) == {1}
    assert '"short" is repeated' in mix.info(weights={"long": 1, "short": 1})["warnings"][0]


@pytest.mark.parametrize("shuffle", [False, True])
def test_without_weights_every_row_comes_once(tmp_path, shuffle):
    data = make(tmp_path, {"a": Made(lengths(90)), "b": Made(lengths(20)), "c": Made([3])}, shuffle=shuffle)
    alone = [row for name in "abc" for row in ids(data.rows(source=name, shuffle=False))]
    both = ids(data.rows(epochs=2))
    assert sorted(both[: len(alone)]) == sorted(both[len(alone) :]) == sorted(alone)
    assert (both[: len(alone)] == alone) != shuffle


def test_validation_rows_are_complete_and_fixed(mix):
    rows = ids(mix.rows("validation"))
    held_out = [token for document in mix.documents(split="validation") for token in document.input_ids]
    assert sorted(token for row in rows for token in row) == held_out
    assert not set(held_out) & set(flat(mix.rows()))
    assert ids(mix.rows("validation", seed=5, epochs=3, weights={"long": 0, "short": 1})) == rows
    assert ids(mix.rows("validation", "long")) + ids(mix.rows("validation", "short")) == rows
    sample = mix.rows("validation", num_rows=20)
    assert ids(sample) == ids(mix.rows("validation", num_rows=20, seed=3))
    assert abs(sum(sources_of(sample)) - 20 * len(mix.rows("validation", "short")) / len(rows)) <= 1
    assert sorted(ids(mix.rows("validation", num_rows=10**6))) == sorted(rows)
    assert mix.info()["validation"]["rows"] == len(rows)


def test_documents_are_a_lazy_sequence_in_input_order(tmp_path):
    sizes = lengths(23)
    documents = make(tmp_path, Made(sizes, per_shard=4, prompt=2)).documents()
    assert [len(document) for document in documents] == sizes
    assert np.concatenate([document.input_ids for document in documents]).tolist() == list(range(1, sum(sizes) + 1))
    assert documents[-1].loss_mask.tolist() == [place >= 2 for place in range(sizes[-1])]
    for part in (slice(3, 14), slice(None, None, -5), slice(9, 2)):
        assert list(documents[part]) == list(documents)[part]
    with pytest.raises(IndexError):
        documents[23]


def test_counts_need_no_shard_and_no_page(tmp_path):
    rows = len(make(tmp_path, Made(lengths(200), held_out=3)).rows())
    shutil.rmtree(tmp_path / "shards")
    shutil.rmtree(tmp_path / "layouts")
    info = prebake.open(tmp_path).info(7, seed=4, epochs=3)
    assert (info["steps_per_epoch"], info["steps"], info["leftover_rows"]) == (rows // 7, *divmod(3 * rows, 7))
    with pytest.raises(prebake.StorageError, match="missing"):
        prebake.open(tmp_path).rows()[0]


def test_other_settings_write_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("PREBAKE_CACHE", str(tmp_path / "cache"))
    data = make(tmp_path / "data", Made(lengths(200)))
    before = sorted(tmp_path.rglob("*"))
    assert sorted(flat(data.rows(seq_len=9))) == sorted(flat(data.rows()))
    assert sorted(tmp_path.rglob("*")) == before


def test_info_estimates_only_large_data_whose_packing_is_not_stored_and_says_so(tmp_path, monkeypatch):
    make(tmp_path, Made(lengths(3000), held_out=3), shuffle_window=20_000)
    exact = prebake.open(tmp_path).info(4, seq_len=9)
    for module in ("order", "reading"):
        monkeypatch.setattr(f"prebake.loading.{module}.SMALL", 0)
    data = prebake.open(tmp_path)
    assert "estimated" not in exact and "estimated" not in data.info(4)
    info = data.info(4, seq_len=9)
    assert {"rows", "steps", "padding"} <= set(info["estimated"]) and "estimates" in info["warnings"][0]
    assert info["rows"] == pytest.approx(exact["rows"], rel=0.1)
    assert (info["tokens"], len(data.rows(seq_len=9))) == (exact["tokens"], exact["rows"])


@pytest.mark.parametrize("window", [None, 3000])
@pytest.mark.parametrize("epoch_end", ["all", "first"])
@pytest.mark.parametrize("start", [None, {"from_row": 100}, {"from_tokens": 2000}])
def test_info_counts_the_rows_that_come(mix, start, epoch_end, window):
    stages = [start | {"weights": {"long": 5, "short": 1}}] if start else []
    rows = mix.rows(stages=stages, epoch_end=epoch_end, shuffle_window=window, epochs=2)
    info, sources = rows.info(), [row.source for row in rows]
    assert info["rows"] == len(rows) == len(sources)
    assert {name: source["rows_used"] for name, source in info["sources"].items()} == Counter(sources)
    assert info["rows_per_epoch"] == len(mix.rows(stages=stages, epoch_end=epoch_end, shuffle_window=window))


def test_pickled_rows_hold_no_data_and_outlive_their_manifest(tmp_path):
    rows = make(tmp_path, Made([40] * 600, per_shard=200)).rows()
    expected, pickled = ids(rows), pickle.dumps(rows)
    assert len(pickled) < 3000
    make(tmp_path, Made([5] * 10))
    assert ids(pickle.loads(pickled)) == expected


def test_an_index_that_is_read_in_parts_gives_the_same(tmp_path, monkeypatch):
    def everything(data):
        train = pickle.loads(pickle.dumps(data.rows(seq_len=4, shuffle_window=20_000)))
        rows = [ids(rows) for rows in (train, data.rows(), data.rows("validation"))]
        return rows, data.info(), list(data.documents()), prebake.Batches(train, 2).state_dict()

    expected = everything(make(tmp_path, Made(lengths(152), held_out=3)))  # the last shard has no train document
    monkeypatch.setattr("prebake.store.index._READ_WHOLE", 0)
    assert everything(prebake.open(tmp_path)) == expected


def test_many_shards_need_few_descriptors(tmp_path):
    make(tmp_path, Made([9] * 400, per_shard=1))
    code = (
        "import resource, sys, prebake; resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128));"
        "print(sum(len(row['input_ids']) for row in prebake.open(sys.argv[1]).rows()))"
    )
    assert subprocess.check_output([sys.executable, "-c", code, tmp_path], text=True) == "3600\n"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"split": "valid"}, '"validation"'),
        ({"source": "lung"}, '"long"'),
        ({"seq_length": 9}, '"seq_len"'),
        ({"weights": {"long": 1}}, '"short" has no weight'),
        ({"weights": {"long": 1, "short": float("nan")}}, "cannot be nan"),
        ({"weights": {"long": 0, "short": 0}}, "above 0"),
        ({"stride": 4}, "concat"),
    ],
)
def test_mistakes_are_explained(mix, arguments, message):
    with pytest.raises(prebake.UsageError, match=message):
        mix.rows(**arguments)


def test_an_empty_source_or_split_is_an_error(tmp_path):
    data = make(tmp_path, {"full": Made([5]), "void": Made([])})
    assert data.info()["warnings"] == ['Source "void" has no train rows.']
    with pytest.raises(prebake.DataError, match='"void" is empty'):
        data.rows()
    with pytest.raises(prebake.DataError, match="--validation"):
        data.rows("validation")
    assert len(data.rows(weights={"full": 1, "void": 0})) == 1
