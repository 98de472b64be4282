"""The log density and its data: the joint target, or the conditional target of one Gibbs block."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp

from jaxmcmc import checks
from jaxmcmc.supports import get_constraints, is_inside
from jaxmcmc.tracing import Traced, permute_arguments, trace, trace_random
from jaxmcmc.trees import PyTree, describe, uses_float64


@dataclass(frozen=True)
class Block:
    """Part of a dict position. Its value is one entry, or a dict of them if `key` is a tuple of names."""

    key: Hashable

    @property
    def names(self) -> tuple[Hashable, ...]:
        return self.key if isinstance(self.key, tuple) else (self.key,)

    def get_value(self, position: dict) -> PyTree:
        return (
            {name: position[name] for name in self.key} if isinstance(self.key, tuple) else position[self.key]
        )

    def get_others(self, position: dict) -> dict:
        return {name: value for name, value in position.items() if name not in self.names}

    def merge_value(self, value: PyTree, position: dict) -> dict:
        return {**position, **(value if isinstance(self.key, tuple) else {self.key: value})}


@jax.tree_util.register_static
@dataclass(frozen=True)
class Slot:
    """Placeholder for a leaf of the other blocks in a block's traced functions. See `fill_slots`."""

    depth: int  # nesting depth of the sweep
    index: int


def fill_slots(tree: PyTree, depth: int, others: dict) -> PyTree:
    leaves = jax.tree.leaves(others)
    return jax.tree.map(
        lambda node: leaves[node.index] if isinstance(node, Slot) and node.depth == depth else node,
        tree,
        is_leaf=lambda node: isinstance(node, Slot),
    )


@dataclass(frozen=True)
class Target:
    function: Callable[..., Any] | None
    data: PyTree = None
    supports: PyTree = None  # a `Support` for each leaf of the part being moved
    blocks: tuple[Block, ...] = ()  # path from the joint position to the part being moved
    conditioning: tuple[dict, ...] = ()  # for each of `blocks`, the entries outside it
    joint: Traced | None = None  # the density of the joint position, if a sweep has traced it already
    # The latest trace of the joint density, by `uses_float64()`. Derived targets share the dict.
    traces: dict[bool, Traced] = field(default_factory=dict, compare=False, repr=False)

    def __post_init__(self) -> None:
        if self.function is not None:
            checks.require_function("logdensity", self.function, "f(position) or f(position, data)")
            checks.require_arguments("logdensity", self.function, "position", data=self.data)

    def condition_on_block(self, block: Block, position: dict) -> Target:
        """The conditional target of a block, for positions shaped like this one chain's."""
        return replace(
            self,
            supports=self.supports and block.get_value(self.supports),
            blocks=(*self.blocks, block),
            conditioning=(*self.conditioning, describe(block.get_others(position))),
        )

    def without_supports(self) -> Target:
        """The target without its support check, for a kernel that enforces the constraints."""
        return replace(self, supports=None)

    def trace(self, position: PyTree) -> Traced:
        """The log density."""
        if self.function is None:
            raise TypeError(
                "logdensity must be a function, f(position) or f(position, data), but got None. "
                "Only jm.Exact works without one."
            )
        if self.joint is None or any(each is not None for each in get_constraints(self.supports)):
            traced = self.trace_with(lambda value, target: target.compute_logdensity(value), position)
            if not self.blocks:
                self.traces[uses_float64()] = traced
            return traced
        # Tracing it again for each of B blocks would cost B² where the density has a term for each.
        leaves, structure = jax.tree.flatten((self.conditioning, position))
        conditioning, value = jax.tree.unflatten(structure, range(len(leaves)))
        indices = jax.tree.leaves(replace(self, conditioning=conditioning).assemble_position(value))
        program = permute_arguments(sorted(range(len(indices)), key=indices.__getitem__), self.joint.program)
        return Traced([*self.joint.captured, *self._list_slots()], program)

    def get_trace(self, position: PyTree) -> Traced:
        """The log density as the kernel traced it. Tracing a model again takes milliseconds."""
        return self.traces.get(uses_float64()) or self.trace(position)

    def with_joint_trace(self, position: PyTree) -> Target:
        """The target with `joint` set, so that the blocks of a sweep reuse one trace."""
        if self.function is None or self.blocks:
            return self
        return replace(self, joint=self.without_supports().trace(position))

    def trace_or_zero(self, position: PyTree) -> Traced:
        return trace(lambda _: 0.0, position) if self.function is None else self.trace(position)

    def trace_with(self, function: Callable[..., PyTree], *args: PyTree, random: bool = False) -> Traced:
        """Trace `function(*args, target)`, with a key first if `random`. It may use the methods below."""

        def call_with_target(*args: PyTree) -> PyTree:
            data, conditioning = args[-1]
            return function(*args[:-1], replace(self, data=data, conditioning=conditioning))

        traced = (trace_random if random else trace)(
            call_with_target, *args, data=(self.data, self.conditioning)
        )
        slots = self._list_slots()
        return replace(traced, captured=[*traced.captured[: len(traced.captured) - len(slots)], *slots])

    def assemble_position(self, value: PyTree) -> PyTree:
        for block, others in zip(self.blocks[::-1], self.conditioning[::-1], strict=True):
            value = block.merge_value(value, others)
        return jax.tree.map(lambda leaf: leaf, value)  # sorts dict keys, as JAX does

    def call_with_data(self, function: Callable[..., PyTree], *args: PyTree) -> PyTree:
        return function(*args) if self.data is None else function(*args, self.data)

    def compute_logdensity(self, value: PyTree) -> jax.Array:
        """The log density at one chain's position, or at its value of the block being moved."""
        assert self.function is not None
        logdensity = self.call_with_data(self.function, self.assemble_position(value))
        if len(jax.tree.leaves(logdensity)) == 1:
            logdensity = jax.tree.map(jnp.asarray, logdensity)
        checks.require_scalar("logdensity", logdensity)
        constraints = get_constraints(self.supports)
        if all(constraint is None for constraint in constraints):
            return logdensity
        return jnp.where(is_inside(constraints, value), logdensity, -jnp.inf)

    def _list_slots(self) -> list[Slot]:
        sizes = (len(jax.tree.leaves(others)) for others in self.conditioning)
        return [Slot(depth, index) for depth, size in enumerate(sizes) for index in range(size)]
