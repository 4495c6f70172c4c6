"""Choosing a GGUF, with all its shards, among a Hugging Face repository's files."""

from __future__ import annotations

import fnmatch
import functools
import re
import warnings
from collections import Counter
from collections.abc import Collection, Sequence
from pathlib import PurePosixPath
from typing import Any

from llamahybrid._formats.files import StrPath
from llamahybrid._formats.gguf_facts import model_name, shard_names
from llamahybrid._store.repository import Repository

USUAL_QUANTS = ("Q4_K_M", "Q8_0")
# An importance matrix is a GGUF too, but a name with a quant in it is a model that was made with one.
NOT_MODELS = re.compile(r"mmproj|^(?!.*[-._][IT]?Q\d).*imatrix", re.IGNORECASE)
DRAFTERS = re.compile(r"(mtp|eagle3|dflash|dspark)-")
WHOLE_QUANT = re.compile(r"[IT]?Q\d|B?F\d|MXFP", re.IGNORECASE)
QUANT_IN_NAME = re.compile(r"(?<![a-z0-9])(UD-)?([IT]?Q|B?F|MXFP)(\d+)\w*", re.IGNORECASE)
VISION, MTP = "mmproj", "mtp-"


def one_model(repo_id: str, pattern: str, files: Collection[str]) -> str:
    """Its first shard."""
    matches = [file for file in files if file == pattern or fnmatch.fnmatch(file, pattern)]
    firsts = sorted({shard_names(file)[0] for file in matches})
    if len(firsts) != 1:
        problem = "Multiple files found" if firsts else "No file found"
        raise ValueError(
            f"{problem} in {repo_id} that match {pattern}: it has {', '.join(firsts or files)}"
        )
    return firsts[0]


def download(
    repo_id: str,
    pattern: str | None,
    additional: Sequence[str] = (),
    vision: StrPath | bool = False,
    **options: Any,
) -> dict[str, Any]:
    """The local paths, as arguments of `Llama`. `options` are those of Repository.

    `vision` is a glob, True for the model's own vision file, or a path object for a local one.
    """
    repository = Repository(repo_id, **options)
    model = pick_file(repository, pattern) if pattern else pick_quant(repository, "")
    others = [pick_file(repository, each) for each in additional]
    if vision is True:
        encoder = repository.pick(functools.partial(_vision_file, repo_id, model))
    elif vision and isinstance(vision, str):
        encoder = pick_file(repository, vision)
    else:
        local = {"mmproj": vision} if vision else {}
        return {"model_path": repository.fetch(model, *others)[0], **local}
    paths = repository.fetch(model, encoder, *others)
    return {"model_path": paths[0], "mmproj": paths[1]}


def _vision_file(repo_id: str, model: str, files: Collection[str]) -> str:
    if not (found := companion(model, VISION, files)):
        raise ValueError(f"{repo_id} has no vision file ({VISION}) for {model}")
    return found


def download_named(name: str, *, drafter: bool = False, **options: Any) -> str:
    """Takes `repo:quant`."""
    repo_id, _, quant = name.partition(":")
    repository = Repository(repo_id, **options)
    return repository.fetch(pick_quant(repository, quant, drafter=drafter))[0]


def pick_file(repository: Repository, pattern: str) -> str:
    return repository.pick(functools.partial(one_model, repository.name, pattern))


def pick_quant(repository: Repository, quant: str, *, drafter: bool = False) -> str:
    """A kept model comes first, if `list` gives it this name or no quant is named."""
    at_hand = models_among(repository.kept_files(), drafters=drafter)
    if quant:
        at_hand = list(filter(None, [_with_name(quant, at_hand)]))

    def from_among(files: Collection[str]) -> str:
        models = (drafter and models_among(files, drafters=True)) or models_among(files)
        return choose(repository.name, quant, [each for each in at_hand if each in files] or models)

    model = repository.pick(from_among)
    is_usual = _with_quant(USUAL_QUANTS[0], [model])
    if (
        not (quant or at_hand or is_usual)
        and models_among(repository.files(), drafters=drafter)[1:]
    ):
        warnings.warn(
            f"{repository.name} has no {USUAL_QUANTS[0]}, so {model} is used", stacklevel=2
        )
    return model


def _with_name(name: str, models: Sequence[str]) -> str | None:
    named = {each.lower(): model for model, each in names_of(models).items()}
    return named.get(name.lower())


def _with_quant(quant: str, models: Sequence[str]) -> str | None:
    before = "[-./_]" if WHOLE_QUANT.match(quant) else "[-./]"
    tag = re.compile(rf"(^|{before}){re.escape(quant)}[.-]", re.IGNORECASE)
    exact = [model for model in models if quant_of(model).lower() == quant.lower()]
    return min(exact or filter(tag.search, models), key=len, default=None)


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
    found = [match[0] for match in QUANT_IN_NAME.finditer(model_name(file))]
    return found[-1] if found else model_name(file)


def names_of(files: Sequence[str]) -> dict[str, str]:
    """What names each after the repository and a colon: its quant, or more where two share that."""
    models = set(models_among(files))
    names = {file: quant_of(file) if file in models else model_name(file) for file in files}
    for longer in (model_name, lambda file: file[: -len(".gguf")]):
        uses = Counter(name.lower() for name in names.values())
        names |= {file: longer(file) for file, name in names.items() if uses[name.lower()] > 1}
    return names


def choose(repo_id: str, quant: str, models: Sequence[str]) -> str:
    """By its whole name, or else as llama.cpp's -hf does."""
    if quant:
        exact = [model for model in models if quant in (model_name(model), model[: -len(".gguf")])]
        chosen = _with_name(quant, models) or next(iter(exact), _with_quant(quant, models))
    else:
        usual = [_with_quant(each, models) for each in USUAL_QUANTS]
        chosen = next(filter(None, [*usual, *models]), None)
    if not chosen:
        raise ValueError(
            f"{repo_id} has no {quant or 'GGUF'} model: it has {', '.join(models) or 'none'}"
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
    best = min(ranked, default=(None,))[-1]
    return best and shard_names(best)[0]
