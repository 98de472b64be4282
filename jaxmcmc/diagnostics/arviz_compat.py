"""Every call to ArviZ. It is slow to import, so each function imports it on first use."""

import re
import warnings
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from jaxmcmc.resources import count_cores

MAX_THREADS = 8  # each holds an entry's draws in float64; only the sorting runs without the GIL
SAMPLE_DIMS = ["chain", "draw"]


def compute_rank_rhat(draws: np.ndarray) -> np.ndarray:
    """`compute_rhat` for each entry of draws shaped (..., chain, draw)."""
    with ThreadPoolExecutor(min(count_cores(), MAX_THREADS)) as pool:
        values = pool.map(lambda index: compute_rhat(draws[index]), np.ndindex(draws.shape[:-2]))
        return np.reshape(list(values), draws.shape[:-2])


@np.errstate(all="ignore")
def compute_rhat(draws: np.ndarray) -> float:
    """Rank-normalised split R-hat of draws shaped (chain, draw). A single chain is split in two first."""
    if len(draws) == 1:
        draws = draws[0, : draws.size // 2 * 2].reshape(2, -1)
    if draws.shape[1] < 4:
        return np.nan
    return float(_import_array_stats().rhat(np.ascontiguousarray(draws, np.float64)))


def estimate_errors(draws: np.ndarray, num_chains: int) -> tuple[float, float, float]:
    """The bulk ESS, tail ESS and MCSE of the sd of `num_chains` chains, from a subset (chain, draw)."""
    stats, ratio = _import_array_stats(), num_chains / len(draws)
    return (
        stats.ess(draws, method="bulk") * ratio,
        stats.ess(draws, method="tail", prob=get_tail_probability()) * ratio,
        stats.mcse(draws, method="sd") / np.sqrt(ratio),
    )


def compute_interval(sample: np.ndarray) -> dict[str, float]:
    """The credible interval that ArviZ's `rcParams` select, by the column names of `arviz.summary`."""
    from arviz_base import rcParams

    kind, probability = rcParams["stats.ci_kind"], rcParams["stats.ci_prob"]
    bounds = getattr(_import_array_stats(), kind)(sample, probability)
    return {
        f"{kind}{int(probability * 100)}_{side}": bound
        for side, bound in zip(("lb", "ub"), bounds, strict=True)
    }


def get_tail_probability() -> float:
    from arviz_base import rcParams

    return float(1 - rcParams["stats.ci_prob"]) / 2


def compute_nested_rhat(draws: np.ndarray, num_superchains: int) -> float:
    """Rank-normalised nested R-hat of (chain, draw), where consecutive chains make up each superchain."""
    ids = np.arange(num_superchains).repeat(len(draws) // num_superchains)
    with np.errstate(all="ignore"):
        return float(_import_array_stats().rhat_nested(draws, ids))


def pareto_k(log_weights: np.ndarray) -> float:
    """Of independent weights. -inf if the largest are all equal, and NaN if there are too few to fit."""
    count = len(log_weights)
    if (tail := int(min(count / 5, 3 * np.sqrt(count)))) < 5:
        return np.nan
    # ArviZ sorts all that it is given, so it gets the largest, and an r_eff that keeps the tail's length.
    given = min(count, 6 * tail + 256)
    largest = np.sort(np.partition(log_weights, -given)[-given:]).astype(float)
    if not largest[-1] - largest[-tail // 4 * 3] > 1e-5 * (1 + abs(largest[-1])):
        return -np.inf
    with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
        weights = np.exp(largest - largest[-1])[None]
        k = float(_import_array_stats().pareto_khat(weights, r_eff=given / count, tail="right"))
    return np.inf if np.isnan(k) else k


def build_data_tree(groups: Mapping[str, Any], coords: Any, dims: Any, prediction_dims: Any = None) -> Any:
    """An xarray `DataTree`. xarray would drop a variable named like a dimension, so its name gains a `_`."""
    import arviz as az
    import xarray as xr

    dims_by_group = {
        "sample_stats": None,
        "predictions": prediction_dims,
        "predictions_constant_data": prediction_dims,
    }
    labelled = {
        group: _label_arrays(group, arrays, coords, dims_by_group.get(group, dims) or {})
        for group, arrays in groups.items()
    }
    # A variable has the same name in every group, since ArviZ pairs them by name.
    originals = dict.fromkeys(name for arrays in groups.values() for name in arrays)
    dims_in_group = {
        group: {dim for array in arrays.values() for dim in array.dims} for group, arrays in labelled.items()
    }
    new_names: dict[str, str] = {}
    for name in originals:
        reserved = {dim for group in groups if name in groups[group] for dim in dims_in_group[group]}
        new_name = _sanitize_name(name)
        while new_name in reserved or (new_name != name and new_name in {*originals, *new_names.values()}):
            new_name += "_"
        new_names[name] = new_name
    return xr.DataTree.from_dict(
        {
            group: az.dict_to_dataset({new_names[name]: array for name, array in arrays.items()})
            for group, arrays in labelled.items()
        }
    )


def join_chains(array: np.ndarray, chain_count: int) -> np.ndarray:
    """The chains end to end, cut into `chain_count` of equal length. The remainder is dropped."""
    total, shape = array.shape[0] * array.shape[1], array.shape[2:]
    length = total // chain_count
    return array.reshape(total, *shape)[: chain_count * length].reshape(chain_count, length, *shape)


def encode_netcdf(tree: Any) -> memoryview:
    """Uncompressed, since draws hardly shrink. Labels of a type that netCDF lacks are written as text."""

    def convert_text(dataset: Any) -> Any:
        labels = {
            dim: [_replace_invalid_characters(str(label)) for label in index]
            for dim, index in dataset.indexes.items()
            if not isinstance(index.dtype, np.dtype) or index.dtype == object
        }
        texts = {
            name: _replace_invalid_characters(x) for name, x in dataset.attrs.items() if isinstance(x, str)
        }
        return dataset.assign_coords(labels).assign_attrs(texts)

    return tree.map_over_datasets(convert_text).to_netcdf(engine="h5netcdf")


def _label_arrays(group: str, arrays: Mapping[str, np.ndarray], coords: Any, dims: Any) -> dict[str, Any]:
    """A `DataArray` for each array, with ArviZ's default names and labels where none are given."""
    import arviz as az
    import pandas as pd

    sample_dims, labelled = [] if group.endswith("_data") else SAMPLE_DIMS, {}
    sizes: dict[str, int] = {}
    for name, array in arrays.items():
        shape, given = array.shape[len(sample_dims) :], dims.get(name, ())
        axes = [given] if isinstance(given, str) else list(given)
        if len(axes) > len(shape) and axes[:2] == SAMPLE_DIMS:
            axes = axes[2:]
        if group == "log_likelihood":  # it has no event dimensions
            axes = [
                dim
                for dim, size in zip(axes, shape, strict=False)
                if size != 1 or len(coords.get(dim, [0])) == 1
            ]
        if len(axes) > len(shape):
            raise ValueError(
                f"dims gives {name!r} the dimensions {axes}, but its shape in {group} is {shape}."
            )
        own_dims = [f"{dim}_" if dim in SAMPLE_DIMS else _sanitize_name(dim) for dim in axes]
        own_coords = {dim: coords[dim] for dim in sample_dims if dim in coords and dim not in axes}
        for dim, own_dim, size in zip(axes, own_dims, shape, strict=False):
            if dim is not None and sizes.setdefault(dim, size) != size:
                raise ValueError(
                    f"dims gives {name!r} the dimension {dim!r} of length {size}, but another variable in "
                    f"{group} has it with length {sizes[dim]}."
                )
            if dim in coords and len(coords[dim]) == size:
                labels = list(coords[dim]) if isinstance(coords[dim], tuple) else coords[dim]
                own_coords[own_dim] = (
                    pd.Index(list(labels), tupleize_cols=False) if _has_tuples(labels) else labels
                )
            elif dim in coords and not group.startswith("predictions"):  # those may be of other rows
                raise ValueError(
                    f"coords has {len(coords[dim])} labels for {dim!r}, but {name!r} in {group} has length "
                    f"{size} along it."
                )
        labelled[name] = az.ndarray_to_dataarray(
            array,
            _sanitize_name(name),
            dims=own_dims,
            coords=own_coords,
            sample_dims=sample_dims,
            check_conventions=False,
        )
    return labelled


def _has_tuples(labels: Any) -> bool:
    """xarray would read these as a second axis, or as a MultiIndex whose levels may collide with names."""
    return any(isinstance(label, tuple) for label in labels)


def _sanitize_name(name: Any) -> Any:
    """In a `DataTree` and in netCDF, a name is a component of a path."""
    if not isinstance(name, str):  # ArviZ takes None for an axis
        return name
    return _replace_invalid_characters(name.replace("/", "|")) + "_" * (name in ("", ".", ".."))


def _replace_invalid_characters(text: str) -> str:
    """netCDF's text is UTF-8 that ends at the first NUL."""
    return re.sub(r"[\x00\ud800-\udfff]", "\N{REPLACEMENT CHARACTER}", text)


def _import_array_stats() -> Any:
    from arviz_stats.base import array_stats

    return array_stats
