"""Credentials that come late, TLS, and the GCS stand-in as another client sees it."""

import datetime
import ipaddress
import json
import os
import ssl
import subprocess
import sys

import pytest

from prebake import StorageError, files
from prebake.files import remote
from tests.services.fixtures import use_s3
from tests.services.seaweed import KEY_ID, PUBLIC_BUCKET, SECRET
from tests.services.web import Server, Static

pytestmark = pytest.mark.usefixtures("quick_retries")


class Roles(Server):
    """Hands out a machine's credentials as EC2 does."""

    def respond(self, request):
        keys = {"AccessKeyId": KEY_ID, "SecretAccessKey": SECRET, "Token": "", "Expiration": "2100-01-01T00:00:00Z"}
        return 200, {}, json.dumps(keys).encode() if request.path.endswith("/role") else b"role"


def test_credentials_that_were_missing_for_a_moment_are_found_later(s3, monkeypatch):
    files.write(f"{s3}/f", [b"private"])
    for name in list(os.environ):
        if name.startswith(("AWS_ACCESS", "AWS_SECRET", "AWS_CONTAINER", "AWS_WEB_IDENTITY")):
            monkeypatch.delenv(name)
    monkeypatch.setattr(remote, "_clients", {})
    with Roles() as roles:
        monkeypatch.setenv("AWS_EC2_METADATA_SERVICE_ENDPOINT", roles.url)
        monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "false")
        roles.inject(503, 503, only="security-credentials/$")
        assert files.read(f"s3://{PUBLIC_BUCKET}/ready") == b"yes"
        assert roles.faults == [503]
        assert files.read(f"{s3}/f") == b"private"
        assert not roles.faults


def test_a_large_file_goes_in_parts_and_only_a_failed_part_again(s3, s3_proxy, monkeypatch):
    monkeypatch.setattr(remote, "_LARGEST_IN_MEMORY", 1000)
    monkeypatch.setattr("prebake.files.remote.s3._PART_SIZE", 5 * 2**20)
    data = bytes(range(251)) * 25_000
    s3_proxy.inject(503, only="partNumber=2")
    files.write(f"{s3}/f", [data])
    assert [request.query["partNumber"] for request in s3_proxy.requests if request.method == "PUT"] == list("122")
    assert files.read(f"{s3}/f") == data


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    """A file with a key and its self-signed certificate for 127.0.0.1."""
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    key, name = ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string("CN=loopback")
    valid = datetime.datetime(2000, 1, 1), datetime.datetime(2100, 1, 1)
    hosts = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    signed = x509.CertificateBuilder(name, name, key.public_key(), 1, *valid).add_extension(hosts, False)
    path, pem = tmp_path_factory.mktemp("tls") / "loopback.pem", serialization.Encoding.PEM
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    path.write_bytes(private + signed.sign(key, hashes.SHA256()).public_bytes(pem))
    return str(path)


class Tls(Static):
    """Serves a folder over TLS, after answering the first `garbled` handshakes with noise."""

    def __init__(self, folder, certificate, garbled=0):
        super().__init__(folder)
        self.url = self.url.replace("http:", "https:")
        self.garbled, self.handshakes = garbled, 0
        self.context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self.context.load_cert_chain(certificate)

    def finish_request(self, connection, address):
        self.handshakes += 1
        if self.handshakes <= self.garbled:
            connection.recv(2**16)
            connection.sendall(b"noise" * 20)
        else:
            with self.context.wrap_socket(connection, server_side=True) as secured:
                super().finish_request(secured, address)


@pytest.mark.parametrize("store", ["https", "s3", "hf"])
def test_a_bad_certificate_is_refused_at_once(store, certificate, tmp_path, hub, monkeypatch):
    with Tls(tmp_path, certificate) as server:
        use_s3(monkeypatch, server.url)
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", server.url)
        with pytest.raises(StorageError, match=r"(?s)certificate is not trusted \(self.signed.*SSL_CERT_FILE"):
            files.read(f"{server.url}/b/f" if store == "https" else f"{store}://a/b/f")
        assert server.handshakes == 1


@pytest.mark.parametrize("store", ["https", "s3"])
def test_a_broken_handshake_is_retried(store, certificate, tmp_path, monkeypatch):
    files.write(f"{tmp_path}/bucket/f", [b"through"])
    with Tls(tmp_path, certificate, garbled=2) as server:
        use_s3(monkeypatch, server.url)
        url = f"{server.url}/bucket/f" if store == "https" else "s3://bucket/f"
        # In a new process, as aiohttp reads the authorities when it is imported.
        trusting = {**os.environ, "SSL_CERT_FILE": certificate, "AWS_CA_BUNDLE": certificate}
        program = f"from prebake import files; print(files.read({url!r}))"
        result = subprocess.run([sys.executable, "-c", program], env=trusting, capture_output=True, text=True)
        assert (result.stdout, result.stderr, server.handshakes) == ("b'through'\n", "", 3)


def test_gcsfs_and_prebake_read_what_the_other_wrote(gs):
    """The stand-in would prove little if only the client that it was written for could use it."""
    from gcsfs.core import GCSFileSystem

    fs, folder = GCSFileSystem(token="anon", skip_instance_cache=True), gs.removeprefix("gs://")
    names = ["a", "b", "c", "d/e", "d/x y+%41é", "f"]
    for name in names[::2]:
        fs.pipe_file(f"{folder}/{name}", name.encode() * 9, consistency="md5")
    for name in names[1::2]:
        files.write(f"{gs}/{name}", [name.encode() * 9])
    theirs = fs.find(folder, detail=True)
    assert files.walk(gs) == [(f"gs://{path}", about["size"], about["generation"]) for path, about in theirs.items()]
    assert sorted(fs.ls(folder, refresh=True)) == [f"{folder}/{name}" for name in sorted(files.names(gs))]
    for name in names:
        assert fs.cat_file(f"{folder}/{name}") == files.read(f"{gs}/{name}") == name.encode() * 9
        assert fs.cat_file(f"{folder}/{name}", 2, 7) == files.read(f"{gs}/{name}", 2, 7) == (name.encode() * 9)[2:7]
    with pytest.raises(FileExistsError):
        fs.pipe_file(f"{folder}/b", b"too late", mode="create")
    fs.rm_file(f"{folder}/b")
    files.remove(f"{gs}/a")
    assert not files.exists(f"{gs}/b") and not fs.exists(f"{folder}/a")
