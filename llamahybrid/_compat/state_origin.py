"""What a saved state depends on: the weights, and the settings that change what they compute."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from llamahybrid._formats.gguf_facts import ModelFacts, read_facts
from llamahybrid._native import llama
from llamahybrid._settings.load import LoadSettings
from llamahybrid._store.fingerprints import UNKNOWN, Weights

USUAL_ROPE_BASE = 10000.0
CONTEXT_SETTINGS = (
    "type_k",
    "type_v",
    "attention_type",
    "rope_scaling_type",
    "yarn_ext_factor",
    "yarn_attn_factor",
    "yarn_beta_fast",
    "yarn_beta_slow",
    "yarn_orig_ctx",
)


class ForeignStateError(ValueError, RuntimeError):
    """A wrong argument, for which llama-cpp-python's programs catch RuntimeError."""


def origin_of(facts: ModelFacts, settings: LoadSettings, context: Any) -> dict[str, Any]:
    """It pickles as plain values. The weights come last, as comparing them may read them."""
    prefix, params, model = f"{facts.architecture}.", context.params, context.model.model
    hyperparameters = {
        key: value
        for key, value in (facts.metadata | (settings.kv_overrides or {})).items()
        if key.startswith(prefix) and not isinstance(value, range)
    }
    trained_base = hyperparameters.pop(f"{prefix}rope.freq_base", USUAL_ROPE_BASE)
    lora = read_facts(settings.lora_path) if settings.lora_path and settings.lora_scale else None
    is_long = context.n_ctx() > facts.number("rope.scaling.original_context_length")
    return {
        "architecture": facts.architecture,
        "LoRA": Weights(lora) if lora else "none",
        "lora_scale": float(settings.lora_scale) if lora else 0,
        "lora_alpha": lora.metadata.get("adapter.lora.alpha", 0) if lora else 0,
        "rope_freq_base": float(np.float32(params.rope_freq_base or trained_base)),
        "rope_freq_scale": params.rope_freq_scale or llama.llama_model_rope_freq_scale_train(model),
        "LongRoPE for a large n_ctx": is_long and "rope_factors_long.weight" in facts.tensors,
        "swa_full": params.swa_full or not llama.llama_model_n_swa(model),
        **{name: getattr(params, name) for name in CONTEXT_SETTINGS},
        **hyperparameters,
        "weights": Weights(facts),
    }


def is_known_to_match(saved: Mapping[str, Any], own: Mapping[str, Any]) -> bool:
    """Raises if the origins differ. False if one of them does not name its weights."""
    is_known = bool(saved)
    for name in {**own, **saved} if saved else ():
        theirs, ours = saved.get(name, "unset"), own.get(name, "unset")
        is_hyperparameter = "." in name
        if theirs is ours or not (is_hyperparameter or (name in saved and name in own)):
            continue  # another release may name other settings
        theirs, ours = (str(each) if isinstance(each, Weights) else each for each in (theirs, ours))
        if name in ("weights", "LoRA") and UNKNOWN in (theirs, ours):
            is_known = False
        elif theirs != ours:
            raise ForeignStateError(
                f"the state was saved with {name} {theirs}, and this model has {ours}; "
                "load the model as it was then, or run the state's tokens again"
            )
    return is_known
