"""Plans every quant of a repository from its headers, and recommends one."""

from __future__ import annotations

import dataclasses
import math
import os
import tempfile
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from gguf import GGMLQuantizationType

from llamahybrid._formats.gguf_facts import EXPERTS, ModelFacts, Tensor, shard_names
from llamahybrid._planning import costs, defaults
from llamahybrid._planning.machine import Machine
from llamahybrid._planning.plan import load_request, make_plan
from llamahybrid._settings.load import LoadSettings
from llamahybrid._store import hub
from llamahybrid._store.headers import Headers
from llamahybrid._store.repository import Repository

# For a weight: beyond Q4_K_M a model loses much speed for little quality, unless it all fits the GPU.
ENOUGH_BITS, ENOUGH_BITS_ON_GPU = 5.3, 9
# Every token reads the weights outside the experts, and Q8_0 is enough for them. An average would
# hide them: gpt-oss's "F16" has 16 bits there, and 5.3 in all, as its experts are MXFP4.
ENOUGH_DENSE_BITS = 10
SAMPLE_BYTES = 128 << 20


@dataclass(frozen=True)
class Quant:
    name: str
    file: str
    size_bytes: int
    bits: float = 0  # for a weight
    has_mtp: bool = False  # as a block of its own, or in a file beside it
    placement: str | None = None
    from_disk: bool = False
    disk_share: float = 0  # of a token's time
    decode_tps: float = 0
    problem: str | None = None
    dense_bits: float = 0  # for a weight outside the experts
    expert_type: str | None = None  # of most of their bytes, whatever the file's name says


def with_disk_of(repository: Repository, machine: Machine) -> Machine:
    """A stand-in's hole cannot be timed, so a sample is written where the model would go."""
    largest = max(_size(repository, model) for model in hub.models_among(repository.files()))
    if machine.given_disk_gbps or largest < machine.ram.available / 2:
        return machine
    with tempfile.TemporaryDirectory(dir=repository.destination()) as folder:
        with (sample := Path(folder, "sample")).open("wb") as file:
            file.write(os.urandom(SAMPLE_BYTES))
            os.fsync(file.fileno())
        return dataclasses.replace(machine, given_disk_gbps=machine.disk_gbps(sample))


def _size(repository: Repository, model: str) -> int:
    return sum(repository.files().get(shard, 0) for shard in shard_names(model))


def _bits(tensors: Collection[Tensor]) -> float:
    n_weights = sum(math.prod(tensor.shape) for tensor in tensors)
    return 8 * sum(tensor.size for tensor in tensors) / max(1, n_weights)


def _expert_type(facts: ModelFacts) -> str | None:
    sizes: Counter[int] = Counter()
    for name, tensor in facts.tensors.items():
        if EXPERTS.match(name):
            sizes[tensor.kind] += tensor.size
    names = {kind.value: kind.name for kind in GGMLQuantizationType}
    return next((names.get(kind, f"type {kind}") for kind, _ in sizes.most_common(1)), None)


def compare(
    repository: Repository,
    headers: Headers,
    given: LoadSettings,
    machine: Machine,
    announce: Callable[[str], object],
) -> list[Quant]:
    """Smallest first."""
    files, quants = repository.files(), []
    given = given.with_defaults(n_ubatch=defaults.USUAL_BATCH)  # which saves dry runs
    for model, name in hub.names_of(hub.models_among(files)).items():
        quant = Quant(name, model, _size(repository, model))
        announce(f"planning {quant.name}")
        try:
            request = load_request(os.fspath(headers.path_of(model)), given)
            tensors = request.facts.tensors
            quant = dataclasses.replace(
                quant,
                bits=_bits(tensors.values()),
                dense_bits=_bits([tensors[each] for each in tensors if not EXPERTS.match(each)]),
                expert_type=_expert_type(request.facts),
                has_mtp=request.facts.has_mtp or bool(hub.companion(model, hub.MTP, files)),
            )
            planned = make_plan(request, machine)
            if planned.choice.needs.host.weights > machine.ram.total:
                raise ValueError("it does not fit the RAM")
            quant = dataclasses.replace(
                quant,
                placement=planned.plan.placement,
                from_disk=bool(planned.choice.layout.ram_bytes),
                disk_share=planned.disk_seconds / planned.token_seconds,
                decode_tps=1 / planned.token_seconds,
            )
        except ValueError as error:
            quant = dataclasses.replace(quant, problem=str(error))
        quants.append(quant)
    return sorted(quants, key=lambda quant: quant.size_bytes)


def recommended(quants: Sequence[Quant]) -> Quant:
    """The largest that is worth its bits and waits little for the disk; failing that, the fastest."""
    if not (running := [quant for quant in quants if not quant.problem]):
        raise ValueError(f"none of the quants can run here; {quants[0].name}: {quants[0].problem}")
    good = [
        quant
        for quant in running
        if quant.disk_share < costs.SLOW_DISK_SHARE
        and quant.dense_bits <= ENOUGH_DENSE_BITS
        and quant.bits <= (ENOUGH_BITS_ON_GPU if quant.placement == costs.ALL_GPU else ENOUGH_BITS)
    ]
    return good[-1] if good else max(running, key=lambda quant: quant.decode_tps)
