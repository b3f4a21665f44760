import gzip
import json

import pytest

import prebake
from tests.support import GPT2, gpt2_ids, ids_of, run, run_here, sentences

pytestmark = pytest.mark.usefixtures("threaded_workers")

TEXTS = sentences(900)
BAD = {500: '{"text": "cut', 801: '{"body": "elsewhere"}'}


@pytest.fixture(params=["d.jsonl", "d.jsonl.gz"])
def faulty(tmp_path, request):
    text = "".join(BAD.get(number, json.dumps({"text": text})) + "\n" for number, text in enumerate(TEXTS, 1)).encode()
    (tmp_path / request.param).write_bytes(gzip.compress(text) if request.param.endswith("gz") else text)
    return request.param


def test_a_bad_record_stops_the_run_and_skip_goes_on_from_there(tmp_path, faulty):
    command = ("prepare", faulty, "-o", "out", "--tokenizer", GPT2, "--unit-size", "10kB")
    stopped = run(*command, cwd=tmp_path)
    assert stopped.returncode == 1
    assert f"{faulty}, line 500:" in stopped.stderr
    assert "--on-error skip" in stopped.stderr
    assert "Traceback" not in stopped.stderr
    kept = len(list((tmp_path / "out/shards").glob("*.safetensors")))
    assert kept > 3
    with pytest.raises(prebake.StorageError, match="not finished"):
        prebake.open(tmp_path / "out")

    result = json.loads(run_here(*command, "--on-error", "skip", "--json", cwd=tmp_path).stdout)
    assert result["shards_reused"] == kept
    assert result["sources"]["data"]["skips"] == {"bad record": 2}
    rejects = [json.loads(line) for line in (tmp_path / "out/rejects.jsonl").read_text().splitlines()]
    assert [(reject["file"], reject["line"]) for reject in rejects] == [(str(tmp_path / faulty), n) for n in BAD]
    assert "body" in rejects[1]["reason"]
    good = [text for number, text in enumerate(TEXTS, 1) if number not in BAD]
    assert ids_of(prebake.open(tmp_path / "out").documents()) == gpt2_ids(good)

    # Shards that set records aside do not let a strict run pass.
    assert f"{faulty}, line 500:" in run_here(*command, cwd=tmp_path).stderr


def test_the_list_of_rejects_goes_when_they_are_corrected(tmp_path):
    path = tmp_path / "d.jsonl"
    path.write_text('{"text": "one"}\nnonsense\n')
    prebake.prepare(path, tmp_path / "out", tokenizer=GPT2, on_error="skip")
    assert (tmp_path / "out/rejects.jsonl").exists()
    path.write_text('{"text": "one"}\n')
    prebake.prepare(path, tmp_path / "out", tokenizer=GPT2, on_error="skip")
    assert not (tmp_path / "out/rejects.jsonl").exists()


@pytest.mark.parametrize("content", ["", "\n\n", '{"text": ""}\n{"text": null}\n'])
def test_a_source_without_documents_is_an_error(tmp_path, content):
    (tmp_path / "d.jsonl").write_text(content)
    with pytest.raises(prebake.DataError, match="empty"):
        prebake.prepare(tmp_path / "d.jsonl", tmp_path / "out", tokenizer=GPT2)


def test_bad_records_are_counted_among_records_where_each_gives_several_documents(tmp_path):
    def four_of(record):
        return [{"text": f"{record['text']} {number}"} for number in range(3)] + [{"text": ""}]

    (path := tmp_path / "d.jsonl").write_text(
        "".join(json.dumps({"text": text}) + "\n" for text in TEXTS[:8]) + "{\n{\n"
    )
    settings = {"tokenizer": GPT2, "transform": four_of, "on_error": "skip", "workers": 1}
    with pytest.raises(prebake.DataError, match="2 bad records of 10,"):
        prebake.prepare(path, tmp_path / "out", max_bad_records=0.1, **settings)
    data = prebake.prepare(path, tmp_path / "out", max_bad_records=0.2, **settings)
    assert any("10 of the 34 examples" in line for line in data.info()["warnings"])


@pytest.mark.parametrize(("good", "bad", "refused"), [(40, 2000, True), (40, 100, False), (909, 101, False)])
def test_skipping_has_a_limit_by_default(tmp_path, good, bad, refused):
    (path := tmp_path / "d.jsonl").write_text('{"text": "tide"}\n' * good + "{\n" * bad)
    settings = {"tokenizer": GPT2, "on_error": "skip", "workers": 1}
    if refused:
        with pytest.raises(prebake.DataError, match=r"2,000 .* 2,040.*default max_bad_records of 0\.1"):
            prebake.prepare(path, tmp_path / "out", **settings)
        assert not (tmp_path / "out/manifest.json").exists()
        settings["max_bad_records"] = 1
    assert prebake.prepare(path, tmp_path / "out", **settings).info()["documents"] == good
