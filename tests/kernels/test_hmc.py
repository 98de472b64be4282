from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import jaxmcmc as jm
from jaxmcmc.kernels import hmc
from jaxmcmc.runtime.executor import Executor
from jaxmcmc.testing import follows, mean_is, within_error
from tests.support import assert_same, gamma3, has_diagnostic, has_moments, slow_except, standard_normal


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class InflatedMomentum(hmc.Hamiltonian):
    """Its momenta are 10% too large for the energy that it conserves."""

    def move(self, noise, state, params):
        return super().move((1.1 * noise[0], *noise[1:]), state, params)


class BrokenHMC(jm.HMC):
    def build(self, target, position):
        transition = super().build(target, position)
        return replace(transition, inner=InflatedMomentum(**vars(transition.inner)))


def log_gamma_pair(x):
    """Skewed, and correlated: x[0] is the log of a Gamma(2), and x[1] is x[0] plus a normal."""
    return 2 * x[0] - jnp.exp(x[0]) - (x[1] - x[0]) ** 2 / 2


@pytest.mark.parametrize(
    ("kernel", "is_correct"),
    [(jm.HMC(), True), pytest.param(jm.RandomWalk(), True, marks=pytest.mark.slow), (BrokenHMC(), False)],
)
def test_an_adaptive_kernel_keeps_a_skewed_target(kernel, is_correct):
    sizes = {"num_chains": 20_000, "num_warmup": 200, "num_draws": 2, "thin": 50}
    draws = jm.sample(log_gamma_pair, np.zeros(2), kernel=kernel, seed=0, **sizes).draws
    assert (draws[:, 0] != draws[:, 1]).all()
    first, second = draws[:, -1].T
    assert (follows(first, stats.loggamma(2)) and follows(second - first, stats.norm)) == is_correct


def gaussian(x, data):
    return -jnp.sum((data["whitener"] @ (x - data["mean"])) ** 2) / 2


def as_data(mean, covariance):
    return {"mean": mean, "whitener": np.linalg.inv(np.linalg.cholesky(covariance))}


def equicorrelated(sds, correlation):
    return np.outer(sds, sds) * (correlation + (1 - correlation) * np.eye(len(sds)))


ILL_CONDITIONED = {
    "scales that differ by a million": (np.zeros(6), np.logspace(-3, 3, 6), 0),
    "correlations of 0.9999": (np.zeros(6), np.ones(6), 0.9999),
    "both, far from the start": (np.logspace(-1, 4, 6), np.logspace(-3, 3, 6), 0.9999),
}


@pytest.mark.parametrize("kernel", [None, jm.RandomWalk()], ids=["HMC", "RandomWalk"])
@pytest.mark.parametrize("case", slow_except(ILL_CONDITIONED, "both, far from the start"))
def test_an_ill_conditioned_gaussian_needs_no_setting(case, kernel):
    mean, sds, correlation = ILL_CONDITIONED[case]
    data = as_data(mean, equicorrelated(sds, correlation))
    result = jm.sample(gaussian, np.zeros(6), data=data, kernel=kernel, seed=0)
    assert result.converged
    assert has_moments(result, mean, sds)
    assert result.ess.min() >= 4000
    if kernel is None:  # the metric has undone the conditioning
        assert result.stats["n_steps"].mean() < 4


@pytest.mark.parametrize("num_chains", slow_except([1, 4, 4096], 1))
@pytest.mark.slow
def test_any_number_of_chains_can_adapt(num_chains):
    mean, sds = np.arange(6.0), np.logspace(-2, 2, 6)
    data = as_data(mean, equicorrelated(sds, 0.99))
    result = jm.sample(gaussian, np.zeros(6), data=data, num_chains=num_chains, seed=0)
    assert result.converged
    assert within_error(result.mean, mean, result.mcse)
    assert within_error(result.sd, sds, sds / np.sqrt(2 * 4000))


@pytest.mark.slow
def test_many_dimensions_get_a_low_rank_metric():
    size, sds = 2100, np.array([30, 10, 0.1])
    axes = np.linalg.qr(np.random.default_rng(0).normal(size=(size, 3)))[0]

    def logdensity(x):
        return standard_normal(x + axes @ ((1 / sds - 1) * (axes.T @ x)))

    result = jm.sample(logdensity, np.zeros(size), keep=lambda x: axes.T @ x, target_ess=500, seed=0)
    assert result.converged
    assert has_moments(result, 0, sds)
    assert result.stats["n_steps"].mean() < 60  # a diagonal metric would need over 300


def test_heavy_tails_get_their_mass():
    result = jm.sample(lambda x: -3 * jnp.log1p(x**2 / 5).sum(), np.zeros(3), seed=0)
    assert result.converged
    assert mean_is((np.abs(result.draws) > stats.t(5).isf(0.005)).mean(axis=1), 0.01)


@pytest.mark.parametrize(
    ("logdensity", "init", "mean", "sd"),
    [
        (gamma3, -1.0, 3, np.sqrt(3)),
        (standard_normal, 1, 0, 1),
        (lambda x: jnp.where((x > 0) & (x < 0.01), 0.0, -jnp.inf), 0.005, 0.005, 0.01 / np.sqrt(12)),
    ],
    ids=["a start outside the support", "an integer start", "undeclared bounds"],
)
@pytest.mark.slow
def test_an_invalid_start_or_undeclared_support_gives_exact_moments(logdensity, init, mean, sd):
    result = jm.sample(logdensity, init, seed=0)
    assert result.converged
    assert has_moments(result, mean, sd)


def test_a_gradient_that_is_nan_on_one_side_hides_no_mass():
    result = jm.sample(lambda x: standard_normal(x) + jnp.where(x > 0, jnp.sqrt(x), 0), 1.0, seed=0)
    grid = np.linspace(-9, 9, 180_000)
    weights = np.exp(-(grid**2) / 2 + np.sqrt(np.maximum(grid, 0)))
    assert mean_is((result.draws < 0).mean(axis=1), weights[grid < 0].sum() / weights.sum())
    assert has_diagnostic(result, "non_finite_gradient", severity="note")


@pytest.mark.parametrize("order", slow_except(["fixed", "shuffled"], "fixed"))
def test_hmc_is_a_block_beside_discrete_ones(order):
    def logdensity(p):
        switch = jnp.log(jnp.where(p["z"] == 1, 0.7, 0.3)) + standard_normal(p["x"] - 2 * p["z"] + 1)
        return switch + gamma3(p["w"] / 1000)

    blocks = {"z": jm.Enumerate([0, 1]), "x": jm.HMC(), "w": jm.RandomWalk()}
    options = {"kernel": jm.Gibbs(blocks, order), "constraints": {"w": jm.constraints.positive}}
    result = jm.sample(logdensity, {"z": 0, "x": 0.0, "w": 1.0}, seed=0, **options)
    assert result.converged
    assert has_moments(
        result, {"z": 0.7, "x": 0.4, "w": 3000}, {"z": 0.21**0.5, "x": 1.84**0.5, "w": 3e6**0.5}
    )
    assert {"acceptance_rate_x", "diverging", "n_steps", "energy"} <= result.stats.keys()


def sample_unit_gaussian(**options):
    data = as_data(np.zeros(6), np.eye(6))
    return jm.sample(gaussian, np.zeros(6), **{"data": data, "num_chains": 64, "seed": 0, **options})


def test_nothing_is_adapted_once_draws_begin(monkeypatch):
    steps, updated_at, advance, set_params = [0], [], Executor.advance, Executor.set_params

    def count_steps(self, chains, step, request):
        steps.append(step + request.draw_count * request.thin)
        return advance(self, chains, step, request)

    def record_update(self, *args):
        updated_at.append(steps[-1])
        set_params(self, *args)

    monkeypatch.setattr(Executor, "advance", count_steps)
    monkeypatch.setattr(Executor, "set_params", record_update)
    result = sample_unit_gaussian(num_draws=200)
    assert max(updated_at) == result.num_warmup < steps[-1]
    assert_same(sample_unit_gaussian(num_draws=50).draws, result.draws[:, :50])


@pytest.mark.parametrize("num_warmup", [0, 1, 7, 150, None])
def test_warm_up_takes_the_steps_asked_for_and_can_be_stored(num_warmup):
    result = sample_unit_gaussian(num_warmup=num_warmup, num_draws=20, keep_warmup=True)
    assert result.warmup_draws.shape == (64, result.num_warmup if num_warmup is None else num_warmup, 6)
    assert_same(result.draws, sample_unit_gaussian(num_warmup=num_warmup, num_draws=20).draws)


def test_a_thinned_draw_sums_the_gradients_and_keeps_the_last_energy():
    every, thinned = (
        sample_unit_gaussian(num_warmup=60, num_draws=30),
        sample_unit_gaussian(num_warmup=60, num_draws=10, thin=3),
    )
    assert_same(thinned.draws, every.draws[:, 2::3])
    assert_same(thinned.stats["n_steps"], every.stats["n_steps"].reshape(64, 10, 3).sum(axis=-1))
    assert_same(thinned.stats["energy"], every.stats["energy"][:, 2::3])
    assert every.stats["diverging"].dtype == bool
    np.testing.assert_allclose(every.stats["lp"], -(every.draws**2).sum(axis=-1) / 2, rtol=1e-5)
    assert mean_is(every.stats["energy"].mean(axis=1), 6)  # half is potential and half kinetic


def test_new_data_compile_nothing(compilations):
    sample_unit_gaussian(num_draws=20)
    compilations.clear()
    sample_unit_gaussian(num_draws=40, seed=1, data=as_data(np.ones(6), 4 * np.eye(6)))
    assert not compilations


def test_a_changed_derivative_rule_is_not_stale():
    def compute_acceptance(factor):
        square = jax.custom_jvp(lambda x: x**2)
        square.defjvps(lambda dx, _, x: factor * x * dx)
        return jm.sample(lambda x: -square(x) / 2, 0.0, num_draws=20, seed=0).stats["acceptance_rate"].mean()

    assert compute_acceptance(0.0) < 0.9 < compute_acceptance(2.0)


@pytest.mark.parametrize("angle", [0.3, 1.0, 1.9])
def test_the_outer_coefficient_cancels_a_gaussians_energy_error(angle):
    def step(weight):
        update_momentum = lambda size: np.array([[1, 0], [-size * angle, 1]])  # noqa: E731
        drift = np.array([[1, angle / 2], [0, 1]])
        return (
            update_momentum(weight)
            @ drift
            @ update_momentum(1 - 2 * weight)
            @ drift
            @ update_momentum(weight)
        )

    tuned, leapfrog = (
        np.abs(m.T @ m - np.eye(2)).max()
        for m in map(step, (float(hmc.compute_outer_coefficient(angle)), 0.25))
    )
    assert tuned < leapfrog / 1000


def test_a_step_with_large_energy_errors_is_exact():
    draws = np.log(np.random.default_rng(0).exponential(size=(40_000, 3)))
    kernel = jm.HMC(step_size=2.0, inverse_mass_matrix=1.0)
    assert jm.testing.check_invariance(kernel, lambda x: jnp.sum(x - jnp.exp(x)), draws, num_warmup=8)
