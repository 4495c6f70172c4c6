"""From -hf and its flags to local files, by way of the user's choice of a quant."""

from __future__ import annotations

import argparse
import sys
import warnings
from typing import NamedTuple

from llamahybrid._formats.gguf_facts import read_facts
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


def repository_of(args: argparse.Namespace, *, update: bool = False) -> Repository:
    name = args.hf_repo.partition(":")[0]
    return Repository(name, token=args.hf_token, offline=bool(args.offline), update=update)


def named_model(args: argparse.Namespace, repository: Repository) -> str | None:
    """Its first shard; None if the choice is left open."""
    if args.hf_file:
        return hub.pick_file(repository, args.hf_file)
    quant = args.hf_repo.partition(":")[2]
    if quant or not hub.models_among(repository.files()):
        return hub.pick_quant(repository, quant)
    return None


def _model(args: argparse.Namespace, repository: Repository, given: LoadSettings) -> str:
    if args.hf_file:
        return hub.pick_file(repository, args.hf_file)
    quant = args.hf_repo.partition(":")[2]
    can_ask = not quant and sys.stdin and sys.stdin.isatty() and sys.stderr.isatty()
    nothing_kept = not hub.models_among(repository.kept_files())
    if can_ask and nothing_kept and hub.models_among(repository.files())[1:]:
        from llamahybrid._cli import quants  # which loads the native library

        return quants.ask(repository, given)
    return hub.pick_quant(repository, quant)


def download(
    args: argparse.Namespace, given: LoadSettings, *, with_vision: bool, update: bool = False
) -> Downloaded:
    model = _model(args, repository := repository_of(args, update=update), given)
    kinds = [hub.MTP, hub.VISION] if with_vision else [hub.MTP]
    if repository.kept_path(model) and not update:
        (path,) = repository.fetch(model)
        extras = {kind: _for_kept_model(repository, model, kind) for kind in kinds}
    else:
        files = repository.files()
        wanted = {kind: file for kind in kinds if (file := hub.companion(model, kind, files))}
        path, *paths = repository.fetch(model, *wanted.values())
        extras = dict(zip(wanted, paths, strict=True))
    mtp = extras.get(hub.MTP)
    return Downloaded(path, mtp if mtp and _drafts_for(mtp, path) else None, extras.get(hub.VISION))


def _for_kept_model(repository: Repository, model: str, kind: str) -> str | None:
    """Its MTP or vision file. The model starts without one that the hub does not send."""
    found = (hub.companion(model, kind, at) for at in (repository.kept_files(), repository.files()))
    if file := next(filter(None, found), None):
        try:
            return repository.fetch_optional(file)
        except OSError as error:
            warnings.warn(f"the model starts without {file}: {error}", stacklevel=2)
    return None


def _drafts_for(drafter: str, model: str) -> bool:
    from llamahybrid._drafting.source import identify  # which loads the native library

    facts = read_facts(model)
    try:
        return not facts.has_mtp and bool(identify(drafter, facts))
    except ValueError as error:
        warnings.warn(f"the repository's MTP file is not used: {error}", stacklevel=2)
        return False
