"""A model that says a given text, also in a server: its head maps each token to the next.

It has Qwen3.5's chat template. A request picks one of the scripts by its `logit_bias`.
"""

import collections
import functools
import itertools
import math

import numpy as np

from devtools.synthetic import Shape, add_byte_vocabulary, write_model
from support import LLAMA_CPP

END, FIRST_WORD = 258, 260  # in the byte vocabulary
SIZE = 384
THOUGHT = ["Let me", " see.\n", "</think>"]
PATCH = '*** Begin Patch\n+print("é\\n")\n*** End Patch'


def call(name, **arguments):
    """In three tokens, of which the first ends within the name."""
    values = "".join(
        f"<parameter={key}>\n{text}\n</parameter>\n" for key, text in arguments.items()
    )
    rest = f"{name[-2:]}>\n{values}</function>\n</tool_call>"
    middle = len(rest) - len("\n</parameter>\n</function>\n</tool_call>") - 2 if values else 3
    return [f"<tool_call>\n<function={name[:-2]}", rest[:middle], rest[middle:]]


# A number is a byte. The scripts that do not think need a request that turns thinking off.
SCRIPTS = {
    "emoji": [*"😀".encode(), " Hello"],
    "accent": ["Un caf", *"é".encode(), " noir"],
    "nothing": [],
    "answer": [*THOUGHT, "\n\nIt is", " sunny", " STO", "RM later"],
    "calls": [
        *THOUGHT,
        "\n\nI will look.\n\n",
        *call("weather", city="Oslo"),
        "\n" + call("clock")[0],
        *call("clock")[1:],
    ],
    "namespace": call("mcp__maps__route", to="Bergen"),
    "custom": call("patch_files", input=PATCH),
    "tool_search": call("tool_search", query="calendar"),
    "local_shell": call("local_shell", command='["ls", "-l"]'),
    "shell": call("shell", commands='["pwd"]'),
    "apply_patch": call("apply_patch", type="create_file", path="a.txt", diff="+one"),
    "endless": [" on and", " on, and", " on and"],
}
WORDS = ["<think>", *dict.fromkeys(w for s in SCRIPTS.values() for w in s if isinstance(w, str))]


def tokens_of(name):
    tokens = [w if isinstance(w, int) else FIRST_WORD + WORDS.index(w) for w in SCRIPTS[name]]
    return tokens if name == "endless" else [*tokens, END]


def bias_for(name):
    """The script's first token wins where no token follows the last, and its own where several do."""
    tokens = tokens_of(name)
    return dict.fromkeys(map(str, tokens), 5) | {str(tokens[0]): 15}


def write(path):
    followers = collections.defaultdict(set)
    for name in SCRIPTS:
        for token, following in itertools.pairwise(tokens_of(name)):
            followers[token].add(following)
    for name in SCRIPTS:
        own = set(tokens_of(name))
        assert all(len(followers[token] & own) == 1 for token in own - {END}), name

    def values(name, dimensions, _):
        weights = np.full(dimensions, name.endswith("norm.weight"), np.float32)
        if name == "token_embd.weight":
            np.fill_diagonal(weights, 1)
        elif name == "output.weight":
            for token, following in followers.items():
                weights[list(following), token] = 30 / math.sqrt(SIZE)
        return weights

    template = (LLAMA_CPP / "models/templates/Qwen3.5-4B.jinja").read_text(encoding="utf-8")
    vocabulary = functools.partial(add_byte_vocabulary, template=template, tags=WORDS)
    shape = Shape("qwen3moe", 1, SIZE, SIZE, n_head=1, n_head_kv=1, n_expert=2, n_used=1)
    write_model(path, shape, values=values, add_vocabulary=vocabulary)
    return path
