"""Sample an Ising or Potts model."""

from functools import partial
from typing import Any

import jax
import numpy as np

from jaxmcmc import checks
from jaxmcmc.kernels.exact import Exact
from jaxmcmc.model_info import ModelInfo, compute_max_sweeps
from jaxmcmc.models.ising.graph import plan_stages
from jaxmcmc.models.ising.inputs import read_broadcast, read_edges, read_finite, read_start
from jaxmcmc.models.ising.model import Model, logdensity, sweep
from jaxmcmc.options import Options
from jaxmcmc.population import PerChain
from jaxmcmc.result import Result
from jaxmcmc.sampling import sample_model

MAX_MONITORED_SITES = 256
MAX_VALUES = 2**12


def sample(
    edges: Any,
    weights: Any = 1.0,
    field: Any = 0.0,
    *,
    inverse_temperature: float = 1.0,
    num_values: int | None = None,
    num_sites: int | None = None,
    init: Any = None,
    **options: Any,
) -> Result:
    """Draw spins of ±1, or with `num_values` Potts values from 0, shaped (chain, draw, site).

    Args:
        edges: Pairs of sites numbered from 0, shaped (edge, 2). A pair listed twice counts twice.
        weights: A number, or one per edge.
        field: A number, or one per site. For Potts, one per value, or shaped (site, value).
        inverse_temperature: It multiplies `weights` and `field`.
        num_values: The number of Potts values. None gives the Ising model.
        num_sites: By default the length of `field`, or one more than the largest site in `edges`.
        init: A value for all sites or for each; `PerChain` of (chain, site); or a `Result`. By default
            starts are random. With a shared value the search chains still are, to detect other phases.
        **options: Those of `jm.sample`, except `kernel`.
    """
    if "kernel" in options:
        raise TypeError("ising.sample takes no kernel: it always makes Gibbs sweeps.")
    settings = Options(kernel=Exact(sweep), **options)
    if num_values is not None and checks.require_count("num_values", num_values, 2) > MAX_VALUES:
        raise ValueError(f"num_values must be at most {MAX_VALUES}, but got {num_values}.")
    field = read_finite(field, "field")
    if num_sites is None and field.ndim == (1 if num_values is None else 2):
        num_sites = len(field)
    edges, num_sites = read_edges(edges, num_sites)
    if num_values is not None and field.ndim == 0 and field != 0:
        raise ValueError(
            f"field must have a number for each of the {num_values} Potts values, but is {field}."
        )
    beta = read_broadcast(inverse_temperature, "inverse_temperature", (), "one number")
    weights = beta * read_broadcast(weights, "weights", (len(edges),), "a number, or one per edge")
    shape = (num_sites,) if num_values is None else (num_sites, num_values)
    field = beta * read_broadcast(field, "field", shape, "a number, or one per site (for Potts, per value)")
    start = read_start(
        PerChain(init.last_positions) if isinstance(init, Result) else init, num_sites, num_values
    )

    monitored_sites = np.sort(np.random.default_rng(0).permutation(num_sites)[:MAX_MONITORED_SITES])
    model_info = ModelInfo(
        labels={"x": list(map(str, monitored_sites))},
        dims={} if settings.keep_function else {"x": ["site"]},
        monitor=partial(_select_monitored, sites=monitored_sites)
        if num_sites > MAX_MONITORED_SITES
        else None,
        search_start=read_start(None, num_sites, num_values),
        min_chains=64 if num_sites * (num_values or 1) <= 2**18 else 32,
        max_steps=compute_max_sweeps(1 + (num_sites + len(edges)) // 8),
    )
    model = Model(edges, weights, field, plan_stages(edges, weights, field))
    return sample_model(logdensity, start, model, settings, model_info)


def _select_monitored(spins: jax.Array, sites: np.ndarray) -> dict[str, jax.Array]:
    """On a large graph, monitoring every site would cost more than the sweeps."""
    return {"sum_of_all_sites": spins.sum(), "x": spins[sites]}
