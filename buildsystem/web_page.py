"""Builds llama.cpp's web page with Node.js, once for each pin, and prints its folder."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from buildsystem.upstream import PIN, VENDOR, UpstreamError, archive

BUILT = VENDOR / "web-page" / PIN["sha256"][:12]
SOURCES = re.compile(r"[^/]+/vendor/llama\.cpp/ui/((?!.*/tests/).*)")
LEAST_NODE = (22, 17)


def find_npm() -> str:
    node, npm = shutil.which("node"), shutil.which("npm")
    version = subprocess.check_output([node, "--version"], text=True) if node else "0"
    if not npm or tuple(map(int, re.findall(r"\d+", version)[:2])) < LEAST_NODE:
        raise UpstreamError("it needs Node.js {}.{} or later, with npm".format(*LEAST_NODE))
    return npm


def build() -> None:
    npm = find_npm()
    with tempfile.TemporaryDirectory() as folder:  # whose path is short enough for Windows
        with tarfile.open(archive()) as tar:
            for member in tar:
                if (
                    (name := SOURCES.fullmatch(member.name))
                    and member.isfile()
                    and (data := tar.extractfile(member))
                ):
                    (path := Path(folder, name[1])).parent.mkdir(parents=True, exist_ok=True)
                    path.write_bytes(data.read())
        environment = os.environ | {"LLAMA_UI_OUT_DIR": str(made := Path(folder, "dist"))}
        for step in (["ci"], ["run", "build"]):
            done = subprocess.run(
                [npm, *step], cwd=Path(folder, "apps/chat"), env=environment, capture_output=True
            )
            if done.returncode:
                said = done.stderr.decode(errors="replace")[-2000:]
                raise UpstreamError(f"`npm {' '.join(step)}` failed:\n{said}")
        shutil.copytree(made, partial := BUILT.with_suffix(".part"), dirs_exist_ok=True)
        partial.rename(BUILT)


if __name__ == "__main__":
    try:
        if not BUILT.exists():
            build()
    except UpstreamError as error:
        sys.exit(str(error))
    print(BUILT.relative_to(VENDOR.parent).as_posix())
