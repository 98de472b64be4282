"""The blocked sweep beside dynamax's posterior sampler, and the single-site sweeps beside the blocked one."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from dynamax.hidden_markov_model import hmm_posterior_sample

import jaxmcmc as jm
from experiments.benchmarks.harness import Benchmark, require_same_mean
from jaxmcmc.models import hmm

# States, symbols, tokens, chains, the goal, and sweeps for us and for the peer.
CASES = (
    (2, 4, 5000, 16, 8, 200, 40),
    (4, 8, 500, 1024, 8, 100, 10),
    (6, 40, 1000, 256, 8, 100, 10),
    (17, 5000, 25_000, 64, 8, 8, 1),
    (32, 100, 2000, 64, 8, 30, 4),
)
QUICK_CASE = (3, 4, 30, 64, 8, 4, 4)


def build_dynamax_gibbs(truth: hmm.Simulation, chains: int, sweeps: int) -> Callable[[int, str], Any]:
    size, symbols = len(truth.start), truth.observations

    def sweep(states: jax.Array, key: jax.Array) -> Any:
        keys = jax.random.split(key, 4)
        start = jax.random.dirichlet(keys[0], jnp.ones(size).at[states[0]].add(1))
        transition = jax.random.dirichlet(keys[1], jnp.ones((size, size)).at[states[:-1], states[1:]].add(1))
        emission = jax.random.dirichlet(keys[2], jnp.ones(truth.emission.shape).at[states, symbols].add(1))
        _, states = hmm_posterior_sample(keys[3], start, transition, jnp.log(emission).T[symbols])
        return states, {"start": start, "transition": transition, "emission": emission}

    @jax.jit
    def sample(key: jax.Array) -> Any:
        starts = jnp.tile(truth.states, (chains, 1))
        return jax.lax.scan(jax.vmap(sweep), starts, jax.random.split(key, (sweeps, chains)))[1]

    return lambda seed, impl: jax.tree.map(np.asarray, sample(jax.random.key(seed, impl=impl)))


def check_same_distribution(result: jm.Result, theirs: dict[str, np.ndarray]) -> None:
    for name in "transition", "emission":
        require_same_mean(name, result.draws[name][:, len(theirs[name]) - 1, 0, 0], theirs[name][-1, :, 0, 0])


def check_same_target(first: jm.Result, second: jm.Result) -> None:
    """The true states are a draw from the posterior, so no sweep moves the log joint far from theirs."""
    ends = [result.stats["lp"][:, -1] for result in (first, second)]
    if abs(ends[0].mean() - ends[1].mean()) > 5 * max(end.std() for end in ends):
        raise AssertionError(f"the log joints differ: {ends[0].mean()} and {ends[1].mean()}")


def build_for_model(
    size: int, symbols: int, length: int, chains: int, goal: int, sweeps: int, peer_sweeps: int
) -> list[Benchmark]:
    truth = hmm.simulate(length, size, symbols, seed=0)
    options: dict[str, Any] = {"num_symbols": symbols, "init": truth.states, "num_chains": chains}
    options |= {"num_warmup": 0, "num_draws": sweeps}

    def ours(sweep: str) -> Callable[..., jm.Result]:
        return lambda seed, *_: hmm.sample(
            truth.observations, size, sweep=sweep, align=False, seed=seed, **options
        )

    name, work = f"T={size}, W={symbols}, L={length}, {chains} chains", chains * length * sweeps
    peer = build_dynamax_gibbs(truth, chains, peer_sweeps)
    peer_options: dict[str, Any] = {"unit": "token", "peer_work": chains * length * peer_sweeps}
    blocked_options: dict[str, Any] = {"peer": ours("blocked"), "check": check_same_target}
    blocked_options |= {"unit": "token", "try_philox": False}
    return [
        Benchmark(
            f"blocked beside dynamax, {name}",
            goal,
            work,
            ours("blocked"),
            peer,
            check_same_distribution,
            **peer_options,
        ),
        Benchmark(f"checkerboard beside blocked, T={size}", 1, work, ours("checkerboard"), **blocked_options),
        Benchmark(f"shuffled beside blocked, T={size}", 0.25, work, ours("shuffled"), **blocked_options),
    ]


def build_benchmarks(quick: bool) -> Iterator[Benchmark]:
    for case in (QUICK_CASE,) if quick else CASES:
        yield from build_for_model(*case)
