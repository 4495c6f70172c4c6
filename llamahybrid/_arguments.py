"""Taking llama-cpp-python's arguments without spelling them out again, and checking them."""

from __future__ import annotations

import difflib
import functools
import inspect
import math
import os
import re
import warnings
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

from llamahybrid._placement import check_number

Options = dict[str, Any]
# Once arguments of llama-cpp-python; frameworks still pass them.
RETIRED = {"n_parts", "f16_kv", "device", "low_vram", "mul_mat_q", "n_gqa", "rms_norm_eps"}
WHOLE_NUMBERS = {  # the least and the most
    "n_ctx": (0, 1 << 24),
    "n_batch": (1, 1 << 24),
    "n_ubatch": (1, 1 << 24),
    "n_threads": (-1, 512),
    "n_threads_batch": (-1, 512),
    "n_gpu_layers": (-(1 << 31), (1 << 31) - 1),
    "main_gpu": (-1, 15),
    "split_mode": (0, 3),
    "pooling_type": (-1, 4),
    "attention_type": (-1, 1),
    "rope_scaling_type": (-1, 3),
    "yarn_orig_ctx": (0, 1 << 24),
    "last_n_tokens_size": (-1, 1 << 24),
    "seed": (-(1 << 64), 1 << 64),
}
REAL_NUMBERS = {  # the least
    **dict.fromkeys(["rope_freq_base", "rope_freq_scale"], 0),
    **dict.fromkeys(
        ["yarn_ext_factor", "yarn_attn_factor", "yarn_beta_fast", "yarn_beta_slow"], -1
    ),
    "lora_scale": -1000,
}
NEVER_NONE = {*WHOLE_NUMBERS, *REAL_NUMBERS} - {"seed", "rope_scaling_type"}
KV_TYPES = {
    0: "f32",
    1: "f16",
    30: "bf16",
    43: "f8_e4m3",
    8: "q8_0",
    2: "q4_0",
    3: "q4_1",
    20: "iq4_nl",
    6: "q5_0",
    7: "q5_1",
}
LONGEST_KEY = 127
SLOW_BATCH = 32


def extended(signature: inspect.Signature, extras: Mapping[str, Any]) -> inspect.Signature:
    """With more keyword arguments, given with their defaults."""
    added = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default)
        for name, default in extras.items()
    ]
    parameters = sorted([*signature.parameters.values(), *added], key=lambda each: each.kind)
    return signature.replace(parameters=parameters)


def like(
    stock: Callable[..., Any], **extras: Any
) -> Callable[[Callable[[Any, Options], Any]], Callable[..., Any]]:
    """Gives a method the stock one's signature, and hands it the arguments as one dict."""
    signature = extended(inspect.signature(stock), extras)

    def decorate(method: Callable[[Any, Options], Any]) -> Callable[..., Any]:
        @functools.wraps(stock, assigned=("__name__", "__qualname__", "__doc__"))
        def wrapper(*arguments: Any, **keywords: Any) -> Any:
            try:
                bound = signature.bind(*arguments, **keywords)
            except TypeError as error:
                raise TypeError(f"{stock.__qualname__}() {error}") from None
            bound.apply_defaults()
            return method(bound.arguments.pop("self"), bound.arguments)

        wrapper.__signature__ = signature  # type: ignore[attr-defined]
        return wrapper

    return decorate


def check_constructor(given: Mapping[str, Any], known: Collection[str]) -> None:
    for name in sorted(given.keys() - known - RETIRED):
        hint = "".join(
            f"; did you mean {near}?" for near in difflib.get_close_matches(name, known, 1)
        )
        warnings.warn(f"Llama has no argument {name} and ignores it{hint}", stacklevel=3)
    _check_numbers(given)
    for name in ("kv_overrides", "chat_template_kwargs"):
        mapping = given.get(name) or {}
        if not isinstance(mapping, Mapping) or not all(
            isinstance(key, str) and len(key.encode()) <= LONGEST_KEY for key in mapping
        ):
            raise TypeError(f"{name} must be a dict whose keys are short strings, not {mapping!r}")


def _check_numbers(given: Mapping[str, Any]) -> None:
    """llama.cpp would abort on many of the wrong ones."""
    for name, (least, most) in WHOLE_NUMBERS.items():
        check_number(name, given.get(name), most, least=least, whole=True)
    for name, least in REAL_NUMBERS.items():
        check_number(name, given.get(name), 1e30, least=least)
    if unset := sorted(name for name in NEVER_NONE if given.get(name, 0) is None):
        raise TypeError(f"{unset[0]} must be a number, not None")
    if not isinstance(given.get("numa"), bool):
        check_number("numa", given.get("numa"), 4, whole=True)
    shares = given.get("tensor_split")
    for share in (
        shares if isinstance(shares, Collection) else [] if shares is None else [repr(shares)]
    ):
        check_number("each share of tensor_split", share, 1e30)
    for name in ("type_k", "type_v"):
        if given.get(name) not in (None, *KV_TYPES):
            known = ", ".join(f"{number} ({kind})" for number, kind in KV_TYPES.items())
            raise ValueError(f"{name} must be one of {known}, not {given[name]!r}")


def file_name(name: str, path: object) -> str:
    if not isinstance(path, str | bytes | os.PathLike):
        raise TypeError(f"{name} must be a path, not {path!r}")
    if not (text := os.fsdecode(path)) or re.search("[\0\ud800-\udfff]", text):
        raise ValueError(f"{name} is empty, or has characters that llama.cpp cannot take: {path!r}")
    if name != "model_path" and not Path(text).is_file():  # read_facts says more of a model
        raise ValueError(f"{name} does not exist: {text}")
    return text


def warn_of_harm(given: Mapping[str, Any], metadata: Mapping[str, str]) -> None:
    """These two are LangChain's defaults."""
    if (n_batch := given.get("n_batch") or SLOW_BATCH) < min(
        SLOW_BATCH, given.get("n_ctx") or math.inf
    ):
        warnings.warn(f"n_batch={n_batch} makes prompts slow; 512 is usual", stacklevel=3)
    trained = float(metadata.get(f"{metadata.get('general.architecture')}.rope.freq_base", 10000))
    if given.get("rope_freq_base") == 10000 != trained:
        message = f"rope_freq_base=10000 harms this model, which was trained with {trained:.0f}"
        warnings.warn(f"{message}; 0 uses the model's own", stacklevel=3)
