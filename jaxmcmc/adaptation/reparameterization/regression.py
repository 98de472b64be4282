"""Fit a `Layer` by regressions on the gradient, at points that the layer itself proposes.

Each value of the parents is paired with children at z and -z, for random z. Under an exact layer the
gradient in z is -z. Its odd part therefore gives each child's error in precision, and its even part the
error in the mean. That needs no Hessian, so a Laplace or Student t prior gets the Gaussian of its scale.
"""

import numpy as np

from jaxmcmc.adaptation.curvature import Probe, estimate_sd
from jaxmcmc.adaptation.reparameterization.layer import Layer
from jaxmcmc.adaptation.reparameterization.parents import Parents
from jaxmcmc.adaptation.samples import median
from jaxmcmc.protocols import Snapshot

ITERATION_COUNT = 14  # each costs 4 gradients for each of `STATE_COUNT`
RESTART_ITERATION = 2  # from the fitted slopes: a heavy-tailed prior's curvature can give the wrong sign
ROUNDING_ITERATION = 5  # the later iterations correct a mean that was wrongly rounded
STATE_COUNT = 96  # values of the parents; each is used again with one scale displaced
NOISE_RANGE = (
    0.0,
    1.73,
)  # of |z|, for a variance of 1; a constant |z| would never cross a Laplace prior's kink
MAX_ROUNDING_ERROR = 0.05  # in z; the gradient at a point that is rounded further is not used
DISPERSION = 1.3  # of the parents, relative to the states
MAX_DISPLACEMENT = 10.0  # of a scale: a factor of 20,000 if it is a log sd
TEMPERATURE = 3.0  # a displaced point's weight falls by a factor of e for this many nats of log density
GAUSS_NEWTON_STEPS = 3  # for the log precisions, in each iteration
DAMPING = 2.0  # of those steps, in points
PRIOR_WEIGHT = 2.0  # in points, that pulls each slope of t0 and each coupling to 0
MEAN_PRIOR_SD = 10.0  # of a mean's coefficients, in sds of its coordinate
MAX_STEP = 5.0  # conditional sds, by which one iteration moves a mean
MAX_RELAXATION = 1.5  # times the inverse of a row sum of correlations; Jacobi iteration converges below 2
ABSENT_FACTOR = -60.0  # t1 - t0 in a parent's own row


def fit_layer(sample: Snapshot, parents: Parents, probe: Probe) -> Layer:
    centre, sd, generator = median(sample.position), estimate_sd(sample.position), np.random.default_rng(0)
    local_scales = np.unique(parents.local_parents[parents.local_parents >= 0])
    children = parents.children
    is_parent = ~np.isin(np.arange(len(sd)), children)
    columns = np.column_stack([np.tile(parents.scales, (len(sd), 1)), parents.local_parents])
    slopes = np.take_along_axis(parents.slopes, columns, axis=1)
    layer, local_slopes = _init_layer(sample, parents, is_parent, slopes), slopes[:, -1]
    relaxation = np.minimum(MAX_RELAXATION / (1 + parents.correlations.sum(axis=1)), 1)[children, None]
    for iteration in range(ITERATION_COUNT):
        if iteration == RESTART_ITERATION:
            (rest, share, _), *_ = layer.compute_conditional(np.zeros((len(sd), 1)))
            t0_slopes, t1_slopes = layer.coefficients[:2, :, 1 : 1 + len(parents.scales)]
            layer = _init_layer(
                sample, parents, is_parent, np.c_[rest * t0_slopes + share * t1_slopes, local_slopes]
            )
        if iteration == ROUNDING_ITERATION:
            _round_prior_means(layer, children, centre, sd)
        states = sample.position[:, generator.integers(sample.position.shape[1], size=STATE_COUNT)]
        values = np.tile(DISPERSION * (states - centre[:, None]) / sd[:, None], 2) * is_parent[:, None]
        pools = [pool for pool in (parents.scales, local_scales) if pool.size]
        moved = [generator.choice(pools[index % len(pools)]) for index in range(STATE_COUNT)]
        displacements = generator.uniform(-MAX_DISPLACEMENT, MAX_DISPLACEMENT, STATE_COUNT)
        values[moved, STATE_COUNT + np.arange(STATE_COUNT)] += displacements / sd[moved]
        noise = generator.choice([-1, 1], states.shape) * generator.uniform(*NOISE_RANGE, states.shape)
        noise = np.tile(noise * ~is_parent[:, None], 2)

        latent = np.hstack([values + noise, values - noise])
        positions, log_jacobian = layer.compute_position(latent)
        found = probe(positions)
        plus, minus = np.hsplit((layer.compute_latent_gradient(latent, found.gradient) + latent)[children], 2)
        typical, displaced = (found.logdensity + log_jacobian).reshape(2, 2, -1).mean(axis=0)
        weights = np.r_[0 * typical + 1, np.exp(np.minimum((displaced - typical) / TEMPERATURE + 1, 0))]
        old = layer.compute_conditional(values)
        errors = np.abs(np.hsplit(found.position - positions, 2)[0] / old.sd).max(axis=0)
        is_usable = (errors < MAX_ROUNDING_ERROR) & np.isfinite(weights + (plus + minus).sum(axis=0))
        weights = np.where(is_usable, weights, 0)
        odd, even = (np.where(weights > 0, part, 0) / 2 for part in (plus - minus, plus + minus))

        features = np.vstack([np.ones(len(weights)), values[layer.parents]]).T
        excess = -odd * noise[children]  # the true precision over the layer's, less 1
        log_precisions = -2 * np.log(old.sd[children]) + np.asinh(excess)
        newton_steps = even / np.maximum(np.abs(1 - odd / noise[children]), 1)
        means = old.mean[children] + old.sd[children] * relaxation * newton_steps.clip(-MAX_STEP, MAX_STEP)
        scale_features = features[:, : 1 + len(parents.scales)]
        for _ in range(GAUSS_NEWTON_STEPS):
            _update_precisions(layer, children, values, scale_features, log_precisions, weights)
        if layer.partners is not None:
            errors = (odd / (1 + np.abs(excess)) * noise[layer.partners[children]]).clip(-1, 1)
            slopes = _regress(scale_features, old.coupling[children] + errors, weights, PRIOR_WEIGHT)
            layer.coefficients[5, children, : slopes.shape[1]] = slopes * (
                parents.partners[children, None] >= 0
            )

        new = layer.compute_conditional(values)
        design = np.concatenate([mixing[children, :, None] * features for mixing in new.mixing], axis=-1)
        # A prior's mean does not depend on its scales, and an error in it would close the neck.
        design[..., features.shape[1] + 1 : features.shape[1] + scale_features.shape[1]] = 0
        unit = sd[children, None]
        slopes = unit * _regress(
            design,
            (means - centre[children, None]) / unit,
            weights * (unit / new.sd[children]) ** 2,
            MEAN_PRIOR_SD**-2,
        )
        layer.coefficients[2:5, children] = np.stack(np.hsplit(slopes, 3))
        layer.coefficients[2:4, children, 0] += centre[children]
    return layer


def _init_layer(sample: Snapshot, parents: Parents, is_parent: np.ndarray, slopes: np.ndarray) -> Layer:
    """Factor 1 starts with the slopes of a log sd, and the share of the precision that the probes imply."""
    size, sd, has_local = len(is_parent), estimate_sd(sample.position), parents.local_parents >= 0
    has_partners, indices = (parents.partners >= 0).any(), np.r_[parents.scales, parents.locations]
    columns = np.column_stack([np.tile(parents.scales, (size, 1)), parents.local_parents])
    slopes = slopes * (columns >= 0) * ~is_parent[:, None]
    share = np.clip(np.abs(slopes / sd[columns]).max(axis=1) / 2, 0.02, 0.9)
    log_precision = 2 * np.log(np.where(is_parent, 1 / sd, np.fmax(estimate_sd(sample.gradient), 1 / sd)))
    coefficients = np.zeros((5 + has_partners, size, 1 + len(indices)))
    coefficients[0, :, 0] = log_precision + np.where(is_parent, 0, np.log1p(-share))
    coefficients[1, :, 0] = log_precision + np.where(is_parent, ABSENT_FACTOR, np.log(share))
    coefficients[1, :, 1 : 1 + len(parents.scales)] = slopes[:, :-1] / share[:, None]
    coefficients[2:4, :, 0] = median(sample.position)
    return Layer(
        coefficients,
        indices,
        np.maximum(parents.local_parents, 0) if has_local.any() else None,
        (slopes[:, -1] / share)[:, None] if has_local.any() else None,
        np.where(parents.partners >= 0, parents.partners, np.arange(size)) if has_partners else None,
    )


def _round_prior_means(layer: Layer, children: np.ndarray, centre: np.ndarray, sd: np.ndarray) -> None:
    """Most priors have a mean of 0 or of a location. Set m1 to that where it is near, in place.

    Otherwise the iterations would have to follow the neck down, by about one nat each.
    """
    old = layer.coefficients[3, children]
    multiples = np.round(old[:, 1:] / sd[layer.parents])
    new = np.c_[multiples @ centre[layer.parents], multiples * sd[layer.parents]]
    is_near = np.linalg.norm(new - old, axis=1) < 2 * sd[children]
    layer.coefficients[3, children[is_near]] = new[is_near]


def _update_precisions(
    layer: Layer,
    children: np.ndarray,
    values: np.ndarray,
    features: np.ndarray,
    log_precisions: np.ndarray,
    weights: np.ndarray,
) -> None:
    """Take a damped Gauss-Newton step in t0 and t1, in place."""
    (rest, share, _), _, sd, _ = layer.compute_conditional(values)
    count, columns = (
        features.shape[1],
        [rest[children, :, None] * features, share[children, :, None] * features],
    )
    if layer.local_parents is not None:
        columns.append((share * values[layer.local_parents] * (layer.local_slopes != 0))[children, :, None])
    design = np.concatenate(columns, axis=-1)
    pull = np.zeros((len(children), design.shape[-1]))
    pull[:, 1:count] = -PRIOR_WEIGHT / DAMPING * layer.coefficients[0, children, 1:count]
    residuals = log_precisions + 2 * np.log(sd[children]) - (design @ pull[..., None])[..., 0]
    steps = pull + _regress(design, residuals, weights, DAMPING)
    layer.coefficients[:2, children, :count] += np.stack(np.hsplit(steps[:, : 2 * count], 2))
    if layer.local_parents is not None:
        layer.local_slopes[children] += steps[:, -1:]


def _regress(design: np.ndarray, targets: np.ndarray, weights: np.ndarray, ridge: float) -> np.ndarray:
    """Weighted ridge regression for each child. `targets` is (child, point); `design` (..., point, term)."""
    weighted = (design * weights[..., None]).mT
    normal = weighted @ design
    ridges = ridge + 1e-13 * normal.diagonal(axis1=-2, axis2=-1)[..., None]  # above float64 rounding error
    return np.linalg.solve(normal + ridges * np.eye(design.shape[-1]), weighted @ targets[..., None])[..., 0]
