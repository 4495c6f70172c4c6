"""`llamahybrid pull`."""

from __future__ import annotations

import warnings
from collections.abc import Sequence

from llamahybrid._cli import downloads, flags
from llamahybrid._cli.file_names import one_line
from llamahybrid._drafting.source import missing_mtp
from llamahybrid._formats.gguf_facts import REPOSITORY, read_facts
from llamahybrid._settings.load import LoadSettings


def main(arguments: Sequence[str]) -> None:
    parser = flags.new_parser("pull", "unsloth/Qwen3.6-35B-A3B-MTP-GGUF:UD-Q4_K_M")
    parser.add_argument("hf_repo", metavar="OWNER/REPO[:QUANT]")
    flags.add_hub_flags(parser.add_argument)
    parser.add_argument("--no-mmproj", action="store_true", help="leave the vision file out")
    parser.set_defaults(offline=False)
    args = parser.parse_args(arguments)
    if not REPOSITORY.fullmatch(args.hf_repo):
        parser.error(f"{args.hf_repo} is not OWNER/REPO or OWNER/REPO:QUANT")
    files = downloads.download(args, LoadSettings(), with_vision=not args.no_mmproj, update=True)
    if not files.mtp and (advice := missing_mtp(read_facts(files.model))):
        warnings.warn(advice, stacklevel=1)
    print(*map(one_line, filter(None, files)), sep="\n")
