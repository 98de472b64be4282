"""BlackJAX's random walk at its best ordinary set-up: `vmap` inside `scan`, compiled once."""

from collections.abc import Callable
from functools import partial
from typing import Any

import blackjax
import jax
import jax.numpy as jnp
import numpy as np

from experiments.benchmarks.harness import Outcome


def build_gaussian_walk(logdensity: Callable[..., Any], scale: float) -> Any:
    return blackjax.additive_step_random_walk.normal_random_walk(logdensity, scale)


def build_peer(
    algorithm: Any, init: Any, chains: int, draws: int, thin: int = 1
) -> Callable[[int, str], Outcome]:
    """Store what `jm.sample` does: every `thin`th position and log density, and the mean acceptance."""
    batch: Any = jax.vmap if chains > 1 else lambda f: f

    def step(state: Any, key: jax.Array) -> Any:
        state, info = batch(algorithm.step)(jax.random.split(key, chains) if chains > 1 else key, state)
        return state, info.acceptance_rate

    def draw(state: Any, key: jax.Array) -> Any:
        if thin == 1:
            state, acceptance = step(state, key)
        else:
            state, acceptances = jax.lax.scan(step, state, jax.random.split(key, thin))
            acceptance = acceptances.mean(axis=0)
        return state, (state.position, state.logdensity, acceptance)

    @jax.jit
    def sample(key: jax.Array, position: Any) -> Any:
        if chains > 1:
            position = jax.tree.map(lambda x: jnp.broadcast_to(x, (chains, *x.shape)), position)
        return jax.lax.scan(draw, batch(algorithm.init)(position), jax.random.split(key, draws))[1]

    return lambda seed, impl: Outcome(
        *jax.tree.map(np.asarray, sample(jax.random.key(seed, impl=impl), init))
    )


def build_density_loop(
    logdensity: Callable[..., Any], init: Any, chains: int, steps: int
) -> Callable[[], Any]:
    @jax.jit
    def evaluate(positions: jax.Array) -> jax.Array:
        def step(index: jax.Array, total: jax.Array) -> jax.Array:
            return total + jax.vmap(logdensity)(positions + 1e-6 * index)  # shifted, or XLA would hoist it

        return jax.lax.fori_loop(0, steps, step, jnp.zeros(chains))

    return partial(evaluate, jnp.tile(init, (chains, 1)))
