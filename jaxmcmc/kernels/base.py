"""The base class of all kernels, and a kernel bound to a density for use in one's own loop."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from jaxmcmc import checks, keys
from jaxmcmc.kernels.integer_starts import convert_to_continuous
from jaxmcmc.kernels.traced import trace_kernel
from jaxmcmc.protocols import Adaptation, KernelState, StepInfo, Transition
from jaxmcmc.target import Target
from jaxmcmc.trees import PyTree, Shape, convert_to_floats, describe_one_chain, is_float


class Kernel:
    """A Markov transition. A subclass defines `take_step` for one chain, in JAX.

    A kernel with an adaptation moves a vector of unconstrained coordinates, and its target includes the log
    Jacobian. Any other kernel moves the position as the user wrote it.
    """

    def init_state(self, position: PyTree, target: Target) -> KernelState:
        """One chain's state at a position.

        Args:
            position: The position, or the vector of unconstrained coordinates.
            target: The density, as `target.compute_logdensity(position)`.
        """
        return KernelState(position, target.compute_logdensity(position))

    def take_step(
        self, key: jax.Array, state: KernelState, params: PyTree, target: Target
    ) -> tuple[KernelState, StepInfo]:
        """One transition of one chain. It must keep the structure, shapes and dtypes of `state`.

        Args:
            key: A JAX key for this chain and step.
            state: The current state.
            params: The adaptation's `get_params`, or None without an adaptation.
            target: The density, as `target.compute_logdensity(position)`.
        """
        raise TypeError(f"{type(self).__name__} must define take_step(key, state, params, target).")

    def build_adaptation(self) -> Adaptation | None:
        """The adaptation that learns `params` in warm-up, or None."""
        return None

    def bind(self, logdensity: Callable[..., Any] | None, data: PyTree = None) -> BoundKernel:
        """Pure `init` and `step` functions for one chain, for your own `jit`, `scan` and `vmap`.

        Args:
            logdensity: As for `jm.sample`.
            data: As for `jm.sample`.
        """
        if self.is_adaptive:
            raise TypeError(
                f"bind needs a kernel that does not adapt, but {type(self).__name__} tunes itself from many "
                "chains. Run jm.sample, and bind result.tuned_kernel."
            )
        return BoundKernel(self, Target(logdensity, checks.convert_to_arrays(data, "data")))

    @property
    def is_adaptive(self) -> bool:
        return self.build_adaptation() is not None

    @property
    def tempering_obstacle(self) -> str | None:
        """Why `Tempered` cannot wrap this kernel, if it cannot."""
        return None

    def with_replicas(self, count: int) -> Kernel:
        return self

    def convert_start(self, target: Target, position: PyTree, chains: Shape) -> PyTree:
        """Validate the initial positions, shaped (..., *chains), and cast them to the kernel's dtypes.

        An integer start is kept if the kernel can be traced with it, and is otherwise cast to floats.
        """
        if self.build_adaptation() is not None:
            return convert_to_continuous(target, position, chains, type(self).__name__)
        if all(map(is_float, jax.tree.leaves(position))):
            return position
        try:
            self.build(target, describe_one_chain(position, chains))
        except (TypeError, ValueError) as integer_error:
            try:
                self.build(target, describe_one_chain(convert_to_floats(position), chains))
            except TypeError, ValueError:
                raise integer_error from None
            return convert_to_floats(position)
        return position

    def build(self, target: Target, position: PyTree) -> Transition:
        """Trace the kernel for one chain's shapes. An override can generate noise for many steps at once."""
        return trace_kernel(self, target, position)


@dataclass(frozen=True, eq=False)
class BoundKernel:
    kernel: Kernel
    target: Target

    def init(self, position: PyTree) -> KernelState:
        position = checks.read_position(position)
        position = jax.tree.map(jnp.asarray, self.kernel.convert_start(self.target, position, ()))
        position = jax.tree.map(lambda leaf: leaf.astype(leaf.dtype), position)  # no weak types in a scan
        return self.kernel.build(self.target, position).init(position)

    def step(self, key: jax.Array, state: KernelState) -> tuple[KernelState, StepInfo]:
        transition = self.kernel.build(self.target, state.position)
        noise = transition.draw_noise(keys.make_stream_key(jax.random.bits(key, (2,), "uint32")), 1, ())
        return transition.move(jax.tree.map(lambda leaf: leaf[0], noise), state, {})
