"""Packing, streams, followers and changed runs, on chats with images."""

import os
from collections import Counter

import numpy as np
import pytest

import prebake
from tests.images import families
from tests.images.drawing import draw, saved
from tests.images.families import image_chats
from tests.support import sentences, write_jsonl

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def chats(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chats")
    records = image_chats(folder, 150)
    images = Counter((folder / path).read_bytes() for record in records for path in record["images"])
    return write_jsonl(folder / "chats.jsonl", records), images


@pytest.fixture(scope="module")
def data(chats, smolvlm, tmp_path_factory):
    return prebake.prepare(chats[0], tmp_path_factory.mktemp("out"), tokenizer=smolvlm, workers=1, unit_size="256kB")


def whole_images(rows):
    """The images of these rows, once each is seen to lie whole in its row, with no image token beside them."""
    real, found = families.processor("smolvlm"), Counter()
    for row in rows:
        outside = np.ones(len(row["input_ids"]), bool)
        for image in row["images"]:
            alone = real(text="<image>", images=image.open())["input_ids"][0]
            assert row["input_ids"][image.start : image.stop].tolist() == alone
            assert set(row["labels"][image.start : image.stop]) == {-100}
            outside[image.start : image.stop] = False
            found[image.data] += 1
        assert not {real.image_token_id, real.fake_image_token_id} & set(row["input_ids"][outside])
    return found


@pytest.mark.parametrize("overlong", ["cut", "cut_at_reply", "drop", "split"])
@pytest.mark.parametrize("seq_len", [40, 130])
def test_no_row_ends_inside_an_image(data, chats, overlong, seq_len):
    rows = data.rows(seq_len=seq_len, overlong=overlong)
    found, info = whole_images(rows), rows.info()
    assert max(len(row["input_ids"]) for row in rows) <= seq_len
    assert found.total() == info.get("images", 0)
    assert sum(len(row["input_ids"]) for row in rows) == info["tokens"] - info["cut_tokens"] - info["dropped_tokens"]
    assert (found == chats[1]) == (overlong == "split" and seq_len == 130)


def test_truncating_stops_before_an_image(chats, prepare):
    data = prepare(chats[0], truncate=100, validation=0.2)
    assert data.info()["sources"]["data"]["notes"]["cut to 100 tokens"]
    assert whole_images(data.rows()) and whole_images(data.rows("validation"))


def test_a_changed_run_shows_each_image_once(data, chats):
    first = prebake.torch.Loader(before := data.rows(seq_len=130, overlong="split"), 4)
    first.skip(9)
    second = prebake.torch.Loader(data.rows(seq_len=300, overlong="split"), 1, drop_last=False)
    second.load_state_dict(first.state_dict(), allow_changes=True)
    seen = whole_images(before[:36])
    tiles = Counter(tile.numpy().tobytes() for batch in second for tile in batch["pixel_values"][0])
    real = families.processor("smolvlm")
    rest = [prebake.Image(0, 0, 0, 0, one).open() for one in (chats[1] - seen).elements()]
    expected = Counter(tile.tobytes() for image in rest for tile in real(images=image)["pixel_values"][0])
    assert not expected - tiles
    assert len(tiles - expected) <= 1  # the blank image of a batch that has none


def size_of(folder):
    return sum(os.path.getsize(os.path.join(root, name)) for root, _, names in os.walk(folder) for name in names)


@pytest.mark.usefixtures("threaded_builders")
def test_a_stream_with_a_tight_cache_gives_the_rows_of_one_without(smolvlm, tmp_path):
    records, rng = image_chats(tmp_path, 120), np.random.default_rng(0)
    for path in (tmp_path / path for record in records for path in record["images"]):
        path.write_bytes(path.read_bytes() + rng.bytes(30_000))
    chats, limit = write_jsonl(tmp_path / "chats.jsonl", records), 2_000_000
    assert size_of(tmp_path / "pictures") > 2 * limit
    settings = {"tokenizer": smolvlm, "workers": 1, "unit_size": "100kB", "shuffle_window": "300kB", "seq_len": 400}
    free = list(prebake.stream(chats, tmp_path / "free", epochs=2, **settings))
    assert whole_images(free) == {path.read_bytes(): 2 for path in (tmp_path / "pictures").iterdir()}
    tight = prebake.stream(chats, tmp_path / "tight", cache_limit=limit, epochs=2, **settings)
    for row, expected in zip(tight, free, strict=True):
        assert (row["input_ids"].tolist(), row["images"]) == (expected["input_ids"].tolist(), expected["images"])
    assert size_of(tmp_path / "tight/images") < limit

    followed = prebake.follow(tmp_path / "free", epochs=2)
    assert [row["images"] for row in followed] == [row["images"] for row in free]
    with pytest.raises(prebake.UsageError, match=r"(?s)cache_limit is 1 MB.*Raise cache_limit"):
        list(prebake.stream(chats, tmp_path / "small", cache_limit="1MB", **settings | {"shuffle_window": None}))


def test_a_stream_notices_a_changed_image(smolvlm, tmp_path):
    records = image_chats(tmp_path, 2)
    chats, image = write_jsonl(tmp_path / "chats.jsonl", records), tmp_path / records[1]["images"][0]
    for seed in (1, 2):
        image.write_bytes(saved(draw(50, 50, seed)))
        [row] = prebake.stream(chats, tmp_path / "cache", tokenizer=smolvlm, workers=1)
        assert row["images"][0].data == image.read_bytes()


def test_the_image_token_in_a_text_source_stays_text_or_is_explained(chats, prepare, tmp_path):
    text = write_jsonl(tmp_path / "text.jsonl", ["An <image> tag."])
    recipe = {"sources": [{"paths": [chats[0]], "limit": 3}, {"paths": [text]}]}
    rows = prepare(recipe).rows()
    assert len(list(prebake.torch.Loader(rows, len(rows)))) == 1
    rows = prepare(recipe | {"special_tokens": "parse"}).rows()
    with pytest.raises(prebake.DataError, match="special_tokens: text"):
        list(prebake.torch.Loader(rows, len(rows)))


def test_a_run_takes_up_images_and_another_processor_is_a_change(chats, prepare, tmp_path):
    text = {"name": "text", "paths": [write_jsonl(tmp_path / "text.jsonl", sentences(9))], "weight": 1}
    both = {"sources": [text, {"name": "seen", "paths": [chats[0]], "limit": 9, "weight": 1}], "seq_len": 300}
    state = prebake.torch.Loader(prepare({"sources": [text], "seq_len": 300}).rows(), 1).state_dict()
    loader = prebake.torch.Loader(prepare(both).rows(), 1)
    loader.load_state_dict(state, allow_changes=True)
    assert {batch.sources[0] for batch in loader} == {"text", "seen"}
    other = prebake.torch.Loader(prepare(both, processor_args={"do_image_splitting": False}).rows(), 1)
    with pytest.raises(prebake.UsageError, match=r'(?s)source "seen".*allow_changes=True'):
        other.load_state_dict(loader.state_dict())
    other.load_state_dict(loader.state_dict(), allow_changes=True)


@pytest.mark.parametrize("edit", ["corrected", "added"])
@pytest.mark.usefixtures("threaded_builders")
def test_other_images_under_the_same_text_are_new_documents(smolvlm, tmp_path, edit):
    def batches(seeds):
        for name, seed in seeds.items():
            (tmp_path / f"{name}.png").write_bytes(saved(draw(50, 50, seed)))
        chats = write_jsonl(tmp_path / "chats.jsonl", [record | {"images": [f"{name}.png"]} for name in seeds])
        data = prebake.prepare(chats, tmp_path / "out", tokenizer=smolvlm, workers=1, packing="none", shuffle=False)
        return prebake.Batches(data.rows(), 1, prefetch=0)

    record = {"messages": [{"role": "user", "content": "<image>Tide?"}, {"role": "assistant", "content": "Out."}]}
    seeds = {number: number for number in range(6)}
    first = batches(seeds)
    first.skip(3)
    second = batches(seeds | {1: 9} if edit == "corrected" else {9: 9} | seeds)
    with pytest.raises(prebake.UsageError, match="not the same"):
        second.load_state_dict(first.state_dict())
    second.load_state_dict(first.state_dict(), allow_changes=True)
    assert [batch.images[0][0].data for batch in second] == [saved(draw(50, 50, seed)) for seed in (9, 3, 4, 5)]
