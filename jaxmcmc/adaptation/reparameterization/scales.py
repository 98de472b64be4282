"""Find the scale coordinates: each h that enters the log density as exp(slope h) times a quadratic form."""

from typing import NamedTuple

import numpy as np

from jaxmcmc.adaptation.curvature import (
    DIFFERENCE_STEP,
    PROBE_COUNT,
    Probe,
    estimate_curvature_slopes,
    estimate_sd,
)
from jaxmcmc.adaptation.samples import median
from jaxmcmc.protocols import Snapshot

MIN_SCALE_SCORE = 0.1  # nats: the change in the Hessian's log determinant over one sd of a candidate
MAX_CANDIDATES = 24  # coordinates; each costs up to 18 gradients
MAX_SCALES = 12  # coordinates; each costs a Hessian in the fit, and 6 products per entry in each gradient
SCALE_STEP = 0.5  # in h: changes a weight by a factor of 1.6 to 2.7, far above rounding error
MAX_RESIDUAL = 0.01  # relative; float32 rounding leaves about 1e-4 for a true scale
HIGH_LOG_WEIGHT = 8.0  # nats; here a prior is measured, 3000 times above the likelihood's rounding error
MIN_LOG_WEIGHT_SD = 0.1  # nats; below it, a scale changes conditional sds by less than 5%
WIDE_LOG_WEIGHT_SD = 0.5  # nats; above it, conditional sds vary by a factor of 4 over 3 sds each way
MIN_VARIANCE_RATIO = 2.0  # of a scale's marginal to its conditional variance: half of `validation.MIN_GAIN`


class Scales(NamedTuple):
    indices: np.ndarray  # of coordinates, in decreasing sd of the log weight
    slopes: np.ndarray
    fixed: np.ndarray  # the sorted indices that stay out of the basis: these, and other hyperparameters
    values: np.ndarray  # of the coordinates `fixed`, at which the terms are measured


def find_scales(sample: Snapshot, probe: Probe, fixed: np.ndarray) -> Scales | None:
    """The terms may depend in any way on the coordinates `fixed`, which are held constant."""
    sd, conditional_sd = estimate_sd(sample.position), 1 / estimate_sd(sample.gradient)
    steps = DIFFERENCE_STEP * np.fmin(conditional_sd, sd)
    states = sample.position[:, np.linspace(0, sample.position.shape[1] - 1, PROBE_COUNT).astype(int)]
    scores = sd * np.abs(estimate_curvature_slopes(states, steps, probe))
    candidates = np.argsort(-scores, kind="stable")[: min(MAX_CANDIDATES, (scores > MIN_SCALE_SCORE).sum())]
    if not candidates.size:
        return None
    centres = median(states[candidates])
    steps[fixed], values = 0, median(sample.position)
    states[fixed] = values[fixed, None]
    slopes = _measure_slopes(states, candidates, centres, steps, probe)
    # The sds of correlated effects are scales only at a correlation of 0, which is 0 when unconstrained.
    if fixed.size:
        at_zero = np.where((steps == 0)[:, None], 0, states)
        slopes_at_zero = _measure_slopes(at_zero, candidates, centres, steps, probe)
        if np.isfinite(slopes_at_zero).sum() > np.isfinite(slopes).sum():
            states, slopes = at_zero, slopes_at_zero
            values[np.setdiff1d(fixed, candidates[np.isfinite(slopes)])] = 0
    log_weight_sds = np.nan_to_num(np.abs(slopes) * sd[candidates])
    # A regression's noise scale passes the tests above, but is well determined and nearly independent.
    is_coupled = np.isfinite(slopes) & ((sd / conditional_sd)[candidates] ** 2 > MIN_VARIANCE_RATIO)
    order = np.argsort(-log_weight_sds)
    order = order[(is_coupled | (log_weight_sds > MIN_LOG_WEIGHT_SD))[order]][:MAX_SCALES]
    indices, slopes = candidates[order], slopes[order]
    if not (is_coupled | (log_weight_sds > WIDE_LOG_WEIGHT_SD))[order].any():
        return None
    # The weight of a scale with an upper bound is exponential only in the neck, which is where it matters.
    neck_slopes = _measure_slopes(states, indices, centres[order] + HIGH_LOG_WEIGHT / slopes, steps, probe)
    fixed = np.union1d(indices, fixed)
    return Scales(indices, np.where(neck_slopes * slopes > 0, neck_slopes, slopes), fixed, values[fixed])


def _measure_slopes(
    states: np.ndarray, candidates: np.ndarray, centres: np.ndarray, steps: np.ndarray, probe: Probe
) -> np.ndarray:
    """Each candidate h's slope at its centre, or NaN unless the other gradients are g(x) + w(h) (b - B x).

    Then the gradient's successive differences along h are parallel, and linear in x. That is tested at two
    states and their midpoint. A non-centred scale fails the first condition, a log rate the second.
    A coordinate that only shifts the others' means has B = 0, and is no scale.
    """
    size, count = len(states), len(candidates)
    points = np.empty((size, count, 3, 3))  # entry, candidate, value of h, state
    points[:] = np.linspace(states[:, 0], states[:, -1], 3, axis=1)[:, None, None]
    values = centres[:, None] + SCALE_STEP * np.array([-1, 0, 1])
    points[candidates, np.arange(count)] = values[..., None]
    gradients = probe(points.reshape(size, -1)).gradient.reshape(points.shape)
    gradients[candidates, np.arange(count)] = 0
    lower, upper = np.moveaxis(np.diff(gradients, axis=2) * steps[:, None, None, None], 2, 0)

    def compute_norm(values: np.ndarray) -> np.ndarray:
        return np.sqrt(np.square(values).sum(axis=(0, 2)))

    ratios = compute_norm(upper) / compute_norm(lower)
    residuals = compute_norm(upper - ratios[:, None] * lower) + compute_norm(np.diff(upper, 2))
    tolerance = MAX_RESIDUAL * compute_norm(upper)
    is_scale = (residuals < tolerance) & (compute_norm(np.diff(upper)) > tolerance)
    return np.where(is_scale & (np.abs(np.log(ratios)) > MAX_RESIDUAL), np.log(ratios) / SCALE_STEP, np.nan)
