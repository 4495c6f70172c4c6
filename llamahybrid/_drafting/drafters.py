"""A model's drafters: the one it was loaded with, and any that calls have asked for."""

from __future__ import annotations

import dataclasses
from typing import Any

from llamahybrid._drafting import features, states
from llamahybrid._drafting.loaded import LoadedDrafter
from llamahybrid._drafting.network import Target
from llamahybrid._drafting.source import Source, identify
from llamahybrid._drafting.speculation import Drafting, Speculator
from llamahybrid._engine.sequence import TokenSequence
from llamahybrid._formats.gguf_facts import ModelFacts
from llamahybrid._settings.draft_config import AUTO, DraftConfig, as_config, overridden
from llamahybrid._settings.load import LoadSettings

MAX_SNAPSHOTS = 8  # of recurrent state; a longer draft is taken back by a checkpoint


def requested(
    settings: LoadSettings, draft_model: Any, facts: ModelFacts
) -> tuple[DraftConfig, Source | None]:
    config, generates = as_config(settings.draft), not (settings.vocab_only or settings.embedding)
    if config.source != AUTO and config.source is not None:
        if draft_model is not None:
            raise ValueError("give draft or draft_model, not both")
        if not generates:
            raise ValueError("a model loaded with vocab_only or embedding cannot have a drafter")
    source = (
        identify(config.source if draft_model is None else draft_model, facts)
        if generates
        else None
    )
    if config.drafter_lora_path and not (source and source.lora_tensors):
        raise ValueError("drafter_lora_path needs a drafter, and there is none")
    return config, source


def prepare_model(params: Any, source: Source | None) -> None:
    params.load_mtp = bool(source and source.kind == "mtp" and not source.path)


def prepare_context(params: Any, source: Source | None, config: DraftConfig) -> None:
    most = min(MAX_SNAPSHOTS, max(0, params.n_ubatch - 2))  # llama.cpp aborts on more
    params.n_rs_seq = min(source.longest_draft(config), most) if source else 0


def can_run(source: Source, ctx: Any) -> bool:
    return source.kind != "mtp" or states.exposes(ctx, [-1])


class Drafters:
    def __init__(
        self, facts: ModelFacts, target: Target, config: DraftConfig, source: Source | None
    ) -> None:
        self._facts, self._target, self.config = facts, target, config
        self._loaded: dict[Any, LoadedDrafter] = {}
        if source and config.source == AUTO and not can_run(source, target.context.ctx):
            source = None  # llama.cpp cannot run this architecture's block
        self.source = source
        self.own = self._load(source) if source and not source.function else None
        self.speculator = Speculator(self.own)
        if self.own:
            self.own.configure(config)
        self.setup = self.own.setup if self.own else None
        obstacle = self.setup.network.cluster_obstacle if self.setup else None
        self.features = features.describe(source, config, obstacle)

    @property
    def context_with_kv(self) -> Any:
        """Of the model's own drafter, for the prompt cache. An assistant reads the model's."""
        return (
            self.setup.network.ctx if self.setup and self.setup.source.kind != "assistant" else None
        )

    def for_call(self, draft: Any, draft_model: Any) -> Drafting | None:
        config = overridden(self.config, as_config(draft))
        if draft_model is not None and as_config(draft).source == AUTO:
            config = dataclasses.replace(config, source=draft_model)
        if not (source := self._identify(config.source)):
            return None
        (drafter := self._load(source)).configure(config)
        return Drafting(drafter, source, config)

    def _identify(self, named: Any) -> Source | None:
        if named == self.config.source and not callable(named):
            return self.source if self.own else None
        source = identify(named, self._facts)
        if (
            source
            and source.kind == "mtp"
            and not (source.path or self._target.model_params.load_mtp)
        ):
            raise ValueError('the MTP block was not loaded: give draft="mtp" to Llama')
        return source

    def _load(self, source: Source) -> LoadedDrafter:
        """One serves every draft_model."""
        key = source.path.resolve() if source.path else source.kind
        if key not in self._loaded:
            if not can_run(source, self._target.context.ctx):
                raise ValueError(
                    f"llama.cpp cannot run the MTP block of the {self._facts.architecture} architecture"
                )
            self._loaded[key] = LoadedDrafter(source, self._target)
        return self._loaded[key]

    def save(self, sequence: TokenSequence) -> dict[str, Any]:
        return {str(self.source): self.own.on(sequence).save()} if self.own else {}

    def load(self, sequence: TokenSequence, saved: dict[str, Any]) -> None:
        if self.own and (state := saved.get(str(self.source))):
            self.own.on(sequence).load(state)
