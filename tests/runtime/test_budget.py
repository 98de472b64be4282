"""The gradient budget of a run that sizes itself."""

import jax.numpy as jnp
import numpy as np
import pytest

import jaxmcmc as jm
from jaxmcmc.runtime import budget
from tests.support import standard_normal

BUDGET = 2**21


def ridge_logdensity(x):
    return standard_normal(jnp.array([x[0], 100 * (x[1] - x[0] ** 2)]))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_a_hard_target_stays_within_the_budget_and_leaves_half_for_draws(seed, monkeypatch):
    monkeypatch.setattr(budget, "MIN_GRADIENTS", BUDGET)
    monkeypatch.setattr(budget, "MAX_GRADIENTS", BUDGET)
    result = jm.sample(ridge_logdensity, np.zeros(2), num_chains=64, seed=seed)
    assert not result.converged
    draw_gradients = result.stats["n_steps"].sum()
    assert result.gradient_count - draw_gradients < 0.6 * BUDGET
    assert draw_gradients < max(BUDGET, 64 * 64 * 1024)  # a run takes at least 64 draws


def test_a_lower_target_never_takes_more_gradients():
    counts = [
        jm.sample(standard_normal, np.zeros(2), num_chains=64, target_ess=ess, seed=0).gradient_count
        for ess in (100, 1000, 4000, 20_000)
    ]
    assert counts == sorted(counts)
