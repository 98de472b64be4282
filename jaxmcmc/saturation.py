"""Detect probability mass so close to a bound that the float type cannot represent its positions."""

from collections.abc import Sequence
from typing import Any

import numpy as np

type Bounds = tuple[Any, Any]  # lower and upper, each broadcastable to a leaf

# An entry is saturated in the last quarter of the log distance from its spread to the float resolution.
# For Beta(a, a) in float64 that zone holds about as much mass as is lost at a = 0.1, and more at larger a.
RESOLUTION_POWER = 0.75
# A fraction of draws, times 1 / sqrt(ESS). Losing that much mass moves a mean by under half its error.
MAX_SATURATED_FRACTION = 0.3
MIN_SATURATED_COUNT = 2  # positions; one may be an outlier chain


def count_saturated(leaves: Sequence[np.ndarray], bounds: Sequence[Bounds | None]) -> np.ndarray:
    """For each scalar entry of `leaves`, shaped (..., chain), the number of chains that are saturated."""
    counts = []
    for leaf, pair in zip(leaves, bounds, strict=True):
        count = np.zeros(leaf.shape[:-1], int)
        if pair is not None and leaf.dtype.kind == "f":
            info = np.finfo(leaf.dtype)
            for bound in (np.asarray(side, float)[..., None] for side in pair if np.isfinite(side).any()):
                with np.errstate(all="ignore"):
                    distance, resolution = np.abs(leaf - bound), info.tiny + info.eps * np.abs(bound)
                    spread = np.fmin(leaf.std(axis=-1, keepdims=True, dtype=float), 1 + np.abs(bound))
                    width = resolution * np.fmax(spread / resolution, 2) ** (1 - RESOLUTION_POWER)
                count += ((distance <= width) & np.isfinite(bound)).sum(axis=-1)
        counts.append(count.ravel())
    return np.concatenate(counts)


def find_saturated_entry(counts: np.ndarray, position_count: int, ess: float) -> int | None:
    limit = max(MIN_SATURATED_COUNT, MAX_SATURATED_FRACTION / np.sqrt(ess) * position_count)
    return int(counts.argmax()) if counts.max() >= limit else None
