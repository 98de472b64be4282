"""What `jax_compat` assumes of JAX. If one of these fails after an upgrade, JAX has changed that API."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jaxmcmc import jax_compat
from jaxmcmc.batching.interpreter import IRREGULAR_PRIMITIVES, LOOP_RULES

SCALAR = jax.ShapeDtypeStruct((), np.float32)


def return_input(x):
    return x


def get_equation(function):
    return jax.make_jaxpr(function)(SCALAR).eqns[0]


@pytest.mark.parametrize("transform", [jax.jit, jax.grad, jax.vmap])
def test_jax_trace_state_reveals_a_transformation(transform):
    flags = [jax_compat.is_under_transformation()]

    def record_flag(x):
        flags.append(jax_compat.is_under_transformation())
        return x.sum()

    transform(record_flag)(np.ones(2))
    assert flags == [False, True], "JAX changed get_opaque_trace_state or eval_context"


def test_jax_tracing_caches_are_keyed_on_a_user_context():
    calls = []
    function = jax.jit(calls.append)
    for _ in range(2):
        function.trace(SCALAR)
        with jax_compat.bypass_tracing_caches():
            function.trace(SCALAR)
    assert len(calls) == 3, "JAX changed how make_user_context affects its tracing caches"


def test_jax_tracing_cache_does_not_grow_with_retraces():
    for _ in range(2 * jax_compat.TRACE_CACHE_CLEAR_INTERVAL):
        with jax_compat.bypass_tracing_caches():
            jax.jit(return_input).trace(SCALAR)
    size = jax_compat.trace_to_jaxpr.cache_info().currsize
    assert 0 < size <= jax_compat.TRACE_CACHE_CLEAR_INTERVAL, "JAX changed the cache of trace_to_jaxpr"


def test_jax_conversion_cache_can_be_emptied():
    array = np.zeros(2)
    jaxprs = [jax.make_jaxpr(lambda x: x + array)(SCALAR)]
    array += 1
    jaxprs.append(jax.make_jaxpr(lambda x: x + array)(SCALAR))
    jax_compat.evict_numpy_conversions()
    jaxprs.append(jax.make_jaxpr(lambda x: x + array)(SCALAR))
    _, cached, evicted = (jaxpr.consts[0][0] for jaxpr in jaxprs)
    assert cached == 0, "JAX no longer caches stale NumPy conversions: delete jaxmcmc/constants.py"
    assert evicted == 1, "JAX changed its cache of NumPy conversions: update evict_numpy_conversions"


def test_jax_names_its_call_primitives_and_their_parameters_as_expected():
    with_jvp, with_vjp = jax.custom_jvp(return_input), jax.custom_vjp(return_input)
    with_jvp.defjvps(lambda tangent, *_: tangent)
    with_vjp.defvjp(lambda x: (x, None), lambda _, cotangent: (cotangent,))
    equations = {e.primitive.name: e for e in map(get_equation, [jax.jit(lambda x: -x), with_jvp, with_vjp])}
    assert equations.keys() == jax_compat.CALL_BODIES.keys(), "JAX renamed a call primitive"
    for name, parameter in jax_compat.CALL_BODIES.items():
        path = jax_compat.get_source_path(equations[name].params[parameter])
        assert path.startswith(__file__), f"JAX changed the debug_info of {name}"
    for name, parameter in jax_compat.DERIVATIVE_RULES.items():
        assert hasattr(equations[name].params.get(parameter), "debug_info"), f"JAX changed the rule of {name}"


def test_jax_names_its_other_primitives_as_expected():
    def use_primitives(x):
        lax.scan(lambda carry, _: (-carry, None), x, length=2)
        lax.while_loop(lambda y: y < 1, jnp.exp, x)
        jax.pure_callback(return_input, SCALAR, x)
        jax.experimental.io_callback(return_input, SCALAR, x)
        jax.custom_batching.sequential_vmap(jnp.sin)(x)
        jax.new_ref(x), jax.empty_ref(jax.typeof(x))

    equations = list(jax_compat.iterate_equations(jax.make_jaxpr(use_primitives)(SCALAR)))
    expected = LOOP_RULES.keys() | jax_compat.CALLBACKS | IRREGULAR_PRIMITIVES
    assert not expected - {e.primitive.name for e in equations}, "JAX renamed these primitives"
    assert {e.primitive for e in equations} <= jax_compat.list_core_primitives(), "JAX moved a primitive"
    callbacks = {jax_compat.get_callback_function(e) for e in equations if "callback" in e.params}
    assert callbacks == {return_input}, "JAX changed the parameters of its callbacks"


def test_jax_names_its_sharding_primitives_as_expected():
    axis_types = jax.sharding.AxisType.Explicit, jax.sharding.AxisType.Auto
    with jax.set_mesh(jax.make_mesh((1, 1), ("explicit", "auto"), axis_types)):
        jaxpr = jax.make_jaxpr(
            lambda x: (jax.reshard(x, jax.P("explicit")), lax.with_sharding_constraint(x, jax.P("auto")))
        )(np.ones(2))
        with jax_compat.use_default_settings():
            assert not jax_compat.has_ambient_mesh(), "JAX changed set_mesh(None)"
    assert {e.primitive.name for e in jaxpr.eqns} == jax_compat.SHARDING_PRIMITIVES, "JAX renamed a primitive"


def test_jax_orders_scan_operands_as_constants_carry_and_stacked_values():
    def scan_rows(scale, first, second, rows):
        return lax.scan(lambda carry, row: ((carry[1] * scale, carry[0] + row), row), (first, second), rows)

    (equation,) = jax.make_jaxpr(scan_rows)(SCALAR, SCALAR, SCALAR, np.ones(3, np.float32)).eqns
    assert jax_compat.count_scan_operands(equation) == (1, 2), "JAX changed the operands of scan"


def test_jax_can_bind_an_equation_with_new_parameters():
    (result,) = jax_compat.bind_equation(get_equation(lambda x: x**2), {"y": 3}, np.float32(2))
    assert result == 8, "JAX changed Primitive.bind or JaxprEqn.ctx"
