"""Where a model's experts go: the user's arguments, checked."""

from __future__ import annotations

import math
import numbers
import os
from collections.abc import Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Literal, cast

from llamahybrid._files import StrPath

DEFAULT_UPLOAD_MIB = 16
MAX_MIB = 1 << 30
MAX_LAYERS = 1024


def check_number(
    name: str, value: object, most: float, *, least: int = 0, whole: bool = False
) -> None:
    if value is None:
        return
    kind = numbers.Integral if whole else numbers.Real
    if isinstance(value, bool) or not isinstance(value, kind):
        raise TypeError(f"{name} must be a {'whole ' if whole else ''}number, not {value!r}")
    if not least <= cast(float, value) <= most:
        limits = f"{least} or more" if most == math.inf else f"from {least} to {most}"
        raise ValueError(f"{name} must be {limits}, not {value}")


@dataclass(frozen=True)
class Placement:
    n_cpu_moe: int | None = None
    moe_cache_mib: float | None = None
    moe_cache_hybrid: bool | None = None
    moe_cache_upload_mib: float | None = None
    moe_cache_cpu_share: float | None = None
    moe_cache_profile: StrPath | Literal[False] | None = None
    rpc_servers: str | None = None

    def __post_init__(self) -> None:
        check_number("n_cpu_moe", self.n_cpu_moe, math.inf, whole=True)
        check_number("moe_cache_mib", self.moe_cache_mib, MAX_MIB)
        check_number("moe_cache_upload_mib", self.moe_cache_upload_mib, MAX_MIB)
        check_number("moe_cache_cpu_share", self.moe_cache_cpu_share, 1)
        if self.moe_cache_profile and not isinstance(self.moe_cache_profile, str | os.PathLike):
            raise TypeError(
                f"moe_cache_profile must be a name or a path, not {self.moe_cache_profile!r}"
            )
        if "\0" in str(self.moe_cache_profile):
            raise ValueError("moe_cache_profile holds a NUL character")
        if self.moe_cache_hybrid not in (None, True, False):
            raise TypeError(
                f"moe_cache_hybrid must be True or False, not {self.moe_cache_hybrid!r}"
            )
        if not isinstance(self.rpc_servers, str | None):
            raise TypeError(f'rpc_servers must be "host:port,...", not {self.rpc_servers!r}')

        if self.moe_cache_hybrid and self.moe_cache_cpu_share:
            raise ValueError("moe_cache_hybrid and moe_cache_cpu_share are different modes")
        for name in ("moe_cache_hybrid", "moe_cache_cpu_share", "moe_cache_profile"):
            if getattr(self, name) and self.moe_cache_mib == 0:
                raise ValueError(f"{name} needs a cache, and moe_cache_mib is 0")
        other_mode = not self.moe_cache_hybrid and (
            self.moe_cache_hybrid,
            self.moe_cache_cpu_share,
        ) != (None, None)
        if other_mode and self.tunes_hybrid:
            raise ValueError("moe_cache_profile and moe_cache_upload_mib need the hybrid cache")

    @classmethod
    def of(cls, arguments: Mapping[str, Any]) -> Placement:
        return cls(**{field.name: arguments.get(field.name) for field in fields(cls)})

    @property
    def cache_bytes(self) -> int:
        return math.ceil((self.moe_cache_mib or 0) * 2**20)

    @property
    def hybrid(self) -> bool:
        if self.moe_cache_hybrid is None:
            return self.cache_bytes > 0 and self.moe_cache_cpu_share is None
        return bool(self.moe_cache_hybrid)

    @property
    def upload_mib(self) -> float:
        given = self.moe_cache_upload_mib
        return DEFAULT_UPLOAD_MIB if given is None else float(given)

    @property
    def profile_path(self) -> Path | None:
        return Path(self.moe_cache_profile).expanduser() if self.moe_cache_profile else None

    @property
    def tunes_hybrid(self) -> bool:
        return bool(self.moe_cache_profile) or self.moe_cache_upload_mib is not None

    @property
    def wants_cache(self) -> bool:
        return bool(self.cache_bytes or self.moe_cache_hybrid or self.moe_cache_cpu_share)

    @property
    def host_tensor_pattern(self) -> str | None:
        """Matches the expert tensors that stay in host memory."""
        if not (n_layers := self.n_cpu_moe):
            return None
        layers = r"\d+" if n_layers >= MAX_LAYERS else "|".join(map(str, range(n_layers)))
        return rf"blk\.({layers})\.ffn_(up|down|gate|gate_up)_(ch)?exps"
