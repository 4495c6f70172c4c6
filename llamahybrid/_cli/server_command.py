"""llama-server's command line: the flags as typed, and the plan for the rest.

Run as a module, it writes that as JSON to the file that its first argument names.
"""

from __future__ import annotations

import argparse
import dataclasses
import json
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from llamahybrid._cli import (
    downloads,
    draft_flags,
    reporting_errors,
    server_flags,
    server_prompts,
    setting_flags,
)
from llamahybrid._cli.server_drafting import ServerDrafting
from llamahybrid._engine import loading, ranking
from llamahybrid._formats.gguf_facts import model_name, read_facts
from llamahybrid._formats.permissions import create_private_file
from llamahybrid._native import LIBRARY_FOLDER, backends, devices
from llamahybrid._planning.defaults import for_hand_placement
from llamahybrid._planning.dry_run import LoadRequest
from llamahybrid._planning.plan import Planned, load_request, plan_for_agents
from llamahybrid._settings.load import LoadSettings
from llamahybrid._store import hub

USUAL_SLOTS = 4
# These reach the server only as the plan has them, never as typed or from a variable.
RESPELLED = ("moe_cache", "moe_ram", "moe_pinned", "hf_", "spec_draft_hf_")
IN_THE_SERVERS_WORDS: dict[str, list[str]] = {
    "--mmap": ["--load-mode", "mmap"],
    "--no-mmap": ["--load-mode", "none"],
    "--no-moe-cache-hybrid": [],
    "--moe-cache-profile none": [],
}
PROMPT_MIB_IF_RAM_IS_SHORT = 512  # and nothing is planned
# With several models, the router takes these and all that the plan does not know. Its planner takes the rest.
FOR_THE_ROUTER = ("", "port", "log_file", "hf_token", "offline")
FOR_ONE_MODEL = ("alias", "mmproj", "lora_path", "embeds")
Planning = Callable[[LoadRequest], Planned]


def _given(args: argparse.Namespace) -> LoadSettings:
    given = setting_flags.given(args).but(embedding=args.embeds)
    if args.load_mode:
        given = given.but(use_mmap=args.load_mode == "auto" or "mmap" in args.load_mode)
    needs_hybrid = given.tunes_hybrid or given.ram_bytes
    if given.moe_cache_mib and given.moe_cache_cpu_share is None and not needs_hybrid:
        return given.with_defaults(moe_cache_hybrid=False)  # as a size alone is to llama-server
    return given


def _planned(
    args: argparse.Namespace, given: LoadSettings, drafting: ServerDrafting, plan: Planning
) -> tuple[Planned, list[str]]:
    """The plan, and the flags for what is no load setting."""
    # Each slot of a recurrent model has its own state and snapshots, which would come out of the cache.
    asked_slots = max(0, args.parallel or 0)
    n_slots = asked_slots or (1 if read_facts(args.model).recurrent else USUAL_SLOTS)

    def as_the_server_does(params: Any) -> None:
        params.n_seq_max, params.kv_unified = n_slots, not asked_slots
        params.swa_full = bool(given.swa_full)
        if not params.embeddings:
            params.n_outputs_max = min(params.n_batch, n_slots * (drafting.longest + 1))

    request = load_request(
        args.model,
        given.but(draft=drafting.config),
        prepare_context=as_the_server_does,
        other_files=[args.mmproj, drafting.foreign_file],
    )
    planned = plan(request)
    print(planned.plan, file=sys.stderr, flush=True)
    words = ["--fit", "off", *([] if asked_slots else ["-np", str(n_slots), "-kvu"])]
    if (rates := planned.prefill_rates) and not args.prefill_rates:
        words += ["--moe-prefill-rates", ",".join(map(str, dataclasses.astuple(rates)))]
    return planned, words


def _downloaded(args: argparse.Namespace, given: LoadSettings) -> list[str]:
    """Flags with local paths, as this server is built without TLS."""
    words = []
    if args.hf_repo:
        with_vision = not (args.mmproj or args.no_mmproj)
        args.model, args.mtp_file, vision = downloads.download(args, given, with_vision=with_vision)
        words += ["-m", args.model, *(["--mmproj", vision] if vision else [])]
        args.mmproj = vision or args.mmproj
    if args.model and not args.alias:
        words += ["--alias", args.hf_repo or model_name(args.model).replace(",", " ")]
    if args.hf_drafter:
        access = {"token": args.hf_token, "offline": bool(args.offline)}
        args.drafter = hub.download_named(args.hf_drafter, drafter=True, **access)
    return words


def _for_the_router(groups: Sequence[tuple[str, list[str]]]) -> list[str]:
    words: list[str] = []
    planner = [sys.executable, "-m", "llamahybrid._cli.server_router"]
    for name, group in groups:
        if name in FOR_ONE_MODEL:
            raise ValueError(f"{group[0]} is for one model: name it, or use --models-preset")
        (words if name in FOR_THE_ROUTER else planner).extend(group)
    return [*words, "--models-planner", json.dumps(planner)]


def _arguments(typed: Sequence[str], plan: Planning) -> list[str]:
    args, groups = server_flags.parse(typed)
    settings = given = _given(args)
    loading.check(given)
    if args.log_file and not Path(args.log_file).exists():  # a verbose log holds the prompts
        create_private_file(Path(args.log_file))
    added = [] if "--metrics" in typed else ["--metrics"]
    downloads.check_flags(args)
    if not (args.model or args.hf_repo or args.remote_model):
        # A router is given no GPU backend, so it would list none.
        return list(typed) if "--list-devices" in typed else _for_the_router(groups) + added
    added += _downloaded(args, given)
    if args.model and args.ranks:
        ranking.check_pooler(read_facts(args.model))
    drafting, has_room = ServerDrafting(args), True
    if args.model and args.by_hand:
        print(
            "Nothing is planned, as these flags place the model by hand.",
            file=sys.stderr,
            flush=True,
        )
        settings = for_hand_placement(given)
        if settings.ram_bytes:
            settings = settings.with_defaults(prompt_cache_mib=PROMPT_MIB_IF_RAM_IS_SHORT)
    elif args.model:
        planned, words = _planned(args, given, drafting, plan)
        settings = planned.settings
        added, has_room = added + words, bool(planned.drafter)
    draft_words = drafting.flags(has_room=has_room)

    new = {
        name: value
        for name, value in settings.arguments().items()
        if name.startswith(RESPELLED) or value != getattr(given, name)
    }
    if settings.prompt_cache_disk_mib and args.model:
        drafter = draft_words[draft_words.index("-md") + 1] if "-md" in draft_words else None
        added += server_prompts.flags(
            {"model": args.model, "vision": args.mmproj, "drafter": drafter}
        )
    kept = [  # the server aborts on a very large count
        setting_flags.spell({name: int(group[1])})[0]
        if name == "n_cpu_moe" and group[1:]
        else group
        for name, group in groups
        if not name.startswith(RESPELLED) and name not in ("drafter", *draft_flags.FIELDS)
    ]
    spelled = (
        IN_THE_SERVERS_WORDS.get(" ".join(each), each) for each in kept + setting_flags.spell(new)
    )
    words = [word for flag in spelled for word in flag]
    return words + added + draft_words


def launch(
    arguments: Sequence[str], plan: Planning | None = None
) -> tuple[list[str], dict[str, str]]:
    """The command line and its environment."""
    wants_help = {"-h", "--help"} & set(arguments)
    words = arguments if wants_help else _arguments(arguments, plan or plan_for_agents)
    command = [str(LIBRARY_FOLDER / "llama-server"), *words]
    respelled = (*(f"LLAMA_ARG_{name.upper()}" for name in RESPELLED), "LLAMA_ARG_SPEC_DRAFT_MODEL")
    environment = dict(os.environ)
    if "--models-planner" in words:  # which gets the variables, and opens the devices itself
        return command, environment
    environment = {
        name: value for name, value in environment.items() if not name.startswith(respelled)
    }
    environment |= backends.server_environment()
    if devices.emulation():
        devices.follow_environment()  # raises here for a wrong description; the server would not
        environment["GGML_BACKEND_PATH"] = str(devices.emulator_library())
    return command, environment


if __name__ == "__main__":
    with reporting_errors("serve"):
        Path(sys.argv[1]).write_text(json.dumps(launch(sys.argv[2:])))
