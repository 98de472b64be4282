"""Probe the log density beyond the sampled range, for regions that the chains cannot reach.

No statistic of the draws shows a region that no chain has entered, so the density is evaluated there.
"""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from jaxmcmc.adaptation.curvature import (
    DIFFERENCE_STEP,
    PROBE_COUNT,
    Probe,
    estimate_curvature_slopes,
    estimate_sd,
)
from jaxmcmc.adaptation.elimination import Ordering, factorize_precision, plan_ordering, solve_system
from jaxmcmc.adaptation.hessian import MAX_DENSE_SIZE, Matrix, Pattern, find_pattern, measure_precision
from jaxmcmc.adaptation.samples import median
from jaxmcmc.protocols import Evaluate, Snapshot

MIN_SCALE_SCORE = 0.5  # nats: the change in the Hessian's log determinant over one sd of a scale
MAX_CHILDREN = 64  # that a diagnostic takes its variables' names from
MAX_SCALES = 3  # that are followed outwards
MAX_DENSE_COUNT = 2048  # dense columns of the Hessian; each level costs that many gradients, and their cube
KRYLOV_SIZE = 24  # vectors, which give a largest eigenvalue to within 1% in any dimension
LEVELS = (0.0, 1.25, 2.5, 3.75, 5.0, 7.0, 10.0, 14.0)  # in sds of the scale, towards higher curvature
MAX_LOG_DENSITY_DROP = 12.0  # nats; a later level holds no appreciable share of the variance
MAX_CURVATURE_RATIO = 1e4  # beyond it, differences of float32 gradients lose the flat directions
STABILITY_LIMIT = 3.0  # of step size times frequency: 2.6 to 4 for the two-stage integrators in use
MIN_UNSTABLE_RATIO = 1.7  # of frequencies: adaptation has shown the step to be stable at the typical one
MIN_FREQUENCY_SLOPE = 0.03  # in log frequency per sd; at this rate 18 sds are stable
MAX_NEWTON_ERROR = 3.0  # nats by which the predicted mode may be off before a profile ends

MAX_TAIL_COORDINATES = 31
TAIL_DISTANCES = np.array([15.0, 150.0])  # in median absolute deviations: 10 and 100 sds of a Gaussian
MAX_TAIL_DROP = 14.0  # nats at the first distance; a lower tail holds under 1e-3 of the variance


class Funnel(NamedTuple):
    """A scale parameter, along which the curvature of the other coordinates grows."""

    coordinate: int
    unstable_share: float  # of the scale's variance, that lies where the integrator is unstable
    step_factor: float  # by which the step size must shrink for that share to fall to the tolerance
    frequency_ratio: float  # of the fastest oscillation, between the scale's mean and 2.5 sds from it
    children: Any = None  # some indices of the coordinates whose curvature grows along the scale


NO_FUNNEL = Funnel(coordinate=0, unstable_share=0.0, step_factor=np.inf, frequency_ratio=1.0)


def find_funnel(
    sample: Snapshot,
    current: Snapshot,
    evaluate: Evaluate,
    scale_by_step: Callable[[np.ndarray], np.ndarray],
    tolerance: float,
) -> Funnel:
    """The scale with the largest unstable share, from Laplace approximations of its marginal density.

    Args:
        sample: Recent states of the chains, side by side.
        current: The current states, whose chain indices `evaluate` takes.
        scale_by_step: Multiplies gradients (entry, column) by the step size and the metric's Fᵀ.
        tolerance: The unstable share for which `Funnel.step_factor` is computed.
    """
    if len(sample.position) < 2:
        return NO_FUNNEL
    sd = sample.position.std(axis=1)
    steps = DIFFERENCE_STEP / estimate_sd(sample.gradient, is_centered=True)
    chains = np.arange(PROBE_COUNT) % current.position.shape[1]
    scores = sd * estimate_curvature_slopes(
        current.position[:, chains], steps, lambda points: evaluate(np.tile(chains, 3), points)
    )
    order = np.argsort(-np.abs(scores))[: len(scores) // 2]
    scales = order[np.abs(scores[order]) > MIN_SCALE_SCORE]
    # The mean can lie off a curved ridge, so profiles start from the chain whose scales are most typical.
    deviations = (current.position - sample.position.mean(axis=1, keepdims=True)) / sd[:, None]
    chain = int(np.nanargmin(np.square(deviations[scales]).sum(axis=0)))
    point, free = current.position[:, chain].astype(float), np.setdiff1d(np.arange(len(sd)), scales)

    def probe(points: np.ndarray) -> Snapshot:
        return evaluate(np.full(points.shape[1], chain), points)

    if not scales.size or (pattern := find_pattern(point, steps, free, probe, MAX_DENSE_COUNT)) is None:
        return NO_FUNNEL
    laplace = Laplace(pattern, plan_ordering(pattern), steps, probe, scale_by_step)
    if len(laplace.ordering.core) > len(scales) + MAX_DENSE_COUNT:
        return NO_FUNNEL
    # A Student t prior is concave only near its centre, where the medians are.
    central = np.where(pattern.colors < 0, point, median(sample.position))
    if (origin := laplace.approximate(point, steps) or laplace.approximate(central, steps)) is None:
        return NO_FUNNEL
    funnels = []
    for coordinate in scales[:MAX_SCALES]:
        direction = np.sign(scores[coordinate]) * sd * (np.arange(len(sd)) == coordinate)
        profile, growths = laplace.compute_profile(origin, direction)
        if len(profile) > 2:
            children = np.flatnonzero(growths >= np.sqrt(np.nanmax(growths)))
            funnel = _summarize_profile(int(coordinate), profile, tolerance)
            funnels.append(funnel._replace(children=children[:: 1 + len(children) // MAX_CHILDREN]))
    return max(funnels, key=lambda funnel: funnel.unstable_share, default=NO_FUNNEL)


class Approximation(NamedTuple):
    mode: np.ndarray  # of the free coordinates given the scales, after one Newton step
    logdensity: float  # predicted at the mode
    log_volume: float  # up to a constant
    log_frequency: float  # of the fastest oscillation, times the step size
    curvatures: np.ndarray  # the diagonal of the negative Hessian


@dataclass(frozen=True)
class Laplace:
    """Integrates out the free coordinates. That is exact if they are Gaussian given the scales."""

    pattern: Pattern
    ordering: Ordering
    steps: np.ndarray
    probe: Probe
    scale_by_step: Callable[[np.ndarray], np.ndarray]

    def approximate(self, point: np.ndarray, steps: np.ndarray) -> Approximation | None:
        """None if the Hessian is not positive definite."""
        found, precision = measure_precision(self.pattern, point, steps, self.probe)
        precision, gradient = (
            (precision + precision.T) / 2,
            np.where(self.pattern.colors < 0, 0, found.gradient),
        )
        factorization = factorize_precision(precision, self.ordering)
        try:
            core_factor = np.linalg.cholesky(factorization.core_precision)
        except np.linalg.LinAlgError:
            return None
        log_volume = -np.log(core_factor.diagonal()).sum() - np.log(factorization.pivots).sum() / 2
        newton_step = solve_system(factorization, self.ordering, gradient)
        logdensity = found.logdensity + gradient @ newton_step / 2
        if not np.isfinite(logdensity + log_volume):
            return None
        return Approximation(
            point + newton_step,
            logdensity,
            log_volume,
            np.log(self._estimate_curvature(precision)) / 2,
            precision.diagonal(),
        )

    def _estimate_curvature(self, precision: Matrix) -> float:
        """The largest eigenvalue of `precision`, scaled by the step on both sides."""
        size = len(self.steps)
        if size <= MAX_DENSE_SIZE:
            return np.linalg.eigvalsh(self.scale_by_step(self.scale_by_step(precision).T))[-1]
        # Rayleigh-Ritz, on the Krylov space of the precision in units of the conditional sds.
        vectors = [np.random.default_rng(0).normal(size=size)]
        for _ in range(KRYLOV_SIZE):
            basis = np.linalg.qr(np.column_stack(vectors))[0]
            vectors = [basis, self.steps * (precision @ (self.steps * basis[:, -1]))]
        basis = self.steps[:, None] * basis
        values, rotation = np.linalg.eigh(basis.T @ (forces := precision @ basis))
        is_kept = values > 1e-9 * values[-1]  # the fixed coordinates have no curvature
        return (
            np.linalg.norm(self.scale_by_step(forces @ rotation[:, is_kept] / np.sqrt(values[is_kept])), 2)
            ** 2
        )

    def compute_profile(self, origin: Approximation, direction: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For the first `LEVELS`, rows of the log marginal density and the log frequency.

        Also the factor by which each coordinate's curvature grows over them.
        """
        found = [origin]
        for previous_level, level in itertools.pairwise(LEVELS):
            point = found[-1].mode + (level - previous_level) * direction
            steps = np.fmin(self.steps, 1 / np.sqrt(found[-1].curvatures))  # a heavy-tailed prior narrows too
            if (latest := self.approximate(point, steps)) is None:
                break
            found.append(latest)
            growth = latest.log_frequency - origin.log_frequency
            drop = origin.logdensity + origin.log_volume - latest.logdensity - latest.log_volume
            if drop > MAX_LOG_DENSITY_DROP or 2 * growth > np.log(MAX_CURVATURE_RATIO):
                break
            if level >= 2 and growth < MIN_FREQUENCY_SLOPE * level:
                return np.empty((0, 2)), np.empty(0)
        modes, predicted, log_volumes, log_frequencies, curvatures = map(np.array, zip(*found, strict=True))
        heights = self.probe(modes.T).logdensity
        is_accurate = np.logical_and.accumulate(np.abs(heights - predicted) < MAX_NEWTON_ERROR)
        return np.column_stack([heights + log_volumes, log_frequencies])[is_accurate], curvatures[
            -1
        ] / curvatures[0]


def _summarize_profile(coordinate: int, profile: np.ndarray, tolerance: float) -> Funnel:
    levels, (log_density, log_frequency) = LEVELS[: len(profile)], profile.T
    grid = np.linspace(0, 2 * LEVELS[-1], 561)

    def interpolate(values: np.ndarray, max_slope: float) -> np.ndarray:
        slope = min((values[-1] - values[-2]) / (levels[-1] - levels[-2]), max_slope)
        return np.interp(grid, levels, values) + slope * np.maximum(grid - levels[-1], 0)

    weights = np.exp(interpolate(log_density - log_density.max(), max_slope=-0.25))
    weights /= weights.sum() + weights[0] * np.sqrt(np.pi / 2) / grid[1]  # the other side counts as Gaussian
    shares = weights * grid**2
    frequencies = np.exp(interpolate(log_frequency, max_slope=np.inf))
    limit = max(STABILITY_LIMIT, MIN_UNSTABLE_RATIO * frequencies[0])
    is_needed = np.cumsum(shares[::-1])[::-1] >= min(tolerance, shares.sum() / 2)
    return Funnel(
        coordinate,
        unstable_share=float(shares[frequencies > limit].sum()),
        step_factor=float(limit / frequencies[is_needed].max()),
        frequency_ratio=float(np.interp(2.5, grid, frequencies) / frequencies[0]),
    )


def estimate_log_volumes(
    chains: np.ndarray, points: np.ndarray, steps: np.ndarray, evaluate: Evaluate
) -> np.ndarray:
    """-log |det Hessian| / 2 at the `points` (entry, chain) of `chains`; NaN if the Hessian is not sparse."""

    def probe(chain: int, points: np.ndarray) -> Snapshot:
        return evaluate(np.full(points.shape[1], chain), points)

    log_volumes = np.full(len(chains), np.nan)
    pattern = find_pattern(
        points[:, 0], steps, np.arange(len(steps)), partial(probe, chains[0]), MAX_DENSE_SIZE
    )
    if pattern is None or len((ordering := plan_ordering(pattern)).core) > MAX_DENSE_COUNT:
        return log_volumes
    for column, (chain, point) in enumerate(zip(chains, points.T, strict=True)):
        precision = measure_precision(pattern, point, steps, partial(probe, chain))[1]
        _, _, pivots, core_precision = factorize_precision((precision + precision.T) / 2, ordering)
        log_volumes[column] = -(np.log(np.abs(pivots)).sum() + np.linalg.slogdet(core_precision)[1]) / 2
    return log_volumes


def find_heaviest_tail(sample: Snapshot, evaluate: Evaluate) -> tuple[int, float]:
    """A coordinate and its tail index: moments of that order or more are infinite. Light tails give inf.

    The index is read from the slope of the log density against the log distance, along coordinate axes and
    along the ray through the most distant state.
    """
    size, centre = len(sample.position), median(sample.position)
    deviations = sample.position - centre[:, None]
    scale = median(np.abs(deviations))
    scores = np.nan_to_num(np.abs(deviations) / scale[:, None], posinf=0)
    coordinates = np.argsort(-scores.max(axis=1))[:MAX_TAIL_COORDINATES]
    rays = np.zeros((size, len(coordinates)))
    rays[coordinates, np.arange(len(coordinates))] = scale[coordinates]
    farthest = np.unravel_index(scores.argmax(), scores.shape)
    rays = np.hstack([rays, -rays, deviations[:, farthest[1], None] / scores[farthest]])
    dimensions = np.append(np.ones(2 * len(coordinates)), size)  # that each ray stands for

    def evaluate_rays(distance: float, columns: np.ndarray) -> np.ndarray:
        points = centre[:, None] + distance * columns
        found = evaluate(np.zeros(columns.shape[1], int), points)
        is_saturated = np.abs(found.position - points) > 0.01 * (np.abs(points) + scale[:, None])
        return np.where(is_saturated.any(axis=0), -np.inf, found.logdensity)

    *near, peak = evaluate_rays(TAIL_DISTANCES[0], np.hstack([rays, np.zeros((size, 1))]))
    is_high = peak - np.array(near) < MAX_TAIL_DROP + (dimensions - 1) * np.log(TAIL_DISTANCES[0])
    if not is_high.any():
        return 0, np.inf
    # The density need not be monotone along a ray, so the steeper of two slopes counts.
    columns = np.hstack([rays[:, is_high], 10 * rays[:, is_high]])
    far, farther = np.split(evaluate_rays(TAIL_DISTANCES[1], columns), 2)
    drops = np.maximum(np.array(near)[is_high] - far, far - farther)
    indices = np.nan_to_num(drops / np.log(10) - dimensions[is_high], nan=np.inf, posinf=np.inf)
    owners = np.r_[coordinates, coordinates, farthest[0]][is_high]
    return int(owners[indices.argmin()]), float(indices.min())
