"""A kernel with the parameters that a run's warm-up found."""

from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp

from jaxmcmc import checks
from jaxmcmc.kernels.base import Kernel
from jaxmcmc.protocols import KernelState, StepInfo, Transition
from jaxmcmc.target import Target
from jaxmcmc.trees import PyTree, Shape, is_float


@dataclass(frozen=True, eq=False, repr=False)
class TunedKernel(Kernel):
    """`kernel` with fixed `params`, by block name. It applies the `supports` of the run that adapted it."""

    kernel: Kernel
    params: dict[str, PyTree]
    supports: PyTree
    position: PyTree  # one chain's shapes and dtypes

    def __repr__(self) -> str:
        return f"TunedKernel({self.kernel!r})"

    @property
    def tempering_obstacle(self) -> str:
        return "a tuned kernel, whose parameters suit the target itself"

    def convert_start(self, target: Target, position: PyTree, chains: Shape) -> PyTree:
        shapes, expected = (
            jax.tree.map(lambda leaf, rank=rank: str(leaf.shape[: leaf.ndim - rank]), tree)
            for tree, rank in ((position, len(chains)), (self.position, 0))
        )
        if shapes != expected:
            raise ValueError(
                f"init must have the shapes that the kernel was tuned for, {expected}, not {shapes}."
            )
        for given, own in zip(jax.tree.leaves(target.supports), jax.tree.leaves(self.supports), strict=False):
            if given.constraint is not None and given.constraint != own.constraint:
                raise ValueError(
                    f"constraints gives {given.name} the support {given.constraint}, but the kernel was "
                    f"tuned for {own.constraint or 'no constraint'}. Pass the constraints of that run."
                )
        return jax.tree.map(
            lambda x, like: x.astype(float if is_float(like) else like.dtype), position, self.position
        )

    def build(self, target: Target, position: PyTree) -> Transition:
        inner = self.kernel.build(replace(target, supports=self.supports), position)
        params = checks.cast_to_working_precision(self.params, "params")
        return FixedParams(inner, params, jax.tree.leaves(position)[0].ndim)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class FixedParams(Transition):
    """Adaptive transitions need a chain axis, so one is added under `Kernel.bind`."""

    inner: Transition
    params: dict[str, PyTree]
    first_leaf_rank: int = field(metadata={"static": True})

    @property
    def replica_count(self) -> int:
        return self.inner.replica_count

    @property
    def info_template(self) -> StepInfo:
        return self.inner.info_template

    def init(self, position: PyTree) -> KernelState:
        if jax.tree.leaves(position)[0].ndim > self.first_leaf_rank:
            return self.inner.init(position)
        return _remove_chain_axis(self.inner.init(_add_chain_axis(position)))

    def draw_noise(self, key: jax.Array, steps: int, chains: Shape) -> PyTree:
        return self.inner.draw_noise(key, steps, chains or (1,))

    def move(self, noise: PyTree, state: KernelState, params: dict) -> tuple[KernelState, StepInfo]:
        if state.logdensity.ndim:
            return self.inner.move(noise, state, self.params)
        return _remove_chain_axis(self.inner.move(noise, _add_chain_axis(state), self.params))


def _add_chain_axis(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: jnp.asarray(leaf)[..., None], tree)


def _remove_chain_axis(tree: PyTree) -> Any:
    return jax.tree.map(lambda leaf: leaf[..., 0] if jnp.ndim(leaf) else leaf, tree)
