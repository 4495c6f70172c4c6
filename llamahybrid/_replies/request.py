"""What a reply is asked for, and what it needs of a model."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from llamahybrid._engine.engine import Engine
from llamahybrid._engine.images import Encoder
from llamahybrid._engine.own_sequence import OwnSequence
from llamahybrid._engine.sequence import TokenSequence
from llamahybrid._native.model import Model
from llamahybrid._settings.sampling import SamplingParams


class StateCache(Protocol):
    def restore(self, prompt: Sequence[int]) -> None: ...

    def store(self, sequence: TokenSequence, tokens: Sequence[int]) -> None: ...


@dataclass(frozen=True)
class LoadedModel:
    weights: Model
    engine: Engine
    own_sequence: OwnSequence
    tokenize: Callable[..., list[int]]  # a user's tokenizer may stand in for the model's
    detokenize: Callable[..., bytes]
    drafting: Any  # the call's choice of drafter
    cache: StateCache | None
    spm_infill: bool
    verbose: bool
    encoder: Encoder | None


@dataclass(frozen=True)
class ReplyRequest:
    sampling: SamplingParams
    model_name: str
    max_tokens: int | None
    stop: list[str]
    logprobs: int | None  # how many of the likeliest tokens to give with each
    stopping_criteria: Any
    include_usage: bool
    progress: Callable[[int, int], object] | None

    @classmethod
    def among(
        cls, options: Mapping[str, Any], sampling: SamplingParams, usual_name: str
    ) -> ReplyRequest:
        """From the arguments of a completion, or of a chat."""
        logprobs = options["logprobs"]
        if "top_logprobs" in options:
            logprobs = (options["top_logprobs"] or 0) if logprobs else None
        return cls(
            sampling,
            usual_name if options["model"] is None else options["model"],
            options["max_tokens"],
            stop_strings(options["stop"]),
            logprobs,
            options.get("stopping_criteria"),
            wants_usage(options["stream_options"]),
            options["prompt_progress"],
        )


def stop_strings(stop: Any) -> list[str]:
    stops = [stop] if isinstance(stop, str) else list(stop or [])
    if not all(isinstance(each, str) for each in stops):
        raise TypeError(f"stop must be a string or a list of strings, not {stop!r}")
    "".join(stops).encode()  # raises for a lone surrogate, which no reply could match
    return stops


def wants_usage(stream_options: Mapping[str, Any] | None) -> bool:
    return bool((stream_options or {}).get("include_usage"))
