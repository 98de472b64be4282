"""Write a result as one netCDF file. docs/saving.md specifies the format, and `jm.load` reads it."""

import io
import os
import tempfile
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from jaxmcmc.diagnostics import arviz_compat
from jaxmcmc.files.archives import encode_labels, encode_seed, write_archive
from jaxmcmc.files.pytrees import describe_tree, encode_tree
from jaxmcmc.report.parts import Section
from jaxmcmc.resources import require_memory
from jaxmcmc.version import VERSION

FORMAT_VERSION = 1
ARCHIVE_GROUP, ARCHIVE_VARIABLE = "jaxmcmc", "archive"
PLAIN_ATTRIBUTES = (
    *("dtype", "num_chains", "num_warmup", "num_draws", "thin"),
    *("gradient_count", "constant_mcse", "model_data"),
)

type Groups = Mapping[str, Mapping[str, np.ndarray]]


def save_result(result: Any, groups: Groups, sections: Sequence[Section], path: Path) -> None:
    """Atomic: after a crash or a full disk, `path` is either the old file or the new one."""
    # HDF5 crashes the process after a failed write, so it writes only to memory. It copies each array once.
    sizes = [array.nbytes for arrays in groups.values() for array in arrays.values()]
    advice = "Store less with thin or keep. A checkpoint directory may be larger than memory."
    require_memory(sum(sizes) + max(sizes, default=0), f"Saving to {path.name}", advice)
    content = arviz_compat.encode_netcdf(_build_data_tree(result, groups, sections))
    path = path.resolve()  # a symbolic link stays one
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".jaxmcmc-", dir=path.parent) as directory:
        staged = Path(directory, path.name)
        with staged.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        staged.replace(path)


def compute_checksum(array: np.ndarray) -> int:
    return zlib.crc32(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)


def _build_data_tree(result: Any, groups: Groups, sections: Sequence[Section]) -> Any:
    """ArviZ's groups, and an archive of everything else that refers to their variables."""
    import xarray as xr

    stored = {
        group: {name: _convert_to_netcdf_dtype(array) for name, array in arrays.items()}
        for group, arrays in groups.items()
    }
    tree = arviz_compat.build_data_tree(stored, result.coords, result.dims)
    references = {
        group: {
            name: _refer_to_variable(f"/{group}/{variable}", groups[group][name], array)
            for (name, array), variable in zip(arrays.items(), tree[group].data_vars, strict=True)
        }
        for group, arrays in stored.items()
    }
    if result.moments:
        tree["estimates"] = xr.Dataset.from_dataframe(result.estimates().rename_axis("entry"))
    status = {"converged": int(result.converged), "problems": "\n".join(result.problems)}
    for node in tree.subtree:
        node.attrs |= status | {"inference_library": "jaxmcmc", "inference_library_version": VERSION}

    archive = io.BytesIO()
    write_archive(archive, _build_index(result, sections) | {"groups": references})
    content = xr.Variable("byte", np.frombuffer(archive.getvalue(), np.uint8))
    tree[ARCHIVE_GROUP] = xr.Dataset({ARCHIVE_VARIABLE: content})
    return tree


def _build_index(result: Any, sections: Sequence[Section]) -> dict[str, Any]:
    return {
        "version": FORMAT_VERSION,
        "attributes": {name: getattr(result, name) for name in PLAIN_ATTRIBUTES},
        "diagnostics": list(map(asdict, result.diagnostics)),
        "seed": encode_seed(result.seed),
        "draw": describe_tree(result.one_draw),
        "coords": {name: encode_labels(labels) for name, labels in result.coords.items()},
        "dims": {name: list(dims) for name, dims in result.dims.items()},
        "last_positions": encode_tree(result.last_positions),
        "adapted_params": encode_tree(result.adapted_params),
        "moments": result.moments and result.moments._asdict(),
        "stats": result.stats if result.draws is None else None,
        "sections": [section.encode_fields() for section in sections],
    }


def _convert_to_netcdf_dtype(array: np.ndarray) -> np.ndarray:
    """netCDF has no float under 32 bits, and no Python object."""
    if array.dtype.kind == "V" or array.dtype == np.float16:
        return array.astype(np.float32)
    if array.dtype == object:
        return array.astype(str)
    return array.astype(array.dtype.newbyteorder("="), copy=False)


def _refer_to_variable(variable: str, original: np.ndarray, stored: np.ndarray) -> Any:
    """netCDF encodes text and times, so the archive has its own copy of those."""
    if stored.dtype.kind not in "biufc":
        return stored
    return {
        "variable": variable,
        "shape": list(stored.shape),
        "dtype": original.dtype.name,
        "crc32": compute_checksum(stored),
    }
