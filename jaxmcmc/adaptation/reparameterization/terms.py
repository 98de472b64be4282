"""Measure the Gaussian terms of the log density, by finite differences of its gradient.

    gradient(x) ≈ Σ_t w_t (gradients[t] - precisions[t] (x - centre))

Term 0 has w = 1 and approximates the likelihood. Term k + 1 has w = exp(slope_k (x - centre)[scale_k]),
and is exact for a Gaussian prior. The scales' own rows and columns are 0.
"""

from typing import NamedTuple

import numpy as np

from jaxmcmc.adaptation.curvature import DIFFERENCE_STEP, Probe, estimate_sd
from jaxmcmc.adaptation.elimination import Ordering, plan_ordering
from jaxmcmc.adaptation.hessian import Matrix, find_pattern, measure_precision
from jaxmcmc.adaptation.reparameterization.scales import HIGH_LOG_WEIGHT, Scales
from jaxmcmc.adaptation.samples import median
from jaxmcmc.protocols import Snapshot

LOW_LOG_WEIGHT = -3.0  # nats; here the likelihood is measured, with little rounding error from the priors
HESSIAN_COUNT = 4  # states; the mean Hessian of a non-Gaussian likelihood then has half the noise of one
MAX_CORE_SIZE = 1024  # coordinates; the basis takes O(size³) operations and (1 + scales) size² floats
MAX_STEP = 30.0  # conditional sds, so that a step across a ridge does not overflow the likelihood


class Terms(NamedTuple):
    centre: np.ndarray  # (entry,)
    gradients: np.ndarray  # (term, entry)
    precisions: list[Matrix]  # their asymmetry is an estimate of their error
    ordering: Ordering


def measure_terms(sample: Snapshot, scales: Scales, probe: Probe) -> Terms | None:
    """None if the Hessian is large and dense, or not finite."""
    centre, sd = median(sample.position), estimate_sd(sample.position)
    centre[scales.fixed] = scales.values
    low_scales = centre[scales.indices] + LOW_LOG_WEIGHT / scales.slopes
    states = sample.position.copy()
    states[scales.fixed] = centre[scales.fixed, None]
    states[scales.indices] = low_scales[:, None]
    state_gradients = probe(states).gradient
    conditional_sd = np.fmin(sd, 1 / estimate_sd(state_gradients))

    # Long steps are exact for a prior, and the likelihood cancels between two values of its scale.
    origin, long_steps = centre.copy(), np.fmin(sd, MAX_STEP * conditional_sd)
    origin[scales.indices] = low_scales
    free = np.setdiff1d(np.arange(len(centre)), scales.fixed)
    if (pattern := find_pattern(sample.position[:, 0], long_steps, free, probe, MAX_CORE_SIZE)) is None:
        return None
    if len((ordering := plan_ordering(pattern)).core) > MAX_CORE_SIZE:
        return None
    low, low_precision = measure_precision(pattern, origin, long_steps, probe)
    gradients, precisions, weight_range = [], [], np.exp(HIGH_LOG_WEIGHT) - np.exp(LOW_LOG_WEIGHT)
    for index, slope in zip(scales.indices, scales.slopes, strict=True):
        point = origin.copy()
        point[index] = centre[index] + HIGH_LOG_WEIGHT / slope
        high, high_precision = measure_precision(pattern, point, long_steps, probe)
        gradients.append((high.gradient - low.gradient) / weight_range)
        precisions.append((high_precision - low_precision) / weight_range)

    mean_precision = sum(
        measure_precision(pattern, state, sign * DIFFERENCE_STEP * conditional_sd, probe)[1]
        for state in states.T[np.linspace(0, states.shape[1] - 1, HESSIAN_COUNT).astype(int)]
        for sign in (-1, 1)
    ) / (2 * HESSIAN_COUNT)
    mean_gradient = state_gradients.mean(axis=1) + mean_precision @ (states.mean(axis=1) - origin)
    gradients.insert(0, mean_gradient - np.exp(LOW_LOG_WEIGHT) * sum(gradients))
    precisions.insert(0, mean_precision - np.exp(LOW_LOG_WEIGHT) * sum(precisions))
    terms = Terms(centre, np.where(pattern.colors >= 0, gradients, 0), precisions, ordering)
    return terms if np.isfinite(terms.gradients.sum() + sum(each.sum() for each in precisions)) else None
