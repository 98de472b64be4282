"""Kernels as pure functions, under the user's own transformations."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import jaxmcmc as jm
from jaxmcmc.testing import follows
from tests.support import assert_same, standard_normal

NUM_CHAINS = 20_000


def run_chain(chain, key, position, steps=100):
    step = lambda state, key: chain.step(key, state)  # noqa: E731
    return jax.lax.scan(step, chain.init(position), jax.random.split(key, steps))


@pytest.mark.parametrize("make_key", [jax.random.key, jax.random.PRNGKey])
def test_scan_under_vmap_samples_the_target(make_key):
    chain = jm.RandomWalk({"x": 2.0}).bind(
        lambda p, data: standard_normal(p["x"] - data["centre"]), {"centre": 3}
    )
    run = jax.jit(jax.vmap(lambda key: run_chain(chain, key, {"x": 1})))
    state, info = run(jax.random.split(make_key(0), NUM_CHAINS))
    assert follows(state.position["x"], stats.norm(3))
    assert info.acceptance_rate.shape == (NUM_CHAINS, 100)


def test_a_step_is_pure_and_the_same_with_or_without_jit():
    chain = jm.LatticeWalk(3, -9, 9).bind(lambda x: standard_normal(x / 5))
    state, key = chain.init(np.array([1, 2, 3])), jax.random.key(1)
    assert_same(chain.step(key, state), chain.step(key, state))
    assert_same(chain.step(key, state)[0].position, jax.jit(chain.step)(key, state)[0].position)


def test_the_scale_and_data_may_be_traced():
    def run(key, scale, centre):
        chain = jm.RandomWalk(scale).bind(lambda x, data: standard_normal(x - data), centre)
        state, info = run_chain(chain, key, centre)
        return state.position - centre, info.acceptance_rate.mean()

    keys, scales = jax.random.split(jax.random.key(2), NUM_CHAINS), np.tile([1.0, 4.0], NUM_CHAINS // 2)
    offsets, acceptance = jax.jit(jax.vmap(run))(keys, scales, np.linspace(-9, 9, NUM_CHAINS))
    assert follows(offsets, stats.norm)
    assert acceptance[::2].mean() > 2 * acceptance[1::2].mean()


def test_the_acceptance_rate_can_be_differentiated():
    def acceptance(scale):
        chain = jm.RandomWalk(scale).bind(standard_normal)
        return chain.step(jax.random.key(3), chain.init(jnp.zeros(6)))[1].acceptance_rate

    # From the mode it is exp(-c * scale^2), whose slope at 1 is 2 a log(a).
    value, slope = map(float, jax.value_and_grad(acceptance)(1.0))
    assert slope == pytest.approx(2 * value * np.log(value), rel=1e-4)


def test_bad_input_is_rejected_by_bind():
    with pytest.raises(ValueError, match=r"shape \(3,\)"):
        jm.RandomWalk(1.0).bind(lambda x: -(x**2)).init(np.zeros(3))
    with pytest.raises(ValueError, match="from low to high"):
        jm.LatticeWalk(1, 0, 9).bind(standard_normal).init(10)
    with pytest.raises(ValueError, match="NaN"):
        jm.RandomWalk(1.0).bind(standard_normal).init(np.nan)
