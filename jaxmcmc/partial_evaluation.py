"""Evaluate, on demand and mostly in NumPy, the variables of a jaxpr that depend only on known inputs.

A value has a leading axis over the iterations of the enclosing scans, of length 1 if it is the same in all.
"""

import operator
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any

import jax
import numpy as np

from jaxmcmc.jax_compat import Literal, Tracer, count_scan_operands, jaxprs_in_params

type Value = np.ndarray | None  # None if unknown

MAX_ELEMENTS = 2**25  # of one value over all iterations: 256 MiB of int64
CALLS = {"jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "checkpoint", "remat2"}
ELEMENTWISE: dict[str, Callable[..., Any]] = {
    name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "lt", "le", "gt", "ge", "eq", "ne")
} | {
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "not": np.invert,
    "min": np.minimum,
    "max": np.maximum,
    "abs": np.abs,
    "floor": np.floor,
    "rem": np.fmod,
    "is_finite": np.isfinite,
    "convert_element_type": np.asarray,
    "select_n": lambda which, *cases: (
        np.where(which, *cases[::-1]) if len(cases) == 2 else which.choose(cases)
    ),
}


def evaluate_known(jaxpr: Any, inputs: Sequence[Any]) -> list[Value]:
    """The outputs of `jaxpr`, given its constants and arguments. An unknown input or output is None."""
    values = map(Scope.from_inputs(jaxpr, inputs).read, jaxpr.outvars)
    return [None if value is None else value[0] for value in values]


class Scope:
    """The variables of one jaxpr. `read_input(index)` is the value of a constant or an argument."""

    def __init__(self, jaxpr: Any, read_input: Callable[[int], Value], iteration_count: int = 1) -> None:
        self.jaxpr, self._read_input, self._iteration_count = jaxpr, read_input, iteration_count
        self._values: dict[Any, Value] = {}
        self._children: dict[int, list[Scope]] = {}

    @classmethod
    def from_inputs(cls, jaxpr: Any, inputs: Sequence[Any]) -> Scope:
        return cls(jaxpr, lambda index: _to_value(inputs[index]))

    def read(self, variable: Any) -> Value:
        if isinstance(variable, Literal):
            return _to_value(variable.val)
        pending = [variable]  # an unrolled loop can exceed Python's recursion limit
        while variable not in self._values:
            source = self._sources[current := pending[-1]]
            if isinstance(source, int):
                self._values[current] = self._read_input(source)
            elif children := self.get_children(source):
                self._values[current] = self._read_result(source, children[0], source.outvars.index(current))
            else:
                operands = [operand for operand in source.invars if not isinstance(operand, Literal)]
                is_unknown = any(self._values.get(operand, 0) is None for operand in operands)
                if not is_unknown and (missing := [v for v in operands if v not in self._values]):
                    pending.append(missing[0])
                    continue
                results = [None] * len(source.outvars) if is_unknown else self._evaluate(source)
                self._values.update(zip(source.outvars, results, strict=True))
            pending.pop()
        return self._values[variable]

    def get_children(self, equation: Any) -> list[Scope]:
        """The scopes of a call, scan, while loop or conditional."""
        if id(equation) not in self._children:
            name = equation.primitive.name
            has_bodies = name in CALLS or name in ("scan", "while", "cond")
            count = self._iteration_count * equation.params.get("length", 1) if has_bodies else 0
            bodies = jaxprs_in_params(equation.params) if count else ()
            self._children[id(equation)] = [
                Scope(body, partial(self._read_operand, equation, body), count) for body in bodies
            ]
        return self._children[id(equation)]

    @cached_property
    def _sources(self) -> dict[Any, Any]:
        """For each variable, its input index or the equation that defines it."""
        inputs = [*self.jaxpr.constvars, *self.jaxpr.invars]
        defined = {variable: equation for equation in self.jaxpr.eqns for variable in equation.outvars}
        return defined | {variable: index for index, variable in enumerate(inputs)}

    def _read_operand(self, equation: Any, body: Any, index: int) -> Value:
        if (index := index - len(body.constvars)) < 0:
            return _to_value(body.consts[index])
        match equation.primitive.name:
            case "scan":
                return self._read_scan_operand(equation, body, index)
            case "while":
                is_constant = index < len(body.invars) - len(equation.outvars)
                offset = 0 if body is equation.params["cond_jaxpr"].jaxpr else equation.params["cond_nconsts"]
                return self.read(equation.invars[offset + index]) if is_constant else None
        return self.read(equation.invars[index - len(body.invars)])  # a conditional's selector comes first

    def _read_scan_operand(self, equation: Any, body: Any, index: int) -> Value:
        length, variable = equation.params["length"], body.invars[index]
        constant_count, carry_count = count_scan_operands(equation)
        unstacked_count = constant_count + carry_count
        step = 0
        if 0 <= (carry_index := index - constant_count) < carry_count:
            if (increment := _find_increment(body, variable, body.outvars[carry_index])) is None:
                return None
            step = increment
        value = self.read(equation.invars[index])
        if value is None or (index < unstacked_count and not step and len(value) == 1):
            return value
        shape = self._iteration_count, length, *variable.aval.shape
        if np.prod(shape) > MAX_ELEMENTS:
            return None
        if index < unstacked_count:
            value = value[:, None]
        if step:
            value = (
                value
                + step * np.arange(length, dtype=value.dtype)[:: -1 if equation.params["reverse"] else 1]
            )
        return np.broadcast_to(value, shape).reshape(shape[0] * length, *shape[2:])

    def _read_result(self, equation: Any, child: Scope, index: int) -> Value:
        inner, shape = (
            child.jaxpr.outvars[index % len(child.jaxpr.outvars)],
            equation.outvars[index].aval.shape,
        )
        if equation.primitive.name in CALLS:
            return child.read(inner)
        if equation.primitive.name != "scan" or len(shape) == inner.aval.ndim:
            return None
        if (value := child.read(inner)) is None:
            return None
        return np.broadcast_to(value, (child._iteration_count, *shape[1:])).reshape(
            self._iteration_count, *shape
        )

    def _evaluate(self, equation: Any) -> list[Value]:
        operands: list[Any] = [self.read(variable) for variable in equation.invars]
        name, params, types = equation.primitive.name, equation.params, [v.aval for v in equation.outvars]
        count = max(map(len, operands), default=1)
        if equation.effects or name.endswith("callback") or not all(_is_supported(t, count) for t in types):
            return [None] * len(types)
        shape = types[0].shape
        if name in ELEMENTWISE:
            aligned = (x.reshape(x.shape + (1,) * (len(shape) + 1 - x.ndim)) for x in operands)
            with np.errstate(all="ignore"):
                return [ELEMENTWISE[name](*aligned).astype(types[0].dtype, copy=False)]
        if name == "squeeze" or (name == "reshape" and params["dimensions"] is None):
            return [operands[0].reshape(count, *shape)]
        if name == "broadcast_in_dim":
            new_axes = [1 + axis for axis in range(len(shape)) if axis not in params["broadcast_dimensions"]]
            return [np.broadcast_to(np.expand_dims(operands[0], tuple(new_axes)), (count, *shape))]
        if name == "slice":
            limits = params["start_indices"], params["limit_indices"], params["strides"] or (1,) * len(shape)
            return [operands[0][:, *map(slice, *limits, strict=True)]]
        if name == "concatenate":
            expanded = [np.broadcast_to(x, (count, *x.shape[1:])) for x in operands]
            return [np.concatenate(expanded, 1 + params["dimension"])]
        if name == "iota":
            return [np.indices(shape, types[0].dtype)[None, params["dimension"]]]

        def bind(*arrays: Any) -> list[Any]:  # eager JAX compiles each operation once for each shape
            return jax.tree.leaves(equation.primitive.bind(*arrays, **params))

        arrays = [x if len(x) > 1 else x[0] for x in operands]
        if count == 1:
            return list(map(_to_value, bind(*arrays)))
        return list(map(np.asarray, jax.vmap(bind, [0 if len(x) > 1 else None for x in operands])(*arrays)))


def _is_supported(array_type: Any, count: int) -> bool:
    return (
        isinstance(getattr(array_type, "dtype", None), np.dtype) and count * array_type.size <= MAX_ELEMENTS
    )


def _to_value(array: Any) -> Value:
    if array is None or jax.dtypes.issubdtype(getattr(array, "dtype", float), jax.dtypes.extended):
        return None
    if isinstance(array, jax.Ref | Tracer):
        return None
    array = np.asarray(array)[None]
    return array.astype(jax.dtypes.canonicalize_dtype(array.dtype), copy=False)


def _find_increment(body: Any, carry: Any, next_carry: Any) -> int | None:
    """The constant that each iteration adds to an integer loop counter; None for any other carry."""
    for equation in body.eqns:
        if equation.outvars == [next_carry] and equation.primitive.name == "add" and not carry.aval.shape:
            operand, increment = equation.invars
            if operand is carry and isinstance(increment, Literal) and carry.aval.dtype.kind == "i":
                return int(increment.val)
    return None
