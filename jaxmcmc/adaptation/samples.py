"""Centred, robustly weighted samples from recent snapshots."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxmcmc.metric import Metric
from jaxmcmc.protocols import Snapshot

MAX_DISTANCE_RATIO = 3.0  # to the median distance; a farther point is weighted as if it were at this one
POWER_ITERATIONS = 6  # enough to find a direction that is 1.5 times as wide as the others
MAX_HISTORY_ELEMENTS = 2**23  # positions times entries: 32 MiB of float32


class CenteredSamples(NamedTuple):
    """Columns (entry, point). The points of one chain are adjacent."""

    offsets: np.ndarray
    gradients: Any  # or None

    @property
    def point_count(self) -> int:
        return self.offsets.shape[1]

    def select_fraction(self, start: float, stop: float) -> CenteredSamples:
        """The points between two fractions. Disjoint ranges therefore hold different chains."""
        columns = slice(int(start * self.point_count), int(stop * self.point_count))
        gradients = None if self.gradients is None else self.gradients[:, columns]
        return CenteredSamples(self.offsets[:, columns], gradients)


def count_history_points(size: int) -> int:
    """The most states, over all chains, that a metric for `size` coordinates is fitted to."""
    return min(max(MAX_HISTORY_ELEMENTS // max(size, 1), 256), max(1024, 32 * size))


def pool_snapshots(
    snapshots: Sequence[Snapshot], metric: Metric, max_points: int, search_count: int = 0
) -> CenteredSamples:
    """Distant points are downweighted. Position and gradient share a weight, which keeps their relation."""
    chain_count = min(max(1, max_points // len(snapshots)), len(snapshots[0].logdensity) - search_count)

    xp = snapshots[0].position.__array_namespace__()

    def stack_points(arrays: list[np.ndarray]) -> np.ndarray:
        stacked = xp.stack([array[..., :chain_count] for array in arrays], axis=-1, dtype=np.float64)
        return stacked.reshape(*stacked.shape[:-2], -1)

    sides = [stack_points([snapshot.position for snapshot in snapshots])]
    if snapshots[0].gradient is not None:
        sides.append(stack_points([snapshot.gradient for snapshot in snapshots]))
    logdensity = stack_points([snapshot.logdensity for snapshot in snapshots])
    sides = _select_columns(sides, xp.isfinite(logdensity + sides[-1].sum(axis=0)))
    if point_count := sides[0].shape[1]:
        sds, weights = metric.compute_sds(), xp.ones(point_count)
        for side, unit in zip(sides, (1 / sds, sds), strict=False):
            centre = median(side[:, :: 1 + point_count // 64])[:, None]
            squares = xp.square((side - centre) * unit).sum(axis=0)
            typical = median(squares)
            weights = xp.fmin(weights, MAX_DISTANCE_RATIO**2 * typical / squares + (typical == 0))
        for index in range(len(sides)):  # in place, for NumPy
            sides[index] -= (sides[index] @ weights / weights.sum())[:, None]
            sides[index] *= xp.sqrt(weights)
    return CenteredSamples(sides[0], sides[1] if len(sides) > 1 else None)


def _select_columns(arrays: list[Any], mask: Any) -> list[Any]:
    """A traced array cannot shrink, so there the selected columns are repeated to fill it."""
    if isinstance(mask, np.ndarray):
        return arrays if mask.all() else [array[:, mask] for array in arrays]
    indices = jnp.argsort(~mask)[jnp.arange(len(mask)) % jnp.maximum(mask.sum(), 1)]
    return [array[:, indices] for array in arrays]


def median(values: np.ndarray) -> Any:
    """The upper median along the last axis. `np.median` would take a tenth of a short warm-up."""
    return values.__array_namespace__().sort(values, axis=-1)[..., values.shape[-1] // 2]


def estimate_largest_sd(columns: np.ndarray) -> np.floating:
    """The largest standard deviation along any direction.

    Half of the points choose the direction and the others measure it, or noise alone would look wide.
    """
    half = columns.shape[1] // 2
    first, second = columns[:, :half], columns[:, half:]
    direction = first.sum(axis=1) + first[:, 0]
    for _ in range(POWER_ITERATIONS):
        direction = first @ (direction @ first)
        direction /= np.linalg.norm(direction)
    return np.sqrt(np.fmax(np.mean(np.square(direction @ second)), np.mean(np.square(second))))
