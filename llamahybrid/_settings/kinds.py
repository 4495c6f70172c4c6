"""The kinds of value that a load setting takes: in Python, and as text on a command line."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection
from pathlib import PurePath
from typing import Any, NamedTuple

from gguf import GGMLQuantizationType as Type

from llamahybrid._settings.limits import check_number, checked_mapping, checked_path

KV_TYPES = {
    name: int(Type[name.upper()])
    for name in ("f32", "f16", "bf16", "q8_0", "q4_0", "q4_1", "iq4_nl", "q5_0", "q5_1")
} | {"f8_e4m3": 43}
NO_LIMIT = 1 << 30  # MiB
SWITCH_WORDS = (
    dict.fromkeys(["on", "enabled", "true", "1"], True)
    | dict.fromkeys(["off", "disabled", "false", "0"], False)
    | dict.fromkeys(["auto", "-1"])
)


class Kind(NamedTuple):
    placeholder: str
    check: Callable[[str, Any], Any]  # takes the setting's name too, and gives the value to keep
    parse: Callable[[str], Any] = str
    spell: Callable[[Any], str] = str


def _parse_real(text: str) -> float:
    return int(value) if (value := float(text)).is_integer() else value


def number(least: int, most: float = math.inf, *, whole: bool = True) -> Kind:
    def check(name: str, value: Any) -> Any:
        check_number(name, value, most, least=least, whole=whole)
        return value

    return Kind("N", check, int if whole else _parse_real, lambda value: str(_parse_real(value)))


def _parse_switch(text: str) -> bool | None:
    if text.lower() not in SWITCH_WORDS:
        raise ValueError(text)
    return SWITCH_WORDS[text.lower()]


def _strict_switch(name: str, value: Any) -> bool:
    if value not in (True, False):
        raise TypeError(f"{name} must be True or False, not {value!r}")
    return bool(value)


def _kv_type(name: str, value: Any) -> int:
    kind = KV_TYPES.get(value.lower()) if isinstance(value, str) else value
    if kind is None or kind not in KV_TYPES.values():
        known = ", ".join(f"{word} ({kind})" for word, kind in KV_TYPES.items())
        raise ValueError(f"{name} must be one of {known}, not {value!r}")
    return int(kind)


def _shares(name: str, shares: Any) -> list[float]:
    for share in shares if isinstance(shares, Collection) else [repr(shares)]:
        check_number(f"each share of {name}", share, 1e30)
    return list(shares)


def _profile(name: str, profile: Any) -> Any:
    if profile is False or (isinstance(profile, str) and profile.lower() == "none"):
        return False
    if not profile:
        return None
    text = checked_path(name, profile)
    return text if isinstance(profile, str) else PurePath(text)  # a path is never a name


def _servers(name: str, servers: Any) -> str | None:
    if not isinstance(servers, str):
        raise TypeError(f'{name} must be "host:port,...", not {servers!r}')
    return servers or None


_layers, _threads = number(-(1 << 31), (1 << 31) - 1), number(-1, 512)
LAYERS = _layers._replace(
    parse=lambda text: {"all": -1, "auto": None}[text] if text in ("all", "auto") else int(text),
    spell=lambda count: "all" if count < 0 else str(count),
)
MIB = number(0, NO_LIMIT, whole=False)
MIB_OR_NO_LIMIT = MIB._replace(
    check=lambda name, mib: NO_LIMIT if mib == -1 else MIB.check(name, mib),
    spell=lambda mib: MIB.spell(-1 if mib == NO_LIMIT else mib),
)
THREADS = _threads._replace(check=lambda name, count: max(0, _threads.check(name, count)) or None)
SWITCH = Kind(
    "on|off|auto", lambda _, on: bool(on), _parse_switch, lambda on: "on" if on else "off"
)
STRICT_SWITCH = SWITCH._replace(check=_strict_switch)
NUMA = Kind("N", lambda name, way: way if isinstance(way, bool) else number(0, 4).check(name, way))
KV_TYPE = Kind("TYPE", _kv_type, str, {kind: word for word, kind in KV_TYPES.items()}.__getitem__)
SHARES = Kind(
    "N,N,...",
    _shares,
    lambda text: [float(share) for share in text.replace("/", ",").split(",")],
    lambda shares: ",".join(map(str, shares)),
)
FILE = Kind("FILE", lambda name, path: checked_path(name, path) if path else None)
PROFILE = Kind("FILE|NAME|none", _profile, str, lambda profile: str(profile or "none"))
SERVERS = Kind("HOST:PORT,...", _servers)
MAPPING = Kind("", lambda name, mapping: checked_mapping(name, mapping or {}) or None)
ANYTHING = Kind("", lambda _, value: value)
