"""Graphs, and their partition into independent sets of sites that a sweep updates in parallel."""

from typing import Any, NamedTuple

import numpy as np

from jaxmcmc import checks

MAX_SITES = 2**24
STAGE_LINKS = 2**11  # neighbours read in one stage, so that it stays in the cache


class Stages(NamedTuple):
    """Sets of sites of similar degree, padded to one size. No edge joins two sites of a stage."""

    sites: Any  # (stage, site); padding is past the last site
    neighbours: Any  # (stage, neighbour, site)
    weights: Any  # (stage, neighbour, site); padding is 0
    field: Any  # (stage, site, ...)


def lattice(rows: int, columns: int, periodic: bool = True) -> np.ndarray:
    """The edges (edge, 2) of a square lattice, with sites numbered row by row. Each edge appears once.

    Args:
        rows: The number of rows.
        columns: The number of columns.
        periodic: Join the opposite boundaries, along each side longer than 2.
    """
    shape = checks.require_count("rows", rows), checks.require_count("columns", columns)
    if shape[0] * shape[1] > MAX_SITES:
        raise ValueError(f"rows * columns must be at most {MAX_SITES:,}, but is {shape[0] * shape[1]:,}.")
    sites, edges = np.arange(rows * columns).reshape(shape), []
    for grid in sites.T, sites:
        wraps = periodic and len(grid) > 2  # a side of length 2 already has that edge
        pairs = np.stack([grid, np.roll(grid, -1, axis=0)], axis=-1)
        edges.append((pairs if wraps else pairs[:-1]).reshape(-1, 2))
    return np.concatenate(edges)


def colour(edges: np.ndarray, num_sites: int) -> np.ndarray:
    """Give each site the lowest colour that its neighbours lack, taking the highest degrees first.

    Args:
        edges: Pairs of sites, shaped (edge, 2).
        num_sites: The number of sites.
    """
    _, neighbours, offsets, degrees = _build_adjacency(edges, num_sites)
    colours, targets = [-1] * num_sites, neighbours.tolist()
    order = np.argsort(-degrees, kind="stable")
    for site, offset, degree in zip(
        *(x.tolist() for x in (order, offsets[order], degrees[order])), strict=True
    ):
        used, choice = {colours[other] for other in targets[offset : offset + degree]}, 0
        while choice in used:
            choice += 1
        colours[site] = choice
    return np.array(colours)


def _build_adjacency(edges: np.ndarray, num_sites: int) -> tuple[np.ndarray, ...]:
    """Directed links sorted by source: their edges and targets, and each site's offset and degree."""
    sources = edges.ravel()
    links, degrees = np.argsort(sources, kind="stable"), np.bincount(sources, minlength=num_sites)
    return links // 2, sources[links ^ 1], np.cumsum(degrees) - degrees, degrees


def plan_stages(edges: np.ndarray, weights: np.ndarray, field: np.ndarray) -> list[Stages]:
    """Sites are grouped by degree to within a factor of two, so a sweep costs in proportion to the edges."""
    num_sites = len(field)
    linked_edges, neighbours, offsets, degrees = _build_adjacency(edges, num_sites)
    # Link -1 is padding, with a weight of 0.
    neighbours, weights = np.pad(neighbours, (0, 1)), np.pad(weights[linked_edges], (0, 1))
    colours, degree_bins = colour(edges, num_sites), np.ceil(np.log2(np.maximum(degrees, 4)))

    plans = []
    for degree_bin in np.unique(degree_bins):
        members = np.flatnonzero(degree_bins == degree_bin)
        members = members[np.argsort(colours[members], kind="stable")]
        _, sizes = np.unique(colours[members], return_counts=True)
        degree = max(degrees[members].max(), 1)
        size = _choose_stage_size(sizes, max(STAGE_LINKS // degree, 1))
        sites = np.concatenate(
            [
                np.pad(colour_class, (0, -len(colour_class) % size), constant_values=num_sites).reshape(
                    -1, size
                )
                for colour_class in np.split(members, np.cumsum(sizes)[:-1])
            ]
        )
        clipped, rank = np.minimum(sites, num_sites - 1), np.arange(degree)[:, None]
        links = np.where(rank < degrees[clipped][:, None], offsets[clipped][:, None] + rank, -1)
        plans.append(
            Stages(sites.astype(np.int32), neighbours[links].astype(np.int32), weights[links], field[clipped])
        )
    return plans


def _choose_stage_size(colour_sizes: np.ndarray, max_size: int) -> int:
    """The largest size that adds at most a quarter in padding."""
    sizes = np.arange(1, min(max_size, colour_sizes.max()) + 1)
    padding = (-colour_sizes[:, None] % sizes).sum(axis=0)
    return int(sizes[4 * padding <= colour_sizes.sum()].max())
