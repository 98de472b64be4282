"""Hashable summaries of jaxprs. Jaxprs with equal fingerprints can share a compiled program."""

import inspect
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any

import jax
import numpy as np

from jaxmcmc.jax_compat import CALLBACKS, DERIVATIVE_RULES, Jaxpr, Literal, Tracer, get_callback_function


@dataclass(frozen=True)
class FunctionKey:
    """Compares Python functions. Checkpoints hash its repr, which must be the same in every process."""

    name: str
    identity: Hashable = field(repr=False)
    function: Any = field(compare=False, repr=False)  # keeps the ids in `identity` valid


def fingerprint_jaxpr(jaxpr: Jaxpr) -> Hashable:
    """Covers the equations and the types of the inputs, but not the values of `jaxpr.consts`."""
    indices: dict[Any, int] = {}

    def identify_variable(variable: Any) -> Hashable:
        if isinstance(variable, Literal):
            return variable.aval, _fingerprint_value(np.asarray(variable.val))
        return variable.aval, indices.setdefault(variable, len(indices))

    rows: list[Hashable] = [tuple(map(identify_variable, [*jaxpr.constvars, *jaxpr.invars]))]
    for equation in jaxpr.eqns:
        params = equation.params
        if equation.primitive.name in DERIVATIVE_RULES:
            params = {"call_jaxpr": params["call_jaxpr"]}  # the rules are new objects in every trace
        elif equation.primitive.name in CALLBACKS:
            params = params | {"callback": (get_callback_function(equation), params["callback"].in_tree)}
        variables = map(identify_variable, [*equation.invars, *equation.outvars])
        rows.append((equation.primitive, _fingerprint_value(sorted(params.items())), *variables))
    return (*rows, tuple(map(identify_variable, jaxpr.outvars)))


def _fingerprint_value(value: Any) -> Hashable:
    if isinstance(value, Jaxpr):
        return fingerprint_jaxpr(value), _fingerprint_value(value.consts)
    if isinstance(value, tuple | list):
        return tuple(map(_fingerprint_value, value))
    if isinstance(value, FunctionType):
        return FunctionKey(value.__qualname__, _identify_function(value), value)
    if isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
        return _fingerprint_value(jax.random.key_data(value))
    if hasattr(value, "__array__") and not isinstance(value, type | Tracer):
        array = np.asarray(value)
        return array.dtype, array.shape, array.tobytes()
    # An unhashable value counts as changed: a needless compilation is better than a stale program.
    return (type(value), value) if isinstance(value, Hashable) else object()


def _identify_function(function: Callable[..., Any]) -> Hashable:
    """Every trace creates new function objects. Those with the same code and variables are equivalent."""
    if function.__module__ == "equinox._errors":  # new closures, which only raise these messages
        return function.__code__, repr(inspect.getclosurevars(function).nonlocals.get("msgs"))
    defaults = *(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()
    return function.__code__, *map(id, (function.__globals__, *(function.__closure__ or ()), *defaults))
