"""A draw from the full conditional, which the user supplies."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmcmc import checks, keys
from jaxmcmc.kernels.base import Kernel
from jaxmcmc.kernels.metropolis import sanitize_logdensity
from jaxmcmc.protocols import KernelState, StepInfo, Transition
from jaxmcmc.target import Target
from jaxmcmc.tracing import Traced
from jaxmcmc.trees import PyTree, Shape, describe, is_float


@dataclass(frozen=True)
class Exact(Kernel):
    """A direct draw from a block's full conditional.

    Args:
        draw: `f(key, position)`, which gets the joint position and returns the block's new value. For a block
            of several names that is a dict, or a tuple in the order of the names.
    """

    draw: Callable[..., PyTree]

    def __post_init__(self) -> None:
        checks.require_function("draw", self.draw, "f(key, position)")

    @property
    def tempering_obstacle(self) -> str:
        return "Exact, which draws from the target itself, and so cannot sample a tempered one"

    def build(self, target: Target, position: PyTree) -> Transition:
        checks.require_arguments("draw", self.draw, "key", "position", data=target.data)
        names = target.blocks[-1].key if target.blocks else None

        def redraw(key: jax.Array, value: PyTree, target: Target) -> PyTree:
            new = target.call_with_data(self.draw, key, target.assemble_position(value))
            if isinstance(names, tuple) and isinstance(new, tuple) and len(new) == len(names):
                new = dict(zip(names, new, strict=True))
            structure: Any = jax.tree.structure(value)
            has_same_structure = structure == jax.tree.structure(new)
            return jax.tree.map(_cast_if_lossless, new, value) if has_same_structure else new

        traced = target.trace_with(redraw, position, random=True)
        entry = names if isinstance(names, str) else "x"
        checks.require_same_layout("Exact's draw", traced.returns, describe(position), entry)
        return ExactTransition(traced, target.trace_or_zero(position))


def _cast_if_lossless(new: jax.Array, old: jax.Array) -> jax.Array:
    new = jnp.asarray(new)
    is_lossy = (is_float(new) and not is_float(old)) or (old.dtype == np.bool_ and new.dtype != np.bool_)
    return new if is_lossy else new.astype(old.dtype)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class ExactTransition(Transition):
    redraw: Traced
    logdensity: Traced

    @property
    def reads_logdensity(self) -> bool:
        return False

    def init(self, position: PyTree) -> KernelState:
        return KernelState(position, sanitize_logdensity(self.logdensity(position)))

    def draw_noise(self, key: jax.Array, steps: int, chains: Shape) -> jax.Array:
        return keys.draw_key_data(key, steps, chains)

    def move(self, noise: jax.Array, state: KernelState, params: dict) -> tuple[KernelState, StepInfo]:
        return self.init(self.redraw(noise, state.position)), StepInfo(jnp.ones_like(state.logdensity))
