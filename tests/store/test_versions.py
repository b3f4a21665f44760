"""What `prepare` replaces stays readable until `clean`."""

import json

import pytest

import prebake
from tests.support import GPT2, dataset_files, gpt2_ids, ids_of, sentences, status_of, write_jsonl

pytestmark = pytest.mark.usefixtures("threaded_workers")

TEXTS = [sentences(20, seed) for seed in range(3)]


def test_replaced_versions_open_until_they_are_cleaned(tmp_path, capsys):
    out, versions = tmp_path / "out", []
    for texts in TEXTS:
        data = prebake.prepare(write_jsonl(tmp_path / "d.jsonl", texts), out, tokenizer=GPT2, workers=1)
        versions.append(data.version)
    assert versions[-1] == prebake.open(out).version == json.loads((out / "manifest.json").read_text())["checksum"]
    assert f"kept for 2 earlier versions; see prebake clean {out} --old-versions --dry-run" in capsys.readouterr().err
    for version, texts in zip(versions, TEXTS, strict=True):
        opened = prebake.open(out, version=version)
        assert (opened.version, ids_of(opened.documents())) == (version, gpt2_ids(texts))

    before = dataset_files(out)
    (leftover := out / "shards" / f"{'0' * 32}.safetensors").write_bytes(b"of a run that was killed")
    assert status_of("clean", out) == 0
    assert "Unused files removed: " in capsys.readouterr().out
    assert not leftover.exists()
    assert dataset_files(out) == before
    assert status_of("clean", out, "--keep", "0123456789abcdef") == 1
    assert status_of("clean", out, "--keep", versions[0], "--dry-run") == 0
    listed = capsys.readouterr().out
    assert dataset_files(out) == before
    assert f"Versions to remove: {versions[1]}." in listed

    assert status_of("clean", out, "--keep", versions[0]) == 0
    removed = before.keys() - dataset_files(out).keys()
    assert {f"{out}/{path}" for path in removed} == {
        line for line in listed.splitlines()[:-2] if "/.prebake/" not in line
    }
    assert ids_of(prebake.open(out, version=versions[0]).documents()) == gpt2_ids(TEXTS[0])
    for wrong in (versions[1], "../manifest", 3):
        with pytest.raises(prebake.StorageError, match=f"(?s)has no version.*{versions[2]}, {versions[0]}"):
            prebake.open(out, version=wrong)
