"""Rounds of adaptation inside the compiled loop, so that the device does not wait for the host after each.

The same `Adaptation` methods run here on JAX arrays as in `adapting.py` on NumPy's.
"""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxmcmc.adaptation.latent import convert_snapshot
from jaxmcmc.metric import use_full_precision
from jaxmcmc.population import PerChain
from jaxmcmc.protocols import Adaptation, Chains, Phase, Snapshot
from jaxmcmc.runtime.stats import Stats
from jaxmcmc.trees import PyTree, is_float

MAX_CHUNK_ROUNDS = 8  # the first window's; the host then decides whether the initial phase has ended
MAX_CHUNK_BATCHES = 4  # a window's, or the first draws'
NEVER = np.iinfo(np.int32).max


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Rounds:
    """The adaptations' states, and the part of the schedule that one chunk covers."""

    states: dict[str, PyTree]
    snapshots: dict[str, Snapshot]  # leaves (round, ..., chain): the chains after each round of the chunk
    round_ends: Any  # (MAX_CHUNK_ROUNDS,) steps, padded with `NEVER`
    batch_ends: Any  # (MAX_CHUNK_BATCHES - 1,) steps at which the power sums are split, padded likewise
    progress: Any  # the phase, the rounds completed in it before this chunk, and its length
    adaptations: tuple[tuple[str, Adaptation], ...] = field(metadata={"static": True})
    search_count: int = field(metadata={"static": True})  # chains that the initial phase ignores

    def get_params(self) -> dict[str, PyTree]:
        params = {name: adaptation.get_params(self.states[name]) for name, adaptation in self.adaptations}
        return jax.tree.map(lambda leaf: leaf.tree if isinstance(leaf, PerChain) else leaf, params)

    def finish_round(
        self, index: jax.Array, step: jax.Array, snapshots: dict[str, Snapshot], stats: Stats, rows: jax.Array
    ) -> Rounds:
        """Update the states if round `index` ends at `step`. `rows` are the stats of the last transition."""
        phase, round_count, length = self.progress
        with use_full_precision():
            latent = {
                name: convert_snapshot(adaptation.summarize_state(self.states[name]), snapshots[name])
                for name, adaptation in self.adaptations
            }
        updates = [
            partial(self._update_states, each, round_count + index + 1, length, latent, stats, rows)
            for each in (Phase.INITIAL, Phase.WINDOW, Phase.FINAL)
        ]
        branch = jnp.where(step == self.round_ends[index], phase, len(updates))
        return replace(
            self,
            states=lax.switch(branch, [*updates, lambda: self.states]),
            snapshots=jax.tree.map(lambda log, new: log.at[index].set(new), self.snapshots, snapshots),
        )

    def _update_states(
        self, phase: Phase, round_count: Any, length: Any, snapshots: dict, stats: Stats, rows: jax.Array
    ) -> dict[str, PyTree]:
        updated, search_count = {}, self.search_count * (phase == Phase.INITIAL)
        with jax.enable_x64(True), use_full_precision():  # a metric's fit squares its condition number
            states, snapshots, rows = jax.tree.map(
                lambda leaf: leaf.astype(np.float64) if is_float(leaf) else leaf,
                (self.states, snapshots, rows),
            )
            for name, adaptation in self.adaptations:
                chains = Chains([snapshots[name]], phase, round_count, length, search_count)
                updated[name] = adaptation.update_state(
                    states[name], chains, stats.get_block_info(rows, name)
                )
            return jax.tree.map(lambda new, old: jnp.asarray(new).astype(old.dtype), updated, self.states)


def pad_steps(steps: Any, size: int) -> np.ndarray:
    return np.array([*steps, *[NEVER] * (size - len(steps))], np.int32)
