"""Tells llama-server of a drafter: by llama.cpp's flags, and by those of csrc/flags."""

from __future__ import annotations

import argparse
import dataclasses
import os
from pathlib import Path

from llamahybrid._cli import draft_flags
from llamahybrid._drafting import features, head_files, network
from llamahybrid._drafting.source import Source, identify
from llamahybrid._formats.gguf_facts import read_facts
from llamahybrid._settings.draft_config import DraftConfig
from llamahybrid._store.folders import cache_folder

SPEC_TYPES = {
    "mtp": "draft-mtp",
    "assistant": "draft-mtp",
    "eagle3": "draft-eagle3",
    "dflash": "draft-dflash",
    "model": "draft-simple",
    "ngram": "ngram-simple",
}
USUAL_LONGEST = 3  # of llama.cpp's own drafters


class ServerDrafting:
    """With a --spec-type other than the drafter's own, the drafting is llama.cpp's alone."""

    def __init__(self, args: argparse.Namespace) -> None:
        self._args, self.config = args, draft_flags.config(args)
        unplanned = args.spec_type or args.by_hand
        if unplanned and not args.drafter:
            built_in = "mtp" if "draft-mtp" in (args.spec_type or "") else None
            self.config = dataclasses.replace(self.config, source=built_in)
        self.source: Source | None = None
        self.foreign_file: str | None = None
        try:
            if args.model and self.config.n_max != 0 and not args.embeds:
                self.source = identify(self.config.source, read_facts(args.model))
        except ValueError:
            if not (args.drafter and unplanned and Path(args.drafter).is_file()):
                raise
            self.foreign_file = args.drafter  # the server knows more kinds, and checks them itself
        if not self.source:
            self.config = dataclasses.replace(self.config, source=None)
        asked = USUAL_LONGEST if self.config.n_max is None else self.config.n_max
        self.longest: int = self.source.longest_draft(self.config) if self.source else asked

    def flags(self, *, has_room: bool) -> list[str]:
        args, source = self._args, self.source if has_room else None
        path = (source.path if source else self.foreign_file) if args.model else args.drafter
        words = ["-md", os.fspath(path)] if path else []
        if source or self.config.n_max is not None:
            words += ["--spec-draft-n-max", str(self.longest)]
        if source and not args.drafter_batch:  # as the dry run has counted it
            words += ["--spec-draft-n-ubatch", str(network.MAX_BATCH)]
        if args.model and not (args.spec_type or self.foreign_file):
            words += ["--spec-type", SPEC_TYPES[source.kind] if source else "none"]
        if source and args.spec_type in (None, SPEC_TYPES[source.kind]):
            words += ["--spec-ngram-simple-size-m", str(self.longest)] * (source.kind == "ngram")
            return words + self._our_flags(source)
        others = draft_flags.changed(self.config).keys() - {"n_max"}
        if others and (args.spec_type or args.by_hand or not args.model):
            raise ValueError(
                "of the drafting flags, only --spec-draft-n-max works with llama.cpp's own "
                "drafting: name a model and a --drafter, and leave --spec-type out"
            )
        return words

    def _our_flags(self, source: Source) -> list[str]:
        config = self.config
        _refuse_what_the_server_lacks(source, config)
        wanted = features.clustered_head(source, config, None).active
        clusters = head_files.find_clusters(source, config) if wanted else None
        words = ["--spec-llamahybrid", "--spec-min-output", str(features.min_output(config))]
        if config.adaptive:
            words += ["--spec-first-length", str(source.first_length(config))]
        if clusters:
            words += ["--spec-head-clusters", str(clusters.centroids.path)]
            words += ["--spec-head-topk", str(head_files.n_searched(clusters, config))]
        if lora := config.drafter_lora_path:
            adapter = head_files.lora_as_adapter(lora, source, cache_folder("adapters"))
            words += ["--spec-lora", str(adapter)]
        return words


def _refuse_what_the_server_lacks(source: Source, config: DraftConfig) -> None:
    trained = features.activations(source, DraftConfig()).active
    if features.activations(source, config).active != trained:
        raise ValueError(
            "--mtp-activation-threshold: the server gives the model's states to a drafter "
            f"{'that was' if trained else 'only if it was'} trained on them; leave it at auto"
        )
    by_number = isinstance(config.mtp_shared_kv_prompt_threshold, int)
    if by_number and features.shared_kv_threshold(source, config) is not None:
        raise ValueError(
            "--mtp-shared-kv-prompt-threshold: in the server a smaller model reads the prompt "
            "itself; give auto or none"
        )
