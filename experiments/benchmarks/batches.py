"""`sample_batch` beside NumPyro's NUTS, compiled once under `vmap`, with a share of the fits on each core."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from typing import Any

import jax
import numpy as np
from jax.scipy.stats import norm
from numpyro.infer.hmc import hmc

import jaxmcmc as jm
from experiments.benchmarks.harness import FALSE_ALARM_Z, Benchmark
from experiments.benchmarks.suite import accuracy, posteriordb
from experiments.benchmarks.suite.native import NUTS_WARMUP, count_cores
from experiments.benchmarks.suite.peers import FlatPosterior
from experiments.benchmarks.suite.posterior import Posterior

TARGET_ESS, PILOT_DRAWS, PILOT_FITS = 1000, 2000, 16
ROW_COUNT, GROUP_COUNT = 50, 8
MAX_DISAGREEING_FRACTION = 0.1  # of the fits; NUTS is biased on a few centred hierarchies


def simulate_regressions(count: int) -> tuple[Posterior, dict]:
    rng = np.random.default_rng(0)
    x = rng.normal(size=(count, ROW_COUNT, 3))
    y = np.einsum("nij,nj->ni", x, rng.normal(size=(count, 3))) + rng.normal(size=(count, ROW_COUNT))
    posterior = posteriordb.regression(
        x[0], y[0], lambda p: norm.logpdf(p["beta"]).sum() + norm.logpdf(p["sigma"], 0, 2)
    )
    return posterior, {"x": x, "y": y}


def simulate_hierarchies(count: int) -> tuple[Posterior, dict]:
    def logdensity(p: dict, data: dict) -> Any:
        prior = norm.logpdf(p["mu"], 0, 5) + norm.logpdf(p["tau"], 0, 2)
        return (
            prior
            + norm.logpdf(p["theta"], p["mu"], p["tau"]).sum()
            + norm.logpdf(data["y"], p["theta"]).sum()
        )

    rng = np.random.default_rng(0)
    theta = rng.normal(
        rng.normal(0, 5, (count, 1)), np.abs(rng.normal(0, 2, (count, 1))), (count, GROUP_COUNT)
    )
    y, init = rng.normal(theta), {"mu": 0.0, "tau": 1.0, "theta": np.zeros(GROUP_COUNT)}
    return Posterior(logdensity, init, {"y": y[0]}, {"tau": jm.constraints.positive}), {"y": y}


def build_nuts(posterior: Posterior, num_draws: int) -> Callable[[dict, int], dict]:
    """`run(datasets, seed)` returns one chain for each data set, with leaves (data set, draw, ...)."""
    flat = FlatPosterior(posterior)
    init, step = hmc(potential_fn_gen=lambda data: lambda x: -flat.logdensity(x, data))

    @jax.jit
    @jax.vmap
    def fit(key: jax.Array, start: jax.Array, data: dict) -> dict:
        def take_step(state: Any, _: None) -> Any:
            state = step(state, model_args=(data,))
            return state, state.z

        state = init(start, NUTS_WARMUP, model_args=(data,), rng_key=key, trajectory_length=None)
        draws = jax.lax.scan(take_step, state, length=NUTS_WARMUP + num_draws)[1]
        return jax.vmap(flat.constrain)(draws[NUTS_WARMUP:])

    def run(datasets: dict, seed: int) -> dict:
        count = len(datasets["y"])
        inputs = jax.random.split(jax.random.key(seed), count), flat.starts(seed, count), datasets

        def fit_share(indices: np.ndarray) -> dict:
            return jax.device_get(fit(*jax.tree.map(lambda leaf: leaf[indices], inputs)))

        with ThreadPoolExecutor(count_cores()) as pool:
            shares = pool.map(fit_share, np.array_split(np.arange(count), count_cores()))
            return jax.tree.map(lambda *leaves: np.concatenate(leaves), *shares)

    return run


def check_fits(results: list[jm.Result], peer_draws: dict) -> str:
    differing_count = 0
    for result, chain in zip(results, accuracy.flatten_draws(peer_draws), strict=True):
        ours, peer = (
            accuracy.compute_estimates(x)[0] for x in (accuracy.flatten_draws(result.draws), chain[None])
        )
        z = np.abs(ours.mean - peer.mean) / np.hypot(ours.mcse_mean, peer.mcse_mean)
        differing_count += result.converged and not z.max() < FALSE_ALARM_Z
    if differing_count > MAX_DISAGREEING_FRACTION * len(results):
        raise AssertionError(f"{differing_count} of {len(results)} fits differ from the peer's")
    failed_count = sum(not result.converged for result in results)
    return f"{failed_count} of our fits did not converge, and {differing_count} differ from the peer's"


def build_benchmark(name: str, posterior: Posterior, datasets: dict) -> Benchmark:
    """The peer gets the draws that its median pilot fit needs, so half of its fits miss the target."""
    count, options = len(datasets["y"]), {"constraints": posterior.constraints, "target_ess": TARGET_ESS}

    @cache
    def build_sampler() -> jm.Sampler:
        return jm.Sampler(posterior.logdensity, posterior.init, data=posterior.data, **options)

    pilot = build_nuts(posterior, PILOT_DRAWS)(jax.tree.map(lambda leaf: leaf[:PILOT_FITS], datasets), 0)
    ess = np.median([accuracy.compute_estimates(chain[None])[1] for chain in accuracy.flatten_draws(pilot)])
    run_nuts = partial(build_nuts(posterior, int(PILOT_DRAWS * TARGET_ESS / ess)), datasets)
    return Benchmark(
        f"sample_batch beside vmapped NUTS, {count:,} {name}",
        3,
        count,
        lambda seed: build_sampler().sample_batch(datasets, seed=seed),
        lambda seed, _: run_nuts(seed),
        check_fits,
        unit="fit",
        try_philox=False,
    )


def build_benchmarks(quick: bool) -> Iterator[Benchmark]:
    yield build_benchmark("regressions", *simulate_regressions(PILOT_FITS if quick else 1000))
    yield build_benchmark("centred hierarchies", *simulate_hierarchies(PILOT_FITS if quick else 200))
