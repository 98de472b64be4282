"""Rejection and importance sampling, against exact formulas."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from arviz_stats.base import array_stats
from numpyro import distributions
from scipy import stats

import jaxmcmc as jm
from experiments.importance import WIDTH, compute_exact_values, logdensity
from jaxmcmc.diagnostics.arviz_compat import pareto_k
from jaxmcmc.testing import counts_follow, follows, mean_is, within_error
from tests.support import assert_same, slow_except

PROPOSAL, BOUND = distributions.Normal(np.zeros(3), WIDTH), 3 * np.log(WIDTH)


class Mislabelled:
    """Its samples are 3% wider than its `log_prob`."""

    log_prob = PROPOSAL.log_prob

    def sample(self, key, sample_shape):
        return 1.03 * PROPOSAL.sample(key, sample_shape)


def rejection_is_correct(proposal):
    result = jm.rejection_sample(logdensity, proposal, BOUND, num_draws=300_000, seed=0)
    rate = compute_exact_values(3)["acceptance"]
    error = np.sqrt(rate * (1 - rate) / result.num_proposals)
    assert (result.draws.shape, len(np.unique(result.draws, axis=0))) == ((300_000, 3), 300_000)
    return follows(result.draws.ravel(), stats.norm), within_error(result.acceptance_rate, rate, error)


def importance_is_correct(proposal):
    result = jm.importance_sample(logdensity, proposal, num_draws=300_001, seed=0)
    weights, squares = np.exp(result.log_weights, dtype=float), result.draws.astype(float) ** 2
    actual = [result.log_normalizer, result.ess, *result.expect(lambda x: x**2)]
    direct = [
        np.log(weights.mean()),
        weights.sum() ** 2 / (weights @ weights),
        *weights @ squares / weights.sum(),
    ]
    np.testing.assert_allclose(actual, direct, rtol=1e-5, atol=1e-6)
    assert result.problems == []
    return mean_is(np.c_[weights, weights**2 - 1], [1, compute_exact_values(3)["variance"]]), mean_is(
        weights[:, None] * squares, 1
    )


@pytest.mark.parametrize("check", [rejection_is_correct, importance_is_correct])
def test_the_exact_formulas_hold_unless_log_prob_mismatches_sample(check):
    assert check(PROPOSAL) == (True, True)
    assert not all(check(Mislabelled()))


def coin_logdensity(p, data):
    return (
        data["heads"] * jnp.log(p) + data["tails"] * jnp.log1p(-p) + distributions.Beta(2.0, 3.0).log_prob(p)
    )


@pytest.mark.slow
def test_a_coin_from_its_prior():
    options, prior = (
        {"data": {"heads": 7, "tails": 3}, "num_draws": 20_000, "seed": 0},
        distributions.Beta(2.0, 3.0),
    )
    assert follows(
        jm.rejection_sample(coin_logdensity, prior, 7 * np.log(0.7) + 3 * np.log(0.3), **options).draws,
        stats.beta(9, 6),
    )
    weighted = jm.importance_sample(coin_logdensity, prior, **options)
    assert within_error(
        weighted.expect(lambda p, shift: {"p": p + shift}, data=1.0)["p"],
        1.6,
        stats.beta(9, 6).std() / weighted.ess**0.5,
    )


def test_discrete_draws_in_a_dict():
    class Die:
        def sample(self, key, sample_shape):
            return {"face": jax.random.randint(key, sample_shape, 0, 6)}

        def log_prob(self, x):
            return jnp.full(x["face"].shape, -np.log(6))

    faces = jm.rejection_sample(
        lambda x: jnp.log(x["face"]), Die(), np.log(30), num_draws=10**5, seed=0
    ).draws["face"]
    assert counts_follow(np.bincount(faces), np.arange(6) / 15)
    weighted = jm.importance_sample(lambda x: jnp.log(x["face"]), Die(), num_draws=10**5, seed=0)
    assert (weighted.problems, abs(weighted.expect(lambda x: 1 / x["face"]) - 1 / 3) < 0.01) == ([], True)


@pytest.mark.parametrize(("centre", "constant"), [(1e9, 0), (0, -1e8)])
def test_float64_is_chosen_where_float32_would_be_wrong(centre, constant):
    call = lambda x: logdensity(x - centre) + constant, distributions.Normal(np.float64(centre), WIDTH)
    draws = jm.rejection_sample(*call, constant + np.log(WIDTH), num_draws=10**5, seed=0).draws
    assert follows(draws - centre, stats.norm)
    weighted = jm.importance_sample(*call, num_draws=10**5, seed=0)
    assert within_error(
        weighted.log_normalizer, constant, np.sqrt(compute_exact_values(1)["variance"] / 10**5)
    )


def test_a_seed_gives_the_same_draws_and_is_returned():
    first = jm.rejection_sample(logdensity, PROPOSAL, BOUND, num_draws=200_000)
    assert_same(
        jm.rejection_sample(logdensity, PROPOSAL, BOUND, num_draws=10, seed=first.seed).draws,
        first.draws[:10],
    )


def test_nan_counts_as_no_density_and_is_reported():
    root = lambda x: logdensity(x) + 0 * jnp.sqrt(x[0])  # noqa: E731
    weighted, accepted = (
        jm.importance_sample(root, PROPOSAL, num_draws=10**4),
        jm.rejection_sample(root, PROPOSAL, BOUND, num_draws=100),
    )
    assert all("NaN" in result.problems[-1] for result in (weighted, accepted))
    assert accepted.draws[:, 0].min() >= 0
    assert np.isfinite(weighted.expect(lambda x: jnp.sqrt(x[0])))


@pytest.mark.parametrize("count", [100, 3000, 10**6])
def test_pareto_k_is_what_arviz_gives_for_all_the_weights(count):
    log_weights = -0.6 * np.log(np.random.default_rng(0).random(count))
    expected = array_stats.pareto_khat(np.exp(log_weights)[None], r_eff=1, tail="right")
    assert pareto_k(log_weights) == pytest.approx(expected, abs=0.02)  # its tail may be a draw shorter


def test_heavy_tailed_weights_are_a_problem_and_equal_ones_are_not():
    with pytest.warns(jm.SamplingWarning, match="Pareto k"):
        narrow = jm.importance_sample(
            logdensity, distributions.Normal(np.zeros(3), 0.2), num_draws=10**5, seed=0
        )
    assert (narrow.pareto_k > 0.7, "heavy-tailed" in narrow.problems[0]) == (True, True)
    with warnings.catch_warnings(action="error"):
        same = jm.importance_sample(logdensity, distributions.Normal(np.zeros(3), 1), num_draws=10**4, seed=0)
    assert (same.problems, round(same.ess)) == ([], 10**4)


@pytest.mark.parametrize("seed", slow_except(range(20), 0))
@pytest.mark.parametrize("scales", [[0.5], [0.5, 1.3, 1.0]], ids=str)
def test_a_narrow_proposal_is_a_problem(scales, seed):
    with pytest.warns(jm.SamplingWarning, match="heavy-tailed"):
        jm.importance_sample(
            logdensity, distributions.Normal(0, np.array(scales)), num_draws=10_000, seed=seed
        )


@pytest.mark.parametrize("seed", slow_except(range(20), 0))
@pytest.mark.parametrize(
    ("centre", "scales"),
    [(0.0, [0.85]), (0.0, [30.0]), (2.0, [1.2]), (2.5, [1.25]), (0.0, [5.0] * 3)],
    ids=str,
)
def test_weights_of_finite_variance_give_standard_errors_and_no_problem(centre, scales, seed):
    proposal = distributions.Normal(np.float32(centre), np.array(scales))
    result = jm.importance_sample(logdensity, proposal, num_draws=10_000, seed=seed)
    assert result.problems == []
    assert within_error(result.expect(jnp.square), 1, result.mcse(jnp.square))
    assert within_error(result.log_normalizer, 0, result.log_normalizer_mcse)


def test_the_standard_error_is_the_delta_method_s_and_nan_for_an_unseen_event():
    result = jm.importance_sample(logdensity, PROPOSAL, num_draws=10_000, seed=0)
    weights, values = np.exp(result.log_weights, dtype=float), result.draws[:, 0].astype(float)
    weights /= weights.sum()
    errors = result.mcse(lambda x, limit: {"x": x[0], "event": x[0] > limit}, data=50.0)
    assert errors["x"] == pytest.approx(np.linalg.norm(weights * (values - weights @ values)), rel=1e-4)
    assert np.isnan(errors["event"])


def empty_support(x):
    return jnp.log(x[0] > 100)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: jm.rejection_sample(logdensity, PROPOSAL, BOUND - 0.01, num_draws=1, seed=0),
            r"at least 1\.216",
        ),
        (
            lambda: jm.rejection_sample(logdensity, PROPOSAL, BOUND + 100, num_draws=1, seed=0),
            r"rate is about 1\.1e-44",
        ),
        (lambda: jm.rejection_sample(empty_support, PROPOSAL, 0, num_draws=1), "acceptance rate is 0"),
        (lambda: jm.rejection_sample(logdensity, PROPOSAL, np.nan, num_draws=1), "log_bound must be finite"),
        (lambda: jm.rejection_sample(logdensity, PROPOSAL, 2, num_draws=10**14), "PB of memory"),
        (lambda: jm.importance_sample(empty_support, PROPOSAL, num_draws=1000), "All 1,000 weights are zero"),
        (
            lambda: jm.importance_sample(lambda x: -empty_support(x), PROPOSAL, num_draws=10),
            "weight is infinite",
        ),
        (lambda: jm.importance_sample(lambda x: x, PROPOSAL, num_draws=10), r"shape \(3,\)"),
        (lambda: jm.importance_sample(logdensity, stats.norm(), num_draws=10), "proposal must have sample"),
        (lambda: jm.importance_sample(logdensity, PROPOSAL, num_draws=0), "num_draws must be at least 1"),
    ],
)
def test_bad_input_is_rejected(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
