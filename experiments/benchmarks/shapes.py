"""Extreme shapes: wide pytrees, large data, one chain and a million; and sweeps of blocks."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxmcmc as jm
from experiments.benchmarks.blackjax_peer import build_gaussian_walk, build_peer
from experiments.benchmarks.densities import banana
from experiments.benchmarks.harness import Benchmark, require_same_mean

THIN = 10


class HandwrittenKernel(NamedTuple):
    """A sweep as a user would write it in plain JAX, with BlackJAX's interface."""

    init: Callable[[Any], Any]
    step: Callable[[jax.Array, Any], Any]


class KernelState(NamedTuple):
    position: Any
    logdensity: Any


class StepInfo(NamedTuple):
    acceptance_rate: Any


def linked_logdensity(position: dict[str, jax.Array]) -> Any:
    """Each leaf is normal around half of the one before."""
    leaves = jax.tree.leaves(position)
    return -sum(jnp.sum((x - before / 2) ** 2) for before, x in zip([0, *leaves], leaves, strict=False)) / 2


def make_leaves(count: int, shape: tuple[int, ...]) -> dict[str, np.ndarray]:
    return {f"x{index:03}": np.zeros(shape, np.float32) for index in range(count)}


def build_benchmark(
    name: str, logdensity: Any, init: Any, kernel: Any, theirs: Any, chains: int, draws: int
) -> Benchmark:
    sizes: dict[str, Any] = {"num_chains": chains, "num_warmup": 0, "num_draws": draws, "thin": THIN}
    return Benchmark(
        name,
        2,
        chains * draws * THIN,
        lambda seed: jm.sample(logdensity, init, kernel=kernel, seed=seed, **sizes),
        build_peer(theirs, init, chains, draws, THIN),
        check=None if chains > 1 else _check_same_acceptance,
        try_philox=False,
    )


def build_walk_benchmark(
    name: str, logdensity: Any, init: Any, scale: float, chains: int, draws: int
) -> Benchmark:
    return build_benchmark(
        name, logdensity, init, jm.RandomWalk(scale), build_gaussian_walk(logdensity, scale), chains, draws
    )


def build_bind_benchmark(name: str, logdensity: Any, init: Any, chains: int, draws: int) -> Benchmark:
    """Both kernels under the same `scan` and `vmap`."""
    sides = jm.RandomWalk(0.1).bind(logdensity), build_gaussian_walk(logdensity, 0.1)
    ours, theirs = (build_peer(side, init, chains, draws, THIN) for side in sides)
    check = None if chains > 1 else _check_same_acceptance
    return Benchmark(
        name,
        2,
        chains * draws * THIN,
        lambda seed: ours(seed, "threefry2x32"),
        theirs,
        check,
        try_philox=False,
    )


def _check_same_acceptance(ours: Any, theirs: Any) -> None:
    """Of one chain, by the means of long batches."""
    rates = (
        ours.stats["acceptance_rate"] if isinstance(ours, jm.Result) else ours.acceptance_rate,
        theirs.acceptance_rate,
    )
    require_same_mean("acceptance_rate", *(side.reshape(20, -1).mean(axis=1) for side in rates))


def build_regression(rows: int) -> Callable[[jax.Array], jax.Array]:
    x, y = np.random.default_rng(0).normal(size=(2, rows)).astype(np.float32)
    return lambda p: -jnp.sum(jnp.log1p((y - p[0] - p[1] * x) ** 2 / 400)) * 2.5


def build_metropolis_blocks(names: list[str], scale: float) -> HandwrittenKernel:
    def step(key: jax.Array, state: KernelState) -> tuple[KernelState, StepInfo]:
        rates = []
        for name, block_key in zip(names, jax.random.split(key, len(names)), strict=True):
            walk = build_gaussian_walk(
                lambda x, name=name, others=state.position: linked_logdensity(others | {name: x}), scale
            )
            moved, info = walk.step(
                block_key, walk.init(state.position[name])._replace(logdensity=state.logdensity)
            )
            state = KernelState(state.position | {name: moved.position}, moved.logdensity)
            rates.append(info.acceptance_rate)
        return state, StepInfo(sum(rates) / len(rates))

    return HandwrittenKernel(lambda position: KernelState(position, linked_logdensity(position)), step)


def build_mixture(size: int) -> tuple[Any, Any, jm.Gibbs, HandwrittenKernel]:
    """Labels by enumeration, and the weights from their Dirichlet conditional."""
    y, means = np.random.default_rng(0).normal(size=size).astype(np.float32), np.arange(-1.0, 2)

    def logdensity(p: dict[str, jax.Array]) -> jax.Array:
        return jnp.sum(jnp.log(p["w"])[p["z"]] - (y - (p["z"] - 1)) ** 2 / 2)

    def draw_weights(dirichlet: Any, key: jax.Array, p: dict[str, jax.Array]) -> jax.Array:
        return dirichlet(key, 1.0 + jnp.sum(p["z"][:, None] == np.arange(3), axis=0))

    def draw_labels(categorical: Any, key: jax.Array, p: dict[str, jax.Array]) -> jax.Array:
        return categorical(key, p["w"] * np.exp(-((y[:, None] - means) ** 2) / 2))

    def step(key: jax.Array, state: KernelState) -> tuple[KernelState, StepInfo]:
        first, second = jax.random.split(key)
        p = state.position | {
            "z": draw_labels(lambda key, p: jax.random.categorical(key, jnp.log(p)), first, state.position)
        }
        p |= {"w": draw_weights(jax.random.dirichlet, second, p)}
        return KernelState(p, logdensity(p)), StepInfo(1.0)

    blocks: dict[Any, Any] = {
        "z": jm.Exact(partial(draw_labels, jm.random.categorical)),
        "w": jm.Exact(partial(draw_weights, jm.random.dirichlet)),
    }
    init = {"z": np.zeros(size, np.int32), "w": np.full(3, 1 / 3, np.float32)}
    return (
        logdensity,
        init,
        jm.Gibbs(blocks),
        HandwrittenKernel(lambda p: KernelState(p, logdensity(p)), step),
    )


def build_enumeration(size: int) -> tuple[Any, Any, jm.Enumerate, HandwrittenKernel]:
    """Both sides evaluate the whole density for each value of each element."""

    def logdensity(z: jax.Array) -> jax.Array:
        return -jnp.sum(jnp.abs(z[1:] - z[:-1])) / 2 - jnp.sum(z) / 10

    def step(key: jax.Array, state: KernelState) -> tuple[KernelState, StepInfo]:
        def redraw(index: jax.Array, z: jax.Array) -> jax.Array:
            logits = jax.vmap(lambda value: logdensity(z.at[index].set(value)))(jnp.arange(4))
            return z.at[index].set(jax.random.categorical(jax.random.fold_in(key, index), logits))

        z = jax.lax.fori_loop(0, size, redraw, state.position)
        return KernelState(z, logdensity(z)), StepInfo(1.0)

    return (
        logdensity,
        np.zeros(size, np.int32),
        jm.Enumerate(range(4)),
        HandwrittenKernel(lambda z: KernelState(z, logdensity(z)), step),
    )


def build_benchmarks(quick: bool) -> Iterator[Benchmark]:
    def size(full: int, quick_size: int = 20) -> int:
        return quick_size if quick else full

    wide, start = make_leaves(size(200, 3), (2,)), np.full(10, 0.5, np.float32)
    yield build_walk_benchmark(
        f"{len(wide)} leaves, 256 chains", linked_logdensity, wide, 0.1, 256, size(100)
    )
    yield build_walk_benchmark(
        "10⁶ rows of data, 16 chains", build_regression(size(10**6)), start[:2] * 0, 0.01, 16, size(30)
    )
    yield build_walk_benchmark("banana, one chain", banana, start, 0.15, 1, size(20_000, 2000))
    yield build_walk_benchmark("banana, 10⁶ chains", banana, start, 0.15, size(10**6), size(2))
    if not quick:
        yield build_bind_benchmark("bind, banana, one chain", banana, start, 1, 20_000)
    yield build_bind_benchmark(f"bind, {len(wide)} leaves", linked_logdensity, wide, 256, size(50))

    blocks = make_leaves(size(30, 2), ())
    sweep = jm.Gibbs(dict.fromkeys(blocks, jm.RandomWalk(2.0)))
    yield build_benchmark(
        f"Gibbs, {len(blocks)} blocks of Metropolis",
        linked_logdensity,
        blocks,
        sweep,
        build_metropolis_blocks(list(blocks), 2.0),
        256,
        size(100),
    )
    yield build_benchmark("Gibbs, two Exact blocks of a mixture", *build_mixture(size(300)), 256, size(40))
    yield build_benchmark(
        "Enumerate, 50 elements of 4 values", *build_enumeration(size(50, 3)), 256, size(20)
    )
