"""S3 and the stores that speak its protocol. s3fs's private names are here.

s3fs's files upload one part at a time, in order, and commit when they are closed, so its client is called directly.
That retries requests by itself, though not the reading of a response's body.

A writer may stall between a check of its lock and the request that follows, and send that hours later. So a fenced
change first gets something to be conditional on, then checks the lock, and then acts. For a write that is a multipart
upload, which the next holder of the lock aborts. For a removal it is the object's ETag.
"""

import contextlib
import errno
import secrets
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from fsspec.asyn import sync

from safeckpt.runtime.workers import Workers
from safeckpt.storage.common.interface import LOCK_BYTES, Fence, Info, Seen, Sink, replaced, unfenced
from safeckpt.storage.remote.parts import PartsSink, part_size
from safeckpt.storage.remote.store import DENIED, IN_FLIGHT, Store
from safeckpt.storage.remote.url import Url

_PIECE = 1 << 20
# The server moves these bytes, so no memory of ours limits them. Several parts are still faster than one.
_COPIED_PART = 64 << 20
# Enough of a file's start to hold its header's checksum.
_TELLING_BYTES = 64
_TAKEN = ("PreconditionFailed", "ConditionalRequestConflict", "412")
_NO_CONDITIONS = ("NotImplemented", "ParamValidationError")  # from the store, or from an old client
_BUSY = ("429", "500", "502", "503", "504", "SlowDown", "InternalError", "ServiceUnavailable")
_DENIED_CODES = ("InvalidToken", "TokenRefreshRequired")


class _BodyLostError(Exception):
    pass


def _code_of(error: BaseException) -> str:
    response = getattr(error.__cause__ or error, "response", None)
    return str(response.get("Error", {}).get("Code", "")) if isinstance(response, dict) else type(error).__name__


class S3Store(Store):
    checks_versions = can_share = True
    _client_retries = True

    def _explained(self, error: Exception) -> tuple[int, str]:
        code, kind = _code_of(error), type(error).__name__
        if isinstance(error, _BodyLostError):
            return errno.ECONNRESET, f"The connection was lost ({error})"
        if code == "NoSuchBucket":
            return errno.ENOENT, "There is no such bucket. Create it, or check its name and the endpoint_url"
        if code == "NoSuchUpload":
            return errno.EIO, "The upload was aborted by someone else, or by a rule of the bucket. Save again"
        if code == "InvalidObjectState":
            return errno.EACCES, "It is in an archive class of storage. Restore it first"
        if code == "408":  # which the client does not retry
            return errno.ETIMEDOUT, "The store timed out"
        if code in _BUSY:
            fix = "To outlast longer outages, raise AWS_MAX_ATTEMPTS"
            return errno.EIO, f"The store is failing or throttling ({code}), and the client has given up. {fix}"
        if kind in ("ParamValidationError", "TypeError"):
            return (
                errno.EINVAL,
                f"Check the bucket's name and storage_options: {str(error).partition(': Bucket name')[0]}",
            )
        if "Credential" in kind or code in _DENIED_CODES:
            return errno.EACCES, f"{error}. {DENIED}"
        if "Connect" in kind or "Timeout" in kind:
            return errno.EIO, f"The store cannot be reached ({error}). Check the network and the endpoint_url"
        return super()._explained(error)

    def _request(self, url: Url, method: str, *, unless: tuple[str, ...] = (), **arguments: Any) -> Any:
        """None if the store answers with one of the error codes in `unless`."""
        bucket, key, _ = self._fs.split_path(url.key)
        where = {"Bucket": bucket} | ({} if "Prefix" in arguments else {"Key": key})

        def ask() -> Any:
            try:
                return self._fs.call_s3(method, **where, **arguments)
            except Exception as error:
                if _code_of(error) in unless:
                    return None
                raise

        return self._call(url, ask)

    def _prefix(self, url: Url) -> str:
        key: str = self._fs.split_path(url.key)[1]
        return f"{key}/" if key else ""

    def file_info(self, url: Url) -> Info | None:
        is_named = self._prefix(url) and not url.endswith("/")
        found = self._request(url, "head_object", unless=("404", "NoSuchKey", "NoSuchBucket")) if is_named else None
        return Info(found["ContentLength"], version=found.get("ETag", "")) if found else None

    def info(self, url: Url) -> Info | None:
        if (found := self.file_info(url)) is not None:
            return found
        page = self._request(url, "list_objects_v2", Prefix=self._prefix(url), MaxKeys=1)
        return Info(0, is_folder=True) if page.get("Contents") or not self._prefix(url) else None

    def names_in(self, url: Url, *, deep: bool = False) -> list[str]:
        prefix, keys = self._prefix(url), []
        arguments: dict[str, Any] = {"Prefix": prefix} | ({} if deep else {"Delimiter": "/"})
        while True:
            page = self._request(url, "list_objects_v2", **arguments)
            # A key that ends in a slash is a console's way to show an empty folder.
            keys += [each["Key"] for each in page.get("Contents", ()) if not each["Key"].endswith("/")]
            keys += [each["Prefix"][:-1] for each in page.get("CommonPrefixes", ())]
            if not page.get("IsTruncated"):
                return [key[len(prefix) :] for key in dict.fromkeys(keys) if len(key) > len(prefix)]
            arguments["ContinuationToken"] = page["NextContinuationToken"]

    async def _get(self, url: Url, *, unless: tuple[str, ...], **arguments: Any) -> Any:
        """As `_request`, for a response whose body has to be read on the client's loop."""
        bucket, key, _ = self._fs.split_path(url.key)
        try:
            return await self._fs._call_s3("get_object", Bucket=bucket, Key=key, **arguments)
        except OSError as error:
            if _code_of(error) in unless:
                return None
            raise

    def read_into(self, url: Url, info: Info, out: memoryview, offset: int) -> None:
        done = 0

        async def fetch() -> bool:
            nonlocal done
            span, same = (
                f"bytes={offset + done}-{offset + len(out) - 1}",
                {"IfMatch": info.version} if info.version else {},
            )
            changed = ("PreconditionFailed", "412", "NoSuchKey", "InvalidRange")
            if (response := await self._get(url, unless=changed, Range=span, **same)) is None:
                return False
            body = response["Body"]
            try:
                if response["ContentLength"] != len(out) - done or response.get("ETag", info.version) != info.version:
                    return False
                while piece := await body.read(_PIECE):
                    out[done : done + len(piece)] = piece
                    done += len(piece)
            except Exception as error:
                if done < len(out):
                    raise _BodyLostError(type(error).__name__) from None
            finally:
                body.close()
            return done == len(out)

        if out and not self._call(url, lambda: sync(self._fs.loop, fetch)):
            raise replaced(url)

    def peek(self, url: Url) -> Seen | None:
        async def fetch() -> Seen | None:
            if (response := await self._get(url, unless=("404", "NoSuchKey"))) is None:
                return None
            try:
                return Seen((await response["Body"].read())[:LOCK_BYTES], response.get("ETag", ""))
            except Exception as error:
                raise _BodyLostError(type(error).__name__) from None
            finally:
                response["Body"].close()

        seen: Seen | None = self._call(url, lambda: sync(self._fs.loop, fetch))
        return seen

    def swap(self, url: Url, old: Seen | None, new: bytes | None) -> None:
        version = old.version if old else None
        if new is None:
            self._if_unchanged(url, version, "delete_object")
        else:
            self._if_unchanged(url, version, "put_object", Body=new)

    def _if_unchanged(self, url: Url, version: str | None, method: str, fence: Fence = unfenced, **rest: Any) -> None:
        """Make the request if the object has this ETag, or for None if there is no object."""
        condition = {"IfNoneMatch": "*"} if version is None else {"IfMatch": version}
        fence()
        if self._request(url, method, unless=(*_TAKEN, *_NO_CONDITIONS, "NoSuchKey", "404"), **condition, **rest):
            return
        if ((now := self.file_info(url)) and now.version) == version:  # a store may know no conditions
            fence()
            self._request(url, method, unless=("NoSuchKey",), **rest)

    @contextlib.contextmanager
    def upload(self, url: Url, size: int, fence: Fence = unfenced, *, only_new: bool = False) -> Iterator[Sink]:
        if size <= (part_size(url, size) if fence is unfenced else 0):
            content = [b""]
            yield (sink := PartsSink(url, size, content.insert, Workers(0)))
            sink.finish()
            fence()
            self._publish(url, size, content[0], only_new, "put_object", Body=content[0])
            return
        start = bytearray()

        def send(number: int, data: bytes) -> None:
            add_part(number, "upload_part", Body=data)
            start.extend(data[: _TELLING_BYTES * (number == 0)])

        with self._multipart(url, size, start, fence, only_new) as add_part, Workers(IN_FLIGHT) as workers:
            yield (sink := PartsSink(url, size, send, workers))
            sink.finish()

    def share(self, source: Url, target: Url, version: str, /, fence: Fence = unfenced) -> None:
        """In parts even if it is small, since only those can be fenced."""
        bucket, key, _ = self._fs.split_path(source.key)
        origin = {"Bucket": bucket, "Key": key}
        if (found := self.file_info(source)) is None:
            raise replaced(source)
        size, start = found.size, bytearray(min(_TELLING_BYTES, found.size))
        self.read_into(source, Info(size, version=version), memoryview(start), 0)
        step = max(_COPIED_PART, part_size(target, size))
        with (
            self._multipart(target, size, start, fence, only_new=True) as add_part,
            # Not CopySourceIfMatch: some stores ignore it, and SeaweedFS holds it to another ETag than it reports.
            self._unchanged(source, version),
            Workers(IN_FLIGHT) as workers,
        ):
            ranges = (f"bytes={at}-{min(at + step, size) - 1}" for at in range(0, size, step))
            # S3 refuses a range of an object of less than 5 MB.
            spans = [{"CopySourceRange": each} for each in ranges] if size > step else [{}]
            copy = partial(add_part, method="upload_part_copy", CopySource=origin)
            for job in [workers.submit(partial(copy, number, **span)) for number, span in enumerate(spans)]:
                job.result()

    @contextlib.contextmanager
    def _multipart(
        self, url: Url, size: int, start: bytearray, fence: Fence, only_new: bool
    ) -> Iterator[Callable[..., None]]:
        """Gives what makes the request for a part. By the end of the block, `start` has the object's first bytes."""
        upload = self._request(url, "create_multipart_upload")["UploadId"]
        parts: dict[int, dict[str, Any]] = {}

        def add_part(number: int, method: str, **arguments: Any) -> None:
            answer = self._request(url, method, UploadId=upload, PartNumber=number + 1, **arguments)
            answer = answer.get("CopyPartResult", answer)
            # A checksum that the user has asked the store for must be repeated at the end.
            asked = f"Checksum{self._fs.s3_additional_kwargs.get('ChecksumAlgorithm', '?')}"
            parts[number] = {"PartNumber": number + 1} | {key: answer[key] for key in ("ETag", asked) if key in answer}

        try:
            yield add_part
            fence()
            listed = {"Parts": [parts[number] for number in sorted(parts)]}
            self._publish(
                url, size, start, only_new, "complete_multipart_upload", UploadId=upload, MultipartUpload=listed
            )
        except BaseException:
            with contextlib.suppress(OSError):  # the first failure is the one to report; a sweep follows
                self._abort(url, upload)
            raise

    def _publish(self, url: Url, size: int, start: bytes | bytearray, only_new: bool, method: str, **rest: Any) -> None:
        refusals = ("NoSuchUpload", *_TAKEN)
        if only_new and self._request(url, method, IfNoneMatch="*", unless=(*refusals, *_NO_CONDITIONS), **rest):
            return
        is_open = not only_new or self.file_info(url) is None  # a store may know no conditions
        if is_open and self._request(url, method, unless=refusals, **rest):
            return
        # If the answer was lost, the client has asked again for what is done.
        if not self._holds(url, size, start):
            raise OSError(errno.EIO, "Another writer has put its own there, or has aborted this upload", str(url))

    def _holds(self, url: Url, size: int, start: bytes | bytearray) -> bool:
        if (info := self.info(url)) is None or info.size != size:
            return False
        self.read_into(url, info, found := memoryview(bytearray(len(start))), 0)
        return bytes(found) == start

    def _abort(self, url: Url, upload: str) -> None:
        self._request(url, "abort_multipart_upload", UploadId=upload, unless=("NoSuchUpload",))

    def remove(self, url: Url, /, fence: Fence = unfenced, *, may_return: bool = False) -> None:
        if fence is unfenced:
            self._request(url, "delete_object", unless=("NoSuchKey",))
            return
        if may_return:  # with the same ETag, so first it gets bytes that no other writer would put there
            with self.upload(url, len(unique := secrets.token_bytes()), fence) as sink:
                sink.write(memoryview(unique), 0)
        if (found := self.file_info(url)) is not None:
            self._if_unchanged(url, found.version, "delete_object", fence)

    def copy(self, source: Url, target: Url) -> bool:
        self._call(target, lambda: self._fs.cp_file(source.key, target.key))  # in parts, if it is large
        return True

    def drop_uploads(
        self, url: Url, *, idle_for: float, fence: Fence = unfenced, only: Callable[[str], bool] | None = None
    ) -> None:
        bucket, key, _ = self._fs.split_path(url.key)
        arguments, found = dict[str, Any](Prefix=self._prefix(url) if url.endswith("/") else key), []
        while True:
            page = self._request(url, "list_multipart_uploads", **arguments)
            found += page.get("Uploads", ())
            if not page.get("IsTruncated"):
                break
            arguments |= {"KeyMarker": page["NextKeyMarker"], "UploadIdMarker": page["NextUploadIdMarker"]}
        for upload in (each for each in found if url.endswith("/") or each["Key"] == key):
            place = Url(url, self, f"{bucket}/{upload['Key']}")
            if only is not None and not only(upload["Key"].removeprefix(arguments["Prefix"])):
                continue
            if not idle_for or self._idle_since_last_part(place, upload["UploadId"]) >= idle_for:
                fence()
                self._abort(place, upload["UploadId"])

    def _idle_since_last_part(self, url: Url, upload: str) -> float:
        """One with no part takes no room, and may only just have begun."""
        arguments, times = dict[str, Any](UploadId=upload), []
        while page := self._request(url, "list_parts", unless=("NoSuchUpload",), **arguments):
            times += [part["LastModified"].timestamp() for part in page.get("Parts", ())]
            if not page.get("IsTruncated"):
                break
            arguments["PartNumberMarker"] = page["NextPartNumberMarker"]
        return time.time() - float(max(times)) if times else 0
