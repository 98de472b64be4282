"""Reuse traced functions with other data. A traced function holds the data's arrays themselves as leaves."""

from collections.abc import Callable, Hashable

import jax
import numpy as np

from jaxmcmc.jax_compat import Jaxpr, Literal, jaxprs_in_params
from jaxmcmc.tracing import Traced
from jaxmcmc.trees import PyTree


def replace_leaves(tree: PyTree, old: PyTree, new: PyTree) -> PyTree:
    """Replace each leaf of `tree` that is a leaf of `old`, by identity, with its counterpart in `new`."""
    replacements = dict(zip(map(id, jax.tree.leaves(old)), jax.tree.leaves(new), strict=True))
    return jax.tree.map(lambda leaf: replacements.get(id(leaf), leaf), tree)


def copy_arrays(tree: PyTree, shared: PyTree = None) -> PyTree:
    """Copy the NumPy leaves of `tree`, which their owner may modify, except those that are in `shared`."""
    for node in jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, Traced)):
        if isinstance(node, Traced):
            _copy_embedded_arrays(node.program.jaxpr)
    shared_ids = set(map(id, jax.tree.leaves(shared)))
    arrays = {
        id(x): x for x in jax.tree.leaves(tree) if isinstance(x, np.ndarray) and id(x) not in shared_ids
    }
    return replace_leaves(tree, list(arrays.values()), [array.copy() for array in arrays.values()])


def _copy_embedded_arrays(jaxpr: Jaxpr) -> None:
    """Literals and the constants of nested jaxprs are views of the user's arrays."""
    for variable in [*jaxpr.outvars, *(operand for equation in jaxpr.eqns for operand in equation.invars)]:
        if isinstance(variable, Literal) and isinstance(variable.val, np.ndarray):
            variable.val = variable.val.copy()
    for body in (body for equation in jaxpr.eqns for body in jaxprs_in_params(equation.params)):
        body.consts[:] = copy_arrays(body.consts)
        _copy_embedded_arrays(body)


class TraceCache:
    def __init__(self) -> None:
        self._entries: dict[Hashable, tuple[PyTree, PyTree]] = {}

    def __len__(self) -> int:
        return len(self._entries)

    def freeze(self) -> None:
        """Copy the arrays that the traced functions closed over."""
        self._entries = {key: (copy_arrays(tree, data), data) for key, (tree, data) in self._entries.items()}

    def get_or_trace(self, key: Hashable, data: PyTree, trace: Callable[[], PyTree]) -> PyTree:
        """The result of `trace`, which reads `data`. It is called only for the first use of `key`."""
        if key not in self._entries:
            self._entries[key] = trace(), data
        return replace_leaves(*self._entries[key], data)
