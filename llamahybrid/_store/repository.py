"""A repository on the Hugging Face hub: when a kept model serves, and when it is downloaded."""

from __future__ import annotations

import contextlib
import shutil
import warnings
from collections.abc import Callable, Collection, Sequence
from pathlib import Path

from llamahybrid._formats.files import StrPath
from llamahybrid._formats.gguf_facts import shard_names
from llamahybrid._store.hub_cache import HubCache
from llamahybrid._store.hub_client import HubClient, Listing, RefusedError, RemoteFile
from llamahybrid._store.kept import MAIN, KeptFile, size_on_disk, whole_copies
from llamahybrid._store.local_folder import LocalFolder

# How long the hub may take to list the files: for a kept model, for an update of one, and else.
KEPT_SECONDS, UPDATE_SECONDS, NEEDED_SECONDS = 3, 8, 30


class Repository:
    """A kept model is replaced by the hub's newer upload only with `update` or a `revision`."""

    def __init__(
        self,
        name: str,
        *,
        token: str | bool | None = None,
        revision: str | None = None,
        offline: bool = False,
        update: bool = False,
        cache_dir: StrPath | None = None,
        local_dir: StrPath | None = None,
    ) -> None:
        self._place = LocalFolder(name, local_dir) if local_dir else HubCache(name, cache_dir)
        self.name, self.update = self._place.name, update
        self._revision, self._offline = revision, offline
        self._wants_latest = update or bool(revision)
        folders: dict[str, StrPath | None] = {"cache_dir": cache_dir}
        folders["local_dir" if local_dir else "cache_dir"] = self._place.destination
        self._hub = HubClient(self.name, token, folders)
        self._listing: Listing | None = None
        self._failure = OSError(
            f"what you named of {self.name} is not in the cache, and the hub is not to be asked"
        )
        self._waited = 0

    def kept_files(self) -> dict[str, int]:
        """With their sizes. A split model's files count only if they are all there."""
        kept = self._usable()
        models = {shard_names(file.name)[0] for file in kept}
        files = (
            file for model in models for copy in whole_copies(model, kept)[:1] for file in copy
        )
        return dict(sorted((file.name, file.path.stat().st_size) for file in files))

    def kept_path(self, model: str) -> Path | None:
        return next((copy[0].path for copy in whole_copies(model, self._usable())), None)

    def files(self) -> dict[str, int]:
        """With their sizes. Where the hub cannot be asked, those that are kept."""
        if not self._waited:
            self._ask(UPDATE_SECONDS if self.kept_files() else NEEDED_SECONDS)
        if not self._listing and (kept := self.kept_files()):
            return kept
        return {name: file.size for name, file in self._needed_listing().files.items()}

    def pick(self, choose: Callable[[Collection[str]], str]) -> str:
        """`choose` takes a model from a list of files, or raises ValueError.

        The hub's list comes first, as a loose name may fit a kept model that is not the one meant.
        """

        def fits_a_kept_model() -> bool:
            with contextlib.suppress(ValueError):
                return bool(choose(self.kept_files()))
            return False

        if fits_a_kept_model():
            self._ask(UPDATE_SECONDS if self.update else KEPT_SECONDS)
        if not fits_a_kept_model():  # an answer rules out the files of unknown origin
            return choose(self._needed_listing().files)
        if self._listing and choose(self.kept_files()) in self._listing.files:
            return choose(self._listing.files)
        if self._listing and self._wants_latest:  # the hub may have it under another name now
            with contextlib.suppress(ValueError):
                return choose(self._listing.files)
        return choose(self.kept_files())

    def fetch(self, *models: str) -> list[str]:
        """The local path of each one's first shard. Nothing is downloaded unless all of it fits."""
        paths = {model: self._serving_copy(model) for model in models}
        if missing := [model for model, path in paths.items() if not path]:
            downloaded = self._download([shard for each in missing for shard in shard_names(each)])
            paths |= {model: downloaded[model] for model in missing}
        return [str(paths[model]) for model in models]

    def fetch_optional(self, file: str) -> str:
        """For what goes with a kept model: it soon raises OSError if the hub does not send it."""
        if not self.kept_path(file):
            self._hub.commit_of(file, self._needed_listing().commit, KEPT_SECONDS)
        return self.fetch(file)[0]

    def read(self, file: str, start: int, size: int) -> bytes:
        """A part of a file on the hub."""
        end = min(start + size, self._remote(file).size)
        return self._hub.read(file, self._needed_listing().commit, start, end)

    def destination(self) -> Path:
        self._place.destination.mkdir(parents=True, exist_ok=True)
        return self._place.destination

    def _ask(self, seconds: int) -> None:
        if not (self._listing or self._offline) and self._waited < seconds:
            self._waited = seconds
            try:
                self._listing = self._hub.listing(self._revision, seconds)
            except OSError as error:
                self._failure = error

    def _needed_listing(self) -> Listing:
        self._ask(NEEDED_SECONDS)
        if self._listing:
            return self._listing
        if kept := ", ".join(self.kept_files()):
            raise OSError(f"{self._failure}; name one of the kept files: {kept}") from self._failure
        raise self._failure

    def _remote(self, file: str) -> RemoteFile:
        if not (remote := self._needed_listing().files.get(file)):
            raise ValueError(f"{file} is missing from {self.name}")
        return remote

    def _usable(self) -> list[KeptFile]:
        """A file of unknown origin is taken only while the hub cannot say whether it is the one."""
        hub_can_say = self._listing or isinstance(self._failure, RefusedError)
        return [
            file
            for file in self._place.files()
            if file.is_of(self._revision) and (file.origin_known or not hub_can_say)
        ]

    def _serving_copy(self, model: str) -> Path | None:
        usable = whole_copies(model, self._usable())
        if not self._listing or model not in self._listing.files:
            if usable and self._wants_latest and not (self._offline or self._listing):
                warnings.warn(f"the kept {model} may be out of date: {self._failure}", stacklevel=2)
            return usable[0][0].path if usable else None
        copies = whole_copies(model, [file for file in self._place.files() if file.origin_known])
        # The library links a kept file into another commit for nothing, but cannot do so with a copy.
        copies = [
            copy
            for copy in copies
            if not copy[0].path.is_symlink() or (copy in usable and not self.update)
        ]
        verdicts = [self._is_current(copy) for copy in copies]
        if True in verdicts:
            return copies[verdicts.index(True)][0].path
        for copy, verdict in zip(copies, verdicts, strict=True):
            if MAIN in copy[0].revisions and not self._wants_latest:
                if verdict is False:
                    self._tell_of_upload(model)
                return copy[0].path
        return None

    def _is_current(self, copy: Sequence[KeptFile]) -> bool | None:
        """Whether it has what the hub has now; None if only reading all of it would tell."""
        wanted = [self._remote(file.name) for file in copy]
        if not self.update:
            if copy[0].commit == self._needed_listing().commit:
                return True
            if all(hashes := [file.content_hash for file in copy]):
                return hashes == [each.content_hash for each in wanted]
            with contextlib.suppress(OSError):
                then = self._hub.listing(copy[0].commit, KEPT_SECONDS).files
                return [then.get(file.name) for file in copy] == wanted
            if MAIN in copy[0].revisions and not self._revision:
                return None
        return all(each.matches(file.path) for each, file in zip(wanted, copy, strict=True))

    def _tell_of_upload(self, model: str) -> None:
        cure = f"`llamahybrid pull {self.name} -hff {model}`, or revision='main' in Python,"
        warnings.warn(f"the hub has a newer upload of {model}: {cure} downloads it", stacklevel=2)

    def _download(self, files: Sequence[str]) -> dict[str, Path]:
        """All from the commit that was listed, so that a new upload cannot get mixed in."""
        commit = self._needed_listing().commit
        remotes = {file: self._remote(file) for file in files}
        present = {file: self._present(file, commit) for file in files}
        missing = [file for file in files if not self._is_intact(file, present[file])]
        self._check_space(sum(remotes[file].size for file in missing))
        paths = {}
        for file, remote in remotes.items():
            wrong = present[file] if file in missing else None
            if wrong and isinstance(self._place, HubCache):
                self._remove_links_to(wrong)
            paths[file] = path = self._hub.download(file, commit, again=bool(wrong))
            if file in missing and not remote.matches(path):
                self._remove_links_to(path)
                raise OSError(f"{file} arrived damaged, and has been removed; try again")
            if isinstance(self._place, LocalFolder):
                self._place.note_origin(file, self._revision, remote.content_hash)
            for leftover in self._place.leftovers():
                if remote.content_hash in leftover.name:
                    leftover.unlink(missing_ok=True)
        if isinstance(self._place, HubCache) and self._revision != commit:
            # Asked for it by the branch's name, the library notes where that branch is.
            with contextlib.suppress(OSError):
                if self._hub.commit_of(files[0], self._revision, UPDATE_SECONDS) == commit:
                    self._hub.download(files[0], self._revision)
        return paths

    def _present(self, file: str, commit: str) -> Path | None:
        if isinstance(self._place, LocalFolder):
            return path if (path := self._place.destination / file).exists() else None
        return self._hub.download(file, commit) if self._hub.is_cached(file, commit) else None

    def _is_intact(self, file: str, path: Path | None) -> bool:
        if not path:
            return False
        remote = self._remote(file)
        if isinstance(self._place, HubCache):
            return not self.update or remote.matches(path)
        noted = {each.name: each.content_hash for each in self._place.files()}
        if noted.get(file) == remote.content_hash or remote.matches(path):
            return True
        if self._place.is_users_own(file):
            raise ValueError(f"{path} is not {self.name}'s file, and would be lost: move it away")
        return False

    def _remove_links_to(self, path: Path) -> None:
        kept = (file.path for file in self._place.files())
        self._place.remove({path, *(each for each in kept if each.samefile(path))})

    def _check_space(self, needed: int) -> None:
        if needed and needed > (free := shutil.disk_usage(self.destination()).free):
            advice = "make room (`llamahybrid list`), or set HF_HOME to another drive"
            if wasted := size_on_disk(self._place.leftovers()):
                advice += f"; an unfinished download takes {wasted / 1e9:.1f} GB"
            raise OSError(
                f"{self.name} needs {needed / 1e9:.1f} GB more in {self.destination()}, which has "
                f"{free / 1e9:.1f} GB free; {advice}"
            )
