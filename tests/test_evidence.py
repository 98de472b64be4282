"""`estimate_log_evidence`, against exact normalising constants."""

import pickle
from functools import cache

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from jax.scipy.stats import norm
from numpyro.infer.reparam import LocScaleReparam
from scipy import integrate, special, stats

import jaxmcmc as jm
from jaxmcmc.evidence import solve_bridge_equation
from jaxmcmc.testing import mean_is, within_error
from tests.support import slow_except, standard_normal, walk

slow = pytest.mark.slow
RNG = np.random.default_rng(0)
DESIGN = RNG.normal(size=(50, 5)) + RNG.normal(size=(50, 1))
RESPONSE = DESIGN @ RNG.normal(size=5) + RNG.normal(size=50)
SCHOOLS = np.array([28, 8, -3, 7, -1, 1, 18, 12.0]), np.array([15, 10, 16, 11, 9, 11, 10, 18.0])
GROUP_ERRORS = RNG.uniform(2, 8, 98)
GROUPS = RNG.normal(3, np.hypot(4, GROUP_ERRORS)), GROUP_ERRORS


def regression():
    variance = numpyro.sample("variance", dist.InverseGamma(3, 2))
    slopes = numpyro.sample("slopes", dist.Normal(0, jnp.sqrt(variance)).expand([5]))
    numpyro.sample("y", dist.Normal(DESIGN @ slopes, jnp.sqrt(variance)), obs=RESPONSE)


def hierarchy(effects, errors):
    mu, tau = numpyro.sample("mu", dist.Normal(0, 5)), numpyro.sample("tau", dist.HalfCauchy(5))
    with numpyro.plate("group", len(effects)):
        numpyro.sample("y", dist.Normal(numpyro.sample("theta", dist.Normal(mu, tau)), errors), obs=effects)


def integrate_hierarchy(effects, errors):
    def compute_logdensity(tau):
        covariance = 25 + np.diag(tau**2 + errors**2)
        return stats.halfcauchy.logpdf(tau, scale=5) + stats.multivariate_normal.logpdf(
            effects, cov=covariance
        )

    peak = compute_logdensity(4)
    return peak + np.log(
        integrate.quad(lambda tau: np.exp(compute_logdensity(tau) - peak), 0, 200, points=[4, 20])[0]
    )


@cache
def build_case(name):
    """A sampler and its exact log evidence."""
    if name == "regression":
        exact = stats.multivariate_t.logpdf(RESPONSE, shape=(np.eye(50) + DESIGN @ DESIGN.T) * 2 / 3, df=6)
        return jm.Sampler.from_numpyro(regression), exact
    if name == "schools":  # centred, so that the estimate needs the learned reparameterisation
        return jm.Sampler.from_numpyro(hierarchy, *SCHOOLS), integrate_hierarchy(*SCHOOLS)
    model = numpyro.handlers.reparam(hierarchy, {"theta": LocScaleReparam(0)})
    return jm.Sampler.from_numpyro(model, *GROUPS), integrate_hierarchy(*GROUPS)


def is_exact(result, exact):
    evidence = result.estimate_log_evidence(seed=0)
    assert not evidence.problems
    assert evidence.mcse < 0.05
    return within_error(evidence.value, exact, evidence.mcse)


@slow
@pytest.mark.parametrize("name", ["regression", "schools", "hierarchy"])
def test_errors_are_small_and_calibrated_over_seeds(name):
    sampler, exact = build_case(name)
    estimates = [sampler.sample(seed=seed).estimate_log_evidence(seed) for seed in range(50)]
    scores = np.array([(each.value - exact) / each.mcse for each in estimates])
    assert max(each.mcse for each in estimates) < 0.05
    assert mean_is(scores, 0)
    assert stats.chi2.ppf(1e-5, 50) < np.sum(scores**2) < stats.chi2.isf(1e-5, 50)


@pytest.mark.parametrize("correlation", [0, 0.9])
def test_the_standard_error_allows_for_autocorrelation(correlation):
    rng, scores = np.random.default_rng(0), []
    for _ in range(100):
        draws = rng.normal(size=(100, 32))
        for index in range(1, len(draws)):
            draws[index] = correlation * draws[index - 1] + np.sqrt(1 - correlation**2) * draws[index]
        # The target is e^3 N(0, 1), and the proposal is N(1, 1).
        value, mcse = solve_bridge_equation(3.5 - draws.T, 3.5 - rng.normal(1, 1, 4000))
        scores.append((value - 3) / mcse)
    assert mean_is(np.array(scores), 0)
    assert stats.chi2.ppf(1e-5, 100) < np.sum(np.square(scores)) < stats.chi2.isf(1e-5, 100)


def test_a_plain_density_keeps_its_missing_constant():
    result = walk()
    assert is_exact(result, np.log(2 * np.pi) / 2)
    assert not is_exact(result, np.log(2 * np.pi) / 2 + 0.01)
    assert result.estimate_log_evidence(seed=1) == result.estimate_log_evidence(seed=1)
    assert result.estimate_log_evidence().value != result.estimate_log_evidence().value


@slow
def test_constraints_integers_and_few_chains():
    def logdensity(p):
        shares = dist.Dirichlet(np.array([2.0, 3, 4])).log_prob(p["shares"])
        return shares + dist.Gamma(3 + p["z"], 1).log_prob(p["scale"]) + 0.5 * p["z"]

    result = jm.sample(
        logdensity,
        {"shares": np.ones(3) / 3, "scale": 1.0, "z": 0},
        constraints={"shares": jm.constraints.simplex, "scale": jm.constraints.positive},
        kernel=jm.Gibbs({"z": jm.Enumerate(range(3)), ("shares", "scale"): jm.HMC()}),
        num_chains=4,
        seed=0,
    )
    assert is_exact(result, special.logsumexp([0, 0.5, 1]))


@pytest.mark.parametrize("kernel", slow_except([None, jm.Tempered()]))
def test_separate_modes(kernel):
    def logdensity(x):
        return jnp.logaddexp(np.log(0.3) + norm.logpdf(x, -10), np.log(0.7) + norm.logpdf(x, 10))

    assert is_exact(jm.sample(logdensity, 0.0, kernel=kernel, seed=0), 0)


@slow
def test_normalised_numpyro_priors_have_a_log_evidence_of_zero():
    def model():
        upper = numpyro.sample("upper", dist.Gamma(3, 1))
        numpyro.sample("below", dist.Uniform(0, upper))
        numpyro.sample("shares", dist.Dirichlet(np.array([1.0, 2, 3])))
        numpyro.sample("factor", dist.LKJCholesky(3, 2.0))
        numpyro.sample("correlation", dist.LKJ(3, 2.0))
        numpyro.sample("centred", dist.ZeroSumNormal(1.5, (4,)))
        numpyro.sample("truncated", dist.TruncatedNormal(upper, low=1))

    assert is_exact(jm.sample_numpyro(model, seed=0), 0)


PYMC_PRIORS = {
    "bounded": lambda pm: pm.Uniform("below", 0, pm.Gamma("upper", 3, 1)),
    "simplex": lambda pm: pm.Dirichlet("shares", np.array([1.0, 2, 3, 2])),
    "zero_sum": lambda pm: pm.ZeroSumNormal("centred", 1.5, shape=4),
    "correlation": lambda pm: pm.LKJCorr("correlation", n=3, eta=2.0),
    "covariance": lambda pm: pm.LKJCholeskyCov("covariance", n=3, eta=2.0, sd_dist=pm.Gamma.dist(3, 1)),
}


@slow
@pytest.mark.parametrize("name", PYMC_PRIORS)
def test_normalised_pymc_priors_have_a_log_evidence_of_zero(name):
    pm = pytest.importorskip("pymc")
    with pm.Model():
        PYMC_PRIORS[name](pm)
        assert is_exact(jm.sample_pymc(seed=0), 0)


def test_an_unconverged_run_is_a_problem():
    problems = walk(scale=0.01, num_warmup=0).estimate_log_evidence(seed=0).problems
    assert "did not converge" in problems[0]


@slow
def test_poor_overlap_is_a_problem():
    def logdensity(x):  # a thin shell
        return -((jnp.linalg.norm(x) - 1) ** 2) / 2e-10

    def draw_point(key, position):
        direction = dist.Normal().sample(key, (4,))
        return direction[:3] / jnp.linalg.norm(direction[:3]) * (1 + 1e-5 * direction[3])

    result = jm.sample(logdensity, np.ones(3), kernel=jm.Exact(draw_point), seed=0)
    assert result.converged
    assert "overlap too little" in result.estimate_log_evidence(seed=0).problems[0]


@pytest.mark.parametrize(
    ("sample", "message"),
    [
        (lambda: pickle.loads(pickle.dumps(walk())), "loaded or unpickled"),
        (lambda: walk(keep=jnp.exp), "sampled with keep"),
        (lambda: walk(keep=jm.Moments()), "only jm.Moments"),
        pytest.param(lambda: walk(num_chains=2, num_draws=5), "64 draws or more", marks=slow),
        pytest.param(
            lambda: walk(standard_normal, kernel=jm.Enumerate([0.5, 1.5])), "2 distinct", marks=slow
        ),
    ],
)
def test_a_result_without_an_evidence_raises(sample, message):
    with pytest.raises(ValueError, match=message):
        sample().estimate_log_evidence()


def test_data_that_changed_since_the_run_are_detected():
    y = np.zeros(50, np.float32)
    result = walk(lambda x, y: standard_normal(x - y) / 50, data=y)
    y += 1
    with pytest.raises(ValueError, match="has changed since"):
        result.estimate_log_evidence()
