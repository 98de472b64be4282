"""Metropolis with Gaussian jumps."""

from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from jaxmcmc import checks, keys
from jaxmcmc.adaptation.walk import WalkAdaptation
from jaxmcmc.kernels.base import Kernel
from jaxmcmc.kernels.integer_starts import convert_to_continuous
from jaxmcmc.kernels.metropolis import MetropolisTransition
from jaxmcmc.kernels.unconstrained import trace_unconstrained_density, wrap_unconstrained
from jaxmcmc.metric import use_full_precision
from jaxmcmc.protocols import Transition
from jaxmcmc.target import Target
from jaxmcmc.trees import PyTree, Shape, align_with_entries, convert_to_floats, unstack_entries


@dataclass(frozen=True, eq=False)
class RandomWalk(Kernel):
    """Metropolis with Gaussian proposals.

    Args:
        scale: Their standard deviation: a number, or a pytree like the position whose leaves are numbers or
            arrays. Without it, warm-up adapts their covariance matrix.
    """

    scale: PyTree = None

    def build_adaptation(self) -> WalkAdaptation | None:
        return WalkAdaptation() if self.scale is None else None

    def __post_init__(self) -> None:
        if self.is_adaptive:
            return
        if not jax.tree.leaves(self.scale):
            raise ValueError(f"scale must be a number or a pytree of them, but got {self.scale!r}. Try 0.5.")
        checks.require_each(
            checks.convert_to_arrays(self.scale, "scale"),
            lambda scale: (scale > 0) & np.isfinite(scale),
            name="scale",
            rule="positive and finite",
            advice="Try about 2.4 / sqrt(dimensions) times the target's standard deviation.",
        )

    def convert_start(self, target: Target, position: PyTree, chains: Shape) -> PyTree:
        return (
            convert_to_continuous(target, position, chains, "RandomWalk()")
            if self.is_adaptive
            else convert_to_floats(position)
        )

    def build(self, target: Target, position: PyTree) -> Transition:
        if self.is_adaptive:
            density, size = trace_unconstrained_density(target, position, with_gradient=False)
            inner = MetropolisTransition(density, TunedJump(size))
            return wrap_unconstrained(inner, target, position, WalkAdaptation(size), uses_gradient=False)
        for support, leaf in zip(jax.tree.leaves(target.supports), jax.tree.leaves(position), strict=False):
            if support.has_measure_zero(leaf.shape):
                raise ValueError(
                    f"RandomWalk(scale) cannot sample {support.name}'s support, {support.constraint}. "
                    "Leave out the scale, or use jm.HMC(): both move within it."
                )
        scale = checks.broadcast_to_entries(self.scale, position, "scale")
        return MetropolisTransition(target.trace(position), GaussianJump(convert_to_floats(scale)))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class GaussianJump:
    scale: Any  # (entry,)

    def draw_noise(self, key: jax.Array, steps: int, chains: Shape) -> jax.Array:
        return keys.normal(key, (steps, len(self.scale), *chains))

    def __call__(self, noise: jax.Array, position: PyTree, chains: Shape, params: Any = None) -> PyTree:
        jumps = unstack_entries(noise * align_with_entries(self.scale, chains), position, chains)
        return jax.tree.map(lambda x, jump: x + jump.astype(x.dtype), position, jumps)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class TunedJump:
    size: int = field(metadata={"static": True})

    def draw_noise(self, key: jax.Array, steps: int, chains: Shape) -> jax.Array:
        return keys.normal(key, (steps, self.size, *chains))

    def __call__(self, noise: jax.Array, position: jax.Array, chains: Shape, params: Any = None) -> jax.Array:
        with use_full_precision():
            return position + params[""].step_size * params[""].metric.apply_factor(noise.astype(float))
