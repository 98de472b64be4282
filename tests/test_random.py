import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

import jaxmcmc as jm
from jaxmcmc import keys
from jaxmcmc.random import inverse_cdf
from jaxmcmc.testing import counts_follow, follows, mean_is
from tests.support import assert_same

KEY, SIZE = jax.random.key(0), 10**6
CONCENTRATIONS = [1e-4, 1e-3, 0.1, 0.9, 1.0, 2.5, 30.0, 1e3, 1e6]


@pytest.mark.parametrize("x64", [False, True])
@pytest.mark.parametrize("a", CONCENTRATIONS)
def test_gamma_has_the_exact_distribution(a, x64):
    with jax.enable_x64(x64):
        logs, draws = (np.asarray(f(KEY, a, (SIZE,))) for f in (jm.random.log_gamma, jm.random.gamma))
    assert draws.dtype == logs.dtype == (np.float64 if x64 else np.float32)
    assert follows(logs, stats.loggamma(a))
    assert mean_is(draws, a)
    np.testing.assert_allclose(draws, np.exp(logs), rtol=1e-4, atol=1e-36)


@pytest.mark.parametrize("fault", ["never rejects", "never rescales"])
def test_a_broken_gamma_is_detected(fault, monkeypatch):
    if fault == "never rejects":
        monkeypatch.setattr(jm.random, "_log1p_tail", jnp.zeros_like)
    base, log_scale = jm.random._sample_gamma_factors(KEY, jnp.float32(0.9), (SIZE,))
    assert not follows(jnp.log(base) + log_scale * (fault != "never rescales"), stats.loggamma(0.9))


def test_tiny_concentrations():
    draws = np.asarray(jm.random.dirichlet(KEY, np.full(3, 0.001), (SIZE,)))
    assert mean_is(np.c_[draws, draws**2], [1 / 3] * 3 + [0.332669] * 3)
    logs = np.asarray(jm.random.log_gamma(KEY, 0.001, (SIZE, 3)), float)
    assert mean_is(logs - special.logsumexp(logs, axis=1, keepdims=True), -666.670)


@pytest.mark.parametrize("size", [1, 2, 7, 1000])
def test_dirichlet_rows_are_finite_and_sum_to_one(size):
    rng = np.random.default_rng(size)
    a = 10 ** rng.uniform(-4, rng.uniform(-4, 6, (2000, 1)), (2000, size))
    draws = np.asarray(jm.random.dirichlet(KEY, a), float)
    assert (draws >= 0).all()
    np.testing.assert_allclose(draws.sum(axis=1), 1, atol=1e-5)


def test_dirichlet_and_beta_have_the_exact_distribution():
    a = np.array([0.4, 1, 7])
    for column, concentration in zip(np.asarray(jm.random.dirichlet(KEY, a, (SIZE,))).T, a, strict=True):
        assert follows(column, stats.beta(concentration, a.sum() - concentration))
    for column, first in zip(np.asarray(jm.random.beta(KEY, a, 2, (SIZE, 3))).T, a, strict=True):
        assert follows(column, stats.beta(first, 2))
    assert mean_is(jm.random.beta(KEY, 1e-4, 3e-4, (SIZE,)), 0.25)


@pytest.mark.parametrize("scale", [1e-35, 1, 1e38])
@pytest.mark.parametrize("size", [2, 6, 100])
def test_categorical_follows_the_proportions(size, scale):
    p = np.random.default_rng(size).uniform(0.5, 3, size) * (np.arange(size) % 3 != 2)
    counts = np.bincount(jm.random.categorical(KEY, p * scale, (SIZE // 4,)), minlength=size)
    assert counts_follow(counts, p / p.sum())
    assert not counts_follow(counts, p**1.5 / (p**1.5).sum())


def test_an_impossible_category_is_never_drawn():
    draws = jm.random.categorical(KEY, [0, 0.3, 0.6999999, 0], (10**8,))
    assert (draws.min(), draws.max()) == (1, 2)


@pytest.mark.parametrize("size", [5, 200])
@pytest.mark.parametrize("uniform", [0, 2**-32, 0.5, 1 - 2**-24, 1])
def test_rounding_never_selects_a_zero_weight(uniform, size):
    rng = np.random.default_rng(size)
    p = np.float32(10 ** rng.uniform(-30, 0, (5000, size)) * (rng.random((5000, size)) < 0.4))
    p = p[p.any(axis=1)]
    indices = np.asarray(jax.jit(inverse_cdf)(np.full(len(p), uniform, np.float32), p))
    assert (p[np.arange(len(p)), indices] > 0).all()


@pytest.mark.parametrize(
    "key",
    [
        jax.random.PRNGKey(1),
        *(jax.random.key(1, impl=impl) for impl in ("threefry2x32", "rbg", keys.SPLITMIX)),
    ],
)
@pytest.mark.slow
def test_any_key_works_under_jit_and_vmap(key):
    def draw(key, a):
        return jm.random.gamma(key, a), jm.random.categorical(jax.random.fold_in(key, 1), jnp.stack([a, 1]))

    gammas, indices = jax.jit(jax.vmap(draw))(jax.random.split(key, 50_000), jnp.full(50_000, 3.0))
    assert follows(gammas, stats.gamma(3))
    assert mean_is(indices, 0.25)


def test_strict_promotion_flags_do_not_change_the_draws():
    def draw_all():
        return jm.random.dirichlet(KEY, [1.0, 2.0], (3,)), jm.random.categorical(KEY, [1, 2], (3,))

    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        actual = draw_all()
    assert_same(actual, draw_all())


def test_extreme_float32_concentrations():
    assert jm.random.gamma(KEY, 3e38) == pytest.approx(3e38)
    assert jm.random.dirichlet(KEY, np.full(3, 2e-38)).sum() == pytest.approx(1)


def test_a_bad_concentration_under_jit_gives_nan_and_terminates():
    draws = jax.jit(jm.random.gamma)(KEY, jnp.array([0, -5, jnp.nan, jnp.inf, 1]))
    assert np.isnan(draws).tolist() == [True, True, True, True, False]


@pytest.mark.parametrize(
    ("function", "args", "message"),
    [
        (jm.random.gamma, ([1, 0],), r"a\[1\] is 0"),
        (jm.random.beta, (1, np.nan), "b must be positive"),
        (jm.random.dirichlet, (1.0,), "a must have a last axis"),
        (jm.random.gamma, (np.ones((2, 3)), (3,)), "shape must be"),
        (jm.random.categorical, ([-1.2, -0.4],), "p must be finite and not negative"),
        (jm.random.categorical, ([[1, 0], [0, 0]],), "a row of zeros"),
    ],
)
def test_bad_input(function, args, message):
    with pytest.raises(ValueError, match=message):
        function(KEY, *args)
