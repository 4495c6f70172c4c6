"""How to draft: the user's settings, checked."""

from __future__ import annotations

import dataclasses
import math
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from llamahybrid._formats.files import StrPath
from llamahybrid._settings.limits import OFFLOAD_BATCH, check_number

AUTO = "auto"
LONGEST_DRAFT = OFFLOAD_BATCH - 2
USUAL_VOCABULARY_THRESHOLD, USUAL_CLUSTER_SIZE = 32_000, 32
Threshold = int | Literal["auto"] | None


@dataclass(frozen=True)
class DraftConfig:
    """See docs/drafting.md. Given to a call, it changes only the settings that it names."""

    source: StrPath | Callable[..., Any] | None = AUTO
    _: dataclasses.KW_ONLY
    n_max: int | None = None
    adaptive: bool = True
    mtp_activation_threshold: Threshold = "auto"
    mtp_shared_kv_prompt_threshold: Threshold = "auto"
    mtp_cluster_vocab_threshold: int | None = USUAL_VOCABULARY_THRESHOLD
    mtp_cluster_size: int = USUAL_CLUSTER_SIZE
    mtp_cluster_topk: int | None = None
    mtp_min_output_tokens: int | None = 16
    cluster_path: StrPath | None = None
    drafter_lora_path: StrPath | None = None

    def __new__(cls, *source: object, **settings: object) -> DraftConfig:
        config = super().__new__(cls)
        vars(config)["_named"] = {*settings, "source"}
        return config

    def __post_init__(self) -> None:
        if not (callable(self.source) or isinstance(self.source, str | os.PathLike | None)):
            raise TypeError(
                f'draft must be "auto", None, "mtp", "ngram", a path or a DraftConfig, not {self.source!r}'
            )
        check_number("n_max", self.n_max, LONGEST_DRAFT, whole=True)
        for name in ("mtp_activation_threshold", "mtp_shared_kv_prompt_threshold"):
            if getattr(self, name) != AUTO:
                check_number(name, getattr(self, name), math.inf, whole=True)
        for name in ("mtp_cluster_vocab_threshold", "mtp_min_output_tokens"):
            check_number(name, getattr(self, name), math.inf, whole=True)
        check_number("mtp_cluster_size", self.mtp_cluster_size or 0, math.inf, least=1, whole=True)
        check_number("mtp_cluster_topk", self.mtp_cluster_topk, math.inf, least=1, whole=True)
        for name in ("cluster_path", "drafter_lora_path"):
            if not isinstance(getattr(self, name), str | os.PathLike | None):
                raise TypeError(f"{name} must be a path, not {getattr(self, name)!r}")


def as_config(draft: Any) -> DraftConfig:
    return draft if isinstance(draft, DraftConfig) else DraftConfig(draft)


def overridden(model: DraftConfig, call: DraftConfig) -> DraftConfig:
    changes = {name: getattr(call, name) for name in vars(call)["_named"]}
    if call.source in (AUTO, model.source):
        del changes["source"]
    else:  # these belong to the model's drafter
        changes = dict.fromkeys(["n_max", "cluster_path", "drafter_lora_path"]) | changes
    return dataclasses.replace(model, **changes)
