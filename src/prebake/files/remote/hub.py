"""hf://[datasets/]owner/name[@revision]/path, on the session, endpoint and token of huggingface_hub."""

import re
from typing import Any, NamedTuple
from urllib.parse import quote, unquote

from huggingface_hub import constants
from huggingface_hub.errors import OfflineModeIsEnabled
from huggingface_hub.utils import build_hf_headers, get_session  # type: ignore[attr-defined]

from prebake.errors import UsageError
from prebake.files.base import FileInfo, display
from prebake.files.remote import client
from prebake.files.remote.client import Client, Listing, Refused, Reply

_DENIED = "Check the name. For a private or gated repository, accept its terms on the hub and set HF_TOKEN."
_ADDRESS = re.compile(
    r"hf://(?:(datasets|spaces|models)/)?(?!datasets/)([^/@]+/[^/@]+|[^/@]+(?=@))"
    r"(?:@(refs/convert/[^/]+|refs/pr/\d+|[^/]+))?(?:/(.*))?"
)


class _Place(NamedTuple):
    kind: str
    repository: str
    revision: str  # quoted
    path: str

    def api(self, action: str) -> str:
        return f"{constants.ENDPOINT}/api/{self.kind}/{self.repository}/{action}/{self.revision}"


def _parse(url: str) -> _Place:
    if not (match := _ADDRESS.fullmatch(url)):
        raise UsageError(f"{display(url)} names no repository.\nWrite it like hf://datasets/owner/name/file.")
    return _Place(match[1] or "models", match[2], quote(unquote(match[3] or "main"), safe=""), match[4] or "")


class HubClient(Client):
    def stat(self, url: str) -> FileInfo:
        place = _parse(url)
        if place.path and not url.endswith("/"):
            for entry in _ask("POST", place.api("paths-info"), data={"paths": [place.path]}).json():
                if entry["type"] == "file":
                    return FileInfo(url, entry["size"], entry["oid"])
        raise FileNotFoundError

    def get(self, url: str, start: int, stop: int | None, stamp: str | None = None) -> Reply:
        kind, repository, revision, path = _parse(url)
        root = constants.ENDPOINT if kind == "models" else f"{constants.ENDPOINT}/{kind}"
        headers = client.range_header(start, stop) | {"Accept-Encoding": "identity"}
        response = _ask("GET", f"{root}/{repository}/resolve/{revision}/{quote(path)}", headers)
        if response.status_code == 416:
            return Reply(b"")
        return client.ranged(response.content, response.headers.get("Content-Range"), start, stop, None)

    def list(self, folder: str, prefix: str, deep: bool, page: str | None) -> Listing:
        place = _parse(folder)
        below = f"/{quote(place.path, safe='')}" if place.path else ""
        response = _ask("GET", page or f"{place.api('tree')}{below}?recursive={str(deep).lower()}")
        root, entries = folder.removesuffix(place.path).rstrip("/"), response.json()
        return Listing(
            [FileInfo(f"{root}/{e['path']}", e["size"], e["oid"]) for e in entries if e["type"] == "file"],
            [f"{root}/{e['path']}" for e in entries if e["type"] == "directory"],
            response.links.get("next", {}).get("url"),
        )

    def pin(self, file: FileInfo) -> FileInfo:
        place = _parse(file.url)
        if _is_commit(place.revision):
            return file
        return self.stat(f"{self.at_commit(file.url)}/{place.path}")

    def at_commit(self, url: str) -> str:
        """The address of the repository at the commit that its revision names now."""
        place = _parse(url)
        commit = place.revision
        if not _is_commit(commit):
            commit = _ask("GET", place.api("revision") + "?expand=sha").json()["sha"]
        return f"hf://{place.kind}/{place.repository}@{commit}"


def _is_commit(revision: str) -> bool:
    return re.fullmatch("[0-9a-f]{40}", revision) is not None


def _ask(method: str, url: str, headers: dict[str, str] | None = None, **options: Any) -> Any:
    # The session is of requests or of httpx, by the library's version: only what they share is used.
    headers = build_hf_headers(library_name="prebake") | (headers or {})
    try:
        response = get_session().request(method, url, headers=headers, timeout=client.TIMEOUT, **options)
    except OfflineModeIsEnabled:
        raise Refused("HF_HUB_OFFLINE is set", "Unset it, or download the files and give their paths.") from None
    if response.status_code < 300 or response.status_code == 416:
        return response
    reset = re.search(r"\bt=(\d+)", response.headers.get("RateLimit", "")) if response.status_code == 429 else None
    pause = reset[1] if reset else response.headers.get("Retry-After")
    raise client.status_error(response.status_code, response.headers.get("X-Error-Message", ""), _DENIED, pause)
