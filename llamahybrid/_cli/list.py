"""`llamahybrid list`."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from typing import Any

from llamahybrid._cli import flags
from llamahybrid._formats.gguf_facts import shard_names
from llamahybrid._store import hub
from llamahybrid._store.repository import Repository, cached_repositories


def _rows(repository: Repository) -> Iterator[dict[str, Any]]:
    kept = repository.downloaded()
    for model in hub.models_among(kept):
        paths = [kept[shard] for shard in shard_names(model) if shard in kept]
        whole = len(paths) == len(shard_names(model))
        kinds = {"MTP": hub.MTP, "vision": hub.VISION}
        yield {
            "name": f"{repository.name}:{hub.quant_of(model)}",
            "size_bytes": sum(path.stat().st_size for path in paths),
            "path": str(paths[0]) if whole else None,
            "with": [name for name, kind in kinds.items() if hub.companion(model, kind, kept)],
        }
    if parts := repository.partial_downloads():
        size = sum(path.stat().st_size for path in parts)
        yield {"name": repository.name, "size_bytes": size, "path": None, "with": []}


def main(arguments: Sequence[str]) -> None:
    parser = flags.new_parser("list", "--json")
    parser.add_argument("--json", action="store_true")
    as_json = parser.parse_args(arguments).json
    rows = [row for repository in cached_repositories() for row in _rows(repository)]
    if as_json:
        print(json.dumps(rows, indent=2))
        return
    width = max((len(row["name"]) for row in rows), default=0)
    for row in rows:
        extras = (
            f"with {' and '.join(row['with'])}" * bool(row["with"]) if row["path"] else "unfinished"
        )
        print(f"{row['name']:{width}}{row['size_bytes'] / 1e9:7.1f} GB  {extras}".rstrip())
    if not rows:
        print("No model has been downloaded; `llamahybrid pull OWNER/REPO` gets one.")
