"""gs://. gcsfs finds the endpoint and the credentials; its own requests are not used, as they retry by themselves."""

import base64
import hashlib
import io
import json
import os
from typing import Any
from urllib.parse import quote, urlencode

from prebake.errors import require
from prebake.files.base import FileInfo
from prebake.files.remote import client
from prebake.files.remote.client import Client, Failed, Listing, Refused, Reply, split_bucket
from prebake.files.remote.http import Response, Session

_DENIED = "Set GOOGLE_APPLICATION_CREDENTIALS or run gcloud auth application-default login; check the bucket's policy."


class GcsClient(Client):
    def __init__(self) -> None:
        gcsfs = require("gcsfs", "gcs")
        options = {"token": "anon"} if os.environ.get("STORAGE_EMULATOR_HOST", "default") not in ("", "default") else {}
        try:
            self._fs = gcsfs.core.GCSFileSystem(asynchronous=True, skip_instance_cache=True, **options)
        except Exception as error:
            raise Refused(f"the credentials cannot be loaded ({type(error).__name__})", _DENIED) from None
        self._endpoint = self._fs.base.removesuffix("/storage/v1/")
        self._session = Session()

    def stat(self, url: str) -> FileInfo:
        if not split_bucket(url)[1] or url.endswith("/"):
            raise FileNotFoundError
        with self._ask("GET", _object(url)) as response:
            return _info(json.loads(response.read()))._replace(url=url)

    def get(self, url: str, start: int, stop: int | None, stamp: str | None = None) -> Reply:
        # Accepting gzip gets the bytes as stored; otherwise an object marked as encoded is unpacked and ranges ignored.
        headers = client.range_header(start, stop) | {"Accept-Encoding": "gzip"}
        with self._ask("GET", "/download" + _object(url), {"alt": "media"}, headers, expect=416) as response:
            if response.status == 416:
                return Reply(b"")
            told = response.headers
            return client.ranged(response.read(), told.get("Content-Range"), start, stop, told.get("X-Goog-Generation"))

    def list(self, folder: str, prefix: str, deep: bool, page: str | None) -> Listing:
        bucket, key = split_bucket(folder + "/")
        query = {"prefix": key + prefix, "delimiter": "" if deep else "/", "pageToken": page}
        with self._ask("GET", f"/storage/v1/b/{bucket}/o", query) as response:
            reply = json.loads(response.read())
        objects = map(_info, reply.get("items", ()))
        return client.bucket_listing(folder, objects, reply.get("prefixes", ()), reply.get("nextPageToken"))

    def put(self, url: str, body: bytes | str, replace: bool) -> None:
        bucket, key = split_bucket(url)
        with io.BytesIO(body) if isinstance(body, bytes) else open(body, "rb") as file:
            digest = hashlib.file_digest(file, lambda: hashlib.md5(usedforsecurity=False)).digest()
            file.seek(0)
            parts = self._session.aiohttp.MultipartWriter("related")
            parts.append_json({"name": key, "md5Hash": base64.b64encode(digest).decode()})
            parts.append(file, {"Content-Type": "application/octet-stream"})
            query = {"uploadType": "multipart", "ifGenerationMatch": None if replace else "0"}
            with self._ask("POST", f"/upload/storage/v1/b/{bucket}/o", query, expect=412, data=parts) as response:
                response.read()

    def delete(self, url: str) -> None:
        with self._ask("DELETE", _object(url)):
            pass

    def _ask(
        self,
        method: str,
        path: str,
        query: dict[str, Any] | None = None,
        headers: dict[str, str] | None = None,
        expect: int = 200,
        **options: Any,
    ) -> Response:
        query, headers = dict(query or {}), dict(headers or {})
        if payer := self._fs.requester_pays:
            query["userProject"] = payer if isinstance(payer, str) else self._fs.project
        self._fs.credentials.apply(headers)
        encoded = urlencode({name: value for name, value in query.items() if value}, quote_via=quote)
        response = self._session.request(method, f"{self._endpoint}{path}?{encoded}", headers, **options)
        if response.status < 300 or response.status == expect:
            return response
        with response:
            try:
                detail = str(json.loads(response.read())["error"]["message"])
            except (ValueError, KeyError, TypeError):
                detail = ""
        raise Failed(detail) if "MD5" in detail else response.error(_DENIED, detail)


def _object(url: str) -> str:
    bucket, key = split_bucket(url)
    return f"/storage/v1/b/{bucket}/o/{quote(key, safe='')}"


def _info(item: dict[str, Any]) -> FileInfo:
    return FileInfo(item["name"], int(item["size"]), str(item["generation"]))
