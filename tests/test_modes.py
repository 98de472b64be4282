"""The default sampler gives separate modes their weights, or fails."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.stats import norm

import jaxmcmc as jm
from jaxmcmc.adaptation.modes import Mixture
from jaxmcmc.kernels import jumps
from jaxmcmc.testing import check_invariance, within_error
from tests.support import has_diagnostic, has_moments, slow_except, standard_normal

# The size, and for each mode its weight, mean and standard deviation.
MIXTURES = {
    "two far modes": (1, [[0.3, -10, 1], [0.7, 10, 1]]),
    "unequal widths": (10, [[0.5, -2, 1], [0.5, 2, 0.2]]),
    "widths a hundred apart": (3, [[0.9, -1, 0.01], [0.1, 6, 1]]),
    "three modes": (2, [[0.2, -5, 0.3], [0.02, 0, 0.5], [0.78, 6, 0.1]]),
}


def mixture_logdensity(x, modes):
    return jax.nn.logsumexp(jnp.log(modes[:, 0]) + norm.logpdf(x, modes[:, 1:2], modes[:, 2:]).sum(axis=1))


def compute_moments(modes):
    weights, means, sds = np.transpose(modes)
    return weights @ means, np.sqrt(weights @ (sds**2 + (means - weights @ means) ** 2))


def sample_mixture(name, seed):
    size, modes = MIXTURES[name]
    return jm.sample(mixture_logdensity, np.zeros(size), data=np.array(modes), seed=seed), modes


@pytest.mark.parametrize("seed", slow_except(range(20), 0))
@pytest.mark.parametrize("name", slow_except(MIXTURES, "two far modes"))
def test_separate_modes_get_their_weights(name, seed):
    result, modes = sample_mixture(name, seed)
    assert result.converged, result.problems
    assert has_diagnostic(result, "multimodal", severity="note")
    assert has_moments(result, *compute_moments(modes))


@pytest.mark.slow
@pytest.mark.parametrize("is_broken", [False, True])
def test_the_tuned_kernel_is_exact_and_a_biased_jump_is_detected(is_broken, monkeypatch):
    result, modes = sample_mixture("three modes", 0)
    if is_broken:
        accept = jumps.accept_or_reject
        monkeypatch.setattr(
            jumps, "accept_or_reject", lambda u, ratio, *states: accept(u, ratio + 1, *states)
        )
    generator = np.random.default_rng(0)
    _, means, sds = np.array(modes)[generator.choice(3, 20_000, p=np.array(modes)[:, 0])].T
    draws = generator.normal(means, sds, (2, len(means))).T

    def logdensity(x, modes):  # the constant gives the broken kernel a program of its own
        return mixture_logdensity(x, modes) + is_broken

    assert bool(check_invariance(result.tuned_kernel, logdensity, draws, data=np.array(modes))) != is_broken


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(5))
def test_skewed_modes_of_a_constrained_variable(seed):
    def logdensity(x):
        gamma = jax.scipy.stats.gamma.logpdf
        return jnp.logaddexp(np.log(0.25) + gamma(x, 6, scale=0.01), np.log(0.75) + gamma(x, 9, scale=2.0))

    result = jm.sample(logdensity, 1.0, constraints=jm.constraints.positive, seed=seed)
    assert result.converged, result.problems
    assert within_error(result.mean, 0.25 * 0.06 + 0.75 * 18, result.mcse)


@pytest.mark.slow
def test_more_modes_than_can_be_fitted_fail_and_recommend_tempering():
    result = jm.sample(
        lambda x: standard_normal((x**2 - 4) / 0.3), np.zeros(5), num_warmup=200, num_draws=100, seed=0
    )
    assert not result.converged
    assert not has_diagnostic(result, "multimodal", severity="note")
    assert any("jm.Tempered" in problem for problem in result.problems)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("narrowness", [3, 100])
def test_a_curved_ridge_is_one_mode(narrowness, seed):
    def logdensity(x, narrowness):
        return standard_normal(jnp.array([x[0], narrowness * (x[1] - x[0] ** 2)]))

    result = jm.sample(
        logdensity, np.zeros(2), data=1.0 * narrowness, num_warmup=200, num_draws=20, seed=seed
    )
    assert not has_diagnostic(result, "multimodal", severity="note")


@pytest.mark.slow
def test_frames_whose_boundary_crosses_the_target_are_exact():
    tuned = sample_mixture("two far modes", 0)[0].tuned_kernel
    factors = np.array([[[0.3]], [[1.5]]])
    mixture = Mixture(np.int32(2), np.array([0.999, 0.001]), np.array([[-1.0], [3.0]]), factors, 1 / factors)
    kernel = dataclasses.replace(tuned, params={"": tuned.params[""]._replace(mixture=mixture)})
    assert check_invariance(kernel, standard_normal, np.random.default_rng(0).normal(size=(50_000, 1)))
