"""A small encoder of Qwen2-VL's kind with random weights, and images for it."""

import base64
import io

import gguf
import numpy as np
from PIL import Image

from devtools.synthetic import random_values

PATCH, WIDTH = 14, 32
SIDE = 2 * PATCH  # the pixels that make a token, each way


def write_encoder(path, n_out=64, seed=0):
    writer = gguf.GGUFWriter(path, "clip")
    writer.add_clip_has_vision_encoder(True)
    writer.add_clip_projector_type(gguf.VisionProjectorType.QWEN2VL)
    numbers = {"projection_dim": n_out, "image_size": 560, "patch_size": PATCH, "block_count": 1}
    numbers |= {"embedding_length": WIDTH, "feed_forward_length": 2 * WIDTH, "head_count": 1}
    numbers |= {"attention_layernorm_eps": 1e-6, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    for name, value in numbers.items():
        getattr(writer, f"add_vision_{name}")(value)
    layers = {f"v.blk.0.attn_{name}": (WIDTH, WIDTH) for name in ("q", "k", "v", "out")}
    layers |= {"v.blk.0.ffn_up": (2 * WIDTH, WIDTH), "v.blk.0.ffn_down": (WIDTH, 2 * WIDTH)}
    layers |= dict.fromkeys(("v.blk.0.ln1", "v.blk.0.ln2", "v.post_ln"), (WIDTH,))
    layers |= {"mm.0": (WIDTH, 4 * WIDTH), "mm.2": (n_out, WIDTH)}
    rng = np.random.default_rng(seed)
    for name, shape in layers.items():
        values = random_values("norm.weight" if len(shape) == 1 else name, shape, rng)
        writer.add_tensor(f"{name}.weight", values)
        writer.add_tensor(f"{name}.bias", np.zeros(shape[0], np.float32))
    for name in ("v.patch_embd.weight", "v.patch_embd.weight.1"):
        writer.add_tensor(name, random_values(name, (WIDTH, 3, PATCH, PATCH), rng) / 8)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def saved(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def noise(seed=0, columns=8, rows=6):
    """A PNG of so many tokens each way."""
    shape = rows * SIDE, columns * SIDE, 3
    return saved(Image.fromarray(np.random.default_rng(seed).integers(256, size=shape, dtype="u1")))


def asking(*parts):
    """A user's message: a str is text, and anything else an image's url."""
    content = [
        {"type": "text", "text": part}
        if isinstance(part, str)
        else {"type": "image_url", "image_url": part if isinstance(part, dict) else {"url": part}}
        for part in parts
    ]
    return {"role": "user", "content": content}


def part(*shape):
    """`noise` as a client sends it."""
    url = "data:image/png;base64," + base64.b64encode(noise(*shape)).decode()
    return {"type": "image_url", "image_url": {"url": url}}
