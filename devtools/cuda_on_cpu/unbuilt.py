"""Writes a stub for each function of ggml-cuda that was not compiled. A stub aborts with its name."""

from __future__ import annotations

import argparse
import re
import subprocess
from pathlib import Path

OF_CUDA = re.compile(r"_Z.*(ggml|mul_mat|flash_attn|launch|cuda)|cu[A-Zbd]")


def symbols(*arguments: str) -> set[str]:
    listing = subprocess.check_output(["nm", "--just-symbols", *arguments], text=True)
    return set(listing.split())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("files", nargs="+", help="all that is linked")
    args = parser.parse_args()
    missing = symbols("--undefined-only", *args.files) - symbols("--defined-only", *args.files)
    stubs = [
        f'extern "C" void {name}() {{ cuda_on_cpu::fail("CMakeLists.txt leaves out {name}"); }}\n'
        for name in sorted(filter(OF_CUDA.match, missing))
    ]
    declaration = "namespace cuda_on_cpu { [[noreturn]] void fail(const char *); }\n"
    args.output.write_text(declaration + "".join(stubs))


if __name__ == "__main__":
    main()
