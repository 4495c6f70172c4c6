"""Writes GGUF models with random weights, for tests and benchmarks. They talk nonsense."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import gguf
import numpy as np
import numpy.typing as npt
from gguf import GGMLQuantizationType as Type

from llamahybrid._formats.files import StrPath, replacing, write_sparse
from llamahybrid._native import ggml

Floats = npt.NDArray[np.float32]
Dimensions = tuple[int, ...]
DISTINCT_ROWS = 4096  # a larger quantised tensor repeats rows: quantising is slow
SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
CHAT_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


@dataclass(frozen=True)
class Shape:
    architecture: str  # qwen35moe, qwen3moe or gpt-oss
    n_layer: int = 4
    n_vocab: int = 320
    width: int = 64
    n_head: int = 4
    n_head_kv: int = 2
    head_size: int = 32
    n_expert: int = 16
    n_used: int = 4
    expert_width: int = 32
    context: int = 32768
    merged_gate_up: bool = False
    expert_scales: bool = False
    # qwen35moe alone:
    mtp_blocks: int = 0
    key_groups: int = 2
    value_heads: int = 4
    state_size: int = 32
    # By the end of a matrix's name; F32 for those not named.
    types: Mapping[str, Type] = field(default_factory=dict)


def _attention(s: Shape) -> dict[str, Dimensions]:
    queries, keys = s.n_head * s.head_size, s.n_head_kv * s.head_size
    tensors: dict[str, Dimensions] = {
        "attn_q.weight": (queries * (2 if s.architecture == "qwen35moe" else 1), s.width),
        "attn_k.weight": (keys, s.width),
        "attn_v.weight": (keys, s.width),
        "attn_output.weight": (s.width, queries),
    }
    if s.architecture == "gpt-oss":
        return tensors | {"attn_output.bias": (s.width,), "attn_sinks.weight": (s.n_head,)}
    return tensors | {f"attn_{part}_norm.weight": (s.head_size,) for part in "qk"}


def _delta_net(s: Shape) -> dict[str, Dimensions]:
    values = s.value_heads * s.state_size
    channels = 2 * s.key_groups * s.state_size + values
    return {
        "attn_qkv.weight": (channels, s.width),
        "attn_gate.weight": (values, s.width),
        "ssm_conv1d.weight": (channels, 4),
        "ssm_dt.bias": (s.value_heads,),
        "ssm_a": (s.value_heads,),
        "ssm_beta.weight": (s.value_heads, s.width),
        "ssm_alpha.weight": (s.value_heads, s.width),
        "ssm_norm.weight": (s.state_size,),
        "ssm_out.weight": (s.width, values),
    }


def _experts(s: Shape) -> dict[str, Dimensions]:
    up, down = (s.expert_width, s.width), (s.width, s.expert_width)
    separate = {"gate": up, "up": up, "down": down}
    merged = {"gate_up": (2 * s.expert_width, s.width), "down": down}
    tensors: dict[str, Dimensions] = {"ffn_gate_inp.weight": (s.n_expert, s.width)}
    for part, matrix in (merged if s.merged_gate_up else separate).items():
        tensors[f"ffn_{part}_exps.weight"] = (s.n_expert, *matrix)
        if s.architecture == "gpt-oss":
            tensors[f"ffn_{part}_exps.bias"] = (s.n_expert, matrix[0])
        if s.expert_scales:
            tensors[f"ffn_{part}_exps.scale"] = (s.n_expert,)
    if s.architecture == "gpt-oss":
        tensors["ffn_gate_inp.bias"] = (s.n_expert,)
    if s.architecture == "qwen35moe":
        tensors["ffn_gate_inp_shexp.weight"] = (s.width,)
        tensors |= {f"ffn_{part}_shexp.weight": matrix for part, matrix in separate.items()}
    return tensors


def _tensors(s: Shape) -> Iterator[tuple[str, Dimensions]]:
    yield "token_embd.weight", (s.n_vocab, s.width)
    yield "output_norm.weight", (s.width,)
    yield "output.weight", (s.n_vocab, s.width)
    for layer in range(s.n_layer + s.mtp_blocks):
        recurrent = s.architecture == "qwen35moe" and layer < s.n_layer and layer % 4 != 3
        norms = ["attn_norm", "ffn_norm" if s.architecture == "qwen3moe" else "post_attention_norm"]
        block = (_delta_net(s) if recurrent else _attention(s)) | _experts(s)
        if layer >= s.n_layer:
            norms += ["nextn.enorm", "nextn.hnorm", "nextn.shared_head_norm"]
            block["nextn.eh_proj.weight"] = (s.width, 2 * s.width)
        block |= {f"{norm}.weight": (s.width,) for norm in norms}
        yield from ((f"blk.{layer}.{name}", dimensions) for name, dimensions in block.items())


def _describe(writer: gguf.GGUFWriter, s: Shape) -> None:
    writer.add_block_count(s.n_layer + s.mtp_blocks)
    writer.add_context_length(s.context)
    writer.add_embedding_length(s.width)
    writer.add_feed_forward_length(s.expert_width)
    writer.add_head_count(s.n_head)
    writer.add_head_count_kv(s.n_head_kv)
    writer.add_key_length(s.head_size)
    writer.add_value_length(s.head_size)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_expert_count(s.n_expert)
    writer.add_expert_used_count(s.n_used)
    writer.add_expert_feed_forward_length(s.expert_width)
    if s.architecture == "gpt-oss":
        writer.add_sliding_window(64)
    if s.architecture == "qwen35moe":
        writer.add_rope_freq_base(1e7)
        writer.add_rope_dimension_count(s.head_size // 4)
        writer.add_rope_dimension_sections([s.head_size // 32 * n for n in (2, 1, 1, 0)])
        writer.add_expert_shared_feed_forward_length(s.expert_width)
        writer.add_ssm_conv_kernel(4)
        writer.add_ssm_inner_size(s.value_heads * s.state_size)
        writer.add_ssm_state_size(s.state_size)
        writer.add_ssm_time_step_rank(s.value_heads)
        writer.add_ssm_group_count(s.key_groups)
        writer.add_nextn_predict_layers(s.mtp_blocks)


def add_byte_vocabulary(
    writer: gguf.GGUFWriter, n_vocab: int, template: str = CHAT_TEMPLATE, tags: Sequence[str] = ()
) -> None:
    """Tokens 0 to 255 are the bytes; then come ChatML's markers, and words that pad it out."""
    printable = {*range(33, 127), *range(161, 173), *range(174, 256)}
    stand_ins = iter(range(256, 512))  # byte-level BPE's spelling of the other bytes
    tokens = [chr(byte if byte in printable else next(stand_ins)) for byte in range(256)]
    tokens += [*SPECIAL_TOKENS, "ab", *tags]
    tokens += [f"{tokens[32]}w{number}" for number in range(n_vocab - len(tokens))]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("qwen2")
    writer.add_token_list(tokens)
    kinds = dict.fromkeys(SPECIAL_TOKENS, gguf.TokenType.CONTROL)
    kinds |= dict.fromkeys(tags, gguf.TokenType.USER_DEFINED)
    writer.add_token_types([kinds.get(token, gguf.TokenType.NORMAL) for token in tokens])
    writer.add_token_merges(["a b"])
    writer.add_bos_token_id(tokens.index("<|endoftext|>"))
    writer.add_eos_token_id(tokens.index("<|im_end|>"))
    writer.add_add_bos_token(False)
    writer.add_chat_template(template)


def random_values(name: str, dimensions: Dimensions, rng: np.random.Generator) -> Floats:
    values = rng.standard_normal(dimensions, dtype=np.float32)
    if name.endswith(("norm.weight", ".scale")):
        values /= 8
        values += 1
    elif name.endswith("ssm_a"):
        values[:] = -np.abs(values) / 4
    elif name != "token_embd.weight":
        values /= math.sqrt(dimensions[-1])
    return values


def quantise(values: Floats, kind: Type) -> npt.NDArray[np.uint8]:
    """With ggml's own quantisers, as the gguf package lacks the K and I types."""
    rows = np.ascontiguousarray(values, dtype=np.float32).reshape(-1, values.shape[-1])
    out = np.empty(gguf.quant_shape_to_byte_shape(values.shape, kind), dtype=np.uint8)
    importance = np.ones(rows.shape[1], dtype=np.float32)
    needs_importance = ctypes.CFUNCTYPE(ctypes.c_bool, ctypes.c_int)
    ggml.ggml_quantize_chunk(
        int(kind),
        rows.ctypes,
        out.ctypes,
        *map(ctypes.c_int64, (0, *rows.shape)),
        importance.ctypes
        if needs_importance(("ggml_quantize_requires_imatrix", ggml))(kind)
        else None,
    )
    return out


def _typed_tensors(shape: Shape) -> Iterator[tuple[str, Dimensions, Type | None]]:
    for name, dimensions in _tensors(shape):
        yield (
            name,
            dimensions,
            next((t for end, t in shape.types.items() if name.endswith(end)), None),
        )


def start_model(
    path: StrPath, shape: Shape, add_vocabulary: Callable[[gguf.GGUFWriter, int], None]
) -> tuple[gguf.GGUFWriter, int]:
    """Writes the header. Also returns the bytes that are to follow it."""
    writer, n_bytes = gguf.GGUFWriter(path, shape.architecture), 0
    _describe(writer, shape)
    add_vocabulary(writer, shape.n_vocab)
    for name, dimensions, kind in _typed_tensors(shape):
        size = gguf.quant_shape_to_byte_shape(dimensions, kind or Type.F32)
        writer.add_tensor_info(name, size, np.dtype(np.uint8), math.prod(size), kind or Type.F32)
        n_bytes += writer.ggml_pad(math.prod(size), writer.data_alignment)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    return writer, n_bytes


def write_hollow(path: Path, shape: Shape) -> Path:
    """The header, with a hole in the file where the weights would be. They read as zeros."""
    writer, size = start_model(path, shape, add_byte_vocabulary)
    writer.close()
    write_sparse(path, header := path.read_bytes(), len(header) + size + 32)
    return path


def write_model(
    path: StrPath,
    shape: Shape,
    *,
    seed: int = 0,
    values: Callable[[str, Dimensions, np.random.Generator], Floats] = random_values,
    add_vocabulary: Callable[[gguf.GGUFWriter, int], None] = add_byte_vocabulary,
) -> None:
    """Holds one tensor in memory at a time."""
    rng = np.random.default_rng(seed)
    with replacing(path) as temporary:
        writer, _ = start_model(temporary, shape, add_vocabulary)
        for name, dimensions, kind in _typed_tensors(shape):
            n_rows = math.prod(dimensions[:-1])
            if (
                kind
                and n_rows > DISTINCT_ROWS
                and name not in ("token_embd.weight", "output.weight")
            ):
                rows = quantise(values(name, (DISTINCT_ROWS, dimensions[-1]), rng), kind)
                writer.write_tensor_data(rows[rng.integers(DISTINCT_ROWS, size=n_rows)])
            else:
                writer.write_tensor_data(quantise(values(name, dimensions, rng), kind or Type.F32))
        writer.close()
