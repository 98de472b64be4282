"""Fusion barriers, for operations that run slower when XLA's CPU compiler fuses them."""

from collections.abc import Callable
from typing import Any

import jax

from jaxmcmc.jax_compat import set_xla_metadata


def call_without_inlining(function: Callable[..., Any], *args: Any) -> Any:
    """Call a jitted `function` without inlining it, or the jitted functions that it calls."""
    if jax.default_backend() != "cpu":
        return function(*args)
    with set_xla_metadata(inlineable="false"):
        return function(*args)


def materialize(value: jax.Array) -> jax.Array:
    """Materialize `value`. XLA would recompute a cheap log density, unvectorized, in each consumer."""
    return call_without_inlining(_materialize, value)


@jax.jit
def _materialize(value: jax.Array) -> jax.Array:
    return value


FUSION_BARRIER_NAME = "_materialize"  # identifies the call in a jaxpr
