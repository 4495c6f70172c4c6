"""Keeps vendor/src equal to the pinned upstream source plus patches/.

`prepare` is what the build runs. `refresh` goes the other way: it rewrites the patches from
the edits made in vendor/src.
"""

from __future__ import annotations

import argparse
import difflib
import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Iterator
from pathlib import Path

import patch_ng

ROOT = Path(__file__).resolve().parent.parent
VENDOR = ROOT / "vendor"
TREE = VENDOR / "src"
PRISTINE = VENDOR / "pristine"  # untouched copies of the files that the patches change
STATE = VENDOR / "state.json"
PATCHES = ROOT / "patches"
PIN: dict[str, str] = json.loads((VENDOR / "pin.json").read_text())
LOCAL_COPY = "LLAMAHYBRID_UPSTREAM_SDIST"
UNUSED = re.compile(r"(^|/)\.git|^vendor/llama\.cpp/(docs|benches|media)/")


class UpstreamError(Exception):
    """A failure whose message tells the user what to do."""


def digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


def download() -> None:
    requirement = f"{PIN['package']}=={PIN['version']}"
    print(f"Fetching the source of {requirement}", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        listing = Path(folder, "requirements.txt")
        listing.write_text(f"{requirement} --hash=sha256:{PIN['sha256']}\n")
        command = [sys.executable, "-m", "pip", "download", "--no-deps", "--no-build-isolation"]
        command += ["--no-binary", PIN["package"], "--require-hashes", "-r", str(listing)]
        result = subprocess.run([*command, "-d", str(VENDOR)], capture_output=True, text=True)
    if result.returncode:
        raise UpstreamError(
            f"pip could not fetch {requirement}:\n{result.stderr.strip()}\n"
            f"Check the network, or set {LOCAL_COPY} to a copy of that source package."
        )


def archive() -> Path:
    """The source package, fetched if need be, with its hash checked."""
    if local := os.environ.get(LOCAL_COPY):
        path, remedy = Path(local), f"Point {LOCAL_COPY} at that package, or unset it."
    else:
        path = VENDOR / f"{PIN['package'].replace('-', '_')}-{PIN['version']}.tar.gz"
        remedy = "Delete the file and build again."
        if not path.exists():
            download()
    wanted = f"the source package of {PIN['package']} {PIN['version']}"
    if not path.is_file():
        raise UpstreamError(f"{path} does not exist; it should be {wanted}. {remedy}")
    if (found := digest(path)) != PIN["sha256"]:
        raise UpstreamError(
            f"{path} is not {wanted}: its SHA-256 is {found}, not {PIN['sha256']}. {remedy}"
        )
    return path


def archived_files() -> Iterator[tuple[str, bytes]]:
    with tarfile.open(archive()) as tar:
        for member in tar:
            name = member.name.partition("/")[2]
            if not UNUSED.search(name) and member.isfile() and (data := tar.extractfile(member)):
                yield name, data.read()


def write_if_changed(path: Path, data: bytes) -> None:
    # An unchanged file keeps its time, so the compiler skips it.
    if not path.exists() or path.read_bytes() != data:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)


def queue() -> list[Path]:
    return sorted(PATCHES.glob("*.patch"))


def files_of(patch: Path) -> list[str]:
    return re.findall(r"^\+\+\+ b/(\S+)", patch.read_text(encoding="utf-8"), re.MULTILINE)


def patched_files() -> list[str]:
    return [name for patch in queue() for name in files_of(patch)]


def keep_pristine(names: list[str]) -> None:
    if missing := {name for name in names if not (PRISTINE / name).exists()}:
        for name, data in archived_files():
            if name in missing:
                write_if_changed(PRISTINE / name, data)
                missing.remove(name)
    if missing:
        raise UpstreamError(f"Upstream has no {', '.join(sorted(missing))}. Mend patches/.")


def record_state() -> None:
    state = {
        "sha256": PIN["sha256"],
        "patches": [digest(patch) for patch in queue()],
        "files": {name: digest(TREE / name) for name in patched_files()},
    }
    STATE.write_text(json.dumps(state, indent=1))


def apply_queue(previous_files: list[str]) -> None:
    names = [*previous_files, *patched_files()]
    keep_pristine(names)
    with tempfile.TemporaryDirectory() as folder:
        for name in names:
            write_if_changed(Path(folder, name), (PRISTINE / name).read_bytes())
        for patch in filter(files_of, queue()):
            parsed = patch_ng.fromstring(patch.read_bytes())
            if not parsed or not parsed.apply(strip=1, root=folder):
                raise UpstreamError(
                    f"patches/{patch.name} does not apply to {PIN['package']} {PIN['version']}. "
                    "Restore it (git checkout patches), make the change in vendor/src instead, "
                    "and run scripts/refresh-patches."
                )
        for name in names:
            write_if_changed(TREE / name, Path(folder, name).read_bytes())


def unpack() -> None:
    for folder in (TREE, PRISTINE):
        shutil.rmtree(folder, ignore_errors=True)
    for name, data in archived_files():
        write_if_changed(TREE / name, data)


def llama_cpp_commit() -> str:
    """The newest that the package's changelog names."""
    named = re.search(
        r"llama\.cpp@([0-9a-f]{7})", (TREE / "CHANGELOG.md").read_text(encoding="utf-8")
    )
    return named[1] if named else "unknown"


def prepare() -> None:
    state = json.loads(STATE.read_text()) if STATE.exists() and TREE.exists() else {}
    if state.get("sha256") != PIN["sha256"]:
        state = {}
        unpack()
    elif state["patches"] == [digest(patch) for patch in queue()]:
        return
    applied: dict[str, str] = state.get("files", {})
    if edited := [name for name, known in applied.items() if digest(TREE / name) != known]:
        raise UpstreamError(
            f"patches/ changed, and so did {', '.join(edited)} in vendor/src. Keep those edits "
            "with scripts/refresh-patches, or drop them by deleting vendor/src."
        )
    apply_queue(list(applied))
    record_state()


def diff(name: str) -> str:
    old, new = (
        (folder / name).read_text(encoding="utf-8").splitlines(keepends=True)
        for folder in (PRISTINE, TREE)
    )
    return "".join(difflib.unified_diff(old, new, f"a/{name}", f"b/{name}"))


def refresh(into: str | None) -> None:
    """Each file belongs to one patch; `into` names the patch that takes newly edited files."""
    owned = {patch: files_of(patch) for patch in queue()}
    taken = set(patched_files())
    new = [
        name
        for name, data in archived_files()
        if name not in taken and (TREE / name).read_bytes() != data
    ]
    if new:
        takers = [patch for patch in owned if into and patch.name.startswith(into)]
        if len(takers) != 1:
            raise UpstreamError(
                f"No patch covers {', '.join(new)}. Name the one that should, by its number: "
                "scripts/refresh-patches 0002. A new patch starts as a file with its description."
            )
        owned[takers[0]] += new
    for patch, names in owned.items():
        keep_pristine(names)
        description = re.split(r"^--- a/", patch.read_text(encoding="utf-8"), flags=re.MULTILINE)[0]
        text = description.rstrip() + "\n\n" + "".join(map(diff, sorted(names)))
        write_if_changed(patch, text.encode())
    record_state()


def install_python_layer(destination: Path) -> None:
    """Copies the ctypes layer with its imports and library names made private."""
    private = "llamahybrid._llama_cpp"
    rewrites = [
        (r"^(\s*)import llama_cpp(\.llama)?$", rf"\1import {private} as llama_cpp"),
        (r"^(\s*)import llama_cpp\.([\w.]+) as ", rf"\1import {private}.\2 as "),
        (r"^(\s*)from llama_cpp\b", rf"\1from {private}"),
        (r"lib\{lib_base_name\}", "libllamahybrid-{lib_base_name}"),
        (r'f"\{lib_base_name\}\.dll', 'f"llamahybrid-{lib_base_name}.dll'),
        # These would point the layer at a stock library, whose structs and calls differ.
        (r'"(LLAMA|MTMD|LLAVA)_CPP_LIB(_PATH)?"', r'"LLAMAHYBRID_\1_LIB\2"'),
    ]
    source = TREE / "llama_cpp"
    for path in source.rglob("*.py"):
        text = path.read_text(encoding="utf-8")
        for pattern, replacement in rewrites:
            text = re.sub(pattern, replacement, text, flags=re.MULTILINE)
        write_if_changed(destination / path.relative_to(source), text.encode())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("prepare").add_argument("--python-layer", type=Path)
    commands.add_parser("refresh").add_argument("into", nargs="?")
    args = parser.parse_args()
    try:
        if args.command == "refresh":
            refresh(args.into)
        else:
            prepare()
            if args.python_layer:
                install_python_layer(args.python_layer)
    except UpstreamError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
