"""Rewrites CUDA source for g++: launches, dynamic shared memory and inline PTX. No logic changes."""

from __future__ import annotations

import argparse
import re
from pathlib import Path

SUFFIXES = (".cu", ".cuh", ".h")
# CUB, dependent launches and FP8 have no stand-in, and ggml-cuda has other code for each.
UNAVAILABLE = r"#\s*define (GGML_CUDA_USE_CUB|USE_CUB|GGML_CUDA_USE_PDL|FP8_AVAILABLE)\b"
UNUSED_HEADERS = r"#\s*include <(cuda_fp8|cooperative_groups/reduce)\.h>"
# Flash attention is compiled for the heads of Granite and of Qwen3.6 alone.
OTHER_HEAD_SIZES = r"(?m)^DECL_FATTN_MMA_F16_CASE\((?!64,|256,).*"
MMA_SHAPES = {
    "m16n8k16.row.col.s32.s8": "S8_K16",
    "m16n8k32.row.col.s32.s8": "S8_K32",
    "m16n8k16.row.col.f16.f16": "F16_TO_F16",
    "m16n8k16.row.col.f32.f16": "F16_TO_F32",
    "m16n8k16.row.col.f32.bf16": "BF16_TO_F32",
    "m16n8k8.row.col.f32.tf32": "TF32",
}


def closing_parenthesis(text: str, opening: int) -> int:
    depth = 0
    for token in re.compile(r'"[^"\n]*"|[()]').finditer(text, opening):
        depth += {"(": 1, ")": -1}.get(token[0], 0)
        if depth == 0:
            return token.start()
    raise ValueError(f"no parenthesis closes {text[opening : opening + 80]}")


def start_of_callee(text: str, end: int) -> int:
    """Of the name, with any template arguments, that ends here."""
    depth = 0
    while depth or text[end - 1].isalnum() or text[end - 1] in "_:>":
        end -= 1
        depth += {">": 1, "<": -1}.get(text[end], 0)
    return end


def rewrite_launches(text: str) -> str:
    """A generic lambda leaves it to the compiler to deduce the kernel's template arguments."""
    while launch := re.search(r"(?s)<<<(.*?)>>>([\s\\]*)\(", text):
        end = len(text[: launch.start()].rstrip(" \n\\"))
        start = start_of_callee(text, end)
        kernel = f"[=](auto... arguments_) {{ {text[start:end]}(arguments_...); }}"
        line_breaks = text[end : launch.start()] + launch[2]
        call = f"cuda_on_cpu::launch(cuda_on_cpu::Geometry({launch[1]}), {kernel}, {line_breaks}"
        text = text[:start] + call + text[launch.end() :]
    return text


def name_kernels(text: str) -> str:
    """Lets the runtime ask a kernel for its name and its template arguments."""
    for keyword in reversed(list(re.finditer(r"(?m)^[^/\n]*?\b__global__\b", text))):
        if (end := re.compile(r"[{;]").search(text, keyword.end())) and end[0] == "{":
            text = f"{text[: end.end()]} CUDA_ON_CPU_NAME_KERNEL; {text[end.end() :]}"
    return text


def call_for_ptx(statement: str) -> str:
    outputs: list[str] = []
    inputs: list[str] = []
    for operand in re.finditer(r'"([=+]?)&?[rlfnv]"\s*\(', statement):
        expression = statement[operand.end() : closing_parenthesis(statement, operand.end() - 1)]
        (outputs if operand[1] else inputs).append(expression)
    results = "{" + ", ".join(f"&{output}" for output in outputs) + "}"
    bits = "{" + ", ".join(f"cuda_on_cpu::bits_of({each})" for each in inputs) + "}"
    operands, transposed = ", ".join(inputs), str(".trans" in statement).lower()
    calls = {
        "prefetch.": "(void) 0",
        "cp.async.cg": f"cuda_on_cpu::copy_async({', '.join(inputs[:2])})",
        "wait_all": "cuda_on_cpu::commit_copies(), cuda_on_cpu::wait_for_copies(0)",
        "commit_group": "cuda_on_cpu::commit_copies()",
        "wait_group": f"cuda_on_cpu::wait_for_copies({operands})",
        "movmatrix": f"{''.join(outputs)} = cuda_on_cpu::transpose_matrix({operands})",
        "ldmatrix": f"cuda_on_cpu::load_matrices({results}, {operands}, {transposed})",
    } | {
        shape: f"cuda_on_cpu::multiply_matrices(cuda_on_cpu::Mma::{kind}, {results}, {bits})"
        for shape, kind in MMA_SHAPES.items()
    }
    unknown = 'cuda_on_cpu::fail("a PTX instruction has no stand-in in translate.py")'
    return next((call for instruction, call in calls.items() if instruction in statement), unknown)


def rewrite_ptx(text: str) -> str:
    while keyword := re.search(r"\basm(\s+volatile)?\s*\(", text):
        end = closing_parenthesis(text, keyword.end() - 1)
        statement = text[keyword.end() : end]
        call = call_for_ptx(statement) + "\n" * statement.count("\n")
        text = text[: keyword.start()] + call + text[end + 1 :]
    return text


def translate(text: str) -> str:
    """Every line keeps its number."""
    text = name_kernels(rewrite_ptx(rewrite_launches(text)))
    text = re.sub(
        r"extern __shared__ (?:__align__\(\d+\) )?([\w ]+?) (\w+)\[\];",
        r"\1 * \2 = (\1 *) cuda_on_cpu::shared_memory;",
        text,
    )
    for unwanted in (UNAVAILABLE, UNUSED_HEADERS, OTHER_HEAD_SIZES):
        text = re.sub(unwanted, "", text)
    return text


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("destination", type=Path)
    parser.add_argument("folders", type=Path, nargs="+")
    args = parser.parse_args()
    for folder in args.folders:
        for source in (path for path in folder.rglob("*") if path.suffix in SUFFIXES):
            target = args.destination / source.relative_to(folder.parent)
            text = translate(source.read_text(encoding="utf-8"))
            # An unchanged file keeps its time, so the compiler skips it.
            if not target.exists() or target.read_text(encoding="utf-8") != text:
                target.parent.mkdir(parents=True, exist_ok=True)
                target.write_text(text, encoding="utf-8")


if __name__ == "__main__":
    main()
