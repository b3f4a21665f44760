"""Rows whose documents share their beginnings, unfolded again and compared with the documents."""

import random
from itertools import cycle, islice, pairwise

import numpy as np
import pytest

import prebake
from prebake.store.shard import shard_path
from tests.loading.made import publish, write_shard
from tests.support import SMOL, reference

pytestmark = pytest.mark.usefixtures("threaded_workers")


def tree_of_documents(seed, count):
    """Documents that branch off from each other at any depth, each with a last id of its own."""
    rng, documents = random.Random(seed), []
    for number in range(count):
        stem = rng.choice(documents)[0][: rng.randint(0, 60)] if documents and rng.random() < 0.9 else ()
        ids = (*stem, *rng.choices(range(1, 4), k=rng.randint(1, 20)), 100 + number)
        prompt = rng.randint(max(1, len(stem) - 3), len(ids) - 1)
        documents.append((ids, tuple(at >= prompt and (rng.random() < 0.8 or ids[at] > 99) for at in range(len(ids)))))
    return documents


def dataset(root, documents, per_shard, **settings):
    shards = []
    for start in range(0, len(documents), per_shard):
        ids, masks = zip(*documents[start : start + per_shard], strict=True)
        arrays = {"tokens": np.concatenate(ids).astype(np.uint32), "mask": np.concatenate(masks)}
        offsets = np.cumsum([0, *map(len, ids)])
        shards.append(write_shard(root, shard_path(str(start)), offsets=offsets, train_documents=len(ids), **arrays))
    return publish(root, {"data": shards}, ["data"], **settings)


def predictions(rows):
    """For each label, the ids that lead to it: those of the token before it, and of that token's ancestors."""
    found = []
    for row in rows:
        path = []
        for token, label, position in zip(*(row[key].ravel().tolist() for key in KEYS), strict=True):
            if label != -100:
                assert position == len(path)
                found.append((*path, label))
            assert position <= len(path)
            path[position:] = [token]
    return sorted(found)


KEYS = ("input_ids", "labels", "position_ids")


def expected_predictions(documents):
    return sorted(tuple(ids[: at + 1]) for ids, mask in documents for at in range(1, len(ids)) if mask[at])


@pytest.mark.parametrize("seed", range(12))
def test_every_label_is_trained_once_after_its_own_documents_beginning(tmp_path, seed):
    documents, seq_len = tree_of_documents(seed, 80), 90 + 40 * (seed % 4)
    data = dataset(tmp_path, documents, (80, 25)[seed % 2], seq_len=seq_len, share_prefixes=seed % 3 == 0)
    rows = data.rows(share_prefixes=True)
    assert predictions(rows) == expected_predictions(documents)
    assert max(len(row["input_ids"]) for row in rows) <= seq_len
    info, tokens = rows.info(), sum(len(row["input_ids"]) for row in rows)
    assert (info["row_tokens"], info["shared_tokens"]) == (tokens, sum(len(ids) for ids, _ in documents) - tokens)
    assert len(rows) < len(data.rows(share_prefixes=False))


@pytest.mark.parametrize(("first", "second"), [(True, True), (True, False), (False, True)])
def test_a_change_repeats_and_loses_nothing(tmp_path, first, second):
    documents = tree_of_documents(1, 120)
    data = dataset(tmp_path, documents, 50, seq_len=100)
    before = prebake.Batches(data.rows(share_prefixes=first), 2)
    read = list(islice(before, 5))
    after = prebake.Batches(data.rows(share_prefixes=second, seq_len=150), 1, drop_last=False)
    after.load_state_dict(before.state_dict(), allow_changes=True)
    assert predictions([*read, *after]) == expected_predictions(documents)


def test_documents_with_nothing_in_common_take_no_more_rows(tmp_path):
    rng = random.Random(0)
    lengths = [rng.randint(4, 90) for _ in range(300)]
    documents = [(rng.choices(range(1, 500), k=size), [at > 2 for at in range(size)]) for size in lengths]
    data = dataset(tmp_path, documents, 300, seq_len=128)
    assert len(data.rows(share_prefixes=True)) <= len(data.rows())


def test_pairs_share_their_prompt_and_a_row(tmp_path):
    def pair(number):
        prompt = [{"role": "system", "content": "Mind the tide. " * 9}, {"role": "user", "content": f"Port {number}?"}]
        sides = {side: [{"role": "assistant", "content": f"It is {side}."}] for side in ("chosen", "rejected")}
        return {"prompt": prompt, **sides, "margin": number + 1}

    data = prebake.prepare(list(map(pair, range(20))), tmp_path, tokenizer=SMOL, workers=1)
    rows, pairs = data.rows(seq_len=256, share_prefixes=True), data.documents()
    sides = [(side.input_ids.tolist(), side.loss_mask) for pair in pairs for side in (pair.chosen, pair.rejected)]
    assert predictions(rows) == expected_predictions(sides)
    assert len(rows) <= 4
    for position, row in enumerate(rows):
        assert [origin.line for origin in rows.origins(position)] == row["margin"].repeat(2).tolist()
        edges = pairwise(np.cumsum([0, *row["seq_lengths"]]))
        texts = [reference(SMOL).decode(row["input_ids"][start:stop].tolist()) for start, stop in edges]
        assert all(side in text for side, text in zip(cycle(["chosen", "rejected"]), texts))
