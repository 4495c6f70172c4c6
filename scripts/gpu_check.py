"""Builds for this machine's card, checks the hybrid cache against the CPU, runs the benchmark, and
writes one report. Without a stage, it runs build, check, bench and report.

For a machine without a network, run the stage `pack` on one that has, then copy the checkout with
build/gpu-kit. That machine needs Python, CMake, a C++ compiler and the GPU's toolkit.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import platform
import re
import shutil
import signal
import subprocess
import sys
import tarfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
KIT, WORK = ROOT / "build/gpu-kit", ROOT / "build/gpu-check"
PACKAGES = WORK / "packages"
BUILD_NEEDS = ["scikit-build-core", "patch-ng"]
# What a chat or a benchmark imports; the hub's client and its many needs are left out.
RUN_NEEDS = [
    "blake3",
    "cffi",
    "numpy",
    "platformdirs",
    "psutil",
    "rich",
    "diskcache",
    "jinja2",
    "typing-extensions",
    "gguf",
]
UNBUILT = re.compile(
    r"^src/(examples|docs|vendor/llama\.cpp/(models|tests|examples|conversion|gguf-py))(/|$)"
)
ENVIRONMENT = os.environ | {
    "PYTHONPATH": os.pathsep.join([str(PACKAGES), str(ROOT / "tests")]),
    "PYTHONUNBUFFERED": "1",
    "CCACHE_BASEDIR": str(ROOT),
    "CCACHE_NOHASHDIR": "1",
}


def python(*arguments: object, log: str, minutes: float | None = None) -> bool:
    """False if time ran out. Standard output goes to a file of the work folder."""
    command = [sys.executable, *map(str, arguments)]
    with (WORK / log).open("w") as output:
        process = subprocess.Popen(
            command, cwd=WORK, env=ENVIRONMENT, stdout=output, start_new_session=True
        )
        try:
            status = process.wait(minutes and minutes * 60)
        except subprocess.TimeoutExpired:
            return False
        finally:
            if process.poll() is None:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGTERM)
                process.wait()
    if status:
        sys.exit(f"gpu-check: this stage failed; see above, and {WORK / log}")
    return True


def pack(args: argparse.Namespace) -> None:
    shutil.rmtree(KIT, ignore_errors=True)
    python("-m", "pip", "install", "--upgrade", "--target", PACKAGES, *BUILD_NEEDS, log="pack.log")
    python(ROOT / "scripts/upstream.py", "prepare", log="pack.log")
    target = ["--only-binary=:all:", "--python-version", args.python_version]
    python("-m", "pip", "download", *target, "-d", KIT, *BUILD_NEEDS, *RUN_NEEDS, log="pack.log")
    with tarfile.open(KIT / "upstream.tar.gz", "w:gz") as tar:
        for name in ("src", "pristine", "state.json"):
            tar.add(
                ROOT / "vendor" / name,
                name,
                filter=lambda entry: None if UNBUILT.match(entry.name) else entry,
            )
    print(f"{KIT}: {sum(file.stat().st_size for file in KIT.iterdir()) / 2**20:.0f} MiB")


def build(args: argparse.Namespace) -> None:
    install = ["-m", "pip", "install", "--quiet", "--upgrade", "--target", str(PACKAGES)]
    offline = ["--no-index", "--find-links", str(KIT)] if KIT.exists() else []
    if KIT.exists() and not (ROOT / "vendor/src").exists():
        shutil.unpack_archive(KIT / "upstream.tar.gz", ROOT / "vendor")
    python(*install, *offline, *BUILD_NEEDS, *RUN_NEEDS, log="build.log")
    ours = [
        "--no-index",
        "--no-deps",
        "--no-build-isolation",
        "-C",
        "build-dir=build/gpu-native",
        ROOT,
    ]
    if not python(*install, *ours, log="build.log", minutes=args.minutes):
        sys.exit("gpu-check: time is up. Run the stage build again; it goes on where it stopped.")


def model(args: argparse.Namespace) -> Path:
    path = Path(args.model or WORK / "qwen3.6-shape.gguf").resolve()
    if not args.model and not path.exists():
        write = (
            "import sys; from llamahybrid._bench import qwen_shape; qwen_shape.write(sys.argv[1])"
        )
        python("-c", write, path, log="model.log")
    return path


def expert_mib(args: argparse.Namespace) -> int:
    if args.expert_mib:
        return int(args.expert_mib)
    size = "import sys; from llamahybrid._gguf import read_facts; print(sum(read_facts(sys.argv[1]).expert_bytes))"
    python("-c", size, model(args), log="size.txt")
    return max(1, round(0.17 * int((WORK / "size.txt").read_text()) / 2**20))


def check(args: argparse.Namespace) -> None:
    python(ROOT / "scripts/compare_with_cpu.py", model(args), expert_mib(args), log="check.json")


def bench(args: argparse.Namespace) -> None:
    flags = [
        "-m",
        model(args),
        "--expert-mib",
        expert_mib(args),
        "--json",
        *args.bench_flags.split(),
    ]
    python("-m", "llamahybrid", "bench", *flags, log="bench.json")


def report(args: argparse.Namespace) -> None:
    def results(stage: str) -> dict[str, object]:
        path = WORK / f"{stage}.json"
        return dict(json.loads(path.read_text())) if path.exists() and path.stat().st_size else {}

    checked = results("check")
    whole = {
        "system": platform.platform(),
        "cores": os.cpu_count(),
        "check": checked,
        "bench": results("bench"),
    }
    Path(args.output).write_text(json.dumps(whole, indent=2))
    if whole["bench"]:
        show = "import json, rich, llamahybrid._bench.report as report\n"
        show += "rich.print(report.table(json.load(open('bench.json'))))"
        python("-c", show, log="table.txt")
        print((WORK / "table.txt").read_text())
    verdict = "passed" if checked.get("passed") else "FAILED" if checked else "has not run"
    print(f"The check {verdict}. The report is {args.output}")
    sys.exit(verdict != "passed")


def main() -> None:
    stages = {stage.__name__: stage for stage in (pack, build, check, bench, report)}
    parser = argparse.ArgumentParser(
        "scripts/gpu-check",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("stages", nargs="*", metavar="STAGE", help=", ".join(stages))
    add("-m", "--model", metavar="GGUF", help="default: a generated one of Qwen3.6's shape (7 GB)")
    add("-o", "--output", default="gpu-check-report.json", metavar="FILE")
    add("--expert-mib", type=int, metavar="N", help="default: 17%% of the experts")
    add("--bench-flags", default="", metavar="FLAGS", help="more flags for llamahybrid bench")
    add("--minutes", type=float, metavar="N", help="stop compiling after this long, to go on later")
    add("--python-version", default=platform.python_version(), help="of the machine to pack for")
    args = parser.parse_args()
    if unknown := set(args.stages) - stages.keys():
        parser.error(f"there is no stage {unknown.pop()}")
    WORK.mkdir(parents=True, exist_ok=True)
    for name in args.stages or list(stages)[1:]:
        print(f"== {name}", flush=True)
        stages[name](args)


if __name__ == "__main__":
    main()
