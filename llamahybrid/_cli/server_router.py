"""The router's planner: see csrc/server/router.hpp. It reads a question as JSON, and prints its answer.

Its arguments are the settings that were typed for all the models.
"""

from __future__ import annotations

import argparse
import json
import sys
import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from llamahybrid._cli import USER_ERRORS, downloads, reporting_errors, server_command, server_flags
from llamahybrid._formats.gguf_facts import read_facts
from llamahybrid._planning import neighbours
from llamahybrid._planning.dry_run import LoadRequest
from llamahybrid._planning.neighbours import Footprint, NoRoomError
from llamahybrid._planning.plan import Planned
from llamahybrid._settings.load import LoadSettings
from llamahybrid._store import hub, inventory
from llamahybrid._store.hub_cache import HubCache, cached_names

# A context or a drafter that suits a chat would not suit a model for embeddings.
FOR_EVERY_KIND = ("n_gpu_layers", "n_threads", "n_threads_batch", "rpc_servers", "by_hand")
RANK_POOLING = 4


def downloaded_models() -> dict[str, dict[str, str]]:
    """Each one's files, by llama-server's variables. A repository's only quant also has its name."""
    names = [
        entry.name
        for repository in cached_names()
        for entry in inventory.entries(HubCache(repository))
        if entry.path and hub.models_among([entry.path.name])
    ]
    n_quants, models = Counter(name.partition(":")[0] for name in names), {}
    for name in names:
        args = argparse.Namespace(hf_repo=name, hf_file=None, hf_token=None, offline=True)
        try:
            files = downloads.download(args, LoadSettings(), with_vision=True)
        except USER_ERRORS as error:
            warnings.warn(f"{name} is not offered: {error}", stacklevel=1)
            continue
        repository = name.partition(":")[0]
        options = {"MODEL": files.model, "MMPROJ": files.vision, "SPEC_DRAFT_MODEL": files.mtp}
        options["ALIAS"] = repository if n_quants[repository] == 1 else None
        models[name] = {f"LLAMA_ARG_{key}": value for key, value in options.items() if value}
    return models


def _flags_of_its_kind(path: str) -> list[str]:
    facts = read_facts(path)
    pooling = facts.number("pooling_type")
    if pooling == RANK_POOLING or {"cls.weight", "cls.output.weight"} & facts.tensors.keys():
        return ["--rerank"]
    is_causal = facts.metadata.get(f"{facts.architecture}.attention.causal", True)
    return ["--embeddings"] if pooling or not is_causal else []


def _arguments(own: Sequence[str], typed: Sequence[str]) -> list[str]:
    args, groups = server_flags.parse(own)
    kind = _flags_of_its_kind(args.model) if args.model and not args.embeds else []
    typed_args, typed_groups = server_flags.parse(typed)
    if kind or args.embeds:
        typed_groups = [each for each in typed_groups if each[0] in FOR_EVERY_KIND]
    replaced = {name for name, _ in typed_groups} | {"planner", "port"}  # the router adds the port
    replaced |= {"mmproj"} if typed_args.no_mmproj else set()
    groups = [each for each in groups if each[0] not in replaced] + typed_groups
    return [word for _, group in groups for word in group] + kind


def _planned(arguments: Sequence[str], loaded: Mapping[str, Any]) -> dict[str, Any]:
    others = {name: Footprint(**each) for name, each in loaded.items()}
    footprints = [Footprint({}, 0, 0, 0)]  # of a model that is placed by hand, nothing is known

    def plan(request: LoadRequest) -> Planned:
        planned = neighbours.plan_beside(request, list(others.values()))
        footprints.append(Footprint.of(planned))
        return planned

    try:
        command, environment = server_command.launch(arguments, plan)
    except NoRoomError:
        return {"unload": sorted(others, key=lambda name: -others[name].size)}
    variables = [f"{name}={value}" for name, value in environment.items()]
    return {"command": command, "environment": variables, "memory": footprints[-1]._asdict()}


def answer(question: Mapping[str, Any], typed: Sequence[str]) -> dict[str, Any]:
    try:
        if question["action"] == "list":
            return {"models": downloaded_models()}
        return _planned(_arguments(question["arguments"], typed), question["loaded"])
    except USER_ERRORS as error:
        return {"error": str(error)}


if __name__ == "__main__":
    with reporting_errors("serve"):
        print(f"\nanswer:{json.dumps(answer(json.load(sys.stdin.buffer), sys.argv[1:]))}")
