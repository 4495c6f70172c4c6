"""A model with Qwen3.6-35B-A3B's layer shapes and types, fewer layers, and routing like a real one's.

Its "text" is its tokens in ascending order, which is also what it generates. Its embeddings make
that work, and the layers add too little to disturb them. An embedding has three parts:

    a constant      through which each expert has a fixed popularity
    a drift         which changes slowly from one token to the next, as a topic does
    a signature     which the head reads to name the next token
"""

from __future__ import annotations

import dataclasses
import math
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

from devtools import synthetic
from devtools.synthetic import Dimensions, Floats
from llamahybrid._formats.files import StrPath
from llamahybrid._tools.bench.runs import ASCENDING_TEXT

FULL_LAYERS, FULL_VOCABULARY, FULL_CONTEXT, WIDTH = 40, 248_320, 262_144, 2048
CONSTANT, DRIFT, SIGNATURE = slice(0, 256), slice(256, 1024), slice(1024, WIDTH)
# Fitted to what is published: 71% hits with 17% resident, 2.9 of 8 experts shared by neighbouring
# tokens, and a prompt speed that leaves time to upload about 55% of the experts for 512 tokens.
POPULARITY, PERSISTENCE, OFF_TOPIC = 0.58, 0.55, 0.42
QUIET = 0.01


def larger_layers(n_layer: int) -> list[int]:
    """Those of UD-Q4_K_M whose down projections are Q6_K. A shorter model has the last two."""
    return [34, 38, 39] if n_layer == FULL_LAYERS else [n_layer - 2, n_layer - 1]


def shape(n_layer: int, up: Type = Type.Q4_K, down: Type = Type.Q5_K) -> synthetic.Shape:
    """`up` and `down` are the experts' types, by default those of UD-Q4_K_M."""
    larger = larger_layers(n_layer) if down == Type.Q5_K else []
    dense = "qkv attn_gate _q _k _v attn_output ssm_out gate_shexp up_shexp down_shexp eh_proj embd"
    return synthetic.Shape(
        "qwen35moe",
        n_layer=n_layer,
        n_vocab=FULL_VOCABULARY * n_layer // FULL_LAYERS,
        width=WIDTH,
        n_head=16,
        n_head_kv=2,
        head_size=256,
        n_expert=256,
        n_used=8,
        expert_width=512,
        mtp_blocks=1,
        key_groups=16,
        value_heads=32,
        state_size=128,
        types={f"{name}.weight": Type.Q8_0 for name in dense.split()}
        | {f"blk.{layer}.ffn_down_exps.weight": Type.Q6_K for layer in larger}
        | {"down_exps.weight": down, "exps.weight": up, "output.weight": Type.Q6_K},
    )


def embeddings(n_vocab: int, rng: np.random.Generator) -> Floats:
    table = rng.standard_normal((n_vocab, WIDTH), dtype=np.float32)
    table[:, CONSTANT] = 1
    table[1:, DRIFT] *= math.sqrt(1 - PERSISTENCE**2)
    for token in range(1, n_vocab):
        table[token, DRIFT] += PERSISTENCE * table[token - 1, DRIFT]
    return table


def router(n_expert: int, rng: np.random.Generator) -> Floats:
    weights = np.zeros((n_expert, WIDTH), np.float32)
    for part, strength in ((CONSTANT, POPULARITY), (DRIFT, 1.0)):
        size = part.stop - part.start
        weights[:, part] = rng.standard_normal((n_expert, size)) * strength / math.sqrt(size)
    weights[rng.permutation(n_expert) < OFF_TOPIC * n_expert, CONSTANT] = -0.05
    return weights


def write(path: StrPath, n_layer: int = 12, up: Type = Type.Q4_K, down: Type = Type.Q5_K) -> None:
    table = embeddings(shape(n_layer).n_vocab, np.random.default_rng(0))

    def values(name: str, dimensions: Dimensions, rng: np.random.Generator) -> Floats:
        if name == "token_embd.weight":
            return table
        if name == "output.weight":
            head = np.zeros_like(table)
            head[1:, SIGNATURE] = table[:-1, SIGNATURE] / 32
            return head
        if name.endswith("ffn_gate_inp.weight"):
            return router(dimensions[0], rng)
        if name.endswith("norm.weight"):
            return np.ones(dimensions, np.float32)
        if name.endswith("eh_proj.weight"):  # the MTP block passes the next token's embedding on
            return np.eye(*dimensions, dtype=np.float32)
        writes_residual = any(part in name for part in ("ffn_down", "attn_output", "ssm_out"))
        return synthetic.random_values(name, dimensions, rng) * (QUIET if writes_residual else 1)

    def add_vocabulary(writer: gguf.GGUFWriter, n_vocab: int) -> None:
        synthetic.add_byte_vocabulary(writer, n_vocab)
        writer.add_bool(ASCENDING_TEXT, True)

    model = shape(n_layer, up, down)
    synthetic.write_model(path, model, values=values, add_vocabulary=add_vocabulary)


def write_hollow(path: Path, up: Type = Type.Q4_K, down: Type = Type.Q5_K) -> Path:
    """The whole model, without its weights."""
    whole = dataclasses.replace(shape(FULL_LAYERS, up, down), context=FULL_CONTEXT)
    return synthetic.write_hollow(path, whole)
