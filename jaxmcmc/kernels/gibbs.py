"""A sweep over the blocks of a dict position, each with its own kernel."""

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import reduce
from operator import add, or_
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxmcmc.kernels.base import Kernel
from jaxmcmc.kernels.metropolis import sanitize_logdensity
from jaxmcmc.protocols import KernelState, Snapshot, StepInfo, Transition
from jaxmcmc.target import Block, Target, fill_slots
from jaxmcmc.tracing import Traced
from jaxmcmc.trees import PyTree, Shape, count_entries, describe_one_chain

# A sweep reports these extras once for all its blocks, and any other under its block's name.
POOLED_EXTRAS: dict[str, Any] = {
    "diverging": or_,
    "_non_finite_gradient": or_,
    "n_steps": add,
    "energy": lambda _, last: last,
}


@dataclass(frozen=True, eq=False)
class Gibbs(Kernel):
    """One sweep over the blocks of a dict position.

    Args:
        blocks: Maps a name, or a tuple of names, to the kernel that updates it conditional on the others.
        order: `"fixed"`, or `"shuffled"` for a new random order in each chain and sweep.
    """

    blocks: Mapping[Hashable, Kernel]
    order: str = "fixed"

    def __post_init__(self) -> None:
        if not isinstance(self.blocks, Mapping) or not self.blocks:
            raise TypeError(
                f'blocks must be a dict such as {{"x": jm.RandomWalk(0.5)}}, but got {self.blocks!r:.80}.'
            )
        for key, kernel in self.blocks.items():
            if not isinstance(kernel, Kernel):
                raise TypeError(
                    f"block {key!r} must be a kernel, but got {kernel!r:.80}. "
                    "Wrap a draw from its full conditional in jm.Exact."
                )
            if not (names := Block(key).names) or len(set(names)) < len(names):
                raise ValueError(f"a block must name one entry or more, each once, but got {key!r}.")
        if self.order not in ("fixed", "shuffled"):
            raise ValueError(f'order must be "fixed" or "shuffled", but got {self.order!r}.')

    @property
    def is_adaptive(self) -> bool:
        return any(kernel.is_adaptive for kernel in self.blocks.values())

    @property
    def tempering_obstacle(self) -> str | None:
        return next(filter(None, (kernel.tempering_obstacle for kernel in self.blocks.values())), None)

    def convert_start(self, target: Target, position: PyTree, chains: Shape) -> PyTree:
        self._require_full_coverage(position)

        def convert_block(position: dict, block: Block) -> dict:
            conditional = target.condition_on_block(block, describe_one_chain(position, chains))
            return block.merge_value(
                self.blocks[block.key].convert_start(conditional, block.get_value(position), chains), position
            )

        deferred = []
        for block in self._blocks:
            try:
                position = convert_block(position, block)
            except TypeError, ValueError:  # tracing it may need a later block's dtype
                deferred.append(block)
        return reduce(convert_block, deferred, position)

    def build(self, target: Target, position: PyTree) -> Transition:
        target = target.with_joint_trace(position)
        transitions = [
            self.blocks[block.key].build(
                target.condition_on_block(block, position), block.get_value(position)
            )
            for block in self._blocks
        ]
        joint = target.trace_or_zero(position)
        return Sweep(joint, transitions, self._blocks, len(target.blocks), self.order == "shuffled")

    @property
    def _blocks(self) -> tuple[Block, ...]:
        return tuple(map(Block, self.blocks))

    def _require_full_coverage(self, position: PyTree) -> None:
        if not isinstance(position, dict):
            raise TypeError(
                f"Gibbs needs a dict position, but init is {jax.tree.structure(position)}. "
                'Name its parts: {"x": ...}.'
            )
        covered = [name for block in self._blocks for name in block.names]
        if unknown := [name for name in covered if not count_entries(position.get(name))]:
            raise ValueError(
                f"blocks must name entries of the position, {list(position)}, but {unknown[0]!r} names no "
                "numbers in it. Check its spelling, or add it to init."
            )
        if uncovered := [name for name in position if name not in covered and count_entries(position[name])]:
            raise ValueError(
                f"blocks must cover the position, but {', '.join(map(repr, uncovered))} is in no block. "
                "Give it a kernel, or pass it as data."
            )


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Sweep(Transition):
    """The state's extra, if any, counts the transitions for which discrete entries are still held."""

    joint: Traced
    transitions: list[Transition]
    blocks: tuple[Block, ...] = field(metadata={"static": True})
    depth: int = field(metadata={"static": True})
    shuffled: bool = field(metadata={"static": True})

    @property
    def reads_logdensity(self) -> bool:
        return any(transition.reads_logdensity for transition in self.transitions)

    @property
    def info_template(self) -> StepInfo:
        return self._merge_infos([transition.info_template for transition in self.transitions])

    @property
    def adaptive_parts(self) -> dict[str, Any]:
        pairs = self._transitions_by_name.items()
        return {
            _join_names(name, inner): part for name, t in pairs for inner, part in t.adaptive_parts.items()
        }

    def take_snapshots(self, state: KernelState, params: dict | None) -> dict[str, Snapshot]:
        snapshots: dict[str, Snapshot] = {}
        for index, name in enumerate(self._transitions_by_name):
            if self.transitions[index].adaptive_parts:
                transition, initial = self._init_block(index, state.position)
                snapshots |= {
                    _join_names(name, inner): each
                    for inner, each in transition.take_snapshots(initial, None).items()
                }
        if len(snapshots) < 2:
            return snapshots
        # Each block's log density includes its own Jacobian only.
        total = sum(each.logdensity for each in snapshots.values()) - (len(snapshots) - 1) * state.logdensity
        return {
            name: each._replace(logdensity=sanitize_logdensity(total)) for name, each in snapshots.items()
        }

    def draw_discrete(self, key: jax.Array, position: PyTree, chains: Shape) -> PyTree:
        for index, (block, transition) in enumerate(zip(self.blocks, self.transitions, strict=True)):
            value = transition.draw_discrete(
                jax.random.fold_in(key, index), block.get_value(position), chains
            )
            position = block.merge_value(value, position)
        return position

    def displace(self, position: PyTree, offsets: jax.Array) -> PyTree:
        pieces = lax.split(offsets, [transition.unconstrained_size for transition in self.transitions])
        for block, transition, piece in zip(self.blocks, self.transitions, pieces, strict=True):
            position = block.merge_value(transition.displace(block.get_value(position), piece), position)
        return position

    def hold_discrete(self, state: KernelState, steps: jax.Array) -> KernelState:
        is_held = any(t.hold_discrete(state, steps).extra is not None for t in self.transitions)
        return state._replace(extra=steps) if is_held else state

    def init(self, position: PyTree) -> KernelState:
        return KernelState(position, sanitize_logdensity(self.joint(position)))

    def draw_noise(self, key: jax.Array, steps: int, chains: Shape) -> PyTree:
        order_key, *keys = jax.random.split(key, 1 + len(self.blocks))
        priorities = (
            jax.random.bits(order_key, (steps, len(keys), *chains), np.uint32) if self.shuffled else None
        )
        return priorities, [
            t.draw_noise(key, steps, chains) for t, key in zip(self.transitions, keys, strict=True)
        ]

    def move(self, noise: PyTree, state: KernelState, params: dict) -> tuple[KernelState, StepInfo]:
        priorities, noises = noise
        inputs = [
            (block_noise, {inner: params[_join_names(name, inner)] for inner in transition.adaptive_parts})
            for block_noise, (name, transition) in zip(noises, self._transitions_by_name.items(), strict=True)
        ]
        if self.shuffled:
            state, infos = self._update_in_random_order(priorities, inputs, state)
        else:
            infos = []
            for index, block_inputs in enumerate(inputs):
                state, info = self._update_block(index, block_inputs, state)
                infos.append(info)
        if state.extra is not None:
            state = state._replace(extra=jnp.maximum(state.extra - 1, 0))
        return state, self._merge_infos(infos)

    def _merge_infos(self, infos: list[StepInfo]) -> StepInfo:
        def pool(combine: Any, values: Iterable[Any]) -> Any:
            present = [value for value in values if value is not None]
            return reduce(combine, present) if present else None

        rates: dict[str, Any] = {}
        extras: dict[str, Any] = {}
        for name, info in zip(self._transitions_by_name, infos, strict=True):
            block_rates = {"": info.acceptance_rate, **(info.by_block or {})}
            rates |= {_join_names(name, inner): rate for inner, rate in block_rates.items()}
            for stat, value in (info.extras or {}).items():
                row = _get_stat_name(stat, name)
                extras[row] = POOLED_EXTRAS[stat](extras[row], value) if row in extras else value
        return StepInfo(
            acceptance_rate=pool(add, (info.acceptance_rate for info in infos)) / len(infos),
            is_divergent=pool(or_, (info.is_divergent for info in infos)),
            # Reinitialising a block costs one gradient.
            gradient_count=pool(
                add, (info.gradient_count + 1 for info in infos if info.gradient_count is not None)
            ),
            extras=extras,
            is_nan=pool(or_, (info.is_nan for info in infos)),
            is_infinite=pool(or_, (info.is_infinite for info in infos)),
            by_block=rates,
        )

    @property
    def _transitions_by_name(self) -> dict[str, Transition]:
        by_name: dict[str, Transition] = {}
        for block, transition in zip(self.blocks, self.transitions, strict=True):
            name = "_".join(map(str, block.names))
            while name in by_name:
                name += "_"
            by_name[name] = transition
        return by_name

    def _init_block(self, index: int, position: dict) -> tuple[Transition, KernelState]:
        block = self.blocks[index]
        transition = fill_slots(self.transitions[index], self.depth, block.get_others(position))
        return transition, transition.init(block.get_value(position))

    def _update_block(self, index: int, inputs: PyTree, state: KernelState) -> tuple[KernelState, StepInfo]:
        # Each update reinitialises the block. Every kernel returns the joint log density, so the previous
        # block's is current, and the compiler drops the evaluation in `init`.
        transition, initial = self._init_block(index, state.position)
        if state.extra is not None:
            initial = transition.hold_discrete(initial, state.extra)
        moved, info = transition.move(inputs[0], initial._replace(logdensity=state.logdensity), inputs[1])
        position = self.blocks[index].merge_value(moved.position, state.position)
        return KernelState(position, moved.logdensity, extra=state.extra), info

    def _update_in_random_order(
        self, priorities: jax.Array, noises: list, state: KernelState
    ) -> tuple[KernelState, list[StepInfo]]:
        """Repeat passes over the blocks. Each block updates only the chains for which it is next in order."""

        def run_pass(carry: Any) -> Any:
            is_done, state, infos = carry
            for index, noise in enumerate(noises):
                is_ready = ~is_done[index] & jnp.all(is_done | (priorities >= priorities[index]), axis=0)
                state, infos[index] = jax.tree.map(
                    lambda new, old, is_ready=is_ready: jnp.where(is_ready, new, old),
                    self._update_block(index, noise, state),
                    (state, infos[index]),
                )
                is_done = is_done.at[index].set(is_done[index] | is_ready)
            return is_done, state, infos

        shapes = jax.eval_shape(
            lambda: [self._update_block(i, noise, state)[1] for i, noise in enumerate(noises)]
        )
        # A block may return a constant for all chains, which `run_pass` broadcasts.
        infos = jax.tree.map(lambda leaf: jnp.zeros(priorities.shape[1:], leaf.dtype), shapes)
        carry = jnp.zeros(priorities.shape, bool), state, infos
        return lax.while_loop(lambda carry: ~carry[0].all(), run_pass, carry)[1:]


def _join_names(block: str, inner: str) -> str:
    return f"{block}.{inner}" if inner else block


def _get_stat_name(stat: str, block: str) -> str:
    if stat in POOLED_EXTRAS:
        return stat
    stat, _, inner = stat.partition(":")
    return f"{stat}:{_join_names(block, inner)}"
