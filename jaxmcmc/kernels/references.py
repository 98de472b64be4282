"""The reference distribution of a tempering ladder, which can be sampled directly."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmcmc import checks, keys, supports
from jaxmcmc.kernels.base import Kernel
from jaxmcmc.kernels.enumeration import Enumerate
from jaxmcmc.kernels.gibbs import Gibbs
from jaxmcmc.kernels.lattice_walk import LatticeWalk
from jaxmcmc.proposal import Proposal
from jaxmcmc.supports import Arrangement, Support
from jaxmcmc.target import Block
from jaxmcmc.trees import PyTree, is_float

DEFAULT_SCALE, CONSTRAINED_SCALE = 10.0, 2.5  # the minimum scale of an unconstrained coordinate


@dataclass(frozen=True, eq=False)
class Reference:
    """The user's distribution, or uniform on finite entries and Student's t on unconstrained coordinates."""

    distribution: Proposal | None
    structure: Any
    leaves: list[Any]  # shapes and dtypes
    supports: list[Support]
    values: list[Any]  # for each leaf: a range or an array of its values, or None

    @classmethod
    def create(cls, distribution: Any, kernel: Kernel, support_tree: PyTree, position: PyTree) -> Reference:
        leaves, structure = jax.tree.flatten(position)
        leaf_supports = jax.tree.leaves(support_tree)
        kernel_values = structure.flatten_up_to(_get_finite_values(kernel, position))  # type: ignore[attr-defined]
        values = [
            _get_declared_values(s, leaf) if v is None else v
            for v, s, leaf in zip(kernel_values, leaf_supports, leaves, strict=True)
        ]
        for support, leaf, finite in zip(leaf_supports, leaves, values, strict=True):
            if distribution is None and finite is None and not is_float(leaf):
                raise ValueError(
                    f"Tempered needs a reference, since it cannot tell which integers {support.name} may "
                    "take. Pass one, or declare jm.constraints.integer_interval(low, high)."
                )
        proposal = None if distribution is None else Proposal(distribution, "reference")
        return cls(proposal, structure, leaves, leaf_supports, values)

    @property
    def min_scales(self) -> np.ndarray:
        scales = [
            DEFAULT_SCALE if constraint is None else CONSTRAINED_SCALE for constraint in self._constraints
        ]
        return np.repeat(np.array(scales), np.array(self._arrangement.sizes, int))

    @property
    def is_continuous(self) -> bool:
        return len(self._continuous_indices) == len(self.leaves)

    def unconstrain(self, position: PyTree) -> tuple[jax.Array, jax.Array]:
        """The unconstrained coordinates of the continuous entries, and the log Jacobian there."""
        if not self._continuous_indices:
            return jnp.zeros(0), jnp.zeros(())
        leaves = jax.tree.leaves(position)
        unconstrained = supports.unconstrain(
            [leaves[index] for index in self._continuous_indices], self._constraints
        )
        return unconstrained, supports.constrain(unconstrained, self._arrangement, self._constraints)[1]

    def constrain(self, unconstrained: jax.Array) -> tuple[PyTree, jax.Array]:
        """The inverse of `unconstrain`, if every entry is continuous."""
        leaves, log_jacobian = supports.constrain(unconstrained, self._arrangement, self._constraints)
        return jax.tree.unflatten(self.structure, leaves), log_jacobian

    def logdensity(self, position: PyTree, centre: jax.Array, scale: jax.Array) -> jax.Array:
        if self.distribution:
            return self.distribution.logdensity(position).astype(float)
        unconstrained, log_jacobian = self.unconstrain(position)
        return -1.5 * jnp.sum(jnp.log(2 + ((unconstrained - centre) / scale) ** 2)) - log_jacobian

    def draw_position(self, key: jax.Array, centre: jax.Array, scale: jax.Array) -> PyTree:
        if self.distribution:
            return self._cast_to_position(self.distribution.draw(key))
        continuous_key, *leaf_keys = jax.random.split(key, 1 + len(self.leaves))
        continuous_leaves = iter(())
        if self._continuous_indices:  # with two degrees of freedom, t's quantiles have a closed form
            u = keys.uniform(continuous_key, centre.shape, float)
            unconstrained = centre + scale * (2 * u - 1) / jnp.sqrt(2 * u * (1 - u))
            continuous_leaves = iter(
                supports.constrain(unconstrained, self._arrangement, self._constraints)[0]
            )
        pairs = zip(leaf_keys, self.leaves, self.values, strict=True)
        drawn = [
            next(continuous_leaves) if values is None else _draw_uniform(key, leaf, values)
            for key, leaf, values in pairs
        ]
        return jax.tree.unflatten(self.structure, drawn)

    def _cast_to_position(self, drawn: PyTree) -> PyTree:
        position = jax.tree.unflatten(self.structure, self.leaves)
        if jax.tree.structure(drawn) == self.structure:
            drawn = jax.tree.map(
                lambda new, old: new.astype(old.dtype) if is_float(new) == is_float(old) else new,
                drawn,
                position,
            )
        checks.require_same_layout("reference.sample", drawn, position)
        return drawn

    @property
    def _continuous_indices(self) -> list[int]:
        return [
            index for index, leaf in enumerate(self.leaves) if self.values[index] is None and is_float(leaf)
        ]

    @property
    def _constraints(self) -> list[Any]:
        return [self.supports[index].constraint for index in self._continuous_indices]

    @property
    def _arrangement(self) -> Arrangement:
        return supports.arrange(
            *([each[index] for index in self._continuous_indices] for each in (self.supports, self.leaves))
        )


def _get_finite_values(kernel: Kernel, position: PyTree) -> PyTree:
    if isinstance(kernel, Gibbs):
        values_by_block = jax.tree.map(lambda leaf: None, position)
        for key, part in kernel.blocks.items():
            values_by_block = Block(key).merge_value(
                _get_finite_values(part, Block(key).get_value(position)), values_by_block
            )
        return values_by_block
    values = range(kernel.low, kernel.high + 1) if isinstance(kernel, LatticeWalk) else None
    return jax.tree.map(lambda leaf: kernel.values if isinstance(kernel, Enumerate) else values, position)


def _get_declared_values(support: supports.Support, leaf: Any) -> range | None:
    constraint = support.constraint
    if leaf.dtype == bool or type(constraint).__name__ == "_Boolean":
        return range(2)
    if support.is_discrete and hasattr(constraint, "lower_bound") and hasattr(constraint, "upper_bound"):
        return range(int(np.min(constraint.lower_bound)), int(np.max(constraint.upper_bound)) + 1)
    return None


def _draw_uniform(key: jax.Array, leaf: Any, values: Any) -> jax.Array:
    index = jax.random.randint(key, leaf.shape, 0, len(values))
    return (values.start + index if isinstance(values, range) else jnp.asarray(values)[index]).astype(
        leaf.dtype
    )
