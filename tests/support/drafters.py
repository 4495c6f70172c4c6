"""Drafters with random weights, the models that they need, and a way to see their drafts."""

import re

import gguf
import numpy as np

from devtools.synthetic import add_byte_vocabulary, random_values
from llamahybrid._formats import cluster_file, tensor_data
from llamahybrid._formats.dlra import Lora
from llamahybrid._formats.gguf_facts import read_facts

WIDTH, N_VOCAB, HEAD = 64, 320, 32


def write(path, architecture, keys, shapes, *, n_vocab=N_VOCAB, given=()):
    rng = np.random.default_rng(3)
    usual = {
        "context_length": 4096,
        "embedding_length": WIDTH,
        "feed_forward_length": 32,
        "attention.head_count": 2,
        "attention.head_count_kv": 2,
        "attention.key_length": HEAD,
        "attention.value_length": HEAD,
        "attention.layer_norm_rms_epsilon": 1e-6,
    }
    with tensor_data.writing(path, architecture) as writer:
        for key, value in (usual | keys).items():
            add = {int: writer.add_uint32, float: writer.add_float32, list: writer.add_array}[
                type(value)
            ]
            add(f"{architecture}.{key}", value)
        add_byte_vocabulary(writer, n_vocab)
        writer.add_mask_token_id(257)
        for name, shape in shapes.items():
            if f"{name}.weight" in given:
                continue
            steady = name.startswith("rope") or name.endswith("scale")
            writer.add_tensor(
                f"{name}.weight",
                np.ones(shape, np.float32)
                if steady
                else random_values(f"{name}.weight", shape, rng),
            )
        for name, values in dict(given).items():
            writer.add_tensor(name, values)
    return path


def blocks(count, norms, *, width=WIDTH, n_in=None, parts="qkv", **more):
    block = {f"attn_{part}": (2 * HEAD, n_in or width) for part in parts}
    block |= {
        "attn_output": (width, 2 * HEAD),
        "ffn_gate": (32, width),
        "ffn_up": (32, width),
        "ffn_down": (width, 32),
    }
    block |= dict.fromkeys(["attn_norm", "ffn_norm", *norms], (width,)) | more
    return {"output_norm": (width,)} | {
        f"blk.{layer}.{name}": shape for layer in range(count) for name, shape in block.items()
    }


def eagle3(path, width=WIDTH, layers=(1, 2, 3), **options):
    keys = {"block_count": 1, "target_layers": list(layers), "target_hidden_size": width}
    return write(
        path,
        "eagle3",
        keys,
        blocks(1, ["attn_norm_2"], n_in=2 * WIDTH) | {"fc": (WIDTH, 3 * width)},
        **options,
    )


def dflash(path):
    shapes = blocks(2, [], attn_q_norm=(HEAD,), attn_k_norm=(HEAD,)) | {
        "fc": (WIDTH, 2 * WIDTH),
        "enc.output_norm": (WIDTH,),
    }
    # Sharp attention, or every mask would give the same token.
    sharp = {f"blk.{layer}.attn_q_norm": np.full(HEAD, 8, np.float32) for layer in range(2)}
    keys = {"block_count": 2, "target_layers": [1, 3], "block_size": 4}
    return write(
        path,
        "dflash",
        keys,
        shapes,
        given={f"{name}.weight": values for name, values in sharp.items()},
    )


def _gemma(path, architecture, count, keys, shapes, *, width, parts, **options):
    keys |= {
        "block_count": count,
        "embedding_length": width,
        "attention.sliding_window": 64,
        "attention.sliding_window_pattern": [True, False] * (count // 2),
        "attention.key_length_swa": HEAD,
        "attention.value_length_swa": HEAD,
    }
    norms = {f"attn_{part}_norm": (HEAD,) for part in parts[:2]}
    shapes |= blocks(
        count,
        ["post_attention_norm", "post_ffw_norm"],
        width=width,
        parts=parts,
        layer_output_scale=(1,),
        **norms,
    )
    return write(
        path,
        architecture,
        keys,
        shapes | {"token_embd": (N_VOCAB, width), "rope_freqs": (HEAD // 2,)},
        **options,
    )


def gemma4(path):
    return _gemma(
        path,
        "gemma4",
        4,
        {"embedding_length_per_layer_input": 0},
        {"output": (N_VOCAB, WIDTH)},
        width=WIDTH,
        parts="qkv",
    )


def assistant(path, **options):
    keys = {
        "embedding_length_out": WIDTH,
        "nextn_predict_layers": 2,
        "attention.shared_kv_layers": 2,
    }
    shapes = {"nextn.pre_projection": (32, 2 * WIDTH), "nextn.post_projection": (WIDTH, 32)}
    return _gemma(path, "gemma4-assistant", 2, keys, shapes, width=32, parts="q", **options)


def dense(path, width=32):
    """Its keys and values are as wide as those of the qwen3moe fixture."""
    shapes = blocks(1, [], width=width, attn_q_norm=(HEAD,), attn_k_norm=(HEAD,))
    return write(
        path,
        "qwen3",
        {"block_count": 1, "embedding_length": width},
        shapes | dict.fromkeys(["token_embd", "output"], (N_VOCAB, width)),
    )


def first_layers(source, path, count):
    return _with_blocks(source, path, count, range(count))


def mtp_alone(source, path):
    n_layer = read_facts(source).n_layer
    return _with_blocks(source, path, n_layer + 1, [n_layer])


def _with_blocks(source, path, count, kept):
    reader = gguf.GGUFReader(source)
    with tensor_data.writing(path, architecture := read_facts(source).architecture) as writer:
        for name, field in reader.fields.items():
            if not name.startswith(("GGUF.", "general.architecture")):
                writer.add_key_value(
                    name,
                    count if name == f"{architecture}.block_count" else field.contents(),
                    *field.types,
                )
        for tensor in reader.tensors:
            if not tensor.name.startswith("blk.") or int(tensor.name.split(".")[1]) in kept:
                writer.add_tensor(tensor.name, tensor.data)
    return path


def clusters(path, model, favoured=None):
    """Ten clusters of consecutive tokens. The classifier always prefers `favoured`."""
    head = read_facts(model).head
    centroids = tensor_data.values(head).reshape(10, 32, -1).mean(1)
    cluster_file.save(
        path,
        head,
        centroids,
        100.0 * (np.arange(10) == favoured),
        np.arange(N_VOCAB).reshape(10, 32),
        2,
    )
    return path


def lora(path, shapes, size):
    rng = np.random.default_rng(4)
    pairs = [
        (
            rng.standard_normal((2, n_in), np.float32),
            size * rng.standard_normal((n_out, 2), np.float32),
        )
        for n_in, n_out in shapes
    ]
    Lora(4.0, pairs).save(path)
    return path


def drafts_of(llm, prompt, **arguments):
    """What the model was given to verify at each step of a greedy reply."""
    seen, speculator = [], llm._drafters.speculator
    propose = speculator.propose
    speculator.propose = lambda *given: (seen.extend(drafts := propose(*given)), drafts)[1]
    try:
        llm(
            prompt,
            **{"max_tokens": 24, "temperature": 0, "logit_bias": {256: -np.inf, 258: -np.inf}}
            | arguments,
        )
    finally:
        del speculator.propose
    return [draft for draft in seen if draft]


def logged_drafts(log):
    """The tokens that a server has drafted, from its log at -lv 5."""
    found = re.findall(r"draft candidate +0, pos +\d+: +(\d+)", log.read_text(errors="replace"))
    return list(map(int, found))


def knowing(tokens, is_right):
    """A draft_model that has the text, and spoils it where `is_right(position)` is false."""

    def draft(history):
        ahead = range(len(history), min(len(history) + 30, len(tokens)))
        return np.array(
            [tokens[at] if is_right(at) else (tokens[at] + 1) % 256 for at in ahead], np.intc
        )

    return draft
