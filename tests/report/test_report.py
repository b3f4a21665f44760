import os
import re
import shutil
import statistics
from html.parser import HTMLParser
from xml.etree.ElementTree import TreeBuilder

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import prebake
from prebake.inspection.report import sample
from prebake.inspection.report.charts import Axis, histogram
from prebake.inspection.report.sample import counts_at, neighbours
from prebake.store.folder import Folder
from tests.loading.made import Made, lengths, make
from tests.support import GPT2, dataset_files, gpt2_ids, sentences, status_of, write_jsonl

pytestmark = pytest.mark.usefixtures("threaded_workers")

TEXTS = sentences(200)
PAIRS = [{"prompt": f"Question {i}: {text}?", "completion": f" Answer {i}."} for i, text in enumerate(sentences(20, 1))]
HOSTILE = '</pre><script>alert(1)</script><img src="x"> &amp; {{ 7 * 7 }} \x1b[2J \u202eevil \x00'
SPELLED = '</pre><script>alert(1)</script><img src="x"> &amp; {{ 7 * 7 }} \\x1b[2J \\u202eevil \\x00'


class Parser(HTMLParser):
    def __init__(self):
        super().__init__()
        self.tree = TreeBuilder()

    def handle_starttag(self, tag, attributes):
        self.tree.start(tag, dict(attributes))
        if tag in ("meta", "link", "br"):
            self.tree.end(tag)

    def handle_endtag(self, tag):
        assert self.tree.end(tag).tag == tag

    def handle_data(self, data):
        self.tree.data(data)


@pytest.fixture
def report(tmp_path):
    def call(dataset, *flags):
        assert status_of("report", dataset, "-o", tmp_path / "report.html", *flags) == 0
        parser = Parser()
        parser.feed((tmp_path / "report.html").read_text("utf-8"))
        return parser.tree.close()

    return call


def prepared(folder, sources, weights=None, **settings):
    listed = [
        {"name": name, "paths": [str(write_jsonl(folder / f"{i}.jsonl", records))], "weight": weights and weights[i]}
        for i, (name, records) in enumerate(sources.items())
    ]
    prebake.prepare({"tokenizer": GPT2, "sources": listed, **settings}, folder / "out", workers=1)
    return folder / "out"


@pytest.fixture(scope="module")
def mix(tmp_path_factory):
    sources = {"logs": [*TEXTS, "", ""], "pairs": PAIRS}
    return prepared(tmp_path_factory.mktemp("mix"), sources, (1, 1), seq_len=128, unit_size="2kB")


def text_of(element):
    return "".join(element.itertext()).strip()


def section(page, name):
    return page.find(f".//section[@id='{name}']")


def table(page, name):
    head, *lines = ([text_of(cell) for cell in line] for line in section(page, name).iter("tr"))
    return [dict(zip(head, line, strict=False)) for line in lines]


def test_warnings_come_first_and_counts_are_the_tokenizers(mix, report):
    page = report(mix)
    first = page.find(".//section")
    assert first.get("id") == "warnings"
    assert 'Source "pairs" is repeated' in text_of(first)
    sizes = [len(ids) for ids in gpt2_ids(TEXTS)]
    logs, pairs = table(page, "sources")
    assert (logs["Documents"], logs["Tokens"], logs["Trained"]) == ("200", f"{sum(sizes):,}", "100%")
    assert (logs["Passes"], logs["Weight"], pairs["Documents"]) == ("1.00", "50.0%", "20")
    assert f"median {statistics.median_low(sizes)} " in text_of(section(page, "lengths"))
    assert f"longest {max(sizes)}" in text_of(section(page, "lengths"))
    assert [list(line.values()) for line in table(page, "skips")] == [["logs", "skipped", "empty", "2", "1.0%"]]
    assert "≈" not in text_of(page) and "from a sample" not in text_of(page)


def test_exactly_the_trained_text_is_marked_in_every_source(mix, report):
    logs, pairs = section(report(mix), "samples").iter("details")
    assert len({text_of(mark).removesuffix("<|endoftext|>") for mark in logs.iter("mark")} & set(TEXTS)) == 3
    shown = [(samp.text, *(mark.text for mark in samp)) for samp in pairs.iter("samp")]
    assert len(set(shown) & {(pair["prompt"], pair["completion"] + "<|endoftext|>") for pair in PAIRS}) == 3


@pytest.mark.parametrize("settings", [{}, {"packing": "none", "overlong": "drop"}, {"packing": "concat", "epochs": 2}])
def test_each_row_length_agrees_with_the_rows_that_are_served(mix, report, settings):
    flags = [word for key, value in settings.items() for word in (f"--{key}", value)]
    lines = table(report(mix, "--seq-len", 100, *flags), "rows")
    assert [line["Row length"] for line in lines] == ["25", "50", "100", "200", "400"]
    for line in lines:
        given = {**settings, "seq_len": int(line["Row length"])}
        info = prebake.open(mix).info(**given)
        assert line["Rows"] == f"{len(prebake.open(mix).rows(**given)):,}"
        assert float(line["Padding"].strip("<%")) == pytest.approx(100 * info["padding"], abs=0.1)
        assert (line["Cut"], line["Dropped"]) == (str(info["cut_documents"]), str(info["dropped_documents"]))


def test_row_lengths_that_would_be_refused_say_so(mix, report, capsys, tmp_path):
    lines = table(report(mix, "--seq-len", 256, "--overlong", "error"), "rows")
    assert lines[0]["Rows"].startswith("Refused") and lines[-1]["Rows"].isdecimal()
    assert status_of("report", mix, "-o", tmp_path / "new.html", "--seq-len", "8", "--overlong", "error") == 1
    assert 'Source "pairs"' in capsys.readouterr().err
    assert not (tmp_path / "new.html").exists()


def test_a_stride_and_the_shortest_rows_are_compared_too(mix, report):
    assert len(table(report(mix, "--packing", "concat", "--stride", 96), "rows")) == 5
    assert [line["Row length"] for line in table(report(mix, "--seq-len", 2), "rows")] == ["2", "4", "8"]


def test_text_and_names_stay_text_and_nothing_is_fetched(tmp_path, report):
    out = prepared(tmp_path, {"<b>x\u202e": [HOSTILE, ""]}).rename(tmp_path / "<i>&\x1b")
    page = report(out)
    assert text_of(page.find(".//mark")) == SPELLED + "<|endoftext|>"
    assert text_of(page.find(".//h1")) == "<i>&\\x1b"
    assert 'Source "<b>x\\u202e" skips 1 of 2 records' in text_of(section(page, "warnings"))
    assert not {"script", "img", "iframe"} & {element.tag for element in page.iter()}
    assert all(e.get("href", "#").startswith(("#", "data:")) and not e.get("src") for e in page.iter())
    assert not re.search("[\x00\x1b\u202e]|url\\(|@import|://", (tmp_path / "report.html").read_text("utf-8"))


def test_a_long_document_keeps_its_ends_and_the_edge_of_its_mask(tmp_path, report):
    pair = {"prompt": "First" + " 港" * 30_000 + " asked", "completion": " answered" + " 港" * 30_000 + " last"}
    samp = report(prepared(tmp_path, {"long": [pair], "rules": ["-" * 20_000]})).find(".//samp")
    assert samp.text.startswith("First 港")
    assert [(part.tag, part.text.split()[0]) for part in samp][:2] == [("small", "not"), ("mark", "answered")]
    assert samp[0].tail.endswith("港 asked") and samp[-1].text.endswith("港 last<|endoftext|>")
    assert "\ufffd" not in text_of(samp) and "-" * 5000 not in (tmp_path / "report.html").read_text("utf-8")
    assert (tmp_path / "report.html").stat().st_size < 30_000


def test_hundreds_of_sources_each_get_a_short_sample(tmp_path, report):
    page = report(prepared(tmp_path, {f"s{i}": [f"Source {i}" + " and the tide" * 500] for i in range(200)}))
    assert [samp[0].text.split()[1] for samp in page.iter("samp")] == [str(i) for i in range(200)]
    assert (tmp_path / "report.html").stat().st_size < 500_000


def test_sources_without_train_documents_are_shown(tmp_path, report):
    path = str(write_jsonl(tmp_path / "d.jsonl", TEXTS[:5]))
    other = str(write_jsonl(tmp_path / "e.jsonl", TEXTS[5:10]))
    sources = [{"name": "train", "paths": [path]}, {"name": "eval", "paths": [other], "validation": 1}]
    prebake.prepare({"tokenizer": GPT2, "sources": sources}, tmp_path / "out", workers=1)
    page = report(tmp_path / "out", "--global-batch-size", 2, "--seq-len", 64)
    assert [(line["Documents"], line["Held out"]) for line in table(page, "sources")] == [("5", "0"), ("0", "5")]
    assert text_of(section(page, "samples")).count("held out") == 3


def test_it_is_the_same_page_anywhere_and_nothing_else_is_written(mix, tmp_path, report, monkeypatch):
    monkeypatch.setenv("PREBAKE_CACHE", str(tmp_path / "cache"))
    copy = shutil.copytree(mix, tmp_path / "copy/out")
    pages = []
    for dataset in (mix, copy):
        report(dataset, "--seq-len", 77)
        pages.append((tmp_path / "report.html").read_bytes())
    assert pages[0] == pages[1]
    assert dataset_files(copy) == dataset_files(mix)
    assert sorted(os.listdir(tmp_path)) == ["copy", "report.html"]


def test_a_remote_dataset_gives_the_same_page_without_its_credentials(mix, tmp_path, report, serve):
    local = text_of(report(mix).find(".//main"))
    server = serve(mix.parent, signature="token=hunter2")
    assert text_of(report(f"{server.url}/out?token=hunter2").find(".//main")) == local
    assert "hunter2" not in (tmp_path / "report.html").read_text("utf-8")


@pytest.mark.parametrize(
    "name", ["out/manifest.json", "link/shards/x.html", "out", "0.jsonl", "0.jsonl/x.html", "pipe"]
)
def test_it_replaces_nothing_that_matters(mix, tmp_path, capsys, name):
    shutil.copytree(mix.parent, tmp_path, dirs_exist_ok=True)
    (tmp_path / "link").symlink_to("out")
    os.mkfifo(tmp_path / "pipe")
    before = dataset_files(tmp_path)
    assert status_of("report", tmp_path / "out", "-o", tmp_path / name) != 0
    assert name in capsys.readouterr().err
    assert dataset_files(tmp_path) == before


def test_figures_from_a_sample_say_so(mix, report, monkeypatch):
    monkeypatch.setattr(sample, "MOST_SHARDS", 8)
    page = report(mix)
    assert [line["Rows"].startswith("≈") for line in table(page, "rows")] == [True, True, False, True, True]
    assert "from a sample of" in text_of(section(page, "lengths"))
    assert "≈" not in text_of(section(page, "totals"))
    assert "estimated from a sample" in text_of(section(report(mix, "--seq-len", 64), "totals"))


def test_a_bounded_sample_estimates_data_that_is_sorted_by_length(tmp_path, monkeypatch):
    sources = {"large": Made(sorted(lengths(60_000)), per_shard=100, prompt=1), "small": Made(lengths(200))}
    data = make(tmp_path / "out", sources)
    settings = neighbours(data._stored.manifest.rows)[3]
    exact = data.info(seq_len=settings.seq_len)
    opened, real = set(), Folder.open
    monkeypatch.setattr(Folder, "open", lambda self, shard: opened.add(shard.path) or real(self, shard))
    monkeypatch.setattr(sample, "MOST_SHARDS", 140)
    samples = sample.take_samples(data._stored.folder, data._stored.manifest.sources, [32])
    estimate = counts_at(data._stored, samples, data._stored.choose({"seq_len": settings.seq_len}))
    assert 120 < sum(path.startswith("shards/") for path in opened) <= 140
    assert [source["estimated"] for source in estimate["sources"].values()] == [True, False]
    assert estimate["documents"] == 60_200
    assert estimate["rows"] == pytest.approx(exact["rows"], rel=0.03)
    # Sixteen runs place the point where documents outgrow the row to within half of a sixteenth of the data.
    assert estimate["cut_documents"] == pytest.approx(exact["cut_documents"], abs=60_000 / 32)


@given(st.integers(0, 500), st.integers(2, 500), st.integers(1, 50))
def test_sampled_shards_are_distinct_and_within_the_budget(size, count, block):
    chosen = sample._runs(list(range(size)), count, block)
    assert chosen == sorted(set(chosen))
    assert 0.9 * min(size, count) <= len(chosen) <= count


@given(st.lists(st.integers(1, 10**7), min_size=1), st.integers(2, 2**30))
def test_every_length_lies_in_a_bar_on_the_axis(sizes, seq_len):
    axis = Axis.covering([np.array(sizes)], seq_len)
    places = [place for place, _ in histogram(np.array(sizes), axis, seq_len).bars]
    assert 0 < axis.percent(seq_len) <= 100 and places[-1] < axis.bars
    edges = [(2 ** (axis.low + place / 3), 2 ** (axis.low + (place + 1) / 3)) for place in places]
    assert all(any(low < size <= high for low, high in edges) for size in sizes)


def test_stages_are_stored_listed_and_plotted(tmp_path, report, capsys):
    stages = [{"from_row": 30, "weights": {HOSTILE: 1, "pairs": 3}}]
    out = prepared(tmp_path, {HOSTILE: TEXTS, "pairs": PAIRS}, (1, 0), seq_len=128, num_rows=120, stages=stages)
    section = report(out, "--global-batch-size", 10).find(".//*[@id='stages']")
    boxes = [float(box.get(key)) for box in section.iter("rect") for key in ("x", "width", "y", "height")]
    assert boxes == pytest.approx([0, 25, 0, 100, 25, 75, 0, 25, 25, 75, 25, 75], abs=1)
    assert [cell.text for cell in section.findall(".//tbody/tr")[1]][:6] == ["1", "30", "90", "3", "9", SPELLED]
    assert status_of("info", out, "--global-batch-size", "10") == 0
    assert re.search(r"(?m)^1 .* 2[45]\.\d% +[\d.]+ +30 +90 +3 +9$", capsys.readouterr().out)
    assert report(out, "--stages", "[]").find(".//*[@id='stages']") is None


def test_a_dropped_document_is_shown_where_it_holds_the_test_item(tmp_path, report):
    shared = "How many crates of lamp oil are left after the second supply boat of the winter has gone?"
    item = f"{'Some context that comes first. ' * 40}{shared}"
    holder = f"{' '.join(TEXTS[:60])} {shared.upper()} {' '.join(TEXTS[60:120])}"
    assert holder.index(shared.upper()) > 1000
    test_set = str(write_jsonl(tmp_path / "quiz.jsonl", [{"question": item}]))
    out = prepared(tmp_path, {"logs": [HOSTILE, HOSTILE, holder]}, dedupe="exact", decontaminate=[test_set])
    duplicate, leak = report(out).findall(".//*[@id='dropped']/details")
    assert ["".join(caption.itertext()) for pair in (duplicate, leak) for caption in pair.iter("figcaption")] == [
        "Dropped 0.jsonl, line 2",
        "Its match 0.jsonl, line 1",
        "Dropped 0.jsonl, line 3",
        "Test item quiz.jsonl, line 1",
    ]
    assert [side.text for side in duplicate.iter("samp")] == [f"{SPELLED}<|endoftext|>"] * 2
    document, matched = (side.text for side in leak.iter("samp"))
    assert shared.upper() in document and document.startswith("[…] ") and document.endswith(" […]")
    assert matched.endswith(shared) and len(document) < 700
