"""NumPyro and PyMC models, beside those libraries' own samplers, as their users call them."""

import importlib.util
import logging
import os
from collections.abc import Iterator
from functools import cache
from typing import Any

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pymc as pm

import jaxmcmc as jm
from experiments.benchmarks.harness import FALSE_ALARM_Z, Benchmark
from jaxmcmc.diagnostics.estimates import estimate_leaves

PEER_WARMUP = 500


def simulate_counts(groups: int, rows: int) -> tuple[np.ndarray, ...]:
    rng = np.random.default_rng(0)
    group, x = rng.integers(groups, size=rows), rng.normal(size=(rows, 3))
    return group, x, rng.poisson(np.exp(1 + rng.normal(0, 0.5, groups)[group] + x @ [0.3, -0.2, 0.1]))


def numpyro_model(group: np.ndarray, x: np.ndarray, y: np.ndarray) -> None:
    mu, sd = numpyro.sample("mu", dist.Normal(0, 2)), numpyro.sample("sd", dist.HalfNormal(1))
    level = numpyro.sample("level", dist.Normal(mu, sd).expand([int(group.max()) + 1]))
    slope = numpyro.sample("slope", dist.Normal().expand([3]))
    numpyro.sample("y", dist.Poisson(jax.numpy.exp(level[group] + x @ slope)), obs=y)


def build_pymc_model(group: np.ndarray, x: np.ndarray, y: np.ndarray) -> Any:
    with pm.Model() as model:
        level = pm.Normal("level", pm.Normal("mu", 0, 2), pm.HalfNormal("sd", 1), shape=int(group.max()) + 1)
        pm.Poisson("y", pm.math.exp(level[group] + x @ pm.Normal("slope", shape=3)), observed=y)
    return model


def compute_min_ess(draws: dict[str, np.ndarray]) -> float:
    leaves = list(draws.values())
    return estimate_leaves([*leaves, *((leaf - leaf.mean(axis=(0, 1))) ** 2 for leaf in leaves)]).ess.min()


def require_same_means(ours: jm.Result, draws: dict[str, np.ndarray]) -> None:
    our_estimates, theirs = (estimate_leaves([side[name] for name in draws]) for side in (ours.draws, draws))
    if not (
        ours.converged
        and (
            abs(our_estimates.mean - theirs.mean) < FALSE_ALARM_Z * np.hypot(our_estimates.mcse, theirs.mcse)
        ).all()
    ):
        raise AssertionError(f"the two sides' means differ: {ours}")


def build_benchmark(name: str, ours: Any, nuts: Any, quick: bool) -> Benchmark:
    """A short run tells the peer how many draws give the same effective sample size as ours."""
    ess = compute_min_ess(ours(0).draws)
    draws = 500 if quick else int(2000 * ess / compute_min_ess(nuts(0, 2000)))
    return Benchmark(
        name,
        2,
        int(ess),
        ours,
        lambda seed, _: nuts(seed, draws),
        require_same_means,
        unit="effective draw",
        try_philox=False,
    )


def build_benchmarks(quick: bool) -> Iterator[Benchmark]:
    logging.getLogger("pymc").setLevel(logging.ERROR)
    for groups, rows in [(8, 200)] if quick else [(8, 200), (100, 10_000)]:
        yield from _build_for_data(simulate_counts(groups, rows), f"{groups} groups, {rows:,} rows", quick)


def _build_for_data(data: tuple[np.ndarray, ...], size: str, quick: bool) -> Iterator[Benchmark]:
    model, cores = build_pymc_model(*data), os.process_cpu_count() or 1

    def numpyro_nuts(seed: int, draws: int) -> dict[str, np.ndarray]:
        kernel = numpyro.infer.NUTS(numpyro_model)
        run = numpyro.infer.MCMC(kernel, num_warmup=PEER_WARMUP, num_samples=draws, progress_bar=False)
        run.run(jax.random.key(seed), *data)
        return jax.device_get(run.get_samples(group_by_chain=True))

    @cache
    def compile_model() -> Any:
        return importlib.import_module("nutpie").compile_pymc_model(model)

    def nutpie_nuts(seed: int, draws: int) -> dict[str, np.ndarray]:
        sizes = {"tune": PEER_WARMUP, "draws": draws, "chains": cores}
        trace = importlib.import_module("nutpie").sample(
            compile_model(), seed=seed + 1, progress_bar=False, **sizes
        )
        return {variable.name: trace["posterior"][variable.name].values for variable in model.free_RVs}

    def sample_numpyro(seed: int) -> jm.Result:
        return jm.sample_numpyro(numpyro_model, *data, options={"seed": seed})

    yield build_benchmark(
        f"sample_numpyro beside NumPyro's MCMC, {size}", sample_numpyro, numpyro_nuts, quick
    )
    if importlib.util.find_spec("nutpie") and not quick:
        name = f"sample_pymc beside nutpie on Numba, compiled beforehand, {size}"
        yield build_benchmark(name, lambda seed: jm.sample_pymc(model, {"seed": seed}), nutpie_nuts, quick)
