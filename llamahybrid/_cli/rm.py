"""`llamahybrid rm`. It removes what `list` shows under a name, and never guesses at one."""

from __future__ import annotations

from collections.abc import Sequence

from llamahybrid._cli import flags
from llamahybrid._cli.file_names import one_line
from llamahybrid._store import inventory
from llamahybrid._store.hub_cache import HubCache
from llamahybrid._store.inventory import Entry
from llamahybrid._store.kept import size_on_disk


def _named(name: str, entries: Sequence[Entry]) -> Entry:
    alike = [each for each in entries if name.lower() in _spellings(each.name.lower())]
    found = [each for each in alike if name in _spellings(each.name)] or alike
    if not found and ":" not in name:
        found = list(entries)
    if len(found) != 1:
        problem = "" if found else f"nothing is listed as {name}; "
        listed = ", ".join(one_line(entry.name) for entry in entries)
        advice = "name one after a colon, or give the repository and --all"
        raise ValueError(f"{problem}the cache holds {listed}: {advice}")
    return found[0]


def _spellings(name: str) -> tuple[str, str]:
    return name, one_line(name)


def main(arguments: Sequence[str]) -> None:
    parser = flags.new_parser("rm", "unsloth/Qwen3.6-35B-A3B-MTP-GGUF:UD-Q4_K_M")
    parser.add_argument("name", metavar="OWNER/REPO[:QUANT]", help="as `llamahybrid list` gives it")
    parser.add_argument("--all", action="store_true", help="every quant of the repository")
    parser.add_argument("--old", action="store_true", help="only versions that have been replaced")
    args = parser.parse_args(arguments)
    repo_id, colon, _ = args.name.partition(":")
    if not (entries := inventory.entries(cache := HubCache(repo_id))):
        raise ValueError(f"no GGUF of {repo_id} has been downloaded; see `llamahybrid list`")

    if args.all and not colon and not args.old:  # with the MTP and vision files that they share
        files = inventory.ggufs(cache)
    else:
        entries = entries if args.all and not colon else [_named(args.name, entries)]
        files = [file for entry in entries for file in (entry.old if args.old else entry.files)]
    leftovers = [] if args.old else [path for entry in entries for path in entry.leftovers]
    if not (files or leftovers):
        raise ValueError(f"{args.name} has no old version")

    size = size_on_disk([*(file.path for file in files), *leftovers])
    freed = inventory.remove(cache, files, leftovers)
    names = sorted({file.name for file in files}) + ["an unfinished download"] * bool(leftovers)
    removed = "old versions of " * args.old + one_line(", ".join(names))
    print(f"Removed {removed}: {freed / 1e9:.1f} GB.")
    if freed < size:
        print(
            f"{(size - freed) / 1e9:.1f} GB is not freed, as the cache uses it under another name."
        )
