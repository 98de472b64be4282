"""The JAX APIs without a stability guarantee that tracing, batching, caching and the PRNG use.

None of them is patched. After a JAX upgrade, tests/test_jax_compat.py reports which assumption broke.
"""

import gc
import itertools
import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import cache
from typing import Any

import jax
import numpy as np
from jax._src import cache_key
from jax._src.config import trace_context as get_trace_context
from jax._src.dtypes import canonicalize_value
from jax._src.interpreters.partial_eval import trace_to_jaxpr
from jax._src.lib import xla_client
from jax._src.util import register_cache
from jax.core import ShapedArray, Tracer, eval_context, eval_jaxpr
from jax.experimental import serialize_executable
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Primitive, get_opaque_trace_state, jaxprs_in_params
from jax.extend.random import define_prng_impl
from jax.interpreters import batching, mlir

__all__ = [
    "Jaxpr",
    "JaxprEqn",
    "Literal",
    "ShapedArray",
    "Tracer",
    "define_prng_impl",
    "eval_jaxpr",
    "get_trace_context",
    "jaxprs_in_params",
    "register_cache",
    "set_xla_metadata",
]

# For each primitive with a custom derivative, the parameter that holds the rule.
DERIVATIVE_RULES = {"custom_jvp_call": "jvp_jaxpr_fun", "custom_vjp_call": "bwd"}
# For each primitive that only calls a jaxpr, the parameter that holds it.
CALL_BODIES = {"jit": "jaxpr", "custom_jvp_call": "call_jaxpr", "custom_vjp_call": "call_jaxpr"}
# JAX's own code that wraps users' functions: parts of source paths, and names of jitted functions.
WRAPPER_MODULES = ("custom_", "control_flow", "ad_checkpoint", "ufunc_api")
WRAPPER_FUNCTIONS = {"_piecewise"}
CONTROL_FLOW = {"scan", "while", "cond"}  # only `trace_to_jaxpr` caches their bodies
CALLBACKS = {"pure_callback", "io_callback"}
SHARDING_PRIMITIVES = {"sharding_constraint", "reshard"}
# What a lowering holds beside its StableHLO: what cannot be serialised, and how arguments and results map.
PROCESS_STATE = ("host_callbacks", "keepalive", "mut", "ordered_effects", "unordered_effects")
CALLING_CONVENTION = ("global_in_avals", "global_out_avals", "in_shardings", "out_shardings", "committed")
# In retraces. `trace_to_jaxpr` has the only unbounded cache that a retrace adds to.
TRACE_CACHE_CLEAR_INTERVAL = 64

_RETRACE_CONTEXT = jax.make_user_context()
_RETRACE_COUNTER = itertools.count(1)


def is_under_transformation() -> bool:
    """Whether the caller is being traced by `jit`, `vmap`, `grad` or another JAX transformation."""
    current_state = get_opaque_trace_state()
    with eval_context():
        return current_state != get_opaque_trace_state()


@contextmanager
def bypass_tracing_caches() -> Iterator[None]:
    """Retrace every jitted function and control flow body. Compiled `jit` functions stay cached."""
    retrace_count = next(_RETRACE_COUNTER)
    if retrace_count % TRACE_CACHE_CLEAR_INTERVAL == 0:
        trace_to_jaxpr.cache_clear()
    with _RETRACE_CONTEXT(retrace_count):
        yield


def count_body_cache_hits() -> int:
    """How often any thread has reused the trace of a function, such as a body of `CONTROL_FLOW`."""
    return int(trace_to_jaxpr.cache_info().hits)


@contextmanager
def use_default_promotion() -> Iterator[None]:
    """Use JAX's default dtype and rank promotion, which this package's own code assumes."""
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield


@contextmanager
def use_default_settings() -> Iterator[None]:
    """Use the default promotion and no ambient mesh."""
    with use_default_promotion(), _clear_mesh() if has_ambient_mesh() else nullcontext():
        yield


def _clear_mesh() -> AbstractContextManager[Any]:
    if is_under_transformation():
        return jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ()))
    return jax.set_mesh(None)


def has_ambient_mesh() -> bool:
    """Whether `jax.set_mesh` is in effect. The manual mesh inside a `shard_map` does not count."""
    mesh = jax.sharding.get_abstract_mesh()
    return not mesh.empty and not mesh.manual_axes


def evict_numpy_conversions() -> None:
    """Empty JAX's cache of converted NumPy arrays, which only deduplicates constants.

    The cache has no method for this. It removes an entry when that entry's weak reference calls back.
    """
    for reference in gc.get_referents(*_find_conversion_caches()):
        if isinstance(reference, weakref.ref) and reference.__callback__ is not None:
            reference.__callback__(reference)


@cache
def _find_conversion_caches() -> list[Any]:
    array = np.zeros(1)
    references = weakref.getweakrefs(converted := canonicalize_value(array))  # noqa: F841 (keeps the entry)
    return [owner for owner in gc.get_referrers(*references) if type(owner).__module__.startswith("jaxlib")]


def get_source_path(function: Any) -> str:
    """The file and line that define the Python function behind a jaxpr or a derivative rule."""
    return str(function.debug_info.func_src_info).partition(" at ")[2]


def get_callback_function(equation: JaxprEqn) -> Callable[..., Any]:
    """The Python function that an equation with a primitive in `CALLBACKS` calls."""
    return equation.params["callback"].callback_func


def iterate_equations(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    """All equations of `jaxpr`, including those of nested calls and loops."""
    for equation in jaxpr.eqns:
        yield equation
        for body in jaxprs_in_params(equation.params):
            yield from iterate_equations(body)


def bind_equation(equation: JaxprEqn, params: dict[str, Any], *arrays: Any) -> list[Any]:
    """Apply the primitive of `equation` to `arrays`, with `params` in place of its own parameters."""
    with equation.ctx.manager:
        return bind_primitive(equation.primitive, params, *arrays)


def bind_primitive(primitive: Primitive, params: dict[str, Any], *arrays: Any) -> list[Any]:
    outputs = primitive.bind(*arrays, **primitive.get_bind_params(params))
    return list(outputs) if primitive.multiple_results else [outputs]


def count_scan_operands(equation: JaxprEqn) -> tuple[int, int]:
    """The numbers of constants and of carried values of a scan."""
    # Only stacked values gain an axis. JAX's own record of which they are has a private type.
    body = equation.params["jaxpr"]
    unstacked_count, carry_count = (
        sum(outer.aval.ndim == inner.ndim for outer, inner in zip(*pair, strict=True))
        for pair in ((equation.invars, body.in_avals), (equation.outvars, body.out_avals))
    )
    return unstacked_count - carry_count, carry_count


@cache
def list_core_primitives() -> frozenset[Primitive]:
    """The primitives of JAX itself, without those of `jax.experimental` and of other libraries."""
    modules = [module for name, module in list(sys.modules.items()) if name.startswith("jax._src.")]
    values = (value for module in modules for value in list(vars(module).values()))
    return frozenset(value for value in values if issubclass(type(value), Primitive))


def define_primitive(
    name: str, function: Callable[..., Any], infer_type: Callable[..., Any], batching_rule: Callable[..., Any]
) -> Callable[..., jax.Array]:
    """Define a primitive with one result that lowers to `function`, and return its `bind`."""
    primitive = Primitive(name)
    primitive.def_impl(function)
    primitive.def_abstract_eval(infer_type)
    mlir.register_lowering(primitive, mlir.lower_fun(function, multiple_results=False))
    batching.primitive_batchers[primitive] = batching_rule
    return primitive.bind


def describe_program(lowered: Any) -> str | None:
    """All that determines the compiled program, apart from `jax.config`. None if it cannot be stored."""
    lowering = lowered._lowering
    devices, fields = lowering._device_list, lowering.compile_args
    if len(devices) > 1 or any(fields[name] for name in PROCESS_STATE):
        return None
    # It covers the StableHLO, the versions of jaxlib and the backend, XLA_FLAGS and the processor's features.
    key = cache_key.get(lowered.compiler_ir(), devices, xla_client.CompileOptions(), fields["backend"])
    arguments = sorted(fields["kept_var_idx"]), fields["all_args_info"].in_avals, len(lowering.const_args)
    convention = [fields[name] for name in CALLING_CONVENTION]
    return repr((key, devices, lowering._compiler_options_kvs, arguments, convention))


def serialize_program(compiled: Any) -> bytes:
    """Without the arrays that it closes over, which JAX passes as arguments."""
    return serialize_executable.serialize(_wrap_executable(compiled._executable, [], compiled))[0]


def load_program(serialized: bytes, lowered: Any) -> jax.stages.Compiled:
    """The result of `lowered.compile()`, from `serialize_program` of one with the same description."""
    lowering = lowered._lowering
    fields, devices = lowering.compile_args, list(lowering._device_list)
    loaded = serialize_executable.deserialize_and_load(
        serialized, lowered.in_tree, lowered.out_tree, fields["backend"], devices
    )
    executable = replace(  # an unpickled array type is not equal to the original
        loaded._executable._unloaded_executable,
        input_avals=fields["global_in_avals"],
        output_avals=fields["global_out_avals"],
        all_args_info=fields["all_args_info"],
    )
    return _wrap_executable(executable.load(), lowering.const_args, lowered)


def _wrap_executable(executable: Any, constants: list[Any], stage: Any) -> jax.stages.Compiled:
    return jax.stages.Compiled(executable, constants, stage.args_info, stage.out_tree)
