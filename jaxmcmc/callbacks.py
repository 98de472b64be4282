"""Keep the 64-bit operands and results of Python callbacks exact.

`jax.enable_x64` is thread-local, so on XLA's threads JAX rounds them to 32 bits. They are therefore
passed as pairs of uint32.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmcmc.jax_compat import CALLBACKS, Jaxpr, JaxprEqn, ShapedArray, bind_equation, iterate_equations

PACKED_DTYPES = {"float64", "int64", "uint64", "complex128"}


def pack_callbacks(value: Any) -> Any:
    """Rewrite the callbacks of a jaxpr, or of the jaxprs in an equation's parameter."""
    if isinstance(value, tuple) and any(isinstance(item, Jaxpr) for item in value):
        return getattr(value, "_make", tuple)(map(pack_callbacks, value))
    if isinstance(value, Jaxpr) and any(map(_needs_packing, iterate_equations(value))):
        return value.replace(eqns=list(map(_pack_equation, value.eqns)))
    return value


def _needs_packing(equation: JaxprEqn) -> bool:
    return equation.primitive.name in CALLBACKS and any(
        _is_packed(variable.aval) for variable in [*equation.invars, *equation.outvars]
    )


def _is_packed(aval: Any) -> bool:
    return aval.dtype.name in PACKED_DTYPES


def _pack_equation(equation: JaxprEqn) -> JaxprEqn:
    params = equation.params
    if not _needs_packing(equation):
        return equation.replace(params={name: pack_callbacks(value) for name, value in params.items()})
    input_avals, output_avals = [variable.aval for variable in equation.invars], params["result_avals"]

    def call_on_host(*packed: Any) -> list[np.ndarray]:
        with jax.enable_x64(True):
            outputs = params["callback"](*map(_unpack, packed, input_avals, strict=True))
            return [
                _pack(jnp.asarray(output), aval) for output, aval in zip(outputs, output_avals, strict=True)
            ]

    @jax.custom_jvp
    def call_packed(*arrays: jax.Array) -> list[jax.Array]:
        packed_outputs = (jax.eval_shape(partial(_pack, aval=aval), aval) for aval in output_avals)
        result_avals = tuple(ShapedArray(output.shape, output.dtype) for output in packed_outputs)
        packed_params = params | {"callback": call_on_host, "result_avals": result_avals}
        outputs = bind_equation(equation, packed_params, *map(_pack, arrays, input_avals, strict=True))
        return list(map(_unpack, outputs, output_avals, strict=True))

    # A bitcast has derivative 0. Differentiation must fail as it does for the original callback.
    call_packed.defjvp(partial(jax.jvp, partial(bind_equation, equation, params)))
    (call,) = jax.make_jaxpr(call_packed)(*input_avals).eqns
    return call.replace(invars=equation.invars, outvars=equation.outvars)


def _pack(array: jax.Array, aval: Any) -> Any:
    if array.dtype != aval.dtype:
        raise TypeError(
            f"A callback must return its declared dtype {aval.dtype}, but returned {array.dtype}."
        )
    return array[..., None].view(np.uint32) if _is_packed(aval) else array


def _unpack(array: jax.Array, aval: Any) -> jax.Array:
    return array.view(aval.dtype)[..., 0] if _is_packed(aval) else array
