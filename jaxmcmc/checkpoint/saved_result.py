"""Read the netCDF file of `Result.save`. docs/saving.md specifies the format."""

import io
import math
from copy import deepcopy
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxmcmc.checkpoint import format_v1
from jaxmcmc.diagnostics.diagnostic import Diagnostic
from jaxmcmc.diagnostics.estimates import Estimates
from jaxmcmc.model_info import Group
from jaxmcmc.report.parts import Section
from jaxmcmc.report.result_file import ARCHIVE_GROUP, ARCHIVE_VARIABLE, FORMAT_VERSION, compute_checksum
from jaxmcmc.result import Result

HDF5_SIGNATURE = b"\x89HDF\r\n\x1a\n"
RESTORE_ADVICE = ". Restore it from a copy."


def read_result(path: Path) -> tuple[Result, list[str]]:
    """The result, and a description of each damaged array, which it lacks."""
    import h5py  # below xarray, so that only the checksummed bytes are parsed

    damaged: list[str] = []
    with path.open("rb") as stream:
        if stream.read(len(HDF5_SIGNATURE)) != HDF5_SIGNATURE:
            raise ValueError(f"{path} is not a file that result.save wrote: it is not netCDF-4.")
        with format_v1.report_damage(path, RESTORE_ADVICE):
            file = h5py.File(stream)
        with file:
            index = _read_index(file, path)

            def read_array(name: str, reference: Any) -> np.ndarray | None:
                try:
                    with format_v1.report_damage(path):
                        return _read_variable(file, reference)
                except ValueError as error:
                    damaged.append(f"The array {name!r} is unreadable: {error}")
                    return None

            groups = {
                group: {name: read_array(name, reference) for name, reference in references.items()}
                for group, references in index["groups"].items()
            }
    with format_v1.report_damage(path, RESTORE_ADVICE):
        return _build_result(index, groups), damaged


def _read_index(file: Any, path: Path) -> dict[str, Any]:
    with format_v1.report_damage(path, RESTORE_ADVICE):
        if ARCHIVE_GROUP in file:
            index = format_v1.read_archive(io.BytesIO(file[ARCHIVE_GROUP][ARCHIVE_VARIABLE][()].tobytes()))
            version = int(index["version"])
        else:
            version = None
    if version is None:
        raise ValueError(
            f"{path} is not a file that result.save wrote: it has no group {ARCHIVE_GROUP!r}. "
            "Open it with arviz.from_netcdf."
        )
    if version > FORMAT_VERSION:
        raise ValueError(
            f"{path} is in format version {version}, which is newer than the {FORMAT_VERSION} that this "
            "jaxmcmc reads. Upgrade jaxmcmc."
        )
    return index


def _read_variable(file: Any, reference: Any) -> np.ndarray:
    if isinstance(reference, np.ndarray):
        return reference
    variable, shape = file[reference["variable"]], tuple(reference["shape"])
    if variable.size != math.prod(shape):
        raise ValueError(f"{variable.name} has shape {variable.shape}, but was saved with {shape}")
    if compute_checksum(array := np.asarray(variable[()])) != reference["crc32"]:
        raise ValueError(f"the checksum of {variable.name} does not match")
    return array.astype(reference["dtype"], copy=False).reshape(shape)


def _build_result(index: dict[str, Any], groups: dict[str, dict[str, Any]]) -> Result:
    draws, warmup_draws = (
        format_v1.fill_tree(index["draw"], groups.pop(name).values()) if name in groups else None
        for name in ("posterior", "warmup_posterior")
    )
    intact = {
        group: {name: array for name, array in arrays.items() if array is not None}
        for group, arrays in groups.items()
    }
    one_draw = format_v1.build_tree(index["draw"], jax.ShapeDtypeStruct)
    if draws is not None:  # a skipped leaf is None
        one_draw = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape[2:], leaf.dtype), draws)
    sections = list(map(Section.decode_fields, index["sections"]))
    return Result(
        **index["attributes"],
        draws=draws,
        warmup_draws=warmup_draws,
        stats=intact.pop("sample_stats", index["stats"]),
        diagnostics=[Diagnostic(**fields) for fields in index["diagnostics"]],
        seed=format_v1.decode_seed(index["seed"]),
        one_draw=one_draw,
        last_positions=format_v1.fill_tree(**index["last_positions"]),
        adapted_params=format_v1.fill_tree(**index["adapted_params"]),
        moments=index["moments"] and Estimates(**index["moments"]),
        coords={name: format_v1.decode_labels(labels) for name, labels in index["coords"].items()},
        dims=index["dims"],
        groups={name: Group(partial(_copy_stored, arrays), 0) for name, arrays in intact.items()},
        sections=partial(_copy_stored, sections) if sections else None,
    )


def _copy_stored(value: Any, result: Result) -> Any:
    return deepcopy(value)  # the caller may modify it
