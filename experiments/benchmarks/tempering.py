"""Round trips a second, beside TensorFlow Probability's replica exchange."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro import distributions
from tensorflow_probability.substrates import jax as tfp

import jaxmcmc as jm
from experiments.benchmarks.harness import Benchmark, require_same_mean

SIZE, RUNGS, LADDERS, REFERENCE_SD, SECOND_MODE_SD = 10, 20, 128, 10.0, 0.8
SECOND_MODE = np.full(SIZE, 20 / np.sqrt(SIZE), np.float32)
REFERENCE = distributions.Normal(SECOND_MODE / 2, REFERENCE_SD)
# The peer is given the ladder and the steps that are best for a Gaussian, and so needs no tuning.
PRECISIONS = np.geomspace(1, REFERENCE_SD**-2, RUNGS, dtype=np.float32)
BETAS, RUNG_SDS = (PRECISIONS - PRECISIONS[-1]) / (1 - PRECISIONS[-1]), PRECISIONS[:, None, None] ** -0.5


def logdensity(x: jax.Array) -> jax.Array:
    near, far = jnp.sum(x**2, axis=-1), jnp.sum((x - SECOND_MODE) ** 2, axis=-1) / SECOND_MODE_SD**2
    return jnp.logaddexp(np.log(0.2) - near / 2, np.log(0.8) - far / 2 - SIZE * np.log(SECOND_MODE_SD))


def log_reference(x: jax.Array) -> jax.Array:
    return -jnp.sum((x - SECOND_MODE / 2) ** 2, axis=-1) / (2 * REFERENCE_SD**2)


@partial(jax.jit, static_argnums=(0, 1))
def run_replica_exchange(with_gradient: bool, steps: int, key: jax.Array) -> Any:
    def make_kernel(logdensity: Any) -> Any:
        if with_gradient:
            return tfp.mcmc.HamiltonianMonteCarlo(logdensity, step_size=0.6 * RUNG_SDS, num_leapfrog_steps=3)
        return tfp.mcmc.RandomWalkMetropolis(logdensity, tfp.mcmc.random_walk_normal_fn([0.7 * RUNG_SDS]))

    kernel = tfp.mcmc.ReplicaExchangeMC(
        None,
        BETAS,
        make_kernel,
        swap_proposal_fn=tfp.mcmc.even_odd_swap_proposal_fn(1.0),
        tempered_log_prob_fn=lambda x: logdensity(x) - log_reference(x),
        untempered_log_prob_fn=log_reference,
    )
    start = jnp.zeros((LADDERS, SIZE))
    return tfp.mcmc.sample_chain(
        steps, start, kernel=kernel, seed=key, trace_fn=lambda _, results: results.is_swap_accepted_adjacent
    )


def count_round_trips(swaps: np.ndarray) -> int:
    """From the swaps (step, pair, ladder) of a ladder that lists the target first."""
    direction, trips = np.zeros((RUNGS, LADDERS), int), 0
    for swapped in swaps:
        up, down = np.pad(swapped, ((0, 1), (0, 0))), np.pad(swapped, ((1, 0), (0, 0)))
        direction = np.where(
            up, np.roll(direction, -1, 0), np.where(down, np.roll(direction, 1, 0), direction)
        )
        trips += int(np.sum(direction[-1] == 2))
        direction[-1], direction[0] = 1, np.where(direction[0] == 1, 2, direction[0])
    return trips


def check(ours: jm.Result, theirs: Any) -> None:
    """The peer is slow to weigh the modes, so this compares the spread within the first."""
    sides = (
        np.sum(draws**2, axis=-1) for draws in (ours.draws[:, -500:], np.swapaxes(theirs[0][-500:], 0, 1))
    )
    inside = [np.ma.masked_greater(squares, 100).mean(axis=1).compressed() for squares in sides]
    require_same_mean("the first mode's spread", *inside)


def build_benchmarks(quick: bool) -> Iterator[Benchmark]:
    for name, inner, steps in (("a random walk", jm.RandomWalk(), 6000), ("HMC", jm.HMC(), 6000))[quick:]:
        steps //= 5 if quick else 1
        kernel = jm.Tempered(inner, REFERENCE, num_rungs=RUNGS)
        sizes: Any = {"num_chains": LADDERS, "num_warmup": steps // 10, "num_draws": steps - steps // 10}

        def ours(seed: int, kernel: Any = kernel, sizes: Any = sizes) -> jm.Result:
            return jm.sample(logdensity, np.zeros(SIZE), kernel=kernel, seed=seed, **sizes)

        def peer(seed: int, keys: str, static_args: Any = (name == "HMC", steps)) -> Any:
            return jax.tree.map(
                np.asarray, tuple(run_replica_exchange(*static_args, jax.random.PRNGKey(seed)))
            )

        trips = int(ours(0).stats["round_trips"].sum()), count_round_trips(peer(0, "")[1])
        yield Benchmark(
            f"tempering around {name}",
            2,
            trips[0],
            ours,
            peer,
            check,
            unit="round trip",
            peer_work=trips[1],
            try_philox=False,
        )
