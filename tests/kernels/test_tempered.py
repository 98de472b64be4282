"""Tempering finds the modes, and gives them the correct weights."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpyro import distributions

import jaxmcmc as jm
from jaxmcmc.adaptation import modes
from jaxmcmc.kernels import jumps, ladder
from jaxmcmc.testing import counts_follow, mean_is
from tests.support import gamma3, has_diagnostic, has_moments, standard_normal, walk

SECOND_MODE, NARROW = np.full(10, 20 / np.sqrt(10)), 0.5
LOG_WEIGHTS = np.array([0.0, -4, -30, -30, 1, -2, -30, -30])


def mixture(x):
    far = np.log(0.8) + standard_normal((x - SECOND_MODE) / NARROW) - 10 * np.log(NARROW)
    return jnp.logaddexp(np.log(0.2) + standard_normal(x), far)


def compute_second_mode_mass(result):
    return (result.draws @ SECOND_MODE > 200).mean(axis=1)


@pytest.mark.slow
def test_the_weights_of_a_mixture_from_one_mode():
    result = jm.sample(mixture, np.zeros(10), kernel=jm.Tempered(), seed=0)
    assert (result.converged, mean_is(compute_second_mode_mass(result), 0.8)) == (True, True)
    assert abs(compute_second_mode_mass(result).mean() - 0.8) < 0.02
    assert has_moments(result, 0.8 * SECOND_MODE, np.sqrt(0.2 + 0.8 * NARROW**2 + 0.16 * SECOND_MODE**2))
    assert result.stats["round_trips"].sum(axis=1).min() > 0


@pytest.mark.slow
def test_one_chain_started_in_a_very_narrow_mode_reveals_it():
    def logdensity(x):
        return jnp.logaddexp(standard_normal(x), standard_normal(5 * (x - SECOND_MODE)) + 10 * np.log(5))

    result = jm.sample(
        logdensity, jm.PerChain(np.outer(np.arange(128) == 0, SECOND_MODE)), kernel=jm.Tempered(), seed=0
    )
    assert (result.converged, mean_is(compute_second_mode_mass(result), 0.5)) == (True, True)


def test_without_tempering_separate_modes_are_diagnosed():
    starts = jm.PerChain(np.outer(np.arange(64) % 2, SECOND_MODE))
    result = jm.sample(mixture, starts, kernel=jm.RandomWalk(), num_draws=200, num_warmup=400, seed=0)
    assert (result.converged, has_diagnostic(result, "high_rhat")) == (False, True)


def ring_is_correct():
    """No mode can be left but by a swap, and no jump is made among integers."""
    kernel = jm.Tempered(jm.LatticeWalk(1, 0, 7), num_rungs=4)
    result = walk(
        lambda x: jnp.asarray(LOG_WEIGHTS)[x],
        0,
        kernel=kernel,
        num_chains=20_000,
        num_warmup=300,
        num_draws=1,
    )
    return counts_follow(
        np.bincount(result.draws[:, 0], minlength=8), np.exp(LOG_WEIGHTS) / np.exp(LOG_WEIGHTS).sum()
    )


def jumps_are_correct():
    """With two rungs and a tiny step, all moves are jumps, from a Gaussian fitted to a skewed target."""
    kernel, supports = jm.Tempered(jm.RandomWalk(1e-3), num_rungs=2), jm.constraints.positive
    result = walk(gamma3, 1.0, kernel=kernel, constraints=supports, num_chains=1024, num_warmup=500)
    return has_moments(result, 3, np.sqrt(3))


@pytest.fixture
def patch_and_recompile(monkeypatch):
    """Compiled programs are cached by the user's functions, not by ours."""

    def patch(*args):
        monkeypatch.setattr(*args)
        jax.clear_caches()

    yield patch
    jax.clear_caches()


def test_swaps_are_exact_and_a_wrong_sign_is_detected(patch_and_recompile):
    assert ring_is_correct()
    original = ladder.compute_swap_log_ratios
    patch_and_recompile(ladder, "compute_swap_log_ratios", lambda *args: -original(*args))
    assert not ring_is_correct()


def test_jumps_are_exact_and_a_biased_ratio_is_detected(patch_and_recompile):
    assert jumps_are_correct()
    original = jumps.accept_or_reject
    patch_and_recompile(
        jumps, "accept_or_reject", lambda log_uniform, ratio, *rest: original(log_uniform, 0.5 * ratio, *rest)
    )
    assert not jumps_are_correct()


@pytest.mark.slow
def test_round_trips_come_at_the_exact_rate_when_every_swap_is_taken():
    kernel = jm.Tempered(jm.RandomWalk(1.0), distributions.Normal(0.0, 1.0), num_rungs=5)
    result = walk(kernel=kernel, thin=10)
    assert (result.stats["round_trips"] == 5).mean() > 0.99  # one in two steps, but for rounding
    assert result.stats["swap_rate"].min() > 0.999


@pytest.mark.slow
def test_around_a_sweep_of_a_discrete_and_a_continuous_block():
    kernel = jm.Tempered(jm.Gibbs({"z": jm.Enumerate([0, 1]), "x": jm.HMC()}))
    result = jm.sample(
        lambda p: jnp.log(0.3 + 0.4 * p["z"]) - (p["x"] - 20 * p["z"] + 10) ** 2 / 2,
        {"z": 0, "x": -10.0},
        kernel=kernel,
        seed=0,
    )
    assert (result.converged, "acceptance_rate_x" in result.stats) == (True, True)
    assert has_moments(result, {"z": 0.7, "x": 4}, {"z": np.sqrt(0.21), "x": np.sqrt(85)})


def test_a_reference_that_covers_only_part_of_the_target_biases_nothing():
    result = walk(
        kernel=jm.Tempered(jm.RandomWalk(2.0), distributions.Uniform(-1.0, 1.0, validate_args=True)),
        num_draws=1000,
    )
    assert has_moments(result, 0, 1)


@pytest.mark.slow
def test_the_ladder_grows_for_a_narrow_target_unless_its_length_is_given():
    def run(**options):
        kernel = jm.Tempered(jm.RandomWalk(), **options)
        return walk(lambda x: standard_normal(1e9 * x), kernel=kernel, num_warmup=3000, num_draws=1000)

    grown, short = run(), run(num_rungs=3)
    assert (grown.converged, has_moments(grown, 0, 1e-9), grown.stats["swap_rate"].mean() > 0.4) == (
        True,
        True,
        True,
    )
    assert (short.converged, has_diagnostic(short, "few_round_trips")) == (False, True)


@pytest.mark.parametrize("sizes", [(2000,), (1999, 1), (1000, 600, 400), (1900, 60, 30, 10)], ids=str)
@pytest.mark.parametrize("direction", [np.eye(10)[0], SECOND_MODE / 20], ids=["axis", "diagonal"])
def test_separate_groups_are_distinguished(sizes, direction):
    centres = np.repeat(np.arange(len(sizes)), sizes)[:, None] * 25 * direction
    mixture_fit = modes.fit_mixture((centres + np.random.default_rng(0).normal(size=centres.shape)).T)
    assert (mixture_fit.count, mixture_fit.weights.sum()) == (len(sizes), pytest.approx(1))
    np.testing.assert_allclose(
        np.sort(mixture_fit.means[: mixture_fit.count] @ direction), 25 * np.arange(len(sizes)), atol=4
    )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jm.Tempered(jm.Gibbs({"x": jm.Exact(abs)})), "but got Exact"),
        (lambda: jm.Tempered(jm.Tempered()), "tempered already"),
        (lambda: jm.Tempered(jm.HMC), "must be a kernel"),
        (lambda: jm.Tempered(reference=3), "reference must have sample"),
        (lambda: jm.Tempered(num_rungs=1), "num_rungs must be at least 2"),
        (
            lambda: walk(kernel=jm.Tempered(reference=distributions.Normal(np.zeros(2)))),
            r"reference.sample must keep the shape",
        ),
        (
            lambda: walk(init=0, kernel=jm.Tempered(jm.Metropolis(lambda key, x: -x))),
            "which integers x may take",
        ),
        (
            lambda: walk(lambda p: -p["x"], {"x": 0.0}, kernel=jm.Gibbs({"x": jm.Tempered()})),
            "cannot be a block",
        ),
        (lambda: jm.Tempered().bind(standard_normal), "tunes itself"),
    ],
)
def test_bad_input_is_rejected(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
