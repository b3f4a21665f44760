"""Megatron's pairs and .npy arrays as inputs."""

import json
import struct
import subprocess
import tracemalloc
from itertools import chain
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import prebake
from prebake import DataError, readers
from tests.readers.reading import placed, put, source_of, tasks_of
from tests.support import GPT2, gpt2_ids, ids_of, python_of, sentences

pytestmark = pytest.mark.usefixtures("threaded_workers")

END = 0  # where no tokenizer is involved
DOCUMENTS = gpt2_ids(sentences(200))
SENTENCES = st.lists(st.lists(st.integers(1, 300), max_size=6), max_size=3)


def write_pair(prefix, documents, marked=True):
    """By the format's description. Each document is a list of sequences."""
    lengths = [len(sequence) for document in documents for sequence in document]
    marks = np.cumsum([0, *map(len, documents)][: None if marked else 1])
    tables = np.array(lengths, "<i4"), 2 * np.cumsum([0, *lengths])[:-1].astype("<i8"), marks.astype("<i8")
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 8, len(lengths), len(marks))
    put(Path(f"{prefix}.bin"), np.array([*chain(*chain(*documents))], "<u2").tobytes())
    return put(Path(f"{prefix}.idx"), header + b"".join(table.tobytes() for table in tables))


def read(*paths, **settings):
    found = placed(*paths, **settings)
    return [(at, record if isinstance(record, str) else list(record["input_ids"])) for at, record in found]


@given(documents=st.lists(SENTENCES, max_size=12), unit_size=st.integers(1, 90), most=st.sampled_from([12, 999]))
def test_any_unit_size_gives_megatrons_documents(tmp_path_factory, documents, unit_size, most):
    path = write_pair(tmp_path_factory.mktemp("pair") / "a", documents)
    joined = ([*chain(*document)] for document in documents)
    expected = [(number, ids if 2 * len(ids) <= most else "too large") for number, ids in enumerate(joined, 1)]
    found = read(path, unit_size=unit_size, max_record_size=most)
    assert [(at, "too large" if "larger than" in ids else ids) for at, ids in found] == expected


@given(
    ids=st.lists(st.integers(0, 3), max_size=60),
    dtype=st.sampled_from(["u1", "<u2", ">i4", "<i8"]),
    unit_size=st.integers(1, 200),
    most=st.sampled_from([5, 999]),
)
def test_any_unit_size_cuts_an_array_at_its_end_tokens(tmp_path_factory, ids, dtype, unit_size, most):
    np.save(path := tmp_path_factory.mktemp("array") / "a.npy", np.array(ids, dtype))
    expected = []
    for position, token in enumerate(ids):
        if not position or ids[position - 1] == END:
            expected.append((position + 1, []))
        expected[-1][1].append(token)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("prebake.readers.ids._SLACK", 2)
        patch.setattr("prebake.readers.ids.BLOCK", 3)
        found = read(path, unit_size=unit_size, max_record_size=most * np.dtype(dtype).itemsize)
    assert [(at, None if "larger than" in ids else ids) for at, ids in found] == [
        (at, ids if len(ids) <= most else None) for at, ids in expected
    ]


def test_a_table_has_a_record_in_each_row_and_unmarked_sequences_are_documents(tmp_path):
    rows = [[1, END, 2], [3, 4, 5], [6, 7, END]]
    np.save(tmp_path / "rows.npy", rows)
    assert read(tmp_path / "rows.npy", unit_size=30) == list(enumerate(rows, 1))
    assert read(write_pair(tmp_path / "a", [rows], marked=False), unit_size=8) == list(enumerate(rows, 1))


def test_a_pair_is_found_however_it_is_named_but_not_beside_other_data(tmp_path):
    write_pair(tmp_path / "a", [[[1, 2]], [[3]]])
    np.save(tmp_path / "a-document_index.npy", [1, 0])
    expected = [(1, [1, 2]), (2, [3])]
    for names in (["a"], ["a.idx"], ["a.bin"], ["a.bin", "a.idx"], ["a*"], ["*.bin"], [""]):
        assert read(*(tmp_path / name for name in names)) == expected
    assert read(tmp_path, limit=1) == expected[:1]
    put(tmp_path / "b.jsonl", '{"input_ids": [9]}')
    assert (read(tmp_path), read(tmp_path, format="megatron")) == ([(1, [9])], expected)
    assert read(tmp_path, format="npy") == [(1, [1, 0])]
    (tmp_path / "a.bin").unlink()
    with pytest.raises(DataError, match=r"a\.bin is missing"):
        read(tmp_path / "a.idx")


def test_a_cut_or_damaged_file_is_an_error(tmp_path):
    documents = [[[1, 2], [3]], [[4, 5, 6]], [[7]]]
    write_pair(tmp_path / "a", documents)
    np.save(tmp_path / "a.npy", np.arange(1, 5, dtype="u2"))
    for path in (tmp_path / f"a.{suffix}" for suffix in ("idx", "bin", "npy")):
        sound = path.read_bytes()
        damaged = [*(sound[:size] for size in range(len(sound))), sound + b"\0\0"]
        if path.suffix != ".bin":  # a bit of the header or the index
            places = range(len(sound) if path.suffix == ".idx" else 6)
            damaged += (sound[:at] + bytes([sound[at] ^ 0x40]) + sound[at + 1 :] for at in places)
        for number, data in enumerate(damaged):
            folder = tmp_path / f"{path.suffix[1:]}-{number}"
            write_pair(folder / "a", documents)
            with pytest.raises(DataError, match=r"a\.(idx|npy): "):
                read(put(folder / path.name, data), unit_size=4)


@pytest.mark.parametrize(
    ("array", "words"),
    [
        (np.array([[1], [2, 3]], object), "type object"),
        (np.ones(3), "type float64"),
        (np.ones((2, 2, 2), int), r"shape \(2, 2, 2\)"),
        (np.ones((2, 3), int, order="F"), "Fortran"),
    ],
)
def test_an_array_of_something_else_is_refused(tmp_path, array, words):
    np.save(tmp_path / "a.npy", array)
    with pytest.raises(DataError, match=words):
        read(tmp_path / "a.npy")


def test_memory_does_not_grow_with_the_file(tmp_path):
    np.save(tmp_path / "a.npy", np.arange(2**22, dtype="u2") % 1000)
    write_pair(tmp_path / "a", [[[1] * 8]] * 2**17)
    for name, limit in (("a.npy", 10**9), ("a.idx", None)):  # with a limit, one task has the whole file
        source = source_of(tmp_path / name, limit=limit)
        tasks = tasks_of(source, 2**15)
        tracemalloc.start()
        size = sum(unit.size for task in tasks for unit in readers.read_units(task, source, None, 2**15))
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < 3 * 2**20 <= size


def test_ids_become_a_dataset_and_a_stream_with_origins_and_a_warning(tmp_path, serve):
    np.save(tmp_path / "a.npy", np.array([*chain(*DOCUMENTS), 5, 6], "u2"))
    write_pair(tmp_path / "b", [[ids] for ids in DOCUMENTS])
    paths, settings = [tmp_path / "a.npy", f"{serve(tmp_path).url}/b.idx"], {"tokenizer": GPT2, "unit_size": 4000}
    data = prebake.prepare(paths, tmp_path / "out", workers=1, **settings)
    documents = data.documents()
    assert ids_of(documents) == [*DOCUMENTS, [5, 6], *DOCUMENTS]
    assert str(documents[150].origin).endswith(f"a.npy, token {sum(map(len, DOCUMENTS[:150])) + 1}")
    assert str(documents[-1].origin).endswith("b.bin, document 200")
    repeats, no_end = data.info()["warnings"]
    assert "lacks the end token (once)" in no_end and "duplicates" in repeats
    rows = prebake.stream(paths, tmp_path / "cache", workers=1, seq_len=256, num_rows=1, shuffle=False, **settings)
    assert set(rows[0]["input_ids"].tolist()) <= set(chain(*DOCUMENTS))

    np.save(tmp_path / "c.npy", [1, 50256, 2, 70000])
    with pytest.raises(DataError, match=r"c\.npy, token 3: the id 70000 is outside"):
        prebake.prepare(tmp_path / "c.npy", tmp_path / "out", workers=1, **settings)


@pytest.mark.slow
def test_what_megatron_core_wrote_is_read(tmp_path):
    split = [[ids[:3], ids[3:]] if number % 2 else [ids] for number, ids in enumerate(DOCUMENTS)]
    put(tmp_path / "documents.json", json.dumps(split))
    script = Path(__file__).with_name("write_megatron.py")
    done = subprocess.run([python_of("readers"), script, tmp_path], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    paths = [tmp_path / name for name in ("narrow", "wide.idx", "long.bin", "merged")]
    data = prebake.prepare(paths, tmp_path / "out", tokenizer=GPT2, unit_size=5000, workers=1)
    assert ids_of(data.documents()) == 5 * DOCUMENTS
    assert ["duplicates" in warning for warning in data.info()["warnings"]] == [True]
    with pytest.raises(DataError, match="multimodal"):
        read(tmp_path / "multimodal")
