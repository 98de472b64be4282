"""Metropolis and Metropolis-Hastings with the user's own proposal."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax

from jaxmcmc import checks, keys
from jaxmcmc.kernels.base import Kernel
from jaxmcmc.kernels.metropolis import MetropolisTransition
from jaxmcmc.protocols import Transition
from jaxmcmc.target import Target
from jaxmcmc.tracing import Traced, trace, trace_random
from jaxmcmc.trees import PyTree, Shape


@dataclass(frozen=True)
class Metropolis(Kernel):
    """Metropolis with a symmetric proposal.

    Args:
        propose: `f(key, position)`, which returns the proposed position.
    """

    propose: Callable[..., PyTree]

    def __post_init__(self) -> None:
        checks.require_function("propose", self.propose, "f(key, position)")

    def build(self, target: Target, position: PyTree) -> Transition:
        return MetropolisTransition(target.trace(position), _trace_proposal(self.propose, target, position))


@dataclass(frozen=True)
class MetropolisHastings(Kernel):
    """Metropolis-Hastings.

    Args:
        propose: `f(key, position)`, which returns the proposed position.
        log_proposal: `f(to, start)`, the log density of proposing `to` from `start`.
    """

    propose: Callable[..., PyTree]
    log_proposal: Callable[..., Any]

    def __post_init__(self) -> None:
        checks.require_function("propose", self.propose, "f(key, position)")
        checks.require_function("log_proposal", self.log_proposal, "f(to, start)")

    def build(self, target: Target, position: PyTree) -> Transition:
        proposal = _trace_proposal(self.propose, target, position)
        checks.require_arguments("log_proposal", self.log_proposal, "to", "start", data=target.data)
        log_proposal = trace(self.log_proposal, position, position, data=target.data)
        checks.require_scalar("log_proposal", log_proposal.returns)
        return MetropolisTransition(target.trace(position), proposal, log_proposal)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class UserProposal:
    propose: Traced

    def draw_noise(self, key: jax.Array, steps: int, chains: Shape) -> jax.Array:
        return keys.draw_key_data(key, steps, chains)

    def __call__(self, noise: jax.Array, position: PyTree, chains: Shape, params: Any = None) -> PyTree:
        return self.propose(noise, position)


def _trace_proposal(propose: Callable[..., PyTree], target: Target, position: PyTree) -> UserProposal:
    checks.require_arguments("propose", propose, "key", "position", data=target.data)
    traced = trace_random(propose, position, data=target.data)
    checks.require_same_layout("propose", traced.returns, position)
    return UserProposal(traced)
