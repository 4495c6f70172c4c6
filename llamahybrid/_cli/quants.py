"""Shows how each quant of a repository would run, and asks which to download."""

from __future__ import annotations

import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from rich.console import Console
from rich.text import Text

from llamahybrid._cli.file_names import one_line
from llamahybrid._native import devices
from llamahybrid._planning import quants
from llamahybrid._planning.machine import Machine
from llamahybrid._planning.quants import Quant
from llamahybrid._settings.load import LoadSettings
from llamahybrid._store import hub
from llamahybrid._store.headers import Headers
from llamahybrid._store.repository import Repository


def compared(
    repository: Repository, headers: Headers, given: LoadSettings, machine: Machine
) -> list[Quant]:
    with Console(stderr=True).status("reading headers") as status:
        return quants.compare(
            repository, headers, given, machine, lambda step: status.update(Text(one_line(step)))
        )


def table(rows: Sequence[Quant]) -> str:
    best, width = quants.recommended(rows), max(6, *(len(one_line(row.name)) for row in rows))
    lines = [f"{'quant':{width}}     GB  experts  MTP  {'runs as':22}tokens/s"]
    for row in rows:
        speed = f"{f'{row.placement}' + ' and disk' * row.from_disk:22}{row.decode_tps:8.1f}"
        lines.append(
            f"{one_line(row.name):{width}}{row.size_bytes / 1e9:7.1f}  {row.expert_type or '-':9}"
            + f"{'yes' if row.has_mtp else 'no':5}"
            + one_line(row.problem or speed + "  <- recommended" * (row is best))
        )
    kind = devices.kind_of_figures()
    return "\n".join([*lines, f"Speeds are predicted from {kind} rates, without a drafter."])


def ask(repository: Repository, given: LoadSettings) -> str:
    machine = quants.with_disk_of(repository, Machine.here(given.rpc_servers, given.n_threads))
    with tempfile.TemporaryDirectory() as folder:
        rows = compared(repository, Headers(repository, Path(folder)), given, machine)
    best = quants.recommended(rows)
    print(table(rows), file=sys.stderr)
    while True:
        print(f"Download which? [{one_line(best.name)}] ", end="", file=sys.stderr, flush=True)
        if not (answer := sys.stdin.readline()):
            raise ValueError("no quant was chosen")
        if answer.strip().lower() in ("", "y", "yes"):
            return best.file
        try:
            return hub.choose(repository.name, answer.strip(), [row.file for row in rows])
        except ValueError:
            print("Give a quant of the table, or press Ctrl+C to leave.", file=sys.stderr)
