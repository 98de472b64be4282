"""A zip archive of JSON and arrays, as checkpoints and saved results hold. Nothing is pickled."""

import json
import zipfile
from typing import IO, Any

import jax
import numpy as np

INDEX_MEMBER = "index.json"


def write_archive(file: IO[bytes], index: dict[str, Any]) -> None:
    """`format_v1.read_archive` is the inverse. Arrays may be anywhere in the dicts and lists of `index`."""
    with zipfile.ZipFile(file, "w") as archive:

        def write_array(value: np.ndarray | np.generic) -> dict[str, str]:
            name = f"{len(archive.filelist)}.npy"
            with archive.open(name, "w", force_zip64=True) as member:
                np.lib.format.write_array(member, np.asarray(value), allow_pickle=False)
            # The .npy format has no name for types such as bfloat16.
            dtype = {"dtype": value.dtype.name} if value.dtype.kind == "V" else {}
            return {"$scalar" if isinstance(value, np.generic) else "$array": name, **dtype}

        def encode(value: Any) -> Any:
            if isinstance(value, dict):
                return {name: encode(item) for name, item in value.items()}
            if isinstance(value, list):
                return list(map(encode, value))
            return write_array(value) if isinstance(value, np.ndarray | np.generic) else value

        archive.writestr(INDEX_MEMBER, json.dumps(encode(index)))


def encode_seed(seed: Any) -> Any:
    if isinstance(seed, jax.Array) and jax.dtypes.issubdtype(seed.dtype, jax.dtypes.prng_key):
        impl = str(jax.random.key_impl(seed))
        return {"key": np.asarray(jax.random.key_data(seed)), "impl": impl}
    return np.asarray(seed) if np.ndim(seed) else int(seed)


def encode_labels(values: Any) -> np.ndarray:
    """Numbers, strings and timestamps keep their type. Any other label becomes its text."""
    if isinstance(values, np.ndarray) and values.dtype != object and values.ndim == 1:
        return values
    if not all(isinstance(value, str) for value in values):
        import pandas as pd

        index = pd.Index(list(values), tupleize_cols=False)
        if isinstance(index.dtype, np.dtype) and index.dtype != object:
            return index.to_numpy()
    return np.array([str(value) for value in values], str)
