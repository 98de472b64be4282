"""Targets with mass that the chains do not reach unaided: each run is right within its error, or fails."""

import blackjax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.stats import norm, t
from scipy import integrate, stats

import jaxmcmc as jm
from jaxmcmc.models import ising
from jaxmcmc.testing import ALPHA, within_error
from tests.support import has_diagnostic, has_moments, slow_except

SEEDS = range(20)
each_seed = pytest.mark.parametrize("seed", slow_except(SEEDS, 0))
each_seed_slow = pytest.mark.parametrize("seed", slow_except(SEEDS))
with_and_without_map = pytest.mark.parametrize("reparameterize", [True, False])


def is_right_or_fails(result, mean):
    return not result.converged or within_error(result.mean, mean, result.mcse)


def mixture_logdensity(x, modes):
    """Rows of `modes` are each mode's log weight, mean and standard deviation."""
    return jax.nn.logsumexp(modes[:, 0] + norm.logpdf(x, modes[:, 1:2], modes[:, 2:]).sum(axis=1))


def sample_mixture(modes, size, **options):
    modes = np.array(modes, float)
    mean = np.average(modes[:, 1], weights=np.exp(modes[:, 0]))
    return jm.sample(mixture_logdensity, np.zeros(size), data=modes, **options), mean


MIXTURES = {
    "a spike at init": (5, [[0, 0, 0.1], [0, 1, 1]]),
    "a mode at 4": (1, [[0, 0, 0.2], [0, 4, 0.2]]),
    "all the mass at 4": (1, [[-50, 0, 0.2], [0, 4, 0.2]]),
    "a narrow mode at -9": (1, [[0, 0, 0.01], [0, -9, 0.01]]),
    "a wide mode at 7": (5, [[0, 0, 0.3], [0, 7, 1]]),
}


@each_seed
@pytest.mark.parametrize(("size", "modes"), MIXTURES.values(), ids=MIXTURES)
def test_modes_within_the_search_radius_are_found(size, modes, seed):
    assert is_right_or_fails(*sample_mixture(modes, size, num_draws=100, seed=seed))


@each_seed_slow
@pytest.mark.parametrize(("size", "modes"), list(MIXTURES.values())[:3], ids=list(MIXTURES)[:3])
def test_modes_within_the_search_radius_are_found_by_default(size, modes, seed):
    assert is_right_or_fails(*sample_mixture(modes, size, seed=seed))


@each_seed
def test_a_correlated_mode_is_not_relocated(seed):
    generator = np.random.default_rng(seed)
    rotation, scales = stats.ortho_group.rvs(50, random_state=generator), np.repeat([0.1, 100], 25)

    def logdensity(x, rotation):
        wide = norm.logpdf((x - 1) @ rotation, 0, scales).sum()
        return jnp.logaddexp(np.log(0.01) + norm.logpdf(x, -1, 0.1).sum(), np.log(0.99) + wide)

    narrow, wide = generator.normal(size=(2, 32, 50))
    starts = np.vstack([0.1 * narrow - 1, (wide * scales) @ rotation.T + 1])
    result = jm.sample(logdensity, jm.PerChain(starts), data=rotation, num_warmup=60, num_draws=20, seed=seed)
    is_wide = np.abs(result.draws[:, -1] + 1).max(axis=1) > 1
    if has_diagnostic(result, "multimodal", severity="note"):
        assert stats.binomtest(is_wide.sum(), 64, 0.99).pvalue > ALPHA
    else:
        assert (result.converged, is_wide.sum()) == (False, 32)


@each_seed
@pytest.mark.parametrize("kernel", slow_except([jm.HMC(), jm.RandomWalk(), jm.RandomWalk(1.0)], jm.HMC()))
def test_a_discrete_entry_that_cannot_move_fails(kernel, seed):
    result = jm.sample(
        lambda p: norm.logpdf(p["x"], 10 * p["z"]),
        {"z": 0, "x": 0.0},
        kernel=jm.Gibbs({"z": jm.Enumerate([0, 1]), "x": kernel}),
        keep=lambda p: 1.0 * p["z"],
        num_draws=100,
        seed=seed,
    )
    assert is_right_or_fails(result, 0.5)


@each_seed
def test_tempering_finds_a_narrow_mode(seed):
    sizes = {"num_warmup": 400, "num_draws": 100} if seed == 0 else {}
    result, mean = sample_mixture([[0, -2, 1], [0, 2, 0.2]], 10, kernel=jm.Tempered(), seed=seed, **sizes)
    assert (result.draws[..., 0] > 1.5).mean() > 0.3
    assert is_right_or_fails(result, mean)


@each_seed
@pytest.mark.parametrize("num_values", slow_except([None, 3], None))
def test_a_cold_lattice_started_in_one_phase_fails(num_values, seed):
    options = {"inverse_temperature": 1.5 if num_values else 0.6, "num_warmup": 200, "num_draws": 100}
    assert not ising.sample(
        ising.lattice(16, 16), num_values=num_values, init=1, seed=seed, **options
    ).converged


def funnel_logdensity(p):
    return norm.logpdf(p["v"], 0, 3) + norm.logpdf(p["x"], 0, jnp.exp(p["v"] / 2)).sum()


@each_seed
@with_and_without_map
@pytest.mark.parametrize("num_draws", slow_except([100, 64, 300], 100))
def test_a_short_run_of_a_funnel(num_draws, reparameterize, seed):
    options = {"keep": lambda p: p["v"] ** 2, "num_draws": num_draws, "seed": seed}
    options["kernel"] = jm.HMC(reparameterize=reparameterize)
    assert is_right_or_fails(jm.sample(funnel_logdensity, {"v": 0.0, "x": np.zeros(1)}, **options), 9)


def hierarchy_logdensity(p, data):
    prior = norm.logpdf(p["mu"], 0, 5) + norm.logpdf(p["tau"]) + norm.logpdf(p["a"], p["mu"], p["tau"]).sum()
    return prior + norm.logpdf(data["means"], p["a"], data["errors"]).sum()


def compute_log_scale_moments(means, errors):
    """By quadrature, with the effects and their mean integrated out."""
    log_scales = np.linspace(-16, 2, 4000)
    variances = np.exp(2 * log_scales[:, None]) + errors**2
    precision, shift = (1 / variances).sum(axis=1) + 1 / 25, (means / variances).sum(axis=1)
    deviance = (
        (np.log(variances) + means**2 / variances).sum(axis=1) - shift**2 / precision + np.log(precision)
    )
    weights = np.exp(log_scales - np.exp(2 * log_scales) / 2 - (deviance - deviance.min()) / 2)
    mean = np.average(log_scales, weights=weights)
    return mean, np.sqrt(np.average((log_scales - mean) ** 2, weights=weights))


HIERARCHIES = {
    "default sizes": (50, 0.2, [1, 1, 1, 1, 30, 100], {}),
    "a short run": (85, 0.1, [1, 2, 3, 3, 20, 80], {"num_warmup": 150, "num_draws": 200}),
}


@pytest.mark.parametrize("seed", slow_except(SEEDS, 1))
@pytest.mark.parametrize("case", slow_except(HIERARCHIES, "default sizes"))
@with_and_without_map
def test_a_centred_hierarchy(case, reparameterize, seed):
    count, scale, row_counts, sizes = HIERARCHIES[case]
    generator = np.random.default_rng(seed)
    errors = generator.choice(row_counts, count) ** -0.5
    data = {"means": generator.normal(0, np.hypot(scale, errors)), "errors": errors}
    result = jm.sample(
        hierarchy_logdensity,
        {"mu": 0.0, "tau": 1.0, "a": np.zeros(count)},
        data=data,
        constraints={"tau": jm.constraints.positive},
        keep=lambda p: jnp.log(p["tau"]),
        kernel=jm.HMC(reparameterize=reparameterize),
        seed=seed,
        **sizes,
    )
    assert result.converged or not reparameterize
    assert not result.converged or has_moments(result, *compute_log_scale_moments(**data))


@each_seed
@pytest.mark.parametrize("degrees_of_freedom", [2.5, 1.0, 3.5, 8.0])
def test_heavy_tails(degrees_of_freedom, seed):
    result = jm.sample(lambda x, df: t.logpdf(x, df), 0.0, data=degrees_of_freedom, keep=jnp.abs, seed=seed)
    assert result.converged != has_diagnostic(result, "heavy_tail", "x") == (degrees_of_freedom <= 4)
    if result.converged:
        mean = 2 * integrate.quad(lambda x: x * stats.t.pdf(x, degrees_of_freedom), 0, np.inf)[0]
        assert within_error(result.mean, mean, result.mcse)


@each_seed
def test_divergences_of_another_library_are_counted(seed):
    kernel = jm.Adapter(lambda f: blackjax.hmc(f, 0.5, np.ones(2), num_integration_steps=10))
    sizes = {"num_chains": 64, "num_warmup": 200, "num_draws": 200}
    result = jm.sample(funnel_logdensity, {"v": 0.0, "x": np.zeros(1)}, kernel=kernel, seed=seed, **sizes)
    assert result.stats["diverging"].any()
    assert has_diagnostic(result, "divergences")


def poisson_logdensity(coefficients, data):
    log_rates = coefficients[0] + coefficients[1] * data["years"]
    prior = -jnp.sum((coefficients / data["prior_sds"]) ** 2) / 2
    return prior + jnp.sum(data["counts"] * log_rates - jnp.exp(log_rates))


YEAR_REGRESSIONS = {
    "priors": (2000.0 + np.arange(21), np.round(5 * np.exp(0.07 * np.arange(21))), [1000, 1], 0.06948),
    "flat": (np.repeat([2000.0, 2020], 10), np.repeat([5.0, 20], 10), [np.inf, np.inf], 0.06969),
}


@each_seed
@pytest.mark.parametrize("dtype", slow_except([None, "float64"], "float64"))
@pytest.mark.parametrize("case", slow_except(YEAR_REGRESSIONS, "flat"))
def test_a_regression_on_uncentred_years(case, dtype, seed):
    years, counts, prior_sds, slope = YEAR_REGRESSIONS[case]
    data = {"years": years, "counts": counts, "prior_sds": np.array(prior_sds, float)}
    result = jm.sample(poisson_logdensity, np.zeros(2), data=data, dtype=dtype, seed=seed)
    assert result.converged, result.problems
    assert within_error(result.mean[1], slope, result.mcse[1])


@each_seed
def test_scales_over_twelve_orders_of_magnitude(seed):
    scales = np.geomspace(1e-6, 1e6, 13)
    result = jm.sample(lambda x: -jnp.sum((x / scales) ** 2) / 2, np.zeros(13), seed=seed)
    assert result.converged, result.problems
    assert has_moments(result, 0, scales)


def volatility_logdensity(p, returns):
    prior = p["log_step"] - 10 * jnp.exp(p["log_step"])
    increments = norm.logpdf(jnp.diff(p["states"], prepend=0), 0, jnp.exp(p["log_step"]))
    return prior + increments.sum() + t.logpdf(returns, 10, 0, jnp.exp(p["states"])).sum()


@each_seed_slow
def test_search_chains_in_the_mouth_of_a_funnel_are_relocated(seed):
    generator = np.random.default_rng(seed)
    returns = generator.standard_t(10, 300) * np.exp(generator.normal(0, 0.1, 300).cumsum())
    init = {"log_step": 0.0, "states": np.zeros(300)}
    result = jm.sample(volatility_logdensity, init, data=returns, keep=lambda p: p["log_step"], seed=seed)
    assert result.converged, result.problems


@each_seed_slow
@pytest.mark.parametrize(("size", "sd"), [(10, 0.01), (3, 1e-4), (30, 0.05)])
def test_chains_started_at_a_narrow_peak_do_not_displace_a_wide_mode(size, sd, seed):
    starts = np.repeat([-1.0, 5.0], [56, 8])[:, None] * np.ones(size)
    modes, sizes = np.array([[0, -1, sd], [0, 5, 1]]), {"num_warmup": 80, "num_draws": 20}
    result = jm.sample(mixture_logdensity, jm.PerChain(starts), data=modes, seed=seed, **sizes)
    wide_count = (result.draws[:, -1, 0] > 0).sum()
    if has_diagnostic(result, "multimodal", severity="note"):
        assert stats.binomtest(wide_count, 64).pvalue > ALPHA
    else:
        assert (result.converged, wide_count) == (False, 8)


def shifted_logdensity(p, data):
    return 3 * p["u"] - jnp.exp(p["u"]) + norm.logpdf(p["x"], data[0] * jnp.exp(p["u"]), data[1]).sum()


@each_seed
@pytest.mark.parametrize("data", slow_except([(5.0, 5.0), (1.0, 1.0), (-20.0, 3.0)], (5.0, 5.0)))
def test_a_mean_that_is_exponential_in_another_coordinate(data, seed):
    init = {"u": 0.0, "x": np.zeros(2)}
    result = jm.sample(shifted_logdensity, init, data=np.array(data), keep=lambda p: p["x"], seed=seed)
    assert result.converged, result.problems
    assert has_moments(result, 3 * data[0], np.sqrt(3 * data[0] ** 2 + data[1] ** 2))


@each_seed_slow
def test_a_search_chain_in_the_neck_of_a_funnel_is_relocated(seed):
    def logdensity(p, data):
        prior = norm.logpdf(p["mu"], 0, 5) + p["v"] - jnp.log1p(jnp.exp(2 * p["v"]) / 25)
        effects = norm.logpdf(p["a"], p["mu"], jnp.exp(p["v"]))
        return prior + jnp.sum(effects + norm.logpdf(data["means"], p["a"], data["errors"]))

    generator = np.random.default_rng(0)
    errors = generator.uniform(2, 8, 98)
    data = {"means": generator.normal(3, np.hypot(4, errors)), "errors": errors}
    result = jm.sample(logdensity, {"mu": 0.0, "v": 0.0, "a": np.zeros(98)}, data=data, seed=seed)
    assert result.converged, result.problems


@each_seed
@pytest.mark.parametrize("has_constraint", [True, False])
def test_integers_that_a_constraint_on_their_sum_holds_fail(has_constraint, seed):
    start = np.repeat([1, 0], [2, 28])

    def logdensity(p, has_constraint):
        constrained, certain = jnp.log(p["z"].sum() == 2), -30 * jnp.abs(p["z"] - start).sum()
        return norm.logpdf(p["x"]) + jnp.where(has_constraint, constrained, certain)

    kernel = jm.Gibbs({"z": jm.Enumerate([0, 1]), "x": jm.RandomWalk(2.0)})
    options = {"data": has_constraint, "kernel": kernel, "num_warmup": 100, "num_draws": 200, "seed": seed}
    result = jm.sample(logdensity, {"z": start, "x": 0.0}, **options)
    assert result.converged != has_constraint, result.problems


@pytest.mark.slow
@pytest.mark.parametrize(("count", "scale", "seed"), [(8, 0.5, 1), (30, 0.3, 0), (15, 0.2, 5)])
def test_a_laplace_prior_with_a_neck(count, scale, seed):
    def logdensity(p, y):
        effects = jax.scipy.stats.laplace.logpdf(p["a"], 0, jnp.exp(p["v"])) + norm.logpdf(y, p["a"])
        return p["v"] - jnp.exp(2 * p["v"]) / 2 + effects.sum()

    generator, grid = np.random.default_rng(seed), np.linspace(-12, 2, 2000)
    y, rate = generator.laplace(0, scale, count) + generator.normal(size=count), np.exp(-grid)[:, None]
    tails = (sign * y * rate + stats.norm.logcdf(-sign * y - rate) for sign in (1, -1))
    log_weights = (
        (np.logaddexp(*tails) + rate**2 / 2 + np.log(rate)).sum(axis=1) + grid - np.exp(2 * grid) / 2
    )
    result = jm.sample(logdensity, {"v": 0.0, "a": np.zeros(count)}, data=y, keep=lambda p: p["v"], seed=seed)
    assert is_right_or_fails(result, np.average(grid, weights=np.exp(log_weights - log_weights.max())))
