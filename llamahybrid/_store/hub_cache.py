"""A repository in huggingface_hub's cache. That library adds the files, and deletes them.

The cache's documented layout is read directly. `scan_cache_dir` would walk every other
repository before a model could start, and it leaves out one that has a single broken link.
"""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Collection, Iterator
from pathlib import Path

from llamahybrid._formats.files import StrPath
from llamahybrid._store.kept import MAIN, KeptFile

PREFIX = "models--"


def cache_folders(cache_dir: StrPath | None = None) -> list[Path]:
    """Downloads go to the first. Setting LLAMA_CACHE does not hide the hub's own cache."""
    from huggingface_hub import constants

    named = [cache_dir] if cache_dir else [os.environ.get("LLAMA_CACHE"), constants.HF_HUB_CACHE]
    return list(dict.fromkeys(Path(each).expanduser().resolve() for each in named if each))


def cached_names(cache_dir: StrPath | None = None) -> list[str]:
    folders = (at for cache in cache_folders(cache_dir) for at in cache.glob(f"{PREFIX}*"))
    return sorted({folder.name.removeprefix(PREFIX).replace("--", "/") for folder in folders})


class HubCache:
    def __init__(self, name: str, cache_dir: StrPath | None = None) -> None:
        # The hub ignores a name's case, and its library would download the files again.
        alike = [each for each in cached_names(cache_dir) if each.lower() == name.lower()]
        self.name = alike[0] if alike and name not in alike else name
        self.destination, *_ = caches = cache_folders(cache_dir)
        self._folders = [cache / (PREFIX + self.name.replace("/", "--")) for cache in caches]

    def files(self) -> list[KeptFile]:
        """The main branch's come first, and then the newest."""
        ranked = [each for folder in self._folders for each in _ranked_files(folder)]
        return [file for _, file in sorted(ranked, key=lambda each: each[0], reverse=True)]

    def leftovers(self) -> list[Path]:
        """Of GGUF downloads that were killed. The rest belongs to other programs."""
        linked = {file.path.resolve() for file in self.files()}
        blobs = sorted(blob for folder in self._folders for blob in folder.glob("blobs/*"))
        return [blob for blob in blobs if blob.resolve() not in linked and _is_leftover(blob)]

    def remove(self, paths: Collection[Path]) -> None:
        """A file's content stays if another name, here or in another repository, links to it."""
        for folder in self._folders:
            if any(path.is_relative_to(folder) for path in paths):
                _remove(folder, paths)


def _refs(folder: Path) -> dict[Path, str]:
    refs = filter(Path.is_file, folder.glob("refs/**/*"))
    return {ref: ref.read_text(encoding="utf-8", errors="replace") for ref in refs}


def _ranked_files(folder: Path) -> Iterator[tuple[tuple[bool, float], KeptFile]]:
    refs, main = _refs(folder), folder / "refs" / MAIN
    main_moved = main.stat().st_mtime if main in refs else 0
    for snapshot in folder.glob("snapshots/*"):
        commit = snapshot.name
        names = {at.relative_to(main.parent).as_posix() for at in refs if refs[at] == commit}
        for path in filter(Path.is_file, snapshot.rglob("*")):
            # A later download moves `main` on, and leaves the earlier ones without a name.
            was_main = (added := path.lstat().st_mtime) <= main_moved
            revisions = frozenset(names or [MAIN] * was_main)
            blob = path.readlink().name if path.is_symlink() else None
            file = KeptFile(
                path.relative_to(snapshot).as_posix(), snapshot, commit, revisions, blob
            )
            yield (MAIN in names, added), file


def _is_leftover(blob: Path) -> bool:
    if blob.is_symlink() or not blob.is_file():
        return False
    with blob.open("rb") as file:
        return blob.suffix == ".partial" or file.read(4) == b"GGUF"


def _remove(folder: Path, paths: Collection[Path]) -> None:
    from huggingface_hub import scan_cache_dir

    _drop_broken_links(folder)
    cache = scan_cache_dir(folder.parent)
    if not (found := next((each for each in cache.repos if each.repo_path == folder), None)):
        reasons = "; ".join(str(each) for each in cache.warnings if folder.name in str(each))
        raise OSError(f"{folder} is damaged, so nothing has been removed: {reasons}")
    files = [file for revision in found.revisions for file in revision.files]
    doomed = [file for file in files if file.file_path in paths]
    (deletion := cache.delete_files(*doomed)).execute()
    if stuck := [blob for blob in deletion.blobs if blob.exists()]:  # the library only logs it
        raise OSError(f"cannot remove {stuck[0]}: it is in use, or belongs to another user")
    if len(doomed) == len(files) and not any(folder.glob("blobs/*")):
        commits = (revision.commit_hash for revision in found.revisions)
        # A fork has the same commits, so the library is shown this repository alone.
        dataclasses.replace(cache, repos=frozenset([found])).delete_revisions(*commits).execute()


def _drop_broken_links(folder: Path) -> None:
    """They lead nowhere, and the library removes nothing from a repository that has one."""
    links = [at for at in folder.glob("snapshots/**/*") if at.is_symlink() and not at.exists()]
    commits = {snapshot.name for snapshot in folder.glob("snapshots/*")}
    for path in links + [ref for ref, commit in _refs(folder).items() if commit not in commits]:
        path.unlink()
