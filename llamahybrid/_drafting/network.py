"""A drafter's weights and its llama.cpp context, with the head and the LoRA that go with them."""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from llamahybrid._drafting import features, head_files
from llamahybrid._drafting.source import Source
from llamahybrid._engine.runner import NO_ROOM, Floats, Tokens, decode_error
from llamahybrid._formats import cluster_file
from llamahybrid._formats.files import StrPath
from llamahybrid._llama_cpp import _internals
from llamahybrid._native import as_pointer, ffi, lib, llama, with_native_errors
from llamahybrid._native.model import Model
from llamahybrid._settings.draft_config import DraftConfig

MAX_OUTPUTS = 32
MAX_BATCH = 256  # a larger one would only take VRAM from the cache
N_TOKENS_COMPARED = 512


@dataclass(frozen=True)
class Target:
    context: Any
    model_params: Any
    thread_pools: Any
    lifetime: contextlib.ExitStack  # closes before the context does


def model_params(source: Source, target_params: Any) -> Any:
    params = llama.llama_model_params.from_buffer_copy(target_params)
    params.tensor_buft_overrides = params.kv_overrides = None
    params.load_mtp = source.kind == "mtp"
    return params


def context_params(source: Source, target_params: Any, target_ctx: Any) -> Any:
    params = llama.llama_context_default_params()
    for name in [
        "n_ctx",
        "n_threads",
        "n_threads_batch",
        "flash_attn_type",
        "type_k",
        "type_v",
        "offload_kqv",
        "op_offload",
        "swa_full",
        "n_seq_max",
        "kv_unified",
    ]:
        setattr(params, name, getattr(target_params, name))
    if source.kind in ("mtp", "assistant"):
        params.ctx_type = llama.LLAMA_CONTEXT_TYPE_MTP
        for name, *_ in params._fields_:
            if name.startswith(("rope_", "yarn_")):
                setattr(params, name, getattr(target_params, name))
    params.n_batch = params.n_ubatch = MAX_BATCH
    params.n_outputs_max = max(MAX_OUTPUTS, params.n_seq_max)
    params.ctx_other = target_ctx
    return params


class Network:
    def __init__(self, source: Source, target: Target, make_room: Callable[[int], None]) -> None:
        """`make_room` empties every sequence but one, when they do not fit the context together."""
        self._source, self.make_room = source, make_room
        self._lora_path: StrPath | None = None
        self._clusters_key: object = None
        self._clusters: cluster_file.Clusters | None = None
        self.cluster_obstacle: str | None = None
        self._choices = ffi.new("int32_t[]", MAX_OUTPUTS)

        with contextlib.ExitStack() as lifetime, with_native_errors(ValueError):
            self.model = target.context.model
            if source.path:
                params = model_params(source, target.model_params)
                self.model = lifetime.enter_context(
                    contextlib.closing(Model(os.fspath(source.path), params))
                )
                _check_vocabulary(self.model, target.context.model, source)
            lifetime.callback(lambda: lib.lh_free_head(self._head))
            self._head = ffi.NULL
            params = context_params(source, target.context.params, target.context.ctx)
            self.context = lifetime.enter_context(
                contextlib.closing(_internals.LlamaContext(model=self.model, params=params))
            )
            self.ctx = self.context.ctx
            self._pointer = as_pointer("struct llama_context", self.ctx)
            self.n_batch: int = llama.llama_n_batch(self.ctx)
            lib.lh_share_thread_pools(self._pointer, target.thread_pools)
            if source.kind != "model":
                llama.llama_set_embeddings_nextn(self.ctx, True, True)
            if source.kind == "dflash":
                llama.llama_set_causal_attn(self.ctx, bool(source.facts.number("attention.causal")))
            self._head = lib.lh_new_head(self._pointer, source.kind == "dflash")
            if not self._head:
                raise ValueError(f"cannot use the drafter {source}")
            target.lifetime.enter_context(lifetime.pop_all())

    def run(
        self,
        sequence: int,
        position: int,
        tokens: Sequence[int] | Tokens | None,
        rows: Floats | None,
        *,
        outputs: bool,
        encode: bool = False,
    ) -> None:
        place = {"sequence": sequence, "position": position, "encode": encode}
        batch = ffi.new("struct lh_batch *", place)
        if tokens is not None:
            known = np.asarray(tokens, np.int32).clip(0)  # an image's positions are negative
            batch.tokens = kept_tokens = ffi.from_buffer("int32_t[]", known)
            batch.n_entries = len(kept_tokens)
        if rows is not None:
            batch.rows = _kept_rows = ffi.from_buffer(
                "float[]", np.ascontiguousarray(rows, np.float32)
            )
            batch.n_entries, batch.width = rows.shape
        batch.first_output = 0 if outputs else batch.n_entries
        batch.rows_are_states = self.context.params.ctx_type == llama.LLAMA_CONTEXT_TYPE_MTP
        with with_native_errors(RuntimeError):
            if (status := lib.lh_run_batch(self._pointer, batch)) == NO_ROOM:
                self.make_room(sequence)
                status = lib.lh_run_batch(self._pointer, batch)
            if status:
                raise decode_error(self._pointer, f"the drafter has failed with status {status}")

    def choices(self) -> list[int]:
        """The best token after the last output; for DFlash, at every output."""
        return list(self._choices[0 : lib.lh_read_choices(self._head, self._choices)])

    def states(self, count: int) -> Floats:
        """Of the last batch's outputs; valid until the next."""
        width = llama.llama_model_n_embd_out(self.model.model)
        return np.ctypeslib.as_array(llama.llama_get_embeddings_nextn(self.ctx), (count, width))

    def length(self, sequence: int) -> int:
        return int(llama.llama_memory_seq_pos_max(self.context.memory, sequence)) + 1

    def cut(self, sequence: int, position: int) -> bool:
        """A recurrent drafter cannot, but to 0."""
        return bool(llama.llama_memory_seq_rm(self.context.memory, sequence, max(0, position), -1))

    def use_lora(self, path: StrPath | None) -> bool:
        """Whether the weights have changed."""
        if path == self._lora_path:
            return False
        with tempfile.TemporaryDirectory() as folder, with_native_errors(ValueError):
            adapter = ffi.NULL
            if path:
                adapter = os.fsencode(head_files.lora_as_adapter(path, self._source, Path(folder)))
            if not lib.lh_load_drafter_lora(self._head, adapter):
                raise ValueError(f"cannot apply the drafter LoRA {path}")
        self._lora_path = path
        return True

    def use_clusters(self, config: DraftConfig) -> None:
        wanted = features.clustered_head(self._source, config, None).active
        if wanted and self._clusters_key != (key := (config.cluster_path, config.mtp_cluster_size)):
            self._clusters_key = None
            self._clusters = self._load_clusters(config)
            self._clusters_key = key
        count = head_files.n_searched(self._clusters if wanted else None, config)
        with with_native_errors(RuntimeError):
            if not lib.lh_search_clusters(self._head, count):
                raise RuntimeError("cannot build the drafter's head")

    def _load_clusters(self, config: DraftConfig) -> cluster_file.Clusters | None:
        self.cluster_obstacle = head_files.NO_CLUSTERS
        if not (clusters := head_files.find_clusters(self._source, config)):
            return None
        try:
            with with_native_errors(ValueError):
                if not lib.lh_load_clusters(self._head, os.fsencode(clusters.centroids.path)):
                    raise ValueError("cannot load the clusters")
        except ValueError as error:
            if config.cluster_path:
                raise
            self.cluster_obstacle = str(error)
            return None
        self.cluster_obstacle = None
        return clusters


def _check_vocabulary(own: Model, target: Model, source: Source) -> None:
    if not (llama.llama_vocab_type(own.vocab) and llama.llama_vocab_type(target.vocab)):
        return
    # Special tokens, which come last, may be spelled differently within a family.
    n_shared = min(own.n_vocab(), target.n_vocab()) * 3 // 4
    for token in range(8, n_shared, max(1, n_shared // N_TOKENS_COMPARED)):
        if llama.llama_vocab_get_text(own.vocab, token) != llama.llama_vocab_get_text(
            target.vocab, token
        ):
            raise ValueError(
                f"{source.path} is not a drafter for this model: the vocabularies differ at token {token}"
            )
