"""A BERT of one layer with random weights, which embeds or ranks."""

import gguf
import numpy as np

from devtools.synthetic import add_byte_vocabulary, random_values
from llamahybrid._formats import tensor_data

WIDTH, N_CTX, N_VOCAB = 32, 512, 320


def write(path, *, ranks=False, has_pooler=True):
    rng = np.random.default_rng(0)
    matrices = ["attn_q", "attn_k", "attn_v", "attn_output", "ffn_up", "ffn_down"]
    shapes = {f"blk.0.{name}.weight": (WIDTH, WIDTH) for name in matrices}
    shapes |= {"token_embd.weight": (N_VOCAB, WIDTH), "position_embd.weight": (N_CTX, WIDTH)}
    shapes |= {"cls.output.weight": (1, WIDTH)} if ranks else {}
    shapes |= {"cls.weight": (WIDTH, WIDTH), "cls.bias": (WIDTH,)} if ranks and has_pooler else {}
    for norm in ("token_embd_norm", "blk.0.attn_output_norm", "blk.0.layer_output_norm"):
        shapes |= {f"{norm}.weight": (WIDTH,), f"{norm}.bias": (WIDTH,)}
    with tensor_data.writing(path, "bert") as writer:
        writer.add_block_count(1)
        writer.add_context_length(N_CTX)
        writer.add_embedding_length(WIDTH)
        writer.add_feed_forward_length(WIDTH)
        writer.add_head_count(1)
        writer.add_layer_norm_eps(1e-6)
        writer.add_causal_attention(False)
        writer.add_token_type_count(2)
        if not ranks:
            writer.add_pooling_type(gguf.PoolingType.MEAN)
        add_byte_vocabulary(writer, N_VOCAB)
        writer.add_sep_token_id(257)
        for name, shape in shapes.items():
            writer.add_tensor(name, random_values(name, shape, rng))
    return path


def fill_folder(folder, chat_model):
    """With the models of the manual's example."""
    folder.mkdir(exist_ok=True)
    (folder / "chat.gguf").write_bytes(chat_model.read_bytes())
    write(folder / "embedder.gguf")
    write(folder / "ranker.gguf", ranks=True)
    return folder
