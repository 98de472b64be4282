"""Rules for evaluating a density at many values of a discrete input. Variables that read it are dependent."""

from collections.abc import Callable, Container
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxmcmc.dependence import ELEMENTWISE
from jaxmcmc.jax_compat import CALL_BODIES, JaxprEqn, Literal, bind_equation
from jaxmcmc.staging import materialize
from jaxmcmc.trees import is_float

# Primitives whose derivative can be infinite where the density is zero.
SINGULAR = {"log", "log1p", "div", "pow", "sqrt", "rsqrt", "lgamma", "custom_jvp_call"}

type Rule = Callable[[JaxprEqn, list[Any]], list[Any]]


def evaluate_equations(jaxpr: Any, inputs: list[Any], apply_equation: Rule) -> list[Any]:
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], inputs, strict=True))

    def read_variable(variable: Any) -> Any:
        return variable.val if isinstance(variable, Literal) else values[variable]

    for equation in jaxpr.eqns:
        outputs = apply_equation(equation, list(map(read_variable, equation.invars)))
        values |= zip(equation.outvars, outputs, strict=True)
    return list(map(read_variable, jaxpr.outvars))


def inline_calls(names: Container[str], equation: JaxprEqn, operands: list[Any]) -> list[Any]:
    """A rule that inlines the calls in `names`."""
    if (name := equation.primitive.name) not in names:
        return bind_equation(equation, equation.params, *operands)
    body = equation.params[CALL_BODIES[name]]
    return evaluate_equations(body, [*body.consts, *operands], lambda *args: inline_calls(names, *args))


def guard_gradients(
    is_dependent: Callable[[Any], bool], equation: JaxprEqn, operands: list[Any]
) -> list[Any]:
    """A rule for a sum over values, to whose gradient an impossible value adds 0 times infinity."""
    if equation.primitive.name in SINGULAR:
        operands = [
            _discard_nan_gradient(operand) if is_dependent(variable) and is_float(variable.aval) else operand
            for operand, variable in zip(operands, equation.invars, strict=True)
        ]
    return bind_equation(equation, equation.params, *operands)


@jax.custom_vjp
def _discard_nan_gradient(x: jax.Array) -> jax.Array:
    return x


_discard_nan_gradient.defvjp(lambda x: (x, None), lambda _, dx: (jnp.where(jnp.isnan(dx), 0, dx),))


class Selection(NamedTuple):
    """`select_n(predicate, *cases)`, not yet computed. The cases are not dependent."""

    predicate: Any
    cases: tuple[Any, ...]


def defer_selections(is_dependent: Callable[[Any], bool], equation: Any, operands: list[Any]) -> list[Any]:
    """A rule that turns f(where(p, a, b)) into where(p, f(a), f(b)), so that f runs twice for all values.

    A change point's likelihood then costs one selection per value and row. Outputs need `force_selection`.
    """
    name, dependent = (
        equation.primitive.name,
        [x for x, v in zip(operands, equation.invars, strict=True) if is_dependent(v)],
    )
    is_switch = name == "select_n" and list(map(is_dependent, equation.invars)) == [True, False, False]
    if is_switch and not isinstance(operands[0], Selection):
        return [Selection(operands[0], tuple(operands[1:]))]
    predicates = {id(x.predicate) if isinstance(x, Selection) else None for x in dependent}
    shares_predicate = name in ELEMENTWISE and len(predicates) == 1 and None not in predicates
    if not shares_predicate or equation.outvars[0].aval.shape != jnp.shape(dependent[0].cases[0]):
        return bind_equation(equation, equation.params, *map(force_selection, operands))
    cases = (
        bind_equation(
            equation, equation.params, *(x.cases[index] if isinstance(x, Selection) else x for x in operands)
        )[0]
        for index in range(2)
    )
    return [Selection(dependent[0].predicate, tuple(cases))]


def force_selection(value: Any) -> Any:
    """XLA would otherwise fuse the cases into the loop over values."""
    return (
        lax.select_n(value.predicate, *map(materialize, value.cases))
        if isinstance(value, Selection)
        else value
    )
