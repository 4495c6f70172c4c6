"""How a token is drawn: one record, from the public call to the sampler."""

from __future__ import annotations

import dataclasses
import math
import numbers
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from llamahybrid._settings.limits import check_number

# A call's arguments, by the GGUF's keys after `general.sampling.`
RECOMMENDABLE = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repeat_penalty",
    "mirostat": "mirostat_mode",
    "mirostat_tau": "mirostat_tau",
    "mirostat_eta": "mirostat_eta",
}


@dataclass(frozen=True)
class SamplingParams:
    temperature: float
    top_k: float
    top_p: float
    min_p: float
    typical_p: float
    repeat_penalty: float
    frequency_penalty: float
    presence_penalty: float
    mirostat_mode: float
    mirostat_tau: float
    mirostat_eta: float
    seed: int
    last_n: int  # the tokens that the penalties look back on
    grammar: Any = None  # a LlamaGrammar
    logits_processor: Any = None
    logit_bias: Mapping[Any, float] | None = None
    thinking_budget_tokens: int | None = None

    def __post_init__(self) -> None:
        for name, value in self.numbers().items():
            if not isinstance(value, numbers.Real):
                raise TypeError(f"{name} must be a number, not {value!r}")
            if not math.isfinite(value):
                raise ValueError(f"{name} must be finite, not {value}")
        check_number("thinking_budget_tokens", self.thinking_budget_tokens, 1 << 24, whole=True)
        if self.grammar is not None and not hasattr(self.grammar, "_grammar"):
            raise TypeError("grammar must be a LlamaGrammar: use LlamaGrammar.from_string")

    @classmethod
    def among(cls, arguments: Mapping[str, Any]) -> SamplingParams:
        names = (field.name for field in dataclasses.fields(cls))
        return cls(**{name: arguments[name] for name in names if name in arguments})

    def numbers(self) -> dict[str, Any]:
        fields = dataclasses.fields(self)
        return {field.name: getattr(self, field.name) for field in fields if field.type == "float"}


def recommended(metadata: Mapping[str, Any]) -> dict[str, Any]:
    values = {name: metadata.get(f"general.sampling.{key}") for key, name in RECOMMENDABLE.items()}
    return {name: round(each, 6) for name, each in values.items() if isinstance(each, int | float)}
