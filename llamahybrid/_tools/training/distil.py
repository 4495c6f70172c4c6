"""Fits a drafter, or its LoRA, to what the target recorded."""

from __future__ import annotations

import collections
import itertools
import random
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from llamahybrid._formats import gguf_facts, tensor_data
from llamahybrid._formats.files import PRIVATE, replacing
from llamahybrid._tools.training import copying
from llamahybrid._tools.training.eagle import Eagle, table
from llamahybrid._tools.training.work import Sample, Work

TOKENS_PER_STEP = 512
N_SURVEYED, N_COMMON_ROWS = 64, 1536
CHECK_EVERY, STEPS_BETWEEN_SAVES = 32, 200  # one sample in CHECK_EVERY is kept out of training
WARM_UP, UNROLL_FROM = 0.02, 0.85  # shares of the time
TEACHER_TEMPERATURE = 0.7  # drafts are greedy, so the best token matters most


@dataclass(frozen=True)
class Recipe:
    learning_rate: float
    weight_decay: float
    state_weight: float  # of the distance to the target's final state, beside the KL divergence
    dropout: float


# Text is scarce, and with less decay or dropout the drafter learns it by heart.
FROM_SCRATCH = Recipe(learning_rate=1e-3, weight_decay=1.0, state_weight=3, dropout=0.3)
LORA = Recipe(learning_rate=3e-3, weight_decay=0.01, state_weight=0, dropout=0)
WITHOUT_ACTIVATIONS = 0.03  # of the samples, so that mtp_activation_threshold=None still drafts


class Distillation:
    """A new drafter is trained on states of unit size; `finish` folds the scales into its weights."""

    def __init__(
        self, model: Eagle, recipe: Recipe, work: Work, tables: dict[str, gguf_facts.Tensor]
    ) -> None:
        """`tables` has the embeddings and the head that the drafter will run with, and any d2t."""
        self.device = torch.device(
            "cuda"
            if torch.cuda.is_available()
            else "mps"
            if torch.backends.mps.is_available()
            else "cpu"
        )
        self.model, self._recipe, self._work = model.to(self.device), recipe, work
        self._embeddings = table(tables["embeddings"])
        self._head = (
            self._embeddings if tables["head"] == tables["embeddings"] else table(tables["head"])
        )
        self._row_of_token = torch.arange(len(self._embeddings))
        if "d2t" in tables:
            self._row_of_token[:] = -1
            self._row_of_token[tensor_data.values(tables["d2t"]).ravel()] = torch.arange(
                len(self._head)
            )
        self._anchors: list[copying.Anchor] = []
        self._survey([work.read(number) for number in range(min(N_SURVEYED, len(work.samples)))])

    def build_in_copying(self) -> None:
        inputs = torch.from_numpy(self._work.read(0).layer_inputs[2:]).to(self.device)
        self._anchors = copying.build_in(
            self.model,
            self._embeddings,
            self._head,
            inputs / self._input_scale,
            self._input_scale,
            self._output_scale,
        )

    def _survey(self, samples: list[Sample]) -> None:
        def typical_size(name: str) -> Tensor:  # the first position's states are huge
            squares = [
                np.square(getattr(sample, name)[2:], dtype=np.float32).mean(0) for sample in samples
            ]
            return torch.from_numpy(np.sqrt(np.median(squares, axis=0)) + 1e-6).to(self.device)

        rows = self._row_of_token[
            np.concatenate([sample.top_tokens[:, :4].ravel() for sample in samples])
        ]
        counts = torch.bincount(rows[rows >= 0], minlength=len(self._head))
        self._common_rows = counts.topk(min(N_COMMON_ROWS, len(counts))).indices
        self._input_scale = self._output_scale = torch.ones(1, device=self.device)
        if self._recipe.state_weight:
            self._input_scale, self._state_scale = (
                typical_size("layer_inputs"),
                typical_size("final_states"),
            )
            first = samples[0]  # some architectures scale the head's product
            products = torch.einsum(
                "tkw,tw->tk",
                self._head[first.top_tokens].float(),
                torch.from_numpy(first.final_states).float(),
            )
            self._output_scale = self._state_scale * float(
                (products * torch.from_numpy(first.top_logits)).sum() / products.square().sum()
            )

    def _judge(self, sample: Sample, depth: int, *, training: bool) -> tuple[Tensor, Tensor]:
        """The summed loss, and whether each first token of a draft is right."""
        inputs = (
            torch.from_numpy(sample.layer_inputs[:-1]).to(self.device).float() / self._input_scale
        )
        if training and self._recipe.dropout:
            inputs = functional.dropout(inputs, self._recipe.dropout) * (
                random.random() > WITHOUT_ACTIVATIONS
            )
        outputs = self.model(
            self._embeddings[sample.tokens[1:]].to(self.device).float(), inputs, depth
        )

        first = max(depth, int(sample.first_taught))
        top_rows = self._row_of_token[sample.top_tokens[first:]]
        wanted = (torch.from_numpy(sample.top_logits[first:]) / TEACHER_TEMPERATURE).softmax(-1) * (
            top_rows >= 0
        )
        # The whole head would cost more than the drafter itself.
        rows, places = torch.unique(
            torch.cat([top_rows.clamp(min=0).flatten(), self._common_rows]), return_inverse=True
        )
        places, wanted = (
            places[: top_rows.numel()].view_as(top_rows).to(self.device),
            wanted.to(self.device),
        )
        head = self._head[rows].to(self.device).float()
        losses, guesses = [], []
        for output in (each[first - 1 :] for each in outputs):
            logits = (output * self._output_scale) @ head.T
            loss = -(
                wanted * (logits / TEACHER_TEMPERATURE).log_softmax(-1).gather(1, places)
            ).sum()
            if self._recipe.state_weight:
                states = (
                    torch.from_numpy(sample.final_states[first:]).to(self.device)
                    / self._state_scale
                )
                loss = loss + self._recipe.state_weight * (output - states).square().mean(-1).sum()
            losses.append(loss)
            guesses.append(logits.argmax(-1))
        return losses[0] + sum(losses[1:]) / 2, guesses[0] == places[:, 0]

    def _shuffled(self) -> Iterator[Sample]:
        numbers = [
            number for number in range(len(self._work.samples)) if (number + 1) % CHECK_EVERY
        ]
        while True:
            yield from map(self._work.read, random.sample(numbers, len(numbers)))

    def run(self, seconds: float) -> None:
        work, recipe = self._work, self._recipe
        trained = [weights for weights in self.model.parameters() if weights.requires_grad]
        groups: list[dict[str, Any]] = [
            {"params": [w for w in trained if w.dim() == 2]},
            {"params": [w for w in trained if w.dim() == 1], "weight_decay": 0},
        ]
        optimiser = torch.optim.AdamW(
            groups, betas=(0.9, 0.98), weight_decay=recipe.weight_decay, fused=True
        )
        if (checkpoint := work.folder / "checkpoint.pt").exists():
            weights, moments, *starts = torch.load(checkpoint, self.device, weights_only=True)
            for anchor, start in zip(self._anchors, starts, strict=True):
                anchor.start.copy_(start)
            self.model.load_state_dict(weights)
            optimiser.load_state_dict(moments)

        def save() -> None:
            with replacing(checkpoint, PRIVATE) as temporary:
                starts = (anchor.start for anchor in self._anchors)
                torch.save([self.model.state_dict(), optimiser.state_dict(), *starts], temporary)
            work.save()

        samples, unseen = (
            self._shuffled(),
            itertools.cycle(range(CHECK_EVERY - 1, len(work.samples), CHECK_EVERY)),
        )
        lately: collections.deque[bool] = collections.deque(maxlen=4096)
        try:
            for step, gone in enumerate(work.steps("training", seconds), 1):
                for group in optimiser.param_groups:
                    group["lr"] = recipe.learning_rate * min(gone / WARM_UP, 1 - gone)
                n_tokens = 0
                while n_tokens < TOKENS_PER_STEP:
                    loss, right = self._judge(
                        next(samples), 1 + (gone > UNROLL_FROM), training=True
                    )
                    torch.autograd.backward(loss / TOKENS_PER_STEP)
                    n_tokens += len(right)
                torch.nn.utils.clip_grad_norm_(trained, 1.0)
                optimiser.step()
                optimiser.zero_grad()
                for anchor in self._anchors:
                    anchor.hold()
                if step % 4 == 0 and (number := next(unseen, None)) is not None:
                    with torch.no_grad():
                        lately.extend(self._judge(work.read(number), 1, training=False)[1].tolist())
                    work.status = f"step {step:,}, {np.mean(lately):.1%} right on unseen text"
                if step % STEPS_BETWEEN_SAVES == 0:
                    save()
        finally:
            save()

    def finish(self) -> Eagle:
        with torch.no_grad():
            self.model.weights["fc"].div_(self._input_scale)
            self.model.weights["output_norm"].mul_(self._output_scale)
        return self.model
