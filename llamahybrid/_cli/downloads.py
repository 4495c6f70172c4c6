"""From -hf and its flags to local files, by way of the user's choice of a quant."""

from __future__ import annotations

import argparse
import sys
import warnings
from typing import NamedTuple

from llamahybrid._formats.gguf_facts import read_facts, shard_names
from llamahybrid._settings.load import LoadSettings
from llamahybrid._store import hub
from llamahybrid._store.repository import Repository


class Downloaded(NamedTuple):
    model: str
    mtp: str | None
    vision: str | None


def check_flags(args: argparse.Namespace) -> None:
    if args.hf_file and not args.hf_repo:
        raise ValueError("-hff names a file of a repository; give that with -hf")


def repository_of(args: argparse.Namespace) -> Repository:
    name = args.hf_repo.partition(":")[0]
    return Repository(name, token=args.hf_token, offline=bool(args.offline))


def named_model(args: argparse.Namespace, repository: Repository) -> str | None:
    """Its first shard; None if the choice is left open."""
    files, quant = repository.files(), args.hf_repo.partition(":")[2]
    if args.hf_file:
        return hub.one_model(repository.name, args.hf_file, files)[0]
    models = hub.models_among(files)
    return hub.choose(repository, quant, models) if quant or not models else None


def _open_choice(repository: Repository, given: LoadSettings) -> str:
    models = hub.models_among(repository.files())
    if models[1:] and sys.stdin and sys.stdin.isatty() and sys.stderr.isatty():
        kept = repository.downloaded()
        if not (at_hand := [each for each in models if all(map(kept.get, shard_names(each)))]):
            from llamahybrid._cli import quants  # which loads the native library

            return quants.ask(repository, given)
        models = at_hand
    return hub.choose(repository, "", models)


def download(args: argparse.Namespace, given: LoadSettings, *, with_vision: bool) -> Downloaded:
    files = (repository := repository_of(args)).files()
    model = named_model(args, repository) or _open_choice(repository, given)
    mtp = hub.companion(model, hub.MTP, files)
    vision = hub.companion(model, hub.VISION, files) if with_vision else None
    wanted = [shard_names(file) if file else [] for file in (model, mtp, vision)]
    repository.check_space([shard for shards in wanted for shard in shards])
    path, mtp, vision = (repository.fetch(shards) if shards else "" for shards in wanted)
    return Downloaded(path, mtp if mtp and _drafts_for(mtp, path) else None, vision or None)


def _drafts_for(drafter: str, model: str) -> bool:
    from llamahybrid._drafting.source import identify  # which loads the native library

    facts = read_facts(model)
    try:
        return not facts.has_mtp and bool(identify(drafter, facts))
    except ValueError as error:
        warnings.warn(f"the repository's MTP file is not used: {error}", stacklevel=2)
        return False
