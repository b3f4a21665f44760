"""where, exclude, by and repeat. Every token has an id of its own, and pandas says which records a test leaves."""

import gzip
import itertools
import json
import os
import random
from collections import Counter
from functools import partial

import pandas as pd
import pyarrow.parquet as pq
import pytest

import prebake
from tests.forks import output_of
from tests.loading.test_contract import WAYS, batches_of, numbers, read, resumed, tokens_of  # noqa: F401
from tests.support import ROOT, run_here, write_jsonl

pytestmark = pytest.mark.usefixtures("threaded_builders")
LANGUAGES = ("en", "de", "fr")


class Web:
    """Two files of ready ids, with a score, a language and a flag."""

    def __init__(self, folder, tokenizer):
        rng, ids = random.Random(0), itertools.count(1)
        self.folder, self.tokenizer = folder, tokenizer
        self.records = [
            {
                "id": f"doc-{number}",
                "input_ids": list(itertools.islice(ids, rng.randint(2, 14))),
                "score": None if number % 23 == 7 else rng.randint(0, 10) / 2,
                "meta": {"language": rng.choice(LANGUAGES)},
                "is ok": rng.random() < 0.7,
            }
            for number in range(240)
        ]
        self.write()

    def write(self):
        (self.folder / "web").mkdir(exist_ok=True)
        write_jsonl(self.folder / "web/a.jsonl", self.records[:150])
        text = "".join(json.dumps(record) + "\n" for record in self.records[150:])
        (self.folder / "web/b.jsonl.gz").write_bytes(gzip.compress(text.encode(), mtime=0))

    def recipe(self, **settings):
        source = {"name": "web", "paths": [str(self.folder / "web")], "id": "id"}
        top = {"tokenizer": self.tokenizer, "end_token": "0", "unit_size": 2500, "seq_len": 32, "shuffle_window": 8000}
        return {**top, "sources": [source], "keep": ["score", "meta.language", "is ok"], **settings}

    def data(self, **settings):
        return prebake.prepare(self.recipe(**settings), self.folder / "out", workers=1)

    def rows(self, way, **settings):
        if way == "stream":
            return prebake.stream(self.recipe(**settings), self.folder / "cache", workers=1)
        data = self.data()
        return data.rows(**settings) if way == "open" else prebake.follow(self.folder / "out", **settings)

    def tokens(self, test=lambda record: True):
        return sorted(token for record in self.records if test(record) for token in record["input_ids"])


@pytest.fixture
def web(tmp_path, numbers):  # noqa: F811
    return Web(tmp_path, numbers)


def all_tokens(rows):
    return sorted(tokens_of(read(batches_of(rows))))


def scored(least):
    return lambda record: (record["score"] or 0) >= least


def test_where_leaves_what_pandas_does(web):
    data, frame = web.data(), pd.DataFrame(web.records)
    frame = frame.assign(language=[meta["language"] for meta in frame.meta], tokens=frame.input_ids.map(len))
    for test in [
        "score >= 3 and meta.language in ['en', 'de']",
        "1 < score <= 2.5 | meta.language == 'fr'",
        "not `is ok` & tokens > 9",
        "~(meta.language == ['en']) and score.notna()",
        "score.isna() or score * 2 - tokens > -3",
        "`meta.language`.isin(['de']) and `is ok` == True",
        'meta.language not in ("de", "x & y") and meta.language > "en"',
    ]:
        left = frame.query(test.replace("`meta.language`", "language").replace("meta.", ""), engine="python")
        assert all_tokens(data.rows(where=test)) == sorted(left.input_ids.sum()), test
        assert [data.info(where=test)[key] for key in ("documents", "tokens")] == [len(left), left.tokens.sum()]
    assert data.documents()[3].columns == {
        "score": web.records[3]["score"],
        "meta.language": web.records[3]["meta"]["language"],
        "is ok": web.records[3]["is ok"],
    }


@pytest.mark.parametrize("test", ["score != 3", "not score > 3"])
def test_a_missing_value_passes_no_test_and_is_counted(web, test):
    info, lacking = web.data().info(where=test), web.tokens(lambda record: record["score"] is None)
    assert not set(lacking) & set(all_tokens(web.rows("open", where=test)))
    assert info["missing_documents"] == 11
    assert info["documents"] + info["filtered_documents"] == 240 - 11
    assert any("11 documents that lack" in warning for warning in info["warnings"])


def test_a_wrong_test_is_refused_with_its_place(web):
    data = web.data()
    for test, said in {
        "tokens > 1 and scor > 3": 'character 16: source "web" keeps no column "scor".\nDid you mean "score"',
        "url == 'x'": r"keep: \[.*url\], which tokenizes nothing",
        "'é' < meta.language & score > 'high'": "character 31: a string stands where a number belongs",
        "meta.language in ['en', 3]": "character 25: a number stands where a string belongs",
        "score": "a number stands where a boolean belongs",
        "score = 3": "it cannot be read",
        "__import__('os').system('true')": "this is not understood",
        "(" * 500: "it cannot be read",
    }.items():
        with pytest.raises(prebake.UsageError, match=said):
            data.rows(where=test)


def test_filters_leave_the_validation_rows_alone_and_values_divide_them(web):
    data = web.data(validation=0.2)
    whole = [row["input_ids"].tolist() for row in data.rows("validation")]
    assert [row["input_ids"].tolist() for row in data.rows("validation", where="score > 3")] == whole
    held_out = {token for ids in whole for token in ids}
    german = held_out.intersection(web.tokens(lambda record: record["meta"]["language"] == "de"))
    assert set(all_tokens(data.rows("validation", "web/de", by="meta.language"))) == german


@pytest.mark.parametrize("way", WAYS)
def test_a_run_on_some_values_validates_on_all(web, way):
    recipe, german = web.recipe(validation=0.2), {"by": "meta.language", "weights": {"web/de": 1}}
    data = prebake.prepare(recipe, web.folder / "out", workers=1)
    rows = {
        "open": data.rows,
        "stream": partial(prebake.stream, recipe, web.folder / "cache", workers=1),
        "follow": partial(prebake.follow, web.folder / "out"),
    }[way]
    held_out = sorted(token for one in data.documents(split="validation") for token in one.input_ids.tolist())
    assert all_tokens(rows(**german).validation) == all_tokens(rows(split="validation", **german)) == held_out


def test_an_excluded_path_starts_at_the_recipe_wherever_it_is_read(web, monkeypatch):
    (web.folder / "recipe.yaml").write_text(json.dumps(web.recipe(exclude=["./web/a.jsonl:3", "./web/b.jsonl.gz"])))
    monkeypatch.chdir(web.folder / "web")
    rows = prebake.prepare(web.folder / "recipe.yaml", web.folder / "out", workers=1).rows()
    assert all_tokens(rows) == web.tokens(lambda record: (number := int(record["id"][4:])) < 150 and number != 2)


@pytest.mark.parametrize("way", WAYS)
def test_each_value_is_a_source_with_its_own_weight_and_stages(web, way):
    stage = {"from_row": 400, "weights": {"web/fr": 1}}
    weights, language = (
        {"web/en": 3, "web/de": 1},
        {t: r["meta"]["language"] for r in web.records for t in r["input_ids"]},
    )
    rows = web.rows(way, by="meta.language", weights=weights, stages=[stage], where="score >= 1", num_rows=440)
    rows = read(batches_of(rows))
    assert all(name == f"web/{language[token]}" for name, ids in rows for token in ids)
    assert set(tokens_of(rows)) == set(web.tokens(scored(1)))
    assert len(tokens_of(rows[:400], "web/en")) / len(tokens_of(rows[:400])) == pytest.approx(0.75, abs=0.01)
    assert {name for name, _ in rows[400:]} == {"web/fr"}


def test_values_need_no_weights_unless_they_are_still_being_built(web):
    settings = {"by": "meta.language", "where": "meta.language != 'fr'"}
    assert all_tokens(web.rows("open", **settings)) == web.tokens(lambda record: record["meta"]["language"] != "fr")
    counts = {name: source["documents"] for name, source in web.data().info(by="meta.language")["sources"].items()}
    assert counts == Counter(f"web/{record['meta']['language']}" for record in web.records)
    with pytest.raises(prebake.UsageError, match="needs weights that name them"):
        web.rows("follow", **settings)


@pytest.mark.parametrize("way", WAYS)
def test_ids_lines_and_files_are_excluded(web, way):
    (listed := web.folder / "bad.txt").write_text("doc-17\r\n\r\nweb/a.jsonl:131\r\nb.jsonl.gz\r\n")
    left = web.tokens(lambda record: (number := int(record["id"][4:])) < 150 and number not in (17, 130))
    assert all_tokens(web.rows(way, exclude=str(listed))) == left
    with pytest.raises(prebake.UsageError, match='"doc-999" of exclude'):
        all_tokens(web.rows(way, exclude=["doc-17", "doc-999"]))


@pytest.mark.parametrize("way", WAYS)
def test_a_line_is_found_behind_a_record_and_blank_lines_that_are_longer_than_a_unit(web, way):
    web.records[3]["unused"] = "x" * 9000
    web.write()
    lines = (file := web.folder / "web/a.jsonl").read_text().splitlines(keepends=True)
    file.write_text("".join([*lines[:9], "\n" * 6000, *lines[9:]]))
    assert all_tokens(web.rows(way, exclude=["a.jsonl:6131"])) == web.tokens(lambda record: record["id"] != "doc-130")


def test_an_excluded_id_may_be_deleted_but_a_line_may_not_move(web):
    before, by_line = (batches_of(web.rows("open", exclude=[entry])) for entry in ("doc-17", "a.jsonl:18"))
    first, _ = read(before, 3), read(by_line, 3)
    (listed := web.folder / "bad.txt").write_text("a.jsonl:18")
    os.utime(listed, (0, 0))
    del web.records[17]
    web.write()
    with pytest.raises(prebake.UsageError, match="has changed since"):
        resumed(web.rows("open", exclude=["a.jsonl:18"]), by_line, allow_changes=True)
    with pytest.raises(prebake.UsageError, match="has changed since"):
        web.rows("open", exclude=listed)
    assert all_tokens(web.rows("open", exclude=["doc-17"])) == web.tokens()
    changed = resumed(web.rows("open", exclude=["doc-17"]), before, allow_changes=True)
    assert run_here("clean", web.folder / "out", "--old-versions").returncode == 0
    assert sorted(tokens_of(first + read(resumed(web.rows("open", exclude=["doc-17"]), changed)))) == web.tokens()


def test_a_corrected_score_is_a_change_only_to_a_run_that_filters_by_it(web):
    plain, filtered = batches_of(web.rows("open")), batches_of(web.rows("open", where="score >= 2"))
    read(plain, 2), read(filtered, 2)
    for record in web.records[:150]:
        record["score"] = record["score"] and 5 - record["score"]
    web.write()
    assert read(resumed(web.rows("open"), plain)) == read(plain)
    with pytest.raises(prebake.UsageError, match="not the same"):
        resumed(web.rows("open", where="score >= 2"), filtered)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("seed", range(6))
def test_through_any_changes_of_filters_each_wanted_token_comes_once(web, way, seed):
    rng, seen, batches = random.Random(seed), [], None
    for _ in range(6):
        least, out = (
            rng.choice([0, 0, 1, 3]),
            {f"doc-{n}" for n in rng.sample(range(0, 240, 9), rng.choice([0, 3, 20]))},
        )
        settings = {"where": f"score >= {least}" if least else None, "exclude": out, "seq_len": rng.choice([16, 32])}
        if way == "open":
            settings["by"] = rng.choice([None, None, "meta.language", "is ok"])
        wanted = set(web.tokens(lambda record: scored(least)(record) and record["id"] not in out))  # noqa: B023
        rows = web.rows(way, **settings)
        batches = resumed(rows, batches, allow_changes=True) if batches is not None else batches_of(rows)
        some = tokens_of(read(batches, rng.randint(0, 2)))
        assert set(some) <= wanted
        seen += some
    rest = read(resumed(rows, batches))
    assert rest == read(batches)
    assert set(tokens_of(rest)) == wanted - set(seen)
    assert max(Counter(seen + tokens_of(rest)).values()) == 1


def test_a_state_does_not_grow_with_each_exclusion(web):
    batches, sizes = batches_of(web.rows("open", shuffle_window=None, seq_len=14), 2), []
    read(batches, 30)
    for count in range(1, 12):
        rows = web.rows("open", shuffle_window=None, seq_len=14, exclude=[f"doc-{n}" for n in range(count)])
        read(batches := resumed(rows, batches, 2, allow_changes=True), 1)
        sizes.append(len(json.dumps(batches.state_dict())))
    assert sizes[-1] < 1.5 * sizes[0]


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("shuffle", [True, False])
def test_a_source_is_repeated_in_each_epoch(web, way, shuffle):
    write_jsonl(web.folder / "gold.jsonl", [{"input_ids": list(range(n, n + 20))} for n in range(9000, 9100, 20)])
    gold = {"name": "gold", "paths": [str(web.folder / "gold.jsonl")], "repeat": 3, "keep": []}
    recipe = web.recipe(epochs=2, shuffle=shuffle)
    web.recipe = lambda **settings: {**recipe, "sources": [*recipe["sources"], gold], **settings}
    batches = batches_of(web.rows(way))
    first = read(batches, 5)
    counts = Counter(tokens_of(first + read(resumed(web.rows(way, seq_len=24), batches, allow_changes=True))))
    assert counts == Counter(web.tokens() * 2 + list(range(9000, 9100)) * 6)
    assert web.data().info()["sources"]["gold"]["passes"] == 6


def test_a_borrowed_source_is_filtered(web):
    web.data()
    recipe = {
        "tokenizer": web.tokenizer,
        "end_token": "0",
        "sources": [{"name": "lent", "prepared": web.folder / "out"}],
    }
    data = prebake.prepare(recipe, web.folder / "borrower", workers=1)
    rows = data.rows(source="lent/en", by="meta.language", where="score >= 3", exclude=["b.jsonl.gz"])
    web.records = web.records[:150]
    assert all_tokens(rows) == web.tokens(lambda record: scored(3)(record) and record["meta"]["language"] == "en")


def test_the_commands_follow_the_filters(web):
    out, filters = web.folder / "out", ["--where", "score >= 3", "--exclude", "doc-1", "doc-2"]
    web.data()
    left = [record for record in web.records if scored(3)(record) and record["id"] not in ("doc-1", "doc-2")]

    longest = json.loads(run_here("show", out, *filters, "--sort", "tokens", "-n", "5", "--json").stdout)
    expected = sorted(left, key=lambda record: -len(record["input_ids"]))[:5]
    assert [(one["origin"]["id"], one["columns"]["score"]) for one in longest] == [
        (r["id"], r["score"]) for r in expected
    ]

    dropped = json.loads(run_here("show", out, *filters, "--dropped", "--json").stdout)
    reasons = {one["origin"]["id"]: one["reason"] for one in dropped}
    assert reasons.keys() == {record["id"] for record in web.records if record not in left}
    assert (reasons["doc-1"], reasons["doc-7"]) == ("excluded", "lacks a value that where needs")

    assert "2 (excluded)" in run_here("info", out, *filters).stdout
    for rows in ([], ["--rows"]):
        run_here("export", out, "--to", "parquet", "-o", target := web.folder / f"export{len(rows)}", *filters, *rows)
        exported = pq.read_table(sorted(target.glob("*.parquet")))["input_ids"].to_pylist()
        assert sorted(itertools.chain(*exported)) == web.tokens(left.__contains__)

    assert not run_here(
        "report", out, "-o", page := web.folder / "r.html", *filters, "--by", "meta.language"
    ).returncode
    share = len(web.tokens(lambda record: record["meta"]["language"] == "de")) / len(web.tokens())
    assert "web/de" in page.read_text() and f"{share:.1%}" in page.read_text().partition("Kept columns")[2]


@pytest.mark.slow
def test_the_example_resumes_without_the_documents_of_the_highest_loss(tmp_path):
    told = json.loads(output_of(ROOT / "examples/drop_by_loss.py", "--out", tmp_path))
    assert told["excluded"] == [f"noise-{number}" for number in range(10)]
    assert not set(told["excluded"]) & set(told["after"])
    assert sorted(name for name in told["before"] + told["after"] if name.startswith("log")) == sorted(
        f"log-{number}" for number in range(400)
    )


def test_a_lone_value_may_give_way_to_its_whole_source(web):
    batches = batches_of(web.rows("open", by="meta.language", weights={"web/de": 2}))
    first = read(batches, 2)
    assert sorted(tokens_of(first + read(resumed(web.rows("open"), batches, allow_changes=True)))) == web.tokens()


@pytest.mark.parametrize(
    ("before", "after", "passes"),
    [
        ({"repeat": {"web": 2}}, {"by": "meta.language"}, {"en": 3, "de": 3, "fr": 3}),
        ({}, {"by": "meta.language", "repeat": {"web": 2}}, {"en": 3, "de": 3, "fr": 3}),
        ({}, {"by": "meta.language", "repeat": {"web/de": 3}}, {"en": 2, "de": 4, "fr": 2}),
    ],
)
def test_by_and_repeat_may_change_together_in_the_second_pass(web, before, after, passes):
    batches = batches_of(web.rows("open", epochs=2, **before))
    first = read(batches, 22)
    counts = Counter(tokens_of(first + read(resumed(web.rows("open", epochs=2, **after), batches, allow_changes=True))))
    assert counts == {token: passes[r["meta"]["language"]] for r in web.records for token in r["input_ids"]}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("seed", range(8))
def test_through_edits_of_columns_and_changes_of_filters_each_wanted_token_comes_once(web, seed, way):
    rng, seen, batches = random.Random(seed), [], None
    for steps in (6, 2, 1, None):
        for record in rng.sample(web.records, 40):
            record.update(score=rng.randint(0, 10) / 2, meta={"language": rng.choice(LANGUAGES)})
        if rng.random() < 0.3:
            web.records.pop(rng.randrange(len(web.records)))
        web.write()
        least = rng.choice([0, 1, 1, 2])
        by = rng.choice([None, "meta.language"])
        rows = web.rows(way, where=f"score >= {least}" if least else None, by=by if way == "open" else None)
        batches = batches_of(rows) if batches is None else resumed(rows, batches, allow_changes=True)
        seen += (some := tokens_of(read(batches, steps)))
        assert set(some) <= (wanted := set(web.tokens(scored(least))))
    assert len(seen) == len(set(seen)) and wanted <= set(seen)


def test_one_value_may_repeat_more_after_a_filter_was_loosened(web):
    batches = batches_of(web.rows("open", epochs=2))
    seen = read(batches, 20)
    for settings in ({"where": "score >= 2"}, {"by": "meta.language"}):
        seen += read(batches := resumed(web.rows("open", epochs=2, **settings), batches, allow_changes=True), 2)
    rows = web.rows("open", epochs=2, by="meta.language", repeat={"web/de": 2})
    counts = Counter(tokens_of(seen + read(resumed(rows, batches, allow_changes=True))))
    assert counts == {token: 2 + (r["meta"]["language"] == "de") for r in web.records for token in r["input_ids"]}


@pytest.mark.parametrize("way", WAYS)
def test_an_edit_that_keeps_the_size_of_the_file_is_a_change_too(web, way):
    batches = batches_of(web.rows(way, where="score >= 2", shuffle=False))
    seen = tokens_of(read(batches, 8))
    [*_, record] = (one for one in web.records[:10] if one["score"] is not None and one["score"] < 2)
    record["score"] = 4.5
    web.write()
    rows = web.rows(way, where="score >= 2", shuffle=False)
    with pytest.raises(prebake.UsageError, match="allow_changes"):
        resumed(rows, batches)
    assert sorted(seen + tokens_of(read(resumed(rows, batches, allow_changes=True)))) == web.tokens(scored(2))


@pytest.mark.parametrize("way", WAYS)
def test_the_same_records_in_another_folder_are_no_change(web, way, tmp_path_factory):
    batches = batches_of(web.rows(way, where="score >= 2"))
    seen = tokens_of(read(batches, 8))
    elsewhere = Web(tmp_path_factory.mktemp("elsewhere"), web.tokenizer)
    rest = tokens_of(read(resumed(elsewhere.rows(way, where="score >= 2"), batches)))
    assert sorted(seen + rest) == web.tokens(scored(2))


def test_an_edited_column_is_noticed_without_the_earlier_version(web):
    batches = batches_of(web.rows("open", where="score >= 2", shuffle=False))
    seen, state = tokens_of(read(batches, 20)), batches.state_dict()
    [*_, record] = (one for one in web.records[:10] if one["score"] is not None and one["score"] < 2)
    record["score"] = 4.5
    web.write()
    batches = batches_of(web.rows("open", where="score >= 2", shuffle=False))
    run_here("clean", web.folder / "out", "--old-versions")
    with pytest.raises(prebake.UsageError, match="reread"):
        batches.load_state_dict(state, allow_changes=True)
    batches.load_state_dict(state, allow_changes="reread")
    assert {*seen, *tokens_of(read(batches))} == set(web.tokens(scored(2)))
