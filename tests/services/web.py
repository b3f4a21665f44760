"""Small HTTP servers on loopback: the base of the stand-ins, a static server with quirks, and a faulty proxy."""

import gzip
import hashlib
import http.client
import re
import socket
import struct
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import parse_qs, unquote, urlsplit


class Request(NamedTuple):
    method: str
    target: str
    headers: http.client.HTTPMessage
    body: bytes

    @property
    def path(self):
        return unquote(urlsplit(self.target).path)

    @property
    def query(self):
        return {name: values[0] for name, values in parse_qs(urlsplit(self.target).query).items()}


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def answer(self):
        server = self.server
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        request = Request(self.command, self.path, self.headers, body)
        fault = server.next_fault(request)
        if fault == "stall":
            server.stopping.wait(60)
        if fault in ("reset", "stall"):
            return self.reset()
        status, headers, body = (fault, {}, b"") if isinstance(fault, int) else server.respond(request)
        if fault == "lose reply":
            return self.reset()
        headers = {"Content-Length": len(body), **headers}
        self.send_response_only(status)
        for name, value in headers.items():
            if value is not None:
                self.send_header(name, value)
        self.end_headers()
        middle = len(body) // 2
        if fault == "flip" and body:
            body = body[:middle] + bytes([body[middle] ^ 1]) + body[middle + 1 :]
        if fault in ("cut", "stall midway"):
            body = body[:middle]
        server.sent.append((request, len(body)))
        self.wfile.write(body)
        if fault == "stall midway":
            server.stopping.wait(60)
        self.close_connection |= fault in ("cut", "stall midway") or headers["Content-Length"] is None
        return None

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = answer

    def reset(self):
        self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.connection.close()
        self.close_connection = True

    def log_message(self, *_):
        pass


class Server(ThreadingHTTPServer):
    """Subclasses define `respond(request) -> (status, headers, body)`. Use it in a `with`."""

    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.requests = []
        self.sent = []
        self.faults = []
        self.only = ""
        self.lock = threading.Lock()
        self.stopping = threading.Event()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.stopping.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        pass  # clients hang up on purpose

    def inject(self, *faults, only=""):
        """One fault for each of the next requests whose "METHOD target" matches `only`.

        A fault is None, a status, "reset", "cut", "flip", "stall", "stall midway" or "lose reply".
        """
        self.faults, self.only = list(faults), only

    def next_fault(self, request):
        with self.lock:
            self.requests.append(request)
            if self.faults and re.search(self.only, f"{request.method} {request.target}"):
                return self.faults.pop(0)
        return None

    def downloaded(self, containing=""):
        return sum(size for request, size in self.sent if containing in request.path)

    def forget(self):
        self.requests, self.sent = [], []


def send_range(request, data, headers):
    match = re.fullmatch(r"bytes=(\d+)-(\d*)", request.headers.get("Range", ""))
    if not match:
        return 200, headers, data
    start, stop = int(match[1]), min(int(match[2] or len(data)) + 1, len(data))
    if start >= len(data):
        return 416, {**headers, "Content-Range": f"bytes */{len(data)}"}, b""
    return 206, {**headers, "Content-Range": f"bytes {start}-{stop - 1}/{len(data)}"}, data[start:stop]


class Static(Server):
    """Serves a folder to GET alone. Quirks: "no ranges", "no etag", "no length", "gzip"."""

    def __init__(self, folder, quirks=(), signature=None):
        super().__init__()
        self.folder, self.quirks, self.signature = folder, set(quirks), signature

    def respond(self, request):
        path = self.folder / request.path.lstrip("/")
        if request.method != "GET":
            return 405, {}, b""
        if self.signature and urlsplit(request.target).query != self.signature:
            return 403, {}, b""
        if not path.is_file():
            return 404, {}, b""
        data = path.read_bytes()
        headers = {} if "no etag" in self.quirks else {"ETag": f'"{hashlib.sha1(data).hexdigest()}"'}
        status, headers, body = (200, headers, data)
        if "no ranges" not in self.quirks:
            status, headers, body = send_range(request, data, headers)
        if "gzip" in self.quirks:
            headers["Content-Encoding"], body = "gzip", gzip.compress(body, 1, mtime=0)
        if "no length" in self.quirks:
            headers["Content-Length"] = None
        return status, headers, body


class Proxy(Server):
    """Passes requests on unchanged, their Host too, so that signatures hold."""

    def __init__(self, upstream):
        super().__init__()
        self.upstream = urlsplit(upstream).netloc

    def respond(self, request):
        connection = http.client.HTTPConnection(self.upstream, timeout=60)
        try:
            connection.request(request.method, request.target, request.body or None, dict(request.headers))
            reply = connection.getresponse()
            passed = {k: v for k, v in reply.getheaders() if k.lower() not in ("transfer-encoding", "connection")}
            return reply.status, passed, reply.read()
        finally:
            connection.close()
