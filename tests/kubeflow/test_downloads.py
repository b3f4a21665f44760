"""Which files the stock initializers would download."""

from fnmatch import fnmatch

import pytest
from huggingface_hub.utils import filter_repo_objects
from hypothesis import given
from hypothesis import strategies as st

from prebake.kubeflow.downloads import ignore_all_but
from tests.kubeflow.cluster import IMAGES, by_kind, jobs_of, variables_of
from tests.support import GPT2, status_of

REPOSITORY = ["README.md", "data/2013/0.parquet", "images/a.png", "math.bin", "math.idx", "train.jsonl"]
REPOSITORY += ["sample/10BT/0.parquet", "sample/10BT-old/0.parquet", "sample/100BT/0.parquet", "train.jsonl.bak"]
BUCKET = ["web/a/0.jsonl", "web/b/0.jsonl", "web-old/a/0.jsonl", "v1.2/0.jsonl", "v1.20/0.jsonl", "x.jsonl", "x.jsonl2"]


def downloaded(capsys, uri, *arguments):
    job = ["--name", "demo", *IMAGES, "--tokenizer", GPT2, "--script", "/a.py", "--dataset-uri", uri]
    assert status_of("kubeflow", *job, *arguments) == 0
    variables = variables_of(jobs_of(by_kind(capsys.readouterr().out))["dataset-initializer"])
    ignored = [pattern.strip() for pattern in variables.get("IGNORE_PATTERNS", "").split(",") if pattern.strip()]
    if uri.startswith("hf://"):
        return list(filter_repo_objects(REPOSITORY, ignore_patterns=ignored or None))
    prefix = variables["STORAGE_URI"].removeprefix("s3://b").lstrip("/")
    return [key for key in BUCKET if key.startswith(prefix) and not any(fnmatch(key, p) for p in ignored)]


@pytest.mark.parametrize(
    ("uri", "arguments", "expected"),
    [
        ("hf://a/b", ["sample/10BT"], ["sample/10BT/0.parquet"]),
        ("hf://a/b", ["data/*/*.parquet", "train.jsonl"], ["data/2013/0.parquet", "train.jsonl"]),
        ("hf://a/b", ["train.jsonl", "--download", "images"], ["images/a.png", "train.jsonl"]),
        ("hf://a/b", ["math.idx"], ["math.bin", "math.idx"]),
        ("hf://a/b", ["train.jsonl", "--download", "."], REPOSITORY),
        ("hf://a/b", ["**/*.parquet"], REPOSITORY),
        ("s3://b/web", ["."], ["web/a/0.jsonl", "web/b/0.jsonl"]),
        ("s3://b/web/", ["a"], ["web/a/0.jsonl"]),
        ("s3://b/v1.2", ["*.jsonl"], ["v1.2/0.jsonl"]),
        ("s3://b/x.jsonl", ["x.jsonl"], ["x.jsonl"]),
        ("s3://b", ["web/b"], ["web/b/0.jsonl"]),
    ],
)
def test_only_what_the_recipe_reads_is_downloaded(capsys, uri, arguments, expected):
    assert downloaded(capsys, uri, *arguments) == expected


NAMES = st.text("az-+./", max_size=4)


@given(st.lists(NAMES, min_size=1, max_size=5), NAMES)
def test_the_patterns_match_what_shares_no_start_with_a_prefix(prefixes, path):
    related = any(path.startswith(prefix) or prefix.startswith(path) for prefix in prefixes)
    assert any(fnmatch(path, pattern) for pattern in ignore_all_but(prefixes)) != related


def test_thousands_of_paths_give_few_patterns_and_lose_no_file():
    paths = [f"data/train-{number:05}-of-03000.parquet" for number in range(3000)]
    patterns = ignore_all_but(paths)
    assert len(",".join(patterns)) <= 8000
    assert list(filter_repo_objects([*paths[::297], "data/test-0.parquet"], ignore_patterns=patterns)) == paths[::297]
