"""Gather and scatter rows of arrays (entry, chain), of JAX or NumPy. No function changes its arguments."""

from typing import Any

import numpy as np

UNCHECKED: dict[str, Any] = {"mode": "promise_in_bounds", "wrap_negative_indices": False}

type Array = Any


def take_rows(array: Array, rows: Array) -> Array:
    return array[rows] if isinstance(array, np.ndarray) else array.at[rows].get(**UNCHECKED)


def set_rows(array: Array, rows: Array, values: Array) -> Array:
    if not isinstance(array, np.ndarray):
        return array.at[rows].set(values, unique_indices=True, **UNCHECKED)
    array = array.copy()
    array[rows] = values
    return array


def add_rows(array: Array, rows: Array, values: Array) -> Array:
    """`rows` may repeat."""
    if not isinstance(array, np.ndarray):
        return array.at[rows].add(values, **UNCHECKED)
    from scipy import sparse

    count = len(rows)  # `np.add.at` is ten times slower than this product
    return (
        array
        + sparse.csc_array((np.ones(count, array.dtype), rows, np.arange(count + 1)), (len(array), count))
        @ values
    )
