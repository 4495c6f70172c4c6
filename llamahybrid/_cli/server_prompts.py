"""Tells llama-server where to keep prompts on disk, and for which weights. It adds its own settings."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping

from llamahybrid._formats.gguf_facts import read_facts
from llamahybrid._store import prompt_files
from llamahybrid._store.fingerprints import Weights

NOT_HYPERPARAMETERS = ("general.", "tokenizer.", "quantize.", "split.")


def flags(files: Mapping[str, str | None]) -> list[str]:
    """`files` has each GGUF that the keys and values depend on, but for LoRAs, by its role."""
    origin: dict[str, object] = {}
    for role, path in files.items():
        if path:
            facts = read_facts(path)
            origin |= {role: Weights(facts), f"{role}'s architecture": facts.architecture}
            origin |= {
                f"{role} {key}": value
                for key, value in facts.metadata.items()
                if not key.startswith(NOT_HYPERPARAMETERS)
            }
    if not (place := prompt_files.place_for(origin)):
        return ["--cache-disk", "0"]
    weights = hashlib.sha256(place.weights.encode(errors="replace")).hexdigest()[:32]
    return ["--cache-disk-folder", str(place.folder), "--cache-disk-weights", weights]
