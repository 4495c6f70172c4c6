"""Times each placement, at its best settings, on the same tokens."""

from __future__ import annotations

import contextlib
import itertools
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pydoc_data.topics import topics
from typing import Any

from llamahybrid._formats.gguf_facts import ModelFacts, read_facts
from llamahybrid._llama import Llama
from llamahybrid._native import as_pointer, devices, kernels, lib, llama
from llamahybrid._native.model import Model
from llamahybrid._planning import hardware
from llamahybrid._planning.defaults import PASS_BATCH
from llamahybrid._planning.machine import Machine
from llamahybrid._planning.plan import load_request, make_plan
from llamahybrid._planning.planner import Planner
from llamahybrid._settings.load import LoadSettings

Settings = dict[str, Any]
OF_LLAMA_CPP = ("layer-split", "upload-cache", "cpu-share")
PLACEMENTS = (*OF_LLAMA_CPP, "hybrid")
SIZES = ("n_cpu_moe", "moe_cache_mib")  # the settings that give experts their VRAM
WITHOUT_GPU = ("stock-cpu", "fused-cpu")
STOCK = "stock_kernels"  # beside a baseline's settings: its experts run as in llama.cpp
CPU_SHARES = (0.25, 0.5, 0.75, 0.9, 1.0)
UPLOAD_MIBS = (1, 4, 16, 64)
BATCHES, USUAL_BATCH = (8192, 4096, 2048, 1024, 512), 512
USUAL = {"n_gpu_layers": -1, "n_batch": USUAL_BATCH, "n_ubatch": USUAL_BATCH, "use_mmap": True}
WARM_UP_TOKENS = 32  # untimed, after the prompt: llama.cpp's own cache starts to fill only then
TUNING_PROMPT, TUNING_REPLY = 64, 64
# A generated model with this key reads no language: its text is its tokens in order, after the bytes.
ASCENDING_TEXT, FIRST_WORD = "llamahybrid.ascending_text", 300


@dataclass(frozen=True)
class Run:
    vram_mib: float
    token_seconds: list[float]
    cpu_seconds: list[float]  # by token too
    hit_rate: float  # the share of the experts used that were on the GPU already
    uploaded_mib: float  # per decoded token

    @property
    def decode_tps(self) -> float:
        return len(self.token_seconds) / sum(self.token_seconds)


@dataclass(frozen=True)
class Row:
    placement: str
    settings: Settings
    runs: list[Run] = field(default_factory=list)
    prompt_settings: Settings = field(default_factory=dict)
    prompt_speeds: list[float] = field(default_factory=list)

    def median(self, figure: str) -> float:
        return float(statistics.median(getattr(run, figure) for run in self.runs))

    def per_token(self, figure: str) -> float:
        """Every round does the same work for a token, so its median leaves out only the noise."""
        by_token = zip(*(getattr(run, figure) for run in self.runs), strict=True)
        return float(statistics.fmean(map(statistics.median, by_token)))

    @property
    def decode_tps(self) -> float:
        return 1 / self.per_token("token_seconds")


def llama_arguments(settings: Settings) -> Settings:
    return {name: value for name, value in settings.items() if name != STOCK}


def _as_the_server_does(params: Any) -> None:
    # Or a large batch would reserve VRAM for every token's logits.
    params.n_outputs_max = params.n_seq_max = 1


class _Timed(Llama):
    def _prepare_context(self, params: Any) -> None:
        if not self._given["draft"]:  # drafts need logits too
            _as_the_server_does(params)

    def _new_model(self, *, path_model: str, params: Any, verbose: bool) -> Model:
        if (
            self._loader.settings.moe_ram_mib == 0
            and sum(self._loader.facts.expert_bytes) > hardware.ram().available
        ):
            params.use_extra_bufts = False  # llama.cpp's best is then a plain mapping
        return super()._new_model(path_model=path_model, params=params, verbose=verbose)


def sample_tokens(llm: Llama, count: int, text: str | None = None) -> list[int]:
    """Of `text`; by default, of the English prose in Python's own help."""
    if llm.metadata.get(ASCENDING_TEXT) and text is None:
        tokens = list(range(FIRST_WORD, llm.n_vocab()))
    else:
        prose = " ".join((topics["execmodel"] + topics["types"]).split()) if text is None else text
        tokens = llm.tokenize(prose[: 16 * count].encode())
    if len(tokens) < count:
        raise ValueError(f"the benchmark needs {count} tokens of text, and has {len(tokens)}")
    return tokens[:count]


class Bench:
    def __init__(self, model: Settings, expert_mib: float, text: str | None = None) -> None:
        """`model` holds the arguments of `Llama` that all the placements share."""
        self.model, self.expert_mib, self.text = model, expert_mib, text
        self.facts: ModelFacts = read_facts(model["model_path"])
        if not any(self.facts.expert_bytes):
            raise ValueError(f"{model['model_path']} is a dense model: it has no experts to place")

        self._machine = Machine.here(model.get("rpc_servers"), model.get("n_threads"))
        planner = Planner(
            load_request(model["model_path"], LoadSettings.among(model)), self._machine
        )
        self._can_pin = planner.can_pin(self.facts.n_layer)

    def candidates(self, placement: str, expert_mib: float | None = None) -> list[Settings]:
        expert_mib = self.expert_mib if expert_mib is None else expert_mib
        cache: Settings = {"n_cpu_moe": self.facts.n_layer, "moe_cache_mib": expert_mib}
        hybrid = cache | {"moe_cache_hybrid": True, "moe_cache_profile": False}
        by_placement: dict[str, list[Settings]] = {
            "layer-split": [
                {"n_cpu_moe": self.facts.host_layers_for(expert_mib * 2**20), STOCK: True}
            ],
            "upload-cache": [cache | {"moe_cache_hybrid": False}],
            "cpu-share": [cache | {"moe_cache_cpu_share": share} for share in CPU_SHARES],
            "hybrid": [hybrid | {"moe_cache_upload_mib": mib} for mib in UPLOAD_MIBS],
            "stock-cpu": [{"n_gpu_layers": 0, STOCK: True}],
            "fused-cpu": [{"n_gpu_layers": 0}],
        }
        return by_placement[placement]

    def _arguments(self, settings: Settings, n_ctx: int) -> Settings:
        usual = USUAL | {"draft": None} | ({"moe_ram_mib": 0} if settings.get(STOCK) else {})
        arguments = usual | self.model | llama_arguments(settings)
        return arguments | {"n_ctx": max(n_ctx, settings.get("n_ctx", 0))}

    def load(self, settings: Settings, n_ctx: int) -> contextlib.closing[Llama]:
        with kernels.stock() if settings.get(STOCK) else contextlib.nullcontext():
            return contextlib.closing(_Timed(**self._arguments(settings, n_ctx)))

    def prompt_tps(self, settings: Settings, n_prompt: int, n_before: int = 0) -> float:
        """From a cold cache to the logits; or after a prefix and a reply, as in an agent's turn."""
        with self.load(settings, n_before + n_prompt + 1) as llm:
            tokens = sample_tokens(llm, n_before + n_prompt, self.text)
            before = tokens[:n_before]
            reply = [[token] for token in before[-WARM_UP_TOKENS:]]
            for batch in filter(None, [before[:-WARM_UP_TOKENS], *reply]):
                llm.eval(batch)
            llama.llama_synchronize(llm.ctx)
            start = devices.now()
            llm.eval(tokens[n_before:])
            llama.llama_synchronize(llm.ctx)
            return n_prompt / (devices.now() - start)

    def run(self, settings: Settings, n_prompt: int, n_reply: int) -> Run:
        """Decoding, from a cold cache."""
        n_tokens = n_prompt + WARM_UP_TOKENS + n_reply
        free_before = self._free_bytes()
        with self.load(settings, n_tokens) as llm:
            tokens = sample_tokens(llm, n_tokens, self.text)
            context = as_pointer("struct llama_context", llm.ctx)

            def timed(batch: list[int]) -> tuple[float, float]:
                start, cpu_start = devices.now(), lib.lh_cpu_seconds(context)
                llm.eval(batch)
                llama.llama_synchronize(llm.ctx)
                return devices.now() - start, lib.lh_cpu_seconds(context) - cpu_start

            timed(tokens[:n_prompt])
            for token in tokens[n_prompt:-n_reply]:
                timed([token])
            before = llm.cache_stats()
            seconds, cpu_seconds = zip(
                *(timed([token]) for token in tokens[-n_reply:]), strict=True
            )
            after, vram_bytes = llm.cache_stats(), free_before - self._free_bytes()

        layers = self.facts.expert_bytes
        n_uses = n_reply * self.facts.number("expert_used_count") * sum(map(bool, layers))
        on_gpu = sum(layers[settings.get("n_cpu_moe", 0) :]) / sum(layers)
        on_gpu *= settings.get("n_gpu_layers") != 0
        return Run(
            vram_mib=vram_bytes / 2**20,
            token_seconds=list(seconds),
            cpu_seconds=list(cpu_seconds),
            hit_rate=on_gpu + (after.hits - before.hits) / n_uses,
            uploaded_mib=(after.uploaded_bytes - before.uploaded_bytes) / n_reply / 2**20,
        )

    def _free_bytes(self) -> int:
        return sum(gpu.free_bytes for gpu in devices.gpus(self.model.get("rpc_servers")))

    def best_for_decoding(self, placement: str) -> Settings:
        def typical_token(settings: Settings) -> float:
            return statistics.median(self.run(settings, TUNING_PROMPT, TUNING_REPLY).token_seconds)

        candidates = self.candidates(placement)
        return min(candidates, key=typical_token) if candidates[1:] else candidates[0]

    def _vram_mib(self, settings: Settings, n_ctx: int) -> float:
        given = LoadSettings.among(self._arguments(settings, n_ctx))
        request = load_request(self.model["model_path"], given, prepare_context=_as_the_server_does)
        return make_plan(request, self._machine).choice.needs.vram / 2**20

    def prompt_candidates(
        self, placement: str, settings: Settings, n_prompt: int
    ) -> Iterator[Settings]:
        """Ever smaller batches. Their buffers come out of the experts' VRAM, to keep the total the same."""
        (split,) = self.candidates("layer-split")
        unused_mib = self.expert_mib - sum(self.facts.expert_bytes[split["n_cpu_moe"] :]) / 2**20
        total_mib = self._vram_mib(split, n_prompt + 1) + unused_mib
        slot_mib = sum(set(self.facts.expert_bytes)) / self.facts.number("expert_count") / 2**20
        useful = [size for size in BATCHES if size < 2 * n_prompt or size == USUAL_BATCH]
        sizes = [(size, size) for size in useful]
        if "n_ubatch" in self.model:
            sizes = [(self.model["n_ubatch"],) * 2]
        elif placement == "hybrid" and n_prompt > USUAL_BATCH:  # layer by layer
            sizes.insert(0, (PASS_BATCH, USUAL_BATCH))
        for n_batch, n_ubatch in sizes:
            batch = {
                "n_batch": n_batch,
                "n_ubatch": n_ubatch,
                "op_offload": True,
                "use_mmap": not self._can_pin,
            }
            with contextlib.suppress(ValueError):  # it does not fit
                excess = self._vram_mib(settings | batch, n_prompt + 1) - total_mib
                excess += unused_mib if placement == "layer-split" else slot_mib
                # A layer of larger experts that moves to RAM also enlarges the staging buffer.
                for less_mib in (excess, excess + max(self.facts.expert_bytes) / 2**20):
                    smaller = self.candidates(placement, max(0, self.expert_mib - less_mib))[0]
                    fitted = settings | batch | {k: v for k, v in smaller.items() if k in SIZES}
                    if self._vram_mib(fitted, n_prompt + 1) <= total_mib + 1:
                        yield fitted
                        break

    def best_for_prompts(self, placement: str, settings: Settings, n_prompt: int) -> Settings:
        """Of the two largest batches that fit and, for a short prompt, of leaving its experts to the CPU."""
        if placement in WITHOUT_GPU:
            return settings | {"op_offload": False}
        choices = list(itertools.islice(self.prompt_candidates(placement, settings, n_prompt), 2))
        if n_prompt <= USUAL_BATCH or not choices:
            choices.append(settings | {"op_offload": False})
        return max(choices, key=lambda choice: self.prompt_tps(choice, n_prompt))

    def compare(
        self,
        placements: Sequence[str],
        *,
        n_prompt: int,
        n_reply: int,
        n_rounds: int,
        announce: Callable[[str], object] = lambda _: None,
    ) -> list[Row]:
        announce("warming up")  # the first run reads the model from disk
        self.run({"n_cpu_moe": self.facts.n_layer}, TUNING_PROMPT, 1)
        rows = []
        for placement in placements:
            announce(f"tuning {placement}")
            settings = self.best_for_decoding(placement)
            for_prompts = self.best_for_prompts(placement, settings, n_prompt)
            rows.append(Row(placement, settings, prompt_settings=for_prompts))
        for number in range(n_rounds):
            for row in rows:
                announce(f"round {number + 1} of {n_rounds}: {row.placement}")
                row.runs.append(self.run(row.settings, min(n_prompt, USUAL_BATCH), n_reply))
                row.prompt_speeds.append(self.prompt_tps(row.prompt_settings, n_prompt))
        return rows
