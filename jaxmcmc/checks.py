"""Argument validation. Each error names the parameter, the expected and actual values, and a remedy."""

import inspect
import numbers
import warnings
from annotationlib import Format
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np

from jaxmcmc.jax_compat import Tracer
from jaxmcmc.trees import PyTree, count_entries, flatten_with_names, is_float


def require_count(name: str, value: Any, minimum: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        hint = f" Write {int(value)}." if isinstance(value, float) and value.is_integer() else ""
        raise TypeError(f"{name} must be an integer of at least {minimum}, but got {value!r}.{hint}")
    if int(value) < minimum:
        raise ValueError(f"{name} must be at least {minimum}, but got {value}. Pass a larger number.")
    return int(value)


def require_number(name: str, value: Any, above: float = -np.inf, below: float = np.inf) -> float:
    if isinstance(value, bool) or np.ndim(value) or np.asarray(value).dtype.kind not in "iuf":
        raise TypeError(f"{name} must be one number, but got {value!r:.60}.")
    if not above < float(value) < below:
        limits = [
            f"{side} {limit:g}" for side, limit in (("above", above), ("below", below)) if np.isfinite(limit)
        ]
        raise ValueError(
            f"{name} must be {' and '.join(['finite', *limits][len(limits) // 2 :])}, but got {value}."
        )
    return float(value)


def require_function(name: str, value: Any, signature: str) -> None:
    if not callable(value):
        raise TypeError(f"{name} must be a function, {signature}, but got {value!r}.")


def get_signature(function: Callable[..., Any], follow_wrapped: bool = True) -> inspect.Signature:
    """Its annotations stay unevaluated, since they may name what only a type checker imports."""
    return inspect.signature(function, follow_wrapped=follow_wrapped, annotation_format=Format.STRING)


def require_arguments(name: str, function: Callable[..., Any], *given: str, data: PyTree = None) -> None:
    """Check that `function` can be called with the arguments named in `given`, and then `data` if any."""
    given = given if data is None else (*given, "data")
    try:
        signature = get_signature(function, follow_wrapped=False)  # a decorator may supply arguments
    except ValueError:  # compiled functions have none
        return
    try:
        signature.bind(*given)
    except TypeError:
        advice = "Whenever there is data, it is passed last."
        if data is None:
            advice = "Close over other values" + ("." if name == "keep" else ", or pass them as data=.")
        raise TypeError(f"{name} must take ({', '.join(given)}), but takes {signature}. {advice}") from None


def require_scalar(name: str, returned: PyTree) -> None:
    if not hasattr(returned, "shape"):
        raise ValueError(
            f"{name} must return one number, but returned {jax.tree.structure(returned)}. "
            "Return the log density alone."
        )
    if returned.shape != ():
        raise ValueError(
            f"{name} must return one number (a scalar) for one chain, but returned shape {returned.shape}. "
            "If these are the terms of a log density, add them up with .sum()."
        )
    if returned.dtype.kind in "bc":
        raise ValueError(
            f"{name} must return a real number, but returned {returned.dtype}. "
            "For a region of zero density, use jnp.where(inside, 0.0, -jnp.inf)."
        )


def require_same_layout(name: str, returned: PyTree, position: PyTree, root: str = "x") -> None:
    expected: Any = jax.tree.structure(position)
    got: Any = jax.tree.structure(returned)
    if got != expected:
        raise ValueError(
            f"{name} must return a position like the one that it replaces, {expected}, but returned {got}."
        )
    old_leaves = flatten_with_names(position, root).items()
    for (entry, old), new in zip(old_leaves, jax.tree.leaves(returned), strict=True):
        if new.shape != old.shape:
            raise ValueError(
                f"{name} must keep the shape of {entry}, {old.shape}, but returned shape {new.shape}. "
                "Write it for one chain, and draw its noise with the position's shape."
            )
        if new.dtype != old.dtype:
            advice = "Cast the result with .astype(position.dtype)."
            if is_float(new) and not is_float(old):
                advice = "If it is continuous, start it from floats in init: 1.0, not 1."
            raise ValueError(
                f"{name} must keep the dtype of {entry}, {old.dtype}, but returned {new.dtype}. {advice}"
            )


def require_each(tree: PyTree, is_valid: Callable[[Any], Any], name: str, rule: str, advice: str) -> None:
    """Raise at the first entry that violates `rule`. Values under a JAX transformation cannot be checked."""
    for leaf_name, leaf in flatten_with_names(tree, name).items():
        if isinstance(leaf, Tracer):
            continue
        valid = np.asarray(is_valid(np.asarray(leaf)))
        if not valid.all():
            index = [int(i) for i in np.unravel_index(valid.argmin(), valid.shape)]
            value = np.broadcast_to(leaf, valid.shape)[tuple(index)]
            text = "NaN" if value != value else value
            raise ValueError(f"{name} must be {rule}, but {leaf_name}{index or ''} is {text}. {advice}")


def convert_to_arrays(tree: PyTree, name: str) -> PyTree:
    """Every leaf as an array of numbers, in its original precision."""
    arrays = []
    for leaf_name, leaf in flatten_with_names(tree, name).items():
        array = leaf if isinstance(leaf, jax.Array) else np.asarray(leaf)
        if isinstance(array, np.ndarray) and array.dtype.kind not in "biufc":
            raise TypeError(
                f"{name} must hold only numbers and arrays of numbers, but {leaf_name} is {leaf!r:.60}. "
                "Encode labels as integers."
            )
        if np.ma.is_masked(leaf):
            raise ValueError(
                f"{name} must hold plain arrays, but {leaf_name} is masked. Drop its masked entries."
            )
        arrays.append(array)
    return jax.tree.unflatten(jax.tree.structure(tree), arrays)


def validate_replacement(data: PyTree, default: PyTree) -> PyTree:
    """`data` as arrays that a program traced for `default` can read."""
    data = convert_to_arrays(data, "data")
    new_leaves, old_leaves = flatten_with_names(data, "data"), flatten_with_names(default, "data")
    if (structure := jax.tree.structure(data)) != (expected := jax.tree.structure(default)):  # type: ignore[operator]
        causes = [f"{name} is missing" for name in old_leaves if name not in new_leaves]
        causes += [f"{name} is unexpected" for name in new_leaves if name not in old_leaves]
        raise ValueError(
            f"data must have the structure of the sampler's data, {expected!s:.200}, but "
            f"{' and '.join(causes[:2]) or f'has {structure!s:.200}'}."
        )
    arrays = []
    for (name, new), old in zip(new_leaves.items(), old_leaves.values(), strict=True):
        if new.shape != old.shape:
            raise ValueError(
                f"data must have the shapes of the sampler's data, but {name} has shape {new.shape}, not "
                f"{old.shape}. Build a jm.Sampler for each shape."
            )
        if new.dtype != old.dtype and not (is_float(new) and is_float(old)):
            with warnings.catch_warnings(action="ignore"):  # of the lossy casts that are reported below
                cast = np.asarray(new).astype(np.float64 if is_float(old) else old.dtype)
            advice = "Build the sampler with data of the wider dtype."
            require_each(new, partial(np.equal, cast), name, f"representable as {old.dtype}", advice)
            new = cast
        arrays.append(new)
    return jax.tree.unflatten(structure, arrays)


def convert_to_array(values: Any, name: str) -> np.ndarray:
    """One NumPy array of real numbers. A list is treated as an array, not as a pytree."""
    try:
        array = np.asarray(values)
    except ValueError:
        raise ValueError(f"{name} must be an array, but its rows differ in length.") from None
    if array.dtype.kind not in "biuf":
        raise TypeError(f"{name} must hold only real numbers, but got {values!r:.60}.")
    return array


def read_position(init: PyTree) -> PyTree:
    start = convert_to_arrays(init, "init")
    if count_entries(start) == 0:
        raise ValueError(f"init must hold at least one number, but got {init!r}. Pass one chain's position.")
    is_real = lambda x: np.isfinite(x) & (x.dtype.kind != "c")  # noqa: E731
    require_each(start, is_real, "init", "finite real numbers", "Replace that value.")
    return start


def cast_to_working_precision(tree: PyTree, name: str) -> PyTree:
    """Floats in JAX's current default precision. Integers that would overflow raise `ValueError`."""

    def convert(leaf: Any) -> Any:
        if jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            return leaf
        dtype = jax.dtypes.canonicalize_dtype(float if is_float(leaf) else leaf.dtype)
        if dtype.kind in "iu" and dtype != leaf.dtype:
            limits = np.iinfo(dtype)
            fits = lambda values: (limits.min <= values) & (values <= limits.max)  # noqa: E731
            require_each(leaf, fits, name, f"within the range of {dtype}", 'Pass dtype="float64".')
        if dtype == leaf.dtype:
            return leaf
        return (leaf if isinstance(leaf, Tracer) else np.asarray(leaf)).astype(dtype)  # JAX would compile

    return jax.tree.map(convert, tree)


def broadcast_to_entries(setting: PyTree, position: PyTree, name: str) -> Any:
    """Broadcast a kernel's setting to one chain's position, as a vector with a value for each entry."""
    structure: Any = jax.tree.structure(position)
    try:
        # Flattening only to the position's depth treats a list as an array.
        values = structure.flatten_up_to(setting)
    except ValueError:
        try:
            values = jax.tree.leaves(jax.tree.broadcast(setting, position))
        except ValueError:
            raise ValueError(
                f"{name} must be a number or a pytree like the position, {structure}, "
                f"but got {jax.tree.structure(setting)}."
            ) from None
    traced = any(isinstance(leaf, Tracer) for leaf in jax.tree.leaves(setting))
    xp: Any = jax.numpy if traced else np
    rows = []
    for (entry, leaf), value in zip(flatten_with_names(position).items(), values, strict=True):
        try:
            rows.append(xp.broadcast_to(xp.asarray(value) * 1, leaf.shape).ravel())
        except TypeError, ValueError:
            raise ValueError(
                f"{name} must be a number or fit the shape of {entry}, {leaf.shape}, but got {value!r:.60}. "
                "Give one value per entry."
            ) from None
    return xp.concatenate(rows)
