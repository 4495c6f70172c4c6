"""`llamahybrid cache`."""

from __future__ import annotations

import json
from collections.abc import Sequence
from datetime import datetime
from typing import Any

from llamahybrid._cli import flags
from llamahybrid._cli.file_names import one_line
from llamahybrid._store import prompt_files
from llamahybrid._store.folders import prompts_folder
from llamahybrid._store.prompt_files import PromptFile

NAMES = {
    "kv": "blocks of the KV cache",
    "checkpoint": "checkpoints",
    "reply": "replies",
    "unfinished": "unfinished files",
}


def _total(files: Sequence[PromptFile]) -> dict[str, int]:
    return {"files": len(files), "size_bytes": sum(file.size for file in files)}


def _amount(total: dict[str, int]) -> str:
    count = total["files"]
    return f"{total['size_bytes'] / 2**20:,.1f} MiB in {count:,} file{'s' * (count != 1)}"


def _show() -> tuple[dict[str, Any], str]:
    files, folder = list(prompt_files.files()), one_line(str(prompts_folder()))
    kinds = {kind: _total([file for file in files if file.kind == kind]) for kind in NAMES}
    report: dict[str, Any] = {**_total(files), "kinds": kinds, "last_used": None}
    if not files:
        return report, f"No prompts are kept in {folder}; --cache-disk N keeps them there."
    last_used = datetime.fromtimestamp(max(file.last_used for file in files)).astimezone()
    report["last_used"] = last_used.isoformat(timespec="seconds")
    lines = [f"{folder} holds {_amount(report)}, last used {last_used:%Y-%m-%d %H:%M}."]
    lines += [f"  {NAMES[kind]:24}{_amount(its)}" for kind, its in kinds.items() if its["files"]]
    return report, "\n".join(lines)


def _clear() -> tuple[dict[str, Any], str]:
    removed, kept = map(_total, prompt_files.clear())
    if kept["files"]:
        raise OSError(
            f"removed {_amount(removed)}, but not {_amount(kept)}: "
            "a running model is reading them, or they are another user's"
        )
    return removed, f"Removed {_amount(removed)}."


def main(arguments: Sequence[str]) -> None:
    parser = flags.new_parser("cache", "clear")
    about = "`clear` removes the files; running models keep what they have in RAM"
    parser.add_argument("action", nargs="?", choices=["show", "clear"], default="show", help=about)
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args(arguments)
    report, text = _clear() if args.action == "clear" else _show()
    print(json.dumps({"folder": str(prompts_folder()), **report}, indent=2) if args.json else text)
