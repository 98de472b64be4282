"""Measure how the curvature of the log density changes along each coordinate."""

from collections.abc import Callable

import numpy as np

from jaxmcmc.adaptation.samples import median
from jaxmcmc.protocols import Snapshot

PROBE_COUNT = 64  # states; a sign test on them at 3 standard errors has p = 0.004
DIFFERENCE_STEP = 0.3  # conditional sds; long, because float32 gradients are differenced

# Evaluates the density at points (entry, point), with any other Gibbs blocks held fixed.
type Probe = Callable[[np.ndarray], Snapshot]


def estimate_sd(values: np.ndarray, is_centered: bool = False) -> np.ndarray:
    """Along the last axis, from the median absolute deviation: about 0 if `is_centered`."""
    deviations = values if is_centered else values - median(values)[..., None]
    return median(np.abs(deviations)) / 0.6745  # the median of |N(0, 1)|


def estimate_curvature_slopes(states: np.ndarray, steps: np.ndarray, probe: Probe) -> np.ndarray:
    """The gradient of the Hessian's trace, in units of the conditional sds `steps / DIFFERENCE_STEP`.

    It uses second differences along random signs (Hutchinson 1989), at `PROBE_COUNT` states. It is 0 for a
    coordinate unless the states agree on its sign.
    """
    offsets = steps[:, None] * np.random.default_rng(0).choice([-1, 1], states.shape)
    gradients = probe(np.hstack([states - offsets, states, states + offsets])).gradient.astype(float)
    below, middle, above = np.split(gradients, 3, axis=1)
    differences = np.nan_to_num(2 * middle - below - above)
    is_consistent = np.abs(np.sign(differences).sum(axis=1)) >= 3 * np.sqrt(PROBE_COUNT)
    return np.where(is_consistent, median(differences), 0) / DIFFERENCE_STEP**2
