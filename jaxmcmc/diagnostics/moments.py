"""Each chain's running moments, in float64 and in constant memory."""

from dataclasses import dataclass, field

import jax
import numpy as np

from jaxmcmc.diagnostics.estimates import Batches

CACHED_CELLS = 2**14  # entries times chains: 128 KiB of float64, within the L2 cache


@jax.tree_util.register_dataclass
@dataclass
class RunningMoments:
    """Sums of powers of each chain's distance from its first draw, so a large mean costs no digits.

    Worker threads add to it in place, each for its own chains. Batch means show changes over time.
    """

    counts: np.ndarray  # (chain,)
    origin: np.ndarray  # (entry, chain)
    sums: np.ndarray  # (power, entry, chain)
    batch_ends: list[int] = field(default_factory=list)  # in draws
    batch_sums: list[np.ndarray] = field(default_factory=list)  # the first two powers at each of those

    @classmethod
    def create(cls, entry_count: int, num_chains: int, power_count: int) -> RunningMoments:
        shape = entry_count, num_chains
        return cls(np.zeros(num_chains, np.int64), np.zeros(shape), np.zeros((power_count, *shape)))

    def add_draws(self, chains: slice, count: int, origin: np.ndarray, sums: np.ndarray) -> None:
        """Add `count` draws of some chains, given as sums of powers about their own `origin`."""
        if self.counts[chains.start] == 0:
            self.origin[:, chains] = origin
        for rows in _split_rows(origin):
            shift = origin[rows] - self.origin[rows, chains]
            self.sums[:, rows, chains] += _shift_sums(count, sums[:, rows], shift)
        self.counts[chains] += count

    def end_batch(self) -> None:
        self.batch_ends.append(int(self.counts[0]))
        self.batch_sums.append(self.sums[:2].copy())

    def merge_batch_pairs(self) -> None:
        self.batch_ends, self.batch_sums = self.batch_ends[1::2], self.batch_sums[1::2]

    @np.errstate(all="ignore")
    def compute_chain_means(self) -> np.ndarray:
        return self.origin + self.sums[0] / self.counts

    @np.errstate(all="ignore")
    def compute_variance(self) -> np.ndarray:
        return np.maximum(self._compute_central_sums(2)[1][1], 0) / np.float64(self.counts.sum() - 1)

    @np.errstate(all="ignore")
    def compute_batches(self) -> Batches:
        if not self.batch_ends or self.counts.min() < self.counts.max():  # never batched, or interrupted
            has_draws = self.counts > 0
            means = self.compute_chain_means()[None][..., has_draws]
            return Batches(means, self.counts[has_draws].mean()[None], self.compute_variance())
        lengths, sums = self._difference_batch_sums()
        return Batches(self.origin + sums[:, 0] / lengths[:, None, None], lengths, self.compute_variance())

    @np.errstate(all="ignore")
    def compute_square_batches(self) -> Batches:
        """The batches of (x - mean)², which needs four powers."""
        lengths, sums = self._difference_batch_sums()
        shift, central = self._compute_central_sums(4)
        means = (sums[:, 1] + 2 * shift * sums[:, 0]) / lengths[:, None, None] + shift**2
        second, fourth = central[[1, 3]] / self.counts.sum()
        # Fourth powers can leave float32's range. The normal distribution's value is then used.
        fourth = np.where(np.isfinite(fourth) & (second > 1e-17), fourth, 3 * second**2)
        variance = fourth - second**2
        # A fair coin's squares are constant, up to rounding.
        return Batches(means, lengths, np.where(variance > 1e-4 * second**2, variance, 0))

    def _difference_batch_sums(self) -> tuple[np.ndarray, np.ndarray]:
        """Draws after the last batch are a batch of their own, or join the last one if they are few."""
        ends, sums, count = self.batch_ends, self.batch_sums, int(self.counts[0])
        previous_end, last_end = [0, 0, *ends][-2:]
        if count > last_end:
            kept = len(ends) - (2 * (count - last_end) < last_end - previous_end)
            ends, sums = [*ends[:kept], count], [*sums[:kept], self.sums[:2]]
        differences = np.stack(sums)
        for batch in range(1, len(differences)):  # in place
            differences[batch] -= sums[batch - 1]
        return np.diff(ends, prepend=0), differences

    def _compute_central_sums(self, power_count: int) -> tuple[np.ndarray, np.ndarray]:
        # Measured from one chain's origin, a constant has a variance of exactly 0.
        shift = self.origin - self.origin[:, :1]
        shift -= (self.sums[0] + shift * self.counts).sum(axis=-1, keepdims=True) / self.counts.sum()
        central = np.empty((power_count, len(shift)))
        for rows in _split_rows(shift):
            central[:, rows] = _shift_sums(self.counts, self.sums[:power_count, rows], shift[rows]).sum(
                axis=-1
            )
        return shift, central


def _split_rows(cells: np.ndarray) -> list[slice]:
    """A few entries at a time, since allocating large temporaries costs more than the arithmetic."""
    size = max(1, CACHED_CELLS // cells.shape[-1])
    return [slice(first, first + size) for first in range(0, len(cells), size)]


def _shift_sums(count: int | np.ndarray, sums: np.ndarray, shift: np.ndarray) -> np.ndarray:
    """The sums of (d + shift)^k from those of d^k, by Pascal's triangle."""
    shifted, base = sums.astype(np.float64), shift * count
    for lowest in range(len(shifted)):
        for power in range(len(shifted) - 1, lowest - 1, -1):
            shifted[power] += shift * shifted[power - 1] if power else base
    return shifted
