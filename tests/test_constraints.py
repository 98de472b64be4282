import jax.numpy as jnp
import numpy as np
import numpyro
import pytest
from numpyro import distributions
from numpyro.distributions import constraints, transforms

import jaxmcmc as jm
from jaxmcmc.testing import follows, mean_is, step_from, within_error
from tests.support import gamma3, has_diagnostic, has_moments, slow_except, standard_normal, walk

CONCENTRATIONS = np.array([1.0, 2.0, 5.0])
SUPPORTS = {
    "scale": constraints.positive,
    "between": constraints.interval(np.array([-1.0, 10.0]), np.array([3.0, 11.0])),
    "shares": constraints.simplex,
    "sorted": constraints.ordered_vector,
    "balanced": constraints.zero_sum(),
}
START = {
    "scale": 1.0,
    "between": np.array([0, 10.5]),
    "shares": np.ones(3) / 3,
    "sorted": np.array([0.0, 1.0]),
}
START |= {"balanced": np.zeros(3), "free": 0.0}
MEANS = {"scale": 3, "between": np.array([1, 10.5]), "shares": CONCENTRATIONS / 8, "balanced": 0, "free": 0}
MEANS |= {"sorted": np.array([-1, 1]) / np.sqrt(np.pi)}
SDS = {"scale": np.sqrt(3), "between": np.array([4, 1]) / np.sqrt(12), "sorted": np.sqrt(1 - 1 / np.pi)}
SDS |= {"shares": np.sqrt(CONCENTRATIONS * (8 - CONCENTRATIONS) / 576), "balanced": np.sqrt(2 / 3), "free": 1}


def compute_independent_terms(p):
    normal = sum(standard_normal(p[name]) for name in ("sorted", "balanced", "free"))
    return normal + gamma3(p["scale"]) + jnp.sum((CONCENTRATIONS - 1) * jnp.log(p["shares"]))


@pytest.mark.parametrize(
    "kernel", [None, pytest.param(jm.RandomWalk(), marks=pytest.mark.slow)], ids=["HMC", "RandomWalk"]
)
def test_adaptive_kernels_supply_the_jacobian(kernel):
    result = jm.sample(compute_independent_terms, START, constraints=SUPPORTS, kernel=kernel, seed=0)
    assert result.converged
    assert has_moments(result, MEANS, SDS)
    last = {name: draws[0, -1] for name, draws in result.draws.items()}
    assert result.stats["lp"][0, -1] == pytest.approx(float(compute_independent_terms(last)), abs=1e-3)


class ExpWithoutJacobian(transforms.ExpTransform):
    def log_abs_det_jacobian(self, x, y, intermediates=None):
        return jnp.zeros_like(x)


class PositiveWithoutJacobian(type(constraints.positive)):
    pass


distributions.biject_to.register(PositiveWithoutJacobian, lambda _: ExpWithoutJacobian())


@pytest.mark.slow
def test_missing_jacobian_fails_the_moment_check():
    assert not has_moments(
        jm.sample(gamma3, 1.0, constraints=PositiveWithoutJacobian(), seed=0), 3, np.sqrt(3)
    )


@pytest.mark.slow
def test_matrices_keep_their_fixed_entries_and_converge():
    def logdensity(p):
        factor = distributions.LKJCholesky(3, 2.0).log_prob(p["factor"])
        return factor + jnp.linalg.slogdet(p["matrix"])[1]  # LKJ(2) again

    supports = {"factor": constraints.corr_cholesky, "matrix": constraints.corr_matrix}
    result = jm.sample(logdensity, dict.fromkeys(supports, np.eye(3)), constraints=supports, seed=0)
    assert result.converged
    assert result.dtype == "float32"
    factor = result.draws["factor"]
    for matrices in result.draws["matrix"], factor @ factor.swapaxes(-1, -2):
        assert mean_is((matrices[..., [0, 0, 1], [1, 2, 2]] ** 2).mean(axis=1), 1 / 6)


def test_other_kernels_reject_proposals_outside_the_support():
    from scipy import stats

    starts = stats.halfnorm.rvs(size=20_000, random_state=0)
    kernel = jm.RandomWalk(1.0)
    assert follows(
        step_from(starts, kernel, standard_normal, 10, constraints=constraints.positive), stats.halfnorm
    )
    assert not follows(step_from(starts, kernel, standard_normal, 10), stats.halfnorm)


def test_nested_names_and_a_start_on_a_closed_bound():
    init, supports = {"a": {"b": 0.0, "c": 0.0}}, {"a": {"c": constraints.nonnegative}}
    result = jm.sample(
        lambda p: standard_normal(p["a"]["b"]) - p["a"]["c"], init, constraints=supports, seed=0
    )
    assert has_moments(result, {"a": {"b": 0, "c": 1}}, {"a": {"b": 1, "c": 1}})


@pytest.mark.parametrize(
    ("changes", "supports", "message"),
    [
        ({"scale": -2.0}, {}, "scale is -2.0, outside"),
        ({"between": np.array([0, 12.0])}, {}, r"between\[1\] is 12.0, outside"),
        ({"shares": np.ones(3)}, {}, r"shares is \[1. 1. 1.\], outside Simplex"),
        ({}, {"sigma": constraints.positive}, "names 'sigma', which is not in init"),
        ({}, {"free": {"a": constraints.positive}}, r"names 'a', which is not in init\['free'\]"),
        ({}, {"free": constraints.simplex}, "free the support Simplex.* does not fit"),
        ({}, {"free": "positive"}, r"constraints\['free'\] must be a support"),
        ({}, {"free": constraints.interval}, r"constraints\['free'\] must be a support"),
        ({}, {"free": constraints.nonnegative_integer}, "free is an integer"),
        ({"balanced": np.array([1.0, 0, 0])}, {"balanced": constraints.sphere}, "balanced .* no transform"),
    ],
)
def test_an_invalid_constraint_is_reported_by_name(changes, supports, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jm.sample(compute_independent_terms, START | changes, constraints=SUPPORTS | supports)


def test_an_invalid_initial_position_names_its_chain():
    with pytest.raises(ValueError, match=r"x is -1.0 in chain 2, outside"):
        jm.sample(gamma3, jm.PerChain(np.array([1, 2, -1.0])), constraints=constraints.positive)


def test_fixed_random_walk_rejects_a_support_of_measure_zero():
    with pytest.raises(ValueError, match="cannot sample x's support"):
        walk(init=np.ones(3) / 3, constraints=constraints.simplex)


def sample_distribution(distribution, init, through_numpyro=False, **options):
    if through_numpyro:
        return jm.sample_numpyro(lambda: numpyro.sample("x", distribution()), options=options)
    supports = {"x": distribution().support}
    return jm.sample(
        lambda p: distribution().log_prob(p["x"]).sum(), {"x": init}, constraints=supports, **options
    )


@pytest.mark.filterwarnings("ignore::jaxmcmc.SamplingWarning")
@pytest.mark.parametrize("through_numpyro", slow_except([False, True], False))
@pytest.mark.parametrize("seed", slow_except(range(20), 0))
def test_mass_within_float64_rounding_of_a_bound_fails_the_run(seed, through_numpyro):
    result = sample_distribution(lambda: distributions.Beta(0.1, 0.1), 0.5, through_numpyro, seed=seed)
    assert not result.converged
    assert has_diagnostic(result, "saturated_transform", "x")


@pytest.mark.slow
@pytest.mark.parametrize("through_numpyro", [False, True])
@pytest.mark.parametrize("seed", range(20))
def test_negligible_mass_at_a_bound_does_not_fail_the_run(seed, through_numpyro):
    # float64 loses 3e-4 of this mass, which moves the mean by 0.02 standard errors.
    result = sample_distribution(lambda: distributions.Beta(0.2, 0.2), 0.5, through_numpyro, seed=seed)
    assert not has_diagnostic(result, "saturated_transform")
    assert within_error(result.mean["x"], 0.5, result.mcse["x"])


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(20))
def test_pymc_beta_with_mass_at_both_bounds(seed):
    pm = pytest.importorskip("pymc")
    with pm.Model():
        pm.Beta("x", 0.1, 0.1)
        result = jm.sample_pymc(seed=seed, target_ess=40_000)
    assert result.converged
    assert within_error(result.mean["x"], 0.5, result.mcse["x"])


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::jaxmcmc.SamplingWarning")
def test_pymc_interval_transform_that_saturates_fails_the_run():
    pm = pytest.importorskip("pymc")
    with pm.Model():
        x = pm.Uniform("x", 0, 2)
        pm.Potential("tilt", -0.9 * pm.math.log(x * (2 - x)))
        pm.Uniform("dependent_bound", -1, x)
        result = jm.sample_pymc(seed=0)
    assert has_diagnostic(result, "saturated_transform", "x")


@pytest.mark.parametrize("through_numpyro", slow_except([False, True], False))
@pytest.mark.parametrize("seed", slow_except(range(20), 0))
def test_sparse_dirichlet_is_promoted_to_float64(seed, through_numpyro):
    def distribution():
        return distributions.Dirichlet(np.full(4, 0.05))

    result = sample_distribution(
        distribution, np.full(4, 0.25), through_numpyro, seed=seed, target_ess=40_000
    )
    assert (result.converged, result.dtype) == (True, "float64")
    assert within_error(result.mean["x"], 0.25, result.mcse["x"])


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::jaxmcmc.SamplingWarning")
def test_gamma_that_underflows_is_promoted_or_flagged():
    from scipy.special import digamma

    def distribution():
        return distributions.Gamma(0.02)

    result = sample_distribution(distribution, 1.0, seed=0)
    assert result.dtype == "float64"
    assert mean_is(np.log(result.draws["x"]).mean(axis=1), digamma(0.02))
    result = sample_distribution(distribution, 1.0, seed=0, dtype="float32")
    assert has_diagnostic(result, "insufficient_precision", "x")


@pytest.mark.slow
def test_correlation_factor_keeps_a_tiny_diagonal():
    def logdensity(factor):  # LKJ(0.1), under which the squared diagonal entry is Beta(0.1, 0.5)
        return -1.8 * jnp.log(factor[1, 1])

    result = jm.sample(logdensity, np.eye(2), constraints=constraints.corr_cholesky, seed=0)
    assert result.converged
    assert mean_is((result.draws[..., 1, 1] ** 2).mean(axis=1), 1 / 6)


@pytest.mark.slow
def test_intervals_with_infinite_bounds_and_mass_at_an_upper_bound_of_zero():
    def logdensity(x):
        return standard_normal(x[:3]) - 0.8 * jnp.log(-x[3])

    support = constraints.interval(np.array([0, -np.inf, -np.inf, -1]), np.array([np.inf, 0, np.inf, 0]))
    result = jm.sample(logdensity, np.array([1, -1, 0, -0.5]), constraints=support, seed=0)
    assert (result.converged, result.dtype) == (True, "float32")
    assert within_error(result.mean, [np.sqrt(2 / np.pi), -np.sqrt(2 / np.pi), 0, -1 / 6], result.mcse)


@pytest.mark.slow
def test_saturated_start_without_mass_stays_in_float32():
    starts = jm.PerChain(np.resize([0.0, 0.3, 0.6, 1.0], 128))
    result = jm.sample(
        lambda x: 2 * jnp.log(x * (1 - x)), starts, constraints=constraints.unit_interval, seed=0
    )
    assert (result.converged, result.dtype) == (True, "float32")
