"""Keeps vendor/src equal to the pinned upstream source plus patches/.

`prepare` is what the build runs. `refresh` goes the other way: it rewrites the patches from
the edits made in vendor/src.
"""

from __future__ import annotations

import argparse
import ast
import hashlib
import json
import os
import re
import shutil
import ssl
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Iterator
from pathlib import Path

import patch_ng

from buildsystem import patch_owners

ROOT = Path(__file__).resolve().parent.parent
VENDOR = ROOT / "vendor"
TREE = VENDOR / "src"
PRISTINE = VENDOR / "pristine"  # untouched copies of the files that the patches change
STATE = VENDOR / "state.json"
PATCHES = ROOT / "patches"
PIN: dict[str, str] = json.loads((VENDOR / "pin.json").read_text())
LOCAL_COPY = "LLAMAHYBRID_UPSTREAM_SDIST"
# The web page's sources and the examples have paths too long for Windows.
UNUSED = re.compile(
    r"(^|/)\.git|^vendor/llama\.cpp/(docs|benches|media|examples|ui/lib|ui/apps/[^/]+/[^/]+)/"
)


class UpstreamError(Exception):
    """A failure whose message tells the user what to do."""


def digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


def pip_settings() -> dict[str, str]:
    listed = subprocess.check_output([sys.executable, "-m", "pip", "config", "list"], text=True)
    return {
        name: ast.literal_eval(value)
        for section in ("global", "install", ":env:")
        for name, value in re.findall(rf"^{section}\.([\w-]+)=(.*)", listed, re.MULTILINE)
    }


def download(version: str, folder: Path) -> Path:
    """From where pip would get it. `pip download` itself unpacks it, which fails on Windows."""
    import unearth  # an offline build has none
    from unearth.auth import MultiDomainBasicAuth
    from unearth.fetchers import PyPIClient

    name, pip = PIN["package"], pip_settings()
    print(f"Fetching the source of {name} {version}", flush=True)
    indexes, extra_indexes, links, trusted = (
        pip.get(key, "").split()
        for key in ("index-url", "extra-index-url", "find-links", "trusted-host")
    )
    if proxy := pip.get("proxy"):
        os.environ.setdefault("ALL_PROXY", proxy)
    verify = ssl.create_default_context(cafile=pip["cert"]) if "cert" in pip else True
    path = folder / f"{name.replace('-', '_')}-{version}.tar.gz"
    try:
        with PyPIClient(
            trusted_hosts=trusted, verify=verify, timeout=120, follow_redirects=True
        ) as client:
            client.auth = MultiDomainBasicAuth(prompting=False, index_urls=indexes + extra_indexes)
            finder = unearth.PackageFinder(client, index_urls=indexes, no_binary=[name])  # type: ignore[arg-type]
            finder.sources += [{"url": url, "type": "index"} for url in extra_indexes]
            finder.sources += [{"url": url, "type": "find_links"} for url in links]
            if not (found := finder.find_best_match(f"{name}=={version}").best):
                raise LookupError("no package index offers it")
            path.write_bytes(client.get(found.link.normalized).raise_for_status().content)
    except Exception as error:  # the HTTP library's have no base in the standard library
        raise UpstreamError(
            f"cannot fetch {name} {version}: {error}\n"
            f"Check the network, or set {LOCAL_COPY} to a copy of that source package."
        ) from None
    return path


def archive() -> Path:
    """The source package, fetched if need be, with its hash checked."""
    if local := os.environ.get(LOCAL_COPY):
        path, remedy = Path(local), f"Point {LOCAL_COPY} at that package, or unset it."
    else:
        path = VENDOR / f"{PIN['package'].replace('-', '_')}-{PIN['version']}.tar.gz"
        remedy = "Delete the file and build again."
        if not path.exists():
            download(PIN["version"], VENDOR)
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
    return sorted({name for patch in queue() for name in files_of(patch)})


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


def edits_of(name: str) -> list[patch_owners.Line]:
    old, new = (
        (folder / name).read_text(encoding="utf-8").splitlines(keepends=True)
        for folder in (PRISTINE, TREE)
    )
    return patch_owners.compared(old, new)


def refresh(number: str | None) -> None:
    """`number` names the patch that takes the lines which no patch has yet."""
    texts = {patch.name: patch.read_text(encoding="utf-8") for patch in queue()}
    named = [patch for patch in texts if number and patch.startswith(number)]
    if number and len(named) != 1:
        raise UpstreamError(
            f"{len(named)} patches start with {number}. A new one starts as a file with its description."
        )
    edited = sorted(name for name, data in archived_files() if (TREE / name).read_bytes() != data)
    keep_pristine(edited)
    refreshed = {
        patch: re.split(r"^--- a/", text, flags=re.MULTILINE)[0].rstrip() + "\n\n"
        for patch, text in texts.items()
    }
    for name in edited:
        known = {
            patch: changed
            for patch, text in texts.items()
            if (changed := patch_owners.changed_lines(text, name))
        }
        try:
            patch_owners.assign(lines := edits_of(name), known, named[0] if named else None)
        except patch_owners.NoOwnerError as line:
            raise UpstreamError(
                f"Which patch is to take `{line}` in {name}? Name it by its number: "
                "scripts/refresh-patches 0002. A new patch starts as a file with its description."
            ) from None
        for patch, diff in patch_owners.diffs(name, lines).items():
            refreshed[patch] += diff
    for patch, text in refreshed.items():
        write_if_changed(PATCHES / patch, text.encode())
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
        # These raise once a toolkit has been removed. _native/dll_folders.py does their job.
        (r'^ *if "(CUDA|HIP)_PATH" in os.environ:\n( *os.add_dll_directory.*\n)+', ""),
        # These would point the layer at a stock library, whose structs and calls differ.
        (r'"(LLAMA|MTMD|LLAVA)_CPP_LIB(_PATH)?"', r'"LLAMAHYBRID_\1_LIB\2"'),
    ]
    source = TREE / "llama_cpp"
    for path in source.rglob("*.py"):
        text = path.read_text(encoding="utf-8")
        for pattern, replacement in rewrites:
            text = re.sub(pattern, replacement, text, flags=re.MULTILINE)
        write_if_changed(destination / path.relative_to(source), text.encode())
    write_if_changed(destination / "py.typed", b"")  # an editable install has this folder apart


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
