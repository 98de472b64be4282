import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxmcmc as jm
from jaxmcmc.testing import mean_is, within_error
from tests.support import has_diagnostic, has_moments, standard_normal, walk


@pytest.mark.parametrize(
    ("dtype", "expected"), [(None, "float32"), ("float32", "float32"), (np.float64, "float64")]
)
def test_draws_have_the_requested_dtype_and_no_setting_changes(dtype, expected):
    result = walk(dtype=dtype)
    assert (
        result.draws.dtype
        == result.stats["lp"].dtype
        == result.map(jnp.exp).dtype
        == result.dtype
        == expected
    )
    assert not jax.config.jax_enable_x64


def test_the_users_own_setting_is_the_default():
    with jax.enable_x64(True):
        assert (walk().draws.dtype, walk(dtype="float32").draws.dtype) == (np.float64, np.float32)


def test_a_narrow_target_far_from_zero_runs_in_float64_or_is_flagged():
    options = {"logdensity": lambda x, mean: standard_normal((x - mean) / 0.01), "init": 1e7, "scale": 0.02}
    result = walk(data=np.float64(1e7 + 0.1), **options)
    assert (result.dtype, result.converged) == ("float64", True)
    assert within_error(result.mean, 1e7 + 0.1, result.mcse)
    assert has_diagnostic(
        walk(data=np.float64(1e7 + 0.1), dtype="float32", **options), "insufficient_precision"
    )


def test_a_sum_over_a_million_observations_is_accurate_by_default():
    y = np.random.default_rng(0).normal(1, size=10**6)
    result = walk(
        lambda mu, y: standard_normal(y - mu) + standard_normal(mu / 10),
        1.0,
        scale=0.0024,
        data=y,
        num_chains=32,
        num_warmup=20,
        num_draws=60,
    )
    standard = (result.draws - y.sum() / (len(y) + 0.01)) / 0.001
    assert result.dtype == "float64"
    assert mean_is(np.c_[standard.mean(axis=1), (standard**2).mean(axis=1)], [0, 1])


PRECISE_DATA = 1e7 + np.random.default_rng(0).normal(0, 0.1, 100)


def compute_offset_logdensity(shift, y):
    """In float32 this is smooth, modest in size, and wrong: only the data have lost their digits."""
    return standard_normal((y - 1e7 - shift) / 0.1)


@pytest.mark.parametrize(
    "kernel", [None, pytest.param(jm.RandomWalk(0.02), marks=pytest.mark.slow)], ids=["HMC", "RandomWalk"]
)
def test_data_that_float32_would_round_are_used_in_float64(kernel):
    result = jm.sample(compute_offset_logdensity, 0.0, data=PRECISE_DATA, kernel=kernel, seed=0)
    assert (result.dtype, result.converged) == ("float64", True)
    assert has_moments(result, PRECISE_DATA.mean() - 1e7, 0.01)


@pytest.mark.slow
def test_a_mean_of_ten_million_is_found_from_zero():
    result = jm.sample(lambda mu, y: standard_normal((y - mu) / 0.1), 0.0, data=PRECISE_DATA, seed=0)
    assert (result.dtype, result.converged) == ("float64", True)
    assert has_moments(result, PRECISE_DATA.mean(), 0.01)


@pytest.mark.slow
def test_a_closed_over_array_keeps_its_digits_though_jax_has_traced_it_in_float32():
    y = PRECISE_DATA.copy()
    jaxpr = jax.make_jaxpr(lambda x: x - y)(0.0)
    result = jm.sample(lambda mu: standard_normal((y - mu) / 0.1), 0.0, seed=0)
    assert has_moments(result, PRECISE_DATA.mean(), 0.01)
    assert jaxpr.consts[0].dtype == jax.jit(lambda x: x - y)(0.0).dtype == np.float32


@pytest.mark.slow
def test_an_array_changed_in_place_is_not_stale():
    center = np.zeros(2)
    for value in 0, 5:
        center[:] = value
        assert has_moments(jm.sample(lambda x: standard_normal(x - center), np.zeros(2), seed=0), value, 1)


def test_inputs_that_were_rounded_beforehand_are_reported_only_if_it_matters():
    def logdensity(shift, data):
        return compute_offset_logdensity(shift, data["y"])

    result = jm.sample(logdensity, 0.0, data={"y": jnp.asarray(PRECISE_DATA)}, seed=0)
    assert not result.converged
    assert has_diagnostic(result, "rounded_input", "data.y")
    harmless = jm.sample(
        lambda mu, y: standard_normal(y - mu), 0.0, data=jnp.asarray(PRECISE_DATA - 1e7), seed=0
    )
    assert (harmless.dtype, harmless.diagnostics) == ("float32", [])


@pytest.mark.slow
def test_a_cholesky_factor_that_fails_in_part_of_the_posterior():
    def logdensity(x):
        gap = jnp.exp(-14.5 - x)  # 1 + gap is 1 in float32 beyond x = 2.1
        factor = jnp.linalg.cholesky(jnp.array([[1, 1], [1, 1 + gap]]))
        return standard_normal(x) + 0 * factor[1, 1]

    result = jm.sample(logdensity, 0.0, kernel=jm.RandomWalk(2.0), seed=0)
    assert result.dtype == "float64"
    assert has_moments(result, 0, 1)


@pytest.mark.slow
def test_a_gradient_that_overflows_in_float32_alone():
    result = jm.sample(lambda x: standard_normal(x) + 1 / (1 + jnp.exp(95 + x)), 0.0, seed=0)
    assert (result.dtype, result.diagnostics) == ("float64", [])


@pytest.mark.slow
def test_a_gradient_that_overflows_in_part_of_the_posterior():
    result = jm.sample(lambda x: standard_normal(x) + 1 / (1 + jnp.exp(88 + x)), 0.0, seed=0)
    assert (result.dtype, result.diagnostics) == ("float64", [])


@pytest.mark.slow
def test_rounding_is_measured_on_a_support_of_measure_zero():
    def logdensity(x, y):
        return compute_offset_logdensity(x[0], y)

    result = jm.sample(
        logdensity, np.zeros(2), data=PRECISE_DATA, constraints=jm.constraints.zero_sum(), seed=0
    )
    assert result.dtype == "float64"


def test_a_callback_written_for_float32_is_never_given_float64():
    def callback(x):
        assert x.dtype == np.float32
        return -(x**2) / 2

    def logdensity(x):
        return jax.pure_callback(callback, jax.ShapeDtypeStruct((), np.float32), x, vmap_method="expand_dims")

    assert has_moments(jm.sample(logdensity, 0.0, kernel=jm.RandomWalk(), seed=0), 0, 1)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::jaxmcmc.SamplingWarning")
def test_gradient_check_under_gibbs_with_an_integer_block():
    def logdensity(p):
        scale = jnp.where(p["z"] == 1, 10.0, 0.01)
        return standard_normal(p["x"] / scale) - jnp.log(scale) + standard_normal(2 - p["x"])

    kernel = jm.Gibbs({"z": jm.Enumerate([0, 1]), "x": jm.HMC()})
    result = jm.sample(logdensity, {"z": 0, "x": 0.0}, kernel=kernel, seed=0)
    slab, spike = np.exp(-2 / 101) / np.sqrt(101), np.exp(-2 / 1.0001) / np.sqrt(1.0001)
    assert not result.converged or within_error(result.mean["z"], slab / (slab + spike), result.mcse["z"])
