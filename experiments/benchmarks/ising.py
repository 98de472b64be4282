"""Ising sweeps beside THRML, which is given our colouring."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from thrml import Block, SamplingSchedule, SpinNode, sample_states
from thrml.models import IsingEBM, IsingSamplingProgram

import jaxmcmc as jm
from experiments.benchmarks.harness import Benchmark, require_same_mean
from jaxmcmc.models import ising

WARMUP = 40  # at these temperatures, enough for both sides to forget the start


def build_thrml_gibbs(
    edges: np.ndarray, size: int, beta: float, chains: int, draws: int, thin: int
) -> Callable:
    nodes, colours = [SpinNode() for _ in range(size)], ising.colour(edges, size)
    links = [(nodes[a], nodes[b]) for a, b in edges]
    model = IsingEBM(nodes, links, jnp.zeros(size), jnp.ones(len(edges)), jnp.array(beta))
    blocks = [Block([nodes[i] for i in np.flatnonzero(colours == each)]) for each in np.unique(colours)]
    program = IsingSamplingProgram(model, blocks, clamped_blocks=[])
    schedule = SamplingSchedule(WARMUP + thin, draws, thin)  # its first draw is the end of warm-up

    def sample_chain(key: jax.Array) -> jax.Array:
        start = [jnp.ones(len(block), bool) for block in blocks]
        return sample_states(key, program, schedule, start, [], [Block(nodes)])[0]

    sample = jax.jit(lambda key: jax.vmap(sample_chain)(jax.random.split(key, chains)))
    return lambda seed, impl: np.asarray(sample(jax.random.key(seed, impl=impl)))


def build_benchmark(
    name: str, edges: np.ndarray, size: int, beta: float, chains: int, draws: int, thin: int
) -> Benchmark:
    options: dict[str, Any] = {"num_chains": chains, "num_warmup": WARMUP, "num_draws": draws, "thin": thin}

    all_up = jm.PerChain(np.ones((chains, size), np.int8))

    def check(result: jm.Result, theirs: np.ndarray) -> None:
        ends = result.draws[:, -1], theirs[:, -1]
        require_same_mean("agreement", *((s[:, edges[:, 0]] == s[:, edges[:, 1]]).mean(axis=1) for s in ends))

    return Benchmark(
        f"{name}, {chains} chains, thin={thin}",
        2,
        size * chains * (WARMUP + draws * thin),
        lambda seed: ising.sample(
            edges, inverse_temperature=beta, num_sites=size, init=all_up, seed=seed, **options
        ),
        build_thrml_gibbs(edges, size, beta, chains, draws, thin),
        check,
        unit="site",
    )


def build_benchmarks(quick: bool) -> Iterator[Benchmark]:
    side, chains = (6, 64) if quick else (64, 256)
    pairs = np.sort(np.random.default_rng(0).integers(side**2, size=(3 * side**2, 2)), axis=1)
    sparse = np.unique(pairs[pairs[:, 0] != pairs[:, 1]], axis=0)
    yield build_benchmark(f"lattice {side} × {side}", ising.lattice(side, side), side**2, 0.3, chains, 100, 1)
    yield build_benchmark(f"lattice {side} × {side}", ising.lattice(side, side), side**2, 0.3, chains, 10, 10)
    yield build_benchmark(
        f"random graph, {side**2} sites, mean degree 6", sparse, side**2, 0.1, chains, 60, 1
    )
