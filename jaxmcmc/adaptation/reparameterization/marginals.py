"""Approximate each scale's marginal distribution, including tails that no chain has visited.

Under an exact map, the log density along a scale with the other z fixed is the scale's log marginal density.
"""

import numpy as np

from jaxmcmc.adaptation.curvature import Probe
from jaxmcmc.adaptation.reparameterization.skew import NORMAL_QUANTILES
from jaxmcmc.adaptation.reparameterization.transform import Reparameterization
from jaxmcmc.adaptation.samples import median

LOG_WEIGHTS = 0.4 * np.sinh(np.linspace(-4.8, 4.8, 41))  # nats: 0.1 apart at 0, and out to ±24
FINE_GRID_SIZE = 2**14  # points, 0.003 nats apart: a fifth of a log weight's sd with 10,000 effects
MAX_DROP = 1e3  # nats below the maximum; replaces a log density that is not finite
ASCENT_STEPS = 3  # each costs as many gradients as the first profile
MAX_ASCENT_STEP = 0.5  # nats of log weight, over which the curvature changes by up to a factor of 1.6


def compute_scale_quantiles(
    transform: Reparameterization, latent: np.ndarray, probe: Probe, variances: np.ndarray | None = None
) -> np.ndarray:
    """Each scale's quantiles about its centre, at `NORMAL_QUANTILES`. `transform` must have no skew.

    The profile is the median over the states `latent`, whose other z are fixed.
    Given the scales' conditional `variances`, the density is maximised over the other scales by Newton steps.
    That reveals a tail that opens only when another scale grows, as a noise scale does when effects vanish.
    """
    indices, units = transform.scale_indices, 1 / np.abs(transform.slopes)
    state_count = latent.shape[1]
    is_ascending = variances is not None and len(indices) > 1
    quantiles = []
    for scale, unit in enumerate(units):
        grid, profiles = unit * LOG_WEIGHTS, []
        points = np.tile(latent, len(grid))
        points[indices] = 0
        points[indices[scale]] = grid.repeat(state_count)
        for _ in range(1 + is_ascending * ASCENT_STEPS):
            positions, log_jacobian = transform.compute_position(points)
            found = probe(positions)
            profiles.append((found.logdensity + log_jacobian).reshape(len(grid), state_count))
            if is_ascending and variances is not None:
                gradient = np.nan_to_num(transform.compute_latent_gradient(points, found.gradient)[indices])
                steps = variances[:, None] * median(gradient.reshape(len(indices), len(grid), state_count))
                steps[scale] = 0
                steps = steps.clip(-MAX_ASCENT_STEP * units, MAX_ASCENT_STEP * units)
                points[indices] += steps.repeat(state_count, axis=1)
        relative = np.array(profiles) - profiles[0][len(grid) // 2]
        profile = median(np.where(np.isfinite(relative), relative, -np.inf)).max(axis=0)
        quantiles.append(_invert_cdf(grid, np.fmax(profile - profile.max(), -MAX_DROP)))
    return np.array(quantiles)


def _invert_cdf(grid: np.ndarray, logdensity: np.ndarray) -> np.ndarray:
    """The derivative of `logdensity` is interpolated linearly, which is exact for a Gaussian."""
    from scipy.special import ndtr

    fine_grid, spacing = np.linspace(grid[0], grid[-1], FINE_GRID_SIZE, retstep=True)
    derivative = np.interp(fine_grid, (grid[1:] + grid[:-1]) / 2, np.diff(logdensity) / np.diff(grid))
    interpolated = spacing * (np.cumsum(derivative) - derivative / 2)
    density = np.exp(interpolated - interpolated.max())
    return np.interp(ndtr(NORMAL_QUANTILES), (np.cumsum(density) - density / 2) / density.sum(), fine_grid)
