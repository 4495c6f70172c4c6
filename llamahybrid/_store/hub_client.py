"""Requests to the Hugging Face hub, with time limits and with errors that name the cure."""

from __future__ import annotations

import concurrent.futures
import contextlib
import hashlib
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from llamahybrid._formats.escaping import printable

T = TypeVar("T")
REFUSALS = (401, 403, 404)
READ_SECONDS = 30
GIVE_TOKEN = "give your token: `hf auth login`, HF_TOKEN, -hft or token="


class RefusedError(OSError):
    """The hub works, and says that there is no such thing for this user."""


@dataclass(frozen=True)
class RemoteFile:
    size: int
    content_hash: str  # the SHA-256 of a large file, and git's id of a small one
    is_large: bool

    def matches(self, path: Path) -> bool:
        if path.stat().st_size != self.size:
            return False
        digest = hashlib.new("sha256" if len(self.content_hash) == 64 else "sha1")
        digest.update(b"" if self.is_large else b"blob %d\0" % self.size)
        shown = {"desc": f"checking {path.name}", "unit": "B", "unit_scale": True, "leave": False}
        with (
            path.open("rb") as file,
            progress_bar()(total=self.size, disable=None, **shown) as progress,
        ):
            while block := file.read(1 << 22):
                digest.update(block)
                progress.update(len(block))
        return digest.hexdigest() == self.content_hash


@dataclass(frozen=True)
class Listing:
    commit: str
    files: dict[str, RemoteFile]


@dataclass(frozen=True)
class HubClient:
    name: str
    token: str | bool | None
    folders: dict[str, Any]  # the library's `cache_dir` or `local_dir`

    def listing(self, revision: str | None, seconds: float) -> Listing:
        from huggingface_hub import HfApi, get_session, hf_raise_for_status

        def ask() -> Listing:
            api, files = HfApi(token=self.token), {}
            commit = str(api.model_info(self.name, revision=revision, timeout=seconds).sha)
            # `list_repo_tree` has no time limit, and would go on retrying after we have given up.
            page = f"{api.endpoint}/api/models/{self.name}/tree/{commit}?recursive=true"
            while page:
                reply = get_session().get(page, headers=self._headers(), timeout=seconds)
                hf_raise_for_status(reply)
                for entry in (each for each in reply.json() if each["type"] == "file"):
                    content_hash = (entry.get("lfs") or entry)["oid"]
                    files[entry["path"]] = RemoteFile(
                        entry["size"], content_hash, bool(entry.get("lfs"))
                    )
                page = reply.links.get("next", {}).get("url", "")
            return Listing(commit, files)

        with self._explaining(f"cannot list the files of {self.name}"):
            return _within(seconds, ask)

    def commit_of(self, file: str, revision: str | None, seconds: float) -> str | None:
        """It raises if the hub would not send this file now."""
        from huggingface_hub import get_hf_file_metadata, hf_hub_url

        url = hf_hub_url(self.name, file, revision=revision)
        with self._explaining(f"cannot download {file}"):
            return _within(seconds, lambda: get_hf_file_metadata(url, self.token)).commit_hash

    def is_cached(self, file: str, commit: str) -> bool:
        """Its content, under any name."""
        return not self._download(file, commit, dry_run=True).will_download

    def download(self, file: str, revision: str | None, *, again: bool = False) -> Path:
        return Path(self._download(file, revision, force_download=again))

    def read(self, file: str, commit: str, start: int, end: int) -> bytes:
        """`HfFileSystem` would read a whole model into RAM from a mirror that ignores the range."""
        from huggingface_hub import hf_hub_url, hf_raise_for_status, utils

        helpers: Any = utils  # which does not declare its exports
        url = hf_hub_url(self.name, file, revision=commit)
        headers = self._headers() | {"Range": f"bytes={start}-{end - 1}"}
        with (
            self._explaining(f"cannot read the header of {file}"),
            helpers.http_stream_backoff("GET", url, headers=headers, timeout=READ_SECONDS) as reply,
        ):
            hf_raise_for_status(reply)
            is_part = reply.status_code == 206 or reply.headers.get("Content-Length") == str(end)
            if not is_part or len(part := reply.read()) != end - start:
                raise OSError("the hub does not send the part that was asked for")
            return bytes(part)

    def _headers(self) -> dict[str, str]:
        from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

        return build_hf_headers(token=self.token)

    def _download(self, file: str, revision: str | None, **options: Any) -> Any:
        from huggingface_hub import hf_hub_download

        options |= self.folders | {"token": self.token, "tqdm_class": progress_bar()}
        with self._explaining(f"cannot download {file}"):
            return hf_hub_download(self.name, file, revision=revision, **options)

    @contextlib.contextmanager
    def _explaining(self, failure: str) -> Iterator[None]:
        from huggingface_hub import errors

        try:
            yield
        except errors.GatedRepoError as error:
            advice = f"accept its terms on its page, and {GIVE_TOKEN}"
            raise RefusedError(f"{self.name} is gated; {advice}") from error
        except errors.RevisionNotFoundError as error:
            raise RefusedError(f"{self.name} has no such branch, tag or commit") from error
        except Exception as error:  # its HTTP library, and so the types, change with its version
            status = getattr(getattr(error, "response", None), "status_code", None)
            if status in REFUSALS:
                advice = f"check the name or, if it is private or gated, {GIVE_TOKEN}"
                raise RefusedError(f"the hub answers {status} for {self.name}; {advice}") from error
            lines = [f"the hub answers {status}"] if status else str(error).strip().splitlines()
            raise OSError(f"{failure}: {next(iter(lines), repr(error))}") from error


def _within(seconds: float, request: Callable[[], T]) -> T:
    """The library's own limits cover neither DNS nor a reply that trickles."""
    from huggingface_hub import get_session

    def run() -> None:
        try:
            answer.set_result(request())
        except Exception as error:
            answer.set_exception(error)

    get_session()  # reading the certificates is not the hub's delay
    answer: concurrent.futures.Future[T] = concurrent.futures.Future()
    threading.Thread(target=run, daemon=True).start()  # a pool's thread would hold up the exit
    if not concurrent.futures.wait([answer], seconds).done:
        raise TimeoutError(f"the hub has not answered in {seconds:g} s")
    return answer.result()


def progress_bar() -> Any:
    """The library's class of progress bars, but a file's name cannot command the terminal."""
    from huggingface_hub.utils.tqdm import tqdm

    class Bar(tqdm):
        def __init__(self, *, desc: str = "", **options: Any) -> None:
            super().__init__(desc=printable(desc), **options)  # type: ignore[no-untyped-call]

    return Bar
