"""Fit a metric to centred samples.

With gradients it minimises the Fisher divergence (Seyboldt, Carlson and Carpenter 2026): it makes the
whitened positions and gradients equal in covariance. On a Gaussian that is exact before convergence.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmcmc.adaptation.samples import CenteredSamples, estimate_largest_sd
from jaxmcmc.metric import Metric

MAX_DEFAULT_DENSE = 100  # dimensions; beyond it, a richer metric must win on held-out chains
MAX_CHEAP_METRIC_SIZE = 512  # dimensions; beyond it a transform is tried first, as it discards the metric
MAX_DENSE = 2048  # dimensions; the fit takes O(size³) operations
MAX_WALK_DENSE = 256  # dimensions, for a kernel without gradients
RANK = 32  # directions of a low-rank metric
PRIOR_WEIGHT = 1e-4  # of the old scale; it bounds the growth along a flat direction
RIDGE = 1e-11  # relative to the diagonal; keeps the Cholesky factorisation finite in float64
SAME_FORM_DISCOUNT = 0.75  # of the estimated cost; a new form must also repay its compilation


def build_identity(size: int, uses_gradient: bool) -> Metric:
    dense = 1 < size <= (MAX_DEFAULT_DENSE if uses_gradient else MAX_WALK_DENSE)
    return Metric(np.ones((size, 1)), np.eye(size) if dense else None)


def refit(old: Metric, samples: CenteredSamples, diagonal: Any = False) -> Metric:
    """A metric of the same form as the old one, which is kept if the fit fails."""
    size, xp = len(old.scale), samples.offsets.__array_namespace__()
    if samples.point_count < 4:
        return old
    new = Metric(_fit_scale(old, samples), None if old.dense is None else np.eye(size))
    try:
        if old.basis is not None:
            new = _fit_low_rank(new.scale, samples)
        elif old.dense is not None and diagonal is not True and samples.point_count >= 1.25 * size + 8:
            dense = (
                _fit_covariance(old, samples) if samples.gradients is None else _fit_dense(new.scale, samples)
            )
            new = _select_metric(diagonal, new, dense)
    except np.linalg.LinAlgError:  # JAX gives NaN
        return old
    return _select_metric(xp.isfinite(sum(part.sum() for part in new if part is not None)), new, old)


def _select_metric(condition: Any, first: Metric, second: Metric) -> Metric:
    if isinstance(condition, jax.Array):
        return jax.tree.map(partial(jnp.where, condition), first, second)
    return first if condition else second


def choose_form(old: Metric, recent: CenteredSamples, history: CenteredSamples, work: int) -> Metric:
    """Of the forms for many dimensions, the one that gives an effective draw soonest.

    `history` reaches further back, to span all dimensions. `work` is that of a gradient.
    """
    size, held_out = len(old.scale), recent.select_fraction(0.75, 1)

    def estimate_cost(metric: Metric) -> float:
        products = size**2 if metric.dense is not None else 0 if metric.basis is None else 2 * RANK * size
        same_form = (metric.dense is None, metric.basis is None) == (old.dense is None, old.basis is None)
        total = estimate_condition(metric, held_out) * (work + 8 * size + products / 4)
        return total * (SAME_FORM_DISCOUNT if same_form else 1)

    candidates = [refit(Metric(old.compute_sds()), recent)]
    if old.dense is not None or old.basis is not None:
        candidates.append(old)
    elif held_out.point_count < 16 or estimate_condition(candidates[0], held_out) < 1.5:
        return candidates[0]
    if estimate_condition(candidates[-1], held_out) >= 1.25:
        candidates.append(
            refit(
                Metric(old.compute_sds(), None, np.zeros((size, RANK)), np.zeros((RANK, 1))),
                recent.select_fraction(0, 0.75),
            )
        )
        if (
            size <= MAX_DENSE
            and 0.75 * history.point_count >= 1.25 * size + 8
            and estimate_condition(candidates[-1], held_out) > 2
        ):
            candidates.append(
                refit(Metric(old.compute_sds(), np.eye(size)), history.select_fraction(0, 0.75))
            )
    return candidates[int(np.nan_to_num(list(map(estimate_cost, candidates)), nan=np.inf).argmin())]


def estimate_condition(metric: Metric, samples: CenteredSamples) -> float:
    """The slowest period over the fastest, which is about the steps that an effective draw takes."""
    return estimate_width(metric, samples) * estimate_largest_sd(metric.apply_transpose(samples.gradients))


def estimate_width(metric: Metric, samples: CenteredSamples) -> float:
    """The whitened standard deviation of the widest direction or coordinate."""
    by_coordinate = np.sqrt(_sum_squares(samples.offsets) / samples.point_count) / metric.compute_sds()
    return float(np.fmax(estimate_largest_sd(metric.whiten(samples.offsets)), by_coordinate.max()))


def _sum_squares(columns: np.ndarray) -> np.ndarray:
    return columns.__array_namespace__().vecdot(columns, columns)[:, None]


def _fit_scale(old: Metric, samples: CenteredSamples) -> np.ndarray:
    variance = old.compute_sds() ** 2
    positions = _sum_squares(samples.offsets) / samples.point_count + PRIOR_WEIGHT * variance
    if samples.gradients is None:
        return np.sqrt(positions)
    return (
        positions / (_sum_squares(samples.gradients) / samples.point_count + PRIOR_WEIGHT / variance)
    ) ** 0.25


def _solve_riccati(offsets: np.ndarray, gradients: np.ndarray) -> np.ndarray:
    """F such that Σ = F Fᵀ solves Σ G Σ = X, for the summed outer products X and G."""
    xp, positions, fisher = offsets.__array_namespace__(), offsets @ offsets.T, gradients @ gradients.T
    larger = xp.maximum(positions.diagonal(), fisher.diagonal()) + 1e-100

    def add_ridge(matrix: np.ndarray) -> np.ndarray:
        # A coordinate whose position or gradient is constant carries no information, and keeps its scale.
        diagonal = matrix.diagonal()
        return matrix + xp.diag(xp.where(diagonal < 1e-6 * larger, larger - diagonal, RIDGE * diagonal))

    lower = xp.linalg.cholesky(add_ridge(fisher))
    values, vectors = xp.linalg.eigh(lower.T @ add_ridge(positions) @ lower)
    return xp.linalg.solve(lower.T, vectors * xp.maximum(values, 1e-15 * values[-1]) ** 0.25)


def _fit_dense(scale: np.ndarray, samples: CenteredSamples) -> Metric:
    return Metric(scale, _solve_riccati(samples.offsets / scale, samples.gradients * scale))


def _fit_low_rank(scale: np.ndarray, samples: CenteredSamples) -> Metric:
    """Half of the points choose a subspace, and the others solve the dense problem in it."""
    scaled = CenteredSamples(samples.offsets / scale, samples.gradients * scale)
    choosing, solving = scaled.select_fraction(0, 0.5), scaled.select_fraction(0.5, 1)
    width = max(1, min(RANK, solving.point_count // 8))
    subspace = np.linalg.qr(np.hstack([_find_leading_directions(side, width) for side in choosing]))[0]
    vectors, sds, _ = np.linalg.svd(_solve_riccati(*(subspace.T @ side for side in solving)))
    order = np.argsort(-np.abs(np.log(sds)))[:RANK]
    basis, stretch = np.zeros((len(scale), RANK)), np.zeros((RANK, 1))
    basis[:, : len(order)] = subspace @ vectors[:, order]
    stretch[: len(order), 0] = np.where(np.abs(np.log(sds[order])) > 0.2, sds[order] - 1, 0)
    return Metric(scale, None, basis, stretch)


def _find_leading_directions(columns: np.ndarray, count: int) -> np.ndarray:
    directions = columns[:, :: max(1, columns.shape[1] // count)][:, :count]
    for _ in range(3):
        directions = np.linalg.qr(columns @ (columns.T @ directions))[0]
    return directions


def _fit_covariance(old: Metric, samples: CenteredSamples) -> Metric:
    """Without gradients: shrink the sample covariance towards the old metric."""
    whitened = old.whiten(samples.offsets)
    values, vectors = np.linalg.eigh(whitened @ whitened.T / samples.point_count)
    logs = np.log(np.maximum(values, PRIOR_WEIGHT))
    logs = logs.mean() + (logs - logs.mean()) * samples.point_count / (samples.point_count + 4 * len(logs))
    factor = old.apply_factor(vectors * np.exp(logs / 2))
    scale = np.linalg.norm(factor, axis=1, keepdims=True)
    return Metric(scale, factor / scale)
