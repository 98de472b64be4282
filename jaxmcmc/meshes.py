"""Remove the user's mesh from a jaxpr. A run shards chains, so each chain's model runs on one device."""

from typing import Any

import jax

from jaxmcmc.jax_compat import CALL_BODIES, SHARDING_PRIMITIVES, Jaxpr, Literal, bind_primitive


def remove_shardings(value: Any) -> Any:
    """Retrace a jaxpr, or an equation's parameter, without shardings. Drops derivative rules."""
    if isinstance(value, tuple) and any(isinstance(item, Jaxpr) for item in value):
        return getattr(value, "_make", tuple)(map(remove_shardings, value))
    if isinstance(value, Jaxpr):
        inputs = (jax.ShapeDtypeStruct(a.shape, a.dtype, weak_type=a.weak_type) for a in value.in_avals)
        return jax.make_jaxpr(lambda *arrays: _evaluate_unsharded(value, arrays))(*inputs)
    return None if isinstance(value, jax.NamedSharding) else value


def unshard_array(array: Any) -> Any:
    """A host copy of an array whose type names a mesh. Other values are returned unchanged."""
    has_mesh = isinstance(array, jax.Array) and not jax.typeof(array).sharding.mesh.empty
    return jax.device_get(array) if has_mesh else array


def _evaluate_unsharded(jaxpr: Jaxpr, arrays: Any) -> list[Any]:
    consts = map(unshard_array, jaxpr.consts)
    environment = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *arrays], strict=True))

    def read_variables(variables: Any) -> list[Any]:
        return [v.val if isinstance(v, Literal) else environment[v] for v in variables]

    for equation in jaxpr.eqns:
        name, values = equation.primitive.name, read_variables(equation.invars)
        if name in CALL_BODIES:
            values = _evaluate_unsharded(equation.params[CALL_BODIES[name]], values)
        elif name not in SHARDING_PRIMITIVES:
            params = {key: remove_shardings(value) for key, value in equation.params.items()}
            values = bind_primitive(equation.primitive, params, *values)
        environment.update(zip(equation.outvars, values, strict=True))
    return read_variables(jaxpr.outvars)
