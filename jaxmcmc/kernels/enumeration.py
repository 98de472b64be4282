"""Gibbs sampling of discrete elements, by evaluating the density at candidate values."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.flatten_util import ravel_pytree

from jaxmcmc import checks, keys
from jaxmcmc.factorization import Factorization, rank_within_labels
from jaxmcmc.kernels.base import Kernel
from jaxmcmc.kernels.metropolis import sanitize_logdensity
from jaxmcmc.protocols import KernelState, StepInfo, Transition
from jaxmcmc.random import inverse_cdf
from jaxmcmc.target import Target
from jaxmcmc.tracing import Traced
from jaxmcmc.trees import PyTree, Shape, count_entries, describe_one_chain, unstack_entries

MAX_VALUES = 2**20
WINDOW_SIZE = 8  # candidates in one window of `IntegerWindows`
FIXED_STRIDES = 1, 4, 16  # each window then spans about two strides of the next
SEARCH_GROWTH = 3.5  # of successive distances outside the support; 14 of them stay below `MAX_STRIDE`
START_VALUE_COUNT = 1024  # evenly spaced over a finite range
MAX_MAGNITUDE, MAX_STRIDE = 2**30, 2**26  # so that a window stays within 32 bits


class CandidateGibbs(Kernel):
    """Redraws each element from its conditional over candidates, and independent elements together."""

    pass_count = 1  # over all elements, in one transition

    def list_candidates(
        self, key: jax.Array, flat: jax.Array, pass_index: jax.Array, is_outside: jax.Array
    ) -> tuple[Any, Any]:
        """The candidates, shaped (candidate, element or 1), and which of them are allowed.

        `is_outside` is whether the chain began this transition outside the support.
        """
        raise NotImplementedError

    def choose_index(self, key: jax.Array, uniform: jax.Array, weights: jax.Array) -> jax.Array:
        return inverse_cdf(uniform, weights)

    def compute_weights(
        self, conditionals: jax.Array, is_current: jax.Array, is_outside: jax.Array
    ) -> jax.Array:
        """With no candidate in the support, a uniform draw lets the chain walk randomly into it."""
        maximum = conditionals.max(axis=0)
        return jnp.where(maximum == -jnp.inf, 1, jnp.exp(conditionals - maximum))

    def trace_sweep(self, target: Target, position: PyTree) -> Traced:
        def sweep(
            key: jax.Array, position: PyTree, is_outside: jax.Array, target: Target
        ) -> tuple[KernelState, StepInfo]:
            flat, unravel = ravel_pytree(position)
            factorization = Factorization(lambda flat: target.compute_logdensity(unravel(flat)), flat)

            def run_pass(flat: jax.Array, inputs: Any) -> tuple[jax.Array, Any]:
                return self._redraw_elements(factorization, flat, is_outside, *inputs)

            passes = jax.random.split(key, self.pass_count), np.arange(self.pass_count)
            flat, (is_nan, is_infinite) = _scan_or_call(run_pass, flat, passes)
            logdensity = sanitize_logdensity(target.compute_logdensity(unravel(flat)))
            info = StepInfo(jnp.ones(()), is_nan=is_nan.any(), is_infinite=is_infinite.any())
            return KernelState(unravel(flat), logdensity), info

        return target.trace_with(sweep, position, np.False_, random=True)

    def _redraw_elements(
        self,
        factorization: Factorization,
        flat: jax.Array,
        is_outside: jax.Array,
        key: jax.Array,
        pass_index: jax.Array,
    ) -> tuple[jax.Array, Any]:
        key, candidate_key, choice_key = jax.random.split(key, 3)
        candidates, is_allowed = self.list_candidates(candidate_key, flat, pass_index, is_outside)
        uniforms, colors = keys.uniform(key, flat.shape, float), factorization.colors
        labels = np.zeros_like(colors) if factorization.is_fully_coupled else np.arange(len(flat))
        # Row c lists the elements of color c, padded with element 0, and `slots` has their indices in it.
        slots = rank_within_labels(colors)
        members = np.zeros((colors.max() + 1, slots.max() + 1), int)
        members[colors, slots] = np.arange(len(flat))

        def redraw_color(flat: jax.Array, inputs: Any) -> tuple[jax.Array, Any]:
            color, elements = inputs

            def select_members(array: Any) -> Any:
                return (
                    array
                    if len(members) == 1 or jnp.shape(array)[-1:] in ((), (1,))
                    else jnp.asarray(array)[..., elements]
                )

            def compute_conditionals(values: jax.Array) -> jax.Array:
                values = jnp.broadcast_to(values, flat.shape)
                moved = values if len(members) == 1 else jnp.where(colors == color, values, flat)
                return select_members(factorization.sum_terms(moved, labels)[0])

            conditionals = jnp.where(
                select_members(is_allowed), jax.vmap(compute_conditionals)(candidates), -jnp.inf
            )
            own = select_members(candidates)
            weights = self.compute_weights(
                sanitize_logdensity(conditionals), own == select_members(flat), is_outside
            )
            element_keys = jax.random.split(jax.random.fold_in(choice_key, color), members.shape[1])
            choices = jax.vmap(self.choose_index, (0, 0, 1))(element_keys, select_members(uniforms), weights)
            chosen = jnp.where(np.arange(len(own))[:, None] == choices, own, 0).sum(axis=0).astype(flat.dtype)
            if len(members) > 1:
                chosen = jnp.where(colors == color, chosen if len(chosen) == 1 else chosen[slots], flat)
            return chosen, (jnp.isnan(conditionals).any(), (conditionals == jnp.inf).any())

        return _scan_or_call(redraw_color, flat, (np.arange(len(members)), members))


def _scan_or_call(function: Any, carry: Any, inputs: tuple) -> tuple[Any, Any]:
    """XLA cannot fuse across a loop, even one of a single iteration."""
    if len(inputs[0]) > 1:
        return lax.scan(function, carry, inputs)
    return function(carry, [leaf[0] for leaf in inputs])


@dataclass(frozen=True, eq=False)
class Enumerate(CandidateGibbs):
    """Redraw each element from its full conditional. Conditionally independent ones are redrawn together.

    Args:
        values: The distinct values that an element can take. The position takes their dtype.
    """

    values: Any

    def __post_init__(self) -> None:
        if not hasattr(self.values, "__len__"):
            raise TypeError(f"values must list the possible values, but got {self.values!r}. Try range(3).")
        if len(self.values) > MAX_VALUES:
            raise ValueError(f"values must number at most {MAX_VALUES:,}. Try jm.LatticeWalk.")
        values = np.asarray(sorted(self.values) if isinstance(self.values, set) else self.values)
        if values.ndim != 1 or not values.size or values.dtype.kind not in "biuf":
            raise ValueError(f"values must be a flat list of numbers, but got {self.values!r:.60}.")
        checks.require_each(values, np.isfinite, "values", "finite", "Remove that value.")
        if len(np.unique(values)) < len(values):
            raise ValueError(f"values must be distinct, but got {values!r:.60}.")
        object.__setattr__(self, "values", values)

    def convert_start(self, target: Target, position: PyTree, chains: Shape) -> PyTree:
        dtype = checks.cast_to_working_precision(self.values, "values").dtype
        return jax.tree.map(lambda leaf: leaf.astype(dtype), position)

    def list_candidates(
        self, key: jax.Array, flat: jax.Array, pass_index: jax.Array, is_outside: jax.Array
    ) -> tuple[Any, Any]:
        return self.values.astype(flat.dtype)[:, None], True

    def build(self, target: Target, position: PyTree) -> Transition:
        logdensity, values = target.trace(position), checks.cast_to_working_precision(self.values, "values")
        return Enumeration(self.trace_sweep(target, position), logdensity, values)


@dataclass(frozen=True, eq=False)
class IntegerWindows(CandidateGibbs):
    """Redraws integers from their conditionals on windows of evenly spaced values, one stride in each pass.

    The current value has a uniformly random index in its window, so every value in a window would choose that
    window with the same probability. The last stride is random and heavy-tailed, so no scale needs tuning.

    A chain outside the support searches outwards instead, and takes the nearest values inside it. A long
    stride would overshoot, and the other blocks would follow it far from the typical set.
    """

    lower: float = -np.inf
    upper: float = np.inf
    pass_count = len(FIXED_STRIDES) + 1

    def convert_start(self, target: Target, position: PyTree, chains: Shape) -> PyTree:
        return jax.tree.map(lambda leaf: leaf.astype(jax.dtypes.canonicalize_dtype(int)), position)

    def list_candidates(
        self, key: jax.Array, flat: jax.Array, pass_index: jax.Array, is_outside: jax.Array
    ) -> tuple[Any, Any]:
        offset_uniform, stride_uniform = keys.uniform(key, (2, *flat.shape))
        max_stride = min(MAX_STRIDE, (self.upper - self.lower) / (WINDOW_SIZE // 2) + 1)
        random_stride = jnp.minimum(2 * FIXED_STRIDES[-1] / stride_uniform**2, max_stride).astype(flat.dtype)
        stride = jnp.where(
            pass_index < len(FIXED_STRIDES), jnp.array((*FIXED_STRIDES, 0))[pass_index], random_stride
        )
        offsets = np.arange(WINDOW_SIZE)[:, None] - (WINDOW_SIZE * offset_uniform).astype(flat.dtype)
        ranks = (WINDOW_SIZE - 1) * pass_index + np.arange(WINDOW_SIZE - 1)[:, None]
        distances = (SEARCH_GROWTH ** (ranks // 2 + offset_uniform)).astype(flat.dtype)
        search_steps = jnp.pad(jnp.where(ranks % 2, -distances, distances), ((1, 0), (0, 0)))
        candidates = (flat + jnp.where(is_outside, search_steps, stride * offsets)).astype(flat.dtype)
        limit = MAX_MAGNITUDE if flat.dtype.itemsize < 8 else MAX_MAGNITUDE**2
        clipped = jnp.clip(candidates, int(max(self.lower, -limit)), int(min(self.upper, limit)))
        return clipped, clipped == candidates

    def compute_weights(
        self, conditionals: jax.Array, is_current: jax.Array, is_outside: jax.Array
    ) -> jax.Array:
        is_finite = jnp.isfinite(conditionals)
        is_nearest = np.arange(WINDOW_SIZE)[:, None] == is_finite.argmax(axis=0)
        weights = jnp.where(
            is_outside, is_nearest, super().compute_weights(conditionals, is_current, is_outside)
        )
        return jnp.where(is_finite.any(axis=0), weights, is_current)

    def build(self, target: Target, position: PyTree) -> Transition:
        values = None
        if np.isfinite(self.upper - self.lower):
            values = np.linspace(self.lower, self.upper, START_VALUE_COUNT).astype(
                jax.tree.leaves(position)[0].dtype
            )
        return Enumeration(self.trace_sweep(target, position), target.trace(position), values)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Enumeration(Transition):
    sweep: Traced
    logdensity: Traced
    values: Any  # from which the starts are drawn, or None to keep them

    def draw_discrete(self, key: jax.Array, position: PyTree, chains: Shape) -> PyTree:
        if self.values is None:
            return position
        shape = count_entries(describe_one_chain(position, chains)), *chains
        return unstack_entries(
            self.values[jax.random.randint(key, shape, 0, len(self.values))], position, chains
        )

    def hold_discrete(self, state: KernelState, steps: jax.Array) -> KernelState:
        return state._replace(extra=steps)

    def init(self, position: PyTree) -> KernelState:
        return KernelState(position, sanitize_logdensity(self.logdensity(position)))

    def draw_noise(self, key: jax.Array, steps: int, chains: Shape) -> jax.Array:
        return keys.draw_key_data(key, steps, chains)

    def move(self, noise: jax.Array, state: KernelState, params: dict) -> tuple[KernelState, StepInfo]:
        moved, info = self.sweep(noise, state.position, ~jnp.isfinite(state.logdensity))
        if state.extra is None:
            return moved, info
        is_held = (state.extra > 0) & jnp.isfinite(state.logdensity)
        moved = jax.tree.map(partial(jnp.where, is_held), state._replace(extra=None), moved)
        return moved._replace(extra=jnp.maximum(state.extra - 1, 0)), info
