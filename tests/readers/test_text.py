import gzip
from itertools import groupby

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.readers.reading import placed, put, texts

LINES = st.lists(st.text("ab \t港\u2028", max_size=5), max_size=15)


def expected(lines, per):
    numbered = list(enumerate(lines, 1))
    if per == "file":
        return [(1, "\n".join(lines))]
    if per == "line":
        return [(number, line) for number, line in numbered if line.strip(" \t")]
    groups = [list(group) for filled, group in groupby(numbered, lambda item: bool(item[1].strip(" \t"))) if filled]
    return [(group[0][0], "\n".join(line for _, line in group)) for group in groups]


@pytest.mark.parametrize("per", ["file", "line", "paragraph"])
@given(LINES, st.integers(1, 40), st.sampled_from(["\n", "\r\n"]), st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]))
def test_unit_size_line_ends_and_encoding_change_nothing(tmp_path, per, lines, unit_size, end, encoding):
    path = put(tmp_path / "a.txt", end.join(lines).encode(encoding))
    found = placed(path, unit_size=unit_size, document_per=per)
    assert [(number, record["text"]) for number, record in found] == expected(lines, per)


def test_a_file_over_the_limit_is_told_how_to_divide(tmp_path):
    ((_, bad),) = placed(put(tmp_path / "a.txt", "tide\n" * 100), max_record_size=100)
    assert "--document-per line" in bad


def test_paragraphs_go_on_after_one_that_is_too_large(tmp_path):
    path = put(tmp_path / "a.txt.gz", gzip.compress(b"one\n\n" + b"tide\n" * 10**6 + b"\ntwo\n", 1))
    first, (line, bad), last = placed(path, document_per="paragraph", unit_size=100, max_record_size=1000)
    assert (first, line, last) == ((1, {"text": "one"}), 3, (10**6 + 4, {"text": "two"}))
    assert "larger than" in bad


def test_text_that_only_begins_like_json_is_text(tmp_path):
    content = '{"k": 1} is how an object is written.\n'
    assert texts(put(tmp_path / "a.txt", content)) == [content]
