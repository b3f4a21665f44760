"""What the order promises, alike for a prepared dataset, a stream and a follower.

Every token of the input has an id of its own, so the input alone tells what must come.
"""

import gzip
import itertools
import json
import random
import shutil
from collections import Counter

import numpy as np
import pytest
from tokenizers import Tokenizer, models

import prebake
from tests.support import run_here

WAYS = ["open", pytest.param("stream", marks=pytest.mark.slow), "follow"]
VOCABULARY = 60_000
pytestmark = pytest.mark.usefixtures("threaded_builders")


@pytest.fixture(scope="session")
def numbers(tmp_path_factory):
    folder = tmp_path_factory.mktemp("numbers")
    Tokenizer(models.WordLevel({str(n): n for n in range(VOCABULARY)}, "0")).save(str(folder / "tokenizer.json"))
    return str(folder)


class Corpus:
    """Input files of ready ids, by source and name, which a test may change."""

    def __init__(self, folder, tokenizer, seed=0):
        self.folder, self.tokenizer, self.random = folder, tokenizer, random.Random(seed)
        self.files, self._ids = {}, itertools.count(1)

    def documents(self, count, shortest=2, longest=30):
        return [list(itertools.islice(self._ids, self.random.randint(shortest, longest))) for _ in range(count)]

    def write(self, source, name, documents):
        self.files.setdefault(source, {})[name] = documents
        text = "".join(json.dumps({"input_ids": ids}) + "\n" for ids in documents).encode()
        (self.folder / source).mkdir(exist_ok=True)
        (self.folder / source / name).write_bytes(gzip.compress(text) if name.endswith(".gz") else text)

    def remove(self, source, name):
        del self.files[source][name]
        (self.folder / source / name).unlink()

    def tokens(self, source):
        return {token for documents in self.files[source].values() for ids in documents for token in ids}

    def recipe(self, weights=None, **settings):
        sources = [{"name": name, "paths": [str(self.folder / name)]} for name in self.files]
        sources = [source | ({"weight": weights[source["name"]]} if weights else {}) for source in sources]
        recipe = {"tokenizer": self.tokenizer, "end_token": "0", "sources": sources, "unit_size": 1500}
        return recipe | {"seq_len": 16, "shuffle_window": 5000} | settings

    def rows(self, way, weights=None, out=None, **settings):
        recipe = self.recipe(weights, **settings)
        if way == "stream":
            return prebake.stream(recipe, self.folder / (out or "cache"), workers=1)
        data = prebake.prepare(recipe, self.folder / (out or "out"), workers=1)
        return data.rows() if way == "open" else prebake.follow(self.folder / (out or "out"))


@pytest.fixture
def corpus(tmp_path, numbers):
    made = Corpus(tmp_path, numbers)
    made.write("web", "b.jsonl", made.documents(90))
    made.write("web", "c.jsonl.gz", made.documents(110))
    made.write("web", "d.jsonl", made.documents(1))
    made.write("math", "m.jsonl", made.documents(40))
    return made


def batches_of(rows, size=4):
    return prebake.Batches(rows, size, drop_last=False, prefetch=0)


def read(batches, steps=None):
    """The source and the tokens of each row."""
    pairs = (zip(batch.sources, batch["input_ids"].tolist(), strict=True) for batch in itertools.islice(batches, steps))
    return [(source, [token for token in ids if token]) for some in pairs for source, ids in some if source]


def resumed(rows, batches, size=4, **options):
    other = batches_of(rows, size)
    other.load_state_dict(json.loads(json.dumps(batches.state_dict())), **options)
    return other


def tokens_of(rows, source=None):
    return [token for name, ids in rows if source in (None, name) for token in ids]


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("settings", [{}, {"packing": "concat"}, {"packing": "none", "shuffle": False}], ids=str)
def test_each_epoch_has_every_token_once(corpus, way, settings):
    rows = read(batches_of(corpus.rows(way, epochs=2, **settings)))
    everything, tokens = sorted(corpus.tokens("web") | corpus.tokens("math")), tokens_of(rows)
    first, second = tokens[: len(everything)], tokens[len(everything) :]
    assert sorted(first) == sorted(second) == everything
    assert first == second == everything if settings.get("shuffle") is False else first != second


@pytest.mark.parametrize("way", WAYS)
def test_concat_gives_documents_new_neighbours_in_each_pass_and_under_each_seed(corpus, way):
    def rows(**settings):
        found = read(batches_of(corpus.rows(way, packing="concat", seq_len=64, shuffle_window=None, **settings)))
        return [tuple(ids) for _, ids in found]

    twice = rows(epochs=2)
    assert len(set(twice)) > 0.95 * len(twice)
    assert len(set(twice) & set(rows(seed=1))) < 0.05 * len(twice)


@pytest.mark.slow
@pytest.mark.parametrize("weights", [None, {"web": 1, "math": 2}], ids=str)
@pytest.mark.parametrize("first", ["open", "stream", "follow"])
def test_a_state_moves_between_the_three_and_goes_on_in_the_same_order(corpus, first, weights):
    settings = {"epochs": 2, "shuffle_window": 20_000, "unit_size": 500}
    whole = read(batches_of(corpus.rows(first, weights, **settings)))
    batches, seen = batches_of(corpus.rows(first, weights, **settings)), []
    for number, way in enumerate(["follow", "stream", "open", "stream", "follow"]):
        seen += read(batches, len(whole) // 24)
        batches = resumed(corpus.rows(way, weights, f"place-{number}", **settings), batches)
    assert seen + read(batches) == whole


@pytest.mark.parametrize("way", WAYS)
def test_shares_of_tokens_hold_on_unpacked_rows_of_sorted_and_skewed_lengths(tmp_path, numbers, way):
    corpus = Corpus(tmp_path, numbers)
    corpus.write("sorted", "a.jsonl", corpus.documents(900, 2, 4) + corpus.documents(100, 50, 64))
    corpus.write("even", "a.jsonl", corpus.documents(500, 16, 16))
    rows = read(batches_of(corpus.rows(way, {"sorted": 1, "even": 1}, packing="none", seq_len=64, num_rows=3000), 100))
    assert len(tokens_of(rows, "sorted")) / len(tokens_of(rows)) == pytest.approx(0.5, abs=0.01)


@pytest.mark.slow
def test_validation_rows_are_the_same_on_all_three(corpus):
    corpus.rows("open", validation=0.2)
    data = prebake.open(corpus.folder / "out")
    for settings in ({}, {"num_rows": 7}):
        expected = read(batches_of(data.rows("validation", **settings)))
        recipe = corpus.recipe(validation=0.2)
        streamed = prebake.stream(recipe, corpus.folder / "cache", split="validation", workers=1, **settings)
        followed = prebake.follow(corpus.folder / "out", split="validation", **settings)
        assert read(batches_of(streamed)) == read(batches_of(followed)) == expected
    train = tokens_of(read(batches_of(corpus.rows("stream", validation=0.2))))
    held_out = tokens_of(read(batches_of(data.rows("validation"))))
    assert held_out and sorted(train + held_out) == sorted(corpus.tokens("web") | corpus.tokens("math"))


def change_the_data(corpus):
    rng = corpus.random
    source = rng.choice(list(corpus.files))
    name = rng.choice(list(corpus.files[source]))
    documents = list(corpus.files[source][name])
    way = rng.choice(["add", "add small", "grow", "shorten", "edit", "reorder", "remove", "source"])
    if way.startswith("add"):
        name = f"{rng.choice('az')}{rng.random()}.jsonl{rng.choice(['', '.gz'])}"
        documents = corpus.documents(1 if way == "add small" else 50)
    elif way == "source":
        source, documents = f"more{len(corpus.files)}", corpus.documents(20)
    elif way == "remove" and len(corpus.files[source]) > 1:
        return corpus.remove(source, name)
    elif way == "grow":
        documents[(at := rng.choice([0, len(documents)])) : at] = corpus.documents(7)
    elif way == "shorten":
        documents = documents[len(documents) // 3 :]
    elif way == "reorder":
        rng.shuffle(documents)
    else:  # most often the file keeps its size
        at = rng.randrange(len(documents))
        [documents[at]] = corpus.documents(1, *[len(documents[at])] * 2)
    return corpus.write(source, name, documents)


@pytest.mark.parametrize("seed", [*range(5), 15])
@pytest.mark.parametrize("way", WAYS)
def test_through_random_changes_no_token_comes_twice_or_is_lost_or_is_gone(corpus, way, seed):
    rng = corpus.random = random.Random(seed)
    settings, weighted, size, batches = {}, seed % 2, 4, None
    passes = {}  # by source, the tokens that its present pass has read

    def check(rows):
        for source, ids in rows:
            wanted = corpus.tokens(source)
            if (seen := passes.setdefault(source, set())) >= wanted and seen.intersection(ids):
                seen.clear()
                finished.add(source)
            assert wanted.issuperset(ids) and seen.isdisjoint(ids)
            seen.update(ids)

    for changes_left in range(6, -1, -1):
        weights = {name: rng.choice([1, 2, 5]) for name in corpus.files} if weighted else None
        rows, finished = corpus.rows(way, weights, num_rows=10**6, **settings), set()
        batches = resumed(rows, batches, size, allow_changes=True) if batches else batches_of(rows, size)
        check(read(batches, rng.randint(1, 5)))
        batches = resumed(corpus.rows(way, weights, num_rows=10**6, **settings), batches, size)
        check(read(batches, rng.randint(1, 5)))
        if changes_left:
            if rng.random() < 0.7:
                change_the_data(corpus)
            options = {"seq_len": [8, 16, 40], "seed": [0, 1], "packing": ["best_fit", "concat", "none"]}
            options |= {"shuffle_window": [2000, 5000, 10**6], "shuffle": [True, True, False]}
            settings |= {name: rng.choice(values) for name, values in options.items() if rng.random() < 0.3}
            size = rng.choice([size, 2, 4])
    finished = set()
    for _ in range(2000):
        check(read(batches, 1))
        if finished == corpus.files.keys():
            return
    pytest.fail("some source never ended its pass")


@pytest.mark.parametrize("way", WAYS)
def test_a_change_is_refused_unless_it_is_allowed(corpus, way):
    batches = batches_of(corpus.rows(way))
    read(batches, 5)
    for words, settings in (("seq_len was 16", {"seq_len": 20}), ("weights", {"weights": {"web": 1, "math": 1}})):
        with pytest.raises(prebake.UsageError, match=f"(?s){words}.*allow_changes=True"):
            resumed(corpus.rows(way, **settings), batches)
    corpus.write("web", "a.jsonl", corpus.documents(30))
    with pytest.raises(prebake.UsageError, match=r'(?s)source "web".*allow_changes=True'):
        resumed(corpus.rows(way), batches)


@pytest.mark.parametrize("way", WAYS)
def test_added_files_need_no_earlier_version_and_an_edit_says_what_to_do_without(corpus, way):
    batches = batches_of(corpus.rows(way))
    seen = read(batches, 12)
    corpus.write("web", "a.jsonl", corpus.documents(30))
    rest = read(resumed(corpus.rows(way, out="second"), batches, allow_changes=True))
    assert sorted(tokens_of(seen + rest)) == sorted(corpus.tokens("web") | corpus.tokens("math"))

    corpus.write("math", "m.jsonl", corpus.files["math"]["m.jsonl"][1:])
    with pytest.raises(prebake.UsageError, match='allow_changes="reread"'):
        resumed(corpus.rows(way, out="third"), batches, allow_changes=True)
    rest = read(resumed(corpus.rows(way, out="third"), batches, allow_changes="reread"))
    assert sorted(tokens_of(seen + rest, "web")) == sorted(corpus.tokens("web"))
    assert set(tokens_of(seen + rest, "math")) >= corpus.tokens("math") >= set(tokens_of(rest, "math"))


def test_once_a_change_is_taken_the_earlier_version_can_be_cleaned_away(corpus):
    batches = batches_of(corpus.rows("open"))
    seen = read(batches, 20)
    gone = corpus.files["web"]["b.jsonl"][::2]
    corpus.write("web", "b.jsonl", corpus.files["web"]["b.jsonl"][1::2])
    batches = resumed(corpus.rows("open"), batches, allow_changes=True)
    assert run_here("clean", corpus.folder / "out", "--old-versions").returncode == 0
    rest = read(resumed(prebake.open(corpus.folder / "out").rows(), batches))
    kept = [token for token in tokens_of(seen) if not any(token in ids for ids in gone)]
    assert sorted(kept + tokens_of(rest)) == sorted(corpus.tokens("web") | corpus.tokens("math"))


def test_a_copy_that_sorts_first_is_not_read_again_under_dedupe(corpus):
    batches = batches_of(corpus.rows("open", dedupe="exact"))
    seen = read(batches, 40)
    corpus.write("web", "a.jsonl", corpus.files["web"]["b.jsonl"][:60] + corpus.documents(5))
    rest = read(resumed(corpus.rows("open", dedupe="exact"), batches, allow_changes=True))
    assert sorted(tokens_of(seen + rest)) == sorted(corpus.tokens("web") | corpus.tokens("math"))


@pytest.mark.parametrize("way", WAYS)
def test_a_lone_unnamed_source_keeps_its_place_when_a_second_joins_it(corpus, way):
    def rows(*names):
        recipe = {"sources": [{"paths": [str(corpus.folder / name)]} for name in names]}
        return corpus.rows(way, **recipe)

    batches = batches_of(rows("web"))
    seen = read(batches, 20)
    rest = read(resumed(rows("math", "web"), batches, allow_changes=True))
    assert sorted(tokens_of(seen + rest)) == sorted(corpus.tokens("web") | corpus.tokens("math"))


def test_a_weight_of_0_is_not_the_same_as_no_weights_once_a_stage_has_begun(corpus):
    stages = [{"from_row": 4, "weights": {"web": 1, "math": 1}}]
    batches = batches_of(corpus.rows("open", {"web": 1, "math": 0}, stages=stages))
    read(batches, 3)
    with pytest.raises(prebake.UsageError, match="weights"):
        resumed(corpus.rows("open", stages=stages), batches)


@pytest.mark.parametrize("way", WAYS)
def test_origins_rows_and_show_tell_the_truth_about_a_changed_run(corpus, way):
    first = batches_of(corpus.rows(way), 6)
    read(first, 5)
    batches = resumed(corpus.rows(way, seq_len=24), first, 4, allow_changes=True)
    *_, batch = itertools.islice(batches, 3)
    assert batch.step == 7
    for row, origins, ids in zip(batches.rows[38:42], batch.origins, batch["input_ids"], strict=True):
        assert row["input_ids"].tolist() == [token for token in ids.tolist() if token]
        for origin, piece in zip(origins, np.split(row["input_ids"], row["seq_lengths"].cumsum()[:-1]), strict=True):
            documents = corpus.files[origin.source][origin.file.rpartition("/")[2]]
            assert origin.line is None or set(piece.tolist()) <= set(documents[origin.line - 1])

    read(batches, 9)
    corpus.rows("open")
    (corpus.folder / "state.json").write_text(json.dumps({"loader": batches.state_dict()}))
    show = ["show", corpus.folder / "out", "--json", "--state", corpus.folder / "state.json", "--step"]
    shown = json.loads(run_here(*show, 7).stdout)
    assert [token for piece in shown for token in piece["input_ids"]] == [t for t in batch["input_ids"].flat if t]
    assert "changed at row 30" in run_here(*show, 2).stderr
    assert "unchanged run" in run_here("show", corpus.folder / "out", "--step", 7, "--global-batch-size", 4).stderr


def test_a_state_does_not_grow_with_the_number_of_changes(corpus):
    batches, sizes = batches_of(corpus.rows("open")), []
    data = prebake.open(corpus.folder / "out")
    for number in range(40):
        read(batches, 1)
        batches = resumed(data.rows(seed=number + 1, epochs=9), batches, allow_changes=True)
        sizes.append(len(json.dumps(batches.state_dict())))
    assert max(sizes[20:]) < 1.3 * max(sizes[:8])


def test_any_row_can_be_read_in_any_order(corpus):
    rows = corpus.rows("open", {"web": 3, "math": 1}, epochs=2)
    expected = [row["input_ids"].tolist() for row in rows]
    again, order = corpus.rows("open", {"web": 3, "math": 1}, epochs=2), random.Random(0).sample(range(len(rows)), 80)
    assert [again[position]["input_ids"].tolist() for position in order] == [expected[position] for position in order]
    assert len(expected) == len(again) == again.info()["rows"]
    counts = Counter(token for ids in expected for token in ids)
    assert min(counts[token] for token in corpus.tokens("web") | corpus.tokens("math")) == 2


def test_a_copy_of_the_folder_takes_the_state(corpus, tmp_path):
    batches = batches_of(corpus.rows("open"))
    read(batches, 9)
    other = resumed(prebake.open(shutil.copytree(corpus.folder / "out", tmp_path / "copy")).rows(), batches)
    assert read(other) == read(batches)
