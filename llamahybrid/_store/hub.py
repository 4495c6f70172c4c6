"""Choosing a GGUF, with all its shards, among a Hugging Face repository's files."""

from __future__ import annotations

import fnmatch
import re
import warnings
from collections.abc import Collection, Sequence
from pathlib import PurePosixPath
from typing import Any

from llamahybrid._formats.gguf_facts import model_name, shard_names
from llamahybrid._store.repository import Repository

USUAL_QUANTS = ("Q4_K_M", "Q8_0")
NOT_MODELS = re.compile(r"mmproj|imatrix")
DRAFTERS = re.compile(r"(mtp|eagle3|dflash|dspark)-")
WHOLE_QUANT = re.compile(r"[IT]?Q\d|B?F\d|MXFP", re.IGNORECASE)
QUANT_IN_NAME = re.compile(r"(?<![a-z0-9])(UD-)?([IT]?Q|B?F|MXFP)(\d+)\w*", re.IGNORECASE)
VISION, MTP = "mmproj", "mtp-"


def one_model(repo_id: str, pattern: str, files: Collection[str]) -> list[str]:
    matches = [file for file in files if file == pattern or fnmatch.fnmatch(file, pattern)]
    firsts = sorted({shard_names(file)[0] for file in matches})
    if len(firsts) != 1:
        problem = "Multiple files found" if firsts else "No file found"
        raise ValueError(
            f"{problem} in {repo_id} that match {pattern}: it has {', '.join(firsts or files)}"
        )
    return shard_names(firsts[0])


def download(repo_id: str, pattern: str, additional: Sequence[str] = (), **options: Any) -> str:
    """The local path of the model's first file. `options` are those of Repository."""
    files = (repository := Repository(repo_id, **options)).files()
    models = [one_model(repo_id, each, files) for each in (pattern, *additional)]
    repository.check_space([shard for model in models for shard in model])
    first, *_ = map(repository.fetch, models)
    return first


def _with_quant(quant: str, models: Sequence[str]) -> str | None:
    before = "[-./_]" if WHOLE_QUANT.match(quant) else "[-./]"
    tag = re.compile(rf"(^|{before}){re.escape(quant)}[.-]", re.IGNORECASE)
    return min(filter(tag.search, models), key=len, default=None)


def models_among(files: Collection[str], *, drafters: bool = False) -> list[str]:
    """Each one's first shard."""
    names = {shard_names(path)[0]: PurePosixPath(path).name for path in sorted(files)}
    return [
        path
        for path, name in names.items()
        if path.endswith(".gguf")
        and not NOT_MODELS.search(name)
        and bool(DRAFTERS.search(name)) == drafters
    ]


def quant_of(file: str) -> str:
    """What names it after the repository and a colon."""
    found = [match[0] for match in QUANT_IN_NAME.finditer(model_name(file))]
    return found[-1] if found else model_name(file)


def choose(repository: Repository, quant: str, models: Sequence[str]) -> str:
    """As llama.cpp's -hf does."""
    matches = (_with_quant(each, models) for each in ([quant] if quant else USUAL_QUANTS))
    if not (chosen := next(filter(None, matches), None if quant or not models else models[0])):
        where = "the cache holds" if repository.offline else "it has"
        raise ValueError(
            f"{repository.name} has no {quant or 'GGUF'} model: {where} {', '.join(models) or 'none'}"
        )
    if not quant and len(models) > 1 and not _with_quant(USUAL_QUANTS[0], [chosen]):
        warnings.warn(
            f"{repository.name} has no {USUAL_QUANTS[0]}, so {chosen} is used", stacklevel=2
        )
    return chosen


def companion(model: str, kind: str, files: Collection[str]) -> str | None:
    """Its VISION or MTP file: from its own folder or the nearest above, with the nearest bits."""

    def bits(file: str) -> int:
        return int(found[3]) if (found := QUANT_IN_NAME.fullmatch(quant_of(file))) else 0

    folders = list(PurePosixPath(model).parents)
    ranked = (
        (
            folders.index(at.parent),
            quant_of(file) != quant_of(model),
            abs(bits(file) - bits(model)),
            file,
        )
        for file in files
        if kind in (at := PurePosixPath(file)).name
        and at.suffix == ".gguf"
        and at.parent in folders
    )
    return min(ranked, default=(None,))[-1]


def download_named(name: str, *, drafter: bool = False, **options: Any) -> str:
    """Takes `repo:quant`."""
    repo_id, _, quant = name.partition(":")
    files = (repository := Repository(repo_id, **options)).files()
    models = (drafter and models_among(files, drafters=True)) or models_among(files)
    repository.check_space(shards := shard_names(choose(repository, quant, models)))
    return repository.fetch(shards)
