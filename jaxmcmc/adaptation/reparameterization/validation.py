"""Decide on held-out chains whether a map pays for itself."""

from typing import NamedTuple

import jax
import numpy as np

from jaxmcmc.adaptation.curvature import Probe, estimate_sd
from jaxmcmc.adaptation.reparameterization.parents import Parents
from jaxmcmc.adaptation.reparameterization.skew import IDENTITY_SKEW
from jaxmcmc.adaptation.reparameterization.transform import Reparameterization, convert_to_latent
from jaxmcmc.adaptation.samples import median
from jaxmcmc.protocols import Snapshot

REDRAW_SD = 1.3  # of the scales' z: 256 states then reach 3.7 sds, as a default run's draws do
MAX_ROUNDING_ERROR = 0.01  # in z, so in sds; it changes a variance by 1e-4
MAX_EXACT_COST = (
    8.0  # an exact map has REDRAW_SD⁴ = 2.9, or 6 from the noise of 10,000 estimates by 32 states
)
MIN_GAIN = 4.0  # in predicted work per effective draw, which must also repay a compilation
MIN_LAYER_GAIN = 1.5  # the same, on states that have not entered the neck and so understate the gain
WORK_PER_ENTRY = 8  # operations of a leapfrog step, as in `mass_matrix.choose_form`; a map adds as many
WORK_PER_MULTIPLICATION = 1 / 8  # in a matrix product, as in `mass_matrix.choose_form`


class Validator(NamedTuple):
    held_out: Snapshot
    evaluate: Probe  # at one point for each state of `held_out`
    gradient_work: float
    dtype: np.dtype

    def accepts_map(self, candidate: Reparameterization) -> bool:
        """For a map without a layer."""
        # Chains without the map stay out of a funnel's neck, so their scales are redrawn to cover it.
        redrawn = self.evaluate(_redraw_scales(candidate, self.held_out.position))
        if not _estimate_gain(candidate, redrawn) > MIN_GAIN * self._compare_work(
            candidate, Reparameterization()
        ):
            return False
        # In many dimensions the chains may be far from the typical set, and say little about the map there.
        is_exact = candidate.core is not None and _estimate_cost(candidate, redrawn) < MAX_EXACT_COST
        is_gain = is_exact or _estimate_gain(candidate, self.held_out) > 1
        return is_gain and self._is_accurate(candidate)

    def is_costly(self, transform: Reparameterization, scales: np.ndarray | None = None) -> bool:
        """Whether a layer on `scales`, or on any coordinates, might gain enough over `transform`."""
        if scales is None:
            return _estimate_cost(transform, self.held_out) > MIN_GAIN
        return self._estimate_layer_costs(transform, scales)[0] > MIN_GAIN

    def may_accept_layer(
        self, inner: Reparameterization, baseline: Reparameterization, parents: Parents
    ) -> bool:
        """False if the correlation among the children under `inner`, which no layer removes, dominates."""
        costs = _estimate_gaussian_costs(convert_to_latent(inner, self.held_out))[parents.children]
        if not costs.size:
            return False
        return self._estimate_layer_costs(baseline, parents.scales)[1] > MIN_LAYER_GAIN * np.quantile(
            costs, 0.9
        )

    def accepts_layer(
        self, candidate: Reparameterization, baseline: Reparameterization, scales: np.ndarray
    ) -> bool:
        old, new = (self._estimate_layer_costs(transform, scales) for transform in (baseline, candidate))
        is_gain = old / new > MIN_LAYER_GAIN * np.array([self._compare_work(candidate, baseline), 1])
        return bool(is_gain.all()) and self._is_accurate(candidate)

    def _estimate_layer_costs(self, transform: Reparameterization, scales: np.ndarray) -> np.ndarray:
        """`_estimate_cost` without and with the other coordinates' correlation, which a metric may remove.

        Neither counts the correlation among the `scales`.
        """
        sample = convert_to_latent(transform, self.held_out)
        costs = sample.position.var(axis=1) * sample.gradient.var(axis=1)
        product = np.atleast_2d(np.cov(sample.position[scales])) @ np.atleast_2d(
            np.cov(sample.gradient[scales])
        )
        scale_cost = np.linalg.eigvals(product).real.max() if np.isfinite(product).all() else np.nan
        nonlinear_cost = (costs / _estimate_gaussian_costs(sample)).max()
        return np.maximum([nonlinear_cost, np.delete(costs, scales).max(initial=1)], scale_cost)

    def _compare_work(self, candidate: Reparameterization, baseline: Reparameterization) -> float:
        """The work of a leapfrog step with `candidate`, over that with `baseline`."""

        def compute_work(transform: Reparameterization) -> float:
            pass_count = 1 + (transform.centre is not None) + 2 * (transform.layer.coefficients is not None)
            work = self.gradient_work + WORK_PER_ENTRY * pass_count * len(self.held_out.position)
            return work + WORK_PER_MULTIPLICATION * transform.multiplication_count

        return compute_work(candidate) / compute_work(baseline)

    def _is_accurate(self, candidate: Reparameterization) -> bool:
        """Whether every z is typically accurate when the map is evaluated in the chains' `dtype`."""
        latent = candidate.compute_latent(self.held_out.position)
        rounded, rounded_latent = jax.tree.map(
            lambda array: array.astype(self.dtype) if array.dtype.kind == "f" else array, (candidate, latent)
        )
        position = rounded.compute_position(rounded_latent)[0].astype(float)
        return bool(median(np.abs(candidate.compute_latent(position) - latent)).max() < MAX_ROUNDING_ERROR)


def _redraw_scales(candidate: Reparameterization, states: np.ndarray) -> np.ndarray:
    """Replace the scales' z by a stratified sample of N(0, REDRAW_SD²)."""
    from scipy.special import ndtri

    latent, generator = candidate.compute_latent(states), np.random.default_rng(0)
    if candidate.core is not None:  # in so many dimensions, the chains may be far from the typical set
        latent = generator.normal(size=latent.shape)
    for index in candidate.scale_indices:
        latent[index] = REDRAW_SD * ndtri((generator.permutation(states.shape[1]) + 0.5) / states.shape[1])
    return candidate.compute_position(latent)[0]


def _estimate_gain(candidate: Reparameterization, sample: Snapshot) -> float:
    """Gradients per effective draw with a linear map, over those with `candidate`.

    The linear map has the same basis, so that what a metric could gain is not counted. No metric is sparse.
    """
    affine_skew = np.broadcast_to(IDENTITY_SKEW[:, None, None], candidate.skew.shape)
    linear = candidate._replace(slopes=0 * candidate.slopes, skew=affine_skew)
    baseline = Reparameterization() if candidate.level_values else linear
    return _estimate_cost(baseline, sample) / _estimate_cost(candidate, sample)


def _estimate_cost(transform: Reparameterization, sample: Snapshot) -> float:
    """The largest var(z_i) var(gradient_i), which is 1 for independent Gaussians."""
    _, latent, gradient, _ = convert_to_latent(transform, sample)
    return float((latent.var(axis=1) * gradient.var(axis=1)).max())


def _estimate_gaussian_costs(sample: Snapshot) -> np.ndarray:
    """var(z_i) var(gradient_i) for each i, without the tails."""
    return (estimate_sd(sample.position) * estimate_sd(sample.gradient, is_centered=True)) ** 2
