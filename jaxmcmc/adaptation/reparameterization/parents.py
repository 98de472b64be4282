"""Find the coordinates that the curvature of others depends on, in whatever way.

The second difference of the gradient along a coordinate i is the gradient of the Hessian's entry (i, i).
"""

from typing import Any, NamedTuple

import numpy as np

from jaxmcmc.adaptation.curvature import Probe, estimate_sd
from jaxmcmc.protocols import Snapshot

MAX_LAYER_SIZE = 512  # dimensions; above it, only `SAMPLED_ROW_COUNT` coordinates are examined
SAMPLED_ROW_COUNT = 64
STATE_COUNT = 4  # each costs two gradients for each coordinate
MAX_SLOPE = 3.0  # nats of log curvature per sd; a larger one comes from a curvature near 0
MIN_STRONG_SLOPE = 0.3  # in the same unit; the conditional sd then varies by 2.5 over 3 sds each way
MIN_LOCAL_SLOPE = 0.01  # in the same unit, along a coordinate's own scale
MAX_GAUSSIAN_SLOPE = 0.1  # in the same unit, along the coordinate itself
MIN_SCALE_SCORE = 0.3  # nats: the sum of a shared scale's slopes
MIN_CHILD_COUNT = 2.5  # of a shared scale, counted by `_count_terms`
MAX_LOCAL_SHARE = 0.25  # of the coordinates; a scale with more children is shared
MIN_LOCAL_SHARE = 0.1  # of the coordinates; if fewer have a scale of their own, those are ignored
MIN_COHERENCE = 0.6  # of the slopes' sum to the sum of their magnitudes; 0.4 for six random signs
MIN_DOMINANCE = 4.0  # of a local scale's slope, over the next largest
MAX_SCALE_COUNT, MAX_LOCATION_COUNT = 8, 4  # each adds up to 12 multiplications per entry to a gradient
MIN_LOCATION_LOAD, MIN_LOCATION_CHILDREN = (
    0.2,
    6,
)  # the sum of a location's squared partial correlations; terms
MIN_PARTNER_VARIATION = 0.03  # the sd of a partial correlation over the states


class Parents(NamedTuple):
    """The fields from `locations` on are None in over `MAX_LAYER_SIZE` dimensions."""

    scales: np.ndarray  # the indices that the curvature of many coordinates depends on
    strong_scales: np.ndarray  # those of them that change several curvatures by `MIN_STRONG_SLOPE`
    locations: Any = None  # the indices that the means of many depend on
    local_parents: Any = None  # (entry,): each coordinate's own scale, or -1
    partners: Any = None  # (entry,): the one whose correlation with it varies, or -1
    slopes: Any = None  # (entry, entry): of the row's log curvature along the column, per sd
    correlations: Any = None  # (entry, entry): mean magnitudes of the partial correlations

    @property
    def has_local_scales(self) -> bool:
        return self.local_parents is not None and bool((self.local_parents >= 0).any())

    @property
    def children(self) -> np.ndarray:
        return np.setdiff1d(
            np.arange(len(self.partners)), np.r_[self.scales, self.locations, self.local_parents]
        )


@np.errstate(all="ignore")
def find_parents(sample: Snapshot, probe: Probe, known_scales: np.ndarray | None = None) -> Parents:
    """If `known_scales` are given, there are no other scales."""
    size, sd = len(sample.position), estimate_sd(sample.position)
    rows = np.arange(size)
    if size > MAX_LAYER_SIZE:
        rows = np.random.default_rng(0).choice(size, SAMPLED_ROW_COUNT, replace=False)
    states = sample.position[:, np.linspace(0, sample.position.shape[1] - 1, STATE_COUNT).astype(int)]
    steps, own = np.fmin(sd, 1 / estimate_sd(sample.gradient)), (np.arange(len(rows)), rows)
    offsets = np.zeros((len(rows), size))
    offsets[own] = steps[rows]
    points = states.T[:, None] + np.vstack([np.zeros(size), offsets, -offsets])
    gradients = probe(points.reshape(-1, size).T).gradient.T.reshape(points.shape)
    middle, above, below = np.split(gradients, [1, 1 + len(rows)], axis=1)
    hessians = np.nan_to_num((below - above) / 2 * steps, posinf=0, neginf=0)  # (state, row, entry)
    curvatures = np.abs(hessians[:, *own])[..., None]
    slopes = np.nan_to_num((2 * middle - above - below) * sd / curvatures).clip(-MAX_SLOPE, MAX_SLOPE)
    self_slopes = np.abs(slopes[:, *own]).mean(axis=0)
    slopes[:, *own] = 0

    # The curvature of a coordinate that is far from Gaussian, such as a scale, depends on its children.
    scales = _select_scales(slopes[:, self_slopes <= max(np.median(self_slopes), MAX_GAUSSIAN_SLOPE)])
    scales = scales if known_scales is None else known_scales
    magnitudes = np.abs(slopes).mean(axis=0)
    is_strong = (magnitudes > MIN_STRONG_SLOPE).sum(axis=0) > MIN_CHILD_COUNT
    if size > MAX_LAYER_SIZE:
        return Parents(scales, scales[is_strong[scales]])
    magnitudes[scales] = magnitudes[:, scales] = 0
    local_parents, (second, first) = magnitudes.argmax(axis=1), np.sort(magnitudes)[:, -2:].T
    has_local = (first > MIN_LOCAL_SLOPE) & (first > MIN_DOMINANCE * second)
    has_local &= (MIN_DOMINANCE * self_slopes < self_slopes[local_parents]) & (known_scales is None)
    is_shared = (
        np.bincount(local_parents[has_local], minlength=size) > MAX_LOCAL_SHARE * size + MIN_CHILD_COUNT
    )
    scales, has_local = np.union1d(scales, np.flatnonzero(is_shared)), has_local & ~is_shared[local_parents]
    has_local &= has_local.mean() > MIN_LOCAL_SHARE
    is_child = ~np.isin(rows, np.r_[scales, local_parents[has_local]])

    correlations = np.nan_to_num(hessians / np.sqrt(curvatures * curvatures.mT)).clip(-1, 1)
    correlations *= is_child * is_child[:, None] * (1 - np.eye(size))
    locations = _select_locations(np.square(correlations).mean(axis=0) * ~has_local)
    correlations[:, locations] = correlations[:, :, locations] = is_child[locations] = 0
    variations = correlations.std(axis=0)
    partners, (second, first) = variations.argmax(axis=1), np.sort(variations)[:, -2:].T
    has_partner = (partners < rows) & (partners[partners] == rows) & (first > MIN_PARTNER_VARIATION)
    return Parents(
        scales,
        scales[is_strong[scales]],
        locations,
        np.where(has_local & is_child, local_parents, -1),
        np.where(has_partner & (first > MIN_DOMINANCE * second), partners, -1),
        slopes.mean(axis=0),
        np.abs(correlations).mean(axis=0),
    )


def _select_scales(slopes: np.ndarray) -> np.ndarray:
    """From `slopes` (state, row, entry), the entries whose slopes agree in sign within each state."""
    scores, magnitudes = np.abs(slopes.sum(axis=1)).mean(axis=0), np.abs(slopes).mean(axis=0)
    is_scale = (scores > MIN_SCALE_SCORE) & (_count_terms(magnitudes) > MIN_CHILD_COUNT)
    is_scale &= scores > MIN_COHERENCE * magnitudes.sum(axis=0)
    return np.sort(np.argsort(-scores * is_scale)[: min(is_scale.sum(), MAX_SCALE_COUNT)])


def _select_locations(squares: np.ndarray) -> np.ndarray:
    """The coordinates that are correlated with many others, unless most are."""
    loads = squares.sum(axis=0)
    is_location = (loads > MIN_LOCATION_LOAD) & (_count_terms(squares) > MIN_LOCATION_CHILDREN)
    count = min(is_location.sum(), MAX_LOCATION_COUNT) if is_location.mean() < 0.25 else 0
    return np.sort(np.argsort(-loads * is_location)[:count])


def _count_terms(values: np.ndarray) -> np.ndarray:
    """The effective number of terms in each column's sum."""
    return values.sum(axis=0) ** 2 / np.square(values).sum(axis=0)
