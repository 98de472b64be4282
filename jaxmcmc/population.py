"""The initial positions of the chains."""

from dataclasses import dataclass

import jax
import numpy as np

from jaxmcmc import checks
from jaxmcmc.trees import PyTree, flatten_with_names


@dataclass(frozen=True, eq=False)
class PerChain:
    """As `init`: an initial position for each chain.

    Args:
        tree: A position whose every leaf has a leading axis of chains.
    """

    tree: PyTree


def read_starts(init: PyTree, num_chains: int | None) -> tuple[PyTree, int | None]:
    """NumPy leaves (..., chain), with one chain if all share a start; and the number of chains, if known."""
    tree = init.tree if isinstance(init, PerChain) else init
    if any(isinstance(leaf, PerChain) for leaf in jax.tree.leaves(tree)):
        raise TypeError("PerChain must wrap the whole of init, but is inside it. Write PerChain({...}).")
    if isinstance(init, PerChain) and isinstance(tree, list) and all(map(np.isscalar, tree)):
        tree = np.asarray(tree)  # a list of numbers can only mean one per chain
    tree = jax.tree.map(np.asarray, checks.read_position(tree))
    if not isinstance(init, PerChain):
        return jax.tree.map(lambda leaf: leaf[..., None], tree), num_chains

    source = "num_chains"
    for name, leaf in flatten_with_names(tree, "init").items():
        if leaf.ndim == 0:
            raise ValueError(f"PerChain needs a leading axis of chains, but {name} is a single number.")
        if num_chains is None:
            num_chains, source = len(leaf), f"the length of {name}"
        if len(leaf) != num_chains:
            raise ValueError(
                f"PerChain must hold a start for each of {num_chains} chains ({source}), but {name} has "
                f"{len(leaf)}. Give every leaf that many rows, and leave num_chains out to use them all."
            )
    return jax.tree.map(lambda leaf: np.moveaxis(leaf, 0, -1), tree), num_chains
