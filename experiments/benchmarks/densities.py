"""Densities as users write them, from 1 to 1000 dimensions and 64 to 65,536 chains."""

from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy import stats

import jaxmcmc as jm
from experiments.benchmarks.blackjax_peer import build_density_loop, build_gaussian_walk, build_peer
from experiments.benchmarks.harness import Benchmark

RNG = np.random.default_rng(0)
FEATURES = RNG.normal(size=(500, 25)).astype(np.float32)
LABELS = (RNG.random(500) < 0.5).astype(np.float32)
GROUPS, VALUES = RNG.integers(48, size=300), RNG.normal(size=300).astype(np.float32)
MIXER = (np.eye(100) + RNG.normal(size=(100, 100)) / 30).astype(np.float32)


def student(x: jax.Array) -> jax.Array:
    return jnp.sum(stats.t.logpdf(x, 5))


def banana(x: jax.Array) -> jax.Array:
    return -jnp.sum((x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)


def logistic(x: jax.Array) -> jax.Array:
    logits = FEATURES @ x
    return jnp.sum(LABELS * logits - jax.nn.softplus(logits)) - x @ x / 2


def multilevel(x: jax.Array) -> jax.Array:
    effects = x[0] + jnp.exp(x[1]) * x[2:]
    return jnp.sum(stats.norm.logpdf(VALUES, effects[GROUPS])) + jnp.sum(stats.norm.logpdf(x))


def correlated(x: jax.Array) -> jax.Array:
    return -jnp.sum((MIXER @ x) ** 2) / 2


def autoregressive(x: jax.Array) -> jax.Array:
    return -jnp.sum((x[1:] - 0.5 * x[:-1]) ** 2) / 2 - x[0] ** 2 / 2


# The density, its dimensions, a scale that suits it, and the transitions that take the peer a second or two.
CASES = (
    (student, 1, 2.0, 2**26),
    (banana, 10, 0.15, 2**23),
    (logistic, 25, 0.04, 2**21),
    (multilevel, 50, 0.05, 2**21),
    (correlated, 100, 0.2, 2**22),
    (autoregressive, 1000, 0.06, 2**19),
)


def build_benchmark(
    logdensity: Callable, dimensions: int, scale: float, chains: int, steps: int
) -> Benchmark:
    init, thin = np.full(dimensions, 0.5, np.float32), 10 if dimensions < 1000 else 25
    draws = steps // thin
    options: dict = {"num_chains": chains, "num_warmup": 0, "num_draws": draws, "thin": thin}
    return Benchmark(
        f"{logdensity.__name__}, {dimensions} dimensions, {chains} chains",
        2,
        chains * draws * thin,
        lambda seed: jm.sample(logdensity, init, kernel=jm.RandomWalk(scale), seed=seed, **options),
        build_peer(build_gaussian_walk(logdensity, scale), init, chains, draws, thin),
        density_alone=build_density_loop(logdensity, init, chains, draws * thin),
    )


def build_benchmarks(quick: bool) -> Iterator[Benchmark]:
    for logdensity, dimensions, scale, transitions in CASES:
        for chains in (64,) if quick else (64, 2048, 65536):
            yield build_benchmark(
                logdensity, dimensions, scale, chains, 100 if quick else max(50, transitions // chains)
            )
