"""Runs batches through llama.cpp's C API, as a program on the low-level layer would."""

import ctypes

import numpy as np

from llamahybrid import Llama
from llamahybrid._native import ggml, lib, llama

POINTER, SIZE = ctypes.c_void_p, ctypes.c_size_t
# With an F16 KV cache, a difference in the last bit can round to a much larger one.
EXACT = {"type_k": llama.GGML_TYPE_F32, "type_v": llama.GGML_TYPE_F32, "flash_attn": False}


def function(name, result, *arguments):
    return ctypes.CFUNCTYPE(result, *arguments)((name, ggml))


name_of = function("ggml_get_name", ctypes.c_char_p, POINTER)
op_of = function("ggml_op_desc", ctypes.c_char_p, POINTER)
size_of = function("ggml_nbytes", SIZE, POINTER)
read_tensor = function("ggml_backend_tensor_get", None, POINTER, POINTER, SIZE, SIZE)


class Probe(Llama):
    """With `watch`, it notes every node in `nodes`, and keeps the values of those so named."""

    def __init__(self, path, *, watch=None, **arguments):
        self.watch, self.values, self.nodes, self.position = watch, {}, [], 0
        defaults = {
            "n_ctx": 1536,
            "n_threads": 2,
            "verbose": False,
            "draft": None,
            "moe_cache_profile": False,
        }
        super().__init__(path, **defaults | arguments)

    def _prepare_context(self, params):
        if self.watch:
            self._callback = params.cb_eval = llama.ggml_backend_sched_eval_callback(self._see)

    def _see(self, tensor, asking, _):
        name = name_of(tensor).decode()
        if asking:
            self.nodes.append((name, op_of(tensor).decode()))
            return name.startswith(self.watch) and " " not in name
        self.values[name] = values = np.empty(size_of(tensor) // 4, np.float32)
        read_tensor(tensor, values.ctypes.data, 0, values.nbytes)
        return True

    def decode(self, tokens, *, prompt=False):
        """The logits of every token, or of a prompt's last."""
        self.values, self.nodes = {}, []
        batch = llama.llama_batch_init(len(tokens), 0, 1)
        batch.n_tokens = len(tokens)
        for i, token in enumerate(tokens):
            batch.token[i], batch.pos[i] = token, self.position + i
            batch.n_seq_id[i], batch.seq_id[i][0] = 1, 0
            batch.logits[i] = not prompt or i == len(tokens) - 1
        status = llama.llama_decode(self.ctx, batch)
        llama.llama_batch_free(batch)
        assert status == 0
        self.position += len(tokens)
        shape = (1 if prompt else len(tokens), self.n_vocab())
        return np.ctypeslib.as_array(llama.llama_get_logits(self.ctx), shape).copy()


def pass_facts(llm):
    return lib.lh_get_pass_facts(llm._engine.runner.pointer)


def relative_error(found, expected):
    return float(np.linalg.norm(found - expected) / np.linalg.norm(expected))


def mean_kl(found, expected):
    def log_softmax(logits):
        shifted = logits.astype(np.float64) - logits.max(axis=-1, keepdims=True)
        return shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))

    p, q = log_softmax(expected), log_softmax(found)
    return float((np.exp(p) * (p - q)).sum(axis=-1).mean())


def random_tokens(count, seed=0):
    return np.random.default_rng(seed).integers(256, size=count).tolist()
