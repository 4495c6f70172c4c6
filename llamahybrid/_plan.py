"""What a model was loaded with, and why."""

from __future__ import annotations

from dataclasses import dataclass

from llamahybrid._drafting.features import Feature


@dataclass(frozen=True, repr=False)
class Plan:
    drafter: str | None
    features: dict[str, Feature]

    def __repr__(self) -> str:
        rows = {"drafter": self.drafter or "none", **self.features}
        return "\n".join(f"{name:20}{value}" for name, value in rows.items())
