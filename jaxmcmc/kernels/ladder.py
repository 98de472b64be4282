"""One transition of a ladder of replicas: update every rung, then swap neighbours."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxmcmc import keys
from jaxmcmc.adaptation.ladder import LadderParams
from jaxmcmc.kernels.jumps import Jump
from jaxmcmc.kernels.metropolis import sanitize_logdensity
from jaxmcmc.kernels.unconstrained import HostOnly
from jaxmcmc.protocols import Adaptation, KernelState, Snapshot, StepInfo, Transition
from jaxmcmc.target import fill_slots
from jaxmcmc.tracing import Traced
from jaxmcmc.trees import PyTree, Shape

RATE_DECAY = 1 / 8  # the weight of each step in the running rates
UPWARD, DOWNWARD = 1, 2  # a replica that has left the reference, and one that has since reached the target


def compute_tempered_logdensity(
    beta: jax.Array, logdensity: jax.Array, log_reference: jax.Array
) -> jax.Array:
    """The last rung is the target, even where the reference has no density."""
    return beta * logdensity + jnp.where(beta == 1, 0, (1 - beta) * log_reference)


def compute_swap_log_ratios(betas: jax.Array, log_ratios: jax.Array) -> jax.Array:
    """For each pair of neighbours, given log p - log q on each rung."""
    return jnp.diff(betas)[:, None] * (log_ratios[:-1] - log_ratios[1:])


class Replicas(NamedTuple):
    """Leaves (rung, ..., chain)."""

    position: PyTree
    logdensity: jax.Array
    log_reference: jax.Array
    direction: jax.Array


class Rates(NamedTuple):
    """Running means for the adaptation, with leaves (..., chain)."""

    rejected: jax.Array  # (pair, chain): swaps
    possible: jax.Array  # (pair, chain): swaps with a finite ratio; more rungs cannot help the others
    accepted: jax.Array  # (rung from 1, part, chain)
    round_trips: jax.Array  # a count
    steps: jax.Array  # a count, whose parity selects the pairs that swap next


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Ladder(Transition):
    """The state is the last rung's. Its extra is the replicas and the rates."""

    inner: Transition
    logdensity: Traced
    log_reference: Traced
    draw_position: Traced
    unconstrain: Traced
    jump: Jump | None
    initial_params: LadderParams
    host_adaptation: HostOnly

    @property
    def replica_count(self) -> int:
        return len(self.initial_params.betas)

    @property
    def size(self) -> int:
        return self.inner.unconstrained_size

    @property
    def uses_gradient(self) -> bool:
        return any(part.uses_gradient for part in self.inner.adaptive_parts.values())

    @property
    def adaptation(self) -> Adaptation:
        return self.host_adaptation.value

    @property
    def info_template(self) -> StepInfo:
        return _add_ladder_extras(self.inner.info_template, False, False)

    @property
    def adaptive_parts(self) -> dict[str, Any]:
        return {"": self}

    def get_variable_name(self, coordinate: int) -> str:
        return "the position"

    def draw_discrete(self, key: jax.Array, position: PyTree, chains: Shape) -> PyTree:
        return self.inner.draw_discrete(key, position, chains)

    def displace(self, position: PyTree, offsets: jax.Array) -> PyTree:
        return self.inner.displace(position, offsets)

    def init(self, position: PyTree) -> KernelState:
        logdensity, log_reference = self._evaluate_densities(position, self.initial_params)
        replica = Replicas(position, logdensity, log_reference, jnp.zeros_like(logdensity, np.int32))
        replicas = jax.tree.map(
            lambda leaf: jnp.broadcast_to(leaf, (self.replica_count, *leaf.shape)), replica
        )
        pairs = jnp.zeros((self.replica_count - 1, *logdensity.shape))
        accepted = jnp.zeros((len(pairs), len(self.inner.adaptive_parts), *logdensity.shape))
        rates = Rates(pairs, pairs, accepted, jnp.zeros_like(logdensity), replica.direction)
        return KernelState(position, logdensity, extra=(replicas, rates))

    def draw_noise(self, key: jax.Array, steps: int, chains: Shape) -> PyTree:
        inner_key, draw_key, swap_key, jump_key = jax.random.split(key, 4)
        moved = self.replica_count - 1
        inner = self.inner.draw_noise(keys.subdivide_steps(inner_key, moved), steps * moved, chains)
        return (
            jax.tree.map(lambda leaf: leaf.reshape(steps, moved, *leaf.shape[1:]), inner),
            keys.draw_key_data(draw_key, steps, chains),
            keys.log_uniform(swap_key, (steps, moved, *chains)),
            self.jump and self.jump.draw_noise(jump_key, steps, chains),
        )

    def move(self, noise: PyTree, state: KernelState, params: dict) -> tuple[KernelState, StepInfo]:
        (inner_noise, key_data, log_uniforms, jump_noise), (replicas, rates) = noise, state.extra
        ladder_params: LadderParams = params[""]
        replicas, info, accepted = self._move_rungs(inner_noise, key_data, replicas, ladder_params)
        if self.jump:
            last = KernelState(*jax.tree.map(lambda leaf: leaf[-1], replicas[:2]))
            last = self.jump.move(
                jump_noise, last, self.unconstrain(last.position), ladder_params.mixture, self.logdensity
            )
            new = last.position, last.logdensity, self._evaluate_densities(last.position, ladder_params)[1]
            rows = jax.tree.map(lambda rows, row: rows.at[-1].set(row), replicas[:3], new)
            replicas = Replicas._make([*rows, replicas.direction])

        ratios = compute_swap_log_ratios(ladder_params.betas, replicas.logdensity - replicas.log_reference)
        probabilities = jnp.where(jnp.isnan(ratios), 0, jnp.exp(jnp.minimum(ratios, 0)))
        swaps = (log_uniforms <= ratios) & (jnp.arange(len(ratios))[:, None] % 2 == rates.steps % 2)
        possible = jnp.isfinite(ratios).astype(float)
        replicas, has_returned = _update_directions(
            jax.tree.map(lambda rows: _apply_swaps(rows, swaps), replicas)
        )

        latest_rates = (1 - probabilities) * possible, possible, accepted
        means = (old + RATE_DECAY * (new - old) for old, new in zip(rates[:3], latest_rates, strict=True))
        rates = Rates._make([*means, rates.round_trips + has_returned, rates.steps + 1])
        position, logdensity = jax.tree.map(lambda leaf: leaf[-1], replicas[:2])
        state = KernelState(position, logdensity, extra=(replicas, rates))
        return state, _add_ladder_extras(info, has_returned, probabilities.mean(axis=0))

    def take_snapshots(self, state: KernelState, params: dict | None) -> dict[str, Snapshot]:
        """Of the last rung. Its `extra` is the rates, and the inner kernel's snapshots by rung."""
        ladder_params, (replicas, rates) = params[""] if params else self.initial_params, state.extra

        def take_rung_snapshots(rung: tuple[jax.Array, PyTree]) -> dict[str, Snapshot]:
            inner = self._bind_rung(rung[0], ladder_params)
            return inner.take_snapshots(inner.init(rung[1]), None)

        rungs = jax.tree.map(lambda leaf: leaf[1:], (ladder_params.betas, replicas.position))
        by_rung = lax.map(take_rung_snapshots, rungs) if self.inner.adaptive_parts else {}
        return {"": Snapshot(state.logdensity, self.unconstrain(state.position)[0], extra=(rates, by_rung))}

    def _bind_rung(self, beta: jax.Array, params: LadderParams) -> Transition:
        return fill_slots(self.inner, 0, {"beta": beta, "centre": params.centre, "scale": params.scale})

    def _evaluate_densities(self, position: PyTree, params: LadderParams) -> tuple[jax.Array, jax.Array]:
        """The log densities of the target and of the reference."""
        log_reference = self.log_reference(position, params.centre, params.scale)
        return sanitize_logdensity(self.logdensity(position)), sanitize_logdensity(log_reference)

    def _move_rungs(
        self, noise: PyTree, key_data: jax.Array, replicas: Replicas, params: LadderParams
    ) -> tuple[Replicas, StepInfo, jax.Array]:
        """Redraw rung 0, and move each other rung once. The info is the last rung's, with all gradients."""

        def move_rung(_: Any, inputs: Any) -> tuple[StepInfo, Any]:
            beta, inner_params, noise, (position, logdensity, log_reference) = inputs
            inner = self._bind_rung(beta, params)
            tempered = sanitize_logdensity(compute_tempered_logdensity(beta, logdensity, log_reference))
            moved, info = inner.move(noise, inner.init(position)._replace(logdensity=tempered), inner_params)
            rates = [info.by_block[name] if name else info.acceptance_rate for name in inner.adaptive_parts]
            accepted = jnp.stack(rates) if rates else jnp.zeros((0, *tempered.shape))
            return info, (
                (moved.position, *self._evaluate_densities(moved.position, params)),
                accepted,
                info.gradient_count,
            )

        inputs = params.betas[1:], params.inner, noise, jax.tree.map(lambda leaf: leaf[1:], replicas[:3])
        shapes = jax.eval_shape(lambda: move_rung(None, jax.tree.map(lambda leaf: leaf[0], inputs))[0])
        info, (moved, accepted, gradient_counts) = lax.scan(
            move_rung, jax.tree.map(jnp.zeros_like, shapes), inputs
        )
        if gradient_counts is not None:  # reinitialising a rung costs one gradient
            info = info._replace(gradient_count=(gradient_counts + 1).sum(axis=0))
        drawn = self.draw_position(key_data, params.centre, params.scale)
        first = drawn, *self._evaluate_densities(drawn, params)
        rows = jax.tree.map(lambda first, rest: jnp.concatenate([first[None], rest]), first, moved)
        return Replicas._make([*rows, replicas.direction]), info, accepted


def _add_ladder_extras(info: StepInfo, round_trips: Any, swap_rate: Any) -> StepInfo:
    return info._replace(extras=(info.extras or {}) | {"round_trips": round_trips, "swap_rate": swap_rate})


def _apply_swaps(rows: jax.Array, swaps: jax.Array) -> jax.Array:
    swaps = swaps.reshape(len(swaps), *(1,) * (rows.ndim - 2), -1)
    up, down = (jnp.pad(swaps, [ends, *[(0, 0)] * (rows.ndim - 1)]) for ends in ((0, 1), (1, 0)))
    return jnp.where(up, jnp.roll(rows, -1, axis=0), jnp.where(down, jnp.roll(rows, 1, axis=0), rows))


def _update_directions(replicas: Replicas) -> tuple[Replicas, jax.Array]:
    """Reverse the replicas at both ends. Also return which ladders completed a round trip."""
    direction = replicas.direction
    at_target = jnp.where(direction[-1] == UPWARD, DOWNWARD, direction[-1])
    updated = direction.at[0].set(UPWARD).at[-1].set(at_target)
    return replicas._replace(direction=updated), direction[0] == DOWNWARD
