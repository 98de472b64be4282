"""An independence Metropolis-Hastings step, proposing from a Gaussian mixture fitted to the known modes."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp

from jaxmcmc import keys
from jaxmcmc.adaptation.modes import Mixture
from jaxmcmc.kernels.metropolis import accept_or_reject
from jaxmcmc.metric import use_full_precision
from jaxmcmc.protocols import KernelState, StepInfo
from jaxmcmc.tracing import Traced
from jaxmcmc.trees import PyTree, Shape


def draw_jump_noise(key: jax.Array, steps: int, size: int, chains: Shape) -> PyTree:
    normal_key, uniform_key = jax.random.split(key)
    return keys.normal(normal_key, (steps, size, *chains)), keys.uniform(
        uniform_key, (steps, 2, *chains), float
    )


def take_jump(
    noise: PyTree,
    state: KernelState,
    unconstrained: tuple[jax.Array, Any],
    mixture: Mixture,
    evaluate: Callable[[jax.Array], tuple[KernelState, Any]],
) -> tuple[KernelState, StepInfo]:
    """One jump.

    Args:
        noise: One step of `draw_jump_noise`.
        state: The current state.
        unconstrained: Its unconstrained coordinates, and the log Jacobian that its density leaves out.
        mixture: The proposal.
        evaluate: The state and that log Jacobian at other unconstrained coordinates.
    """
    (normal, (mode_uniform, uniform)), (current, log_jacobian) = noise, unconstrained
    mixture = jax.tree.map(jnp.asarray, mixture)  # a tuned kernel holds NumPy arrays
    cumulative_weights = jnp.cumsum(mixture.weights) - mixture.weights

    def draw_from_mode(mode: jax.Array, drawn: jax.Array) -> jax.Array:
        point = mixture.means[mode][:, None] + mixture.factors[mode] @ normal.astype(float)
        return jnp.where(mode_uniform >= cumulative_weights[mode], point, drawn)

    def add_mode_density(mode: jax.Array, totals: list[jax.Array]) -> list[jax.Array]:
        inverse = mixture.inverses[mode]
        log_peak = jnp.log(mixture.weights[mode]) + jnp.log(jnp.diagonal(inverse)).sum()
        squares = (
            jnp.sum((inverse @ (x - mixture.means[mode][:, None])) ** 2, axis=0) for x in (current, proposal)
        )
        return [
            jnp.logaddexp(total, log_peak - square / 2) for total, square in zip(totals, squares, strict=True)
        ]

    with use_full_precision():
        proposal = jax.lax.fori_loop(0, mixture.count, draw_from_mode, current)
        log_reverse, log_forward = jax.lax.fori_loop(
            0, mixture.count, add_mode_density, [jnp.full_like(mode_uniform, -jnp.inf)] * 2
        )
    proposed, new_log_jacobian = evaluate(proposal)
    log_ratio = proposed.logdensity + new_log_jacobian - state.logdensity - log_jacobian
    return accept_or_reject(jnp.log(uniform), log_ratio + log_reverse - log_forward, proposed, state)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Jump:
    """The jump of a state in constrained space."""

    constrain: Traced  # from unconstrained coordinates to the position, with the log Jacobian
    size: int = field(metadata={"static": True})

    def draw_noise(self, key: jax.Array, steps: int, chains: Shape) -> PyTree:
        return draw_jump_noise(key, steps, self.size, chains)

    def move(
        self, noise: PyTree, state: KernelState, unconstrained: tuple, mixture: Mixture, logdensity: Traced
    ) -> KernelState:
        def evaluate(proposal: jax.Array) -> tuple[KernelState, jax.Array]:
            position, log_jacobian = self.constrain(proposal)
            return KernelState(position, logdensity(position).astype(float)), log_jacobian

        return take_jump(noise, state, unconstrained, mixture, evaluate)[0]
