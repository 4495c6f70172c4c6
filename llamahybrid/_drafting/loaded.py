"""One drafter of a model: its weights, if it has any, and its state for each sequence."""

from __future__ import annotations

from llamahybrid._drafting import features, neural, states
from llamahybrid._drafting.drafter import DraftModel, Ngram, Proposer
from llamahybrid._drafting.network import Network, Target
from llamahybrid._drafting.smaller import SmallerModel
from llamahybrid._drafting.source import Source
from llamahybrid._engine.sequence import TokenSequence
from llamahybrid._settings.draft_config import DraftConfig

NEURAL = {
    "mtp": neural.Mtp,
    "eagle3": neural.Eagle3,
    "dflash": neural.DFlash,
    "assistant": neural.Assistant,
    "model": SmallerModel,
}


class LoadedDrafter:
    def __init__(self, source: Source, target: Target) -> None:
        self._source, self._target = source, target
        self.proposers: dict[int, Proposer] = {}  # by sequence
        self.setup = None
        if source.has_weights:
            self.setup = neural.Setup(source, Network(source, target, self._start_afresh))
        self._config: DraftConfig | None = None
        self._has_asked_for_states = False

    def on(self, sequence: TokenSequence) -> Proposer:
        if sequence.id not in self.proposers:
            self.proposers[sequence.id] = proposer = self._new_proposer(sequence)
            sequence.followers.append(proposer)
        return self.proposers[sequence.id]

    def _new_proposer(self, sequence: TokenSequence) -> Proposer:
        if self.setup:
            return NEURAL[self._source.kind](sequence, self.setup)
        return DraftModel(sequence) if self._source.function else Ngram(sequence)

    def configure(self, config: DraftConfig) -> None:
        """Before it drafts for a call. Calls that run together may differ."""
        if not (setup := self.setup) or config == self._config:
            return
        self._config, source = None, setup.source
        takes_states = features.activations(source, config).active
        if takes_states and not self._has_asked_for_states:
            states.ask_for(self._target.context.ctx, source.target, source.target_layers)
            self._has_asked_for_states = True
        if setup.network.use_lora(config.drafter_lora_path) or takes_states != setup.takes_states:
            self._start_afresh()
        if not takes_states:
            for proposer in self._neural():
                proposer.states.forget_from(0)
        setup.takes_states = takes_states
        setup.shares_kv_after = features.shared_kv_threshold(source, config)
        setup.network.use_clusters(config)
        self._config = config

    def _start_afresh(self, but: int | None = None) -> None:
        for proposer in self._neural():
            if proposer.sequence.id != but:
                proposer.start_afresh()

    def _neural(self) -> list[neural.Neural]:
        return [each for each in self.proposers.values() if isinstance(each, neural.Neural)]
