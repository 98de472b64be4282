"""Option parsing, replaceable data and validation of observations, shared by the bridges."""

import math
import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jaxmcmc import checks
from jaxmcmc import options as sample_options
from jaxmcmc.model_info import ModelInfo
from jaxmcmc.population import PerChain, read_starts
from jaxmcmc.precision import evaluate_traced
from jaxmcmc.result import Result
from jaxmcmc.sampling import TracedModel
from jaxmcmc.trace_cache import copy_arrays
from jaxmcmc.tracing import trace
from jaxmcmc.trees import Shape, describe_one_chain, is_float, move_chain_axis_first

OPTION_NAMES = {"init", *sample_options.OPTION_NAMES} - {"constraints"}


@dataclass(frozen=True)
class Bridge:
    """Another library's model. `model.data` is a dict of its replaceable inputs, or None if it has none."""

    model: TracedModel
    inputs: dict[str, Any]  # the default value of each input, replaceable or not
    describe_model: Callable[[dict], ModelInfo]  # validates the observations in those data

    def sample(self, replacements: Any, seed: Any) -> Result:
        if not isinstance(replacements, Mapping):
            raise TypeError(
                f"data must be a dict of the model's inputs by name, but got {replacements!r:.60}."
            )
        defaults, changed = self.model.data or {}, {}
        for name, value in flatten_inputs(replacements).items():
            if name in defaults:
                changed[name] = (
                    np.asarray(value) if isinstance(value, list | tuple) else convert_column(value)
                )
            elif name not in self.inputs:
                raise ValueError(f"data names {name!r}, but the replaceable inputs are {list(defaults)}.")
            elif not np.array_equal(value, self.inputs[name]):
                raise ValueError(
                    f"data cannot replace {name!r}: only an array or a float whose concrete value the model "
                    "does not need (for a NumPy function, a shape or a Python `if`) can be replaced. Use "
                    "jax.numpy on it, or build a new jm.Sampler for each value."
                )
        if not changed:
            return self.model.sample(seed=seed)
        data = copy_arrays(checks.validate_replacement(defaults | changed, defaults), shared=defaults)
        return self.model.sample(data, seed, self.describe_model(data))


def flatten_inputs(inputs: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """The entries of nested dicts, under names such as `data.y`."""
    flat: dict[str, Any] = {}
    for key, value in inputs.items():
        flat |= flatten_inputs(value, f"{prefix}{key}.") if type(value) is dict else {f"{prefix}{key}": value}
    return flat


def convert_column(value: Any) -> Any:
    """A pandas column or table as a NumPy array. In a nullable dtype, missing values become NaN."""
    return np.array(value.to_numpy()) if hasattr(value, "to_numpy") else value


def can_trace(trace_model: Callable[[dict], object], inputs: dict) -> bool:
    try:
        with warnings.catch_warnings(action="ignore"):
            trace_model(inputs)
    except Exception:  # an error that does not come from `inputs` is raised again by the next trace
        return False
    return True


def select_replaceable(inputs: dict[str, Any], trace_model: Callable[[dict], object]) -> dict | None:
    """The numeric `inputs` that can be tracers, or None. `trace_model` raises for one that cannot."""
    arrays = {
        name: np.array(value)
        for name, value in inputs.items()
        if type(value) in (np.ndarray, np.memmap) or isinstance(value, float | np.floating | jax.Array)
        if isinstance(getattr(value, "dtype", np.dtype(float)), np.dtype)
    }
    arrays = {name: array for name, array in arrays.items() if array.dtype.kind in "biuf"}
    if can_trace(trace_model, arrays):
        return arrays or None
    selected: dict[str, Any] = {}
    for name in [*arrays, *arrays]:  # twice: an index can be a tracer only if the indexed array is one
        if name not in selected and can_trace(trace_model, selected | {name: arrays[name]}):
            selected[name] = arrays[name]
    return selected or None


def read_options(options: Mapping[str, Any] | None) -> dict[str, Any]:
    if not isinstance(options, Mapping | None):
        raise TypeError(f'options must be a dict such as {{"seed": 0}}, but got {options!r:.60}.')
    if unknown := [name for name in options or {} if name not in OPTION_NAMES]:
        raise TypeError(
            f"options takes {', '.join(sorted(OPTION_NAMES))}, but got {unknown[0]!r}. "
            "The model supplies its own data and constraints."
        )
    return dict(options or {})


def merge_options(options: Mapping[str, Any] | None, keywords: Mapping[str, Any]) -> dict[str, Any]:
    options = read_options(options)
    if repeated := sorted(options.keys() & keywords.keys()):
        raise TypeError(f"{repeated[0]} must be given once, but is both a keyword and an entry of options.")
    return options | read_options(keywords)


def read_init(init: Any, names: Iterable[str]) -> dict[str, Any] | PerChain | Result:
    if isinstance(init, Result):
        return init
    values = init.tree if isinstance(init, PerChain) else {} if init is None else init
    if not isinstance(values, Mapping) or set(values) - set(names):
        raise ValueError(
            f"init must be a dict of values for some of {list(names)}, a jm.PerChain of one, or a result, "
            f"but got {init!r:.80}."
        )
    values = {name: convert_column(value) for name, value in values.items()}
    return PerChain(values) if isinstance(init, PerChain) else values


def convert_init(
    init: dict[str, Any] | PerChain | Result,
    start: dict[str, Any],
    shapes: dict[str, Shape],
    unconstrain: Callable[[dict], dict],
) -> dict[str, Any] | PerChain | Result:
    """`start`, in unconstrained space, with the constrained values of `init` in place of its own."""
    if isinstance(init, Result) or not init:
        return init or start
    is_per_chain = isinstance(init, PerChain)
    given = init.tree if isinstance(init, PerChain) else init
    tree = {name: checks.convert_to_array(value, f"init[{name!r}]") for name, value in given.items()}
    values, chain_count = read_starts(PerChain(tree) if is_per_chain else tree, None)
    chains = (chain_count or 1,)
    for name, value in values.items():
        try:
            values[name] = np.broadcast_to(value, shapes[name] + chains)
        except ValueError:
            raise ValueError(
                f"init must match each shape, but {name} has {value.shape[:-1]}, not {shapes[name]}."
            ) from None
        if not is_float(start[name]):
            checks.require_each(tree[name], lambda x: x % 1 == 0, f"init[{name!r}]", "whole numbers", "")
        values[name] = values[name].astype(float if is_float(start[name]) else int)
    with jax.enable_x64(True):
        points = jax.device_get(
            evaluate_traced(trace(unconstrain, describe_one_chain(values, chains)), values)
        )
    for name, point in points.items():
        if not (is_finite := np.isfinite(point).reshape(-1, *chains).all(axis=0)).all():
            chain = int(is_finite.argmin())
            raise ValueError(
                f"init must lie inside each variable's support, but {name} is {values[name][..., chain]}"
                f"{f' in chain {chain}' * is_per_chain}."
            )
    points = move_chain_axis_first(points)
    if not is_per_chain:
        return start | {name: point[0] for name, point in points.items()}
    return PerChain({name: np.broadcast_to(x, chains + np.shape(x)) for name, x in start.items()} | points)


def check_broadcast(name: str, value: Any, shape: Shape, batch_shape: Shape, is_weighted: bool) -> None:
    """Raise if broadcasting counts each observation several times. Both shapes exclude the event axes."""
    full_shape = np.broadcast_shapes(shape, batch_shape)
    if (size := math.prod(shape)) <= 1 or (full_size := math.prod(full_shape)) == size:
        return
    # One-sided broadcasting is deliberate for a constant (a soft constraint) or under weights (a mixture).
    is_constant = value is not None and np.min(value) == np.max(value)
    if full_size == math.prod(batch_shape) and (is_weighted or is_constant):
        return
    raise ValueError(
        f"The observations of {name!r} have batch shape {shape}, which broadcasts against its distribution "
        f"and plates to {full_shape}: each would be counted {full_size // size} times. Reshape the "
        "observations or the distribution's parameters so that the shapes match."
    )


def check_support(name: str, value: np.ndarray, is_invalid: np.ndarray, event_rank: int) -> None:
    """Raise at the first row for which `is_invalid` is true."""
    if not is_invalid.any():
        return
    index = [int(i) for i in np.unravel_index(is_invalid.argmax(), is_invalid.shape)]
    row = np.broadcast_to(value, is_invalid.shape + value.shape[value.ndim - event_rank :])[*index]
    raise ValueError(
        f"The observations of {name!r} must be in its distribution's support, but {name}{index or ''} is "
        f"{str(row).replace('nan', 'NaN')} ({is_invalid.sum():,} of {is_invalid.size:,} rows are invalid). "
        "Correct or remove those rows, or change the distribution."
    )


def get_stored_group(values: dict, result: Result) -> dict:
    return jax.tree.map(np.array, values)  # a copy, since the caller may modify it
