"""Stores for any test. Each sets the environment, so that subprocesses reach the same store."""

import uuid
from contextlib import ExitStack

import pytest

from tests.services.gcs import Gcs
from tests.services.hub import Hub
from tests.services.seaweed import BUCKET, find_program, s3_environment, seaweed
from tests.services.web import Proxy, Static
from tests.support import missing


@pytest.fixture(scope="session")
def s3_endpoint(tmp_path_factory):
    program = find_program("weed")
    if not program:
        missing("SeaweedFS's `weed` is neither in $PREBAKE_TEST_SERVICES/bin nor on PATH")
    with seaweed(program, tmp_path_factory.mktemp("seaweed")) as endpoint:
        yield endpoint


def use_s3(monkeypatch, endpoint):
    for name in ("AWS_PROFILE", "AWS_SESSION_TOKEN"):
        monkeypatch.delenv(name, raising=False)
    for name, value in s3_environment(endpoint).items():
        monkeypatch.setenv(name, value)


@pytest.fixture
def s3(s3_endpoint, monkeypatch):
    """An empty s3://bucket/prefix."""
    use_s3(monkeypatch, s3_endpoint)
    return f"s3://{BUCKET}/{uuid.uuid4().hex}"


@pytest.fixture
def s3_proxy(s3, s3_endpoint, monkeypatch):
    """Sends the requests for `s3` through a proxy that counts bytes and injects faults."""
    with Proxy(s3_endpoint) as proxy:
        use_s3(monkeypatch, proxy.url)
        yield proxy


@pytest.fixture
def serve():
    """serve(folder, quirks=(), signature=None) starts a static web server."""
    with ExitStack() as stack:
        yield lambda *args, **options: stack.enter_context(Static(*args, **options))


@pytest.fixture
def quick_retries(monkeypatch):
    """No pauses between attempts, in this process."""
    monkeypatch.setattr("prebake.files.remote.client.FIRST_PAUSE", 0.001)


@pytest.fixture
def gs(monkeypatch):
    """An empty gs://bucket/prefix, on a stand-in that takes no credentials."""
    with Gcs() as server:
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", server.url)
        yield "gs://bucket/prefix"


@pytest.fixture
def hub(monkeypatch):
    """A stand-in for the hub. It serves no tokenizers: give those by path."""
    with Hub() as server:
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        monkeypatch.setenv("HF_TOKEN", "hf_standInToken123")
        monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", server.url)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
        yield server
