"""Between llama-server's flags and the arguments of `Llama`."""

from __future__ import annotations

import argparse
import os
from collections.abc import Callable, Sequence
from typing import Any

import gguf

from llamahybrid._cli import Parser
from llamahybrid._cli.flags import ALL_LAYERS, layer_count

Settings = dict[str, Any]


def _kv_type(name: str) -> int:
    if name.upper() not in gguf.GGMLQuantizationType.__members__:
        raise argparse.ArgumentTypeError(f"{name!r} is not a type")
    return int(gguf.GGMLQuantizationType[name.upper()])


def _is_on(value: str) -> bool | None:
    return None if value in ("auto", "-1") else value in ("on", "enabled", "true", "1")


def _shares(text: str) -> list[float]:
    return [float(share) for share in text.replace("/", ",").split(",")]


# Those that bear on the plan: the argument, its spellings, how to read it, and its variable.
VALUES: list[tuple[str, str, Callable[[str], Any], str]] = [
    ("n_gpu_layers", "-ngl --gpu-layers --n-gpu-layers", layer_count, "N_GPU_LAYERS"),
    ("n_cpu_moe", "--n-cpu-moe -ncmoe", int, "N_CPU_MOE"),
    ("moe_cache_mib", "--moe-cache-mib", int, "MOE_CACHE_MIB"),
    ("moe_cache_cpu_share", "--moe-cache-cpu-share", float, "MOE_CACHE_CPU_SHARE"),
    ("moe_cache_upload_mib", "--moe-cache-upload-mib", float, "MOE_CACHE_UPLOAD_MIB"),
    ("moe_cache_profile", "--moe-cache-profile", str, "MOE_CACHE_PROFILE"),
    ("n_ctx", "-c --ctx-size", int, "CTX_SIZE"),
    ("n_batch", "-b --batch-size", int, "BATCH"),
    ("n_ubatch", "-ub --ubatch-size", int, "UBATCH"),
    ("n_threads", "-t --threads", int, "THREADS"),
    ("n_threads_batch", "-tb --threads-batch", int, ""),
    ("flash_attn", "-fa --flash-attn", _is_on, "FLASH_ATTN"),
    ("use_mmap", "--load-mode -lm", lambda mode: mode == "auto" or "mmap" in mode, "LOAD_MODE"),
    ("rpc_servers", "--rpc", str, "RPC"),
    ("type_k", "-ctk --cache-type-k", _kv_type, "CACHE_TYPE_K"),
    ("type_v", "-ctv --cache-type-v", _kv_type, "CACHE_TYPE_V"),
    ("tensor_split", "-ts --tensor-split", _shares, "TENSOR_SPLIT"),
    ("lora_path", "--lora", str, ""),
]
SWITCHES = [
    ("n_cpu_moe", "-cmoe --cpu-moe", ALL_LAYERS),
    ("moe_cache_hybrid", "--moe-cache-hybrid", True),
    ("op_offload", "--op-offload", True),
    ("op_offload", "--no-op-offload", False),
    ("offload_kqv", "-nkvo --no-kv-offload", False),
    ("swa_full", "--swa-full", True),
    ("embedding", "--embedding --embeddings --rerank --reranking", True),
]
OTHERS = {
    "model": ("-m --model", "MODEL"),
    "hf_repo": ("-hf -hfr --hf-repo", "HF_REPO"),
    "drafter": ("-md --spec-draft-model --model-draft", "SPEC_DRAFT_MODEL"),
    "spec_type": ("--spec-type", "SPEC_TYPE"),
    "n_max": ("--spec-draft-n-max", "SPEC_DRAFT_N_MAX"),
    "parallel": ("-np --parallel", "N_PARALLEL"),
    "template": ("--chat-template --chat-template-file", "CHAT_TEMPLATE"),
    "mmproj": ("-mm --mmproj", "MMPROJ"),
    "by_hand": (
        "-ot --override-tensor -dev --device -sm --split-mode -fit --fit",
        "OVERRIDE_TENSOR",
    ),
}


def _variable(name: str) -> str | None:
    return os.environ.get(f"LLAMA_ARG_{name}") if name else None


def parse(arguments: Sequence[str]) -> tuple[Settings, dict[str, str | None]]:
    """The arguments of `Llama` that the flags set, and the values of OTHERS."""
    parser = Parser(prog="llamahybrid serve", add_help=False)
    for name, spellings, read, variable in VALUES:
        parser.add_argument(*spellings.split(), dest=name, type=read, default=_variable(variable))
    for name, spellings, value in SWITCHES:
        parser.add_argument(*spellings.split(), dest=name, action="store_const", const=value)
    for name, (spellings, variable) in OTHERS.items():
        parser.add_argument(*spellings.split(), dest=name, default=_variable(variable))
    found = vars(parser.parse_args(_known_only(arguments)))
    others = {name: found.pop(name) for name in OTHERS}
    return {name: value for name, value in found.items() if value is not None}, others


def _known_only(arguments: Sequence[str]) -> list[str]:
    """argparse would read another flag, such as -ts, as -t with a value."""
    with_values = " ".join([row[1] for row in VALUES] + [row[0] for row in OTHERS.values()]).split()
    switches = " ".join(row[1] for row in SWITCHES).split()
    known, words = [], iter(arguments)
    for word in words:
        flag = word.replace("_", "-") if word.startswith("--") else word
        if flag in with_values:
            known.append(flag if (value := next(words, None)) is None else f"{flag}={value}")
        elif flag in switches:
            known.append(flag)
    return known


def spell(settings: Settings) -> list[str]:
    shown: dict[str, Callable[[Any], object]] = {
        "n_gpu_layers": lambda count: "all" if count < 0 else count,
        "flash_attn": lambda on: "on" if on else "off",
        "use_mmap": lambda on: "mmap" if on else "none",
    }
    words = []
    for name, spellings, *_ in VALUES:
        if (value := settings.get(name)) is not None and not (
            name == "moe_cache_profile" and value is False
        ):
            words += [spellings.split()[0], str(shown[name](value) if name in shown else value)]
    return words + [
        spellings.split()[0] for name, spellings, value in SWITCHES if settings.get(name) is value
    ]
