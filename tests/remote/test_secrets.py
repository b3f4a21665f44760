"""A password or a signed query reaches the server, and no message or file."""

import base64
import json
import pickle
import re
import subprocess
import sys
import traceback
from pathlib import Path
from urllib.parse import quote, unquote, urlsplit

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import prebake
from prebake import PrebakeError, files
from tests.services.web import Static
from tests.support import GPT2, gpt2_ids, ids_of, reference, sentences, status_of, write_jsonl

pytestmark = pytest.mark.usefixtures("quick_retries")

SECRET = "s3kr1t"  # stands at both ends of every secret, so that a leak of either half shows
TEXTS = sentences(30)
AWKWARD = st.text(" '\"/?#@:&=+[]{},;*!\\~aZ9", max_size=6).map(lambda middle: f"{SECRET}{middle}{SECRET}")


class Guarded(Static):
    """Serves only those who give `password` and `query`, and repeats a wrong query in its refusal."""

    password = query = ""

    def respond(self, request):
        login = base64.b64decode(request.headers.get("Authorization", "").removeprefix("Basic ")).decode()
        query = unquote(urlsplit(request.target).query)
        return super().respond(request) if (login, query) == (f"me:{self.password}", self.query) else (403, {}, b"")

    def address(self, name, password, signature, scheme="http"):
        self.password, self.query = password, f"sig={signature}"
        return f"{scheme}://me:{password}@127.0.0.1:{self.server_port}/{name}?{self.query}"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    for name in ("a.jsonl", "a b.jsonl", "it's.jsonl"):
        write_jsonl(folder / name, [*TEXTS, {"other": 1}])
    (folder / "model x").mkdir()
    reference(GPT2).save(str(folder / "model x/tokenizer.json"))
    with Guarded(folder) as server:
        yield server


def leaks(folder):
    """The files that hold a secret, or the token that stands for one, against which guesses could be checked."""
    found = re.compile(SECRET.encode() + rb"|sealed[-=][0-9a-f]{24}").search
    return [path.name for path in Path(folder).rglob("*") if path.is_file() and found(path.read_bytes())]


def error_of(action):
    with pytest.raises((PrebakeError, FileNotFoundError)) as caught:
        action()
    return "".join(traceback.format_exception(caught.value, limit=0))


@given(
    # An @ before a / ? or # gives a valid address of another host, which must not be called.
    password=AWKWARD.filter(lambda text: not set(text.partition("@")[2]) & set("/?#")),
    signature=AWKWARD.filter(lambda text: not set(text) & set("#@")),
    name=st.sampled_from(["a.jsonl", "a b.jsonl", "it's.jsonl"]),
    scheme=st.sampled_from(["http", "HTTP", "Http"]),
)
@example(password=f"{SECRET}/{SECRET}", signature=f"{SECRET} '\"{SECRET}", name="a b.jsonl", scheme="HTTP")
def test_any_secret_reaches_the_server_and_nothing_else(server, password, signature, name, scheme):
    written = server.address(name, password, signature, scheme)
    url, public = files.absolute(written), f"{scheme}://127.0.0.1:{server.server_port}/{name}"
    assert SECRET not in url and files.absolute(url) == url
    assert files.redact(url) == files.redact(written) == files.display(written) == public
    assert files.read(url, 0, 8) == b'{"text":'
    server.inject(*["reset"] * 20)
    errors = [error_of(lambda: files.read(url))]
    server.inject(403)
    errors.append(error_of(lambda: files.read(url)))
    assert all(public in error and SECRET not in error for error in errors)


@pytest.mark.parametrize(
    ("written", "shown"),
    [
        ("https://example.org/a@b.jsonl", "https://example.org/a@b.jsonl"),
        ("https://me:pw@example.org:8443/a@b?mail=c@d", "https://example.org:8443/a@b"),
        ("http://[::1]:8000/a@b", "http://[::1]:8000/a@b"),
        ("https://me:/pw@example.org/a@b", "https://example.org/a@b"),
        ("https://me:99999/pw@example.org/a", "https://example.org/a"),
        ("https://me:12/34@example.org/a", "https://***@example.org/a"),
        ("https://me:p@ss/word@example.org/a", "https://***@example.org/a"),
        ("s3://KEY:12/34@bucket/a?.jsonl", "s3://bucket/a?.jsonl"),
        ("s3://bucket/a:b@c", "s3://bucket/a:b@c"),
        ("hf://gpt2@main/a", "hf://gpt2@main/a"),
        ("az://box/a?sig=x", "az://box/a"),
    ],
)
def test_an_at_sign_ends_a_login_only_where_it_can(written, shown):
    assert files.display(written) == shown


def in_new_process(program, pickled):
    """What a program prints that is given only this pickle, as a DataLoader's spawned worker is."""
    program = f"import pickle, sys; it = pickle.load(sys.stdin.buffer); print({program})"
    result = subprocess.run([sys.executable, "-c", program], input=pickled, capture_output=True)
    assert result.returncode == 0 and SECRET.encode() not in result.stderr, result.stderr
    return json.loads(result.stdout)


def test_workers_builders_and_pickled_rows_read_and_no_file_holds_a_secret(server, tmp_path, capfd, monkeypatch):
    monkeypatch.setenv("PREBAKE_CACHE", str(tmp_path / "machine"))
    password, signature = f"{SECRET}/ '{SECRET}", f"{SECRET}' \"/{SECRET}"
    inputs = [server.address("a b.jsonl", password, signature, "HTTP")]
    tokenizer = server.address("model x", password, signature)
    settings = {"tokenizer": tokenizer, "end_token": "<|endoftext|>", "on_error": "skip", "workers": 1, "seq_len": 64}
    data = prebake.prepare(inputs, server.folder / "out", **settings)
    assert ids_of(data.documents()) == gpt2_ids(TEXTS)

    opened = prebake.open(server.address("out", password, signature)).rows()
    streamed = prebake.stream(inputs, tmp_path / "cache", num_rows=2, **settings)
    first = in_new_process("[rows[0]['input_ids'].tolist() for rows in it]", pickle.dumps([opened, streamed]))
    assert first == [data.rows()[0]["input_ids"].tolist(), streamed[0]["input_ids"].tolist()]
    assert SECRET.encode() not in pickle.dumps(data.rows())
    assert status_of("report", server.address("out", password, signature), "-o", f"{tmp_path}/report.html") == 0
    assert not leaks(server.folder / "out") + leaks(tmp_path)
    assert SECRET not in "".join([*capfd.readouterr(), repr(opened), repr(streamed)])


URL = f"http://me:{SECRET} /{SECRET}@127.0.0.1:9/a b.jsonl?sig={SECRET}'{SECRET}"
PLAIN = f"http://me:{SECRET}@127.0.0.1:9/a.jsonl?sig={SECRET}"
KUBEFLOW = ["--name", "n", "--image", "i", "--trainer-image", "i", "--script", "/train.py"]


@pytest.mark.parametrize(
    "words",
    [
        [URL],
        ["info", "out", URL],
        ["info", "out", f"--{URL}"],
        ["prepare", "a", "-o", "out", "--workers", URL],
        ["prepare", "a", "-o", "out", f"--workers={URL}"],
        ["prepare", "a", "-o", "out", f"--json={URL}"],
        ["export", "out", "--to", URL, "there"],
        ["prepare", "a", "-o", "out", "--tokenizer", GPT2, "--executor", URL],
        ["prepare", "a", "-o", "out", "--tokenizer", GPT2, "--seq-len", URL],
        ["prepare", "-o", "out", "--tokenizer", GPT2, "--dataset", URL],
        ["prepare", "a", f"http://me:{SECRET}@127.0.0.1:9/r.yaml", "-o", "out"],
        ["info", f"s3://KEY:{SECRET}/{SECRET}@bucket/tokens"],
        ["info", f"ftp://me:{SECRET}/{SECRET}@127.0.0.1:9/tokens"],
        ["info", f"http://me:{SECRET}"],
        ["info", f" {PLAIN}"],
        ["info", str(Path(PLAIN))],
        ["kubeflow", URL, "--tokenizer", GPT2, *KUBEFLOW],
        ["kubeflow", "s3://bucket/a", "--tokenizer", f"http://127.0.0.1:9/a b?{SECRET}", *KUBEFLOW],
    ],
    ids=lambda words: quote(" ".join(words).replace(URL, "URL"), safe=" -:/=")[:70],
)
def test_a_mistake_in_a_command_repeats_no_secret(words, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("logging.Logger.manager.loggerDict", {})  # the command sets up its own logger
    assert status_of(*words) == 2
    assert SECRET not in "".join(capsys.readouterr())


@pytest.mark.parametrize(
    "text",
    [
        f"sources: [{{paths: [{PLAIN}]}}]",
        f"sources:\n- paths: [http://me:{SECRET},{SECRET}@127.0.0.1:9/a]",
        f"sources:\n- paths: [http://me:x,!{SECRET}@127.0.0.1:9/a]",
        f"sources:\n- paths:\n  - '{URL}'",
        f"sources:\n- paths: {{first: {json.dumps(URL)}}}",
        f"sources:\n- {json.dumps(URL)}: 1",
        f"sources:\n- paths: [a]\n{PLAIN}: 1\n{PLAIN}: 2",
        f"sources:\n- paths: [a]\nunit_size: {json.dumps(URL)}",
        f"sources:\n- paths: [a]\nseed: !!int {PLAIN}",
    ],
    ids=range(9),
)
def test_a_mistake_in_a_recipe_repeats_no_secret(text, tmp_path):
    (tmp_path / "r.yaml").write_text(f"tokenizer: {GPT2}\n{text}\n")
    assert SECRET not in error_of(lambda: prebake.prepare(tmp_path / "r.yaml", tmp_path / "out"))
