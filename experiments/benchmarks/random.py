"""`jm.random` beside `jax.random`."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxmcmc as jm
from experiments.benchmarks.harness import Benchmark, require_same_mean


def build_benchmark(
    name: str, goal: float, ours: Callable, theirs: Callable, shape: tuple[int, ...]
) -> Benchmark:
    values = jnp.asarray(10 ** np.random.default_rng(0).uniform(-1, 2, shape), np.float32)

    def compile_to_host(function: Callable) -> Callable[..., Any]:
        compiled = jax.jit(function)
        return lambda seed, impl="threefry2x32": np.asarray(compiled(jax.random.key(seed, impl=impl), values))

    def check(first: np.ndarray, second: np.ndarray) -> None:
        require_same_mean(name, np.sqrt(first.ravel()) - np.sqrt(second.ravel()), np.zeros(2))

    return Benchmark(
        f"{name}, shape {shape}",
        goal,
        values.size,
        compile_to_host(ours),
        compile_to_host(theirs),
        check,
        unit="entry",
    )


def build_benchmarks(quick: bool) -> Iterator[Benchmark]:
    size = 10**4 if quick else 10**6
    yield build_benchmark("gamma", 15, jm.random.gamma, jax.random.gamma, (size,))
    yield build_benchmark("dirichlet", 15, jm.random.dirichlet, jax.random.dirichlet, (size // 8, 8))
    yield build_benchmark("dirichlet", 15, jm.random.dirichlet, jax.random.dirichlet, (size // 5000, 5000))
    yield build_benchmark(
        "categorical",
        2,
        jm.random.categorical,
        lambda key, p: jax.random.categorical(key, jnp.log(p)),
        (size, 8),
    )
