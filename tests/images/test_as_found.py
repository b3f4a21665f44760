"""Models' files, datasets and mistakes as people bring them."""

import base64
import json
import re

import pytest
from transformers import AutoTokenizer

import prebake
from tests.images import families
from tests.support import ids_of, run_here, write_jsonl

pytestmark = pytest.mark.usefixtures("threaded_workers")

TEXT_TEMPLATE = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' + m.content + '<|im_end|>\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)
PICTURE = families.saved(families.draw(150, 100))


@pytest.fixture
def qwen(tmp_path):
    return families.save_processor("qwen2.5", tmp_path / "qwen")


def ids(data):
    return ids_of(data.documents())


def test_one_process_prepares_with_one_processor_after_another(tmp_path, qwen):
    prebake.prepare([{"text": "no image"}], tmp_path / "text", tokenizer=qwen)
    real = families.processor("qwen2.5").image_processor
    for pixels in (80 * 80, 48 * 48):
        records = [{"image": PICTURE, "caption": "shapes"}]
        data = prebake.prepare(records, tmp_path / "out", tokenizer=qwen, processor_args={"max_pixels": pixels})
        [image] = data.documents()[0].images
        grid = real(image.open(), size={"shortest_edge": 32 * 32, "longest_edge": pixels}, return_tensors="np")[
            "image_grid_thw"
        ]
        assert image.stop - image.start == grid.prod() // 4


def test_images_use_the_processors_template_and_text_the_tokenizers(tmp_path, qwen):
    real, folder = families.processor("qwen2.5"), tmp_path / "qwen"
    (folder / "chat_template.jinja").unlink()
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": real.chat_template}))
    config = json.loads((folder / "tokenizer_config.json").read_text())
    (folder / "tokenizer_config.json").write_text(json.dumps(config | {"chat_template": TEXT_TEMPLATE}))
    records = families.image_chats(tmp_path, 3)

    data = prebake.prepare(records, tmp_path / "out", tokenizer=qwen, image_folder=tmp_path)
    assert ids(data) == [families.through_processor(real, one, tmp_path)["input_ids"][0].tolist() for one in records]
    data.save_tokenizer(tmp_path / "saved")
    assert (tmp_path / "saved/chat_template.jinja").read_text() == real.chat_template
    assert "chat_template" not in json.loads((tmp_path / "saved/processor_config.json").read_text())

    chat = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    text = prebake.prepare([{"messages": chat}], tmp_path / "text", tokenizer=qwen)
    assert ids(text) == [AutoTokenizer.from_pretrained(qwen).apply_chat_template(chat, return_dict=False)]


def test_a_template_for_text_still_puts_an_image_between_qwens_tokens(tmp_path, qwen):
    records = [{"image": PICTURE, "caption": "shapes"}]
    [document] = prebake.prepare(records, tmp_path / "out", tokenizer=qwen, chat_template=TEXT_TEMPLATE).documents()
    real = families.processor("qwen2.5")
    text = "<|im_start|>user\n<|vision_start|><|image_pad|><|vision_end|><|im_end|>\n"
    text += "<|im_start|>assistant\nshapes<|im_end|>\n"
    assert document.input_ids.tolist() == real(text=text, images=document.images[0].open())["input_ids"][0]
    assert families.trained_text(real, document) == "shapes<|im_end|>"


def test_the_cauldrons_exchanges_are_a_chat(tmp_path, qwen):
    said = [("Which shapes?", "Round ones."), ("How many?", "Six.")]
    texts = [{"user": question, "assistant": reply, "source": "drawn"} for question, reply in said]
    chat = [{"role": role, "content": exchange[role]} for exchange in texts for role in ("user", "assistant")]
    cauldron = prebake.prepare([{"images": [PICTURE], "texts": texts}], tmp_path / "a", tokenizer=qwen)
    usual = prebake.prepare([{"images": [PICTURE], "messages": chat}], tmp_path / "b", tokenizer=qwen)
    assert ids(cauldron) == ids(usual) and len(cauldron.documents()[0].images) == 1


@pytest.mark.parametrize(("column", "value"), [("scan", "a.JPG"), ("jpg", {"bytes": PICTURE, "path": None})])
def test_images_in_a_column_of_another_name_are_refused(tmp_path, qwen, monkeypatch, column, value):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.JPG").write_bytes(PICTURE)
    records = [{column: value, "text": "shapes"}]
    for named in (None, "misspelled"):
        with pytest.raises(prebake.UsageError, match=f"--images {column}.*--ignore {column}"):
            prebake.prepare(records, "out", tokenizer=qwen, images=named)
    assert prebake.prepare(records, "out", tokenizer=qwen, images=column).documents()[0].images[0].data == PICTURE
    assert not prebake.prepare(records, "out", tokenizer=qwen, ignore=column).documents()[0].images


def test_an_image_folders_metadata_is_trained_with_its_images(tmp_path, qwen):
    (tmp_path / "a.jpg").write_bytes(PICTURE)
    path = write_jsonl(tmp_path / "metadata.jsonl", [{"file_name": "a.jpg", "text": "shapes"}])
    assert prebake.prepare(path, tmp_path / "out", tokenizer=qwen).documents()[0].images[0].data == PICTURE


def test_images_listed_under_their_placeholders_stand_where_those_do(tmp_path, qwen):
    other = families.saved(families.draw(60, 60))
    record = {"image": {"<image_00>": PICTURE, "<image_01>": other}, "question": "<image_01> or <image_00>?"}
    named = prebake.prepare([record | {"answer": "Both."}], tmp_path / "a", tokenizer=qwen)
    usual = {"images": [other, PICTURE], "question": "<image> or <image>?", "answer": "Both."}
    assert ids(named) == ids(prebake.prepare([usual], tmp_path / "b", tokenizer=qwen))
    assert [image.data for image in named.documents()[0].images] == [other, PICTURE]


def test_an_image_as_the_input_and_bad_json_get_fitting_advice(tmp_path, qwen):
    (tmp_path / "a.jpg").write_bytes(PICTURE)
    with pytest.raises(prebake.DataError, match="is an image"):
        prebake.prepare(tmp_path / "a.jpg", tmp_path / "out", tokenizer=qwen)
    assert "max_pixels" in run_here("show", "a.jpg", "--processor-args", "{size:1}").stderr


def test_odd_names_of_images_work_or_are_bad_records(tmp_path, qwen):
    (tmp_path / "a.jpg").write_bytes(PICTURE)
    bitmap = families.saved(families.draw(60, 60), "BMP")
    names = [f"file://{tmp_path}/a.jpg", base64.b64encode(bitmap).decode(), "a.jpg/b.jpg", "long" * 100]
    records = [{"image": name, "caption": "shapes"} for name in names]
    data = prebake.prepare(records, tmp_path / "out", tokenizer=qwen, image_folder=tmp_path, on_error="skip")
    assert [document.images[0].data for document in data.documents()] == [PICTURE, bitmap]
    assert (tmp_path / "out/rejects.jsonl").read_text().count("is missing") == 2


@pytest.mark.parametrize("wrong", [{"do_resize": "false"}, {"size": {"longest_edge": "96"}}])
def test_a_processors_setting_of_the_wrong_type_is_refused(tmp_path, wrong):
    model, records = families.save_processor("smolvlm", tmp_path / "model"), [{"image": PICTURE, "caption": "shapes"}]
    with pytest.raises(prebake.UsageError, match="processor_args"):
        prebake.prepare(records, tmp_path / "out", tokenizer=model, processor_args=wrong)


@pytest.mark.parametrize(
    ("record", "left_out"),
    [
        ({"question": "Which?", "choices": ["round", "square"], "answer": "A"}, "choices"),
        ({"question": "Which?", "text": "round"}, "question"),
        ({"question": "Which?", "answer": "This.", "image_2": "b.png"}, "image_2"),
        ({"question": "<|image_1|> Which?", "answer": "This."}, "<|image_1|>"),
        ({"question": "Where?", "answer": "At <bbox>."}, "<bbox>"),
    ],
)
def test_an_unused_part_or_an_unknown_placeholder_is_refused(tmp_path, qwen, record, left_out):
    records = [{"image": PICTURE, **record}]
    with pytest.raises(prebake.DataError, match=f"--ignore '?{re.escape(left_out)}"):
        prebake.prepare(records, tmp_path / "out", tokenizer=qwen)
    data = prebake.prepare(records, tmp_path / "out", tokenizer=qwen, ignore=left_out)
    assert "set processor_args" in str(data.info(seq_len=8)["warnings"])


def test_a_header_that_was_taken_for_a_title_points_to_the_delimiter(tmp_path, qwen):
    rows = [f"{n}.jpg;round, and red\n" for n in range(3)] + ["3.jpg;round, red; and small\n"]
    (tmp_path / "a.csv").write_text("image;caption\n" + "".join(rows))
    with pytest.raises(prebake.DataError, match="pass --delimiter ';'"):
        prebake.prepare(tmp_path / "a.csv", tmp_path / "out", tokenizer=qwen)


def test_paths_between_img_tags_are_refused(tmp_path, qwen):
    def prepared(question, **settings):
        messages = [{"role": "user", "content": question}, {"role": "assistant", "content": "Shapes."}]
        return str(
            prebake.prepare([{"messages": messages}], tmp_path / "out", tokenizer=qwen, **settings).documents()[0]
        )

    with pytest.raises(prebake.DataError, match="--ignore '<img>'"):
        prepared(question := "Picture 1: <img>photos/a.jpg</img>\nWhat is this?")
    assert question in prepared(question, ignore="<img>")
    assert "<img src" in prepared('What does <img src="a.jpg"> do?')
