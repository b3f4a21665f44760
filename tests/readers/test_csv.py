import csv
import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from prebake import DataError, UsageError
from tests.readers.reading import placed, put, records, texts, units

CELL = st.text('ab ,;\t"\n港', max_size=8)


@given(
    st.lists(st.tuples(CELL, CELL), max_size=10),
    st.sampled_from(",;\t|"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    st.sampled_from(["\n", "\r\n"]),
    st.integers(1, 100),
)
def test_what_the_csv_module_writes_is_read_back_at_any_unit_size(tmp_path, rows, delimiter, quoting, end, unit_size):
    stream = io.StringIO()
    writer = csv.writer(stream, delimiter=delimiter, quoting=quoting, lineterminator="\n")
    writer.writerow(["id", "text", "note"])
    expected = []
    for number, (text, note) in enumerate(rows):
        expected.append((stream.getvalue().count("\n") + 1, {"id": str(number), "text": text, "note": note}))
        writer.writerow([number, text, note])
    assert placed(put(tmp_path / "a.csv", stream.getvalue().replace("\n", end)), unit_size=unit_size) == expected


def test_cells_are_not_retyped(tmp_path):
    cells = ["NA", "null", "007", "1.10", "2024-03-01", " padded ", "text", "a; b"]
    assert texts(put(tmp_path / "a.csv", "\n".join(["text", *cells]))) == cells


@pytest.mark.parametrize(
    "content",
    [
        '\ufeffExport of notes\r\n\r\nid;text\r\n1;"a; b"\r\n;\r\n2;c, d\r\n',
        'Notes,,\nid,text,\n1,a; b,\n,,\n2,"c, d",\n',
        'Exported,2024-03-01\n\nid,text\n1,a; b\n2,"c, d"\n',
        'Details,,Values\nid,text,score\n1,a; b,5\n2,"c, d",6\n',
        "sep=|\nid|text\n1|a; b\n2|c, d",
        "id\ttext\r1\ta; b\r2\tc, d\r",
        'id, text\n1, a; b\n2, "c, d"\n',
        ',text\n0,a; b\n1,"c, d"\n',
        'id,text\n1,a; b\nid,text\n2,"c, d"\n',
        'text\na; b\n"c, d"\n',
        'My notes\ntext\na; b\n"c, d"\n',
        '```csv\ntext\na; b\n"c, d"\n```\n',
        "id\ttext\r\n1\ta; b\r\n2\tc, d\r\n".encode("utf-16"),
    ],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(tmp_path, content):
    assert texts(put(tmp_path / "Notes.CSV", content)) == ["a; b", "c, d"]


def test_unfamiliar_columns_are_found_below_a_title_which_is_counted(tmp_path):
    path = put(tmp_path / "a.csv", "Report, March\nfrage;art;antwort\nWo?;question;Hier\nWann?;x;Jetzt, bald\n")
    (unit,) = units(path)
    assert [record["antwort"] for *_, record in unit.records()] == ["Hier", "Jetzt, bald"]
    assert unit.notes == {"title row ignored": 1}


@pytest.mark.parametrize("unit_size", [1, 1000])
def test_tsv_may_hold_bare_quotes(tmp_path, unit_size):
    cells = ['"Hello," he said', '"Unclosed', 'a 5" disk', "plain"]
    path = put(tmp_path / "a.tsv", "text\tn\n" + "".join(f"{cell}\t1\n" for cell in cells))
    assert texts(path, unit_size=unit_size) == cells


@pytest.mark.parametrize(
    ("row", "cause"),
    [(b"2,a,b", "3 cells"), (b"2", "1 cell "), (b'2,"a "b" c"', "closing quote"), (b"2,caf\xe9", "--encoding")],
)
def test_a_bad_row_is_named(tmp_path, row, cause):
    _, (line, bad), last = placed(put(tmp_path / "a.csv", b'id,text\n1,"x\ny"\n' + row + b"\n3,z\n"))
    assert (line, last) == (4, (5, {"id": "3", "text": "z"}))
    assert cause in bad


@pytest.mark.parametrize(
    ("content", "cause"),
    [('id,text\n1,one\n2,"cut\nhere', "line 3 is never closed"), ("text,text\na,b\n", '2 columns are named "text"')],
)
def test_an_ambiguous_file_is_refused(tmp_path, content, cause):
    with pytest.raises(DataError, match=f"a.csv: .*{cause}"):
        records(put(tmp_path / "a.csv", content))


def test_a_large_cell_is_read_up_to_the_limit(tmp_path):
    cell = "tide\n" * 10**6
    path = put(tmp_path / "a.csv", f'text\n"{cell}"\nlast\n')
    assert texts(path, unit_size=1000) == [cell, "last"]
    with pytest.raises(DataError, match=r"line 2: .* 1 MiB"):
        records(path, unit_size=1000, max_record_size=2**20)


def test_the_delimiter_and_encoding_can_be_named(tmp_path):
    path = put(tmp_path / "a.csv", "id:text\n1:café, 5 €\n".encode("cp1252"))
    assert texts(path, delimiter=":", encoding="cp1252") == ["café, 5 €"]
    with pytest.raises(UsageError, match="delimiter"):
        records(path, delimiter="::")
    with pytest.raises(UsageError, match="no encoding"):
        records(path, encoding="base64")
    with pytest.raises(DataError, match=r"line 2 .*ascii"):
        records(path, encoding="ascii")


@pytest.mark.parametrize("delimiter", [";", "\t"])
def test_a_decimal_comma_in_every_row_is_no_delimiter(tmp_path, delimiter):
    lines = ["Satz|Note", "Guten Tag|1,5", "Bis bald|2,0", "Danke|3,5"]
    path = put(tmp_path / "a.csv", "".join(line.replace("|", delimiter) + "\n" for line in lines))
    assert records(path) == [dict(zip(("Satz", "Note"), line.split("|"), strict=True)) for line in lines[1:]]


@pytest.mark.parametrize("unit_size", [1, 1000])
def test_tsv_whose_quotes_join_rows_is_refused_until_quoting_is_set(tmp_path, unit_size):
    path = put(tmp_path / "a.tsv", 'n\ttext\n0\tAhoy\n1\t"Heave to\n2\tand wait\n3\tfor 6"\n')
    with pytest.raises(DataError, match=r"(?s)line 3: .*quote.*3 lines.*--no-quoting.*--quoting"):
        records(path, unit_size=unit_size)
    assert texts(path, quoting=False) == ["Ahoy", '"Heave to', "and wait", 'for 6"']
    assert texts(path, quoting=True) == ["Ahoy", "Heave to\n2\tand wait\n3\tfor 6"]
    assert texts(put(path, 'n\ttext\n1\t"One cell,\non two lines"\n')) == ["One cell,\non two lines"]


def test_one_column_has_no_delimiter(tmp_path):
    cells = [*["plain"] * 70, "Dear Ann,", "one, two", "so;", "well,,", 'he said,"no" twice']
    assert texts(put(tmp_path / "a.csv", "\n".join(["text", *cells, '"a, ""b"","']))) == [*cells, 'a, "b",']
    assert records(put(tmp_path / "a.csv", 'text,,\none,,\n"two,",\nthree')) == [
        {"text": text} for text in ("one", "two,", "three")
    ]
