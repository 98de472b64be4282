"""Which elements of an input vector each element of a jaxpr's variables may depend on.

The analysis is static and conservative: an operation without a rule makes all of its outputs depend on all of
its inputs. The jaxpr must have no effects. As in `partial_evaluation`, arrays have a leading axis over the
iterations of the enclosing scans, of length 1 if it is the same in all.
"""

import itertools
import math
from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

import jax
import numpy as np

from jaxmcmc.jax_compat import Literal, count_scan_operands
from jaxmcmc.partial_evaluation import CALLS, MAX_ELEMENTS, Scope
from jaxmcmc.trees import Shape

# A boolean `scipy.sparse.csr_array` (array element, input element), None for no input element, or `ALL`.
type Dependence = Any
ALL = "all"

MAX_ROW_DEPENDENCES = 32  # input elements per array element, on average; it keeps the analysis linear
MAX_CARRY_LAG = 4  # iterations for which a scan's carry is followed; a longer memory counts as `ALL`

ELEMENTWISE = {
    *("add", "add_any", "sub", "mul", "div", "rem", "neg", "abs", "sign", "max", "min", "clamp", "select_n"),
    *("eq", "ne", "lt", "le", "gt", "ge", "and", "or", "xor", "not", "is_finite", "floor", "ceil", "round"),
    *("pow", "integer_pow", "square", "one_minus_square", "sqrt", "rsqrt", "cbrt", "fma", "nextafter"),
    *("exp", "exp2", "expm1", "log", "log2", "log1p", "logistic", "erf", "erfc", "erf_inv", "zeta"),
    *(
        "sin",
        "cos",
        "tan",
        "asin",
        "acos",
        "atan",
        "atan2",
        "sinh",
        "cosh",
        "tanh",
        "asinh",
        "acosh",
        "atanh",
    ),
    *("lgamma", "digamma", "polygamma", "igamma", "igammac", "regularized_incomplete_beta"),
    *("bessel_i0e", "bessel_i1e", "shift_left", "shift_right_arithmetic", "shift_right_logical"),
    *("convert_element_type", "copy", "stop_gradient", "stage"),
}
REDUCTIONS = {"argmax", "argmin", *(f"reduce_{x}" for x in ("sum", "prod", "max", "min", "and", "or", "xor"))}
CUMULATIVE = {"cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp"}
SCATTERS = {"scatter", "scatter-add", "scatter-sub", "scatter-mul", "scatter-min", "scatter-max"}
# Primitives that only copy elements, with the number of operands that precede their indices, if any.
COPIES = {"gather": 1, "dynamic_slice": 1, "dynamic_update_slice": 2} | dict.fromkeys(
    ("slice", "concatenate", "stack", "unstack", "split", "pad", "rev", "tile")
)


def find_dependences(scope: Scope, inputs: Sequence[Dependence], count: int = 1) -> dict[Any, Dependence]:
    """For each variable of `scope.jaxpr`, given those of its arguments over `count` iterations."""
    found = dict(zip(scope.jaxpr.invars, inputs, strict=True))
    for equation in scope.jaxpr.eqns:
        operands = [get_dependence(found, variable) for variable in equation.invars]
        if any(operand is not None for operand in operands):
            found |= zip(equation.outvars, _apply_rule(scope, equation, operands, count), strict=True)
    return found


def get_dependence(found: dict[Any, Dependence], variable: Any) -> Dependence:
    return None if isinstance(variable, Literal) else found.get(variable)


def build_incidence(rows: Any, columns: Any, shape: Shape) -> Any:
    from scipy.sparse import csr_array

    return csr_array((np.ones(len(rows), bool), (rows, columns)), shape)


def _apply_rule(scope: Scope, equation: Any, operands: list[Dependence], count: int) -> list[Dependence]:
    name = equation.primitive.name
    if name in ("squeeze", "reshape") and (name == "squeeze" or equation.params["dimensions"] is None):
        return operands[:1]
    if (name in CALLS or name == "scan") and (children := scope.get_children(equation)):
        if name == "scan":
            return _follow_scan(children[0], equation, operands, count)
        found = find_dependences(children[0], operands, count)
        return [get_dependence(found, variable) for variable in children[0].jaxpr.outvars]
    if any(operand is ALL for operand in operands):
        return [ALL] * len(equation.outvars)
    if name in COPIES or name in SCATTERS:
        start = len(operands) if COPIES.get(name, 0) is None else COPIES.get(name, 1)
        indices = [
            scope.read(variable) for variable in equation.invars[start : 2 if name in SCATTERS else None]
        ]
        if all(index is not None for index in indices):
            return (_follow_copy if name in COPIES else _follow_scatter)(equation, operands, indices, count)
    pairs = {index: (x, equation.invars[index].aval) for index, x in enumerate(operands) if x is not None}
    if all(operand.shape[0] == aval.size for operand, aval in pairs.values()):
        count = 1
    return [
        _merge_dependences(
            [
                _map_axes(
                    _repeat_rows(x, aval.size, count),
                    aval.shape,
                    _match_axes(equation, index),
                    output.aval.shape,
                    count,
                )
                for index, (x, aval) in pairs.items()
            ]
        )
        for output in equation.outvars
    ]


def _match_axes(equation: Any, index: int) -> dict[int, int]:
    """Axes of operand `index`, each with the output axis along which element i reads only elements i."""
    name, params, shape = equation.primitive.name, equation.params, equation.invars[index].aval.shape
    axes = range(len(shape))

    def keep_axes(*excluded: int) -> dict[int, int]:
        return {axis: axis for axis in axes if axis not in excluded}

    def pack_axes(excluded: Sequence[int], start: int = 0) -> dict[int, int]:
        return {axis: output for output, axis in enumerate(keep_axes(*excluded), start)}

    if name in ELEMENTWISE:
        return keep_axes()
    if name in REDUCTIONS:
        return pack_axes(params["axes"])
    if name in CUMULATIVE:
        return keep_axes(params["axis"])
    if name in (*SCATTERS, "dynamic_slice", "dynamic_update_slice"):  # a shorter slice matches no axis
        return {} if index else keep_axes()
    match name:
        case "broadcast_in_dim":
            return dict(enumerate(params["broadcast_dimensions"]))
        case "transpose":
            return {axis: output for output, axis in enumerate(params["permutation"])}
        case "sort":
            return keep_axes(params["dimension"])
        case "triangular_solve" if index:
            return keep_axes(axes[-2 if params["left_side"] else -1])
        case "cholesky" | "triangular_solve":
            return keep_axes(*axes[-2:])
        case "dot_general":
            contracted, batch = params["dimension_numbers"]
            start = equation.invars[0].aval.ndim - len(contracted[0]) if index else len(batch[0])
            free = pack_axes((*contracted[index], *batch[index]), start)
            return free | {axis: output for output, axis in enumerate(batch[index])}
        case "gather":
            numbers = params["dimension_numbers"]
            batch = [axis for axis in range(equation.outvars[0].aval.ndim) if axis not in numbers.offset_dims]
            if index:
                return dict(enumerate(batch))
            offsets = keep_axes(*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
            pairs = zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True)
            return dict(zip(offsets, numbers.offset_dims, strict=True)) | {a: batch[b] for a, b in pairs}
    return {}


def _map_axes(
    operand: Any, shape: Shape, matched: dict[int, int], out_shape: Shape, count: int
) -> Dependence:
    """Reduce over the axes that have no match of the same length, then broadcast."""
    matched = {axis: output for axis, output in matched.items() if shape[axis] == out_shape[output]}
    if operand is ALL or (
        shape == out_shape and all(matched.get(axis) == axis for axis in range(len(shape)))
    ):
        return operand

    def number_groups(shape: Shape, axes: Any) -> np.ndarray:
        iteration, *grids = np.indices((count, *shape), sparse=True)
        groups = reduce(lambda groups, axis: groups * shape[axis] + grids[axis], axes, iteration)
        return np.broadcast_to(groups, (count, *shape)).ravel()

    groups, group_count = number_groups(shape, matched), count * math.prod(shape[axis] for axis in matched)
    reduced = build_incidence(groups, np.arange(len(groups)), (group_count, len(groups))) @ operand
    return _take_rows(reduced, number_groups(out_shape, matched.values()))


def _take_rows(operand: Dependence, rows: np.ndarray) -> Dependence:
    if operand is None or operand is ALL:
        return operand
    size = np.diff(operand.indptr)[rows].sum()
    return ALL if size > max(MAX_ROW_DEPENDENCES * len(rows), operand.nnz) else operand[rows]


def _repeat_rows(operand: Dependence, size: int, count: int) -> Dependence:
    """The rows of `count` iterations, for an array of `size` elements. Each present iteration is repeated."""
    if operand is None or operand is ALL or operand.shape[0] == count * size:
        return operand
    if count * size > MAX_ELEMENTS:
        return ALL
    rows = np.arange(operand.shape[0]).reshape(-1, size)
    return _take_rows(operand, rows.repeat(count // len(rows), axis=0).ravel())


def _merge_dependences(parts: list[Dependence]) -> Dependence:
    if any(part is ALL for part in parts):
        return ALL
    distinct = list({id(part): part for part in parts if part is not None}.values())
    return sum(distinct[1:], distinct[0]) if distinct else None


def _map_iterations(function: Any, arrays: list[np.ndarray], count: int) -> list[np.ndarray]:
    in_axes = [0 if len(array) > 1 else None for array in arrays]
    operands = [array if len(array) > 1 else array[0] for array in arrays]
    return list(map(np.ravel, jax.tree.leaves(jax.vmap(function, in_axes, axis_size=count)(*operands))))


def _follow_copy(
    equation: Any, operands: list[Dependence], indices: list[Any], count: int
) -> list[Dependence]:
    """Apply the primitive to the elements' row numbers. An independent or filled element gets -1."""
    from scipy.sparse import vstack

    numbered, parts, start = [], [], 0
    for operand, variable in zip(operands[: len(operands) - len(indices)], equation.invars, strict=False):
        rows = np.full(variable.aval.size, -1)
        if operand is not None:
            rows = np.arange(start, start := start + operand.shape[0])
            parts.append(operand)
        numbered.append(
            rows.astype(np.int32).reshape(
                len(rows) // variable.aval.size if len(rows) else 1, *variable.aval.shape
            )
        )
    params = equation.params | ({"fill_value": -1} if "fill_value" in equation.params else {})
    sources = _map_iterations(partial(equation.primitive.bind, **params), [*numbered, *indices], count)
    stacked = vstack([*parts, build_incidence([], [], (1, parts[0].shape[1]))], "csr")
    return [_take_rows(stacked, rows) for rows in sources]


def _follow_scatter(
    equation: Any, operands: list[Dependence], indices: list[Any], count: int
) -> list[Dependence]:
    """The transpose of a scatter that adds gathers each update's destination, or 0 if it is dropped."""
    params, (target, _, updates) = equation.params, (variable.aval for variable in equation.invars)
    if operands[2] is None:
        return operands[:1]
    sources = _repeat_rows(operands[2], updates.size, count)
    if sources is ALL or count * target.size > MAX_ELEMENTS:
        return [ALL]

    def find_destinations(rows: Any, index: Any) -> Any:
        add_updates = partial(
            jax.lax.scatter_add,
            rows,
            index,
            dimension_numbers=params["dimension_numbers"],
            mode=params["mode"],
        )
        return jax.vjp(add_updates, np.zeros(updates.shape))[1](rows)[0]

    with jax.enable_x64(True):
        rows = 1.0 + np.arange(count * target.size).reshape(count, *target.shape)
        destinations = _map_iterations(find_destinations, [rows, *indices], count)[0].astype(int)
    kept = np.flatnonzero(destinations)
    incidence = build_incidence(destinations[kept] - 1, kept, (rows.size, len(destinations)))
    return [_merge_dependences([_repeat_rows(operands[0], target.size, count), incidence @ sources])]


def _follow_scan(body: Scope, equation: Any, operands: list[Dependence], count: int) -> list[Dependence]:
    """Analyse all iterations at once, and pass the carries on by one iteration until they stop growing."""
    length, (constant_count, carry_count) = equation.params["length"], count_scan_operands(equation)
    order = np.arange(length)[:: -1 if equation.params["reverse"] else 1]
    carry_indices = range(constant_count, constant_count + carry_count)
    sizes = [variable.aval.size for variable in body.jaxpr.invars]
    if count * length * max((sizes[index] for index in carry_indices), default=0) > MAX_ELEMENTS:
        return [ALL] * len(equation.outvars)

    def number_rows(size: int) -> np.ndarray:
        return np.arange(count * length * size).reshape(count, length, size)

    def move_rows(operand: Dependence, size: int, sources: np.ndarray, outputs: np.ndarray) -> Dependence:
        """Copy the rows of iterations `sources` to iterations `outputs`, and leave the others empty."""
        if operand is None or operand is ALL:
            return operand
        rows = number_rows(size)
        return build_incidence(rows[:, outputs].ravel(), rows[:, sources].ravel(), (rows.size,) * 2) @ operand

    def count_dependences(operand: Dependence) -> float:
        return 0 if operand is None else np.inf if operand is ALL else operand.nnz

    inputs = list(operands)
    for index, (operand, size) in enumerate(zip(operands, sizes, strict=True)):
        if index >= carry_indices.stop:
            inputs[index] = _repeat_rows(operand, length * size, count)
        elif count > 1 or index in carry_indices:
            inputs[index] = _repeat_rows(operand, size, count * length)
        if index in carry_indices:
            inputs[index] = move_rows(inputs[index], size, order[:1], order[:1])
    for lag in itertools.count():
        found, is_stable = find_dependences(body, inputs, count * length), True
        outputs = [
            _repeat_rows(get_dependence(found, v), v.aval.size, count * length) for v in body.jaxpr.outvars
        ]
        for index, output in zip(carry_indices, outputs, strict=False):
            grown = _merge_dependences(
                [inputs[index], move_rows(output, sizes[index], order[:-1], order[1:])]
            )
            if count_dependences(grown) > count_dependences(inputs[index]):
                inputs[index], is_stable = grown if lag < MAX_CARRY_LAG else ALL, False
        if is_stable:
            break
    pairs = zip(carry_indices, outputs, strict=False)
    return [_take_rows(x, number_rows(sizes[i])[:, order[-1]].ravel()) for i, x in pairs] + outputs[
        carry_count:
    ]
