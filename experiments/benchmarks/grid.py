"""The grid target: many chains, and one long one."""

from collections.abc import Iterator
from typing import Any

import blackjax
import jax
import jax.numpy as jnp
import numpy as np

import jaxmcmc as jm
from experiments.benchmarks.blackjax_peer import build_peer
from experiments.benchmarks.harness import FALSE_ALARM_Z, Benchmark, Outcome
from jaxmcmc.models import grid

SIDE, WIDTH = 2 * grid.RADIUS + 1, grid.HIGH - grid.LOW + 1


def propose(key: jax.Array, position: jax.Array) -> jax.Array:
    """One integer picks among the 1680 moves: the cheapest exact way that we found for the peer."""
    move = jax.random.randint(key, (), 0, SIDE**2 - 1)
    move += move >= SIDE**2 // 2
    return (position + jnp.stack([move // SIDE, move % SIDE]) - grid.RADIUS - grid.LOW) % WIDTH + grid.LOW


def check_one_chain(result: jm.Result, outcome: Outcome) -> None:
    for mean in result.mean, outcome.draws.mean(axis=0):
        if not np.all(np.abs(mean - grid.exact_marginals().mean) < FALSE_ALARM_Z * result.mcse):
            raise AssertionError(f"the mean {mean} is not the exact one")


def build_benchmark(name: str, goal: float, chains: int, draws: int, thin: int = 1) -> Benchmark:
    algorithm: Any = blackjax.rmh(grid.logdensity, propose)
    return Benchmark(
        name,
        goal,
        chains * draws * thin,
        lambda seed: grid.sample(num_chains=chains, num_warmup=0, num_draws=draws, thin=thin, seed=seed),
        build_peer(algorithm, np.full(2, grid.LOW, np.int32), chains, draws, thin),
        check_one_chain if chains == 1 else None,
    )


def build_benchmarks(quick: bool) -> Iterator[Benchmark]:
    size_divisor = 20 if quick else 1
    yield build_benchmark("grid, 4096 chains, every state stored", 8, 4096, 5000 // size_divisor)
    yield build_benchmark("grid, 4096 chains, thin=20", 8, 4096, 500 // size_divisor, thin=20)
    if jax.default_backend() != "cpu":  # enough to fill it; 1 ns a step is 10^9 steps a second
        yield build_benchmark("grid, 262,144 chains, thin=200", 2, 2**18, 100 // size_divisor, thin=200)
    yield build_benchmark("grid, one chain", 50, 1, 10**6 // size_divisor)
