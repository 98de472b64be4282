"""Describe a NumPyro model's sites and validate its observations, from one trace of the model."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxmcmc.bridges import common
from jaxmcmc.jax_compat import Tracer
from jaxmcmc.partial_evaluation import evaluate_known
from jaxmcmc.precision import evaluate_traced
from jaxmcmc.trace_cache import copy_arrays
from jaxmcmc.tracing import trace
from jaxmcmc.transforms import get_base_constraint, get_bounds, get_transform
from jaxmcmc.trees import Shape, uses_float64

type Model = Callable[[dict | None], Any]  # a NumPyro model whose only argument is the replaceable data


class Site(NamedTuple):
    role: str  # "continuous", "discrete", "observed" or "deterministic"
    shape: Shape
    dims: list[str]
    event_rank: int = 0
    start: Any = None  # of a latent site, in unconstrained space
    bounds: Any = None  # of a continuous site
    value: Any = None  # of an observed site, unless it depends on a latent one
    mask: Any = None  # of an observed site's log probabilities, if some are masked by a fixed mask
    is_angle: bool = False
    is_marked: bool = False  # for enumeration


def inspect_model(
    model: Model, default_data: dict | None
) -> tuple[Model, Callable[[dict | None], dict[str, Site]]]:
    """The model with fixed parameters and PRNG key, as by `initialize_model`, and `describe_sites(data)`.

    `describe_sites` validates the observations, and does not trace the model again.
    """
    from numpyro import handlers, primitives

    class DefaultKey(primitives.Messenger):
        def process_message(self, message: dict) -> None:
            if message["type"] == "prng_key" and message["value"] is None:
                message["value"] = jax.random.key(0)

    model_trace: dict[str, dict] = {}
    arrays: dict[str, Any] = {}
    data_tracers: dict[str, Any] = {}

    def collect_tracers(data: dict | None = None) -> list[Any]:  # an eager run would compile each operation
        model_trace.update(handlers.trace(seed_model(model)).get_trace(data))
        arrays.update(copy_arrays({name: _collect_arrays(site) for name, site in model_trace.items()}))
        data_tracers.update(data or {})
        return list(filter(_is_traced, jax.tree.leaves(arrays)))

    def substitute_tracers(values: list[Any], data: dict | None) -> dict[str, Any]:
        replacements = dict(zip(map(id, filter(_is_traced, jax.tree.leaves(arrays))), values, strict=True))
        # Observations that are the data themselves keep their original precision.
        replacements |= {id(tracer): data[name] for name, tracer in data_tracers.items() if data}
        return jax.tree.map(lambda leaf: replacements.get(id(leaf), leaf), arrays)

    traced, is_float64 = trace(collect_tracers, data=default_data), uses_float64()
    traced = copy_arrays(traced, shared=default_data)
    constants = traced.captured[: len(traced.captured) - len(default_data or {})]

    def evaluate_arrays(data: dict | None) -> dict[str, Any]:
        with jax.enable_x64(is_float64):
            values = evaluate_known(traced.program.jaxpr, [*constants, *jax.tree.leaves(data)])
        return substitute_tracers(values, data)

    def describe_sites(data: dict | None) -> dict[str, Site]:
        known = default_arrays if data is default_data else evaluate_arrays(data)
        return {name: _describe_site(model_trace[name], x) for name, x in known.items() if "is_site" in x}

    # A parameter with a random initial value is fixed. Any other is left to the model, and follows the data.
    default_arrays, parameters = evaluate_arrays(default_data), {}
    if names := [
        name
        for name, found in arrays.items()
        if len(jax.tree.leaves(found.get("parameter")))
        > len(jax.tree.leaves(default_arrays[name].get("parameter")))
    ]:
        values = substitute_tracers(evaluate_traced(traced), default_data)
        parameters = {name: values[name]["parameter"] for name in names}
    return DefaultKey(handlers.substitute(model, parameters)), describe_sites


def seed_model(model: Model) -> Model:
    """The model with a valid value at each latent site."""
    from numpyro import handlers
    from numpyro.infer import init_to_feasible

    return handlers.substitute(handlers.seed(model, 0), substitute_fn=init_to_feasible)


def is_circular(support: Any) -> bool:
    from numpyro.distributions import constraints

    return isinstance(get_base_constraint(support), type(constraints.circular))


def get_integer_bounds(support: Any) -> tuple[Any, Any] | None:
    """None if the support constrains several elements together, as a multinomial's does."""
    from numpyro.distributions import constraints

    if isinstance(support := get_base_constraint(support), type(constraints.boolean)):
        return 0, 1
    if support.event_dim:
        return None
    return getattr(support, "lower_bound", -np.inf), getattr(support, "upper_bound", np.inf)


def _is_traced(leaf: Any) -> bool:
    return isinstance(leaf, Tracer)


def _collect_arrays(site: dict) -> dict[str, Any]:
    """The arrays that describe a site, some of which may be tracers."""
    from numpyro import distributions

    if site["type"] in ("param", "mutable"):
        return {"parameter": site["value"]}
    if site["type"] == "plate" and site["args"][1] not in (None, site["args"][0]):
        raise ValueError(
            f"plate {site['name']!r} subsamples, but MCMC needs all the data. Remove subsample_size."
        )
    if site["type"] != "sample":
        return {"is_site": True} if site["type"] == "deterministic" else {}
    if not site["is_observed"]:
        return {"is_site": True, "bounds": get_bounds(site["fn"].support, site["fn"].shape())}

    base, masks = site["fn"], []
    wrappers = distributions.MaskedDistribution, distributions.ExpandedDistribution, distributions.Independent
    while isinstance(base, wrappers):
        if isinstance(base, distributions.MaskedDistribution):
            masks.append((base._mask, base.event_dim))
        base = base.base_dist
    if isinstance(base, distributions.Unit):  # numpyro.factor
        return {}
    value = site["value"] if _is_traced(site["value"]) else np.array(site["value"])
    support, is_valid = base.support, None
    is_validated = type(base)._validate_args if base._validate_args is None else base._validate_args
    if is_validated and support is not None and not distributions.constraints.is_dependent(support):
        is_valid = support(value)
    return {"is_site": True, "value": value, "masks": masks, "is_valid": (is_valid, base.event_dim)}


def _describe_site(site: dict, known: dict[str, Any]) -> Site:
    shape, plates = jnp.shape(site["value"]), site.get("cond_indep_stack", ())

    def match_plates(event_rank: int) -> dict[int, str]:
        axes = ((len(shape) - event_rank + plate.dim, plate) for plate in plates)
        return {axis: plate.name for axis, plate in axes if axis >= 0 and shape[axis] == plate.size}

    if site["type"] == "deterministic":  # it has no event shape; in a tie the plates take the leading axes
        event_rank = max(reversed(range(len(shape) + 1)), key=lambda rank: len(match_plates(rank)))
    else:
        event_rank = site["fn"].event_dim
    names = match_plates(event_rank)
    dims = [names.get(axis, f"{site['name']}_dim_{axis}") for axis in range(len(shape))]
    if site["type"] == "deterministic":
        return Site("deterministic", shape, dims)
    if site["is_observed"]:
        mask = _check_observed_site(site, known)
        return Site("observed", shape, dims, event_rank, value=known["value"], mask=mask)
    if site["fn"].is_discrete:
        is_marked = bool(site["infer"].get("enumerate"))
        return Site("discrete", shape, dims, start=np.zeros(shape, int), is_marked=is_marked)
    if is_circular(site["fn"].support):
        return Site("continuous", shape, dims, start=np.zeros(shape), is_angle=True)
    lower, upper = known["bounds"]
    bounds = -np.inf if lower is None else lower, np.inf if upper is None else upper
    start = np.zeros(get_transform(site["fn"].support).inverse_shape(shape))
    return Site("continuous", shape, dims, start=start, bounds=bounds)


def _check_observed_site(site: dict, known: dict[str, Any]) -> np.ndarray | None:
    """Validate the observations, and return `Site.mask`."""
    name, distribution, value, masks = site["name"], site["fn"], known["value"], known["masks"]
    shape = jnp.shape(site["value"])
    shape = shape[: max(len(shape) - distribution.event_dim, 0)]
    is_weighted = bool(masks) or site["scale"] is not None
    common.check_broadcast(name, value, shape, distribution.batch_shape, is_weighted)
    if any(mask is None for mask, _ in masks):  # a mask depends on a latent site
        return None
    is_valid, base_rank = known["is_valid"]
    is_used = row_mask = np.ones(np.broadcast_shapes(shape, distribution.batch_shape), bool)
    is_used = is_used.reshape(is_used.shape + (1,) * (distribution.event_dim - base_rank))
    for mask, rank in masks:
        is_used = is_used & np.reshape(mask, np.shape(mask) + (1,) * (rank - base_rank))
        if rank == distribution.event_dim:
            row_mask = row_mask & np.asarray(mask)
    if is_valid is not None and value is not None:
        common.check_support(name, value, is_used & ~np.asarray(is_valid), base_rank)
    return None if row_mask.all() else row_mask
