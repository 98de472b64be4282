"""Estimate the cost of a jaxpr for one chain. The layout of chains on devices depends on it."""

import math
import os
from typing import Any, NamedTuple

from jaxmcmc.jax_compat import Jaxpr, JaxprEqn, Literal, get_source_path, jaxprs_in_params

FACTORIZATIONS = {"cholesky", "eigh", "lu", "qr", "svd", "triangular_solve"}
FACTORIZATION_OVERHEAD = 2**12  # array elements; each chain needs a library call of its own
PRODUCT_TERMS_PER_ELEMENT = 8  # multiply-adds of a matrix product that cost as much as one array element
# Iterations. The count is unknown before the loop runs; this is the order of an adaptive ODE solver's.
WHILE_ITERATION_COUNT = 16
PACKAGE_DIRECTORY = os.path.dirname(__file__) + os.sep


class Cost(NamedTuple):
    """A rough cost for one chain."""

    work: int  # array elements computed
    width: int  # elements of the largest array
    loops: int = 0  # loop iterations, each with a fixed cost that does not depend on the number of chains
    products: int = 0  # the part of `work` that is in matrix products


def estimate_cost(jaxpr: Jaxpr, batched: set[Any]) -> Cost:
    """The cost of the equations that depend on the `batched` variables. Their outputs are added to it."""
    work, width, loops, products = 0, 1, 0, 0
    for equation in jaxpr.eqns:
        if not any(not isinstance(v, Literal) and v in batched for v in equation.invars):
            continue
        batched.update(equation.outvars)
        name = equation.primitive.name
        input_avals: list[Any] = [variable.aval for variable in equation.invars]
        size = max((getattr(variable.aval, "size", 1) for variable in equation.outvars), default=1)
        width = max(width, size)
        if name.startswith("scatter"):  # updates in place
            size = input_avals[-1].size
        work += size
        if name == "dot_general":
            (contracted_axes, _), _ = equation.params["dimension_numbers"]
            term_count = size * math.prod(input_avals[0].shape[axis] for axis in contracted_axes)
            work += term_count // PRODUCT_TERMS_PER_ELEMENT
            products += term_count // PRODUCT_TERMS_PER_ELEMENT
        if name in FACTORIZATIONS:
            work += FACTORIZATION_OVERHEAD + size * input_avals[0].shape[-1]
        iteration_count = _estimate_iteration_count(equation)
        loops += iteration_count or 0
        for body in jaxprs_in_params(equation.params):
            inner, calls = (
                estimate_cost(body, set(body.invars)),
                1 if iteration_count is None else iteration_count,
            )
            work, width = work + inner.work * calls, max(width, inner.width)
            loops, products = loops + inner.loops * calls, products + inner.products * calls
    return Cost(work, width, loops, products)


def _estimate_iteration_count(equation: JaxprEqn) -> int | None:
    """None if the bodies of `equation` count as one call."""
    if equation.primitive.name != "while":
        return equation.params.get("length")
    # This package's loops are rejection samplers whose first attempt nearly always succeeds.
    is_internal = get_source_path(equation.params["body_jaxpr"]).startswith(PACKAGE_DIRECTORY)
    return None if is_internal else WHILE_ITERATION_COUNT
