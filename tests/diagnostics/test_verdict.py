"""The convergence diagnostics must fail bad runs and pass good ones."""

import warnings
from itertools import product

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import jaxmcmc as jm
from jaxmcmc.testing import ALPHA
from tests.support import has_diagnostic, slow_except, standard_normal, walk

# A few long chains, and many short ones, are checked by different tests.
SHAPES = {
    "4 chains": {"num_chains": 4, "num_draws": 4000},
    "64 chains": {"num_chains": 64, "num_draws": 400},
    "1024 chains": {"num_chains": 1024, "num_draws": 8},
}
every_shape = pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
KEEPS = {"all": None, "moments": jm.Moments(), "none": jnp.zeros_like}
# Few chains have checks of their own, and the other two shapes share most of theirs.
two_shapes = pytest.mark.parametrize(
    "shape",
    [
        pytest.param(shape, marks=[pytest.mark.slow] * (name == "64 chains"), id=name)
        for name, shape in SHAPES.items()
    ],
)


def get_diagnostic(result, code):
    return next(each for each in result.diagnostics if each.code == code)


def two_modes(x):
    return jnp.logaddexp(np.log(0.3) + standard_normal(x + 10), np.log(0.7) + standard_normal(x - 10))


@every_shape
def test_healthy_runs_pass(shape):
    runs, rate = 60, 0.01  # the documented false-alarm rate
    alarms = sum(not walk(seed=seed, **shape).converged for seed in range(runs))
    assert alarms <= stats.binom.isf(ALPHA, runs, rate)


def test_a_healthy_run_is_silent_and_a_bad_one_warns_at_the_call():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert walk().problems == []
    with pytest.warns(jm.SamplingWarning, match="drifting") as caught:
        walk(init=50.0, scale=0.1)
    assert caught[0].filename.endswith("support.py")


@pytest.mark.parametrize(
    "case",
    slow_except(product(SHAPES, KEEPS), *zip(SHAPES, ["moments", "all", "none"], strict=True)),
    ids="-".join,
)
def test_chains_in_two_modes_are_detected_whatever_is_stored(case):
    shape, keep = SHAPES[case[0]], KEEPS[case[1]]
    starts = jm.PerChain(np.resize([-1.0, 1.0], shape["num_chains"]))
    result = walk(two_modes, starts, scale=1.0, keep=keep, **shape)
    assert not result.converged
    assert has_diagnostic(result, "high_rhat", "x")


def test_two_modes_from_one_start_are_detected_under_the_defaults():
    result = jm.sample(two_modes, 0.1, kernel=jm.RandomWalk(1.0), seed=0)
    assert not result.converged
    assert has_diagnostic(result, "high_rhat", "x")


@two_shapes
def test_one_chain_in_another_mode_is_detected(shape):
    starts = np.where(np.arange(shape["num_chains"]) == 2, -10.0, 10.0)
    assert "(chain 2)" in get_diagnostic(walk(two_modes, jm.PerChain(starts), **shape), "high_rhat").message


@two_shapes
def test_one_frozen_chain_is_named(shape):
    def trap(x):
        return jnp.where(x == 0.5, 50.0, standard_normal(x))

    starts = np.where(np.arange(shape["num_chains"]) == 2, 0.5, 0.0)
    result = walk(trap, jm.PerChain(starts), **{**shape, "thin": 10})
    assert not result.converged
    assert get_diagnostic(result, "stuck_chain").message.startswith("Chain 2 is")


@every_shape
def test_chains_that_never_move_are_detected(shape):
    result = walk(scale=1e12, **shape)
    assert not result.converged
    assert get_diagnostic(result, "stuck_chain").value == shape["num_chains"]


@every_shape
@pytest.mark.parametrize("start", [0.0, 3.0], ids=["spreading from the mode", "sliding to it"])
def test_chains_that_share_a_start_and_drift_are_detected(shape, start):
    result = walk(init=start, scale=0.01, **shape)
    assert not result.converged
    assert any(each.variable == "x" for each in result.diagnostics)


@pytest.mark.parametrize("num_draws", [1, 2, 8])
def test_many_chains_are_checked_on_very_few_draws(num_draws):
    sizes = {"num_chains": 1024, "num_draws": num_draws, "num_warmup": 400}
    assert walk(init=5.0, **sizes).converged
    assert not walk(init=5.0, scale=0.1, **sizes).converged


def test_the_slow_parameter_among_many_is_named():
    scale = {"fast": 0.3, "slow": np.array([[0.3, 0.3], [1e-3, 0.3]])}
    init = {"fast": np.zeros(30), "slow": np.zeros((2, 2))}
    result = walk(lambda p: sum(map(standard_normal, p.values())), init, scale, num_warmup=2000, thin=20)
    assert {each.variable for each in result.diagnostics} == {"slow[1, 0]"}


def test_an_entry_that_the_proposal_omits_is_named():
    kernel = jm.Metropolis(lambda key, p: {**p, "a": p["a"] + 2 * jax.random.normal(key)})
    result = walk(
        lambda p: standard_normal(p["a"]) + standard_normal(p["b"]), {"a": 0.0, "b": 0.0}, kernel=kernel
    )
    assert not result.converged
    assert has_diagnostic(result, "constant_variable", "b")


def test_an_improper_target_does_not_pass():
    assert not walk(lambda x: 0.0, num_warmup=1000, num_draws=1000).converged


@pytest.mark.parametrize("num_draws", [1, 3, 20])
def test_a_tiny_run_does_not_pass(num_draws):
    result = walk(num_chains=4, num_draws=num_draws)
    assert (
        "Raise num_draws" in get_diagnostic(result, "too_few_draws" if num_draws < 4 else "low_ess").message
    )


def test_one_chain_is_checked_by_its_halves():
    assert walk(num_chains=1, num_draws=20_000).converged
    assert has_diagnostic(walk(num_chains=1, num_draws=20_000, scale=0.01), "high_rhat")
