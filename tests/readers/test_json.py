import gzip
import json
import math
import pickle
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from prebake import DataError
from prebake.readers import stored
from prebake.readers.json_values import array_as_lines
from tests.readers.reading import placed, put, records, texts, units
from tests.support import ROOT, sentences, write_jsonl

AWKWARD = st.text('ab "\\[]{},:\n\r\té港\u2028', max_size=12)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | AWKWARD,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(AWKWARD, inner, max_size=3),
    max_leaves=6,
)
RECORDS = st.lists(st.dictionaries(AWKWARD, VALUES, max_size=3), max_size=8)


@given(RECORDS, st.integers(1, 200), st.sampled_from(["\n", "\r\n", "\n\n", "\n \r\n"]), st.booleans(), st.booleans())
def test_any_unit_size_gives_the_same_lines(tmp_path, written, unit_size, end, mark, last_end):
    content = "\ufeff" * mark + end.join(json.dumps(record, ensure_ascii=False) for record in written) + end * last_end
    expected = [(1 + i * end.count("\n"), record) for i, record in enumerate(written)]
    assert placed(put(tmp_path / "a.jsonl", content), unit_size=unit_size) == expected
    assert placed(put(tmp_path / "a.jsonl.gz", gzip.compress(content.encode())), unit_size=unit_size) == expected


@given(RECORDS, st.integers(1, 200), st.sampled_from([None, 0, 2]), st.integers(1, 9))
def test_an_array_gives_its_elements_wherever_blocks_and_units_end(tmp_path, written, unit_size, indent, block):
    path = put(tmp_path / "a.json", json.dumps(written, indent=indent, ensure_ascii=False))
    assert placed(path, unit_size=unit_size) == list(enumerate(written, 1))

    data = path.read_bytes()
    lines = b"".join(array_as_lines((data[i : i + block] for i in range(0, len(data), block)), "a.json"))
    assert [json.loads(line) for line in lines.split(b"\n") if line.strip()] == written


@pytest.mark.parametrize("unit_size", [7, 2**20])
@pytest.mark.parametrize(
    "content",
    [
        b'[{"text": "one"},\n{"text": "two"},\n]\n',
        b'{\n  "text": "one"\n}\n{\n  "text": "two"\n}',
        b'{"text": "one"}\r{"text": "two"}\r',
        b'\xef\xbb\xbf{"text": "one"}\n\xef\xbb\xbf{"text": "two"}\n\x1a',
        *('{"text": "one"}\r\n{"text": "two"}'.encode(name) for name in ("utf-16", "utf-16-le", "utf-16-be", "utf-32")),
    ],
)
def test_other_layouts_named_jsonl_are_read_rightly(tmp_path, content, unit_size):
    assert texts(put(tmp_path / "a.jsonl", content), unit_size=unit_size) == ["one", "two"]


def test_what_python_writes_is_read(tmp_path):
    (record,) = records(put(tmp_path / "a.jsonl", '{"text": "cut \\ud83d up\u2028down", "score": NaN}'))
    assert record["text"] == "cut \ud83d up\u2028down"
    assert math.isnan(record["score"])


def test_numbers_stay_numbers_and_print_as_written(tmp_path):
    path = put(tmp_path / "a.jsonl", '{"A": 1.10, "b": {"by": [1e5, 0.5]}, "c": "007", "d": 12}')
    (record,) = records(path, columns=["a", "b"])
    assert [str(record["A"]), str(record["b"]["by"][0])] == ["1.10", "1e5"]
    assert json.dumps(record) == json.dumps(json.loads(path.read_text()))


@pytest.mark.parametrize("unit_size", [5, 2**20])
@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"text": "thr', "cut short"),
        (b"{'text': 1}", "not valid JSON"),
        (b'{"text": "caf\xe9"}', "--encoding"),
        (b'"bare"', "string, not a JSON object"),
        (b'{"a": ' + b"[" * 100 + b"]" * 100 + b"}", "nested more than 100"),
        (b'{"n": NaN, "a": ' + b"[" * 100 + b"]" * 100 + b"}", "nested more than 100"),
    ],
    ids=range(6),
)
def test_a_bad_line_is_named_and_its_neighbours_survive(tmp_path, line, cause, unit_size):
    path = put(tmp_path / "a.jsonl", b'{"text": "one"}\n\n' + line + b'\n{"text": "two"}')
    first, (number, bad), last = placed(path, unit_size=unit_size)
    assert (first, number, last) == ((1, {"text": "one"}), 3, (4, {"text": "two"}))
    assert cause in bad


def test_nesting_is_read_up_to_the_limit_and_refused_far_beyond(tmp_path):
    within = '{"a": ' + "[" * 99 + "]" * 99 + "}"
    good, bad = records(put(tmp_path / "a.jsonl", within + '\n{"a": ' + "[" * 10**6))
    assert good == json.loads(within)
    assert "nested" in bad


def test_a_damaged_first_line_is_one_bad_record(tmp_path):
    bad, *rest = records(put(tmp_path / "a.jsonl", '{"text": [\n{"text": "one"}\n{"text": "two"}\n'))
    assert "cut short" in bad
    assert rest == [{"text": "one"}, {"text": "two"}]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ('[{"text": "one"}, {"text": "tw', "cut short.*record 2"),
        ('[{"text": "one"}, {"text": "two"}', "cut short"),
        ('[{"role": "user"}]\n[{"role": "user"}]\n', "more follows"),
        ('[{"text": "one"}}', "unmatched"),
        ('{\n "text": "one"\n}\n{\n "text":', "cut short.*record 2"),
    ],
)
def test_a_broken_array_is_never_a_shorter_dataset(tmp_path, content, cause):
    with pytest.raises(DataError, match=f"a.json: .*{cause}"):
        records(put(tmp_path / "a.json", content))


@pytest.mark.parametrize("unit_size", [10**5, 10**7])
@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz"])
def test_a_long_line_is_read_below_the_limit_and_not_kept_above_it(tmp_path, name, unit_size):
    long = "tide " * stored.BLOCK
    data = write_jsonl(tmp_path / "plain", ["one", long, "two"]).read_bytes()
    path = put(tmp_path / name, gzip.compress(data, 1) if name.endswith("gz") else data)
    assert texts(path, unit_size=unit_size) == ["one", long, "two"]
    first, (number, bad), last = placed(path, unit_size=unit_size, max_record_size=2**20)
    assert (first, number, last) == ((1, {"text": "one"}), 2, (3, {"text": "two"}))
    assert "1 MiB" in bad
    assert "--max-record-size" in bad
    assert max(unit.size for unit in units(path, unit_size=unit_size, max_record_size=2**20)) < unit_size + 2**20


def test_the_ranges_count_every_line_once_and_survive_pickling(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", written := sentences(200))
    read = pickle.loads(pickle.dumps(units(path, unit_size=1000)))
    assert sum(len(unit.line_starts) for unit in read) == 200
    assert sum(unit.progress for unit in read) == pytest.approx(path.stat().st_size, abs=1000)
    assert [record["text"] for unit in read for *_, record in unit.records()] == written


def test_json_lines_need_neither_pyarrow_nor_numpy(tmp_path):
    code = (
        "import sys; from tests.readers.reading import texts\n"
        "assert texts(sys.argv[1]) == ['one'] and not {'pyarrow', 'numpy'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code, write_jsonl(tmp_path / "a.jsonl", ["one"])], check=True, cwd=ROOT)
