"""With nothing set, the answer is right or a diagnostic says why not."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.stats import cauchy, norm, poisson
from scipy import stats

import jaxmcmc as jm
from jaxmcmc.adaptation import outliers
from jaxmcmc.testing import ALPHA, counts_follow, mean_is
from tests.support import has_diagnostic, has_moments, slow_except, standard_normal

EFFECTS, ERRORS = np.array([28, 8, -3, 7, -1, 1, 18, 12.0]), np.array([15, 10, 16, 11, 9, 11, 10, 18.0])


def funnel_logdensity(p):
    return norm.logpdf(p["v"], 0, 3) + norm.logpdf(p["x"], 0, jnp.exp(p["v"] / 2)).sum()


@pytest.mark.parametrize("seed", slow_except(range(3), 0))
def test_neals_funnel_is_right(seed):
    result = jm.sample(
        funnel_logdensity, {"v": 0.0, "x": np.zeros(9)}, keep=lambda p: p["v"], target_ess=1000, seed=seed
    )
    assert result.converged
    assert has_diagnostic(result, "reparameterized", "v", "note")
    assert has_moments(result, 0, 3)


def test_divergences_are_reported_with_where_they_happen():
    result = jm.sample(
        funnel_logdensity,
        {"v": 0.0, "x": np.zeros(9)},
        kernel=jm.HMC(reparameterize=False),
        num_warmup=20,
        num_draws=1000,
        seed=0,
    )
    [diagnostic] = [each for each in result.diagnostics if each.code == "divergences"]
    assert (diagnostic.severity, diagnostic.variable, diagnostic.value) == (
        "error",
        "v",
        result.stats["diverging"].sum(),
    )


@pytest.mark.parametrize("seed", range(3))
def test_the_centred_eight_schools_are_right(seed):
    def logdensity(p):
        prior = norm.logpdf(p["mu"], 0, 5) + cauchy.logpdf(p["tau"], 0, 5)
        return prior + jnp.sum(
            norm.logpdf(p["theta"], p["mu"], p["tau"]) + norm.logpdf(EFFECTS, p["theta"], ERRORS)
        )

    tau, mu = np.arange(0.01, 100, 0.02)[:, None], np.linspace(-25, 30, 221)
    marginal = stats.norm.logpdf(EFFECTS[:, None, None], mu, np.hypot(ERRORS[:, None, None], tau)).sum(axis=0)
    weights = (np.exp(marginal) * stats.norm.pdf(mu, 0, 5) * stats.cauchy.pdf(tau, 0, 5)).sum(axis=1)
    mean = np.average(tau[:, 0], weights=weights)
    sd = np.sqrt(np.average((tau[:, 0] - mean) ** 2, weights=weights))

    init, constraints = {"mu": 0.0, "tau": 1.0, "theta": np.zeros(8)}, {"tau": jm.constraints.positive}
    result = jm.sample(logdensity, init, constraints=constraints, keep=lambda p: p["tau"], seed=seed)
    assert result.converged
    assert has_moments(result, mean, sd)


def mixture_logdensity(x, data):
    """Rows of `data` are each mode's log weight, mean and standard deviation."""
    return jax.nn.logsumexp(data[:, 0] + norm.logpdf(x, data[:, 1:2], data[:, 2:]).sum(axis=1))


def test_chains_in_a_mode_without_mass_are_relocated():
    result = jm.sample(mixture_logdensity, np.zeros(1), data=np.array([[-40, -2, 0.1], [0, 1, 0.1]]), seed=0)
    assert result.converged
    assert has_moments(result, 1, 0.1)
    assert has_diagnostic(result, "relocated_chains", severity="note")


@pytest.mark.parametrize("by_height_alone", [False, True])
def test_a_low_but_wide_mode_is_not_relocated(by_height_alone, monkeypatch):
    if by_height_alone:
        monkeypatch.setattr(
            outliers, "find_outliers", lambda history, _: outliers.find_low_chains(history[-1].logdensity, 10)
        )
    starts = np.repeat([-1.0, 5.0], [56, 8])[:, None] * np.ones(10)
    result = jm.sample(
        mixture_logdensity, jm.PerChain(starts), data=np.array([[0, -1, 0.01], [0, 5, 1]]), seed=0
    )
    assert result.converged
    assert has_moments(result, 2, np.sqrt(9.5)) != by_height_alone


@pytest.mark.parametrize(
    ("logdensity", "name"),
    [
        (lambda p: standard_normal(p["a"]), "b"),
        (lambda p: standard_normal(p["b"]) + jax.nn.log_sigmoid(p["a"]), "a"),
        (lambda p: standard_normal(p["a"] + p["b"]), ""),
    ],
    ids=["an unused parameter", "separation", "a redundant pair"],
)
def test_an_improper_posterior_is_named(logdensity, name):
    result = jm.sample(logdensity, {"a": 0.0, "b": 0.0}, seed=0)
    assert not result.converged
    assert has_diagnostic(result, "improper_posterior", name or None)


@pytest.mark.slow
def test_simulation_based_calibration_of_a_hierarchical_model():
    def compute_log_likelihood(p, y):
        return norm.logpdf(y, p["mu"][..., None] + p["tau"][..., None] * p["z"]).sum(axis=-1)

    def logdensity(p, y):
        return sum(map(standard_normal, p.values())) + compute_log_likelihood(p, y)

    def compute_quantities(p, y):
        theta = p["mu"][..., None] + p["tau"][..., None] * p["z"]
        return np.stack([p["mu"], p["tau"], theta[..., 0], stats.norm.logpdf(y, theta).sum(axis=-1)], axis=-1)

    generator, ranks, ranks_if_narrow = np.random.default_rng(0), [], []
    init, constraints = {"mu": 0.0, "tau": 1.0, "z": np.zeros(5)}, {"tau": jm.constraints.positive}
    for seed in range(400):
        truth = {
            "mu": generator.normal(size=()),
            "tau": np.abs(generator.normal(size=())),
            "z": generator.normal(size=5),
        }
        y = generator.normal(truth["mu"] + truth["tau"] * truth["z"])
        draws = jm.sample(logdensity, init, data=y, constraints=constraints, target_ess=500, seed=seed).draws
        values = compute_quantities(
            {name: leaf[:63, -1] for name, leaf in draws.items()}, y
        )  # independent chains
        ranks.append((values < compute_quantities(truth, y)).sum(axis=0))
        ranks_if_narrow.append(
            (0.7 * values + 0.3 * values.mean(axis=0) < compute_quantities(truth, y)).sum(axis=0)
        )

    def is_uniform(ranks):
        return all(
            counts_follow(np.bincount(r // 8, minlength=8), np.full(8, 1 / 8)) for r in np.array(ranks).T
        )

    assert is_uniform(ranks)
    assert not is_uniform(ranks_if_narrow)


@pytest.mark.slow
def test_two_standard_errors_cover_the_truth_at_their_nominal_rate():
    def logdensity(p):
        return 2 * jnp.log(p["scale"]) - p["scale"] + norm.logpdf(p["x"], p["scale"], 1)

    options = {"constraints": {"scale": jm.constraints.positive}}
    results = [jm.sample(logdensity, {"scale": 1.0, "x": 0.0}, seed=seed, **options) for seed in range(200)]
    assert all(result.converged for result in results)
    for name in "scale", "x":
        z = np.array([(result.mean[name] - 3) / result.mcse[name] for result in results])
        nominal = 1 - 2 * stats.t.sf(2, results[0].num_chains - 1)
        assert stats.binomtest((np.abs(z) < 2).sum(), 200, nominal).pvalue > ALPHA
        assert stats.binomtest((np.abs(z) < 2 / 1.5).sum(), 200, nominal).pvalue < ALPHA
        assert mean_is(z, 0)


@pytest.mark.parametrize(
    ("logdensity", "k"),
    [
        (lambda p: jnp.array([0.0, -1.0])[p["k"]], 0),
        (lambda p: jnp.array([0.0, -1.0])[p["k"].astype(int)] - p["k"] ** 2, 0),
        (lambda p: jnp.where(p["k"][1] == 1, 0.0, -1.0), np.array([0, 1])),
        (lambda p: poisson.logpmf(p["k"], 3.0), 2),
        (lambda p: 1.0 * p["k"], True),
    ],
)
def test_an_integer_that_hmc_cannot_move_is_refused_by_name(logdensity, k):
    with pytest.raises(ValueError, match=r"HMC moves real numbers, but k is an integer.*jm.Gibbs"):
        jm.sample(lambda p: logdensity(p) + standard_normal(p["x"]), {"k": k, "x": 0})


def test_an_integer_start_beside_floats_is_cast_with_a_note():
    result = jm.sample(lambda p: sum(map(standard_normal, p.values())), {"a": 0.0, "b": 0}, seed=0)
    assert result.converged
    assert has_diagnostic(result, "integer_start", "b", "note")


def test_a_nan_gradient_at_every_start_is_refused():
    def logdensity(p):
        return standard_normal(p["a"]) + jnp.where(p["b"] > 50, jnp.sqrt(p["b"] - 50), -(p["b"] ** 2))

    with pytest.raises(ValueError, match=r"gradient of logdensity in b is NaN at every start. jnp.where"):
        jm.sample(logdensity, {"a": 0.0, "b": 0.0})


@pytest.mark.parametrize("total", [jnp.sum, jnp.nansum])
def test_nan_in_the_data_is_named(total):
    with pytest.raises(ValueError, match=r"y\[1\] is NaN"):
        jm.sample(lambda mu, data: -total((data["y"] - mu) ** 2), 0.0, data={"y": np.array([1, np.nan])})


def test_a_density_without_a_gradient_gets_advice_to_use_a_random_walk():
    def logdensity(x):
        return -jax.lax.while_loop(lambda y: y > 1, lambda y: y / 2, x**2)

    with pytest.raises(TypeError, match=r"needs the gradient.*jm.RandomWalk\(\)"):
        jm.sample(logdensity, 0.0)


@pytest.mark.parametrize("kernel", [jm.HMC(), jm.RandomWalk(), jm.Gibbs({"x": jm.HMC()})])
def test_an_adaptive_kernel_cannot_be_bound(kernel):
    with pytest.raises(TypeError, match="tunes itself"):
        kernel.bind(standard_normal)


def test_a_shortfall_is_an_error_only_for_a_target_that_was_passed():
    options = {"kernel": jm.RandomWalk(2.0), "num_chains": 64, "num_warmup": 100, "seed": 0}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("jaxmcmc.runtime.stopping.MAX_AUTOMATIC_STEPS", 128)
        default, given = (jm.sample(standard_normal, 0.0, target_ess=ess, **options) for ess in (None, 4000))
    assert default.converged
    assert has_diagnostic(default, "target_ess_not_reached", severity="note")
    assert has_diagnostic(given, "target_ess_not_reached")
