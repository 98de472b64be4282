"""The ArviZ groups of a NumPyro model: log likelihood, posterior predictive and observed data."""

import math
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmcmc import checks
from jaxmcmc.bridges import common
from jaxmcmc.bridges.numpyro_sites import Model, Site
from jaxmcmc.model_info import Group
from jaxmcmc.precision import evaluate_traced, use_precision
from jaxmcmc.result import MAX_DEFAULT_GROUP_ELEMENTS, Result
from jaxmcmc.trace_cache import TraceCache, copy_arrays
from jaxmcmc.tracing import Traced, trace
from jaxmcmc.trees import describe, uses_float64


def label_unmasked_rows(sites: dict[str, Site]) -> tuple[dict[str, Any], dict[str, list[str]]]:
    """Coordinates and dimensions of masked sites, whose groups have one axis over the unmasked rows."""
    masked = {name: site for name, site in sites.items() if site.mask is not None}
    coords = {f"{name}_row": np.flatnonzero(site.mask) for name, site in masked.items()}
    return coords, {
        name: [f"{name}_row", *s.dims[len(s.dims) - s.event_rank :]] for name, s in masked.items()
    }


class GroupBuilder:
    """Builds the groups of each result from one trace of the model per precision."""

    def __init__(self, model: Model, sites: dict[str, Site]) -> None:
        self._model, self._sites, self._traces = model, sites, TraceCache()

    def trace_groups(self, dtype: str | None, data: dict | None) -> tuple[Traced, dict[str, Any]]:
        """The program, which holds copies of the arrays that the model closes over, and its draw's shapes."""
        with use_precision(dtype):
            data = checks.cast_to_working_precision(data, "data")
            latent = {name: site for name, site in self._sites.items() if site.start is not None}
            draw = describe(
                {name: jax.ShapeDtypeStruct(s.shape, s.start.dtype) for name, s in latent.items()}
            )
            names = [name for name, site in self._sites.items() if site.role == "observed"]

            def trace_model() -> Traced:
                function = partial(_compute_groups, self._model, names)
                return copy_arrays(trace(function, np.zeros(2, np.uint32), draw, data=data), shared=data)

            return self._traces.get_or_trace(uses_float64(), data, trace_model), draw

    def build_groups(self, sites: dict[str, Site], data: dict | None, result: Result) -> dict[str, Group]:
        """`sites` are the observed sites for these `data`."""
        sites = {name: site for name, site in sites.items() if site.mask is None or site.mask.any()}
        if not sites:
            return {}
        traced, draw = self.trace_groups(result.dtype, data)
        values = {name: site.value for name, site in sites.items() if site.value is not None}
        if len(values) < len(sites):
            first = {name: result.draws[name][0, 0].astype(like.dtype) for name, like in draw.items()}
            with use_precision(result.dtype):
                groups = jax.device_get(evaluate_traced(traced, np.zeros(2, np.uint32), first))
            values = groups["observed_data"] | values
        observed = {name: _select_rows(site, values[name], site.event_rank) for name, site in sites.items()}
        size = sum(math.prod(site.shape) for site in sites.values())
        return {
            name: Group(TracedGroup(name, traced, draw, sites, result, size), size)
            for name in ("log_likelihood", "posterior_predictive")
            if traced.returns[name].keys() & sites.keys()
        } | {"observed_data": Group(partial(common.get_stored_group, observed), 0)}


@dataclass(frozen=True, eq=False)
class TracedGroup:
    """Computes one group on demand. A traced program cannot be pickled, so a pickle holds its values."""

    name: str
    traced: Traced
    one_draw: dict[str, Any]  # shapes and dtypes of the latent sites
    sites: dict[str, Site]
    result: Result
    entries_per_draw: int

    def __call__(self, result: Result) -> dict:
        def compute_group(key: jax.Array, draw: dict) -> dict:
            latent = {name: draw[name].astype(like.dtype) for name, like in self.one_draw.items()}
            values = self.traced(jax.random.key_data(key), latent)[self.name]
            return {
                name: _select_rows(site, values[name], site.event_rank * (self.name != "log_likelihood"), jnp)
                for name, site in self.sites.items()
                if name in values
            }

        return result.map(compute_group, seed=result.seed)

    def __reduce__(self) -> tuple:
        count = self.entries_per_draw * self.result.num_chains * self.result.num_draws
        if count > MAX_DEFAULT_GROUP_ELEMENTS:
            return partial, (_raise_not_pickled, self.name, count)
        return partial, (common.get_stored_group, self(self.result))

    def __deepcopy__(self, memo: dict) -> TracedGroup:
        return self


def _raise_not_pickled(name: str, count: int, result: Result) -> None:
    raise ValueError(
        f"This result was pickled without {name}, which has {count:,} entries. "
        f"Call to_arviz({name}=True) on the original result, and save its value."
    )


def _compute_groups(
    model: Model, names: list[str], key_data: Any, draw: dict, data: dict | None = None
) -> dict:
    from numpyro import handlers

    model_trace = handlers.trace(handlers.substitute(model, draw)).get_trace(data)
    key = jax.random.wrap_key_data(key_data, impl="threefry2x32")  # the only kind that every sampler takes
    log_likelihood, predictive, observed = {}, {}, {}
    for index, name in enumerate(names):
        distribution, observed[name] = model_trace[name]["fn"], model_trace[name]["value"]
        log_likelihood[name] = distribution.log_prob(observed[name])
        with suppress(Exception):  # a distribution needs no working sampler for MCMC
            expanded = distribution.expand(jnp.shape(log_likelihood[name]))
            predictive[name] = expanded.sample(jax.random.fold_in(key, index))
    return {"log_likelihood": log_likelihood, "posterior_predictive": predictive, "observed_data": observed}


def _select_rows(site: Site, value: Any, event_rank: int, namespace: Any = np) -> Any:
    if site.mask is None:
        return value
    return namespace.broadcast_to(value, site.mask.shape + site.shape[len(site.shape) - event_rank :])[
        site.mask
    ]
