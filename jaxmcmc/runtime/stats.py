"""A `StepInfo` as the rows of one array, and those rows as `result.stats`."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jaxmcmc.protocols import StepInfo, Transition
from jaxmcmc.trees import PyTree

LATEST = ("energy", "step_size")  # a thinned draw takes these from its last transition, and averages the rest
COUNTED = ("n_steps", "round_trips")  # and sums these
DIVERGENT_ROW, GRADIENT_ROW = "_divergent", "_gradient_count"


def flatten_info(info: StepInfo) -> dict[str, Any]:
    """A block's own row is named `stat:block`."""
    rows = {"acceptance_rate": info.acceptance_rate}
    rows |= {f"acceptance_rate:{name}": rate for name, rate in (info.by_block or {}).items()}
    if info.is_divergent is not None:
        rows |= dict.fromkeys(("diverging", DIVERGENT_ROW), info.is_divergent)
    if info.gradient_count is not None:
        rows[GRADIENT_ROW] = info.gradient_count
    return rows | (info.extras or {})


def list_row_names(transition: Transition) -> tuple[list[str], list[str]]:
    """The averaged rows, and the latest ones."""
    names = flatten_info(transition.info_template)
    return [n for n in names if not n.startswith(LATEST)], [n for n in names if n.startswith(LATEST)]


@dataclass(frozen=True)
class Stats:
    names: list[str]
    has_logdensity: bool

    @classmethod
    def from_transition(cls, transition: Transition, has_logdensity: bool) -> Stats:
        averaged, latest = list_row_names(transition)
        return cls(averaged + latest, has_logdensity)

    def find_row(self, name: str) -> int | None:
        return self.names.index(name) if name in self.names else None

    def name_rows(self, rows: Iterable[PyTree], logdensity: PyTree) -> dict[str, PyTree]:
        """The rows that users see."""
        named = {n.replace(":", "_", 1): row for n, row in zip(self.names, rows, strict=True) if n[0] != "_"}
        return named | ({"lp": logdensity} if self.has_logdensity else {})

    def convert_for_storage(
        self, rows: Iterable[np.ndarray], logdensity: np.ndarray, thin: int
    ) -> dict[str, Any]:
        """A stored draw says whether any of its transitions diverged, and sums the counts."""
        stats = self.name_rows(rows, logdensity)
        if "diverging" in stats:
            stats["diverging"] = stats["diverging"] > 0
        return stats | {name: np.rint(stats[name] * thin).astype(int) for name in COUNTED if name in stats}

    def describe_draw(self) -> dict[str, np.ndarray]:
        number = np.zeros((), jax.dtypes.canonicalize_dtype(float))
        return self.convert_for_storage([number] * len(self.names), number, 1)

    def get_block_info(self, rows: np.ndarray, block: str) -> StepInfo:
        """From an array (step, row, chain). Divergences and gradients are those of the whole sweep."""
        parts = (name.partition(":") for name in self.names)
        own = {stat: rows[:, index] for index, (stat, _, owner) in enumerate(parts) if owner == block}
        pooled = (
            None if (row := self.find_row(name)) is None else rows[:, row]
            for name in (DIVERGENT_ROW, GRADIENT_ROW)
        )
        return StepInfo(own["acceptance_rate"], *pooled, extras=own)  # type: ignore[misc]
