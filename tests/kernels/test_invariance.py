"""Every kernel under `check_invariance`, on one skewed and dependent target, beside broken ones."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import jaxmcmc as jm
from jaxmcmc import testing
from tests.support import slow_except, standard_normal, walk

POSITIVE = {"rate": jm.constraints.positive}


def draw_exact(count=20_000):
    rng = np.random.default_rng(0)
    rate = rng.gamma(3, size=count)
    return {"x": rng.normal(rate), "rate": rate}


def logdensity(p):
    rate, x = p.values()  # every block must get the names in one order
    return jax.scipy.stats.gamma.logpdf(rate, 3.0) - (x - rate) ** 2 / 2


def draw_given_rate(key, p):
    return p["rate"] + jax.random.normal(key)


def draw_ignoring_rate(key, p):
    """The marginal is correct, but the dependence is lost."""
    first, second = jax.random.split(key)
    return jm.random.gamma(first, 3.0) + jax.random.normal(second)


def keep_rate(key, p):
    return p["rate"]


WALK = jm.RandomWalk(1.5)
CORRECT = {
    "walk": WALK,
    "HMC": jm.HMC(),
    "blocks": jm.Gibbs({"rate": jm.RandomWalk(), "x": WALK}),
    "shuffled": jm.Gibbs({"x": jm.Exact(draw_given_rate), "rate": WALK}, order="shuffled"),
}
BROKEN = {
    "dependence lost": jm.Gibbs({"x": jm.Exact(draw_ignoring_rate), "rate": jm.Exact(keep_rate)}),
    "too wide": jm.Gibbs(
        {"x": jm.Exact(lambda key, p: p["rate"] + 1.1 * jax.random.normal(key)), "rate": jm.Exact(keep_rate)}
    ),
    "identity": jm.Metropolis(lambda key, p: p),
}


@pytest.mark.parametrize(
    "name", slow_except(CORRECT | BROKEN, "HMC", "shuffled", "dependence lost", "identity")
)
def test_correct_kernels_pass_and_broken_ones_fail(name):
    check = testing.check_invariance((CORRECT | BROKEN)[name], logdensity, draw_exact(), constraints=POSITIVE)
    assert bool(check) == (name in CORRECT), check


def test_an_exact_block_gets_the_names_in_the_same_order():
    def draw(key, p):
        rate, _ = p.values()
        return rate

    kernel = jm.Gibbs({"rate": jm.Exact(draw), "x": jm.Exact(draw_given_rate)})
    assert testing.check_invariance(kernel, None, draw_exact())


@pytest.mark.slow
def test_its_p_values_are_not_too_small():
    def p_value(seed):
        draws = np.random.default_rng(seed).normal(size=1000)
        return testing.check_invariance(WALK, standard_normal, draws, seed=seed).p_value

    assert stats.binom.sf(sum(p_value(seed) < 0.1 for seed in range(100)) - 1, 100, 0.1) > testing.ALPHA


def test_a_sweep_traces_the_density_once_for_all_its_blocks():
    calls, init = [], dict.fromkeys("abcdef", 0.0)

    def counting_logdensity(p):
        calls.append(1)
        return -sum(jnp.square(x) for x in p.values())

    jm.Gibbs(dict.fromkeys(init, WALK)).bind(counting_logdensity).init(init)
    assert len(calls) <= 2


def test_too_few_draws_are_rejected():
    with pytest.raises(ValueError, match="draws must hold 1,000 or more"):
        testing.check_invariance(WALK, logdensity, draw_exact(50))


def test_hmc_moves_at_its_reported_acceptance_rate():
    """This fails if the acceptance draw also affects the proposal."""
    sizes = {"num_chains": 2048, "num_draws": 200}
    result = jm.sample(
        lambda x: jnp.sum(2 * x - jnp.exp(x)), np.zeros(20), keep=lambda x: x[0], seed=0, **sizes
    )
    moved = np.diff(result.draws, axis=1) != 0
    assert testing.mean_is((moved - result.stats["acceptance_rate"][:, 1:]).mean(axis=1), 0)


def test_enumerate_ends_with_the_density_of_its_last_state():
    result = walk(
        lambda z: jnp.sum(z * np.array([0.3, -0.2, 0.1])), np.zeros(3, int), kernel=jm.Enumerate(range(3))
    )
    np.testing.assert_allclose(result.stats["lp"], result.draws @ [0.3, -0.2, 0.1], atol=1e-6)


def test_no_two_steps_share_their_noise():
    jumps = np.diff(walk(lambda x: 0.0 * x, num_warmup=0, num_draws=3000).draws, axis=1).T
    correlations = np.corrcoef(jumps) - np.eye(len(jumps))
    assert correlations.max() < 0.9  # of 64 independent pairs, the chance is under 1e-23
