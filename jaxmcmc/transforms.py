"""Bijections onto constrained supports. These replace NumPyro's where its own lose digits near a bound."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxmcmc.trees import Shape


def get_base_constraint(constraint: Any) -> Any:
    from numpyro.distributions import constraints

    while isinstance(constraint, constraints.independent):
        constraint = constraint.base_constraint
    return constraint


def get_transform(constraint: Any) -> Any:
    """A transform with NumPyro's interface and parameterization."""
    from numpyro.distributions import biject_to, constraints, transforms

    constraint = get_base_constraint(constraint)
    if type(constraint) in (constraints.interval, constraints.open_interval):
        return IntervalTransform(constraint.lower_bound, constraint.upper_bound)
    transform = biject_to(constraint)
    if isinstance(transform, transforms.StickBreakingTransform):
        return SimplexTransform()
    if isinstance(transform, transforms.CorrCholeskyTransform):
        return CorrCholeskyTransform()
    return transform


def get_bounds(constraint: Any, shape: Shape) -> tuple[Any, Any]:
    """The lower and upper bounds at which an entry can saturate; infinite where there is none."""
    from numpyro.distributions import constraints

    constraint = get_base_constraint(constraint)
    if constraint is constraints.simplex or constraint is constraints.positive_ordered_vector:
        return 0.0, np.inf
    if constraint is constraints.corr_cholesky or constraint is constraints.lower_cholesky:
        return np.where(np.eye(shape[-1]), 0, -np.inf), np.inf
    if constraint is constraints.corr_matrix:
        upper = np.where(np.eye(shape[-1]), np.inf, 1)
        return -upper, upper
    if constraint.is_discrete:
        return -np.inf, np.inf
    return getattr(constraint, "lower_bound", -np.inf), getattr(constraint, "upper_bound", np.inf)


@dataclass(frozen=True)
class IntervalTransform:
    """A sigmoid, measured from the nearer bound. With infinite bounds, an exponential or the identity."""

    lower: Any
    upper: Any

    def __call__(self, x: jax.Array) -> jax.Array:
        has_lower, has_upper, lower, upper = self._split_bounds(x)
        is_finite = has_lower & has_upper
        from_lower = jnp.where(is_finite, x < 0, has_lower)
        exponential = jnp.exp(jnp.where(is_finite, jnp.where(from_lower, x, -x), (has_lower | has_upper) * x))
        distance = exponential * jnp.where(is_finite, (upper - lower) / (1 + exponential), 1)
        bound, info = jnp.where(from_lower, lower, upper), jnp.finfo(distance.dtype)
        # The density may be infinite on the bound. `saturation` reports any mass that this floor affects.
        distance = jnp.maximum(distance, info.tiny + info.eps * jnp.abs(lax.stop_gradient(bound)))
        return jnp.where(has_lower | has_upper, bound + jnp.where(from_lower, distance, -distance), x)

    def inv(self, y: jax.Array) -> jax.Array:
        has_lower, has_upper, lower, upper = self._split_bounds(y)
        log_above = jnp.log(jnp.where(has_lower, y - lower, 1))
        log_below = jnp.log(jnp.where(has_upper, upper - y, 1))
        return jnp.where(has_lower, log_above - log_below, jnp.where(has_upper, log_below, y))

    def log_abs_det_jacobian(self, x: jax.Array, y: jax.Array) -> jax.Array:
        has_lower, has_upper, lower, upper = self._split_bounds(x)
        is_finite = has_lower & has_upper
        finite = jnp.log(jnp.where(is_finite, upper - lower, 1)) + x - 2 * jax.nn.softplus(x)
        return jnp.where(is_finite, finite, (has_lower | has_upper) * x)

    def inverse_shape(self, shape: Shape) -> Shape:
        return np.broadcast_shapes(shape, np.shape(self.lower), np.shape(self.upper))

    def _split_bounds(self, x: jax.Array) -> tuple[jax.Array, ...]:
        """Whether each bound is finite, then the bounds with 0 for infinity, which keeps gradients finite."""
        bounds = [jnp.asarray(bound, jnp.result_type(x, float)) for bound in (self.lower, self.upper)]
        return *map(jnp.isfinite, bounds), *(jnp.where(jnp.isfinite(bound), bound, 0) for bound in bounds)


class SimplexTransform:
    """Stick breaking in log space, so that every entry keeps its relative precision."""

    def __call__(self, x: jax.Array) -> jax.Array:
        y = jax.nn.softmax(self._compute_log_entries(x))
        return jnp.maximum(y, jnp.finfo(y.dtype).tiny)

    def inv(self, y: jax.Array) -> jax.Array:
        remainders = lax.cumsum(y[..., 1:], y.ndim - 1, reverse=True)
        return jnp.log(y[..., :-1]) - jnp.log(remainders) + self._compute_offsets(remainders)

    def log_abs_det_jacobian(self, x: jax.Array, y: jax.Array) -> jax.Array:
        return self._compute_log_entries(x).sum(axis=-1)

    def inverse_shape(self, shape: Shape) -> Shape:
        return *shape[:-1], shape[-1] - 1

    def _compute_offsets(self, x: jax.Array) -> np.ndarray:
        return np.log(np.arange(x.shape[-1], 0, -1)).astype(x.dtype)

    def _compute_log_entries(self, x: jax.Array) -> jax.Array:
        logits, zero = x - self._compute_offsets(x), jnp.zeros((*x.shape[:-1], 1), x.dtype)
        log_remainders = jnp.cumsum(jax.nn.log_sigmoid(-logits), axis=-1)
        return jnp.concatenate([jax.nn.log_sigmoid(logits), zero], -1) + jnp.concatenate(
            [zero, log_remainders], -1
        )


class CorrCholeskyTransform:
    """Signed stick breaking of each row, with 1 - tanh² in log space."""

    def __call__(self, x: jax.Array) -> jax.Array:
        matrix, _, log_remainders = self._compute_logs(x)
        remainders = jnp.maximum(jnp.exp(log_remainders), jnp.finfo(x.dtype).tiny)
        return (jnp.tanh(matrix) + jnp.eye(matrix.shape[-1], dtype=x.dtype)) * remainders

    def inv(self, y: jax.Array) -> jax.Array:
        rows, columns = np.tril_indices(y.shape[-1], -1)
        remainders = jnp.sqrt(lax.cumsum(y**2, y.ndim - 1, reverse=True))
        return jnp.arcsinh(y[..., rows, columns] / remainders[..., rows, columns + 1])

    def log_abs_det_jacobian(self, x: jax.Array, y: jax.Array) -> jax.Array:
        _, log_sech, log_remainders = self._compute_logs(x)
        return jnp.tril(2 * log_sech + log_remainders, -1).sum(axis=(-2, -1))

    def inverse_shape(self, shape: Shape) -> Shape:
        return *shape[:-2], shape[-1] * (shape[-1] - 1) // 2

    def _compute_logs(self, x: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        """`x` as a strictly lower triangle, its log sech, and the log norm of each suffix of a row."""
        from numpyro.distributions.util import vec_to_tril_matrix

        matrix = vec_to_tril_matrix(x, diagonal=-1)
        log_sech = jnp.log(2.0) - jnp.logaddexp(matrix, -matrix)
        return matrix, log_sech, jnp.cumsum(log_sech, axis=-1) - log_sech
