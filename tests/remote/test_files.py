import gzip
import multiprocessing
import os
import random
import sys
import threading
import traceback
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest

from prebake import StorageError, UsageError, files
from prebake.files import remote
from prebake.files.remote import client
from tests.services.seaweed import KEY_ID, PUBLIC_BUCKET, SECRET, boto_client

pytestmark = pytest.mark.usefixtures("quick_retries")

DATA = random.Random(0).randbytes(300_000)
TREE = ["a.jsonl", "ab.txt", ".hidden", "d/b.jsonl", "d/e/c.jsonl", "d/.e/c.jsonl", "d2/x y+%41#?é.jsonl"]
QUIRKS = [(), ("no ranges",), ("no etag",), ("gzip",), ("no ranges", "no etag", "no length"), ("no ranges", "gzip")]


@pytest.fixture(params=[pytest.param("s3", marks=pytest.mark.slow), "gs"])
def bucket(request):
    return request.getfixturevalue(request.param)


def test_a_bucket_behaves_like_a_folder(bucket, tmp_path):
    def behaviour(root):
        for name in TREE:
            files.write(f"{root}/{name}", [name.encode(), b"!"])
        files.write(f"{root}/a.jsonl", [b"too late"], replace=False)
        files.remove(f"{root}/never")
        assert [files.stat(file.url) for file in files.walk(root)] == files.walk(root)
        with pytest.raises(IsADirectoryError):
            files.stat(f"{root}/d")
        with pytest.raises(FileNotFoundError):
            files.read(f"{root}/never")
        patterns = ["*", "a?.*", "*/*.jsonl", "**/*.jsonl", "d*/**/c.*", "[d]/e", ".*", "never/*", "a.jsonl"]
        return (
            [(file.url.removeprefix(root), files.read(file.url)) for file in files.walk(root)],
            [sorted(files.names(root + folder)) for folder in ("", "/d", "/d/", "/never")],
            [[url.removeprefix(root) for url in files.glob(f"{root}/{pattern}")] for pattern in patterns],
            [files.read(f"{root}/a.jsonl", *span) for span in [(2, 4), (2, None), (2, 99), (99, 100), (3, 3)]],
            [files.exists(f"{root}/{name}") for name in ("a", "d", "a.jsonl")],
        )

    assert behaviour(bucket) == behaviour(str(tmp_path))


def test_a_change_moves_the_stamp_and_stops_a_reader(bucket):
    files.write(f"{bucket}/f", [DATA])
    (before,) = files.walk(bucket)
    with files.reader(before) as stream:
        assert stream.read(10) == DATA[:10]
        files.write(before.url, [DATA[::-1]])
        with pytest.raises(StorageError, match="changed while"):
            stream.read()
    assert files.walk(bucket)[0].stamp != before.stamp


def test_large_and_empty_files_are_written(bucket, monkeypatch):
    monkeypatch.setattr(remote, "_LARGEST_IN_MEMORY", 1000)
    files.write(f"{bucket}/large", [DATA, memoryview(DATA)], replace=False)
    files.write(f"{bucket}/empty", [])
    assert (files.read(f"{bucket}/large"), files.read(f"{bucket}/empty", 0, 5)) == (DATA * 2, b"")


@pytest.mark.parametrize("fault", [500, 503, 429, "reset", "cut", "stall", "stall midway"])
def test_passing_faults_are_retried(s3, s3_proxy, fault, monkeypatch):
    files.write(f"{s3}/f", [DATA])
    if "stall" in str(fault):
        monkeypatch.setattr(client, "TIMEOUT", 0.5)
        monkeypatch.setattr(remote, "_clients", {})
    s3_proxy.inject(fault)
    assert files.read(f"{s3}/f", 5) == DATA[5:]
    assert not s3_proxy.faults


def test_a_write_whose_reply_is_lost_succeeds(s3, s3_proxy):
    s3_proxy.inject(503, "lose reply")
    files.write(f"{s3}/f", [DATA], replace=False)
    assert files.read(f"{s3}/f") == DATA


def test_attempts_are_not_multiplied(s3, s3_proxy):
    s3_proxy.inject(*[503] * 100)
    with pytest.raises(StorageError, match=r"8 attempts.*HTTP 503"):
        files.read(f"{s3}/f")
    assert len(s3_proxy.requests) == 8


def test_a_denial_is_not_retried_and_shows_no_credentials(s3, s3_proxy, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET + "x")
    with pytest.raises(StorageError, match="denied") as caught:
        files.read(f"{s3}/f")
    assert len(s3_proxy.requests) == 1
    assert caught.value.__context__ is None
    assert SECRET not in str(caught.value) and KEY_ID not in str(caught.value)


def test_a_public_bucket_needs_no_credentials(s3, monkeypatch):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    for name in [name for name in os.environ if name.startswith(("AWS_CONTAINER", "AWS_WEB_IDENTITY"))]:
        monkeypatch.delenv(name)
    assert files.read(f"s3://{PUBLIC_BUCKET}/ready") == b"yes"
    with pytest.raises(StorageError, match="No credentials were found"):
        files.read(f"{s3}/f")


def test_a_presigned_address_is_read(s3, s3_endpoint):
    files.write(f"{s3}/a b", [DATA])
    _, _, name, key = f"{s3}/a b".split("/", 3)
    url = boto_client(s3_endpoint).generate_presigned_url("get_object", {"Bucket": name, "Key": key})
    assert files.reader(files.stat(url)).read() == DATA


def test_a_forked_child_and_its_parent_both_read(s3):
    files.write(f"{s3}/f", [DATA])
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply(files.read, (f"{s3}/f",)) == DATA
    assert files.read(f"{s3}/f") == DATA


@pytest.mark.parametrize("quirks", QUIRKS, ids=str)
def test_any_web_server_is_read_and_its_changes_noticed(serve, tmp_path, quirks):
    (tmp_path / "f").write_bytes(DATA)
    server = serve(tmp_path, quirks, signature="sig=a%2Fb%3D&x=*")
    url = f"{server.url}/f?{server.signature}"
    file = files.stat(url)
    assert (file.size, files.glob(url), files.stat(url)) == (len(DATA), [url], file)
    server.inject("cut", "reset", 502)
    assert files.read(url, 1000, 200_000) == DATA[1000:200_000]
    assert files.reader(file).read() == DATA
    (tmp_path / "f").write_bytes(DATA[::-1])
    assert files.stat(url).stamp != file.stamp
    assert files.read(url, 5, 10) == DATA[::-1][5:10]


def test_pythons_own_server_sends_a_file_once(tmp_path):
    statuses = []

    class Handler(SimpleHTTPRequestHandler):
        def log_request(self, code):
            statuses.append(code)

    (tmp_path / "f").write_bytes(DATA)
    os.utime(tmp_path / "f", (10**9, 10**9))
    with HTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/f"
        assert [files.read(url, at, at + 9) for at in (0, 500)] == [DATA[:9], DATA[500:509]]
        assert statuses == [200, 304]
        assert files.stat(url).size == len(DATA)
        server.shutdown()


def test_a_long_read_takes_large_requests_and_survives_faults(serve, tmp_path):
    (tmp_path / "f.gz").write_bytes(gzip.compress(DATA * 30, 0))
    server = serve(tmp_path)
    stream = gzip.GzipFile(fileobj=files.reader(files.stat(f"{server.url}/f.gz")))
    server.inject(*[None] * 5, "cut", "reset", None, 500)
    assert stream.read() == DATA * 30
    assert not server.faults and len(server.requests) < 25


def test_errors_hold_no_password_or_signature(serve, tmp_path):
    server = serve(tmp_path)
    url = server.url.replace("//", "//me:hunter2@") + "/f?sig=hunter2"
    for faults in (["reset"] * 20, [403], []):
        server.inject(*faults)
        with pytest.raises((StorageError, FileNotFoundError)) as caught:
            files.read(url)
        assert "hunter2" not in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize(
    ("module", "extra", "url"),
    [("s3fs", "s3", "s3://b/f"), ("gcsfs", "gcs", "gs://b/f"), ("aiohttp", "http", "http://127.0.0.1/f")],
)
def test_a_missing_extra_is_named(module, extra, url, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    monkeypatch.setattr(remote, "_clients", {})
    with pytest.raises(UsageError, match=rf"pip install '.\[{extra}\]'"):
        files.read(url)


def test_what_a_store_cannot_do_is_refused(serve, tmp_path):
    url = serve(tmp_path).url
    for action in (lambda: files.write(f"{url}/f", []), lambda: files.glob(f"{url}/*"), lambda: files.read("x://b/f")):
        with pytest.raises(UsageError):
            action()
