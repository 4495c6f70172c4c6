"""How a model is loaded. Checks, flags, variables, the printed plan and the manual follow this table."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

from llamahybrid._formats.files import StrPath
from llamahybrid._settings import kinds
from llamahybrid._settings.draft_config import AUTO
from llamahybrid._settings.kinds import MIB, SWITCH, Kind, number

DEFAULT_UPLOAD_MIB = 16
ALL_LAYERS = 1024
TOKENS = number(1, 1 << 24)
REAL, YARN = number(0, 1e30, whole=False), number(-1, 1e30, whole=False)


class Flag(NamedTuple):
    spellings: list[str]
    variable: str | None  # llama-server's
    value: Any  # what the flag stands for; None if it takes a value


class Setting(NamedTuple):
    kind: Kind
    help: str
    flags: list[Flag]


def row(
    kind: Kind,
    help: str,
    flag: str = "",
    switches: Mapping[str, Any] | None = None,
    *,
    default: Any = None,
) -> Any:
    """A flag is its spellings, then `$NAME` if LLAMA_ARG_NAME sets it."""
    flags = []
    for text, value in (({flag: None} if flag else {}) | dict(switches or {})).items():
        spellings, _, variable = text.partition(" $")
        flags.append(Flag(spellings.split(), f"LLAMA_ARG_{variable}" if variable else None, value))
    return dataclasses.field(default=default, metadata={"setting": Setting(kind, help, flags)})


@dataclass(frozen=True)
class LoadSettings:
    """None leaves a setting to the planner, or to the model. `loading.check` says which go together."""

    # fmt: off
    n_gpu_layers: int | None = row(
        kinds.LAYERS, "how many layers run on the GPU; with -1 (`all`), the planner still places their experts",
        "-ngl --gpu-layers --n-gpu-layers $N_GPU_LAYERS")
    n_cpu_moe: int | None = row(
        number(0), "keep the experts of the first N layers in RAM; with an expert cache, the default is all layers",
        "--n-cpu-moe -ncmoe $N_CPU_MOE", {"--cpu-moe -cmoe $CPU_MOE": ALL_LAYERS})
    moe_cache_mib: float | None = row(
        MIB, "MiB of VRAM for the expert cache, summed over all GPUs; 0 turns the cache off",
        "--moe-cache-mib $MOE_CACHE_MIB")
    moe_cache_hybrid: bool | None = row(
        kinds.STRICT_SWITCH, "use the hybrid cache instead of llama.cpp's own, which uploads every miss",
        switches={"--moe-cache-hybrid $MOE_CACHE_HYBRID": True, "--no-moe-cache-hybrid": False})
    moe_cache_cpu_share: float | None = row(
        number(0, 1, whole=False), "use llama.cpp's own cache, and compute this share of its misses on the CPU",
        "--moe-cache-cpu-share $MOE_CACHE_CPU_SHARE")
    moe_cache_upload_mib: float | None = row(
        MIB, "the upload budget in MiB a token: 16, or less if PCIe is slow; 0 freezes the cache and its profile",
        "--moe-cache-upload-mib $MOE_CACHE_UPLOAD_MIB")
    moe_cache_profile: StrPath | Literal[False] | None = row(
        kinds.PROFILE, "the profile that the cache starts from and saves to: a name, a path, or False (`none`)",
        "--moe-cache-profile $MOE_CACHE_PROFILE")
    moe_ram_mib: float | None = row(
        MIB, "MiB of RAM for experts, of which the rest are read from disk on demand; 0 leaves that to the page cache",
        "--moe-ram-mib $MOE_RAM_MIB")
    moe_pinned_mib: float | None = row(
        MIB, "the most MiB of pinned RAM for experts; layers that do not fit in it stay mapped from the file",
        "--moe-pinned-mib $MOE_PINNED_MIB")
    n_ctx: int | None = row(
        number(0, 1 << 24), "the context size in tokens; 0 takes the model's training size", "-c --ctx-size $CTX_SIZE")
    n_batch: int | None = row(TOKENS, "the most tokens that are submitted in one batch", "-b --batch-size $BATCH")
    n_ubatch: int | None = row(
        TOKENS, "the most tokens of a batch that are computed at once", "-ub --ubatch-size $UBATCH")
    n_parallel: int | None = row(
        number(1, 255), "how many calls decode together: 16, or 1 where each would take memory of its own")
    prompt_cache_mib: float | None = row(
        kinds.MIB_OR_NO_LIMIT,
        "MiB of RAM for the prompt cache; 0 keeps only what is in the context, and -1 sets no limit",
        "--cache-ram -cram $CACHE_RAM")
    prompt_cache_disk_mib: float | None = row(
        MIB, "keep the prompt cache on disk too, within so many MiB, so that it lasts across restarts",
        "--cache-disk $CACHE_DISK")
    n_threads: int | None = row(kinds.THREADS, "CPU threads for decoding", "-t --threads $THREADS")
    n_threads_batch: int | None = row(kinds.THREADS, "CPU threads for prefill", "-tb --threads-batch")
    flash_attn: bool | None = row(SWITCH, "use flash attention", "-fa --flash-attn $FLASH_ATTN")
    op_offload: bool | None = row(
        SWITCH, "during prefill, upload missed experts to the GPU; with very slow PCIe, turning this off can be faster",
        switches={"--op-offload": True, "--no-op-offload": False})
    use_mmap: bool | None = row(
        SWITCH, "memory-map the file; otherwise the weights are read into RAM, which is pinned if possible",
        switches={"--mmap": True, "--no-mmap": False})
    rpc_servers: str | None = row(
        kinds.SERVERS, "use the GPUs of these ggml RPC servers", "--rpc $RPC")
    type_k: int | None = row(
        kinds.KV_TYPE, "the data type of the KV cache's keys: a name such as `q8_0`, or ggml's number for it",
        "-ctk --cache-type-k $CACHE_TYPE_K")
    type_v: int | None = row(
        kinds.KV_TYPE, "the data type of the KV cache's values", "-ctv --cache-type-v $CACHE_TYPE_V")
    offload_kqv: bool = row(
        SWITCH, "keep the KV cache on the GPU", default=True,
        switches={"--kv-offload -kvo $KV_OFFLOAD": True, "--no-kv-offload -nkvo": False})
    swa_full: bool | None = row(
        SWITCH, "keep the whole KV cache in sliding-window layers", switches={"--swa-full $SWA_FULL": True})
    tensor_split: list[float] | None = row(
        kinds.SHARES, "each GPU's share of the layers", "-ts --tensor-split $TENSOR_SPLIT")
    lora_path: str | None = row(kinds.FILE, "the GGUF of a LoRA adapter", "--lora")
    lora_scale: float = row(number(-1000, 1e30, whole=False), "the strength of that adapter", default=1.0)
    split_mode: int = row(number(0, 3), "how to split the model over several GPUs; 1 splits it by layer", default=1)
    main_gpu: int = row(number(-1, 15), "the GPU to use when the model is not split", default=0)
    use_mlock: bool = row(SWITCH, "lock the weights in RAM", default=False)
    numa: bool | int = row(kinds.NUMA, "ggml's NUMA strategy", default=False)
    vocab_only: bool = row(SWITCH, "load only the tokenizer", default=False)
    embedding: bool = row(SWITCH, "load the model for embeddings", default=False)
    pooling_type: int = row(number(-1, 4), "how the tokens' embeddings are pooled into one vector", default=-1)
    attention_type: int = row(number(-1, 1), "0 is causal attention, and 1 is non-causal", default=-1)
    kv_overrides: dict[str, Any] | None = row(kinds.MAPPING, "values that replace the GGUF's metadata")
    rope_scaling_type: int | None = row(number(-1, 3), "RoPE's scaling method", default=-1)
    rope_freq_base: float = row(REAL, "RoPE's base frequency; 0 is the model's own", default=0.0)
    rope_freq_scale: float = row(REAL, "RoPE's scale; 0 is the model's own", default=0.0)
    yarn_ext_factor: float = row(YARN, "YaRN's share of extrapolation", default=-1.0)
    yarn_attn_factor: float = row(YARN, "YaRN's scale for attention", default=1.0)
    yarn_beta_fast: float = row(YARN, "where YaRN's ramp starts", default=32.0)
    yarn_beta_slow: float = row(YARN, "where YaRN's ramp ends", default=1.0)
    yarn_orig_ctx: int = row(number(0, 1 << 24), "the model's context size before YaRN's scaling", default=0)
    draft: Any = row(kinds.ANYTHING, "the drafter for speculative decoding, or a `DraftConfig`", default=AUTO)
    # fmt: on

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value, kind = getattr(self, field.name), SETTINGS[field.name].kind
            if value is not None:
                value = kind.check(field.name, value)
            elif field.type in ("int", "float"):
                raise TypeError(f"{field.name} must be a number, not None")
            elif field.type == "bool":
                value = False
            object.__setattr__(self, field.name, value)

        if self.n_cpu_moe:  # llama-server makes a rule for each layer, and has room for few
            object.__setattr__(self, "n_cpu_moe", min(self.n_cpu_moe, ALL_LAYERS))

    @classmethod
    def among(cls, arguments: Mapping[str, Any]) -> LoadSettings:
        return cls(**{name: value for name, value in arguments.items() if name in SETTINGS})

    def but(self, **changes: Any) -> LoadSettings:
        return dataclasses.replace(self, **changes)

    def with_defaults(self, **defaults: Any) -> LoadSettings:
        return self.but(**{name: value for name, value in defaults.items() if not self.has(name)})

    def has(self, name: str) -> bool:
        return getattr(self, name) is not None

    def arguments(self) -> dict[str, Any]:
        """Those of `Llama` that differ from their defaults, without the drafter."""
        return {
            field.name: value
            for field in dataclasses.fields(self)
            if field.name != "draft"
            and (value := getattr(self, field.name)) not in (None, field.default)
        }

    @property
    def pinned_bytes(self) -> float:
        """The most, where the file is not mapped."""
        return math.inf if self.moe_pinned_mib is None else self.moe_pinned_mib * 2**20

    @property
    def ram_bytes(self) -> int:
        return math.ceil((self.moe_ram_mib or 0) * 2**20)

    @property
    def cache_bytes(self) -> int:
        return math.ceil((self.moe_cache_mib or 0) * 2**20)

    @property
    def hybrid(self) -> bool:
        if self.moe_cache_hybrid is None:
            return self.cache_bytes > 0 and self.moe_cache_cpu_share is None
        return self.moe_cache_hybrid

    @property
    def upload_mib(self) -> float:
        given = self.moe_cache_upload_mib
        return DEFAULT_UPLOAD_MIB if given is None else float(given)

    @property
    def profile_path(self) -> Path | None:
        return Path(self.moe_cache_profile).expanduser() if self.moe_cache_profile else None

    @property
    def tunes_hybrid(self) -> bool:
        return bool(self.moe_cache_profile) or self.moe_cache_upload_mib is not None

    @property
    def wants_cache(self) -> bool:
        return bool(self.cache_bytes or self.moe_cache_hybrid or self.moe_cache_cpu_share)

    @property
    def host_tensor_pattern(self) -> str | None:
        """Matches the expert tensors that stay in host memory."""
        if not (n_layers := self.n_cpu_moe):
            return None
        layers = r"\d+" if n_layers >= ALL_LAYERS else "|".join(map(str, range(n_layers)))
        return rf"blk\.({layers})\.ffn_(up|down|gate|gate_up)_(ch)?exps"


SETTINGS: dict[str, Setting] = {
    field.name: field.metadata["setting"] for field in dataclasses.fields(LoadSettings)
}
