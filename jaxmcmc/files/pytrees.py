"""Pytrees as plain data for files: a description of their structure, or their leaves by key path."""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jaxmcmc.trees import PyTree

LENGTH_SUFFIX = "#"  # after the key path of a list


def describe_tree(tree: PyTree) -> Any:
    """The structure, shapes and dtypes as JSON data, which `format_v1.build_tree` reads."""
    if tree is None:
        return None
    if jax.tree_util.all_leaves([tree]):
        return {"shape": list(tree.shape), "dtype": np.dtype(tree.dtype).name}
    children = jax.tree.leaves_with_path(tree, is_leaf=lambda node: node is not tree)
    items = [describe_tree(child) for _, child in children]
    if type(tree) in (list, tuple):
        return {"type": type(tree).__name__, "items": items}
    keys = [jax.tree_util.keystr(path, simple=True) for path, _ in children]
    if isinstance(tree, tuple) and hasattr(tree, "_fields"):
        return {"type": "namedtuple", "name": type(tree).__name__, "keys": keys, "items": items}
    if type(tree) is dict and any(all(type(key) is kind for key in tree) for kind in (str, int)):
        return {"type": "dict", "keys": sorted(tree), "items": items}
    return {"type": "fields", "keys": keys, "items": items}


def encode_tree(tree: PyTree) -> dict[str, Any]:
    """`format_v1.fill_tree(**encoded)` is the inverse."""
    return {"spec": describe_tree(tree), "leaves": jax.tree.leaves(tree)}


def iterate_leaves(tree: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """The leaves by key path, and the length of each list. `None` has no entry."""
    if type(tree) is list:
        yield path + LENGTH_SUFFIX, len(tree)
    if jax.tree_util.all_leaves([tree]):
        yield path, tree
    elif tree is not None:
        for child_path, child in _list_children(tree, path):
            yield from iterate_leaves(child, child_path)


def flatten_tree(tree: Any) -> dict[str, Any]:
    """`iterate_leaves`, with copies of the arrays. They keep their memory order, which affects rounding."""
    return {
        path: np.array(leaf, order="K") if isinstance(leaf, np.ndarray | jax.Array) else leaf
        for path, leaf in iterate_leaves(tree)
    }


def restore_tree(template: Any, flat: dict[str, Any], path: str = "") -> Any:
    """The inverse of `flatten_tree`. The lengths of lists, and which leaves are `None`, come from `flat`."""
    if path in flat:
        return jax.numpy.asarray(flat[path]) if isinstance(template, jax.Array) else flat[path]
    if (length := flat.get(path + LENGTH_SUFFIX)) is not None:
        items = [*template, *template[-1:] * length] if template else [None] * length
        return [restore_tree(items[index], flat, f"{path}.{index}") for index in range(length)]
    if template is None or jax.tree_util.all_leaves([template]):
        return None
    structure = jax.tree.structure(template, is_leaf=lambda node: node is not template)
    children = _list_children(template, path)
    return jax.tree.unflatten(
        structure, [restore_tree(child, flat, child_path) for child_path, child in children]
    )


def match_structure(template: PyTree, tree: PyTree, name: str) -> PyTree:
    """The leaves of `tree` in the classes of `template`, by key path. A loaded tree has generic classes.

    A leaf that `tree` lacks is `None`. One that `template` has no key path for raises `ValueError`.
    """
    flat = dict(iterate_leaves(tree, name))
    restored = restore_tree(template, flat, name)
    if unknown := flat.keys() - dict(iterate_leaves(restored, name)):
        raise ValueError(f"{name} has the unexpected leaf {min(unknown)}.")
    return restored


def _list_children(node: Any, path: str) -> list[tuple[str, Any]]:
    children = jax.tree.leaves_with_path(node, is_leaf=lambda child: child is not node)
    return [
        (f"{path}.{jax.tree_util.keystr(keys, simple=True)}".removeprefix("."), child)
        for keys, child in children
    ]
