"""A repository on the Hugging Face hub, through the hub's own cache."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import shutil
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from llamahybrid._formats.files import StrPath

REFUSALS = (401, 403, 404)


def cached_repositories() -> list[Repository]:
    from huggingface_hub import constants

    folders = sorted(Path(constants.HF_HUB_CACHE).expanduser().glob("models--*"))
    names = (folder.name.removeprefix("models--").replace("--", "/", 1) for folder in folders)
    return [Repository(name, offline=True) for name in names]


@dataclass
class Repository:
    name: str
    token: str | None = None
    offline: bool = False
    cache_dir: StrPath | None = None
    local_dir: StrPath | None = None

    def files(self) -> dict[str, int]:
        """With their sizes. Where the hub cannot be asked, those that have been downloaded."""
        return self._listing

    @functools.cached_property
    def _listing(self) -> dict[str, int]:
        import huggingface_hub as hub

        try:
            with self._explaining(f"cannot list the files of {self.name}"):
                if self.offline:
                    raise OSError("it is not in the cache, and --offline forbids the hub")
                if self._copies():  # without a network, the listing would retry for half a minute
                    hub.get_session().head(hub.HfApi().endpoint, timeout=10)
                entries = hub.list_repo_tree(self.name, recursive=True, token=self.token)
                return {each.path: each.size for each in entries if hasattr(each, "size")}
        except OSError:
            if not (kept := self.downloaded()):
                raise
        self.offline = True
        return {file: path.stat().st_size for file, path in sorted(kept.items())}

    def downloaded(self) -> dict[str, Path]:
        """Each file's newest copy."""
        paths = [(copy, path) for copy in reversed(self._copies()) for path in copy.rglob("*")]
        return {path.relative_to(copy).as_posix(): path for copy, path in paths if path.is_file()}

    def partial_downloads(self) -> list[Path]:
        return sorted(self._folder().glob("blobs/*.partial"))

    def check_space(self, files: Sequence[str]) -> None:
        kept = {file: path.stat().st_size for file, path in self.downloaded().items()}
        sizes = {file: self.files().get(file, 0) for file in files}
        needed = sum(size for file, size in sizes.items() if kept.get(file) != size)
        needed -= sum(path.stat().st_size for path in self.partial_downloads())
        if needed > 0 and needed > (free := shutil.disk_usage(self.destination()).free):
            raise OSError(
                f"{self.name} needs {needed / 1e9:.1f} GB more in {self.destination()}, which has "
                f"{free / 1e9:.1f} GB free; make room (`llamahybrid list`), or set HF_HOME to another drive"
            )

    def destination(self) -> Path:
        (folder := Path(self.local_dir or self._cache())).mkdir(parents=True, exist_ok=True)
        return folder

    def read(self, file: str, start: int, size: int) -> bytes:
        """A part of a file on the hub."""
        import huggingface_hub as hub
        from huggingface_hub import utils

        helpers: Any = utils  # which does not declare its exports
        end = min(start + size, self.files()[file])
        headers = helpers.build_hf_headers(token=self.token) | {"Range": f"bytes={start}-{end - 1}"}
        with self._explaining(f"cannot read the header of {file}"):
            url = hub.hf_hub_url(self.name, file)
            helpers.hf_raise_for_status(
                response := helpers.http_backoff("GET", url, headers=headers)
            )
            if len(response.content) != end - start:
                raise OSError("the hub does not send the part that was asked for")
            return bytes(response.content)

    def remove(self, files: Sequence[str]) -> None:
        """Every copy, and its blob unless another file links to it."""

        def blobs(links: Iterable[Path]) -> set[str]:
            return {os.path.normpath(at.parent / at.readlink()) for at in links if at.is_symlink()}

        doomed = [copy / file for copy in self._copies() for file in files]
        orphans = blobs(doomed)
        for path in doomed:
            path.unlink(missing_ok=True)
        for blob in orphans - blobs(self._folder().glob("snapshots/**/*")):
            Path(blob).unlink(missing_ok=True)
        if not (self.downloaded() or any(self._folder().glob("blobs/*"))):
            shutil.rmtree(self._folder())

    def fetch(self, shards: Sequence[str]) -> str:
        """The local path of the first."""
        import huggingface_hub as hub

        if self.offline:
            for copy in self._copies():
                if all((copy / shard).is_file() for shard in shards):
                    return str(copy / shards[0])
            raise OSError(f"a part of {shards[0]} has not been downloaded, and the hub is offline")
        paths = []
        for shard in shards:
            with self._explaining(f"cannot download {shard} (the same command goes on with it)"):
                if not self.local_dir:
                    self._download_resumably(shard)
                folders: dict[str, Any] = {
                    "cache_dir": self._cache(),
                    "local_dir": self.local_dir,
                }
                paths.append(hub.hf_hub_download(self.name, shard, token=self.token, **folders))
        return str(paths[0])

    def _cache(self) -> Path:
        from huggingface_hub import constants

        return Path(self.cache_dir or constants.HF_HUB_CACHE).expanduser()

    def _folder(self) -> Path:
        return self._cache() / f"models--{self.name.replace('/', '--')}"

    def _copies(self) -> list[Path]:
        """The newest first."""
        snapshots = sorted(self._folder().glob("snapshots/*"), key=lambda at: -at.stat().st_mtime)
        return [Path(self.local_dir)] if self.local_dir else snapshots

    def _download_resumably(self, file: str) -> None:
        """To where the hub's library will find it. On its own it discards a partial download."""
        import filelock
        import huggingface_hub as hub
        from huggingface_hub import constants, file_download
        from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

        url = hub.hf_hub_url(self.name, file)
        remote = hub.get_hf_file_metadata(url, token=self.token)
        if (
            not (remote.etag and remote.commit_hash and remote.size)
            or remote.size > constants.MAX_HTTP_DOWNLOAD_SIZE
        ):
            return
        blob = self._folder() / "blobs" / Path(remote.etag).name
        in_snapshot = self._folder() / "snapshots" / remote.commit_hash / file
        if blob.exists() or in_snapshot.exists():
            return
        partial = blob.with_name(f"{blob.name}.partial")
        (lock := self._cache() / ".locks" / self._folder().name / f"{blob.name}.lock").parent.mkdir(
            parents=True, exist_ok=True
        )
        blob.parent.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(lock):
            if blob.exists() or in_snapshot.exists():  # another process has fetched it
                return
            with partial.open("ab") as out:
                headers, n_kept = build_hf_headers(token=self.token), out.tell()
                file_download.http_get(
                    url,
                    out,
                    resume_size=n_kept,
                    headers=headers,
                    expected_size=remote.size,
                    displayed_filename=file,
                )
            if n_kept and len(remote.etag) == 64 and _sha256(partial) != remote.etag:
                partial.unlink()
                raise OSError("the part from before was damaged, and has been removed")
            # Without links, as is usual on Windows, the library would copy a blob.
            target = blob if file_download.are_symlinks_supported(self._cache()) else in_snapshot
            target.parent.mkdir(parents=True, exist_ok=True)
            partial.replace(target)

    @contextlib.contextmanager
    def _explaining(self, failure: str) -> Iterator[None]:
        from huggingface_hub.errors import GatedRepoError

        token = "give your token: `hf auth login`, HF_TOKEN or -hft"
        try:
            yield
        except GatedRepoError as error:
            raise OSError(
                f"{self.name} is gated; accept its terms on its page, and {token}"
            ) from error
        except Exception as error:  # its HTTP library, and so the types, change with its version
            status = getattr(getattr(error, "response", None), "status_code", None)
            if status in REFUSALS:
                advice = f"check the name or, if it is private or gated, {token}"
                raise OSError(f"the hub answers {status} for {self.name}; {advice}") from error
            reason = next(iter(str(error).strip().splitlines()), repr(error))
            raise OSError(f"{failure}: {reason}") from error


def _sha256(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 24):
            digest.update(block)
    return digest.hexdigest()
