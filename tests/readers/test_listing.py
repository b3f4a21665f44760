import os

import pytest

from prebake import DataError, readers
from tests.readers.reading import put, source_of


def listed(root, *paths, **settings):
    found = readers.list_files(source_of(*(root / path for path in paths), **settings))
    return [os.path.relpath(file.url, root) for file in found]


def make(root, *names):
    for name in names:
        put(root / name, "{}")


CLUTTER = [
    *(".DS_Store", "._a.jsonl", ".ipynb_checkpoints/a.jsonl", "__MACOSX/a.jsonl", "README.md", "LICENSE", "readme.txt"),
    *("a.jsonl.lock", "a.jsonl~", "a.jsonl.bak", "~$a.csv", "_SUCCESS", "dataset_info.json", "recipe.yaml", "fix.py"),
    *("out/.prebake/x", "out/rejects.jsonl", "copy/manifest.json", "copy/shards/x", "copy/tokenizer/tokenizer.json"),
]


@pytest.mark.parametrize("path", ["data", "data/*", "data/**", "data/**/*", "dat?"])
def test_clutter_is_ignored_without_a_word(tmp_path, caplog, path):
    data = ["a.jsonl", "license_plates.csv", "sub/b.JSONL.gz"]
    make(tmp_path / "data", *data, *CLUTTER)
    assert listed(tmp_path, path) == [f"data/{name}" for name in data]
    assert not caplog.text


def test_a_glob_does_not_enter_a_prepared_dataset(tmp_path):
    make(tmp_path, "a.jsonl", *CLUTTER)
    assert listed(tmp_path, "**/*.jsonl") == ["a.jsonl"]


def test_a_text_file_is_not_clutter_for_beginning_like_it(tmp_path):
    make(tmp_path, "LICENSE-MIT.txt", "notice_0001.txt", "readme_of_a_ship.txt", "README.zh-CN.md")
    assert listed(tmp_path, "*.txt") == ["notice_0001.txt", "readme_of_a_ship.txt"]


def test_ignored_files_that_may_be_data_are_told_of(tmp_path, caplog):
    make(tmp_path, "a.jsonl", "more.xlsx", "notes.md")
    assert listed(tmp_path, ".") == ["a.jsonl"]
    assert "more.xlsx, notes.md" in caplog.text


def test_files_without_a_known_extension_need_a_format(tmp_path):
    make(tmp_path, "wiki_00", "wiki_01", "README")
    with pytest.raises(DataError, match=r"(?s)wiki_00, wiki_01.*--format"):
        listed(tmp_path, ".")
    assert listed(tmp_path, ".", format="text") == ["wiki_00", "wiki_01"]


def test_paths_keep_their_order_and_each_file_comes_once(tmp_path):
    make(tmp_path, "a.jsonl", "b.jsonl", "README.md")
    (tmp_path / "link.jsonl").symlink_to("a.jsonl")
    assert listed(tmp_path, "b.jsonl", "*.jsonl", ".", "README.md") == ["b.jsonl", "a.jsonl", "README.md"]


def test_a_literal_name_wins_over_the_pattern(tmp_path):
    make(tmp_path, "a[1].jsonl", "a1.jsonl", "run [2]/b é#?.jsonl")
    assert listed(tmp_path, "a[1].jsonl") == ["a[1].jsonl"]
    assert listed(tmp_path, "a[12].jsonl") == ["a1.jsonl"]
    assert listed(tmp_path, "run [2]/*.jsonl") == ["run [2]/b é#?.jsonl"]


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("gone.jsonl", "gone.jsonl: no such file"),
        ("parts/*.jsonl", r"parts/\*.jsonl: no data file matches"),
        ("empty", "empty: .*no data"),
        ("out", "out: .*prepared dataset"),
        ("links", "a.jsonl: this link leads nowhere"),
        ("links/*", "a.jsonl: this link leads nowhere"),
        ("pipe.jsonl", "pipe.jsonl: this is a pipe"),
    ],
)
def test_what_cannot_be_read_is_named(tmp_path, path, message):
    make(tmp_path, "empty/README.md", "out/.prebake/x", "links/b.jsonl")
    (tmp_path / "links/a.jsonl").symlink_to("nowhere")
    os.mkfifo(tmp_path / "pipe.jsonl")
    with pytest.raises(DataError, match=message):
        listed(tmp_path, path)


def test_text_is_every_file_that_may_hold_some_but_for_the_recipe_and_its_transform(tmp_path, caplog):
    code = ["a.py", "ci.yaml", "guide.md", "src/b.rs"]
    make(tmp_path, *code, "fix.py", "logo.png", "package.json")
    put(tmp_path / "recipe.yaml", "tokenizer: gpt2\nsources:\n  - {paths: [.], format: text}\n")
    assert listed(tmp_path, ".", format="text", transform="fix.py:fix") == code
    assert "logo.png, package.json" in caplog.text


def test_markdown_is_text_like_any_other(tmp_path, caplog):
    make(tmp_path, "a.md", "b.rst", "c.txt", "robots.txt")
    assert listed(tmp_path, ".") == ["a.md", "b.rst", "c.txt"]
    assert not caplog.text


@pytest.mark.parametrize("ending", [".md", ".py", ""])
def test_a_stray_file_does_not_displace_the_data(tmp_path, ending):
    make(tmp_path, "config.json", *(pages := [f"page{number}{ending}" for number in range(9)]))
    with pytest.raises(DataError, match=r"(?s)choose config.json .* page0.*--format json\."):
        listed(tmp_path, ".")
    assert listed(tmp_path, ".", format="text") == pages
    assert "config.json" in listed(tmp_path, ".", format="json")


def test_images_do_not_outweigh_the_file_that_names_them_but_archives_do(tmp_path):
    make(tmp_path, "metadata.jsonl", *(f"{number}.png" for number in range(9)))
    assert listed(tmp_path, ".") == ["metadata.jsonl"]
    make(tmp_path, *(f"{number}.tar" for number in range(9)))
    with pytest.raises(DataError, match="unpack or convert"):
        listed(tmp_path, ".")
