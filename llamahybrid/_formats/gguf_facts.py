"""Facts from a GGUF's header, without reading weights. `gguf.GGUFReader` takes seconds for this."""

from __future__ import annotations

import functools
import hashlib
import itertools
import math
import mmap
import re
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from llamahybrid._formats.files import StrPath

SCALARS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
STRING, ARRAY = 8, 9
LONGEST_ARRAY_KEPT = 1024  # vocabularies are skipped
DAMAGE = (KeyError, OverflowError, TypeError, ZeroDivisionError)  # what parsing it raises
REPOSITORY = re.compile(r"\w[\w.-]*/[\w.-]+(:[\w.-]+)?(?<!\.gguf)", re.IGNORECASE)
SHARD = re.compile(r"-(\d{5})-of-(\d{5})\.gguf$")
EXPERTS = re.compile(r"blk\.(\d+)\.ffn_(up|down|gate|gate_up)_(ch)?exps")
LARGEST_TABLE_READ_WHOLE = 4 << 30  # llama.cpp's, for a dense model


@dataclass(frozen=True)
class Tensor:
    shape: tuple[int, ...]  # slowest first, as NumPy has it
    kind: int  # a ggml_type
    path: Path
    offset: int
    size: int  # with the padding after it

    def fingerprint(self) -> str:
        """Of its shape, its type and some of its values."""
        with self.path.open("rb") as file:
            file.seek(self.offset)
            sample = file.read(min(math.prod(self.shape) // 8, self.size, 1 << 16))
        return hashlib.sha256(repr((self.shape, self.kind)).encode() + sample).hexdigest()[:16]


class Table(NamedTuple):
    """Embeddings that stay in the file, such as those of Qwen4's n-grams."""

    size: int = 0
    rows_per_token: int = 0


@dataclass(frozen=True)
class ModelFacts:
    metadata: dict[str, Any]  # a long array is a range of its length
    tensors: dict[str, Tensor]

    @property
    def architecture(self) -> str:
        return str(self.metadata.get("general.architecture"))

    def number(self, key: str) -> int:
        """One of the architecture's own keys: its largest value, or 0 if it is absent."""
        value = self.metadata.get(f"{self.architecture}.{key}", 0)
        return int(max(value, default=0) if isinstance(value, list) else value)

    @property
    def n_layer(self) -> int:
        """Without MTP blocks."""
        return self.number("block_count") - self.number("nextn_predict_layers")

    @property
    def n_vocab(self) -> int:
        return len(self.metadata.get("tokenizer.ggml.tokens", ())) or self.number("vocab_size")

    @property
    def width(self) -> int:
        return self.number("embedding_length")

    @property
    def head(self) -> Tensor | None:
        return self.tensors.get("output.weight") or self.tensors.get("token_embd.weight")

    @property
    def has_mtp(self) -> bool:
        return f"blk.{self.n_layer}.nextn.eh_proj.weight" in self.tensors

    @property
    def recurrent(self) -> bool:
        return any(
            part in key for key in self.metadata for part in (".ssm.", ".shortconv.", ".wkv.")
        )

    @property
    def kv_widths(self) -> tuple[int, int] | None:
        """Of a token's keys and its values, if every layer has the same."""
        n_heads = self.metadata.get(f"{self.architecture}.attention.head_count_kv") or self.number(
            "attention.head_count"
        )
        if isinstance(n_heads, list) or self.number("attention.kv_lora_rank") or not n_heads:
            return None
        usual = self.width // self.number("attention.head_count")
        key, value = (
            n_heads * (self.number(f"attention.{part}_length") or usual)
            for part in ("key", "value")
        )
        return key, value

    @functools.cached_property
    def expert_bytes(self) -> list[int]:
        """By layer."""
        sizes = [0] * self.n_layer
        for name, tensor in self.tensors.items():
            if (match := EXPERTS.match(name)) and int(match[1]) < self.n_layer:
                sizes[int(match[1])] += tensor.size
        return sizes

    @functools.cached_property
    def expert_types(self) -> dict[int, int]:
        """The experts' bytes of each type."""
        sizes: dict[int, int] = {}
        for name, tensor in self.tensors.items():
            if EXPERTS.match(name):
                sizes[tensor.kind] = sizes.get(tensor.kind, 0) + tensor.size
        return sizes

    @property
    def used_share(self) -> float:
        """Of a layer's experts, by one token."""
        return self.number("expert_used_count") / max(1, self.number("expert_count"))

    @property
    def table(self) -> Table:
        """See csrc/memory/lazy_tensors.hpp."""
        found = self.tensors.get("per_layer_token_embd.weight")
        if not found or not (any(self.expert_bytes) or found.size > LARGEST_TABLE_READ_WHOLE):
            return Table()
        n_heads = (self.number("ple.ngram_size") - 1) * self.number("ple.heads_per_ngram")
        n_layers = len(self.metadata.get(f"{self.architecture}.ple.layers", ()))
        return Table(found.size, max(1, n_heads * n_layers))

    @functools.cached_property
    def _block_sizes(self) -> list[int]:
        blocks = tuple(f"blk.{layer}." for layer in range(self.n_layer))
        return [tensor.size for name, tensor in self.tensors.items() if name.startswith(blocks)]

    @property
    def n_block_tensors(self) -> int:
        return len(self._block_sizes)

    @functools.cached_property
    def dense_bytes(self) -> int:
        """The weights that every token reads."""
        return (
            sum(self._block_sizes) - sum(self.expert_bytes) + (self.head.size if self.head else 0)
        )

    @functools.cached_property
    def state_bytes(self) -> int:
        """Of all the recurrent layers."""
        n_recurrent = sum(name.endswith(".ssm_out.weight") for name in self.tensors)
        return 4 * n_recurrent * self.number("ssm.state_size") * self.number("ssm.inner_size")

    @property
    def identity(self) -> str:
        """Fit for a file name. A model's quantisations share it, as they route alike."""
        name = str(self.metadata.get("general.name") or self.architecture)
        shape = [
            self.architecture,
            self.number("block_count"),
            self.number("expert_count"),
            self.width,
            self.n_vocab,
        ]
        digest = hashlib.sha256(repr([name, *shape]).encode()).hexdigest()[:8]
        return "-".join([*re.findall(r"[a-z0-9]+", name.lower()[:48]), digest])

    def host_layers_for(self, gpu_bytes: float) -> int:
        """The least `n_cpu_moe` that leaves at most this much of the experts on the GPU."""
        return next(n for n in itertools.count() if sum(self.expert_bytes[n:]) <= gpu_bytes)


class _Header:
    def __init__(self, data: mmap.mmap | bytes) -> None:
        self.data, self.at = data, 0

    def take(self, layout: str) -> tuple[Any, ...]:
        values = struct.unpack_from(f"<{layout}", self.data, self.at)
        self.at += struct.calcsize(f"<{layout}")
        return values

    def value(self, kind: int) -> Any:
        if kind == STRING:
            return self.take(f"{self.take('Q')[0]}s")[0].decode(errors="replace")
        if kind != ARRAY:
            return self.take(SCALARS[kind])[0]
        kind, count = self.take("IQ")
        if count <= LONGEST_ARRAY_KEPT and kind != ARRAY:
            return [self.value(kind) for _ in range(count)]
        if kind == STRING:
            length_at, data, at = struct.Struct("<Q").unpack_from, self.data, self.at
            for _ in range(count):
                at += 8 + length_at(data, at)[0]
            self.at = at
        else:
            self.at += count * struct.calcsize(SCALARS[kind])
        return range(count)


def _read_file(path: Path) -> ModelFacts:
    if path.is_dir():
        raise ValueError(f"{path} is a folder, not a GGUF file")
    if not path.exists():
        on_hub = REPOSITORY.fullmatch(path.as_posix())
        advice = "; for a repository on the hub, use -hf or Llama.from_pretrained" if on_hub else ""
        raise ValueError(f"Model path does not exist: {path}{advice}")
    with path.open("rb") as file:
        if (magic := file.read(4)) != b"GGUF":
            found = f"it starts with {magic!r}" if magic else "it is empty"
            raise ValueError(f"{path} is not a GGUF file: {found}")
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            try:
                return _parse(_Header(data), path)
            except (struct.error, *DAMAGE):
                raise ValueError(f"{path} is truncated or damaged in its header") from None


def header_size(start: bytes, name: str) -> int | None:
    """Of the file that begins with these bytes; None if the header goes on beyond them."""
    try:
        if start[:4] == b"GGUF":
            _entries(header := _Header(start), name)
            return header.at
    except struct.error:
        return None
    except DAMAGE:
        pass
    raise ValueError(f"{name} is not a GGUF file, or is damaged in its header")


def _entries(header: _Header, path: StrPath) -> tuple[dict[str, Any], list[Any]]:
    """The metadata, and each tensor's offset, name, shape and type."""
    _, version, n_tensors, n_keys = header.take("4sIQQ")
    if version not in (2, 3):
        raise ValueError(f"{path} has GGUF version {version}, not 2 or 3")
    metadata = {header.value(STRING): header.value(*header.take("I")) for _ in range(n_keys)}
    entries = []
    for _ in range(n_tensors):
        name = header.value(STRING)
        *shape, kind, offset = header.take(f"{header.take('I')[0]}QIQ")
        entries.append((offset, name, tuple(reversed(shape)), kind))
    return metadata, sorted(entries)


def _parse(header: _Header, path: Path) -> ModelFacts:
    metadata, entries = _entries(header, path)
    start = header.at + -header.at % metadata.get("general.alignment", 32)
    ends = [*(entry[0] for entry in entries[1:]), len(header.data) - start]
    if entries and ends[-1] < entries[-1][0]:
        raise ValueError(f"{path} is truncated: its tensors are not within the file bounds")
    tensors = {
        name: Tensor(shape, kind, path, start + offset, end - offset)
        for (offset, name, shape, kind), end in zip(entries, ends, strict=False)
    }
    return ModelFacts(metadata, tensors)


def model_name(path: StrPath) -> str:
    return re.sub(r"(?i)\.gguf$", "", SHARD.sub("", Path(path).name))


def shard_names(name: str) -> list[str]:
    """All the files of the model that this file is part of."""
    if not (match := SHARD.search(name)):
        return [name]
    stem, count = name[: match.start()], match[2]
    return [f"{stem}-{number:05}-of-{count}.gguf" for number in range(1, int(count) + 1)]


def read_facts(path: StrPath) -> ModelFacts:
    """Raises ValueError, naming the file and its fault."""
    facts = _read_file(Path(path))
    if facts.metadata.get("split.count", 1) > 1:
        first, *others = map(Path, shard_names(str(path)))
        if facts.metadata.get("split.no"):
            raise ValueError(f"{path} is a later shard of a split model: give the first, {first}")
        for shard in others:
            if not shard.exists():
                raise ValueError(f"a shard of the model is missing: {shard}")
            facts.tensors.update(_read_file(shard).tensors)
    return facts
