"""What kind of drafter a setting names, and whether it suits the model. It reads headers only."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from llamahybrid._drafting.length import FIXED
from llamahybrid._formats.gguf_facts import ModelFacts, Tensor, read_facts
from llamahybrid._settings.draft_config import AUTO, LONGEST_DRAFT, DraftConfig

KINDS = {"eagle3": "eagle3", "dflash": "dflash", "gemma4-assistant": "assistant"}
USUAL_LONGEST = {"mtp": 3, "eagle3": 3, "assistant": 4, "model": 5}
LONGEST_LOOKUP, LONGEST_ON_RECURRENT = 15, 5  # there, each drafted token takes a copy of the state
DFLASH_RELATIVES = ("markov_w1.weight", "selector_hidden.weight")


@dataclass(frozen=True)
class Source:
    kind: str  # mtp, eagle3, dflash, assistant, model, ngram or draft_model
    target: ModelFacts
    path: Path | None = None  # if the drafter has a file of its own
    own: ModelFacts | None = None
    function: Callable[..., Any] | None = None

    def __str__(self) -> str:
        return f"{self.kind} ({self.path.name})" if self.path else self.kind

    @property
    def has_weights(self) -> bool:
        return self.kind not in ("ngram", "draft_model")

    @property
    def facts(self) -> ModelFacts:
        return self.own or self.target

    @property
    def head(self) -> Tensor:
        tensors = self.facts.tensors
        own = tensors.get("output.weight") if self.kind in ("eagle3", "dflash") else self.facts.head
        if self.kind == "mtp":
            own = tensors.get(f"blk.{self.facts.n_layer}.nextn.shared_head_head.weight", own)
        if not (head := own or self.target.head):
            raise ValueError(f"the drafter {self} has no output head")
        return head

    @property
    def target_layers(self) -> list[int]:
        """Whose inputs the drafter takes; -1 is the state after the last layer."""
        if self.kind in ("eagle3", "dflash"):
            layers = self.facts.metadata.get(f"{self.kind}.target_layers", [])
            return [-1 if layer == self.target.n_layer else layer for layer in layers]
        return [self.target.n_layer - 1] if self.kind == "model" else [-1]

    @property
    def lora_tensors(self) -> list[str]:
        """In the order of a DLRA file."""
        block = f"blk.{self.facts.n_layer if self.kind == 'mtp' else 0}"
        shared = "_shexp" if f"{block}.ffn_up_shexp.weight" in self.facts.tensors else ""
        parts = [
            "attn_q",
            "attn_k",
            "attn_v",
            "attn_output",
            f"ffn_up{shared}",
            f"ffn_down{shared}",
        ]
        names = [f"{block}.{part}.weight" for part in parts]
        one_layer = self.kind == "mtp" or self.facts.n_layer == 1
        if not (
            self.has_weights and one_layer and all(name in self.facts.tensors for name in names)
        ):
            raise ValueError(
                f"a drafter LoRA needs a drafter of one layer with Q, K, V, O and an MLP, and {self} is not"
            )
        return names

    @property
    def lora_shapes(self) -> list[tuple[int, int]]:
        shapes = (self.facts.tensors[name].shape for name in self.lora_tensors)
        return [(n_in, n_out) for n_out, n_in in shapes]

    def first_length(self, config: DraftConfig) -> int:
        """From which the length adapts."""
        return (2 if self.kind in USUAL_LONGEST else 3) if config.adaptive else FIXED

    def longest_draft(self, config: DraftConfig) -> int:
        limit = (
            (self.facts.number("block_size") or 16) - 1 if self.kind == "dflash" else LONGEST_DRAFT
        )
        usual = USUAL_LONGEST.get(
            self.kind, LONGEST_ON_RECURRENT if self.target.recurrent else LONGEST_LOOKUP
        )
        return min(limit, usual if config.n_max is None else config.n_max)


def identify(named: Any, target: ModelFacts) -> Source | None:
    if named is None or (named == AUTO and not target.has_mtp):
        return None
    if callable(named):
        return Source("draft_model", target, function=named)
    if named == "mtp" and not target.has_mtp:
        raise ValueError(
            'draft="mtp" needs a GGUF with an MTP block, and this one has none. '
            'Try draft="ngram", or make a drafter with `llamahybrid draft train`.'
        )
    if named in (AUTO, "mtp", "ngram"):
        return Source("mtp" if named == AUTO else named, target)
    if not (path := Path(named).expanduser()).exists():
        raise ValueError(
            f'draft must be "auto", None, "mtp", "ngram" or a GGUF, and there is no file {path}'
        )
    own = read_facts(path)
    only_mtp = own.has_mtp and not any(name.startswith("blk.0.") for name in own.tensors)
    source = Source(KINDS.get(own.architecture, "mtp" if only_mtp else "model"), target, path, own)
    if misfit := _misfit(source):
        raise ValueError(f"{path} is not a drafter for this model: {misfit}")
    return source


def missing_mtp(facts: ModelFacts) -> str | None:
    """Advice, if the model has an MTP block that this file of it lacks."""
    if facts.has_mtp or not re.search(r"(?i)qwen.?3\.6", str(facts.metadata.get("general.name"))):
        return None
    return (
        "this Qwen3.6 file has no MTP block, so it runs without a drafter; "
        "unsloth keeps the files that have one in its repositories ending in -MTP-GGUF"
    )


def _misfit(source: Source) -> str | None:
    own, target = source.facts, source.target
    if abs(own.n_vocab - target.n_vocab) > (
        target.n_vocab // 256 if source.kind == "model" else 0
    ):  # padding
        return f"its vocabulary has {own.n_vocab} tokens, and the model's {target.n_vocab}"
    if source.kind == "model":
        return None
    key = {"eagle3": "target_hidden_size", "assistant": "embedding_length_out"}.get(
        source.kind, "embedding_length"
    )
    widths = [own.number(key)]
    if source.kind == "eagle3" and not {"token_embd.weight", "output.weight"} <= own.tensors.keys():
        widths.append(own.width)
    if wrong := [width for width in widths if width != target.width]:
        return f"it is made for a width of {wrong[0]}, and the model has {target.width}"
    if not source.target_layers or not all(
        -1 <= layer < target.n_layer for layer in source.target_layers
    ):
        return f"it reads layers {source.target_layers}, and the model has {target.n_layer}"
    if source.kind == "assistant":
        keys = ("attention.key_length", "attention.key_length_swa", "attention.head_count_kv")
        if target.architecture != "gemma4" or any(
            own.number(key) != target.number(key) for key in keys
        ):
            return "it reads the keys and values of a Gemma 4 model of other dimensions"
    if source.kind == "dflash":
        if any(map(own.tensors.get, DFLASH_RELATIVES)) or any(
            "lilicorr" in key for key in own.metadata
        ):
            return (
                "it is a DSpark, DFlash 2 or LiliCorr drafter, which only `llamahybrid serve` runs"
            )
        if "tokenizer.ggml.mask_token_id" not in own.metadata:
            return "it names no mask token"
    return None
