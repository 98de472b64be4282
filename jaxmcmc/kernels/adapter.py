"""Run another library's kernel."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp

from jaxmcmc import checks
from jaxmcmc.kernels.base import Kernel
from jaxmcmc.protocols import KernelState, StepInfo
from jaxmcmc.target import Target
from jaxmcmc.trees import PyTree


@dataclass(frozen=True)
class Adapter(Kernel):
    """Run any algorithm with BlackJAX's `init(position)` and `step(key, state)`.

    Args:
        make: `f(logdensity)`, which returns the algorithm. Its state must have a `position`. Also used, if
            they exist: `state.logdensity`, and the info's `acceptance_rate`, `is_divergent` and
            `num_integration_steps`.
    """

    make: Callable[..., Any]

    def __post_init__(self) -> None:
        checks.require_function("make", self.make, "f(logdensity)")

    def init_state(self, position: PyTree, target: Target) -> KernelState:
        algorithm = self._make_algorithm(target, lambda value: ~jnp.isfinite(value))
        return _convert_state(algorithm.init(position), target)

    def take_step(
        self, key: jax.Array, state: KernelState, params: None, target: Target
    ) -> tuple[KernelState, StepInfo]:
        moved, info = self._make_algorithm(target, jnp.isnan).step(key, state.extra)
        pairs = zip(jax.tree.leaves(moved.position), jax.tree.leaves(state.position), strict=True)
        has_moved = reduce(jnp.logical_or, (jnp.any(new != old) for new, old in pairs))
        return _convert_state(moved, target), StepInfo(
            acceptance_rate=jnp.asarray(getattr(info, "acceptance_rate", has_moved), float),
            is_divergent=getattr(info, "is_divergent", None),
            gradient_count=getattr(info, "num_integration_steps", None),
        )

    def _make_algorithm(self, target: Target, is_excluded: Callable[..., Any]) -> Any:
        def compute_logdensity(position: PyTree) -> jax.Array:
            value = target.compute_logdensity(position)
            return jnp.where(is_excluded(value), -jnp.inf, value)

        algorithm = self.make(compute_logdensity)
        if not (hasattr(algorithm, "init") and hasattr(algorithm, "step")):
            raise TypeError(f"make must return an object with init and step, but returned {algorithm!r:.80}.")
        return algorithm


def _convert_state(inner: Any, target: Target) -> KernelState:
    value = inner.logdensity if hasattr(inner, "logdensity") else target.compute_logdensity(inner.position)
    return KernelState(inner.position, value, extra=inner)
