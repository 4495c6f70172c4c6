"""`llamahybrid rm`. The cache is shared with other programs, so it removes only GGUF files."""

from __future__ import annotations

from collections.abc import Sequence

from llamahybrid._cli import flags
from llamahybrid._formats.gguf_facts import shard_names
from llamahybrid._store import hub
from llamahybrid._store.repository import cached_repositories


def main(arguments: Sequence[str]) -> None:
    parser = flags.new_parser("rm", "unsloth/Qwen3.6-35B-A3B-MTP-GGUF:UD-Q4_K_M")
    parser.add_argument("name", metavar="OWNER/REPO[:QUANT]", help="as `llamahybrid list` gives it")
    parser.add_argument("--all", action="store_true", help="every quant of the repository")
    args = parser.parse_args(arguments)
    name, _, quant = args.name.partition(":")
    found = [each for each in cached_repositories() if each.name.lower() == name.lower()]
    if not (repository := min(found, key=lambda each: each.name != name, default=None)):
        raise ValueError(f"nothing of {name} has been downloaded; see `llamahybrid list`")

    kept = repository.downloaded()
    doomed = models = hub.models_among(kept)
    parts = [] if quant else repository.partial_downloads()
    if quant:
        doomed = [hub.choose(repository, quant, models)]
    elif parts and not args.all:  # what `list` gives under this name
        doomed = []
    elif models[1:] and not args.all:
        quants = ", ".join(map(hub.quant_of, models))
        raise ValueError(f"{name} has {quants}: name one after a colon, or give --all")
    files = [shard for model in doomed for shard in shard_names(model) if shard in kept]
    if doomed == models:  # its MTP and vision files go with the last
        files = [file for file in kept if file.endswith(".gguf")]
    if not (paths := [*(kept[file] for file in files), *parts]):
        raise ValueError(f"{name} has no GGUF file in the cache")
    size = sum(path.stat().st_size for path in paths)
    for part in parts:
        part.unlink()
    repository.remove(files)
    print(
        f"Removed {', '.join(files + ['an unfinished download'] * bool(parts))}: {size / 1e9:.1f} GB."
    )
