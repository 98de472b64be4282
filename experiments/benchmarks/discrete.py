"""Models with discrete latent variables, beside `pm.sample` and NumPyro's `DiscreteHMCGibbs`."""

import logging
import os
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pymc as pm

import jaxmcmc as jm
from experiments.benchmarks.bridges import PEER_WARMUP, compute_min_ess, require_same_means
from experiments.benchmarks.harness import Benchmark

type Draws = dict[str, np.ndarray]

MAX_PEER_SIZE = 250  # `DiscreteHMCGibbs` needs a finite support; the posterior mass above it is under 1e-30
PRIOR_MEANS = np.array([-3.0, 0.0, 4.0])


def numpyro_change_point(counts: np.ndarray) -> None:
    switch = numpyro.sample("switch", dist.DiscreteUniform(0, len(counts) - 1))
    early, late = (numpyro.sample(name, dist.Exponential(1)) for name in ("early", "late"))
    numpyro.sample("y", dist.Poisson(jnp.where(np.arange(len(counts)) <= switch, early, late)), obs=counts)


def build_change_point(counts: np.ndarray) -> None:
    is_early = np.arange(len(counts)) <= pm.DiscreteUniform("switch", 0, len(counts) - 1)
    rate = pm.math.switch(is_early, pm.Exponential("early", 1), pm.Exponential("late", 1))
    pm.Poisson("y", rate, observed=counts)


def numpyro_mixture(y: np.ndarray) -> None:
    weights = numpyro.sample("weights", dist.Dirichlet(np.full(3, 5.0)))
    means = numpyro.sample("means", dist.Normal(PRIOR_MEANS, 0.5))
    scale = numpyro.sample("scale", dist.HalfNormal(1))
    with numpyro.plate("row", len(y)):
        numpyro.sample("y", dist.Normal(means[numpyro.sample("z", dist.Categorical(weights))], scale), obs=y)


def build_mixture(y: np.ndarray) -> None:
    z = pm.Categorical("z", pm.Dirichlet("weights", np.full(3, 5.0)), shape=len(y))
    pm.Normal("y", pm.Normal("means", PRIOR_MEANS, 0.5)[z], pm.HalfNormal("scale", 1), observed=y)


def numpyro_population(y: np.ndarray, is_truncated: bool = False) -> None:
    if is_truncated:
        size = numpyro.sample("size", dist.DiscreteUniform(int(y.max()), MAX_PEER_SIZE))
        numpyro.factor("prior", dist.Poisson(100).log_prob(size))
    else:
        size = numpyro.sample("size", dist.Poisson(100))
    numpyro.sample("y", dist.Binomial(size, numpyro.sample("rate", dist.Beta(2, 2))), obs=y)


def build_population(y: np.ndarray) -> None:
    pm.Binomial("y", pm.Poisson("size", 100), pm.Beta("rate", 2, 2), observed=y)


def run_numpyro(model: Callable[..., None], y: np.ndarray, seed: int, draw_count: int) -> Draws:
    kernel = numpyro.infer.DiscreteHMCGibbs(numpyro.infer.NUTS(model))
    run = numpyro.infer.MCMC(kernel, num_warmup=PEER_WARMUP, num_samples=draw_count, progress_bar=False)
    run.run(jax.random.key(seed), y)
    return jax.device_get(run.get_samples(group_by_chain=True))


def run_pymc(model: Any, seed: int, draw_count: int) -> Draws:
    cores = os.process_cpu_count() or 1
    sizes = {"tune": PEER_WARMUP, "chains": cores, "cores": cores}
    trace = pm.sample(
        draw_count // cores,
        model=model,
        random_seed=seed,
        progressbar=False,
        compute_convergence_checks=False,
        **sizes,
    )
    return {variable.name: trace["posterior"][variable.name].values for variable in model.free_RVs}


def drop_assignments(draws: Draws) -> Draws:
    """The ESS of an assignment that almost never changes is too noisy to compare."""
    return {name: leaf for name, leaf in draws.items() if name != "z"}


def build_benchmark(
    name: str, ours: Callable[[int], jm.Result], peer: Callable[[int, int], Draws], quick: bool
) -> Benchmark:
    """A pilot run tells the peer how many draws give the same effective sample size as ours."""
    ess = compute_min_ess(drop_assignments(ours(0).draws))
    draw_count = 2000 if quick else int(4000 * ess / compute_min_ess(drop_assignments(peer(0, 4000))))
    return Benchmark(
        name,
        2,
        int(ess),
        ours,
        lambda seed, _: drop_assignments(peer(seed, draw_count)),
        require_same_means,
        unit="effective draw",
        try_philox=False,
    )


def list_cases(quick: bool) -> list[tuple[str, np.ndarray, Any, Any, Any]]:
    """The name, the observations, the NumPyro models of ours and of the peer, and the PyMC model."""
    rng, row_count = np.random.default_rng(0), 20 if quick else 200
    counts = rng.poisson(np.where(np.arange(112) < 40, 3.1, 0.9))
    mixed = rng.normal(rng.choice(PRIOR_MEANS, row_count, p=[0.3, 0.5, 0.2]))
    truncated = partial(numpyro_population, is_truncated=True)
    return [
        ("change point", counts, numpyro_change_point, numpyro_change_point, build_change_point),
        (f"mixture of {row_count} rows", mixed, numpyro_mixture, numpyro_mixture, build_mixture),
        ("population size", rng.binomial(100, 0.45, 5), numpyro_population, truncated, build_population),
    ]


def build_benchmarks(quick: bool) -> Iterator[Benchmark]:
    logging.getLogger("pymc").setLevel(logging.ERROR)
    for name, y, own_model, peer_model, build_model in list_cases(quick):
        with pm.Model() as model:
            build_model(y)

        def sample_numpyro(seed: int, model: Any = own_model, y: np.ndarray = y) -> jm.Result:
            return jm.sample_numpyro(model, y, seed=seed)

        def sample_pymc(seed: int, model: Any = model) -> jm.Result:
            return jm.sample_pymc(model, seed=seed)

        peer = partial(run_numpyro, peer_model, y)
        yield build_benchmark(f"{name}, beside DiscreteHMCGibbs", sample_numpyro, peer, quick)
        if not quick:
            yield build_benchmark(f"{name}, beside pm.sample", sample_pymc, partial(run_pymc, model), quick)
