"""A repository's files in the `local_dir` of `from_pretrained`, which may hold others too.

huggingface_hub notes each file's commit and hash there, but not its repository, so we note that.
"""

from __future__ import annotations

import contextlib
import json
from collections.abc import Collection
from pathlib import Path

from llamahybrid._formats.files import StrPath, replacing
from llamahybrid._store.kept import MAIN, KeptFile


class LocalFolder:
    def __init__(self, name: str, folder: StrPath) -> None:
        self.name, self.destination = name, Path(folder).expanduser().resolve()
        self._hub_notes = self.destination / ".cache" / "huggingface" / "download"
        self._our_notes = self.destination / ".cache" / "llamahybrid"

    def files(self) -> list[KeptFile]:
        """Those that were downloaded, unless they are known to be another repository's."""
        notes = sorted(self._hub_notes.rglob("*.metadata"))
        names = (note.relative_to(self._hub_notes).with_suffix("").as_posix() for note in notes)
        return list(filter(None, map(self._file, names)))

    def is_users_own(self, name: str) -> bool:
        return (self.destination / name).exists() and not self._hub_note(name).exists()

    def note_origin(self, name: str, revision: str | None, content_hash: str) -> None:
        note = {"repository": self.name, "revision": revision or MAIN, "hash": content_hash}
        # A folder that is read-only still serves.
        with contextlib.suppress(OSError), replacing(self._our_notes / f"{name}.json") as path:
            path.write_text(json.dumps(note), encoding="utf-8")

    def leftovers(self) -> list[Path]:
        return sorted(self._hub_notes.rglob("*.incomplete"))

    def remove(self, paths: Collection[Path]) -> None:
        for path in paths:
            path.unlink()

    def _hub_note(self, name: str) -> Path:
        return self._hub_notes / f"{name}.metadata"

    def _file(self, name: str) -> KeptFile | None:
        try:
            commit, content_hash, noted = self._hub_note(name).read_text("utf-8").split()[:3]
            unchanged = (self.destination / name).stat().st_mtime <= float(noted) + 1
        except (OSError, ValueError):
            return None
        ours: dict[str, str] = {}
        with contextlib.suppress(OSError, ValueError):
            ours = json.loads((self._our_notes / f"{name}.json").read_bytes())
        if ours and (ours["repository"].lower(), ours["hash"]) != (self.name.lower(), content_hash):
            return None
        return KeptFile(
            name,
            self.destination,
            commit,
            revisions=frozenset([ours["revision"]] if ours else []),
            content_hash=content_hash if unchanged else None,
            origin_known=bool(ours) and unchanged,
        )
