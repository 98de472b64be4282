"""The other ways to move chains: the user's own proposal, another library's kernel, and `.bind`."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import blackjax
import jax
import jax.numpy as jnp
import numpy as np

import jaxmcmc as jm
from experiments.benchmarks.blackjax_peer import build_gaussian_walk, build_peer
from experiments.benchmarks.densities import banana
from experiments.benchmarks.harness import Benchmark

START, SCALE, SHRINK, THIN = np.full(10, 0.5, np.float32), 0.15, 0.95, 10


def jump(key: jax.Array, x: jax.Array) -> jax.Array:
    return x + SCALE * jax.random.normal(key, x.shape)


def shrink_and_jump(key: jax.Array, x: jax.Array) -> jax.Array:
    return jump(key, SHRINK * x)


def log_proposal(to: jax.Array, start: jax.Array) -> jax.Array:
    return -jnp.sum(((to - SHRINK * start) / SCALE) ** 2) / 2


def build_benchmarks(quick: bool) -> Iterator[Benchmark]:
    chains, draws = (64, 10) if quick else (1024, 400)
    mala = partial(blackjax.mala, step_size=0.02)
    pairs: dict[str, Any] = {
        "Metropolis": (jm.Metropolis(jump), blackjax.rmh(banana, jump)),
        "MetropolisHastings": (
            jm.MetropolisHastings(shrink_and_jump, log_proposal),
            blackjax.rmh(
                banana, shrink_and_jump, lambda start, to: log_proposal(to.position, start.position)
            ),
        ),
        "Adapter around the peer's MALA": (jm.Adapter(mala), mala(banana)),
    }
    sizes: dict[str, Any] = {"num_chains": chains, "num_warmup": 0, "num_draws": draws, "thin": THIN}
    for name, (kernel, algorithm) in pairs.items():

        def ours(seed: int, kernel: Any = kernel) -> jm.Result:
            return jm.sample(banana, START, kernel=kernel, seed=seed, **sizes)

        yield Benchmark(
            name, 2, chains * draws * THIN, ours, build_peer(algorithm, START, chains, draws, THIN)
        )

    bound, theirs = (
        build_peer(algorithm, START, chains, draws, THIN)
        for algorithm in (jm.RandomWalk(SCALE).bind(banana), build_gaussian_walk(banana, SCALE))
    )
    name = "RandomWalk.bind in the peer's own scan and vmap"
    yield Benchmark(name, 2, chains * draws * THIN, lambda seed: bound(seed, "threefry2x32"), theirs)
