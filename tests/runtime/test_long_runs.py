"""Memory that does not grow with the run, and sums that stay accurate at any length."""

import dataclasses
import tracemalloc
from functools import partial

import jax
import numpy as np
import pytest

import jaxmcmc as jm
from jaxmcmc.diagnostics.moments import RunningMoments
from jaxmcmc.protocols import Phase
from jaxmcmc.runtime import devices, executor, layout, warmup
from jaxmcmc.runtime.storage import MemoryStore
from jaxmcmc.testing import mean_is, within_error
from tests.support import assert_same, slow_except, standard_normal, walk


@pytest.fixture
def one_core(monkeypatch):
    """With two threads, the peak depends on whether they happen to set up their buffers together."""
    monkeypatch.setattr(devices, "count_cores", lambda: 1)


def measure_peak_bytes(**options):
    tracemalloc.start()
    try:
        result = walk(**options)
        return result, tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_warmup_costs_no_memory(one_core):
    options = {"init": np.zeros(5000), "scale": 0.03, "num_chains": 4, "num_draws": 10}
    walk(**options)
    short, long = (measure_peak_bytes(num_warmup=steps, **options)[1] for steps in (200, 2000))
    assert long - short < 10 * 4 * 5000 * 4  # ten states, of the 1800 more that were visited


def test_thinning_costs_no_memory(one_core):
    options = {"init": np.zeros(1000), "scale": 0.07, "num_chains": 4, "num_warmup": 0, "num_draws": 100}
    walk(**options)
    (_, every), (result, thinned) = (measure_peak_bytes(thin=thin, **options) for thin in (1, 1000))
    assert (result.draws.shape, result.draws.nbytes) == ((4, 100, 1000), 1_600_000)
    assert thinned - every < result.draws.nbytes


def test_moments_cost_no_memory(one_core):
    walk(keep=jm.Moments())
    short, long = (measure_peak_bytes(keep=jm.Moments(), num_draws=draws)[1] for draws in (1000, 10**6))
    assert long - short < 64 * 10**6 * 4 / 100


def test_a_growing_store_keeps_its_draws_and_frees_the_old_arrays():
    store, draws = (
        MemoryStore(np.zeros(100, np.float32), 64),
        np.random.default_rng(0).random((999, 100, 64), "f"),
    )
    for start, stop in (0, 1), (1, 700), (700, 999):
        old = store._arrays[0]
        store.reserve(stop)
        store.write(start, slice(None), draws[start:stop])
        store.finish(stop)
        assert not old.size
    assert_same(store.get_draws(), np.moveaxis(draws, -1, 0))


@pytest.mark.parametrize("centre", slow_except([1e4, 1e8, 1e12], 1e8))
def test_moments_at_a_mean_far_larger_than_the_spread(centre):
    run = partial(walk, lambda x: standard_normal(x - centre), centre, num_draws=10**5)
    result, offsets = run(keep=jm.Moments()), run().draws.astype(float) - centre
    assert (result.converged, mean_is((offsets**2).mean(axis=1), 1)) == (True, True)
    assert within_error(result.mean - centre, 0, result.mcse)
    np.testing.assert_allclose(result.sd, offsets.std(), rtol=1e-5)


@pytest.mark.slow
def test_moments_of_a_function_whose_mean_is_far_larger_than_its_spread():
    result = walk(keep=jm.Moments(lambda x: x + 1e8))
    np.testing.assert_allclose(result.sd, walk(dtype="float64").sd, rtol=1e-6)


def test_moments_of_ten_billion_draws():
    """Buffers of a million draws at 10^6 - 1 and 10^6 + 1, half each."""
    moments, sums = RunningMoments.create(1, 1, 2), np.array([1e6, 2e6], np.float32).reshape(2, 1, 1)
    for _ in range(10**4):
        moments.add_draws(slice(0, 1), 10**6, np.full((1, 1), 1e6 - 1, np.float32), sums)
    actual = moments.compute_chain_means().item() - 1e6, moments.compute_variance().item()
    np.testing.assert_allclose(actual, [0, 1], atol=1e-9)


def test_the_acceptance_rate_of_a_very_long_draw():
    """In float32, a plain sum of ones stops growing at 2^24."""
    result = walk(lambda x: 0.0, num_chains=1, num_warmup=0, num_draws=2, thin=2**24 + 2**21)
    assert_same(result.stats["acceptance_rate"], np.ones((1, 2), np.float32))


def test_stats_that_the_host_sums_equal_those_of_the_device(monkeypatch):
    expected, plan = walk(num_draws=4, thin=10**4), layout.plan_layout
    monkeypatch.setattr(executor, "MAX_SUMMED_STEPS", 777)
    monkeypatch.setattr(layout, "plan_layout", lambda *args: dataclasses.replace(plan(*args), call_steps=777))
    rates = walk(num_draws=4, thin=10**4).stats["acceptance_rate"]
    np.testing.assert_allclose(rates, expected.stats["acceptance_rate"], rtol=1e-5)


def patch_initial_state(patch, update):
    """Make a run start sampling from `update` of its initial state."""
    start_warmup = warmup.start_warmup

    def skip_warmup(run, state):
        state = update(start_warmup(run, state))
        return state._replace(warmup_steps=state.step_count).update_schedule(phase=Phase.SAMPLING)

    patch.setattr(warmup, "start_warmup", skip_warmup)


@pytest.mark.parametrize("first_step", [2**31 - 1000, 2**32 - 1000, 2**40 - 1000])
def test_a_run_past_32_bits_of_steps_gets_new_noise(first_step, monkeypatch):
    def sample_from_step(step, thin=1):
        with monkeypatch.context() as patch:
            patch_initial_state(patch, lambda state: state._replace(step_count=step))
            return walk(lambda x: 0.0, num_warmup=0, num_draws=2100 // thin, thin=thin).draws

    early, late = sample_from_step(0), sample_from_step(first_step)
    assert_same(sample_from_step(first_step, thin=7), late[:, 6::7])
    assert mean_is((np.diff(late) ** 2).ravel(), 4)
    assert mean_is((np.diff(late[:, 1000:]) * np.diff(early[:, :1100])).ravel(), 0)


def test_counts_of_nan_proposals_do_not_overflow(monkeypatch):
    def start_near_overflow(state):
        tiles = [tile._replace(nan_count=tile.nan_count + (2**31 - 2)) for tile in state.chains.tiles]
        return state._replace(step_count=2**31, chains=state.chains._replace(tiles=tiles))

    patch_initial_state(monkeypatch, start_near_overflow)
    result = walk(lambda x: jax.numpy.log(x) - x, 1.0, num_warmup=0)
    (count,) = (each.value for each in result.diagnostics if each.code == "nan_density")
    assert 0 < count - 64 * (2**30 - 1) < 64 * 200  # each chain's count was clipped, and then grew
