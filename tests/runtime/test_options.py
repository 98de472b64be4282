"""What each option of `sample` means."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxmcmc as jm
from jaxmcmc.runtime import layout, stopping, warmup
from jaxmcmc.testing import mean_is, within_error
from tests.support import assert_same, has_diagnostic, slow_except, standard_normal, walk

COUNTER = jm.Metropolis(lambda key, x: x + 1)  # on a flat density, the position is the step count


def count_steps(init=0, **options):
    return jm.sample(lambda x: 0.0, init, kernel=COUNTER, **{"num_chains": 3, **options})


class Pair(NamedTuple):
    first: jax.Array
    second: jax.Array


@pytest.mark.parametrize("case", slow_except(range(12), 0, 1, 2, 3))
def test_draw_k_is_the_state_after_warmup_plus_k_times_thin(case):
    rng = np.random.default_rng(case)
    num_warmup, num_draws, thin = (int(10 ** rng.uniform(0, top)) for top in (4, 5.3, 1.5))
    result = count_steps(num_warmup=num_warmup - 1, num_draws=num_draws, thin=thin, keep_warmup=case % 2 == 0)
    expected = num_warmup - 1 + thin * np.arange(1, num_draws + 1)
    np.testing.assert_array_equal(result.draws, np.tile(expected, (3, 1)))
    np.testing.assert_array_equal(result.stats["acceptance_rate"], np.ones((3, num_draws)))
    if case % 2 == 0:
        np.testing.assert_array_equal(result.warmup_draws, np.tile(np.arange(1, num_warmup), (3, 1)))
    else:
        assert result.warmup_draws is None


@pytest.mark.parametrize("num_chains", slow_except([1, 2, 17, 1001, 5003], 1, 17, 5003))
def test_each_chain_keeps_its_own_start(num_chains):
    starts = 10 * np.arange(num_chains)
    result = count_steps(jm.PerChain(starts), num_chains=None, num_warmup=0, num_draws=2)
    np.testing.assert_array_equal(result.draws, starts[:, None] + [1, 2])


def test_thinning_and_warmup_choose_among_the_same_states():
    unthinned = walk(num_warmup=0, num_draws=700)
    thinned = walk(num_warmup=100, num_draws=200, thin=3, keep_warmup=True)
    assert_same(thinned.warmup_draws, unthinned.draws[:, :100])
    assert_same(thinned.draws, unthinned.draws[:, 102::3])
    assert_same(thinned.stats["lp"], unthinned.stats["lp"][:, 102::3])
    by_draw = unthinned.stats["acceptance_rate"][:, 100:].reshape(64, 200, 3).mean(axis=-1)
    np.testing.assert_allclose(thinned.stats["acceptance_rate"], by_draw, rtol=1e-5)
    np.testing.assert_allclose(unthinned.stats["lp"], -(unthinned.draws**2) / 2, rtol=1e-6)


def test_automatic_sizes_choose_among_the_same_states():
    automatic = walk(num_warmup=None, num_draws=None, keep_warmup=True)
    fixed = walk(num_warmup=automatic.num_warmup, num_draws=automatic.num_draws, keep_warmup=True)
    assert_same((automatic.warmup_draws, automatic.draws), (fixed.warmup_draws, fixed.draws))


def test_the_size_of_a_chunk_changes_no_draw(monkeypatch):
    expected, plan = walk(thin=7), layout.plan_layout
    small = {"call_steps": 5, "buffer_rows": 4, "group_rows": 2}
    monkeypatch.setattr(layout, "plan_layout", lambda *args: dataclasses.replace(plan(*args), **small))
    actual = walk(thin=7)
    assert_same((expected.draws, expected.stats), (actual.draws, actual.stats))


def test_a_seed_gives_the_same_bits_and_is_reported():
    first, second = walk(seed=None), walk(seed=None)
    assert first.seed != second.seed
    assert not np.array_equal(first.draws, second.draws)
    assert_same(walk(seed=first.seed).draws, first.draws)
    assert_same(walk(seed=jax.random.key(4)).draws, walk(seed=jax.random.key(4)).draws)


def test_no_two_chains_are_the_same():
    draws = walk(lambda x: 0.0, num_chains=5003, num_warmup=0, num_draws=4).draws
    assert len(np.unique(draws, axis=0)) == 5003


def test_progress_is_shown_when_asked_and_changes_no_draw(capsys):
    quiet = walk()
    assert capsys.readouterr() == ("", "")
    assert_same(walk(progress=True).draws, quiet.draws)
    output = capsys.readouterr()
    assert (output.out, "warm-up" in output.err, "sampling" in output.err) == ("", True, True)


def test_a_position_may_be_any_pytree():
    init = {"pair": Pair(np.zeros((2, 3)), 0), "list": [jnp.ones(5), np.zeros(0)], "nothing": None}
    result = walk(lambda p: sum(map(standard_normal, jax.tree.leaves(p))), init, 0.7, thin=10)
    assert jax.tree.structure(result.draws) == jax.tree.structure(result.mean) == jax.tree.structure(init)
    assert [leaf.shape[2:] for leaf in jax.tree.leaves(result.draws)] == [(5,), (0,), (2, 3), ()]
    assert all(type(leaf) is np.ndarray for leaf in jax.tree.leaves(result.draws))
    assert within_error(result.mean["pair"].first, 0, result.mcse["pair"].first)
    assert len(result.summary()) == 12


def test_an_integer_start_is_taken_as_a_float():
    result = walk(init=1)
    assert result.draws.dtype == np.float32
    assert mean_is(np.c_[result.draws.mean(axis=1), (result.draws**2).mean(axis=1)], [0, 1])


def test_keep_stores_a_function_of_the_same_states():
    expected = walk(keep_warmup=True)
    kept = walk(keep_warmup=True, keep=lambda x: {"positive": x > 0, "pair": jnp.stack([x, 2 * x])})
    assert_same(
        kept.draws,
        {"positive": expected.draws > 0, "pair": np.stack([expected.draws, 2 * expected.draws], -1)},
    )
    assert_same(kept.warmup_draws["positive"], expected.warmup_draws > 0)
    assert kept.mean["positive"] == pytest.approx((expected.draws > 0).mean())


@pytest.mark.parametrize("num_chains", slow_except([3, 64, 1001], 3, 64))
@pytest.mark.parametrize("f", [None, lambda x: {"square": x**2, "positive": x > 0}])
def test_moments_are_those_of_the_draws(num_chains, f):
    sizes = {"num_chains": num_chains, "num_draws": 5001}
    stored, running = walk(keep=f, **sizes), walk(keep=jm.Moments(f), **sizes)
    assert running.draws is None

    def assert_close(first, second, **tolerance):
        jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, **tolerance), first, second)

    assert_close((running.mean, running.sd), (stored.mean, stored.sd), atol=1e-5)
    assert_close(
        running.stats, {name: x.mean(axis=1, dtype=float) for name, x in stored.stats.items()}, atol=1e-5
    )
    assert_close(running.mcse, stored.mcse, rtol=0.4)  # from 64 batches or more, so 9% is one standard error


def test_moments_keep_their_digits_far_from_zero():
    options = {"logdensity": lambda x: standard_normal(x - 1e4), "init": 1e4, "num_draws": 20_000}
    draws, running = walk(**options).draws.astype(float), walk(keep=jm.Moments(), **options)
    assert (running.mean - 1e4, running.sd) == pytest.approx(
        (draws.mean() - 1e4, draws.std(ddof=1)), abs=1e-5
    )


@pytest.mark.parametrize("num_chains", slow_except([1, 4, 64, None], 1, 4, None))
def test_the_defaults_run_until_the_target_is_met(num_chains):
    result = walk(init=30.0, num_chains=num_chains, num_warmup=None, num_draws=None)
    assert result.converged
    assert result.ess >= 4000
    assert result.ess < 40_000 or result.num_draws == 64  # the minimum, with a GPU's many chains
    assert within_error(result.mean, 0, result.mcse)


def test_warmup_lasts_as_long_as_the_start_needs():
    near, far = (walk(init=start, scale=0.5, num_warmup=None, num_draws=None) for start in (0.0, 300.0))
    assert far.converged
    assert near.num_warmup < 1500 < far.num_warmup  # a step gains 0.2, so the trip takes 1500
    assert within_error(far.mean, 0, far.mcse)


def test_num_draws_caps_target_ess():
    reached, capped = (walk(target_ess=target, num_draws=1000) for target in (2000, 10**6))
    assert reached.converged
    assert reached.num_draws < 1000
    assert (capped.num_draws, capped.converged) == (1000, False)
    assert has_diagnostic(capped, "target_ess_not_reached")


def test_a_run_that_cannot_reach_the_target_ends_at_the_cap(monkeypatch):
    monkeypatch.setattr(stopping, "MAX_AUTOMATIC_STEPS", 2**12)
    result = walk(lambda x: 0.0, num_warmup=None, num_draws=None)
    assert (result.num_warmup, result.num_draws) == (warmup.MAX_UNADAPTED_STEPS, 2**12)
    assert has_diagnostic(result, "target_ess_not_reached")
