"""A tiny model that recites given texts, for a server, which takes no logits processor."""

import itertools
import re

import numpy as np

from devtools import synthetic
from support import LLAMA_CPP

TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
NEWLINE, END, FIRST_TAG = 10, 258, 260  # in the byte vocabulary


class Reciter:
    """Each token leads to the next of its texts. It says the first text unless `bias` picks another."""

    def __init__(self, texts):
        split = [list(filter(None, re.split(f"({'|'.join(TAGS)})", text))) for text in texts]
        self._pieces = list(dict.fromkeys([*TAGS, *itertools.chain(*split)]))
        self._tokens = {
            text: [FIRST_TAG + self._pieces.index(piece) for piece in pieces]
            for text, pieces in zip(texts, split, strict=True)
        }

    def bias(self, text):
        return {str(token): 10 for token in self._tokens[text]}

    def flags_against_the_first(self):
        """A server that samples then says the first text about one time in four."""
        first, *others = map(set, self._tokens.values())
        return [word for token in first.difference(*others) for word in ("-l", f"{token}-6")]

    def write(self, path, *, recurrent=False):
        n_vocab = FIRST_TAG + len(self._pieces)
        width = 32 * (len(self._pieces) // 32 + 1)
        axes = np.maximum(np.arange(n_vocab) - FIRST_TAG + 1, 0)  # the bytes share the first
        head = np.zeros((n_vocab, width), np.float32)
        for number, tokens in reversed(list(enumerate(self._tokens.values()))):
            for before, after in itertools.pairwise([NEWLINE, *tokens, END]):
                head[after, axes[before]] = (25 if number else 30) / np.sqrt(width)
        weights = {
            "token_embd.weight": np.eye(width, dtype=np.float32)[axes],
            "output.weight": head,
            "output_norm.weight": np.ones(width, np.float32),
        }
        kind = ("qwen35moe", 4) if recurrent else ("qwen3moe", 1)
        synthetic.write_model(
            path,
            synthetic.Shape(*kind, n_vocab, width, n_head=1, n_head_kv=1, context=1 << 17),
            values=lambda name, shape, _: weights.get(name, np.zeros(shape, np.float32)),
            add_vocabulary=self._add_vocabulary,
        )
        return path

    def _add_vocabulary(self, writer, n_vocab):
        template = (LLAMA_CPP / "models/templates/Qwen3.5-4B.jinja").read_text(encoding="utf-8")
        synthetic.add_byte_vocabulary(writer, n_vocab, template, TAGS)
        # Ordinary tokens that no merge leads to, so a prompt never has them.
        tokens = writer.kv_data[0]["tokenizer.ggml.tokens"].value
        for token, piece in list(enumerate(self._pieces, FIRST_TAG))[len(TAGS) :]:
            tokens[token] = "".join(tokens[byte] for byte in piece.encode())
