"""Files at hf://[datasets/]owner/name[@revision]/path.

The hub limits API calls, and the requests that resolve a file to the server that holds it. It does not count what that
server is asked. So folders are listed once for each commit, and a file is resolved once for all of its ranges.
"""

import re
import threading
import time
from functools import lru_cache, partial
from typing import Any, NamedTuple
from urllib.parse import quote, unquote, urljoin, urlsplit

from huggingface_hub import constants
from huggingface_hub.errors import OfflineModeIsEnabled
from huggingface_hub.utils import get_session, get_token  # type: ignore[attr-defined]

from prebake.errors import StorageError, UsageError
from prebake.files.addresses import display, is_fixed
from prebake.files.base import FileInfo, Location
from prebake.files.remote import client
from prebake.files.remote.client import Client, Failed, Listing, Offline, Refused, Reply, Throttled
from prebake.files.remote.hub_tree import Tree, TreeEntry, TreePage

_ADDRESS = re.compile(
    r"(hf://(?:(datasets|spaces|models)/)?(?!datasets/)([^/@]+/[^/@]+|[^/@]+(?=@)))"
    r"(?:@(refs/convert/[^/]+|refs/pr/\d+|[^/]+))?(?:/(.*))?"
)
_LOCATION_SECONDS = 1800  # the hub signs a location for an hour
_MOST_LOCATIONS = 4096
_MOST_RENAMES = 5
_DENIED = "Check the name. For a private or gated repository, accept its terms on the hub and set HF_TOKEN."
_REQUEST_KINDS = {"api": "API calls", "resolvers": "file requests"}


class _Place(NamedTuple):
    written: str  # the address up to the revision
    kind: str
    repository: str
    revision: str  # quoted
    path: str

    def api(self, action: str) -> str:
        return f"{constants.ENDPOINT}/api/{self.kind}/{self.repository}/{action}/{self.revision}"

    def resolver(self) -> str:
        root = constants.ENDPOINT if self.kind == "models" else f"{constants.ENDPOINT}/{self.kind}"
        return f"{root}/{self.repository}/resolve/{self.revision}/{quote(self.path)}"


def _parse(url: str) -> _Place:
    if not (match := _ADDRESS.fullmatch(url)):
        raise UsageError(f"{display(url)} names no repository.\nWrite it like hf://datasets/owner/name/file.")
    revision = quote(unquote(match[4] or "main"), safe="")
    return _Place(match[1], match[2] or "models", match[3], revision, match[5] or "")


def split_address(url: str) -> tuple[str, str]:
    """An address as its repository with the revision, and the rest from the slash on."""
    path = _parse(url).path
    repository = url.removesuffix(path).rstrip("/")
    return repository, url[len(repository) :]


class HubClient(Client):
    def __init__(self) -> None:
        self._tree = lru_cache(maxsize=16)(lambda root: Tree(partial(_page, root)))
        self._locations: dict[str, Location] = {}  # replaced entry by entry, oldest first, under the lock
        self._lock = threading.Lock()
        self._resolving = [threading.Lock() for _ in range(64)]  # by the address's hash, so that threads ask once

    def stat(self, url: str) -> FileInfo:
        path = _parse(url).path
        entry = self._tree(self._root(url)).entry(path) if path and not url.endswith("/") else None
        if entry is None:
            raise FileNotFoundError
        if entry.is_folder:
            raise IsADirectoryError(display(url))
        return FileInfo(url, entry.size, entry.blob_id)

    def get(self, url: str, start: int, stop: int | None, stamp: str | None = None) -> Reply:
        ranged = client.range_header(start, stop)
        location = self.locate(url) if ranged else None
        try:
            response = ask(
                "GET", location.url if location else _parse(url).resolver(), ranged | {"Accept-Encoding": "identity"}
            )
        except (Refused, FileNotFoundError) as error:
            if location is None or isinstance(error, client.Offline):
                raise
            # It has expired, or was signed for another machine. If access itself has ended, resolving will say so.
            self._keep(url, location._replace(url=""))
            raise Failed(f"the server that holds it refused: {str(error) or 'not found'}") from None
        if response.status_code == 416:
            return Reply(b"")
        return client.ranged(response.content, response.headers.get("Content-Range"), start, stop, None)

    def list(self, folder: str, prefix: str, deep: bool, page: str | None) -> Listing:
        root, path = split_address(folder)
        entries = self._tree(self._root(folder)).entries(path.strip("/"), deep)
        return Listing(
            [FileInfo(f"{root}/{entry.path}", entry.size, entry.blob_id) for entry in entries if not entry.is_folder],
            [f"{root}/{entry.path}" for entry in entries if entry.is_folder],
            None,
        )

    def pin(self, file: FileInfo) -> FileInfo:
        return file if is_fixed(file.url) else self.stat(self.at_commit(file.url))

    def at_commit(self, url: str) -> str:
        if is_fixed(url):
            return url
        place = _parse(url)
        commit = ask("GET", place.api("revision") + "?expand=sha").json()["sha"]
        return f"{place.written}@{commit}{split_address(url)[1]}"

    def locate(self, url: str) -> Location | None:
        if not is_fixed(url):
            return None
        with self._resolving[hash(url) % len(self._resolving)]:
            known = self._locations.get(url)
            if not known or not known.url or time.time() - known.found_at > _LOCATION_SECONDS:
                known = Location(_resolved(_parse(url).resolver()), max(time.time(), known.found_at if known else 0))
                self._keep(url, known)
            return known

    def learn(self, url: str, location: Location) -> None:
        known = self._locations.get(url)
        if not known or known.found_at < location.found_at:  # never one that has been refused here
            self._keep(url, location)

    def _keep(self, url: str, location: Location) -> None:
        with self._lock:
            self._locations.pop(url, None)
            self._locations[url] = location
            if len(self._locations) > _MOST_LOCATIONS:
                del self._locations[next(iter(self._locations))]

    def _root(self, url: str) -> str:
        return self.at_commit(split_address(url)[0])


def _resolved(resolver: str) -> str:
    """Where the hub sends a download. No range is named, as the signature of the answer could be bound to it."""
    for _ in range(_MOST_RENAMES):
        target: str = urljoin(resolver, ask("HEAD", resolver).headers.get("Location", ""))
        if target == resolver or "/resolve/" not in urlsplit(target).path:
            break
        resolver = target  # the repository has a new name
    return target


def _page(root: str, folder: str, deep: bool, page: str | None) -> TreePage:
    below = f"/{quote(folder, safe='')}" if folder else ""

    def attempt() -> TreePage:
        response = ask("GET", page or f"{_parse(root).api('tree')}{below}?recursive={str(deep).lower()}")
        entries = [
            TreeEntry(e["path"], e["type"] != "file", e.get("size", 0), e.get("oid", "")) for e in response.json()
        ]
        return TreePage(entries, response.links.get("next", {}).get("url"))

    try:
        return client.retried("list", f"{root}/{folder}", attempt)
    except FileNotFoundError:
        if page:  # half a listing must not pass for the whole
            raise StorageError(f"{display(root)} vanished while it was being listed.\nRun again.") from None
        raise


def ask(method: str, url: str, headers: dict[str, str] | None = None) -> Any:
    """Make one request, and return its response or raise what its status means. HEAD follows no redirect."""
    # Not the library's build_hf_headers, which may make an API call of its own in every process.
    sent = {"User-Agent": "prebake", **(headers or {})}
    to_hub = urlsplit(url)[:2] == urlsplit(constants.ENDPOINT)[:2]  # its download servers get no token
    if to_hub and not constants.HF_HUB_DISABLE_IMPLICIT_TOKEN and (token := get_token()):
        sent["Authorization"] = f"Bearer {token}"
    # The session is of requests or of httpx, by the library's version, and they name this option differently.
    session = get_session()
    options: Any = {"follow_redirects" if hasattr(session, "follow_redirects") else "allow_redirects": method != "HEAD"}
    try:
        response = session.request(method, url, headers=sent, timeout=client.TIMEOUT, **options)
    except OfflineModeIsEnabled:
        raise Offline("HF_HUB_OFFLINE is set", "Unset it, or download the files and give their paths.") from None
    status, told = response.status_code, response.headers
    if status < 300 or status == 416 or (method == "HEAD" and status < 400 and "Location" in told):
        return response
    if status == 429 and (reset := re.search(r"\bt=(\d+)", told.get("RateLimit", ""))):
        advice = "" if "Authorization" in sent else " A token in HF_TOKEN raises the limit."
        raise Throttled(_limit_reached(told.get("RateLimit-Policy", "")), float(reset[1]), advice)
    raise client.status_error(status, told.get("X-Error-Message", ""), _DENIED, told.get("Retry-After"))


def _limit_reached(policy: str) -> str:
    """The cause of a 429 in words, from a header such as `"fixed window";"api";q=500;w=300`."""
    match = re.search(r'"(\w+)"\s*;\s*q=(\d+)\s*;\s*w=(\d+)', policy)
    limit = f" of {match[2]} {_REQUEST_KINDS.get(match[1], 'requests')} in {match[3]} seconds" if match else ""
    return f"the hub's limit{limit} is reached (HTTP 429)"
