"""Evaluate a jaxpr equation by equation, including the bodies of its calls and loops."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxmcmc import jax_compat
from jaxmcmc.batching import loops, operations
from jaxmcmc.batching.values import Value
from jaxmcmc.jax_compat import CALL_BODIES, Jaxpr, JaxprEqn, Literal
from jaxmcmc.staging import FUSION_BARRIER_NAME, materialize

LOOP_RULES = {"scan": loops.batch_scan, "while": loops.batch_while}
# An output of these is not batched exactly when an input is, as the interpreter assumes.
IRREGULAR_PRIMITIVES = {"new_ref", "empty_ref", "custom_vmap_call"}


def evaluate_program(jaxpr: Jaxpr, inputs: Sequence[Value], num_chains: int) -> list[Value]:
    """Evaluate `jaxpr` on its constants followed by its arguments.

    Batching drops custom derivative rules, so differentiate first.
    """
    if not num_chains or not requires_vmap(jaxpr):
        return _evaluate_jaxpr(jaxpr, inputs, num_chains)

    def evaluate_one_chain(*arrays: Any) -> list[Any]:
        return [value.array for value in _evaluate_jaxpr(jaxpr, [Value(a, False) for a in arrays], 0)]

    arrays = [jnp.moveaxis(value.array, -1, 0) if value.is_batched else value.array for value in inputs]
    in_axes = [0 if value.is_batched else None for value in inputs]
    return [Value(array, True) for array in jax.vmap(evaluate_one_chain, in_axes, out_axes=-1)(*arrays)]


def requires_vmap(jaxpr: Jaxpr) -> bool:
    """Whether `jaxpr` must be batched by a single `jax.vmap`.

    Other libraries' batching rules may rely on it: Equinox's `unvmap_any` must stay unbatched, and
    `jax.experimental.sparse` needs the batch axis first.
    """
    primitives = {equation.primitive for equation in jax_compat.iterate_equations(jaxpr)}
    is_irregular = any(primitive.name in IRREGULAR_PRIMITIVES for primitive in primitives)
    return is_irregular or not primitives <= jax_compat.list_core_primitives()


def _evaluate_jaxpr(jaxpr: Jaxpr, inputs: Sequence[Value], num_chains: int) -> list[Value]:
    environment = dict(zip([*jaxpr.constvars, *jaxpr.invars], inputs, strict=True))

    def read_variable(variable: Any) -> Value:
        return Value(variable.val, False) if isinstance(variable, Literal) else environment[variable]

    for equation in jaxpr.eqns:
        outputs = _evaluate_equation(equation, list(map(read_variable, equation.invars)), num_chains)
        environment.update(zip(equation.outvars, outputs, strict=True))
    return list(map(read_variable, jaxpr.outvars))


def _evaluate_equation(equation: JaxprEqn, inputs: list[Value], num_chains: int) -> list[Value]:
    name, params = equation.primitive.name, equation.params
    arrays = [value.array for value in inputs]
    if not any(value.is_batched for value in inputs):
        return [Value(array, False) for array in jax_compat.bind_equation(equation, params, *arrays)]
    if name == "jit" and params["name"] == FUSION_BARRIER_NAME:
        return [Value(materialize(arrays[0]), True)]
    if name in CALL_BODIES:
        return _evaluate_body(params[CALL_BODIES[name]], inputs, num_chains)
    if name in LOOP_RULES and not equation.effects:
        return LOOP_RULES[name](equation, inputs, num_chains, _evaluate_body)
    is_gathered = name == "gather" or any(value.is_gathered for value in inputs)
    outputs = operations.batch_equation(equation, inputs, num_chains)
    return [Value(array, True, is_gathered) for array in outputs]


def _evaluate_body(body: Jaxpr, inputs: Sequence[Value], num_chains: int) -> list[Value]:
    return _evaluate_jaxpr(body, [*(Value(const, False) for const in body.consts), *inputs], num_chains)
