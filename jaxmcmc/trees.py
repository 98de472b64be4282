"""Positions as pytrees: naming their entries, and stacking them as rows of one matrix."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np

type PyTree = Any
type Shape = tuple[int, ...]


def flatten_with_names(tree: PyTree, root: str = "x") -> dict[str, Any]:
    """The leaves in pytree order, under names such as `mu` and `layer.weights`. A bare array is `root`."""
    named: dict[str, Any] = {}
    for path, leaf in jax.tree.leaves_with_path(tree):
        name = jax.tree_util.keystr(path, simple=True, separator=".")
        if not path or isinstance(path[0], jax.tree_util.SequenceKey):
            name = f"{root}.{name}".rstrip(".")
        while name in named:  # {"a.b": ..., "a": {"b": ...}} must not lose a leaf
            name += "_"
        named[name] = leaf
    return named


def get_entry_name(tree: PyTree, row: int, labels: Mapping[str, Sequence[str]]) -> str:
    """The name, such as `weights[2, 0]`, of the `row`th scalar. `labels` names the entries of some leaves."""
    for name, leaf in flatten_with_names(tree).items():
        if row >= leaf.size:
            row -= leaf.size
        elif name in labels:
            return f"{name}[{labels[name][row]}]"
        else:
            index = [int(i) for i in np.unravel_index(row, leaf.shape)]
            return f"{name}{index}" if index else name
    raise IndexError(row)


def count_entries(tree: PyTree) -> int:
    return sum(math.prod(leaf.shape) for leaf in jax.tree.leaves(tree))


def count_bytes(tree: PyTree) -> int:
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def describe(tree: PyTree) -> PyTree:
    """Shapes and dtypes alone, canonicalized and without weak types."""
    canonicalize = partial(jax.dtypes.canonicalize_dtype, allow_extended_dtype=True)
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, canonicalize(leaf.dtype)), tree)


def describe_one_chain(tree: PyTree, chains: Shape) -> PyTree:
    """The shapes and dtypes of one chain's slice of leaves shaped (..., *chains)."""
    return jax.tree.map(
        lambda leaf: jax.ShapeDtypeStruct(leaf.shape[: leaf.ndim - len(chains)], leaf.dtype), describe(tree)
    )


def describe_one_draw(draws: PyTree) -> PyTree:
    """The shapes and dtypes of one row of leaves shaped (draw, ...)."""
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape[1:], leaf.dtype), draws)


def stack_entries(tree: PyTree, chains: Shape) -> jax.Array:
    """The rows (entry, *chains) of leaves shaped (..., *chains)."""
    return jax.numpy.concatenate([leaf.reshape(-1, *chains) for leaf in jax.tree.leaves(tree)])


def unstack_entries(rows: Any, like: PyTree, chains: Shape = ()) -> PyTree:
    """Split `rows`, shaped (entry, *chains), into the leaves of `like`, which end in the same `chains`."""
    pieces, start = [], 0
    for leaf in jax.tree.leaves(like):
        stop = start + math.prod(leaf.shape[: leaf.ndim - len(chains)])
        pieces.append(rows[start:stop].reshape(leaf.shape))
        start = stop
    return jax.tree.unflatten(jax.tree.structure(like), pieces)


def is_float(leaf: Any) -> bool:
    return bool(jax.dtypes.issubdtype(leaf.dtype, np.floating))


def uses_float64() -> bool:
    return bool(jax.dtypes.canonicalize_dtype(float) == np.float64)


def convert_to_floats(tree: PyTree) -> PyTree:
    dtype = jax.dtypes.canonicalize_dtype(float)
    return jax.tree.map(lambda leaf: leaf if is_float(leaf) else leaf.astype(dtype), tree)


def align_with_entries(values: Any, chains: Shape) -> Any:
    """Shape one value per entry so that it broadcasts against (entry, *chains)."""
    return values.reshape(-1, *(1 for _ in chains))


def concatenate_chains(*trees: PyTree) -> PyTree:
    """Join NumPy leaves (..., chain) along their chain axis."""
    return jax.tree.map(lambda *leaves: np.concatenate(leaves, -1), *trees)


def move_chain_axis_first(tree: PyTree) -> PyTree:
    """Views shaped (chain, ...), as users see them, of NumPy arrays shaped (..., chain)."""
    return jax.tree.map(lambda leaf: np.moveaxis(leaf, -1, 0), tree)
