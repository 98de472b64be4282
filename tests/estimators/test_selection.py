import tracemalloc

import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import jaxmcmc as jm
from experiments.structures import KERNEL, Library
from jaxmcmc.estimators import selection
from jaxmcmc.models import grid
from jaxmcmc.testing import ALPHA, mean_is
from tests.support import assert_same

WEIGHTS = np.array([1.0, 2, 5, 1, 3, 8, 2])
TABLE = np.random.default_rng(0).choice([-1.0, 1.0], (7, 12))
EXACT = WEIGHTS @ TABLE / WEIGHTS.sum()


def build_library(table):
    return lambda x: jnp.asarray(table)[x]


def select_from_table(library=None, **changes):
    call = {"kernel": jm.LatticeWalk(1, 0, 6), "bound": 1, "epsilon": 0.2, "delta": 0.1, "seed": 0}
    return jm.select_minimum(
        library or build_library(TABLE), lambda x: jnp.log(WEIGHTS)[x], 0, **call | changes
    )


def meets_guarantee(runs, **changes):
    misses = sum(
        np.abs(select_from_table(seed=seed, **changes).estimates - EXACT).max() > 0.2 for seed in range(runs)
    )
    return misses <= 0.1 * runs


@pytest.mark.parametrize("runs", [20, pytest.param(200, marks=pytest.mark.slow)])
def test_the_guarantee_holds(runs):
    assert meets_guarantee(runs)


def test_the_guarantee_check_detects_too_few_steps():
    assert not meets_guarantee(10, num_steps=1)


@pytest.mark.parametrize(
    ("rule", "size"), [("hoeffding", 8 * np.log(2 * 30 / 0.1)), ("chebyshev", 16 * 30 / 0.1)]
)
def test_each_rule_takes_its_number_of_samples(rule, size):
    result = select_from_table(rule=rule, bound=2, epsilon=0.3, library_size=30, num_steps=50)
    assert (result.num_samples, len(result.samples), result.num_steps) == (
        np.ceil(size * 4 / 0.09),
        result.num_samples,
        50,
    )
    np.testing.assert_allclose(result.estimates, TABLE[result.samples].mean(axis=0), atol=1e-6)


def test_groups_of_chains_are_independent(monkeypatch):
    monkeypatch.setattr(selection, "MAX_GROUP_CHAINS", 600)
    first, second = np.split(select_from_table(num_steps=50).samples[:1096], 2)
    assert stats.pearsonr(first, second).pvalue > ALPHA


def test_is_clear_compares_the_lead_with_epsilon():
    clear, close = (
        select_from_table(lambda x, gap=gap: jnp.array([0.9, gap, 0.0]), num_steps=1) for gap in (0.41, 0.39)
    )
    assert [(each.best, each.runner_up, each.is_clear) for each in (clear, close)] == [
        (2, 1, True),
        (2, 1, False),
    ]
    assert ("clear of 1" in repr(clear), "too close" in repr(close)) == (True, True)


def test_later_functions_are_scored_up_to_the_planned_size():
    result, more = select_from_table(library_size=15), np.random.default_rng(1).uniform(-1, 1, (7, 4))
    assert_same(result.score(build_library(TABLE)), result.estimates)
    np.testing.assert_allclose(
        result.score(build_library(more[:, :3])), more[result.samples, :3].mean(axis=0), atol=1e-6
    )
    with pytest.raises(ValueError, match="library_size=15 functions in all, but this makes 16"):
        result.score(build_library(more[:, 3:]))
    with pytest.raises(ValueError, match="function 0 reached 2"):
        result.score(lambda x: 2.0)


@pytest.mark.slow
def test_memory_does_not_grow_with_samples_times_functions():
    tracemalloc.start()
    result = select_from_table(lambda x: jnp.cos(x * np.arange(5000.0)), epsilon=0.05, num_steps=5)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < result.num_samples * 5000 * 4 / 10


@pytest.mark.slow
def test_six_dimensions():
    library = Library.random(6, 0)
    result = jm.select_minimum(
        library, grid.logdensity, np.full(6, -200), kernel=KERNEL, bound=1, epsilon=0.15, delta=0.05, seed=0
    )
    assert mean_is(result.samples, grid.exact_marginals(6).mean)
    assert np.abs(result.estimates - library.compute_exact_means()).max() < 0.15


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        *[({"epsilon": value}, "epsilon must be") for value in (0, 2, np.nan, None)],
        *[({"delta": value}, "delta must be above 0 and below 1") for value in (0, 1)],
        *[({"bound": value}, "bound must be") for value in (-1, np.inf)],
        ({"rule": "bernstein"}, "rule must be one of"),
        ({"library_size": 11}, "library_size must be at least 12"),
        ({"num_steps": 0}, "num_steps must be at least 1"),
        ({"bound": 0.5}, "library must stay within ±bound"),
        ({"library": lambda x: jnp.sqrt(x - 3.0) / 9}, "function 0 was NaN"),
        ({"library": lambda x: jnp.ones((2, 2))}, r"flat array .* \(2, 2\)"),
        ({"rule": "chebyshev", "epsilon": 2**-20, "delta": 0.5}, "422,212,465,065,984 chains, too many"),
        ({"num_steps": 10**13}, "chains of 10,000,000,000,000 steps"),
        ({"kernel": jm.Metropolis(lambda key, x: x)}, "but got Metropolis"),
    ],
)
def test_bad_input_is_rejected(changes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        select_from_table(**changes)
