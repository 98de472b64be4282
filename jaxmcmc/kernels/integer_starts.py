"""Distinguish a continuous variable with an integer initial value from a discrete variable."""

from typing import Any

import jax

from jaxmcmc.jax_compat import Literal, jaxprs_in_params
from jaxmcmc.target import Target
from jaxmcmc.trees import PyTree, Shape, convert_to_floats, describe_one_chain, is_float

COPY_PRIMITIVES = {
    "broadcast_in_dim",
    "concatenate",
    "convert_element_type",
    "copy",
    "dynamic_slice",
    "gather",
}
COPY_PRIMITIVES |= {"reshape", "rev", "slice", "split", "squeeze", "transpose", "unstack"}
ROUNDING_PRIMITIVES = {"ceil", "floor", "round"}


def convert_to_continuous(target: Target, position: PyTree, chains: Shape, kernel: str) -> PyTree:
    """The start as floats. An entry is rejected if its type, support or use shows it to be discrete."""
    leaves, structure = jax.tree.flatten(describe_one_chain(position, chains))
    for index, (leaf, support) in enumerate(zip(leaves, jax.tree.leaves(target.supports), strict=True)):
        if (
            leaf.dtype == bool
            or support.is_discrete
            or (not is_float(leaf) and _is_used_as_integer(target, leaves, structure, index))
        ):
            raise ValueError(
                f"{kernel} moves real numbers, but {support.name} is an integer or a boolean, and is "
                "used as one. Marginalise it, or give it a block of its own, such as "
                f"jm.Gibbs({{{support.name!r}: jm.Enumerate(values), ...}}). "
                "If it is continuous, start it from floats."
            )
    return convert_to_floats(position)


def _is_used_as_integer(target: Target, leaves: list[Any], structure: Any, index: int) -> bool:
    """Whether the density indexes with this leaf, rounds it, or compares it for equality."""

    def trace_jaxpr(leaves: list[Any]) -> Any:
        return target.without_supports().trace(structure.unflatten(leaves)).program.jaxpr

    as_float = jax.ShapeDtypeStruct(leaves[index].shape, jax.dtypes.canonicalize_dtype(float))
    try:
        jaxpr = trace_jaxpr([*leaves[:index], as_float, *leaves[index + 1 :]])
    except TypeError, ValueError, IndexError:
        try:
            trace_jaxpr(leaves)
        except TypeError, ValueError, IndexError:
            return False  # the error has another cause, which building the kernel reports
        return True
    leaf = jaxpr.invars[index - len(leaves)]
    is_rounded = _flows_to(jaxpr, {leaf}, ROUNDING_PRIMITIVES, COPY_PRIMITIVES | {"add", "sub"})
    return is_rounded or _flows_to(jaxpr, {leaf}, {"eq", "ne"}, COPY_PRIMITIVES)


def _flows_to(jaxpr: Any, copies: set[Any], sinks: set[str], through: set[str]) -> bool:
    """Whether `copies` flow through the primitives in `through` to one of `sinks`, or to an integer cast."""
    for equation in jaxpr.eqns:
        name = equation.primitive.name
        is_copy = [not isinstance(variable, Literal) and variable in copies for variable in equation.invars]
        if not any(is_copy):
            continue
        if name in sinks and is_copy != [True, True]:  # x != x only looks for NaN
            return True
        if name in through:
            if not is_float(equation.outvars[0].aval):
                return True
            copies.update(equation.outvars)
        for body in jaxprs_in_params(equation.params):
            if len(body.invars) == len(is_copy):
                inner_copies = {variable for variable, flag in zip(body.invars, is_copy, strict=True) if flag}
                if _flows_to(body, inner_copies, sinks, through):
                    return True
                pairs = zip(equation.outvars, body.outvars, strict=False)
                copies.update(
                    outer
                    for outer, inner in pairs
                    if not isinstance(inner, Literal) and inner in inner_copies
                )
    return False
