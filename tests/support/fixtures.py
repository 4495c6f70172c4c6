"""Small models with random weights. All are F32 unless their types say otherwise."""

import dataclasses
import functools
import struct
from unittest import mock

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

from devtools import synthetic
from devtools.synthetic import Shape, write_model
from llamahybrid import Profile
from llamahybrid._formats import gguf_facts
from llamahybrid._formats.gguf_facts import read_facts
from support import LLAMA_CPP

QWEN_VOCABULARY = LLAMA_CPP / "models/ggml-vocab-qwen35.gguf"
SHAPES = {
    "qwen35moe": Shape("qwen35moe"),
    "qwen3moe": Shape("qwen3moe"),
    "gpt-oss": Shape("gpt-oss"),
    "merged": Shape("qwen35moe", merged_gate_up=True),
    "scaled": Shape("qwen3moe", expert_scales=True),
    "mtp": Shape("qwen35moe", mtp_blocks=1),
    "mixed-types": Shape(
        "qwen3moe",
        width=256,
        expert_width=256,
        types={
            "0.ffn_down_exps.weight": Type.Q6_K,
            "1.ffn_gate_exps.weight": Type.Q8_0,
            "2.ffn_up_exps.weight": Type.IQ4_NL,
            "down_exps.weight": Type.Q5_K,
            "exps.weight": Type.Q4_K,
        },
    ),
}
# Their experts outweigh a ubatch's buffers, so that a cache of PASS_CACHE_MIB can lend those.
SHAPES |= {
    f"{name}-large-experts": dataclasses.replace(SHAPES[name], n_layer=8, expert_width=256)
    for name in ("qwen35moe", "qwen3moe", "gpt-oss", "merged", "scaled", "mtp")
}
PASS_CACHE_MIB = 16
IN_PASSES = {"n_ctx": 512, "n_batch": 512, "n_ubatch": 32, "moe_cache_mib": PASS_CACHE_MIB}
# 24 MiB a layer.
ROOMY = Shape("qwen35moe", n_layer=8, width=256, n_expert=32, expert_width=256, mtp_blocks=1)
EXPERT_BYTES = 3 * 64 * 32 * 4  # of the F32 shapes, which have 64 experts in all


def write(name, folder):
    path = folder / f"{name}.gguf"
    if not path.exists():
        if name == "qwen-chat":
            write_model(
                path,
                dataclasses.replace(SHAPES["qwen35moe"], n_vocab=qwen_tokens()),
                add_vocabulary=add_qwen_vocabulary,
            )
        elif name == "qwen-bytes":  # the same template, and far quicker under a grammar
            write_with_template(
                path, "Qwen3.5-4B", ["<think>", "</think>", "<tool_call>", "</tool_call>"]
            )
        else:
            write_model(path, SHAPES[name])
    return path


def write_with_template(path, name, tags=()):
    template = (LLAMA_CPP / f"models/templates/{name}.jinja").read_text(encoding="utf-8")
    vocabulary = functools.partial(synthetic.add_byte_vocabulary, template=template, tags=tags)
    write_model(path, SHAPES["mtp"], add_vocabulary=vocabulary)
    return path


def qwen_tokens():
    return read_facts(QWEN_VOCABULARY).n_vocab


def add_qwen_vocabulary(writer, _):
    """Qwen3.5's own tokens and chat template, from upstream's source."""
    with mock.patch.object(gguf_facts, "LONGEST_ARRAY_KEPT", 10**6):
        metadata = read_facts(QWEN_VOCABULARY).metadata
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(metadata["tokenizer.ggml.pre"])
    writer.add_token_list(tokens := metadata["tokenizer.ggml.tokens"])
    writer.add_token_types(metadata["tokenizer.ggml.token_type"])
    writer.add_token_merges(metadata["tokenizer.ggml.merges"])
    writer.add_eos_token_id(tokens.index("<|im_end|>"))
    writer.add_add_bos_token(False)
    writer.add_chat_template((LLAMA_CPP / "models/templates/Qwen3.5-4B.jinja").read_text())


def random_profile(path, shape=(4, 16)):
    Profile(np.random.default_rng(1).uniform(0.5, 1, shape)).save(path)
    return path


def write_lora(path, architecture, matrices):
    """`matrices` maps a tensor's name to its dimensions, slowest first."""
    rng = np.random.default_rng(2)
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    writer.add_float32("adapter.lora.alpha", 4)
    for name, (*outer, rows, columns) in matrices.items():
        for part, dimensions in {"a": (4, columns), "b": (rows, 4)}.items():
            values = rng.standard_normal((*outer, *dimensions), dtype=np.float32) / 4
            writer.add_tensor(f"{name}.lora_{part}", values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def split(source, path):
    """The paths of the model's shards."""
    reader = gguf.GGUFReader(source)
    writer = gguf.GGUFWriter(
        path, reader.fields["general.architecture"].contents(), split_max_tensors=30
    )
    for name, field in reader.fields.items():
        if not name.startswith(("GGUF.", "general.architecture")):
            writer.add_key_value(name, field.contents(), *field.types)
    for tensor in reader.tensors:
        writer.add_tensor(tensor.name, tensor.data)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return sorted(path.parent.glob(f"{path.stem}-0*"))


def write_named(path, name, shape=SHAPES["qwen35moe"], **metadata):
    """`metadata` are keys after `general.sampling.`"""

    def add_vocabulary(writer, n_vocab):
        synthetic.add_byte_vocabulary(writer, n_vocab)
        writer.add_name(name)
        for key, value in metadata.items():
            add = writer.add_int32 if isinstance(value, int) else writer.add_float32
            add(f"general.sampling.{key}", value)

    write_model(path, shape, add_vocabulary=add_vocabulary)
    return path


def strata(n_layer, n_expert, ranked):
    ranks = np.full((n_layer, n_expert), -1, "<i4")
    ranks[tuple(np.transpose(ranked))] = range(len(ranked))
    header = struct.pack("<4s5I", b"STRP", 1, n_layer, n_expert, len(ranked), len(ranked))
    return header + np.array(ranked, "<u2").tobytes() + ranks.tobytes()
