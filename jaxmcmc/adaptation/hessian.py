"""Measure the Hessian by finite differences of the gradient, with few gradients where it is sparse.

Columns that share no row are perturbed together (Curtis, Powell and Reid 1974). The sparsity pattern comes
from group tests: a gradient entry is unchanged unless the perturbed group holds one of its neighbours.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from jaxmcmc.adaptation.curvature import Probe
from jaxmcmc.adaptation.samples import median
from jaxmcmc.protocols import Snapshot

MAX_DENSE_SIZE = 256  # coordinates; below it, the group tests cost as much as a dense Hessian
DEGREE_GROUP_COUNT = 128  # random groups, which measure degrees up to about this many
MAX_EXCESS_DEGREE = 24  # groups above the median; a column with more neighbours is measured alone
MIN_COUPLING = 1e-10  # nats over a step in both coordinates; above float64 rounding error
MAX_BATCH_ELEMENTS = 2**22  # points times entries in one evaluation: 32 MiB of float64

type Matrix = Any  # a NumPy array or a SciPy sparse array


class Pattern(NamedTuple):
    colors: np.ndarray  # (entry,): columns of one colour are perturbed together; -1 for a fixed coordinate
    dense: np.ndarray  # indices of the columns that have a colour of their own
    adjacency: Matrix = None  # among the other columns, with the diagonal; None if there are no others


def find_pattern(
    point: np.ndarray, steps: np.ndarray, free: np.ndarray, probe: Probe, max_dense_count: int
) -> Pattern | None:
    """The pattern among the coordinates `free`, or None if over `max_dense_count` columns are dense."""
    size, generator = len(point), np.random.default_rng(0)
    colors = np.full(size, -1)

    def test_groups(members: np.ndarray, groups: np.ndarray) -> np.ndarray:
        """Whether each of the `members` has a neighbour in each group."""
        labels = np.full(size, -1)
        labels[members] = groups
        # Steps of unequal length cannot cancel.
        differences = _measure_differences(point, steps * generator.uniform(0.5, 1, size), labels, probe)[2]
        return np.abs(differences[members] * steps[members, None]) > MIN_COUPLING

    dense = free
    if len(free) > MAX_DENSE_SIZE:
        degrees = test_groups(free, generator.permutation(len(free)) % DEGREE_GROUP_COUNT).sum(axis=1)
        dense = free[degrees > min(median(degrees) + MAX_EXCESS_DEGREE, 0.75 * DEGREE_GROUP_COUNT)]
        dense = free if 2 * len(dense) > len(free) else dense
    if len(dense) > max_dense_count:
        return None
    colors[dense] = np.arange(len(dense))
    if not (members := np.setdiff1d(free, dense)).size:
        return Pattern(colors, dense)

    from scipy import sparse

    # The quotient and remainder of an index identify it, and a random group rejects most false pairs.
    width = math.isqrt(len(members) - 1) + 1
    quotients, remainders = np.divmod(np.arange(len(members)), width)
    shuffled = generator.permutation(remainders)
    by_quotient, by_remainder, by_random = (
        test_groups(members, g) for g in (quotients, remainders, shuffled)
    )
    pairs = []
    for quotient, is_hit in enumerate(by_quotient.T):
        rows, columns = np.flatnonzero(is_hit), np.flatnonzero(quotients == quotient)
        is_pair = by_remainder[rows, : len(columns)] & by_random[np.ix_(rows, shuffled[columns])]
        row_indices, column_indices = np.nonzero(is_pair)
        pairs.append(members[np.stack([rows[row_indices], columns[column_indices]])])
    indices = np.hstack([*pairs, [members, members]])
    directed = sparse.csr_array((np.ones(indices.shape[1], bool), tuple(indices)), (size, size))
    adjacency = directed * directed.T
    colors[members] = len(dense) + color_graph(adjacency @ adjacency, members)[members]
    return Pattern(colors, dense, adjacency) if colors.max() < max_dense_count + MAX_DENSE_SIZE else None


def color_graph(adjacency: Matrix, order: np.ndarray) -> np.ndarray:
    """Give each vertex in `order` the least colour that no neighbour has. Other vertices get -1."""
    colors, starts, neighbours = [-1] * adjacency.shape[0], adjacency.indptr, adjacency.indices
    for vertex in order.tolist():
        used = {colors[other] for other in neighbours[starts[vertex] : starts[vertex + 1]].tolist()}
        colors[vertex] = next(color for color in range(len(used) + 1) if color not in used)
    return np.array(colors)


def measure_precision(
    pattern: Pattern, point: np.ndarray, steps: np.ndarray, probe: Probe
) -> tuple[Snapshot, Matrix]:
    """The density at `point`, and its negative Hessian by forward differences: 0 in fixed coordinates."""
    base, steps, differences = _measure_differences(point, steps, pattern.colors, probe)
    is_free = pattern.colors >= 0
    dense_columns = np.where(is_free[:, None], differences[:, : len(pattern.dense)], 0) / steps[pattern.dense]
    if pattern.adjacency is None:
        precision = np.zeros((len(point), len(point)))
        precision[:, pattern.dense] = dense_columns
        return base, precision

    from scipy import sparse

    rows, columns = pattern.adjacency.nonzero()
    values = differences[rows, pattern.colors[columns]] / steps[columns]
    dense_rows, positions = np.nonzero(dense_columns)
    dense_values, dense = dense_columns[dense_rows, positions], pattern.dense[positions]
    # A dense row sums the columns of a colour, so its entries come from the transpose.
    is_mirrored = pattern.colors[dense_rows] >= len(pattern.dense)
    values = np.r_[values, dense_values, dense_values[is_mirrored]]
    indices = np.r_[rows, dense_rows, dense[is_mirrored]], np.r_[columns, dense, dense_rows[is_mirrored]]
    return base, sparse.csr_array((values, indices), (len(point), len(point)))


def _measure_differences(
    point: np.ndarray, steps: np.ndarray, groups: np.ndarray, probe: Probe
) -> tuple[Snapshot, np.ndarray, np.ndarray]:
    """The density at `point`, the steps as rounded, and the decrease of the gradient for each group."""
    labels, rounded_steps, differences = np.arange(groups.max() + 1), np.ones(len(point)), []
    for batch in np.array_split(labels, 1 + len(labels) * len(point) // MAX_BATCH_ELEMENTS):
        is_moved = groups[:, None] == batch
        found = probe(np.column_stack([point, point[:, None] + np.where(is_moved, steps[:, None], 0)]))
        rows, columns = np.nonzero(is_moved)
        rounded_steps[rows] = found.position[rows, 1 + columns].astype(float) - found.position[rows, 0]
        differences.append(found.gradient[:, :1].astype(float) - found.gradient[:, 1:])
    return found.select_chains(0), rounded_steps, np.hstack(differences)
