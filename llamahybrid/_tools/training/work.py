"""A run's folder: the samples that it has written and the time that it has used. It allows resuming."""

from __future__ import annotations

import dataclasses
import json
import shutil
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt
from rich.progress import BarColumn, Progress, TextColumn

from llamahybrid._formats.files import PRIVATE, replacing
from llamahybrid._formats.permissions import create_private_folder
from llamahybrid._tools.terminal import TextConsole

LONGEST_USUAL_STEP = 5.0  # seconds
console = TextConsole(stderr=True, soft_wrap=True)
clock = time.monotonic


@dataclass(frozen=True)
class Sample:
    """One text, and what the model made of each of its positions."""

    tokens: npt.NDArray[np.int32]
    first_taught: npt.NDArray[np.int32]  # a scalar: before it, the text is only context
    layer_inputs: npt.NDArray[np.float16]  # side by side
    final_states: npt.NDArray[np.float16]  # what the head takes
    top_tokens: npt.NDArray[np.int32]  # best first
    top_logits: npt.NDArray[np.float32]


class Work:
    def __init__(self, folder: Path, job: dict[str, Any]) -> None:
        self.folder, self._record = folder, folder / "run.json"
        self._state: dict[str, Any] = {"job": job, "seconds": {}}
        if folder.exists() and any(folder.iterdir()):
            found = json.loads(self._record.read_text()) if self._record.exists() else {}
            if found.get("job") != job:
                raise ValueError(
                    f"{folder} is from a run with another model or text: delete it, or choose another output"
                )
            self._state = found
            console.print(f"Resuming from {folder}")
        create_private_folder(folder)
        self.save()
        self.samples = sorted(folder.glob("*.npz"))
        self.status = ""

    def save(self) -> None:
        with replacing(self._record, PRIVATE) as temporary:
            temporary.write_text(json.dumps(self._state))

    def remove(self) -> None:
        shutil.rmtree(self.folder)

    def add(self, sample: Sample) -> None:
        path = self.folder / f"{len(self.samples):07}.npz"
        with replacing(path, PRIVATE) as temporary, temporary.open("wb") as file:
            np.savez(
                file,
                **{field.name: getattr(sample, field.name) for field in dataclasses.fields(sample)},
            )
        self.samples.append(path)

    def read(self, number: int) -> Sample:
        with np.load(self.samples[number]) as arrays:
            return Sample(**arrays)

    def note(self, message: str) -> None:
        console.print(message)

    def spent(self, phase: str) -> float:
        return float(self._state["seconds"].get(phase, 0))

    def steps(
        self, phase: str, seconds: float, stop_early: Callable[[], bool] = bool
    ) -> Iterator[float]:
        """Yields the share of the phase's time that is gone, until all is. `save` keeps the count."""
        longest, last, tenths = None, clock(), -1
        columns = TextColumn(phase), BarColumn(20), TextColumn("{task.description}", markup=False)
        with Progress(*columns, console=console, disable=not console.is_terminal) as progress:
            bar = progress.add_task("", total=seconds)
            while (spent := self.spent(phase)) < seconds and not stop_early():
                text = "{}:{:02} left, {}".format(
                    *divmod(round(seconds - spent), 60), self.status or "starting"
                )
                progress.update(bar, completed=spent, description=text)
                if not console.is_terminal and tenths < (tenths := int(10 * spent / seconds)):
                    console.print(f"{phase}: {text}")
                yield spent / seconds
                taken, last = -last + (now := clock()), now
                # A machine that has slept has not trained.
                taken = min(taken, 3 * (longest or taken) + LONGEST_USUAL_STEP)
                longest = max(longest or 0, taken)
                self._state["seconds"][phase] = spent + taken
        self.status = ""
