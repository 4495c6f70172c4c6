"""Small models with random weights. All are F32 unless their types say otherwise."""

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

from llamahybrid import Profile
from llamahybrid._synthetic import Shape, write_model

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
EXPERT_BYTES = 3 * 64 * 32 * 4  # of the F32 shapes, which have 64 experts in all


def write(name, folder):
    path = folder / f"{name}.gguf"
    if not path.exists():
        write_model(path, SHAPES[name])
    return path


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
