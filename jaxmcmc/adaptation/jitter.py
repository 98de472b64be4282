"""Initial offsets for chains that share one `init`, in unconstrained space.

Most chains start near `init`. The last few are search chains, which look for other modes: they start on
`init` itself, or far from it. Adaptation ignores them until `outliers.find_failed_searches` has run.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

JITTER_RADIUS = 2.0  # per unconstrained coordinate, as in Stan
SEARCH_RADII = (10.0, 20.0, 5.0)  # the same, for search chains
# An ODE solver can run for hours, or raise, at a rate of e^20. Such a density is searched within ±4.
RESTRICTED_SEARCH_FACTOR = 0.2
MIN_SEARCH_CHAINS = 16  # a mode whose basin begins at 2 in one dimension is then missed under 1 time in 10^4
MAX_DENSITY_RATIO = 1e8  # of log densities at a start and at init; beyond it, exp() is about to overflow
SHRINK_FACTORS = (1 / 8, 1 / 16, 1 / 32, 0)  # applied in turn to an offset that is too long
MAX_SCAN_MAXIMA = 8
HOLD_ROUNDS = 8  # in which HMC crosses 10 standard deviations from a cold start


class Scan(NamedTuple):
    """Points along the diagonal through `init`. A chain can cross a narrow mode there without entering it."""

    shifts: np.ndarray  # (chain,), in increasing order and including 0
    chains: np.ndarray  # the search chains that start at its highest local maxima

    @classmethod
    def create(cls, num_chains: int, search_count: int, search_factor: float) -> Scan:
        shifts = (
            search_factor * SEARCH_RADII[0] * (np.arange(num_chains) - num_chains // 2) / (num_chains // 2)
        )
        return cls(shifts, num_chains - search_count + 2 + np.arange(min(search_count // 5, MAX_SCAN_MAXIMA)))


class Jitter(NamedTuple):
    """Leaves (..., chain), or (..., 1) for all chains alike."""

    offsets: Any  # (entry, chain), over the unconstrained coordinates of all adapted blocks
    redraws_discrete: Any  # (chain,): whether `Enumerate` draws its entries uniformly
    hold_steps: Any  # (chain,): transitions for which `Enumerate` then leaves them unchanged
    scan: Scan | None = None  # for `apply_jitter`, not for compiled code

    @classmethod
    def from_offsets(cls, offsets: np.ndarray, redraws_discrete: bool = False) -> Jitter:
        return cls(offsets, np.full(1, redraws_discrete), np.zeros(1, np.int32))


def count_search_chains(num_chains: int, is_tempered: bool) -> int:
    """Swaps rescue a tempered chain from any start, so most of them can search."""
    if is_tempered:
        return num_chains * 3 // 4
    return min(num_chains // 4, max(MIN_SEARCH_CHAINS, num_chains // 8))


def draw_offsets(
    generator: np.random.Generator, size: int, num_chains: int, search_count: int, search_factor: float
) -> np.ndarray:
    """Offsets shaped (entry, chain). Search chains come in mirrored pairs."""
    offsets = generator.uniform(-1, 1, (size, num_chains))
    offsets[:, : num_chains - search_count] *= JITTER_RADIUS
    search = offsets[:, num_chains - search_count :]
    init_count = min(search_count, 2 - search_count % 2)
    pair_count = (search_count - init_count) // 2
    shift_count = pair_count * 3 // 7
    radii = np.resize(SEARCH_RADII, pair_count - shift_count)
    # In many dimensions independent offsets never move all coordinates one way, so some pairs share a shift.
    shifts = SEARCH_RADII[0] * np.arange(1, shift_count + 1) / max(shift_count, 1)
    noise = search[:, :pair_count]
    pairs = np.hstack([noise[:, shift_count:] * radii, noise[:, :shift_count] / 2 + shifts])
    search[:] = search_factor * np.hstack([np.zeros((size, init_count)), pairs, -pairs])
    return offsets


def apply_jitter[T](
    jitter: Jitter, num_chains: int, start_chains: Callable[[Jitter], tuple[T, np.ndarray]]
) -> T:
    """Start the chains, and move those with a non-finite or extreme log density back towards `init`.

    `start_chains` returns the chains and their log densities.
    """
    at_init = None
    if scan := jitter.scan:
        heights = start_chains(Jitter.from_offsets(np.tile(scan.shifts, (len(jitter.offsets), 1))))[1].astype(
            float
        )
        is_maximum = (heights[1:-1] > heights[:-2]) & (heights[1:-1] >= heights[2:])
        maxima = sorted(1 + np.flatnonzero(is_maximum), key=lambda index: -heights[index])[: len(scan.chains)]
        at_init, jitter = heights[scan.shifts == 0], jitter._replace(offsets=jitter.offsets.copy(), scan=None)
        jitter.offsets[:, scan.chains[: len(maxima)]] = scan.shifts[maxima]
    chains, logdensity = start_chains(jitter)
    if not (jitter.offsets.any() or jitter.redraws_discrete.any()) or (logdensity > -MAX_DENSITY_RATIO).all():
        return chains
    if at_init is None:
        at_init = start_chains(Jitter.from_offsets(jitter.offsets[:, :1] * 0))[1].astype(float)
    lowest = at_init - MAX_DENSITY_RATIO * (1 + np.abs(at_init))
    offsets, redraws, _ = (np.broadcast_to(leaf, (*leaf.shape[:-1], num_chains)) for leaf in jitter[:3])
    for factor in SHRINK_FACTORS if offsets.size else SHRINK_FACTORS[-1:]:
        if not (is_extreme := logdensity < lowest).any():
            break
        offsets = np.where(is_extreme, factor * offsets, offsets)
        redraws = redraws & ~(is_extreme & (factor == 0))
        chains, logdensity = start_chains(Jitter(offsets, redraws, jitter.hold_steps))
    return chains
