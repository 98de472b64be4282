"""Compiled programs are reused for an unchanged model, and never for a changed one."""

import gc
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental.ode import odeint
from jax.extend.backend import get_backend

import jaxmcmc as jm
from jaxmcmc.jax_compat import TRACE_CACHE_CLEAR_INTERVAL
from jaxmcmc.models import football
from jaxmcmc.program_cache import MAX_CACHED_MODELS
from jaxmcmc.testing import within_error
from jaxmcmc.tracing import trace
from tests.support import assert_same, slow_except, standard_normal, walk

CENTER = 0.0


def test_new_data_seeds_scales_and_lengths_compile_nothing(compilations):
    def fit_mean(y, **options):
        return walk(
            lambda mu, data: standard_normal(data["y"] - mu), data={"y": y}, **{"scale": 0.5, **options}
        )

    rng = np.random.default_rng(0)
    fit_mean(rng.normal(size=23))
    assert compilations  # confirms that the fixture records compilations
    compilations.clear()
    changes = (
        {"seed": 9},
        {"scale": 1},
        {"num_draws": 70_001, "thin": 3},
        {"num_warmup": None, "num_draws": None},
    )
    for shift, options in enumerate(changes):
        y = rng.normal(shift, size=23)
        result = fit_mean(y, **options)
        assert within_error(result.mean, y.mean(), result.mcse)
    assert not compilations


@pytest.mark.slow
def test_the_football_model_compiles_once(compilations):
    matches, sizes = football.premier_league_2013_14(), {"num_chains": 64, "num_warmup": 100, "num_draws": 5}
    football.sample(matches, kernel=jm.RandomWalk(0.1), **sizes)
    compilations.clear()
    football.sample(matches, kernel=jm.RandomWalk(0.05), thin=3, keep_warmup=True, **sizes)
    assert not compilations


def test_an_array_in_a_closure_is_an_argument_and_not_part_of_the_program(compilations):
    for shift in 0, 1:
        compilations.clear()
        y = np.full(1000, float(shift))
        result = walk(lambda mu, y=y: standard_normal(y - mu), scale=0.1, num_warmup=200)
        assert within_error(result.mean, shift, result.mcse)
    assert not compilations


def evaluate_in_scan(x):
    return jax.lax.scan(lambda total, _: (total + standard_normal(x - CENTER), None), 0.0, length=1)[0]


@pytest.mark.parametrize(
    "logdensity",
    [lambda x: standard_normal(x - CENTER), pytest.param(evaluate_in_scan, marks=pytest.mark.slow)],
)
@pytest.mark.parametrize("convert", [float, lambda x: np.full(1, x), lambda x: jnp.full(1, x)])
def test_a_rebound_global_is_read_again(logdensity, convert, monkeypatch):
    for center in 2.0, -3.0:
        monkeypatch.setitem(globals(), "CENTER", convert(center))
        result = walk(logdensity)
        assert within_error(result.mean, center, result.mcse)


def subtract_center(x, *_):
    return x - jnp.sum(CENTER)


def scan_step(x, _):
    return subtract_center(x), None


def loop_step(_, x):
    return subtract_center(x)


def while_step(carry):
    return carry[0] + 1, subtract_center(carry[1])


def compute_velocity(x, time):
    return jnp.zeros_like(x) - jnp.sum(CENTER)


jitted_subtract_center = jax.jit(subtract_center)

# JAX caches the trace of each of these module-level bodies. All compute x - CENTER.
CACHED_BODIES = {
    "scan": lambda x: lax.scan(scan_step, x, length=1)[0],
    "fori_loop": lambda x: lax.fori_loop(0, 1, loop_step, x),
    "while_loop": lambda x: lax.while_loop(lambda carry: carry[0] < 1, while_step, (0, x))[1],
    "cond": lambda x: lax.cond(x > 0, subtract_center, subtract_center, x),
    "switch": lambda x: lax.switch(x.astype(int), [subtract_center] * 3, x),
    "checkpoint": jax.checkpoint(subtract_center),
    "odeint": lambda x: odeint(compute_velocity, x, jnp.arange(2.0))[1],
    "jit": jitted_subtract_center,
    "map": lambda x: lax.map(jitted_subtract_center, x[None])[0],
    "vmap of scan": lambda x: jax.vmap(CACHED_BODIES["scan"])(x[None])[0],
    "jvp of scan": lambda x: jax.jvp(CACHED_BODIES["scan"], (x,), (x,))[0],
    "jit in a local body": lambda x: lax.scan(lambda x, _: (jitted_subtract_center(x), None), x, length=1)[0],
    "scan in a local body": lambda x: lax.map(lambda x: CACHED_BODIES["scan"](x), x[None])[0],
    "piecewise": lambda x: jnp.piecewise(x, [x > 0], [subtract_center, subtract_center]),
}


@pytest.mark.parametrize("name", CACHED_BODIES)
def test_a_module_level_body_reads_a_rebound_or_mutated_global(name, monkeypatch):
    x, array = jnp.float32(1), np.zeros(2)
    for center in 0.0, 5.0, array, array:
        array += 1
        monkeypatch.setitem(globals(), "CENTER", center)
        traced = trace(CACHED_BODIES[name], x)
        assert traced(x) == pytest.approx(1 - np.sum(center), abs=1e-4)
        assert traced.program == trace(CACHED_BODIES[name], x).program


@pytest.mark.parametrize(
    "name", slow_except([name for name in CACHED_BODIES if name != "while_loop"], "scan")
)
def test_hmc_follows_a_global_in_a_module_level_body(name, monkeypatch, compilations):
    for center in 0.0, 5.0, 5.0:
        compilations.clear()
        monkeypatch.setitem(globals(), "CENTER", center)
        result = jm.sample(lambda x: standard_normal(CACHED_BODIES[name](x)), 0.0, seed=0)
        assert within_error(result.mean, center, result.mcse)
    assert not compilations


def test_a_model_of_library_functions_is_traced_once():
    calls = []

    def logdensity(x):
        calls.append(x)
        return jnp.diag(jnp.outer(x, x)) @ jax.nn.softplus(x) + jnp.interp(x[0], jnp.arange(2.0), x)

    trace(logdensity, np.zeros(2))
    assert len(calls) == 1


def test_a_model_with_local_bodies_is_traced_once():
    calls = []

    def logdensity(x):
        calls.append(x)
        x = lax.scan(lambda total, y: (total + jax.nn.softplus(y), None), x, jnp.arange(3.0))[0]
        x = lax.fori_loop(0, 2, lambda index, total: index * total, x)
        return lax.cond(x > 0, lambda x: x - CENTER, lambda x: -x, x) + lax.map(jnp.sin, x[None])[0]

    for call_count in 1, 2:
        trace(logdensity, np.float32(0))
        assert len(calls) == call_count


def test_the_users_jit_cache_is_kept(compilations):
    x = jnp.float32(1)
    jitted_subtract_center(x)
    for _ in range(TRACE_CACHE_CLEAR_INTERVAL):
        trace(jitted_subtract_center, x)
    compilations.clear()
    jitted_subtract_center(x)
    assert not compilations


@jax.custom_gradient
def apply_custom_gradient(x):
    return standard_normal(x), lambda cotangent: -cotangent * subtract_center(x)


apply_custom_vjp, apply_custom_jvp = jax.custom_vjp(standard_normal), jax.custom_jvp(standard_normal)
apply_custom_vjp.defvjp(lambda x: (standard_normal(x), x), lambda x, g: (-g * jitted_subtract_center(x),))
apply_custom_jvp.defjvps(lambda tangent, _, x: -tangent * subtract_center(x))
CUSTOM_DERIVATIVES = {
    "custom_gradient": apply_custom_gradient,
    "custom_vjp": apply_custom_vjp,
    "custom_jvp": apply_custom_jvp,
    "custom_jvp in jit": jax.jit(apply_custom_jvp),
}


@pytest.mark.parametrize("name", slow_except(CUSTOM_DERIVATIVES, "custom_gradient"))
def test_a_corrected_derivative_rule_takes_effect(name, monkeypatch, compilations):
    results = []
    for gradient_error in 30.0, 0.0, 0.0:
        compilations.clear()
        monkeypatch.setitem(globals(), "CENTER", gradient_error)
        results.append(jm.sample(CUSTOM_DERIVATIVES[name], 0.0, seed=0, num_warmup=100, num_draws=100))
    assert not compilations
    assert [result.converged for result in results] == [False, True, True]


@pytest.mark.parametrize("mmap_mode", slow_except([None, "r"], "r"))
def test_each_precision_reads_the_original_array(mmap_mode, tmp_path):
    np.save(tmp_path / "y.npy", 1e8 + np.array([0.5, 1.5]))
    y = np.load(tmp_path / "y.npy", mmap_mode=mmap_mode)
    logdensity = jax.jit(lambda x: standard_normal(y - x))
    logdensity(0.0)  # JAX now holds a float32 copy of y
    result = walk(logdensity, np.float64(1e8))
    assert result.dtype == "float64"
    assert within_error(result.mean, 1e8 + 1, result.mcse)


def test_the_program_cache_is_bounded():
    result, counts = walk(), []
    for length in range(1, 2 * MAX_CACHED_MODELS + 1):
        result.map(lambda x, y: x * y.sum(), data=np.ones(length))
        if length % MAX_CACHED_MODELS == 0:
            counts.append(count_executables())
    assert counts[1] <= counts[0]


@pytest.mark.slow
def test_data_of_many_lengths_leave_a_bounded_number_of_programs():
    counts = []
    for length in range(1, 41):
        jm.sample(lambda x, y: standard_normal(y - x), 0.0, data=np.linspace(0, 1, length), seed=0)
        if length % 20 == 0:
            counts.append(count_executables())
    assert counts[1] <= counts[0] + 20  # the float64 check keeps one small program per length


def count_executables():
    gc.collect()
    return len(get_backend().live_executables())


def test_the_cost_of_a_while_loop_exceeds_that_of_its_body():
    loop = partial(lax.while_loop, lambda x: x[0] < 1, jnp.exp)
    loop_cost, body_cost = (trace(function, np.zeros(100)).program.cost for function in (loop, jnp.exp))
    assert loop_cost.work > 10 * body_cost.work
    assert loop_cost.loops > 10


def test_map_noise_is_independent_of_a_run_with_the_same_seed():
    def draw_normal(key, x):
        return jax.random.normal(key)

    options = {"kernel": jm.Exact(draw_normal), "num_chains": 1, "num_warmup": 0, "num_draws": 2000}
    result = jm.sample(None, 0.0, seed=0, **options)
    noise = result.map(draw_normal, seed=0)
    assert abs(np.corrcoef(noise[0], result.draws[0])[0, 1]) < 4 / np.sqrt(2000)


def test_an_array_changed_in_place_is_read_again():
    center = np.zeros(1)
    logdensity = lambda x: standard_normal(x - center)  # noqa: E731
    for center[0] in 2.0, -3.0:
        result = walk(logdensity)
        assert within_error(result.mean, center, result.mcse)


def test_proposals_keep_and_map_are_read_again():
    setting = {}
    kernel, keep = jm.Metropolis(lambda key, x: x + setting["step"]), lambda x: setting["step"] * x
    for setting["step"] in 1, 2:
        result = walk(lambda x: 0.0, 0, kernel=kernel, keep=keep, num_warmup=0, num_draws=1)
        assert_same(result.map(keep), np.full((64, 1), setting["step"] ** 3, np.int32))


def test_a_first_call_compiles_its_steps_once(compilations):
    walk(lambda x: -((x - 0.123) ** 4))
    assert [event["fun_name"] for event in compilations].count("jit(advance_tile)") == 1
