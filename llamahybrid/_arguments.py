"""Taking llama-cpp-python's arguments without spelling them out again, and checking them."""

from __future__ import annotations

import difflib
import functools
import inspect
import math
import warnings
from collections.abc import Callable, Collection, Mapping
from typing import Any

from llamahybrid._placement import check_number

Options = dict[str, Any]
# Once arguments of llama-cpp-python; frameworks still pass them.
RETIRED = {"n_parts", "f16_kv", "device", "low_vram", "mul_mat_q", "n_gqa", "rms_norm_eps"}
MAX_SIZES = {
    "n_ctx": 1 << 26,
    "n_batch": 1 << 26,
    "n_ubatch": 1 << 26,
    "n_threads": 512,
    "n_threads_batch": 512,
}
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
    for name, most in MAX_SIZES.items():
        automatic = name.startswith("n_threads") and given.get(name) == -1
        check_number(name, None if automatic else given.get(name), most, whole=True)
    for name in ("n_batch", "n_ubatch"):
        if given.get(name) == 0:
            raise ValueError(f"{name} must be 1 or more")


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
