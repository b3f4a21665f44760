"""A stand-in for the part of the Hugging Face hub's API that serves one dataset."""

import hashlib
import json
import re
from urllib.parse import parse_qs, unquote, urlsplit

from tests.services.web import Server, send_range

DATASET = "owner/corpus"
PAGE = 3


class Hub(Server):
    def __init__(self):
        super().__init__()
        self.commits = {}
        self.token = None

    def commit(self, contents):
        """Makes these files, by path, the main branch. Returns the commit."""
        self.head = hashlib.sha1(repr((len(self.commits), contents)).encode()).hexdigest()
        self.commits[self.head] = {path: d.encode() if isinstance(d, str) else d for path, d in contents.items()}
        return self.head

    def respond(self, request):
        if request.path.startswith("/blobs/"):
            _, _, commit, path = request.path.split("/", 3)
            return send_range(request, self.commits[commit][path], {})
        if self.token and request.headers.get("Authorization") != f"Bearer {self.token}":
            return 401, {"X-Error-Message": "Access to this dataset is restricted"}, b""
        match = re.fullmatch(f"(?:/api)?/datasets/{DATASET}/([a-z-]+)/([^/]+)/?(.*)", urlsplit(request.target).path)
        commit = match and (self.head if match[2] == "main" else match[2])
        if commit not in self.commits:
            return 404, {}, b""
        action, path, contents = match[1], unquote(match[3]), self.commits[commit]
        if action == "revision":
            return 200, {}, json.dumps({"id": DATASET, "sha": commit}).encode()
        if action == "resolve":
            return (302, {"Location": f"/blobs/{commit}/{match[3]}"}, b"") if path in contents else (404, {}, b"")
        entries = {}
        for name, data in contents.items():
            entries[name] = {"type": "file", "path": name, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
            while name := name.rpartition("/")[0]:
                entries[name] = {"type": "directory", "path": name, "size": 0, "oid": "0" * 40}
        if action == "paths-info":
            asked = parse_qs(request.body.decode())["paths"]
            return 200, {}, json.dumps([entries[name] for name in asked if name in entries]).encode()
        if path and entries.get(path, {}).get("type") != "directory":
            return 404, {}, b""
        prefix, deep = path and f"{path}/", request.query["recursive"].lower()
        inside = [
            n for n in sorted(entries) if n.startswith(prefix) and (deep == "true" or "/" not in n[len(prefix) :])
        ]
        stop = int(request.query.get("cursor", 0)) + PAGE
        link = f'<{self.url}{match[0]}?recursive={deep}&cursor={stop}>; rel="next"' if stop < len(inside) else None
        return 200, {"Link": link}, json.dumps([entries[name] for name in inside[stop - PAGE : stop]]).encode()
