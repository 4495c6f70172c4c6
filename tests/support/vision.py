"""A vision file of Qwen2-VL's kind with random weights, and images for it."""

import base64
import struct

import numpy as np

from devtools.synthetic import random_values
from llamahybrid._formats import tensor_data

WIDTH, PATCH = 32, 4


def write(path, model_width=64, seed=0):
    rng = np.random.default_rng(seed)
    layers = {f"v.blk.0.attn_{part}": (WIDTH, WIDTH) for part in ("q", "k", "v", "out")}
    layers |= {"v.blk.0.ffn_up": (2 * WIDTH, WIDTH), "v.blk.0.ffn_down": (WIDTH, 2 * WIDTH)}
    layers |= {"v.blk.0.ln1": (WIDTH,), "v.blk.0.ln2": (WIDTH,), "v.post_ln": (WIDTH,)}
    layers |= {"mm.0": (4 * WIDTH, 4 * WIDTH), "mm.2": (model_width, 4 * WIDTH)}
    shapes = {f"{name}.weight": shape for name, shape in layers.items()}
    shapes |= {f"{name}.bias": shape[:1] for name, shape in layers.items()}
    shapes |= {f"v.patch_embd.weight{end}": (WIDTH, 3, PATCH, PATCH) for end in ("", ".1")}
    numbers = {"image_size": 64, "patch_size": PATCH, "embedding_length": WIDTH, "block_count": 1}
    numbers |= {"feed_forward_length": 2 * WIDTH, "projection_dim": model_width}
    with tensor_data.writing(path, "clip") as writer:
        writer.add_bool("clip.has_vision_encoder", True)
        writer.add_string("clip.projector_type", "qwen2vl_merger")
        for key, value in (numbers | {"attention.head_count": 1}).items():
            writer.add_uint32(f"clip.vision.{key}", value)
        writer.add_float32("clip.vision.attention.layer_norm_epsilon", 1e-6)
        for key in ("image_mean", "image_std"):
            writer.add_array(f"clip.vision.{key}", [0.5] * 3)
        for name, shape in shapes.items():
            scale = 8 if name == "mm.2.weight" else 1  # so that the image matters to the model
            writer.add_tensor(name, scale * random_values(name, shape, rng))
    return path


def image(seed, width=48, height=32):
    """A part of a message: a BMP of noise, which takes one token for 8 x 8 pixels."""
    pixels = np.random.default_rng(seed).bytes(3 * width * height)
    header = struct.pack("<2sI4xIIiiHH24x", b"BM", 54 + len(pixels), 54, 40, width, height, 1, 24)
    url = "data:image/bmp;base64," + base64.b64encode(header + pixels).decode()
    return {"type": "image_url", "image_url": {"url": url}}
