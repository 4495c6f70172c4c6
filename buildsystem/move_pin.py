"""Moves the pin to another llama-cpp-python, reapplies the patches and reports what broke."""

from __future__ import annotations

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from buildsystem import upstream


def refuse_to_lose_edits() -> None:
    known = (
        json.loads(upstream.STATE.read_text())["files"]
        if upstream.STATE.exists() and upstream.TREE.exists()
        else {}
    )
    if edited := [
        name for name, digest in known.items() if upstream.digest(upstream.TREE / name) != digest
    ]:
        raise upstream.UpstreamError(
            f"vendor/src has edits in {', '.join(edited)}: run scripts/refresh-patches first."
        )


def unpack(package: Path) -> None:
    """Its version is in its file's name, as the build expects."""
    name = upstream.PIN["package"].replace("-", "_")
    upstream.PIN.update(
        version=package.name.removeprefix(f"{name}-").removesuffix(".tar.gz"),
        sha256=upstream.digest(package),
    )
    if package.parent.resolve() != upstream.VENDOR:
        shutil.copy(package, upstream.VENDOR / f"{name}-{upstream.PIN['version']}.tar.gz")
    upstream.unpack()
    upstream.PIN["llama_cpp_commit"] = upstream.llama_cpp_commit()
    (upstream.VENDOR / "pin.json").write_text(json.dumps(upstream.PIN, indent=2) + "\n")


def reapply() -> list[str]:
    """Returns what went wrong. `patch` leaves each hunk that fails in a .rej file."""
    faults = []
    for patch in upstream.queue():
        command = [
            "patch",
            "-p1",
            "--batch",
            "--forward",
            "--no-backup-if-mismatch",
            "-d",
            str(upstream.TREE),
            "-i",
            str(patch),
        ]
        present = [name for name in upstream.files_of(patch) if (upstream.TREE / name).exists()]
        upstream.keep_pristine(present)
        result = subprocess.run(command, capture_output=True, text=True)
        applied = "applied with fuzz" if "fuzz" in result.stdout else "applied"
        print(f"{patch.name}: {'BROKE' if result.returncode else applied}")
        faults += [
            f"{name} is gone: mend {patch.name}"
            for name in upstream.files_of(patch)
            if name not in present
        ]
        faults += [f"{patch.name}: {line}" for line in result.stdout.splitlines() if ".rej" in line]
    return faults


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("version", help="such as 0.3.39, or the path of a source package")
    parser.add_argument("--no-tests", action="store_true", help="stop after the patches")
    args = parser.parse_args()
    try:
        refuse_to_lose_edits()
        with tempfile.TemporaryDirectory() as folder:
            unpack(
                Path(args.version)
                if Path(args.version).is_file()
                else upstream.download(args.version, Path(folder))
            )
        if faults := reapply():
            advice = "Make these changes in vendor/src, then run scripts/refresh-patches and scripts/test."
            sys.exit(
                "\n".join(
                    [
                        *faults,
                        advice,
                        "To go back: git checkout vendor/pin.json && rm -r vendor/src",
                    ]
                )
            )
        upstream.refresh(None)
    except upstream.UpstreamError as error:
        sys.exit(f"error: {error}")
    print(
        f"The pin is at {upstream.PIN['version']}. Name it in tests/neighbours/requirements.txt and the docs too."
    )
    sys.exit(0 if args.no_tests else subprocess.run([upstream.ROOT / "scripts/test"]).returncode)


if __name__ == "__main__":
    main()
