"""Find indices that are out of bounds in a traced program. JAX clamps or drops them without an error."""

import dis
import linecache
import re
from collections.abc import Iterator
from functools import lru_cache, partial
from itertools import compress, pairwise
from types import CodeType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxmcmc.jax_compat import Jaxpr, eval_jaxpr, iterate_equations
from jaxmcmc.partial_evaluation import Scope
from jaxmcmc.tracing import Traced
from jaxmcmc.trees import PyTree, is_float

type Frame = tuple[CodeType, int]  # with the offset of its current instruction

JAX_FILE = re.compile(r"[/\\]jax[/\\](_src|experimental)[/\\]")
# Algorithms such as jnp.repeat index out of bounds on purpose. The excluded modules only forward an index.
ALGORITHM_FILE = re.compile(
    r"[/\\](jax[/\\](experimental|_src[/\\](numpy|scipy|nn|image|random|third_party))|numpyro[/\\]distributions)"
    r"\b(?![/\\](indexing|array_methods)\.py)"
)
RELATIVE_JITTER = 1e-2  # enough to move an entry that starts at 0 in float32, and so expose its coefficient


class Violation(NamedTuple):
    equation: Any
    message: str


def check_indices(traced: Traced, position: PyTree, name: str = "logdensity") -> None:
    """Raise `IndexError` if an index that is out of bounds affects `traced(position)`.

    `traced.captured` holds the data. Indices that depend on a float entry of `position` are not checked.
    A valid program is not compiled, unless it masks the result of an index that is out of bounds.
    """
    jaxpr, leaves = traced.program.jaxpr, jax.tree.leaves(position)
    known = [*traced.captured, *(None if is_float(leaf) else leaf for leaf in leaves)]
    violations = list(_find_violations(Scope.from_inputs(jaxpr, known), ()))
    if violations and _affects_result(traced, violations, leaves):
        cause = next((v for v in violations[:-1] if _affects_result(traced, [v], leaves)), violations[-1])
        raise IndexError(f"In {name}, {cause.message}")


def _find_violations(scope: Scope, callers: tuple[Any, ...]) -> Iterator[Violation]:
    for equation in scope.jaxpr.eqns:
        if not equation.primitive.name.startswith(("gather", "scatter", "dynamic_slice", "dynamic_update")):
            for child in scope.get_children(equation):
                yield from _find_violations(child, (equation, *callers))
            continue
        if not (frames := _get_frames((equation, *callers))) or _allows_any_index(equation, frames):
            continue
        for variable, component, axis, window in _list_indices(equation):
            if (indices := scope.read(variable)) is None or not indices.size:
                continue
            indices, length = (
                indices.take(component, -1) if component else indices,
                equation.invars[0].aval.shape[axis],
            )
            if (index := int(indices.max())) <= length - window and (index := int(indices.min())) >= 0:
                continue
            if _calls_partial_with_mode(equation, frames):
                break
            if index < 0 and not any(code.co_name.startswith("segment_") for code, _ in frames):
                index -= length  # JAX has added the length to a negative index
            code, offset = frames[-1]
            line = next(line for start, end, line in code.co_lines() if start <= offset < end)
            message = (
                f"index {index}{f' with a slice size of {window}' * (window != 1)} is out of bounds for axis "
                f"{axis} of length {length} ({code.co_filename}, line {line}). Indices start at 0: subtract "
                '1 from 1-based labels. To clamp or drop on purpose, use mode="clip" or mode="drop".'
            )
            yield Violation(equation, message)
            break


def _list_indices(equation: Any) -> list[tuple[Any, tuple[int, ...], int, int]]:
    """For each indexed axis: the index variable, its component, the axis and the slice size."""
    name, params, (operand, *rest) = equation.primitive.name, equation.params, equation.invars
    if name.startswith("dynamic"):
        sizes = params["slice_sizes"] if name == "dynamic_slice" else rest.pop(0).aval.shape
        return [(variable, (), axis, sizes[axis]) for axis, variable in enumerate(rest)]
    numbers = params["dimension_numbers"]
    if name == "gather":
        axes, sizes = numbers.start_index_map, params["slice_sizes"]
    else:
        windows = (rest[1].aval.shape[axis] for axis in numbers.update_window_dims)
        collapsed = {*numbers.inserted_window_dims, *numbers.operand_batching_dims}
        sizes = [1 if axis in collapsed else next(windows) for axis in range(operand.aval.ndim)]
        axes = numbers.scatter_dims_to_operand_dims
    return [(rest[0], (component,), axis, sizes[axis]) for component, axis in enumerate(axes)]


def _get_frames(equations: tuple[Any, ...]) -> list[Frame]:
    """The call stack from the innermost frame to the first one outside JAX; empty if there is none."""
    frames = []
    for equation in equations:
        if traceback := equation.source_info.traceback:
            for frame in zip(*traceback.raw_frames(), strict=True):
                frames.append(frame)
                if not JAX_FILE.search(frame[0].co_filename):
                    return frames
    return []


def _allows_any_index(equation: Any, frames: list[Frame]) -> bool:
    mode = equation.params.get("mode")
    # vmap turns a dynamic slice into an operation with mode="clip".
    if mode == lax.GatherScatterMode.CLIP and not any("dynamic" in code.co_name for code, _ in frames):
        return True
    if mode != lax.GatherScatterMode.PROMISE_IN_BOUNDS and _passes_mode(*frames[-1]):
        return True
    return any(ALGORITHM_FILE.search(code.co_filename) for code, _ in frames)


@lru_cache(maxsize=256)
def _passes_mode(code: CodeType, offset: int) -> bool:
    """Whether the call at `offset` passes `mode` or `fill_value`: a jaxpr does not record it."""
    for previous, call in pairwise(dis.get_instructions(code)):
        if call.offset <= offset < call.end_offset:
            if call.opname == "CALL_FUNCTION_EX":
                return "mode" in code.co_consts or previous.opname == "DICT_MERGE"
            if call.opname == "CALL_KW":
                return not {"mode", "fill_value"}.isdisjoint(previous.argval)
    return False


def _calls_partial_with_mode(equation: Any, frames: list[Frame]) -> bool:
    """Whether the call is indirect, and its file binds `mode` to that JAX function with `partial`."""
    if equation.params.get("mode") in (None, lax.GatherScatterMode.PROMISE_IN_BOUNDS):
        return False
    code, offset = frames[-1]
    lines, call = linecache.getlines(code.co_filename), list(code.co_positions())[offset // 2]
    if not lines or None in call:
        return False
    first_line, last_line, _, end_column = call
    source = "".join(lines[first_line - 1 : last_line - 1]) + lines[last_line - 1][:end_column]  # type: ignore[operator]
    names = "|".join(re.escape(frame_code.co_name) for frame_code, _ in frames[:-1])
    binding = rf"partial\([^\n]*\s*\b({names}),[^)]*\b(mode|fill_value)="
    return bool(re.search(binding, "".join(lines))) and not re.search(rf"\b({names})\(", source)


def _affects_result(traced: Traced, violations: list[Violation], leaves: list[Any]) -> bool:
    """Whether the result changes with the values at the invalid indices. A mask may discard them."""
    invalid = {id(violation.equation) for violation in violations}
    flags = tuple(id(equation) in invalid for equation in iterate_equations(traced.program.jaxpr))
    rng = np.random.default_rng(0)
    shifted = [
        np.asarray(x + RELATIVE_JITTER * (1 + abs(x)) * rng.random(x.shape), x.dtype) if is_float(x) else x
        for x in leaves
    ]
    for point in leaves, shifted:
        # Two offsets give programs with the same operations, and so the same rounding.
        results = (_evaluate_with_offset(traced, point, flags, offset) for offset in (1, 2))
        # The default fill value of jnp.take is NaN. A shifted point may be outside the support.
        if not all(map(partial(np.array_equal, equal_nan=point is shifted), *results, strict=True)):
            return True
    return False


@partial(jax.jit, static_argnames=("flags", "offset"))
def _evaluate_with_offset(traced: Traced, leaves: list[Any], flags: tuple[bool, ...], offset: int) -> Any:
    jaxpr, inputs = traced.program.jaxpr, [*traced.captured, *leaves]
    changed = _insert_offset(jaxpr, set(map(id, compress(iterate_equations(jaxpr), flags))), offset)
    return eval_jaxpr(changed, inputs[: len(jaxpr.constvars)], *inputs[len(jaxpr.constvars) :])


def _add_at_invalid_indices(equation: Any, offset: int, *operands: Any) -> jax.Array:
    result = equation.primitive.bind(*operands, **equation.params)
    if equation.primitive.name == "gather":
        params = equation.params | {"mode": lax.GatherScatterMode.FILL_OR_DROP, "fill_value": True}
        is_invalid = equation.primitive.bind(jnp.zeros(operands[0].shape, bool), operands[1], **params)
    else:
        is_invalid = False
        for variable, component, axis, window in _list_indices(equation):
            indices = operands[equation.invars.index(variable)][..., *component]
            is_invalid |= jnp.any((indices < 0) | (indices > operands[0].shape[axis] - window))
    changed = jnp.full_like(result, offset - 1) if result.dtype == bool else result + offset
    return jnp.where(is_invalid, changed, result)


def _insert_offset(node: Any, equation_ids: set[int], offset: int) -> Any:
    """A jaxpr, or a parameter that holds jaxprs, in which those equations add `offset` where invalid."""
    if type(node) is tuple:
        return tuple(_insert_offset(item, equation_ids, offset) for item in node)
    if not isinstance(node, Jaxpr):
        return node

    def rewrite(equation: Any) -> Any:
        if id(equation) in equation_ids:
            function = jax.jit(partial(_add_at_invalid_indices, equation, offset))
            (call,) = jax.make_jaxpr(function)(*(variable.aval for variable in equation.invars)).eqns
            return call.replace(invars=equation.invars, outvars=equation.outvars)
        params = {name: _insert_offset(item, equation_ids, offset) for name, item in equation.params.items()}
        return equation.replace(params=params)

    return node.replace(eqns=list(map(rewrite, node.eqns)))
