"""Kernels on continuous targets with known distributions, each beside a broken one."""

from types import SimpleNamespace
from typing import NamedTuple

import blackjax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import jaxmcmc as jm
from jaxmcmc.testing import follows, mean_is, step_from, within_error
from tests.support import gamma3, has_diagnostic, slow_except, standard_normal, walk

NUM_CHAINS = 100_000


def propose_multiplicative(key, x):
    return x * jnp.exp(0.8 * jax.random.normal(key))


def log_multiplicative(to, start):
    return jax.scipy.stats.norm.logpdf(jnp.log(to), jnp.log(start), 0.8) - jnp.log(to)


class Point(NamedTuple):
    position: jax.Array


def build_minimal_adapter(bias):
    """An algorithm with no `logdensity` in its state and no info. It is correct only if `bias` is 0."""

    def make(logdensity):
        def step(key, state):
            jump_key, accept_key = jax.random.split(key)
            proposed = state.position + 1.5 * jax.random.normal(jump_key)
            log_ratio = logdensity(proposed) - logdensity(state.position) + bias
            accepted = jnp.log(jax.random.uniform(accept_key)) < log_ratio
            return Point(jnp.where(accepted, proposed, state.position)), None

        return SimpleNamespace(init=Point, step=step)

    return jm.Adapter(make)


CORRECT = {
    "random walk": jm.RandomWalk(1.5),
    "metropolis": jm.Metropolis(lambda key, x: x + jax.random.laplace(key)),
    "hastings": jm.MetropolisHastings(propose_multiplicative, log_multiplicative),
    "adapted MALA": jm.Adapter(lambda f: blackjax.mala(f, 0.7)),
    "minimal adapter": build_minimal_adapter(0.0),
}
BROKEN = {
    "walk with drift": jm.Metropolis(lambda key, x: x + 1.5 * jax.random.normal(key) + 0.1),
    "omits q": jm.Metropolis(propose_multiplicative),
    "inverts q": jm.MetropolisHastings(
        propose_multiplicative, lambda to, start: log_multiplicative(start, to)
    ),
    "biased acceptance": build_minimal_adapter(0.5),
}
KERNELS = CORRECT | BROKEN


@pytest.mark.parametrize("name", KERNELS)
@pytest.mark.parametrize("steps", [1, 20])
def test_exact_gamma_draws_stay_exact(name, steps):
    starts = np.random.default_rng(0).gamma(3, size=NUM_CHAINS).astype(np.float32)
    ends = step_from(starts, KERNELS[name], gamma3, steps)
    assert (ends != starts).mean() > 0.5
    # One step changes the distribution little, so the paired difference is tested too.
    invariant = follows(ends, stats.gamma(3)) and mean_is(np.c_[ends - starts, np.log(ends / starts)], 0)
    assert invariant == (name in CORRECT)


@pytest.mark.parametrize(("name", "mean"), [("hastings", 3), ("omits q", 2), ("inverts q", 1)])
def test_the_hastings_ratio_sets_the_mean_of_an_asymmetric_proposal(name, mean):
    ends = step_from(np.ones(NUM_CHAINS), KERNELS[name], gamma3, steps=400)
    assert mean_is(ends, mean)


@pytest.mark.parametrize("drift", [0.0, 0.01])
def test_beta_binomial(drift):
    def logdensity(p, data):
        prior = jax.scipy.stats.beta.logpdf(p, 2.0, 5.0)
        return prior + jax.scipy.stats.binom.logpmf(data["successes"], data["trials"], p)

    drifting = jm.Metropolis(lambda key, p, data: p + 0.2 * jax.random.normal(key) + drift)
    kernel = drifting if drift else jm.RandomWalk(0.2)
    ends = step_from(np.full(NUM_CHAINS, 0.9), kernel, logdensity, 200, data={"successes": 7, "trials": 20})
    assert follows(ends, stats.beta(2 + 7, 5 + 13)) == (drift == 0)


@pytest.mark.parametrize("dtype", slow_except(["float32", "float64"], "float32"))
def test_a_walk_keeps_a_correlated_normal_and_a_five_percent_error_is_detected(dtype):
    factor = np.array([[1.0, 0, 0], [0.8, 0.6, 0], [-3, 2, 1]])
    whiten = np.linalg.inv(factor)
    starts = np.random.default_rng(1).normal(size=(NUM_CHAINS, 3)) @ factor.T
    for width in 1.0, 1.05:
        kernel, data = jm.RandomWalk(np.array([0.4, 0.4, 1.2])), whiten / width
        ends = step_from(starts, kernel, lambda x, w: standard_normal(w @ x), 100, data=data, dtype=dtype)
        assert follows(((ends @ whiten.T) ** 2).sum(axis=1), stats.chi2(3)) == (width == 1)


def test_each_entry_jumps_by_its_own_scale_and_independently():
    scale = {"a": 0.5, "b": np.array([1.0, 2.0, 3.0]), "c": (4.0, np.array([[5.0], [6.0]]))}
    shapes = {"a": (), "b": (3,), "c": ((), (2, 3))}
    starts = jax.tree.map(lambda _, shape: np.zeros((NUM_CHAINS, *shape)), scale, shapes)
    jumps = step_from(starts, jm.RandomWalk(scale), lambda position: 0.0)
    standard = jax.tree.leaves(
        jax.tree.map(lambda jump, sd: (jump / sd).reshape(NUM_CHAINS, -1), jumps, scale)
    )
    standard = np.concatenate(standard, axis=1)
    assert follows(standard.ravel(), stats.norm)
    assert mean_is(standard[:, :, None] * standard[:, None, :], np.eye(11))


def test_the_acceptance_rate_on_a_normal_is_the_known_one():
    starts = jm.PerChain(np.random.default_rng(2).normal(size=NUM_CHAINS))
    result = jm.sample(standard_normal, starts, kernel=jm.RandomWalk(2.4), num_warmup=0, num_draws=4, seed=0)
    assert mean_is(result.stats["acceptance_rate"], 2 / np.pi * np.arctan(2 / 2.4))


def test_adapted_nuts_samples_a_pytree_with_data():
    def logdensity(p, data):
        return standard_normal(p["x"] - data) + standard_normal(p["y"] / 2)

    kernel = jm.Adapter(lambda f: blackjax.nuts(f, 0.6, jnp.ones(3)))
    init, centre = {"x": np.zeros(2), "y": 1}, np.array([1.0, -2.0])
    result = jm.sample(logdensity, init, data=centre, kernel=kernel, num_chains=64, seed=0)
    assert result.converged
    assert within_error(result.mean["x"], centre, result.mcse["x"])
    assert mean_is((result.draws["y"] ** 2).mean(axis=1), 4)


def test_an_adapter_reports_the_other_librarys_divergences_and_gradients():
    kernel = jm.Adapter(lambda f: blackjax.hmc(f, 50.0, jnp.ones(1), num_integration_steps=3))
    result = walk(init=np.ones(1), kernel=kernel, num_warmup=0, num_draws=20)
    assert result.stats["diverging"].all()
    assert has_diagnostic(result, "divergences")
    assert result.gradient_count == 64 * 20 * 3


def test_proposals_get_the_data_and_may_mix_integers_and_floats():
    def logdensity(p, data):
        return jnp.log(jnp.where(p["z"] == 1, data["p"], 1 - data["p"])) + standard_normal(
            p["x"] - 2 * p["z"] + 1
        )

    def propose(key, p, data):
        flip_key, jump_key = jax.random.split(key)
        z = p["z"] ^ jax.random.bernoulli(flip_key)
        return {"z": z, "x": p["x"] + data["scale"] * jax.random.normal(jump_key)}

    starts = {"z": np.zeros(NUM_CHAINS, int), "x": np.zeros(NUM_CHAINS)}
    kernel = jm.MetropolisHastings(propose, lambda to, start, data: 0.0 * data["scale"])
    ends = step_from(starts, kernel, logdensity, 200, data={"p": 0.7, "scale": 2.0})
    assert ends["z"].dtype == np.int32
    assert mean_is(np.c_[ends["z"], ends["x"], (ends["x"] - 0.4) ** 2], [0.7, 0.4, 1.84])


def test_a_proposal_may_use_a_sampler_that_takes_only_default_keys():
    def log_proposal(to, start):
        return jax.scipy.stats.poisson.logpmf(to, 5.0)

    kernel = jm.MetropolisHastings(lambda key, n: jax.random.poisson(key, 5.0), log_proposal)
    ends = step_from(np.zeros(4096, int), kernel, lambda n: jax.scipy.stats.poisson.logpmf(n, 4.0), 50)
    assert mean_is(np.c_[ends, (ends - 4) ** 2], 4)
