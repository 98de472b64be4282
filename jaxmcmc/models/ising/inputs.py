"""Read and validate the graph, its parameters and the initial spins."""

from typing import Any

import numpy as np

from jaxmcmc import checks
from jaxmcmc.models.ising.graph import MAX_SITES
from jaxmcmc.population import PerChain


def read_finite(value: Any, name: str) -> np.ndarray:
    values = checks.convert_to_array(value, name)
    checks.require_each(values, np.isfinite, name, "finite", "Use a large number in place of infinity.")
    return values


def read_broadcast(value: Any, name: str, shape: tuple[int, ...], rule: str) -> np.ndarray:
    values = read_finite(value, name)
    if values.shape not in ((), shape[-1:], shape):
        raise ValueError(f"{name} must be {rule}, with shape {shape}, but has shape {values.shape}.")
    return np.broadcast_to(values.astype(float), shape)


def read_edges(value: Any, num_sites: int | None) -> tuple[np.ndarray, int]:
    edges = checks.convert_to_array(value, "edges")
    edges = edges if edges.size else np.zeros((0, 2), int)
    if edges.ndim != 2 or edges.shape[1] != 2:
        raise ValueError(f"edges must be pairs of sites, shaped (edge, 2), but has shape {edges.shape}.")
    if num_sites is None and not edges.size:
        raise ValueError("edges is empty, so the number of sites is unknown. Pass num_sites.")
    limit = MAX_SITES if num_sites is None else checks.require_count("num_sites", num_sites)
    if limit > MAX_SITES:
        raise ValueError(f"num_sites must be at most {MAX_SITES:,}, but is {limit:,}.")
    checks.require_each(
        edges,
        lambda x: (x >= 0) & (x < limit) & (x == np.floor(x)),
        name="edges",
        rule=f"integers from 0 to {limit - 1:,}",
        advice="Number the sites from 0, and check the length of field.",
    )
    if (loops := np.flatnonzero(edges[:, 0] == edges[:, 1])).size:
        raise ValueError(
            f"edges must join two sites, but edges[{loops[0]}] joins site {edges[loops[0], 0]} to itself. "
            "Remove that edge."
        )
    return edges.astype(np.int32), num_sites or int(edges.max()) + 1


def read_start(init: Any, num_sites: int, num_values: int | None) -> Any:
    if init is None:  # a value with no effect on its neighbours, so the first sweep is a random start
        return np.full(num_sites, 0 if num_values is None else -1, np.int32)
    is_per_chain = isinstance(init, PerChain)
    value = checks.convert_to_array(init.tree if is_per_chain else init, "init")
    shape = (*value.shape[:1], num_sites) if is_per_chain else (num_sites,)
    allowed, rule = (
        ([-1, 1], "-1 or 1") if num_values is None else (range(num_values), f"0 to {num_values - 1}")
    )
    checks.require_each(value, lambda x: np.isin(x, allowed), "init", rule, "Or omit init.")
    if value.shape not in (shape, () if not is_per_chain else shape):
        raise ValueError(f"init must have a value per site, shape {shape}, but has shape {value.shape}.")
    start = np.broadcast_to(value, shape).astype(np.int32)
    return PerChain(start) if is_per_chain else start
