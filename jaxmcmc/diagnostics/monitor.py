"""What the convergence checks see of a run, whatever the user stores. Its size is bounded."""

from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jaxmcmc.diagnostics.estimates import BETWEEN_CHAIN_MCSE_CHAINS, compute_estimates
from jaxmcmc.diagnostics.moments import RunningMoments
from jaxmcmc.trees import PyTree

MANY_CHAINS = 64  # enough to check convergence by comparing chains, however short they are
MAX_MONITORED_CELLS = 2**18  # chains times quantities: 8 MiB of power sums
MIN_MONITORED_CHAINS, MAX_MONITORED_CHAINS = 256, 8192  # their ESS has an error of 9% and of 2%
TRACE_DRAWS = 8192  # over all chains; ArviZ ranks them in a millisecond
MAX_TRACED_QUANTITIES = 2048


@jax.tree_util.register_dataclass
@dataclass
class Monitor:
    """Quantity 0 is the log density, and the others are the monitored entries."""

    chains: np.ndarray  # the indices of the monitored chains
    moments: RunningMoments  # of the quantities, in those chains
    stats: RunningMoments  # of each stat and then the log density, in all chains
    divergence_sums: np.ndarray  # (quantity, monitored chain): a count, then the entries' sums
    trace_buffer: np.ndarray | None  # (draw, quantity, chain)
    trace_stride: int = 1

    @classmethod
    def create(cls, entry_count: int, num_chains: int, stat_count: int) -> Monitor:
        quantity_count, chains = entry_count + 1, np.arange(num_chains)
        count = np.clip(MAX_MONITORED_CELLS // quantity_count, MIN_MONITORED_CHAINS, MAX_MONITORED_CHAINS)
        if count < num_chains:  # at random, since users lay out their starts in patterns
            chains = np.sort(np.random.default_rng(0).choice(num_chains, count, replace=False))
        has_trace = num_chains < MANY_CHAINS and quantity_count <= MAX_TRACED_QUANTITIES
        return cls(
            chains,
            RunningMoments.create(quantity_count, len(chains), power_count=4),
            RunningMoments.create(stat_count + 1, num_chains, power_count=1),
            np.zeros((quantity_count, len(chains))),
            np.zeros((TRACE_DRAWS // num_chains, quantity_count, num_chains)) if has_trace else None,
        )

    @property
    def num_chains(self) -> int:
        return len(self.stats.counts)

    @property
    def num_draws(self) -> int:
        return int(self.stats.counts.min())

    @property
    def trace(self) -> np.ndarray | None:
        """Evenly spaced draws (draw, quantity, chain), which ArviZ's diagnostics of a few chains need."""
        buffer = self.trace_buffer
        return None if buffer is None else buffer[: -(-self.num_draws // self.trace_stride)]

    def reserve(self, num_draws: int) -> None:
        """Make capacity for `num_draws` in all, by dropping every other draw of the trace."""
        capacity = TRACE_DRAWS // self.num_chains
        while (trace := self.trace) is not None and num_draws > self.trace_stride * capacity:
            trace[: (len(trace) + 1) // 2] = trace[::2]
            self.trace_stride *= 2

    def add_draws(
        self,
        chains: slice,
        count: int,
        logdensity: Any,
        position: PyTree,
        origin: np.ndarray,
        sums: np.ndarray,
    ) -> None:
        """Add the power sums of some chains' next draws. Only a trace reads the draws themselves."""
        previous_count, stat_count = int(self.stats.counts[chains.start]), len(self.stats.origin) - 1
        self.stats.add_draws(chains, count, origin[: stat_count + 1], sums[:1, : stat_count + 1])
        monitored, columns = self._locate_chains(chains)
        if monitored.stop > monitored.start:
            self.moments.add_draws(
                monitored, count, origin[stat_count:, columns], sums[:, stat_count:, columns]
            )

        stride = self.trace_stride
        if self.trace_buffer is not None and (skip := -previous_count % stride) < count:
            rows = stack_quantities(*jax.tree.map(lambda x: x[skip::stride], (logdensity, position)))
            first = (previous_count + skip) // stride
            self.trace_buffer[first : first + len(rows), :, chains] = rows

    def add_divergences(self, chains: slice, is_divergent: np.ndarray, position: PyTree) -> None:
        """`is_divergent` is shaped (draw, chain)."""
        monitored, columns = self._locate_chains(chains)
        draws, offsets = np.nonzero(is_divergent[:, columns])
        if len(draws):
            indices = np.arange(is_divergent.shape[1])[columns][offsets]
            values = [leaf[draws, ..., indices].reshape(len(draws), -1) for leaf in jax.tree.leaves(position)]
            np.add.at(
                self.divergence_sums.T,
                monitored.start + offsets,
                np.hstack([np.ones((len(draws), 1)), *values]),
            )

    def matches_reported_ess(self, ample_ess: float) -> bool:
        """Whether the stored draws would give each entry the ESS seen here, or else at least `ample_ess`."""
        if len(self.chains) < self.num_chains or self.num_chains < MANY_CHAINS:
            return False
        estimates = compute_estimates(self.moments.compute_batches())
        return self.num_chains >= BETWEEN_CHAIN_MCSE_CHAINS or bool(
            (estimates.is_short | (estimates.ess >= ample_ess))[1:].all()
        )

    def compute_min_ess(self) -> float:
        """Over the entries that vary, and their squares."""
        min_ess = np.inf
        for batches in self.moments.compute_batches(), self.moments.compute_square_batches():
            varying = 1 + np.flatnonzero(batches.variance[1:] > 0)
            min_ess = np.min(compute_estimates(batches.select(varying)).ess, initial=min_ess)
        return float(min_ess) * self.num_chains / len(self.chains)

    def _locate_chains(self, chains: slice) -> tuple[slice, slice | np.ndarray]:
        """The monitored ones among `chains`: their range in `self.chains`, and their offsets in `chains`."""
        if len(self.chains) == self.num_chains:
            return chains, slice(None)
        monitored = slice(*np.searchsorted(self.chains, [chains.start, chains.stop]))
        return monitored, self.chains[monitored] - chains.start


def stack_quantities(logdensity: np.ndarray, position: PyTree) -> np.ndarray:
    """(draw, quantity, chain), from a log density (draw, chain) and leaves (draw, ..., chain)."""
    draws, chains = logdensity.shape
    leaves = [logdensity, *jax.tree.leaves(position)]
    return np.concatenate([leaf.reshape(draws, -1, chains) for leaf in leaves], axis=1, dtype=np.float64)
