"""A sparse Cholesky factorisation in levels, each of which eliminates coordinates that are not adjacent.

    E = (I + levels[0]) (I + levels[1]) ...        Eᵀ Q E = diag(pivots), but for a dense core

Groups need one level for each effect. A series needs one for each halving, which is cyclic reduction.
"""

from typing import NamedTuple

import numpy as np

from jaxmcmc.adaptation.hessian import MAX_DENSE_SIZE, Matrix, Pattern, color_graph

MAX_PARENT_COUNT = 24  # neighbours of an eliminated coordinate, other than dense ones; the fill is its square
MIN_LEVEL_SHARE = 1 / 32  # of the remaining coordinates; a smaller level ends the elimination


class Ordering(NamedTuple):
    levels: list[np.ndarray]  # indices, in the order of elimination
    core: np.ndarray  # the other indices, sorted
    is_fixed: np.ndarray  # (entry,); a fixed coordinate is in the core, with a precision of 1


class Factorization(NamedTuple):
    levels: list[Matrix]  # each eliminated coordinate's regression on those that remain
    basis: Matrix  # E
    pivots: np.ndarray  # (entry,); 1 in the core
    core_precision: np.ndarray  # the Schur complement


def plan_ordering(pattern: Pattern) -> Ordering:
    """Eliminate by minimum degree until the core is small or dense."""
    is_sparse, levels = pattern.colors >= len(pattern.dense), []
    remaining = np.flatnonzero(is_sparse)
    adjacency: Matrix = pattern.adjacency[remaining][:, remaining] if remaining.size else None
    while len(remaining) > MAX_DENSE_SIZE:
        parent_counts = np.diff(adjacency.indptr) - 1
        order = np.argsort(parent_counts, kind="stable")[: (parent_counts <= MAX_PARENT_COUNT).sum()]
        is_eliminated = color_graph(adjacency, order) == 0
        if is_eliminated.mean() < MIN_LEVEL_SHARE:
            break
        levels.append(remaining[is_eliminated])
        remaining, rows = remaining[~is_eliminated], adjacency[~is_eliminated]
        adjacency = rows[:, ~is_eliminated] + rows[:, is_eliminated] @ rows[:, is_eliminated].T
    return Ordering(levels, np.union1d(remaining, np.flatnonzero(~is_sparse)), pattern.colors < 0)


def factorize_precision(precision: Matrix, ordering: Ordering) -> Factorization:
    """`precision` must be symmetric. Its pivots are positive if it is positive definite."""
    size = precision.shape[0]
    levels, pivots, fixed_precision = [], np.ones(size), np.diag(ordering.is_fixed[ordering.core])
    if isinstance(precision, np.ndarray):
        return Factorization([], np.eye(size), pivots, precision + fixed_precision)

    from scipy import sparse

    basis, is_remaining = sparse.eye_array(size, format="csr"), np.ones(size, bool)
    for indices in ordering.levels:
        pivots[indices], is_remaining[indices] = precision.diagonal()[indices], False
        remainder = sparse.diags_array(1.0 * is_remaining, format="csr")
        inverse_pivots = sparse.csr_array((1 / pivots[indices], (indices, indices)), (size, size))
        level = -inverse_pivots @ precision @ remainder
        rows = remainder @ precision
        precision, basis = rows @ remainder + rows @ level, basis + basis @ level
        levels.append(level)
    return Factorization(levels, basis, pivots, select_block(precision, ordering.core) + fixed_precision)


def solve_system(factorization: Factorization, ordering: Ordering, vector: np.ndarray) -> np.ndarray:
    """Q⁻¹ `vector`."""
    solution = factorization.basis.T @ vector / factorization.pivots
    solution[ordering.core] = np.linalg.solve(factorization.core_precision, solution[ordering.core])
    return factorization.basis @ solution


def select_block(matrix: Matrix, indices: np.ndarray) -> np.ndarray:
    block = matrix[indices][:, indices]
    return block if isinstance(block, np.ndarray) else block.toarray()
