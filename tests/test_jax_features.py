"""A model that works under `jit(vmap(grad(f)))` works in `jm.sample`."""

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import io_callback, sparse
from jax.sharding import AxisType

import jaxmcmc as jm
from jaxmcmc.testing import within_error
from tests.support import has_moments, slow_except, standard_normal, walk

DATA = np.array([1.0, -2.0])
MEAN_REFERENCE = jax.new_ref(jnp.asarray(DATA))


def solve_decay(x, data):
    term = diffrax.ODETerm(lambda time, y, args: -y)
    controller = diffrax.PIDController(rtol=1e-4, atol=1e-4)
    solution = diffrax.diffeqsolve(
        term, diffrax.Bosh3(), 0, np.log(2), 0.1, x, stepsize_controller=controller
    )
    return standard_normal(2 * solution.ys[0] - data)


def multiply_sparse(x, data):
    matrix = sparse.BCOO((x, np.array([[0, 1], [1, 0]])), shape=(2, 2))
    return standard_normal(matrix @ jnp.ones(2) - data)


def update_reference(x, data):
    residual = jax.new_ref(-data)
    residual[...] += x
    return standard_normal(residual[...])


def close_over_data_in_jvp(x, data):
    logdensity = jax.custom_jvp(lambda x: standard_normal(x - data))
    logdensity.defjvps(lambda tangent, _, x: tangent @ (data - x))
    return logdensity(x)


# Each is the log density of N(data, 1).
MODELS = {
    "diffrax": solve_decay,
    "error_if": lambda x, data: standard_normal(
        eqx.error_if(x, jnp.abs(data + 0 * x).max() > 9, "too large") - data
    ),
    "sparse": multiply_sparse,
    "local reference": update_reference,
    "global reference": lambda x, data: standard_normal(x - MEAN_REFERENCE[...]),
    "custom_jvp closure": close_over_data_in_jvp,
}


@pytest.mark.parametrize("name", slow_except(MODELS, "custom_jvp closure"))
def test_the_default_kernel_samples_the_model_and_reuses_its_program(name, compilations):
    for seed in 0, 1:
        compilations.clear()
        result = jm.sample(MODELS[name], np.zeros(2), data=DATA, seed=seed)
        assert result.converged
        assert has_moments(result, DATA, 1)
    # Diffrax evaluates a few scalar operations eagerly in every trace.
    assert not {event["fun_name"] for event in compilations} - {
        "jit(convert_element_type)",
        "jit(bitwise_or)",
    }


@pytest.mark.slow
def test_a_custom_jvp_closes_over_data_and_another_gibbs_block():
    def logdensity(position, data):
        return standard_normal(position["b"]) + close_over_data_in_jvp(
            position["a"], data + position["b"] / 2
        )

    kernel = jm.Gibbs({"a": jm.HMC(), "b": jm.RandomWalk()})
    result = jm.sample(logdensity, {"a": np.zeros(2), "b": 0.0}, data=DATA, kernel=kernel, seed=0)
    assert has_moments(result, {"a": DATA, "b": 0}, {"a": np.sqrt(1.25), "b": 1})


@pytest.mark.slow
def test_error_if_raises_when_its_condition_is_true():
    with pytest.raises(Exception, match="too large"):
        walk(MODELS["error_if"], np.zeros(2), data=10 * DATA)


def call_host_density(x):
    return jax.pure_callback(lambda x: -((np.asarray(x) - 1e9) ** 2) / 2, x, x, vmap_method="expand_dims")


CALLBACK_MODELS = {
    "pure_callback": call_host_density,
    "in cond and jit": jax.jit(lambda x: lax.cond(x > 0, call_host_density, lambda x: -x * jnp.inf, x)),
}


@pytest.mark.parametrize("name", slow_except(CALLBACK_MODELS, "pure_callback"))
def test_a_callback_keeps_float64_values_exact(name, compilations):
    for _ in range(2):
        compilations.clear()
        result = walk(CALLBACK_MODELS[name], np.float64(1e9), dtype="float64")
        assert has_moments(result, 1e9, 1)  # adjacent float32 values differ by 64 here
    assert not compilations


@pytest.mark.slow
def test_an_io_callback_keeps_float64_values_exact():
    result = walk(init=np.float64(1), dtype="float64", num_chains=2, num_draws=4)
    with jax.enable_x64(True):
        np.testing.assert_array_equal(result.map(lambda x: io_callback(np.asarray, x, x)), result.draws)


def test_hmc_reports_that_a_float64_callback_has_no_gradient():
    with pytest.raises(TypeError, match="HMC needs the gradient"):
        jm.sample(call_host_density, np.float64(1e9), dtype="float64")


@pytest.mark.slow
def test_a_proposal_draws_normals_in_the_highest_mode():
    result = walk(kernel=jm.Metropolis(lambda key, x: x + 2 * jax.random.normal(key, mode="highest")))
    assert has_moments(result, 0, 1)


@pytest.mark.parametrize("axis_type", [AxisType.Explicit, AxisType.Auto])
@pytest.mark.slow
def test_an_ambient_mesh(axis_type):
    with jax.set_mesh(jax.make_mesh((min(2, jax.device_count()),), ("rows",), axis_types=(axis_type,))):
        mean = jnp.asarray(DATA)  # its type names the mesh
        shard = jax.reshard if axis_type == AxisType.Explicit else lax.with_sharding_constraint
        result = jm.sample(
            lambda x, data: standard_normal(shard(x - mean - data, jax.P("rows"))), mean, data=mean, seed=0
        )
        assert has_moments(result, 2 * DATA, 1)


@pytest.mark.parametrize("kernel", slow_except([None, jm.RandomWalk(), jm.Tempered()], None), ids=repr)
def test_strict_promotion_flags(kernel):
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        result = jm.sample(
            standard_normal, np.ones(2), constraints=jm.constraints.positive, kernel=kernel, seed=0
        )
        np.testing.assert_array_equal(result.map(jnp.negative), -result.draws)
    assert within_error(result.mean, np.sqrt(2 / np.pi), result.mcse)
