"""Turn a kernel that is written for one chain, with `init_state` and `take_step`, into a transition."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmcmc import checks, keys, supports
from jaxmcmc.kernels.metropolis import accept_or_reject, sanitize_logdensity
from jaxmcmc.kernels.unconstrained import describe_unconstrained, wrap_unconstrained
from jaxmcmc.population import PerChain
from jaxmcmc.protocols import Chains, KernelState, Snapshot, StepInfo, Transition
from jaxmcmc.target import Target
from jaxmcmc.tracing import Traced
from jaxmcmc.trees import PyTree, Shape, describe


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class TracedTransition(Transition):
    init_state: Traced
    take_step: Traced

    @property
    def info_template(self) -> StepInfo:
        return jax.tree.map(lambda _: False, self.take_step.returns[1])

    def init(self, position: PyTree) -> KernelState:
        state = self.init_state(position)
        return state._replace(logdensity=sanitize_logdensity(state.logdensity))

    def draw_noise(self, key: jax.Array, steps: int, chains: Shape) -> jax.Array:
        return keys.draw_key_data(key, steps, chains)

    def move(self, noise: jax.Array, state: KernelState, params: dict) -> tuple[KernelState, StepInfo]:
        proposed, info = self.take_step(noise, state, params.get(""))
        # The kernel has decided already. This only undoes a move to a density that is not finite.
        state, guard = accept_or_reject(0.0, jnp.zeros_like(proposed.logdensity), proposed, state)
        return state, info._replace(
            acceptance_rate=guard.acceptance_rate * info.acceptance_rate,
            is_nan=guard.is_nan | info.is_nan,
            is_infinite=guard.is_infinite | info.is_infinite,
        )


def trace_kernel(kernel: Any, target: Target, position: PyTree) -> Transition:
    target.trace(position)  # for its validation, which would otherwise fail deep inside the kernel
    if (adaptation := kernel.build_adaptation()) is None:
        return _trace_methods(kernel, target, position, lambda target: target, lambda state: None)
    arrangement, constraints, vector = describe_unconstrained(target, position)

    def unconstrain_target(target: Target) -> Target:
        def compute_logdensity(vector: jax.Array) -> jax.Array:
            position, log_jacobian = supports.constrain(vector, arrangement, constraints)
            return target.compute_logdensity(position) + log_jacobian

        return Target(compute_logdensity)

    def describe_params(state: KernelState) -> PyTree:
        """Their shapes and dtypes, from an adaptation state for placeholder chains."""
        points = np.random.default_rng(0).normal(size=(vector.size, 4))
        snapshot = Snapshot(points[0], points, None if state.gradient is None else -points)
        params = adaptation.get_params(adaptation.init_state(Chains([snapshot])))
        return jax.tree.map(lambda x: np.asarray(x.tree[0] if isinstance(x, PerChain) else x), params)

    inner = _trace_methods(kernel, target.without_supports(), vector, unconstrain_target, describe_params)
    return wrap_unconstrained(
        inner, target, position, adaptation, inner.init_state.returns.gradient is not None
    )


def _trace_methods(
    kernel: Any,
    target: Target,
    position: PyTree,
    derive_target: Callable[[Target], Target],
    describe_params: Callable[[KernelState], PyTree],
) -> TracedTransition:
    name = type(kernel).__name__

    def convert_state(state: Any, method: str) -> KernelState:
        if not isinstance(state, KernelState):
            raise TypeError(f"{name}.{method} must return a jm.KernelState, but returned {state!r:.80}.")
        return state._replace(logdensity=jnp.asarray(state.logdensity, float))

    def init_state(position: PyTree, target: Target) -> KernelState:
        return convert_state(kernel.init_state(position, derive_target(target)), "init_state")

    def take_step(key: jax.Array, state: KernelState, params: PyTree, target: Target) -> PyTree:
        returned = kernel.take_step(key, state, params, derive_target(target))
        if not (isinstance(returned, tuple) and len(returned) == 2 and isinstance(returned[1], StepInfo)):
            raise TypeError(
                f"{name}.take_step must return a jm.KernelState and a jm.StepInfo, but returned "
                f"{returned!r:.80}."
            )
        state, info = returned
        if not isinstance(info.extras, dict | None):
            raise TypeError(
                f"{name}.take_step must return a dict as StepInfo.extras, not {info.extras!r:.80}."
            )
        return convert_state(state, "take_step"), jax.tree.map(jnp.asarray, info)

    traced_init = target.trace_with(init_state, position)
    state = traced_init.returns
    checks.require_same_layout(f"{name}.init_state", state.position, describe(position))
    traced_step = target.trace_with(take_step, state, describe_params(state), random=True)
    checks.require_same_layout(f"{name}.take_step", traced_step.returns[0], state)
    for path, leaf in jax.tree.leaves_with_path(traced_step.returns[1]):
        if leaf.shape:
            raise ValueError(
                f"{name}.take_step must return scalars in its StepInfo, but "
                f"{jax.tree_util.keystr(path, simple=True, separator='.')} has shape {leaf.shape}."
            )
    return TracedTransition(traced_init, traced_step)
