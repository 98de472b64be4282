"""Choose HMC's step size from the energy errors of recent trajectories."""

from typing import Any

import numpy as np

# A large error marks a stiff region, which the chains must still enter.
LARGE_ERROR, MAX_LARGE_ERROR_RATE = 4.0, 0.01  # nats, and a fraction of trajectories
MAX_ERROR = 30.0  # nats; beyond it the integrator is unstable, and the error's size carries no information
ERROR_ORDER = 4  # in the step size, for the two-stage integrator near its tuned frequency
FACTORS = 2.0 ** np.array([-2, -1.5, -1, *np.arange(-0.75, 0.51, 0.125), 0.75, 1, 1.5, 2])


def choose_step_size(
    current: Any, target_acceptance: float, sizes: np.ndarray, errors: np.ndarray, jitter: np.ndarray
) -> Any:
    """The largest step size near `current` at which these trajectories would have been accurate enough.

    Each took its own step size in `sizes`, which was `jitter` times the one that its chain was given. Those
    with a NaN error do not count.
    """
    xp = errors.__array_namespace__()
    scaled = xp.minimum(xp.abs(errors), MAX_ERROR) * (current * jitter / sizes) ** ERROR_ORDER
    is_counted = ~xp.isnan(scaled)
    count, scaled = is_counted.sum(), xp.where(is_counted, scaled, 0).astype(np.float32)
    predicted = xp.minimum((FACTORS[:, None] ** ERROR_ORDER).astype(np.float32) * scaled, MAX_ERROR)
    # At equilibrium an error of either sign is rejected with this probability, on average.
    is_accurate = xp.tanh(predicted / 2).sum(axis=1) <= (1 - target_acceptance) * count
    # A lower target than the default tolerates more large errors, or it could not be reached.
    max_rate = MAX_LARGE_ERROR_RATE + max(0.8 - target_acceptance, 0)
    is_stable = (predicted > LARGE_ERROR).sum(axis=1) <= max_rate * count
    factor = xp.asarray(FACTORS)[xp.maximum((is_accurate & is_stable).sum() - 1, 0)]
    return current * xp.where(count > 0, factor, 1)
