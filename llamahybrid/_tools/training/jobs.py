"""The three long jobs. Each has the model write first, then fits something to what it recorded."""

from __future__ import annotations

import contextlib
import importlib.util
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from llamahybrid._drafting.source import identify
from llamahybrid._formats import cluster_file, dlra
from llamahybrid._formats.gguf_facts import ModelFacts, Tensor, read_facts
from llamahybrid._formats.tensor_data import gguf_kind
from llamahybrid._planning.hardware import usable_cores
from llamahybrid._settings import draft_config
from llamahybrid._store.folders import clusters_path
from llamahybrid._tools.training import clustering, prompts
from llamahybrid._tools.training.work import Work
from llamahybrid._tools.training.writer import Writer

WRITING_SHARE = {"train": 0.8, "tune": 0.6, "cluster": 1.0}


@dataclass(frozen=True)
class Job:
    model: dict[str, Any]  # the arguments of Llama
    output: Path
    texts: Sequence[str]
    minutes: float

    @contextlib.contextmanager
    def after_writing(
        self, kind: str, head: Tensor, layers: list[int], *identity: object
    ) -> Iterator[tuple[Work, float]]:
        """Yields the work and the seconds that are left for it."""
        folder = self.output.with_name(f"{self.output.name}.work")
        seed = len(list(folder.glob("*.npz")))
        own = prompts.sample(self.texts, seed)
        texts = [[str(path.resolve()), path.stat().st_size] for path in map(Path, self.texts)]
        seconds = 60 * self.minutes * WRITING_SHARE[kind]
        with Writer(layers=layers, **self.model) as writer:
            work = Work(
                folder,
                {
                    "kind": kind,
                    "head": head.fingerprint(),
                    "texts": texts,
                    "with": [layers, *identity],
                },
            )
            asked = itertools.cycle(own) if own else prompts.invented(writer, seed)
            writer.write(work, asked, seconds)
        yield work, 60 * self.minutes - seconds
        work.remove()


def _prepare_torch(job: Job) -> None:
    if not importlib.util.find_spec("torch"):
        raise ImportError("training needs PyTorch: pip install torch")
    import torch

    torch.set_num_threads(job.model.get("n_threads") or usable_cores())


def _head_of(facts: ModelFacts) -> Tensor:
    if not facts.head:
        raise ValueError(f"this {facts.architecture} model has no output head")
    return facts.head


def train(job: Job) -> None:
    _prepare_torch(job)
    from llamahybrid._tools.training import distil, eagle

    gguf_kind(eagle.ARCHITECTURE).check_output(job.output)
    facts = read_facts(job.model["model_path"])
    head, design = _head_of(facts), eagle.Design.for_model(facts)
    with job.after_writing("train", head, design.layers) as (work, seconds):
        tables = {"embeddings": facts.tensors["token_embd.weight"], "head": head}
        fitting = distil.Distillation(
            eagle.Eagle.untrained(design), distil.FROM_SCRATCH, work, tables
        )
        fitting.build_in_copying()
        fitting.run(seconds)
        fitting.finish().save(job.output, job.model["model_path"], facts)
        if facts.n_vocab >= draft_config.USUAL_VOCABULARY_THRESHOLD:
            path = clusters_path(head, draft_config.USUAL_CLUSTER_SIZE)
            clustering.fit(head, work, draft_config.USUAL_CLUSTER_SIZE, "kmeans", path)


def tune(job: Job, drafter: str, rank: int) -> None:
    _prepare_torch(job)
    from llamahybrid._tools.training import distil, eagle

    facts = read_facts(job.model["model_path"])
    source = identify(Path(drafter), facts)
    assert source
    dlra.LORA.check_output(job.output)
    model, own = eagle.Eagle.load(source), source.facts.tensors
    model.add_lora(rank)
    with job.after_writing(
        "tune", _head_of(facts), source.target_layers, own["fc.weight"].fingerprint(), rank
    ) as (work, seconds):
        tables = {
            "embeddings": own.get("token_embd.weight") or facts.tensors["token_embd.weight"],
            "head": source.head,
        }
        distil.Distillation(
            model, distil.LORA, work, tables | ({"d2t": own["d2t"]} if "d2t" in own else {})
        ).run(seconds)
        model.trained_lora().save(job.output)


def cluster(job: Job, size: int, method: str) -> dict[str, Any]:
    gguf_kind(cluster_file.ARCHITECTURE).check_output(job.output)
    head = _head_of(read_facts(job.model["model_path"]))
    with job.after_writing("cluster", head, []) as (work, _):
        return clustering.fit(head, work, size, method, job.output)
