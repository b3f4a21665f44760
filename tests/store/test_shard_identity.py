"""A shard's content and a document's digest stand for what would be trained, and for nothing else."""

from dataclasses import replace

import numpy as np
import pytest

import prebake
from prebake.documents import CHOSEN_TOKENS, LABEL, MARGIN, DocumentBatch
from prebake.images import table_row
from prebake.store.digests import document_digests
from prebake.store.drops import Drop, with_drops
from prebake.store.folder import Folder
from prebake.store.manifest import read_manifest
from prebake.store.shard import serialize_shard
from tests.support import ROOT


def image(start, name):
    return np.array([table_row(start, start + 1, 8, 8, 100, name * 32)])


COLUMNS = {LABEL: np.ones(3, np.uint8), MARGIN: np.full(3, np.nan), CHOSEN_TOKENS: np.ones(3, np.int64)}
BATCH = DocumentBatch(np.arange(9, dtype=np.uint32), np.arange(0, 10, 3), None, None, COLUMNS, image(3, "a"))
SECOND = np.arange(3) == 1
# Each changes the second document, and the boundary also the third.
CHANGES = {
    "id": {"tokens": BATCH.tokens + (BATCH.tokens == 4)},
    "boundary": {"offsets": np.array([0, 3, 5, 9])},
    "mask": {"mask": BATCH.tokens != 4},
    "label": {"columns": COLUMNS | {LABEL: COLUMNS[LABEL] - SECOND}},
    "margin": {"columns": COLUMNS | {MARGIN: np.where(SECOND, 1.0, np.nan)}},
    "sides": {"columns": COLUMNS | {CHOSEN_TOKENS: COLUMNS[CHOSEN_TOKENS] + SECOND}},
    "image": {"images": image(3, "b")},
    "place": {"images": image(4, "a")},
}


@pytest.fixture
def folder(tmp_path):
    return Folder(str(tmp_path))


def written(folder, documents, train=3, vocab_size=100):
    shard, serialized = serialize_shard(documents, train, vocab_size)
    folder.write_once(shard, serialized)
    return shard


@pytest.mark.parametrize("change", CHANGES)
def test_all_that_is_trained_counts(folder, change):
    one, other = written(folder, BATCH), written(folder, replace(BATCH, **CHANGES[change]))
    assert one.content != other.content
    differs = (document_digests(folder, one) != document_digests(folder, other)).any(axis=1)
    assert differs.tolist() == [False, True, change == "boundary"]


def test_the_split_and_drops_change_the_content_but_no_document(folder):
    plain = written(folder, BATCH)
    shards = [plain, written(folder, BATCH, train=2), with_drops(folder, plain, [Drop(1, "duplicate")])]
    assert len({shard.content for shard in shards}) == 3
    assert len({document_digests(folder, shard).tobytes() for shard in shards}) == 1
    assert with_drops(folder, plain, [Drop(1, "another reason")]).content == shards[2].content


def test_how_a_file_holds_them_does_not_count(folder):
    one, other = written(folder, BATCH), written(folder, replace(BATCH, mask=np.ones(9, bool)), vocab_size=2**20)
    assert one.checksum != other.checksum
    assert one.content == other.content
    assert document_digests(folder, one).tolist() == document_digests(folder, other).tolist()


def test_a_documents_digest_does_not_depend_on_its_neighbours(folder):
    alone = written(folder, BATCH.take(np.array([1])), train=1)
    assert document_digests(folder, alone).tolist() == document_digests(folder, written(folder, BATCH))[1:2].tolist()


@pytest.mark.usefixtures("threaded_workers")
def test_skips_and_bad_records_do_not_count(tmp_path):
    def content(name, lines):
        (path := tmp_path / f"{name}.jsonl").write_text('{"text": "tide"}\n' * 20 + lines)
        tokenizer = ROOT / "tests/golden/inputs/tokenizer"
        prebake.prepare(path, tmp_path / name, tokenizer=tokenizer, on_error="skip", workers=1)
        return [shard.content for shard in read_manifest(str(tmp_path / name)).shards()]

    assert content("clean", "") == content("faulty", '{"text": ""}\n{"text": x}\n')
