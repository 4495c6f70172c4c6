"""Builds for this machine's card, checks the hybrid cache against the CPU, times it, and writes one
report. Without a stage, it runs all but `pack`. A larger machine is held to our user's VRAM and threads.

For a machine without a network, run the stage `pack` on one that has, then copy the checkout with
build/gpu-kit. That machine needs Python, CMake, a C++ compiler and the GPU's toolkit.
"""

from __future__ import annotations

import argparse
import ast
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
import time
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
KIT, WORK = ROOT / "build/gpu-kit", ROOT / "build/gpu-check"
PACKAGES = WORK / "packages"
USERS_VRAM_MIB, USERS_THREADS, RESIDENT_SHARE = 8192, 8, 0.17
SHAPE_SHARE = 12 / 40  # of Qwen3.6's layers, in the generated model
STEP_MINUTES = 9
FUSION_SHOWS = 1.02  # the GPU's time without fusion, over that with it
# pip download judges a package's needs by its own Python, whichever it downloads for.
PYTHON_3_10_NEEDS = ["exceptiongroup", "tomli"]
# Turns off what rounds an F32 matrix to fewer bits: TF32, F16 and cooperative matrices.
FULL_PRECISION = {
    "NVIDIA_TF32_OVERRIDE": "0",
    "GGML_CUDA_CUBLAS_COMPUTE_TYPE": "f32",
    "GGML_VK_DISABLE_F16": "1",
    "GGML_VK_DISABLE_COOPMAT": "1",
    "GGML_VK_DISABLE_COOPMAT2": "1",
}
UNBUILT = re.compile(
    r"^src/(examples|docs|vendor/llama\.cpp/(models|tests|examples|conversion|gguf-py))(/|$)"
)
ENVIRONMENT = os.environ | {
    "PYTHONPATH": os.pathsep.join([str(PACKAGES), str(ROOT / "tests"), str(ROOT)]),
    "PYTHONUNBUFFERED": "1",
    "CCACHE_BASEDIR": str(ROOT),
    "CCACHE_NOHASHDIR": "1",
}


def requirements(key: str) -> list[str]:
    """A list of pyproject.toml's. Python 3.10 has no parser for TOML, and nothing is installed yet."""
    text = (ROOT / "pyproject.toml").read_text(encoding="utf-8")
    return list(ast.literal_eval(re.findall(rf"(?ms)^{key} = (\[.*?\])$", text)[0]))


def python(*arguments: object, log: str, minutes: float | None = None, **variables: str) -> bool:
    """False if time ran out. Standard output goes to a file of the work folder."""
    command = [sys.executable, *map(str, arguments)]
    with (WORK / log).open("w") as output:
        process = subprocess.Popen(
            command, cwd=WORK, env=ENVIRONMENT | variables, stdout=output, start_new_session=True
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
    to_build = requirements("requires")
    python("-m", "pip", "install", "--upgrade", "--target", PACKAGES, *to_build, log="pack.log")
    python("-m", "buildsystem.upstream", "prepare", log="pack.log", PYTHONPATH=str(ROOT))
    target = ["--only-binary=:all:", "--python-version", args.python_version]
    needs = [*to_build, *requirements("dependencies"), *PYTHON_3_10_NEEDS]
    python("-m", "pip", "download", *target, "-d", KIT, *needs, log="pack.log")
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
    python(
        *install,
        *offline,
        *requirements("requires"),
        *requirements("dependencies"),
        log="build.log",
    )
    ours = [
        "--no-index",
        "--no-deps",
        "--no-build-isolation",
        "--config-settings=build-dir=build/gpu-native",
        ROOT,
    ]
    if not python(*install, *ours, log="build.log", minutes=args.minutes):
        sys.exit("gpu-check: time is up. Run the stage build again; it goes on where it stopped.")


def model(args: argparse.Namespace) -> Path:
    path = Path(args.model or WORK / "qwen3.6-shape.gguf").resolve()
    if not args.model and not path.exists():
        write = "import sys; from devtools import qwen_shape; qwen_shape.write(sys.argv[1])"
        python("-c", write, path, log="model.log")
    return path


def expert_mib(args: argparse.Namespace) -> int:
    if args.expert_mib:
        return int(args.expert_mib)
    size = "import sys; from llamahybrid._formats.gguf_facts import read_facts\n"
    size += "print(sum(read_facts(sys.argv[1]).expert_bytes))"
    python("-c", size, model(args), log="size.txt")
    return max(1, round(RESIDENT_SHARE * int((WORK / "size.txt").read_text()) / 2**20))


def hold_threads(count: int) -> None:
    """One logical CPU on each of so many cores. Our commands keep within the affinity mask."""
    if sys.platform == "linux":
        siblings = "/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
        paths = {cpu: Path(siblings.format(cpu)) for cpu in sorted(os.sched_getaffinity(0))}
        cores = {path.read_text() if path.exists() else cpu: cpu for cpu, path in paths.items()}
        os.sched_setaffinity(0, list(cores.values())[:count])


def on_gpu(step: str, args: argparse.Namespace, result: str = "", **variables: str) -> None:
    hold_threads(args.threads)
    vram_mib = args.vram_mib or round(USERS_VRAM_MIB * (1 if args.model else SHAPE_SHARE))
    command = [step, model(args), expert_mib(args), vram_mib, f"--flags={args.bench_flags}"]
    log = f"{result or step}.json"
    if not python(ROOT / "scripts/on_gpu.py", *command, log=log, minutes=STEP_MINUTES, **variables):
        print(f"gpu-check: {step} was stopped after {STEP_MINUTES} minutes", file=sys.stderr)


def results(name: str) -> dict[str, Any]:
    path = WORK / f"{name}.json"
    return dict(json.loads(path.read_text())) if path.exists() and path.stat().st_size else {}


def check(args: argparse.Namespace) -> None:
    on_gpu("exact", args, **FULL_PRECISION)  # apart, as a backend reads these once
    on_gpu("check", args, "rounded")
    exact, rounded = results("exact"), results("rounded")
    found = rounded | {"rows": exact.get("rows", []) + rounded.get("rows", [])}
    found["passed"] = bool(exact.get("passed") and rounded.get("passed"))
    (WORK / "check.json").write_text(json.dumps(found))
    if not found["passed"]:  # the speed of wrong answers is of no interest
        report(args)


def latencies(args: argparse.Namespace) -> None:
    on_gpu("latencies", args)


def cuda(args: argparse.Namespace) -> None:
    on_gpu("graphs", args, GGML_CUDA_GRAPH_DEBUG="1")
    on_gpu("decode", args, "usual")
    on_gpu("decode", args, "without_fusion", GGML_CUDA_DISABLE_FUSION="1")
    on_gpu("decode", args, "without_graphs", GGML_CUDA_DISABLE_GRAPHS="1")
    found = results("graphs")
    found["gpu_ms"] = times = {
        name: results(name).get("gpu_ms", 0)
        for name in ("usual", "without_fusion", "without_graphs")
    }
    slower = times["without_fusion"] > FUSION_SHOWS * times["usual"] > 0
    found["fusion_in_use"] = slower and found.get("fusable_layers", 0) > 0
    (WORK / "cuda.json").write_text(json.dumps(found))


def prefill(args: argparse.Namespace) -> None:
    """A prompt's buffers do not shrink with the generated model, so it gets the VRAM of a whole one."""
    whole = {"vram_mib": args.vram_mib or USERS_VRAM_MIB}
    if not (args.model or args.expert_mib):
        whole["expert_mib"] = round(expert_mib(args) / SHAPE_SHARE)
    on_gpu("prefill", argparse.Namespace(**vars(args) | whole))


def bench(args: argparse.Namespace) -> None:
    on_gpu("bench", args)


def report(args: argparse.Namespace) -> None:
    names = ("check", "latencies", "cuda", "prefill", "bench", "seconds")
    whole = {name: results(name) for name in names}
    host = {"system": platform.platform(), "cores": os.cpu_count()}
    Path(args.output).write_text(json.dumps(host | whole, indent=2))
    if columns := whole["latencies"]:
        print(f"{'':14}", *(f"{heading:>36}" for heading in columns))
        for name in next(iter(columns.values())):
            print(f"{name:14}", *(f"{column[name]:36.1f}" for column in columns.values()))
    for name, value in (whole["cuda"] | whole["prefill"]).items():
        print(f"{name}: {value}")
    if whole["bench"]:
        show = "import json, rich, llamahybrid._tools.bench.report as report\n"
        show += "rich.print(report.table(json.load(open('bench.json'))))"
        python("-c", show, log="table.txt")
        print((WORK / "table.txt").read_text())
    checked = whole["check"]
    verdict = "passed" if checked.get("passed") else "FAILED" if checked else "has not run"
    print(f"The check {verdict}. The report is {args.output}")
    sys.exit(verdict != "passed")


def main() -> None:
    known = (pack, build, check, latencies, cuda, prefill, bench, report)
    stages = {stage.__name__: stage for stage in known}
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
    add(
        "--vram-mib",
        type=int,
        metavar="N",
        help="to leave free; default: 8 GB, or the generated model's share",
    )
    add("--threads", type=int, default=USERS_THREADS, metavar="N", help="default: %(default)s")
    add("--bench-flags", default="", metavar="FLAGS", help="more flags for llamahybrid bench")
    add("--minutes", type=float, metavar="N", help="stop compiling after this long, to go on later")
    add("--python-version", default=platform.python_version(), help="of the machine to pack for")
    args = parser.parse_args()
    if unknown := set(args.stages) - stages.keys():
        parser.error(f"there is no stage {unknown.pop()}")
    WORK.mkdir(parents=True, exist_ok=True)
    for name in args.stages or list(stages)[1:]:
        print(f"== {name}", flush=True)
        began = time.monotonic()
        stages[name](args)
        took = results("seconds") | {name: round(time.monotonic() - began)}
        (WORK / "seconds.json").write_text(json.dumps(took))


if __name__ == "__main__":
    main()
