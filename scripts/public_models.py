"""Prints the path of a small public model as a GGUF, fetching and converting it the first time.

llama.cpp's own converter needs PyTorch; this one knows only these few models and needs NumPy.
"""

from __future__ import annotations

import argparse
import ctypes
import json
import os
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import numpy.typing as npt
from gguf.utility import SafetensorsLocal
from huggingface_hub import hf_hub_download
from platformdirs import user_cache_path
from rich.console import Console
from rich.progress import track

from llamahybrid import _native
from llamahybrid._formats.files import replacing
from llamahybrid._planning.hardware import usable_cores

console = Console(stderr=True)
Bf16 = npt.NDArray[np.uint16]
VISION_PARTS = ("model.vision_model.", "model.connector.")
FILES = ("config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors")


@dataclass(frozen=True)
class Source:
    repository: str
    architecture: gguf.MODEL_ARCH
    pre_tokenizer: str
    file_type: str | None  # None leaves it as it is converted
    more_files: tuple[str, ...] = ()


SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
MODELS = {
    "granite": Source(
        "ibm-granite/granite-3.1-1b-a400m-instruct", gguf.MODEL_ARCH.GRANITE_MOE, "refact", "Q4_K_M"
    ),
    "granite-iq4": Source(
        "ibm-granite/granite-3.1-1b-a400m-instruct", gguf.MODEL_ARCH.GRANITE_MOE, "refact", "IQ4_XS"
    ),
    "smollm2": Source(
        "HuggingFaceTB/SmolLM2-135M-Instruct", gguf.MODEL_ARCH.LLAMA, "smollm", "Q8_0"
    ),
    "smolvlm": Source(SMOLVLM, gguf.MODEL_ARCH.LLAMA, "smollm", "Q8_0", ("chat_template.json",)),
    "smolvlm-mmproj": Source(SMOLVLM, gguf.MODEL_ARCH.MMPROJ, "", None),
    "reranker": Source("cross-encoder/ms-marco-MiniLM-L6-v2", gguf.MODEL_ARCH.BERT, "", None),
}


def describe(writer: gguf.GGUFWriter, config: dict[str, Any]) -> None:
    setters: dict[str, Any] = {
        "num_hidden_layers": writer.add_block_count,
        "max_position_embeddings": writer.add_context_length,
        "hidden_size": writer.add_embedding_length,
        "intermediate_size": writer.add_feed_forward_length,
        "num_attention_heads": writer.add_head_count,
        "num_key_value_heads": writer.add_head_count_kv,
        "rope_theta": writer.add_rope_freq_base,
        "rms_norm_eps": writer.add_layer_norm_rms_eps,
        "vocab_size": writer.add_vocab_size,
        "num_local_experts": writer.add_expert_count,
        "num_experts_per_tok": writer.add_expert_used_count,
        "attention_multiplier": writer.add_attention_scale,
        "embedding_multiplier": writer.add_embedding_scale,
        "residual_multiplier": writer.add_residual_scale,
        "logits_scaling": writer.add_logit_scale,
    }
    for key, add in setters.items():
        if key in config:
            add(config[key])
    writer.add_rope_dimension_count(config["hidden_size"] // config["num_attention_heads"])


def add_vocabulary(writer: gguf.GGUFWriter, folder: Path, source: Source) -> None:
    tokenizer = json.loads((folder / "tokenizer.json").read_text(encoding="utf-8"))
    tokens = {number: text for text, number in tokenizer["model"]["vocab"].items()}
    kinds = dict.fromkeys(tokens, gguf.TokenType.NORMAL)
    for added in tokenizer["added_tokens"]:
        tokens[added["id"]] = added["content"]
        kinds[added["id"]] = gguf.TokenType["CONTROL" if added["special"] else "USER_DEFINED"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(source.pre_tokenizer)
    writer.add_token_list([tokens[number] for number in range(len(tokens))])
    writer.add_token_types([kinds[number] for number in range(len(tokens))])
    gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(writer, quiet=True)


def weights(folder: Path, config: dict[str, Any], source: Source) -> Iterator[tuple[str, Bf16]]:
    names = gguf.get_tensor_name_map(source.architecture, config["num_hidden_layers"])
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    with SafetensorsLocal(folder / "model.safetensors") as stored:
        for stored_name, entry in stored.items():
            if (name := stored_name.replace("text_model.", "")).startswith(VISION_PARTS):
                continue
            if entry.dtype != "BF16":
                raise ValueError(f"{source.repository} now stores {name} as {entry.dtype}")
            values: Bf16 = entry.mmap_bytes().view(np.uint16).reshape(entry.shape)
            kind = name.split(".")[-2]
            if kind in heads:  # llama.cpp rotates adjacent pairs, not the two halves of a head
                halves = values.reshape(heads[kind], 2, -1, values.shape[1])
                values = halves.swapaxes(1, 2).reshape(values.shape)
            if kind == "input_linear":
                for part, half in zip(("gate", "up"), np.split(values, 2, axis=1), strict=True):
                    yield f"blk.{name.split('.')[2]}.ffn_{part}_exps.weight", half
            else:
                yield str(names.get_name(name, try_suffixes=[".weight"])), values


def as_floats(folder: Path) -> Iterator[tuple[str, npt.NDArray[np.float32]]]:
    with SafetensorsLocal(folder / "model.safetensors") as stored:
        for name, entry in stored.items():
            data = entry.mmap_bytes()
            if entry.dtype == "BF16":
                data = data.view(np.uint16).astype(np.uint32) << 16
            if entry.dtype in ("BF16", "F32"):
                yield name, data.view(np.float32).reshape(entry.shape)


def add_image_encoder(writer: gguf.GGUFWriter, folder: Path, config: dict[str, Any]) -> None:
    """SmolVLM's, at the smallest of the sizes that its makers offer, so that an image has few tiles."""
    vision = config["vision_config"]
    writer.add_clip_has_vision_encoder(True)
    writer.add_clip_projector_type(gguf.VisionProjectorType.IDEFICS3)
    writer.add_vision_projection_dim(config["text_config"]["hidden_size"])
    writer.add_vision_projector_scale_factor(config["scale_factor"])
    writer.add_vision_image_size(vision["image_size"])
    writer.add_vision_preproc_image_size(vision["image_size"])
    writer.add_vision_patch_size(vision["patch_size"])
    writer.add_vision_embedding_length(vision["hidden_size"])
    writer.add_vision_feed_forward_length(vision["intermediate_size"])
    writer.add_vision_block_count(vision["num_hidden_layers"])
    writer.add_vision_head_count(vision["num_attention_heads"])
    writer.add_vision_attention_layernorm_eps(vision["layer_norm_eps"])
    writer.add_vision_image_mean([0.5] * 3)
    writer.add_vision_image_std([0.5] * 3)
    writer.add_vision_use_gelu(True)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, vision["num_hidden_layers"])
    for name, values in as_floats(folder):
        if name.startswith(VISION_PARTS):
            kind = np.float32 if values.ndim == 1 or ".embeddings." in name else np.float16
            renamed = names.get_name(name, try_suffixes=[".weight", ".bias"])
            writer.add_tensor(str(renamed), values.astype(kind))


def add_cross_encoder(writer: gguf.GGUFWriter, folder: Path, config: dict[str, Any]) -> None:
    """With BERT's pooler, which llama.cpp's converter leaves out."""
    describe(writer, config)
    writer.add_layer_norm_eps(config["layer_norm_eps"])
    writer.add_causal_attention(False)
    writer.add_pooling_type(gguf.PoolingType.RANK)
    writer.add_token_type_count(config["type_vocab_size"])
    tokenizer = json.loads((folder / "tokenizer.json").read_text(encoding="utf-8"))
    special = {added["content"] for added in tokenizer["added_tokens"]}
    words = sorted(numbers := tokenizer["model"]["vocab"], key=numbers.get)
    writer.add_tokenizer_model("bert")
    writer.add_token_list(  # llama.cpp marks the start of a word, and not the rest of one
        [w if w in special else w[2:] if w.startswith("##") else f"\u2581{w}" for w in words]
    )
    writer.add_token_types([gguf.TokenType["CONTROL" if w in special else "NORMAL"] for w in words])
    gguf.SpecialVocab(folder).add_to_gguf(writer, quiet=True)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.BERT, config["num_hidden_layers"])
    for name, values in as_floats(folder):
        layer, _, kind = name.removeprefix("bert.").rpartition(".")
        renamed = {"pooler.dense": "cls", "classifier": "cls.output"}.get(layer)
        writer.add_tensor(f"{renamed or names.get_name(layer)}.{kind}", values)


def add_language_model(
    writer: gguf.GGUFWriter, folder: Path, config: dict[str, Any], source: Source
) -> None:
    describe(writer, config)
    add_vocabulary(writer, folder, source)
    for name, values in track(list(weights(folder, config, source)), "Converting", console=console):
        if values.ndim == 1 or "ffn_gate_inp" in name:
            writer.add_tensor(name, (values.astype(np.uint32) << 16).view(np.float32))
        else:
            as_bytes = np.ascontiguousarray(values).view(np.uint8)
            writer.add_tensor(name, as_bytes, raw_dtype=gguf.GGMLQuantizationType.BF16)


def convert(folder: Path, source: Source, path: Path) -> None:
    config = json.loads((folder / "config.json").read_text())
    writer = gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[source.architecture], use_temp_file=True)
    writer.add_name(source.repository)
    if source.architecture == gguf.MODEL_ARCH.MMPROJ:
        add_image_encoder(writer, folder, config)
    elif source.architecture == gguf.MODEL_ARCH.BERT:
        add_cross_encoder(writer, folder, config)
    else:
        add_language_model(writer, folder, config.get("text_config", config), source)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def quantise(original: Path, path: Path, file_type: str) -> None:
    llama = _native.llama
    params = llama.llama_model_quantize_default_params()
    params.ftype = getattr(llama, f"LLAMA_FTYPE_MOSTLY_{file_type}")
    params.nthread = usable_cores()
    paths = os.fsencode(original), os.fsencode(path)
    with console.status(f"Quantising to {file_type}"), _native.with_native_errors(RuntimeError):
        if llama.llama_model_quantize(*paths, ctypes.byref(params)):
            raise RuntimeError(f"cannot quantise {original}")


def model_path(name: str) -> Path:
    source = MODELS[name]
    stem = f"{source.repository.partition('/')[2]}-{source.file_type or source.architecture.name.lower()}"
    path = user_cache_path("llamahybrid") / "models" / f"{stem}.gguf"
    if not path.exists():
        console.print(f"Fetching {source.repository} from huggingface.co")
        *_, folder = (
            Path(hf_hub_download(source.repository, name)).parent
            for name in (*FILES, *source.more_files)
        )
        with replacing(path) as result, tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            convert(
                folder,
                source,
                original := Path(scratch, "bf16.gguf") if source.file_type else result,
            )
            if source.file_type:
                quantise(original, result, source.file_type)
    return path


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=MODELS)
    try:
        print(model_path(parser.parse_args().model))
    except (OSError, ValueError, RuntimeError) as error:
        sys.exit(f"error: {error}")
