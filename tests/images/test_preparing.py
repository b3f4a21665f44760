"""Layouts, bad images, and what is stored and built again."""

import base64
import json
import shutil
import subprocess
import sys

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image

import prebake
from prebake import files
from tests.images import families
from tests.images.drawing import draw, saved
from tests.images.families import image_chats, through_processor, trained_text
from tests.support import SMOL, dataset_files, ids_of, run_here, write_jsonl

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("threaded_workers")]

JPEG = saved(draw(90, 30))
BASE64 = base64.b64encode(JPEG).decode()
TEXT, PLACE = {"type": "text", "text": "What is it?"}, {"type": "image"}


def chat(*parts, reply="A gull.", **beside):
    return {"messages": [{"role": "user", "content": list(parts)}, {"role": "assistant", "content": reply}], **beside}


def tagged(question, **beside):
    return {"conversations": [{"from": "human", "value": question}, {"from": "gpt", "value": "A gull."}], **beside}


def expected_ids(folder, *parts, family="smolvlm"):
    record = chat(*parts, reply=[{"type": "text", "text": "A gull."}], images=["a.jpg"])
    return through_processor(families.processor(family), record, folder)["input_ids"][0].tolist()


@pytest.fixture(autouse=True)
def one_image(tmp_path):
    (tmp_path / "a.jpg").write_bytes(JPEG)


@pytest.mark.parametrize(
    "record",
    [
        chat(PLACE, TEXT, images=["a.jpg"]),
        chat(PLACE, TEXT, image="./sub/../a.jpg"),
        chat(PLACE | {"text": None, "index": 0}, TEXT, images=[{"bytes": None, "path": "a.jpg"}]),
        chat(PLACE, TEXT, image=BASE64),
        chat(TEXT, Image=".\\a.jpg"),
        chat(PLACE | {"path": "a.jpg"}, TEXT),
        chat(PLACE | {"image": "a.jpg"}, TEXT, images=["a.jpg"]),
        chat({"type": "image_url", "image_url": {"url": f"data:image/jpeg;base64,{BASE64}", "detail": "low"}}, TEXT),
        chat({"type": "input_image", "image_url": f"data:image/jpeg;base64,{BASE64}"}, TEXT),
        chat(PLACE | {"source": {"type": "base64", "media_type": "image/jpeg", "data": BASE64}}, TEXT),
        {
            "contents": [
                {"role": "user", "parts": [{"inlineData": {"mimeType": "image/jpeg", "data": BASE64}}, TEXT]},
                {"role": "model", "parts": [{"text": "A gull."}]},
            ]
        },
        {"messages": [{"role": "user", "content": "What is it?", "images": [BASE64]}, chat()["messages"][1]]},
        tagged("<image>What is it?", image="a.jpg", id=7),
        chat({"type": "image_url", "value": "a.jpg"}, TEXT),
        chat({"fileData": {"mimeType": "image/jpeg", "fileUri": "a.jpg"}}, TEXT),
        chat({"image": {"format": "jpeg", "source": {"s3Location": {"uri": "a.jpg"}}}}, TEXT),
        {"question": "What is it?", "answer": "A gull.", "image": "a.jpg"},
        {"prompt": chat(PLACE, TEXT)["messages"][:1], "completion": chat()["messages"][1:], "images": ["a.jpg"]},
        {"instruction": "<image>What is it?", "input": "", "output": "A gull.", "images": ["a.jpg"]},
    ],
)
def test_each_layout_gives_the_processors_ids(record, prepare, tmp_path):
    [document] = prepare([record]).documents()
    assert document.input_ids.tolist() == expected_ids(tmp_path, PLACE, TEXT)
    assert trained_text(families.processor("smolvlm"), document) == " A gull.<end_of_utterance>"
    assert [(image.data, image.width, image.height) for image in document.images] == [(JPEG, 90, 30)]


def test_a_caption_is_the_reply_to_its_image(prepare, tmp_path, caplog):
    (table := tmp_path / "captions.csv").write_text("image,caption,url\na.jpg,A gull.,x\n")
    assert ids_of(prepare(table).documents()) == [expected_ids(tmp_path, PLACE)]
    other = [{"photo": "a.jpg", "words": "A gull.", "id": "x"}]
    assert ids_of(prepare(other, text="words", images="photo").documents()) == [expected_ids(tmp_path, PLACE)]
    marked = [{"images": ["a.jpg"], "text": "<__dj__image> A gull. <|__dj__eoc|>"}]
    assert ids_of(prepare(marked).documents()) == [expected_ids(tmp_path, PLACE)]
    assert not prepare(table, text="caption").documents()[0].images
    assert 'pass --images "image"' in caplog.text


def test_bytes_in_parquet_and_images_from_python(prepare, tmp_path, monkeypatch):
    record, ids = tagged("What is it?<image>"), [expected_ids(tmp_path, TEXT, PLACE)]
    pq.write_table(pa.Table.from_pylist([record | {"images": [{"bytes": JPEG, "path": None}]}]), tmp_path / "a.parquet")
    dataset = datasets.Dataset.from_list([record | {"image": str(tmp_path / "a.jpg")}])
    monkeypatch.chdir(tmp_path)
    for given in (
        tmp_path / "a.parquet",
        dataset.cast_column("image", datasets.Image()),
        iter([record | {"image": Image.open("a.jpg")}]),
        iter([record | {"image": JPEG}]),
        iter([record | {"image": "a.jpg"}]),
    ):
        documents = prepare(given).documents()
        assert (ids_of(documents), documents[0].images[0].data) == (ids, JPEG)
    [drawn] = prepare(datasets.Dataset.from_list([record | {"image": draw(90, 30)}])).documents()
    assert drawn.images[0].open().tobytes() == draw(90, 30).tobytes()
    made = prepare([record], transform=lambda one: one | {"image": Image.new("RGB", (90, 30))})
    assert ids_of(made.documents()) == ids


def test_images_in_a_bucket_and_a_dataset_in_a_bucket(s3, prepare, smolvlm, tmp_path):
    files.write(f"{s3}/pictures/a b.jpg", [JPEG])
    record, ids = chat(PLACE, TEXT, image="a b.jpg"), [expected_ids(tmp_path, PLACE, TEXT)]
    assert ids_of(prepare([record], image_folder=f"{s3}/pictures").documents()) == ids
    files.write(f"{s3}/chats/a.jsonl", [json.dumps(record | {"image": "../pictures/a b.jpg"}).encode()])
    for data in (JPEG, saved(draw(90, 30, seed=1))):
        files.write(f"{s3}/pictures/a b.jpg", [data])
        prebake.prepare(f"{s3}/chats/a.jsonl", f"{s3}/out", tokenizer=smolvlm, workers=1, image_folder=s3)
        assert [image.data for image in prebake.open(f"{s3}/out").rows()[0]["images"]] == [data]


def test_the_web_is_asked_only_where_the_recipe_allows(serve, prepare, tmp_path):
    server = serve(tmp_path)
    records = [chat(PLACE | {"url": f"{server.url}/{name}.jpg"}, TEXT) for name in ("a", "gone")]
    with pytest.raises(prebake.DataError, match=r"(?s)line 1.*a\.jpg is an address.*--fetch-images"):
        prepare(records)
    assert not server.requests
    data = prepare(records, fetch_images=True, on_error="skip")
    assert [image.data for document in data.documents() for image in document.images] == [JPEG]
    assert "gone.jpg is missing" in (tmp_path / "out/rejects.jsonl").read_text()


BAD = {
    "gone.jpg is missing": chat(PLACE, TEXT, image="gone.jpg"),
    "cut.jpg is cut short": chat(PLACE, TEXT, image="cut.jpg"),
    "page.jpg is not a JPEG": chat(PLACE, TEXT, image="page.jpg"),
    "empty.jpg is empty": chat(PLACE, TEXT, image="empty.jpg"),
    "record holds is cut short": chat(PLACE, TEXT, image=BASE64[:1000]),
    'have 2, and the record lists 1, "a.jpg"': chat(PLACE, PLACE, TEXT, image="a.jpg"),
    "have 1, and the record lists 2": chat(PLACE, TEXT, images=["a.jpg", "a.jpg"]),
    "have 1, and the record lists 0": tagged("<image>What is it?", messages=tagged("<image>")["conversations"]),
    "a reply holds an image": chat(TEXT, reply=[PLACE], image="a.jpg"),
    '"video" is not supported': chat({"type": "video", "video": "a.mp4"}, TEXT),
    'comes with audio ("audio")': chat(PLACE, TEXT, image="a.jpg", audio="a.wav"),
}


def test_bad_images_are_bad_records_that_name_both_files(prepare, tmp_path):
    for name, data in {"cut": JPEG[:-200], "page": b"<html>", "empty": b""}.items():
        (tmp_path / f"{name}.jpg").write_bytes(data)
    records = [chat(PLACE, TEXT, image="a.jpg"), *BAD.values()]
    with pytest.raises(prebake.DataError, match=r"(?s)chats\.jsonl, line 2.*gone\.jpg is missing.*--image-folder"):
        prepare(records)
    assert len(prepare(records, on_error="skip").documents()) == 1
    rejects = list(map(json.loads, (tmp_path / "out/rejects.jsonl").read_text().splitlines()))
    for line, (reject, cause) in enumerate(zip(rejects, BAD, strict=True), 2):
        assert (reject["line"], reject["file"]) == (line, str(tmp_path / "chats.jsonl"))
        assert cause in reject["reason"]


@pytest.mark.parametrize(
    "records, settings, message",
    [
        (
            [chat(PLACE, TEXT, image="a.jpg")],
            {"tokenizer": SMOL},
            "vision model.*tokenizer",
        ),
        ([chat(TEXT)], {"tokenizer": SMOL, "processor_args": {"max_pixels": 9}}, "has no image processor"),
        ([chat(PLACE, TEXT, image="a.jpg")], {"processor_args": {"sizes": 9}}, '"sizes". Did you mean'),
        ([{"prompt": "A", "chosen": "b", "rejected": "c", "image": "a.jpg"}], {}, "preference data with images"),
        ([chat(PLACE, TEXT, image="a.jpg")], {"packing": "concat"}, "also inside an image"),
    ],
)
def test_refusals(records, settings, message, prepare):
    with pytest.raises(prebake.PrebakeError, match=message):
        prepare(records, **settings)


def test_every_mode_gives_the_processors_pixels(prepare, tmp_path):
    modes = {"L": "JPEG", "CMYK": "JPEG", "P": "GIF", "RGBA": "PNG", "LA": "PNG", "1": "PNG"}
    for mode, form in modes.items():
        (tmp_path / mode).write_bytes(saved(draw(90, 30, mode=mode), form))
    rows = prepare([chat(PLACE, TEXT, image=mode) for mode in modes]).rows(packing="none", shuffle=False)
    for row, mode in zip(rows, modes, strict=True):
        expected = families.processor("smolvlm")(images=[Image.open(tmp_path / mode)], return_tensors="pt")
        assert torch.equal(prebake.torch.Collator(rows)([row])["pixel_values"], expected["pixel_values"])


@pytest.mark.parametrize("family", ["smolvlm", "gemma3", "qwen3"])
@pytest.mark.parametrize("train_on", ["everything", "each_reply"])
def test_no_image_token_is_ever_a_label(family, train_on, prepare, tmp_path):
    records = image_chats(tmp_path, 6)
    documents = prepare(records, tokenizer=families.processor(family), train_on=train_on).documents()
    whole = [through_processor(families.processor(family), one, tmp_path)["input_ids"][0].tolist() for one in records]
    assert [ids for ids in ids_of(documents) if ids in whole] == whole
    assert len(documents) == (6 if train_on == "everything" else 9)
    for document in documents:
        tokens = families.processor(family).tokenizer.convert_ids_to_tokens(document.input_ids[document.loss_mask])
        assert not [token for token in tokens if "image" in token or "<row" in token]
        assert train_on != "everything" or (document.loss_mask[1] and document.loss_mask[-1])


def test_a_spelled_placeholder_can_stay_text(prepare, tmp_path):
    record = chat(PLACE, {"type": "text", "text": "Is <image> SVG?"}, image="a.jpg")
    [document] = prepare([record], special_tokens="text").documents()
    assert r"⟩Is \u003cimage> SVG?<end" in str(document)
    image = families.processor("smolvlm").image_token_id
    assert document.input_ids.tolist().count(image) == expected_ids(tmp_path, PLACE).count(image)


def test_a_template_that_takes_only_text_gets_the_placeholder(prepare, tmp_path):
    template = "{% for m in messages %}{{ m.role + ': ' + m.content + '<end_of_utterance>' }}{% endfor %}"
    [document] = prepare([chat(TEXT, PLACE, image="a.jpg")], chat_template=template).documents()
    text = "user: What is it?<image><end_of_utterance>assistant: A gull.<end_of_utterance>"
    assert [document.input_ids.tolist()] == families.processor("smolvlm")(text=text, images=draw(90, 30))["input_ids"]


def test_images_are_found_behind_many_chats_of_text(prepare):
    records = [chat({"type": "text", "text": f"Log {n}"}) for n in range(300)] + [chat(PLACE, TEXT, image="a.jpg")]
    info = prepare(records, unit_size="4kB").info()
    assert (info["documents"], info["images"]) == (301, 1)


def test_each_image_is_stored_once_and_the_dataset_stands_alone(prepare, tmp_path):
    shutil.copy(tmp_path / "a.jpg", tmp_path / "copy.jpg")
    records = [chat(PLACE, TEXT, reply=f"No. {n}", image=["a.jpg", "copy.jpg", BASE64][n % 3]) for n in range(12)]
    prepare(records, unit_size="64kB")
    assert len(list((tmp_path / "out/shards").iterdir())) > 3
    assert [path.read_bytes() for path in (tmp_path / "out/images").glob("*/*")] == [JPEG]
    shutil.copytree(tmp_path / "out", tmp_path / "moved", ignore=shutil.ignore_patterns(".prebake"))
    for name in ("a.jpg", "copy.jpg"):
        (tmp_path / name).unlink()
    assert [image.data for row in prebake.open(tmp_path / "moved").rows() for image in row["images"]] == [JPEG] * 12


def test_the_bytes_do_not_depend_on_the_folder(smolvlm, tmp_path):
    for name in ("one", "two"):
        chats = write_jsonl(
            tmp_path / name / "chats.jsonl", [*image_chats(tmp_path / name, 6), BAD["gone.jpg is missing"]]
        )
        prebake.prepare(chats, tmp_path / name / "out", tokenizer=smolvlm, workers=1, on_error="skip")
    one, two = (dataset_files(tmp_path / name / "out/shards") for name in ("one", "two"))
    assert one == two


def test_a_changed_image_is_noticed_and_only_its_shard_is_built(smolvlm, tmp_path):
    records = image_chats(tmp_path, 20)
    chats, out, image = (
        write_jsonl(tmp_path / "chats.jsonl", records),
        tmp_path / "out",
        tmp_path / records[1]["images"][0],
    )

    def prepared():
        data = prebake.prepare(chats, out, tokenizer=smolvlm, workers=1, unit_size="64kB", on_error="skip")
        return data, {path.name for path in (out / "shards").iterdir()}

    first, shards = prepared()
    state, original = prebake.torch.Loader(first.rows(), 1).state_dict(), image.read_bytes()
    others = saved(draw(*Image.open(image).size, seed=99), exif=Image.open(image).getexif())
    image.write_bytes(others)
    second, more = prepared()
    assert len(shards) > 5
    assert len(more - shards) == 1
    assert ids_of(second.documents()) == ids_of(first.documents())
    assert (first.documents()[1].images[0].data, second.documents()[1].images[0].data) == (original, others)
    with pytest.raises(prebake.UsageError, match="allow_changes"):
        prebake.torch.Loader(second.rows(), 1).load_state_dict(state)
    for _ in range(2):
        image.unlink()
        assert len(prepared()[0].documents()) == 19
        image.write_bytes(original)
        assert prepared()[0].documents()[1].images[0].data == original

    assert run_here("clean", out, "--old-versions").returncode == 0
    assert others not in dataset_files(out / "images").values()
    image.write_bytes(others)
    assert prepared()[0].documents()[1].images[0].data == others


def test_a_damaged_image_reaches_no_row_and_is_built_again(prepare, tmp_path):
    chats = write_jsonl(tmp_path / "chats.jsonl", [chat(PLACE, TEXT, image="a.jpg")])
    data, [stored] = prepare(chats), (tmp_path / "out/images").glob("*/*")
    assert run_here("verify", tmp_path / "out", "--retokenize").returncode == 0
    stored.write_bytes(JPEG[:-1] + b"\0")
    with pytest.raises(prebake.StorageError, match="is damaged"):
        data.rows()[0]
    assert f"{stored.name} is damaged" in run_here("verify", tmp_path / "out").stderr
    stored.unlink()
    assert prepare(chats).rows()[0]["images"][0].data == JPEG


def test_chats_are_copies_only_with_the_same_images(prepare, tmp_path):
    (tmp_path / "b.jpg").write_bytes(saved(draw(90, 30, seed=1)))
    long = "".join(f"Tide {n} turns at harbour {n + 10}, where {n + 20} gulls rest. " for n in range(8))
    cases = [("a", long), ("b", long), ("a", "Another question, whose words share nothing."), ("a", long)]
    cases.append(("a", long.replace("Tide 4", "Tide salt 4")))
    # Before a short reply, one more word could be the whole question.
    records = [chat(PLACE, {"type": "text", "text": text}, reply=long, image=f"{name}.jpg") for name, text in cases]
    assert prepare(records).info()["sources"]["data"]["duplicates"] == 1
    for dedupe, kept in (("exact", [1, 2, 3, 5]), ("near", [1, 2, 3])):
        assert [document.origin.line for document in prepare(records, dedupe=dedupe).documents()] == kept


def test_images_are_lent_and_mix_with_text(prepare, smolvlm, tmp_path):
    prepare([chat(PLACE, TEXT, image="a.jpg")], "lender")
    text = write_jsonl(tmp_path / "text.jsonl", ["A page of plain text."])
    sources = [
        {"name": "seen", "prepared": tmp_path / "lender", "weight": 1},
        {"name": "web", "paths": [text], "weight": 1},
    ]
    data = prepare({"sources": sources})
    found = {row.source: [image.data for image in row["images"]] for row in data.rows(num_rows=8)}
    assert found == {"seen": [JPEG], "web": []}
    assert not (tmp_path / "out/images").exists()
    assert run_here("verify", tmp_path / "out").returncode == 0
    assert "has images" in run_here("export", tmp_path / "out", "--to", "parquet", "-o", tmp_path / "exported").stderr
    with pytest.raises(prebake.UsageError, match="another processor"):
        prepare({"sources": sources}, processor_args={"do_image_splitting": False})


def test_show_info_and_the_report_name_each_image(prepare, tmp_path):
    data, ids = prepare([chat(TEXT, PLACE, image="a.jpg")]), expected_ids(tmp_path, TEXT, PLACE)
    around = np.flatnonzero(np.array(ids) == families.processor("smolvlm").fake_image_token_id)
    tokens = around[-1] - around[0] + 1
    assert (data.info()["images"], data.info()["image_tokens"]) == (1, tokens)
    for arguments in ((), ("--row", 0)):
        assert f"What is it?⟨image 90×30, {tokens} tokens⟩<end" in run_here("show", tmp_path / "out", *arguments).stdout
    assert f"1 ({tokens / len(ids):.1%} of the tokens" in run_here("info", tmp_path / "out").stdout
    assert run_here("report", tmp_path / "out", "-o", tmp_path / "page.html").returncode == 0
    page = (tmp_path / "page.html").read_text()
    assert page.count('<img src="data:image/webp') == 1
    assert "of its tokens are images" in page


def test_text_alone_imports_neither_transformers_nor_pillow(smolvlm, tmp_path):
    (tmp_path / "PIL.py").write_text("raise SystemExit('Pillow was imported')")
    (tmp_path / "transformers.py").write_text("raise SystemExit('transformers was imported')")
    write_jsonl(tmp_path / "chats.jsonl", [chat(TEXT, images=[])])
    code = f"import prebake; print(sorted(prebake.prepare('chats.jsonl', 'out', tokenizer={smolvlm!r}).rows()[0]))"
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout == "['input_ids', 'labels', 'position_ids', 'seq_lengths']\n", done.stderr


@pytest.mark.parametrize("family", families.FAMILIES)
def test_a_worker_imports_no_torch(tmp_path, family):
    (tmp_path / "torch.py").write_text("raise SystemExit('torch was imported')")
    write_jsonl(tmp_path / "chats.jsonl", [chat(PLACE, TEXT, images=["a.jpg"])])
    (tmp_path / "model").mkdir()
    families.save_processor(family, tmp_path / "model")
    code = "import prebake; prebake.prepare('chats.jsonl', 'out', tokenizer='./model')"
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True)
    assert not done.returncode, done.stderr
    assert prebake.open(tmp_path / "out").rows()[0]["input_ids"].tolist() == expected_ids(
        tmp_path, PLACE, TEXT, family=family
    )


@pytest.mark.parametrize("path", ["../a.jpg", "{}/a.jpg", "file://{}/a.jpg", "link.jpg", "up/a.jpg"])
def test_a_path_that_leaves_the_folder_of_the_data_needs_image_folder(prepare, tmp_path, path):
    (folder := tmp_path / "chats").mkdir()
    (folder / "link.jpg").symlink_to(tmp_path / "a.jpg")
    (folder / "up").symlink_to(tmp_path)
    chats = write_jsonl(folder / "a.jsonl", [chat(PLACE, TEXT, image=path.format(tmp_path))])
    for settings in ({}, {"image_folder": folder}):
        with pytest.raises(prebake.DataError, match=r"(?s)line 1.*outside the data's folder.*--image-folder"):
            prepare(chats, **settings)
    assert not list((tmp_path / "out").glob("images/*/*"))
    path = path if path.startswith(("..", "{", "file")) else f"chats/{path}"
    chats = write_jsonl(folder / "a.jsonl", [chat(PLACE, TEXT, image=path.format(tmp_path))])
    assert [image.data for image in prepare(chats, image_folder=tmp_path).rows()[0]["images"]] == [JPEG]


def test_a_snapshot_of_links_as_in_the_hubs_cache_needs_no_flag(prepare, tmp_path):
    (snapshot := tmp_path / "snapshot").mkdir()
    (snapshot / "a.jsonl").symlink_to(write_jsonl(tmp_path / "blob", [chat(PLACE, TEXT, image="b.jpg")]))
    (snapshot / "b.jpg").symlink_to(tmp_path / "a.jpg")
    assert [image.data for image in prepare(snapshot / "a.jsonl").rows()[0]["images"]] == [JPEG]


def test_half_a_character_in_a_path_is_a_bad_record(prepare, tmp_path):
    (tmp_path / "d.jsonl").write_text(json.dumps(chat(PLACE, TEXT, image="a\ud83d.jpg")) + "\n")
    with pytest.raises(prebake.DataError, match=r"line 1.*the image"):
        prepare(tmp_path / "d.jsonl")
