"""`llamahybrid list`."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any

from llamahybrid._cli import flags
from llamahybrid._cli.file_names import one_line
from llamahybrid._store import inventory
from llamahybrid._store.hub_cache import HubCache, cached_names
from llamahybrid._store.inventory import Entry
from llamahybrid._store.kept import size_on_disk


def _row(entry: Entry) -> dict[str, Any]:
    return {
        "name": entry.name,
        "size_bytes": entry.size_bytes,
        "path": entry.path and str(entry.path),
        "with": [*entry.companions],
        "old_bytes": size_on_disk(file.path for file in entry.old),
        "files": sorted({file.name for file in entry.files}),
    }


def _remarks(entry: Entry) -> str:
    if not entry.path:
        return "unfinished"
    labels = [label + " (shared)" * shared for label, shared in entry.companions.items()]
    remarks = [f"with {' and '.join(labels)}"] * bool(labels)
    if entry.old:
        size = size_on_disk(file.path for file in entry.old)
        remarks.append(f"{size / 1e9:.1f} GB of it in old versions, which `rm --old` removes")
    return "; ".join(remarks)


def main(arguments: Sequence[str]) -> None:
    parser = flags.new_parser("list", "--json")
    parser.add_argument("--json", action="store_true")
    as_json = parser.parse_args(arguments).json
    entries = [entry for name in cached_names() for entry in inventory.entries(HubCache(name))]
    if as_json:
        print(json.dumps([*map(_row, entries)], indent=2))
        return
    width = max((len(one_line(entry.name)) for entry in entries), default=0)
    for entry in entries:
        size = f"{entry.size_bytes / 1e9:7.1f} GB"
        print(f"{one_line(entry.name):{width}}{size}  {_remarks(entry)}".rstrip())
    if not entries:
        print("No model has been downloaded; `llamahybrid pull OWNER/REPO` gets one.")
