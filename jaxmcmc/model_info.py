"""The metadata that a built-in model or a bridge passes to the runtime with its density."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np

from jaxmcmc.trees import PyTree


class Group(NamedTuple):
    """One of ArviZ's groups, such as the log likelihood, that a model can compute from a result."""

    compute: Callable[[Any], PyTree]
    entries_per_draw: int


class Accumulator(Protocol):
    """Running sums over kept values that are too large to store. It is a pytree, which is checkpointed."""

    def select_stored(self, kept: PyTree) -> PyTree:
        """The part of `kept` that is stored as draws."""

    def add_draws(self, chains: slice, kept: PyTree) -> None:
        """Leaves are (draw, ..., chain). Threads call it concurrently, for different chains."""


@dataclass(frozen=True)
class ModelInfo:
    labels: Mapping[str, Sequence[str]] = field(default_factory=dict)  # of monitored entries, for messages
    coords: Mapping[str, Sequence[Any]] = field(default_factory=dict)  # of the draws, as in ArviZ
    dims: Mapping[str, Sequence[str]] = field(default_factory=dict)
    build_groups: Callable[[Any], Mapping[str, Group]] | None = None  # of a result with draws
    inputs: PyTree = None  # data that the density closes over, by name, for the search for NaN
    monitor: Callable[..., PyTree] | None = None  # replaces the position in the convergence checks
    # For a density that applies its own transforms: each monitored leaf's (lower, upper), or None.
    bounds: Sequence[tuple[Any, Any] | None] | None = None
    check_starts: Callable[[PyTree], None] | None = None  # called if no start has a finite density
    recover_position: Callable[..., PyTree] | None = None  # `f(key, draw)`, the inverse of a bridge's `keep`
    stores_monitored: bool = False  # whether the draws are a dict that includes `monitor`'s
    views_take_data: bool = False  # whether `keep` and `monitor` take the data after the position
    kept_must_mix: bool = True  # whether target_ess also applies to what is stored
    keeps_position: bool = False  # `keep` only adds constants to it
    min_chains: int = 1  # by default; for sweeps that vectorise over chains and nothing else
    max_steps: int | None = None  # a lower cap on automatic warm-up, and again on automatic draws
    search_start: np.ndarray | None = None  # of the search chains, for a kernel that does not disperse them
    accumulator: Accumulator | None = None
    # Parameters that `keep` takes last. At the end of warm-up, `fit_keep_params` replaces them, given the
    # positions (chain, ...) and log densities of some chains.
    keep_params: PyTree = None
    fit_keep_params: Callable[[PyTree, np.ndarray], PyTree] | None = None


def compute_max_sweeps(size: int) -> int:
    """A cap for sweeps of about `size` tokens, so that a run that cannot converge ends in minutes."""
    return int(np.clip(2**23 // size, 2**10, 2**16))
