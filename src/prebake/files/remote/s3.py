"""s3://, through s3fs."""

from typing import Any

from prebake.errors import require
from prebake.files.base import FileInfo
from prebake.files.remote import client
from prebake.files.remote.client import Client, Failed, Listing, Refused, Reply, split_bucket
from prebake.files.remote.loop import close_at_exit, run

_DENIED = "Check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY or AWS_PROFILE, AWS_ENDPOINT_URL, and the bucket's policy."
_NO_CREDENTIALS = "No credentials were found. Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE."
_PASSING = ("RequestTimeout", "BadDigest", "IncompleteBody", "XAmzContentSHA256Mismatch", "SlowDown")
_HOPELESS = ("Credential", "Profile", "Token", "SSO", "ParamValidation", "Config", "Region", "SSLError", "ValueError")


class _Status(Exception):
    """A status that the caller asked to be told of."""


class S3Client(Client):
    def __init__(self) -> None:
        self._s3fs = require("s3fs", "s3")
        self._connect()

    def _connect(self, **options: Any) -> None:
        from fsspec.config import conf

        config = {
            "connect_timeout": client.TIMEOUT,
            "read_timeout": client.TIMEOUT,
            "max_pool_connections": 64,
            **conf.get("s3", {}).get("config_kwargs", {}),
            "retries": {"total_max_attempts": 1},
        }
        fs = self._s3fs.S3FileSystem(asynchronous=True, skip_instance_cache=True, config_kwargs=config, **options)
        fs.retries = 1
        close_at_exit(lambda: fs._s3.close())
        self._fs = fs

    def stat(self, url: str) -> FileInfo:
        if not split_bucket(url)[1] or url.endswith("/"):
            raise FileNotFoundError
        head = self._call("head_object", url)
        return FileInfo(url, head["ContentLength"], _stamp(head))

    def get(self, url: str, start: int, stop: int | None, stamp: str | None = None) -> Reply:
        try:
            reply = self._call("get_object", url, (416,), **client.range_header(start, stop))
        except _Status:
            return Reply(b"")
        return client.ranged(reply["Body"], reply.get("ContentRange"), start, stop, _stamp(reply))

    def list(self, folder: str, prefix: str, deep: bool, page: str | None) -> Listing:
        bucket, key = split_bucket(folder + "/")
        options = {"Delimiter": "" if deep else "/", "ContinuationToken": page, "Prefix": key + prefix}
        reply = self._call("list_objects_v2", f"s3://{bucket}", (), **{k: v for k, v in options.items() if v})
        objects = (FileInfo(entry["Key"], entry["Size"], _stamp(entry)) for entry in reply.get("Contents", ()))
        prefixes = (entry["Prefix"] for entry in reply.get("CommonPrefixes", ()))
        return client.bucket_listing(folder, objects, prefixes, reply.get("NextContinuationToken"))

    def put(self, url: str, body: bytes | str, replace: bool) -> None:
        if isinstance(body, bytes) and not replace:
            try:
                self._call("put_object", url, (400, 412, 501), Body=body, IfNoneMatch="*")
                return
            except _Status:  # it is there, or the store has no conditional writes
                pass
        if not replace:
            try:
                self.stat(url)
                return
            except FileNotFoundError:
                pass
        if isinstance(body, bytes):
            self._call("put_object", url, Body=body)
        else:
            self._run(lambda fs: fs._put_file(body, "/".join(split_bucket(url)), max_concurrency=2))

    def delete(self, url: str) -> None:
        self._call("delete_object", url)

    def _call(self, method: str, url: str, expect: tuple[int, ...] = (), /, **options: Any) -> Any:
        bucket, key = split_bucket(url)

        async def call(fs: Any) -> Any:
            reply = await fs._call_s3(method, Bucket=bucket, **({"Key": key} if key else {}), **fs.req_kw, **options)
            if (body := reply.get("Body")) is not None:
                try:
                    reply["Body"] = await body.read()
                finally:
                    body.close()
            return reply

        return self._run(call, expect)

    def _run(self, call: Any, expect: tuple[int, ...] = ()) -> Any:
        fs = self._fs
        try:
            return run(call(fs))
        except Exception as error:
            kind = type(error).__name__
            if kind == "NoCredentialsError" and not fs.anon:  # the bucket may be public
                self._connect(anon=True)
                return self._run(call, expect)
            response = getattr(error.__cause__ or error, "response", None)
            if not isinstance(response, dict):
                if any(word in kind for word in _HOPELESS):
                    raise Refused(str(error), _DENIED) from None
                raise
        status, problem = response["ResponseMetadata"]["HTTPStatusCode"], response.get("Error", {})
        code = str(problem.get("Code", ""))
        detail = f"{'' if code.isdecimal() else code} {problem.get('Message', '')}".strip()
        if code in _PASSING:
            raise Failed(detail)
        if status in expect:
            raise _Status
        raise client.status_error(status, detail, _NO_CREDENTIALS if fs.anon else _DENIED)


def _stamp(entry: dict[str, Any]) -> str:
    return str(entry.get("ETag", "")).strip('"') or f"{entry['LastModified']:%Y%m%d%H%M%S}"
