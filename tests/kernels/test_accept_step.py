"""Densities of zero, NaN and +inf."""

import blackjax
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxmcmc as jm
from jaxmcmc.kernels.metropolis import accept_or_reject
from jaxmcmc.protocols import KernelState
from jaxmcmc.testing import mean_is
from tests.support import gamma3, has_diagnostic, standard_normal, walk

INF, NAN = np.inf, np.nan
KERNELS = {
    "walk": jm.RandomWalk(2.0),
    "adapter": jm.Adapter(lambda f: blackjax.additive_step_random_walk.normal_random_walk(f, 2.0)),
}
for_each_kernel = pytest.mark.parametrize("kernel", KERNELS.values(), ids=KERNELS)


def truncated_normal(x, sign):
    return jnp.where(x > 0, standard_normal(x), sign * INF)


@pytest.mark.parametrize(
    ("current", "proposed", "log_uniform", "is_accepted", "rate"),
    [
        (0.0, -1.0, -1.1, True, np.exp(-1)),
        (0.0, -1.0, -0.9, False, np.exp(-1)),
        (0.0, 0.0, 0.0, True, 1),
        (0.0, 5.0, 0.0, True, 1),
        (0.0, -INF, -22.0, False, 0),
        (0.0, INF, -22.0, False, 0),
        (0.0, NAN, -22.0, False, 0),
        (-INF, -1e30, 0.0, True, 1),
        (-INF, -INF, -22.0, False, 0),
        (-INF, NAN, -22.0, False, 0),
        (-INF, INF, -22.0, False, 0),
    ],
)
def test_the_accept_step(current, proposed, log_uniform, is_accepted, rate):
    old, new = KernelState(jnp.array(0), jnp.array(current)), KernelState(jnp.array(1), jnp.array(proposed))
    state, info = accept_or_reject(log_uniform, new.logdensity - old.logdensity, new, old)
    assert state[:2] == (new if is_accepted else old)[:2]
    assert info.acceptance_rate == pytest.approx(rate)
    assert (info.is_nan, info.is_infinite) == (np.isnan(proposed), proposed == INF)


@pytest.mark.parametrize("make_key", [jax.random.key, jax.random.PRNGKey])
def test_the_accept_step_takes_a_key(make_key):
    old, new = KernelState(jnp.array(0), jnp.array(0.0)), KernelState(jnp.array(1), jnp.array(-1.0))
    keys = jax.random.split(make_key(0), 20_000)
    assert mean_is(jax.vmap(lambda key: accept_or_reject(key, -1.0, new, old)[0].position)(keys), np.exp(-1))


@for_each_kernel
@pytest.mark.parametrize("outside_value", [-INF, NAN, INF])
@pytest.mark.parametrize("start", [1.0, -1.0])
def test_a_density_that_is_not_finite_is_never_entered_and_always_left(kernel, outside_value, start):
    result = walk(
        truncated_normal,
        start,
        kernel=kernel,
        data=np.nan_to_num(np.sign(outside_value)),
        num_warmup=200,
        num_draws=500,
        thin=5,
    )
    assert result.draws.min() > 0
    assert mean_is(result.draws.mean(axis=1), np.sqrt(2 / np.pi))
    assert result.converged == (outside_value != INF)
    assert has_diagnostic(result, "infinite_density") == (outside_value == INF)
    if not isinstance(kernel, jm.Adapter):  # which does not observe what the other library rejects
        assert has_diagnostic(result, "nan_density", severity="note") == np.isnan(outside_value)


def test_a_start_outside_the_support_is_never_returned_as_a_draw():
    result = walk(gamma3, -1.0, num_warmup=None, num_draws=None)
    assert result.converged
    assert mean_is(np.c_[result.draws.mean(axis=1), ((result.draws - 3) ** 2).mean(axis=1)], 3)
    for num_warmup in 0, 100, None:
        with pytest.raises(ValueError, match=r"init must lead to a finite log density.*64 of 64 chains"):
            walk(gamma3, -1.0, scale=0.01, num_warmup=num_warmup)


def test_a_nan_hastings_term_rejects_and_is_reported():
    kernel = jm.MetropolisHastings(
        lambda key, x: x + jax.random.normal(key), lambda to, start: jnp.where(to > 0, 0.0, NAN)
    )
    result = walk(init=1.0, kernel=kernel)
    assert result.draws.min() > 0
    assert has_diagnostic(result, "nan_density", severity="note")
