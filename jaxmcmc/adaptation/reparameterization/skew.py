"""A monotone sinh-arcsinh map from a standard normal z to a log scale h.

    h = location + scale sinh(power asinh((z - knot) / width) + asymmetry)

A prior with positive density at a scale of 0 gives h an exponential tail, which is Gaussian in z
at power 2.
"""

import itertools
from typing import Any

import numpy as np

IDENTITY_SKEW = np.array([0.0, 1, 1, 0, 1, 0])  # location, scale, power, knot, width, asymmetry
NORMAL_QUANTILES = np.linspace(-3.5, 3.5, 29)  # sds; a default run's draws span about this range
# Candidates for power, knot, width and asymmetry. Power 1 and asymmetry 0 give an affine map.
SHAPES = np.array(
    list(itertools.product([1, 1.5, 2], np.linspace(-3, 3, 13), [0.5, 1, 2, 4], np.linspace(-2, 2, 17)))
)


def apply_skew(parameters: Any, latent: Any) -> Any:
    xp, (location, scale, power, knot, width, asymmetry) = latent.__array_namespace__(), parameters
    return location + scale * xp.sinh(power * xp.asinh((latent - knot) / width) + asymmetry)


def invert_skew(parameters: Any, value: Any) -> Any:
    xp, (location, scale, power, knot, width, asymmetry) = value.__array_namespace__(), parameters
    return knot + width * xp.sinh((xp.asinh((value - location) / scale) - asymmetry) / power)


def differentiate_skew(parameters: Any, latent: Any) -> tuple[Any, Any]:
    """dh/dz, and the derivative of its logarithm."""
    xp, (_, scale, power, knot, width, asymmetry) = latent.__array_namespace__(), parameters
    angle = power * xp.asinh((latent - knot) / width) + asymmetry
    radius = xp.sqrt((latent - knot) ** 2 + width**2)
    derivative = scale * power * xp.cosh(angle) / radius
    return derivative, (power * xp.tanh(angle) - (latent - knot) / radius) / radius


def fit_skew(quantiles: np.ndarray) -> np.ndarray:
    """The parameters that map `NORMAL_QUANTILES` closest to the increasing `quantiles`.

    Location and scale are solved by least squares for each of `SHAPES`, with residuals in units of z.
    """
    # The weight is the square root of the normal density: the tails matter more than their mass.
    weights = np.exp(-(NORMAL_QUANTILES**2) / 4) / np.gradient(quantiles) ** 2
    weights /= weights.sum()
    curves = apply_skew((0, 1, *SHAPES.T[..., None]), NORMAL_QUANTILES)
    curve_means, mean = curves @ weights, quantiles @ weights
    curves -= curve_means[:, None]
    scales = curves @ (weights * (quantiles - mean)) / (curves**2 @ weights)
    best = np.argmin((scales[:, None] * curves + mean - quantiles) ** 2 @ weights)
    return np.array([mean - scales[best] * curve_means[best], scales[best], *SHAPES[best]])
