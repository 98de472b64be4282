"""Exact samplers that vectorize well over chains. They take any JAX key, and work under `jit` and `vmap`.

Invalid parameters raise an error if their values are concrete. Under a transformation they give NaN.
The draws have no gradient with respect to their parameters.
"""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxmcmc import checks, keys
from jaxmcmc.jax_compat import Tracer, use_default_promotion
from jaxmcmc.trees import Shape, is_float

__all__ = ["beta", "categorical", "dirichlet", "gamma", "log_gamma"]

MAX_UNROLLED_CATEGORIES = 32  # categories; an unrolled cumulative sum is elementwise, which XLA vectorizes


def categorical(key: jax.Array, p: Any, shape: Sequence[int] | None = None) -> jax.Array:
    """Draw indices along the last axis of `p`.

    Args:
        key: A JAX key.
        p: Non-negative weights, which need not sum to 1.
        shape: The shape of the result. The default is `p.shape[:-1]`.
    """
    p = _convert_to_floats(p, "p", min_ndim=1)
    checks.require_each(p, lambda x: (x >= 0) & (x < np.inf), "p", "finite and not negative", "Pass no logs.")
    if not isinstance(p, Tracer) and not np.asarray(p).any(axis=-1).all():
        raise ValueError("p must have a positive entry in each row, but has a row of zeros.")
    return _sample_categorical(key, p, _resolve_shape(shape, p.shape[:-1]))


def gamma(key: jax.Array, a: Any, shape: Sequence[int] | None = None) -> jax.Array:
    """Draw from Gamma(a, 1). For a small `a` the draws can underflow to 0: see `log_gamma`.

    Args:
        key: A JAX key.
        a: Positive concentrations.
        shape: The shape of the result. The default is `a.shape`.
    """
    a = _validate_concentrations(a, "a")
    return _sample_gamma(key, a, _resolve_shape(shape, a.shape))


def log_gamma(key: jax.Array, a: Any, shape: Sequence[int] | None = None) -> jax.Array:
    """Draw the logarithms of Gamma(a, 1) variables, which are finite for any small `a`.

    Args:
        key: A JAX key.
        a: Positive concentrations.
        shape: The shape of the result. The default is `a.shape`.
    """
    a = _validate_concentrations(a, "a")
    return _sample_log_gamma(key, a, _resolve_shape(shape, a.shape))


def dirichlet(key: jax.Array, a: Any, shape: Sequence[int] | None = None) -> jax.Array:
    """Draw from Dirichlet(a).

    Args:
        key: A JAX key.
        a: Positive concentrations, with the categories along the last axis.
        shape: The shape of the result without its last axis. The default is `a.shape[:-1]`.
    """
    a = _validate_concentrations(a, "a", min_ndim=1)
    return _sample_dirichlet(key, a, (*_resolve_shape(shape, a.shape[:-1]), a.shape[-1]))


def beta(key: jax.Array, a: Any, b: Any, shape: Sequence[int] | None = None) -> jax.Array:
    """Draw from Beta(a, b).

    Args:
        key: A JAX key.
        a: Positive first concentrations.
        b: Positive second concentrations.
        shape: The shape of the result. The default is the broadcast shape of `a` and `b`.
    """
    a, b = _validate_concentrations(a, "a"), _validate_concentrations(b, "b")
    return _sample_beta(key, a, b, _resolve_shape(shape, a.shape, b.shape))


def inverse_cdf(uniform: jax.Array, p: jax.Array) -> jax.Array:
    """The last index along `p`'s last axis that has a positive weight and starts at or before `uniform`.

    With this definition, rounding cannot give an index that has weight zero or is out of bounds.
    """
    if p.shape[-1] > MAX_UNROLLED_CATEGORIES:
        totals = jnp.cumsum(p, axis=-1)
        starts = jnp.concatenate([jnp.zeros_like(p[..., :1]), totals[..., :-1]], axis=-1)
        possible = (p > 0) & (starts <= uniform[..., None] * totals[..., -1:])
        return jnp.where(possible, jnp.arange(p.shape[-1], dtype=np.int32), 0).max(axis=-1)
    weights = [p[..., k] for k in range(p.shape[-1])]
    ends = list(accumulate(weights))
    threshold = uniform * ends[-1]
    index = jnp.zeros(threshold.shape, np.int32)
    for k in range(1, len(weights)):
        index = jnp.where((weights[k] > 0) & (ends[k - 1] <= threshold), k, index)
    return index


def _jit_sampler(function: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    return jax.jit(use_default_promotion()(function), static_argnames="shape")


@_jit_sampler
def _sample_categorical(key: jax.Array, p: jax.Array, shape: Shape) -> jax.Array:
    # Scaled, so that the sum neither overflows nor underflows when multiplied by the uniform draw.
    largest = p.max(axis=-1, keepdims=True)
    p *= jnp.where(largest > 2.0**60, 2.0**-60, jnp.where(largest < 2.0**-60, 2.0**60, 1))
    return inverse_cdf(keys.uniform(keys.fast_key(key), shape, p.dtype), p)


@_jit_sampler
def _sample_gamma(key: jax.Array, a: jax.Array, shape: Shape) -> jax.Array:
    base, log_scale = _sample_gamma_factors(key, a, shape)
    return base * jnp.exp(log_scale)


@_jit_sampler
def _sample_log_gamma(key: jax.Array, a: jax.Array, shape: Shape) -> jax.Array:
    base, log_scale = _sample_gamma_factors(key, a, shape)
    return jnp.log(base) + log_scale


@_jit_sampler
def _sample_dirichlet(key: jax.Array, a: jax.Array, shape: Shape) -> jax.Array:
    base, log_scale = _sample_gamma_factors(key, a, shape)
    weights = base * jnp.exp(log_scale - log_scale.max(axis=-1, keepdims=True))
    return weights / weights.sum(axis=-1, keepdims=True)


@_jit_sampler
def _sample_beta(key: jax.Array, a: jax.Array, b: jax.Array, shape: Shape) -> jax.Array:
    stacked = jnp.stack([jnp.broadcast_to(a, shape), jnp.broadcast_to(b, shape)])
    base, log_scale = _sample_gamma_factors(key, stacked, stacked.shape)
    return 1 / (1 + base[1] / base[0] * jnp.exp(log_scale[1] - log_scale[0]))


def _sample_gamma_factors(key: jax.Array, a: jax.Array, shape: Shape) -> tuple[jax.Array, jax.Array]:
    """Gamma(a) is `base * exp(log_scale)`, where `base` is Gamma(a + 1) by Marsaglia and Tsang's method.

    Adding 1 makes the method valid for `a` < 1, and keeps the rejection rate under 5%.
    """
    key, dtype = keys.fast_key(key), a.dtype
    valid = (a > 0) & (a < jnp.inf)
    center = jnp.where(valid, a, 1) + 2 / 3

    def propose_draw(attempt_index: Any) -> jax.Array:
        """cbrt(draw / center) - 1, or -1 where the draw is rejected."""
        normal_key, accept_key = jax.random.split(jax.random.fold_in(key, attempt_index))
        y = keys.normal(normal_key, shape, dtype) * lax.rsqrt(9 * center)
        accepted = (y > -1) & (keys.log_uniform(accept_key, shape, dtype) < center * (3 * _log1p_tail(y)))
        return jnp.where(accepted, y, -1)

    def retry_rejected(carry: Any) -> Any:
        attempt_index, y = carry
        return attempt_index + 1, jnp.where(y == -1, propose_draw(attempt_index), y)

    _, y = lax.while_loop(
        lambda carry: carry[1].min(initial=0) == -1, retry_rejected, (1, jnp.full(shape, -1, dtype))
    )
    log_scale = keys.log_uniform(jax.random.fold_in(key, 0), shape, dtype) / a
    return jnp.where(valid, center * (1 + y) ** 3, jnp.nan), jnp.maximum(log_scale, jnp.finfo(dtype).min)


def _log1p_tail(y: jax.Array) -> jax.Array:
    """log(1 + y) without the first three terms of its series, which would cancel when y is small."""
    series = -(y**4) * (1 / 4 - y * (1 / 5 - y * (1 / 6 - y * (1 / 7 - y / 8))))
    direct = jnp.log(1 + y) - y * (1 - y * (1 / 2 - y / 3))
    return jnp.where(jnp.abs(y) < (0.1 if y.dtype == np.float32 else 0.01), series, direct)


def _convert_to_floats(values: Any, name: str, min_ndim: int = 0) -> jax.Array:
    with jax.ensure_compile_time_eval():  # a constant stays visible to the checks under jit
        array = jnp.asarray(values)
        array = array.astype(jnp.promote_types(array.dtype, np.float32) if is_float(array) else float)
    if array.ndim < min_ndim or (min_ndim and not array.shape[-1]):
        raise ValueError(f"{name} must have a last axis of categories, but has shape {array.shape}.")
    return array


def _validate_concentrations(values: Any, name: str, min_ndim: int = 0) -> jax.Array:
    array = _convert_to_floats(values, name, min_ndim)
    checks.require_each(array, lambda x: (x > 0) & (x < np.inf), name, "positive and finite", "Try 1.")
    return array


def _resolve_shape(shape: Sequence[int] | None, *parameters: Shape) -> Shape:
    broadcast = jnp.broadcast_shapes(*parameters, tuple(shape or ()))
    if shape is not None and broadcast != tuple(shape):
        raise ValueError(
            f"shape must be one that the parameters broadcast to, such as {broadcast}, not {shape}."
        )
    return broadcast
