"""Sample a NumPyro model."""

import itertools
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmcmc import checks
from jaxmcmc.bridges import common
from jaxmcmc.bridges.latents import freeze_coupling_inputs, plan_latents, raise_unsupported
from jaxmcmc.bridges.numpyro_groups import GroupBuilder, label_unmasked_rows
from jaxmcmc.bridges.numpyro_sites import (
    Model,
    Site,
    get_integer_bounds,
    inspect_model,
    is_circular,
    seed_model,
)
from jaxmcmc.model_info import ModelInfo
from jaxmcmc.options import Options
from jaxmcmc.precision import can_promote, use_precision
from jaxmcmc.result import Result
from jaxmcmc.sampling import TracedModel, require_no_transformation
from jaxmcmc.tracing import trace
from jaxmcmc.transforms import get_transform
from jaxmcmc.trees import flatten_with_names


def sample_numpyro(
    model: Callable[..., Any], *args: Any, options: Mapping[str, Any] | None = None, **kwargs: Any
) -> Result:
    """Sample `model(*args, **kwargs)`. The draws hold its latent and deterministic sites.

    Args:
        model: A NumPyro model. Its `numpyro.param` sites are fixed at their initial values.
        *args: Positional arguments of the model.
        options: A dict of `jm.sample`'s arguments. `init` gives values for some sites, or is a result.
            `kernel` acts in unconstrained space.
        **kwargs: Keyword arguments of the model. An option that the model does not take, such as `seed`, may
            be given here too.

    `result.to_arviz()` fills the groups that `az.loo` needs.
    """
    return build_numpyro_bridge(model, args, kwargs, options, is_reusable=False).model.sample()


def build_numpyro_bridge(
    model: Callable[..., Any], args: tuple, kwargs: dict, options: Mapping[str, Any] | None, is_reusable: bool
) -> common.Bridge:
    """If `is_reusable`, the arguments that can be tracers become data. Otherwise all stay concrete."""
    from numpyro.infer import util

    require_no_transformation()
    checks.require_function("model", model, "a NumPyro model")
    keywords = {
        name: kwargs[name] for name in kwargs.keys() & common.OPTION_NAMES if not _takes_keyword(model, name)
    }
    given, kwargs = (
        common.merge_options(options, keywords),
        {name: x for name, x in kwargs.items() if name not in keywords},
    )
    init, settings = given.pop("init", None), Options(**given)
    names = _name_positional_arguments(model, len(args))
    arguments = dict(zip(names, args, strict=True)) | kwargs
    inputs = common.flatten_inputs(arguments)
    if is_reusable:
        inputs = {name: x.copy() if isinstance(x, np.ndarray) else x for name, x in inputs.items()}

    def call_model(data: dict | None) -> Any:
        values = _substitute_inputs(arguments, inputs | (data or {}))
        return model(*(values[name] for name in names), **{name: values[name] for name in kwargs})

    def trace_seeded(data: dict, constants: dict | None = None) -> object:
        seeded = seed_model(call_model)
        return trace(lambda data: util.log_density(seeded, (data | (constants or {}),), {}, {})[0], data=data)

    def compute_logdensity(point: dict, data: dict | None = None) -> jax.Array:
        return util.log_density(_constrain_model(bound, point, has_factors=True), (data,), {}, {})[0]

    def compute_values(names: list[str], point: dict, data: dict | None = None) -> dict:
        model_trace = _trace_model(_constrain_model(bound, point, has_factors=False), data)
        return {name: model_trace[name]["value"] for name in names}

    def compute_bounds(point: dict, data: dict | None = None) -> dict:
        model_trace = _trace_model(_constrain_model(bound, point, has_factors=False), data)
        supports = {name: model_trace[name]["fn"].support for name in discrete}
        return {name: get_integer_bounds(x) or raise_unsupported(name, x) for name, x in supports.items()}

    def recover_position(data: dict | None, key: jax.Array, draw: dict) -> dict:
        return latents.draw_position(
            key, _unconstrain_values(bound, start, data, {n: draw[n] for n in start})
        )

    with use_precision(settings.dtype):
        inputs |= _convert_columns(inputs, lambda arrays: trace_seeded({}, arrays))
        default_data = common.select_replaceable(inputs, trace_seeded) if is_reusable else None
        bound, describe_sites = inspect_model(call_model, default_data)
        sites = describe_sites(default_data)
        if not (
            start := {name: sites[name].start for name in sorted(sites) if sites[name].start is not None}
        ):
            raise ValueError(
                "model must have a latent site to sample, but every numpyro.sample in it is observed."
            )
        init = common.read_init(init, start)
        discrete = [name for name in start if sites[name].role == "discrete"]
        replaceable = freeze_coupling_inputs(lambda _: compute_logdensity, start, discrete, default_data)
        if replaceable is not default_data:
            default_data, (bound, describe_sites) = replaceable, inspect_model(call_model, replaceable)
        angles, marked = [n for n in start if sites[n].is_angle], [n for n in start if sites[n].is_marked]
        latents = plan_latents(
            compute_logdensity,
            start,
            default_data,
            settings.kernel,
            angles,
            compute_bounds if discrete else None,
            marked,
        )
    monitored = latents.list_monitored(list(start))

    def describe_model(sites: dict[str, Site], data: dict | None) -> ModelInfo:
        observed = {name: site for name, site in sites.items() if site.role == "observed"}
        arrays = {
            name: x for name, x in (inputs | (data or {})).items() if isinstance(x, np.ndarray | jax.Array)
        }
        model_info = ModelInfo(
            monitor=latents.compose_view(partial(compute_values, monitored)),
            bounds=[sites[name].bounds for name in monitored],
            inputs=arrays | {name: site.value for name, site in observed.items()},
            views_take_data=True,
            stores_monitored=not settings.keep_function,
        )
        if settings.keep_function:
            return model_info
        coords, dims = label_unmasked_rows(observed)
        return replace(
            model_info,
            recover_position=partial(recover_position, data),
            coords=coords,
            dims={name: site.dims for name, site in sites.items()} | dims,
            build_groups=partial(group_builder.build_groups, observed, data),
        )

    group_builder = GroupBuilder(bound, sites)
    if is_reusable and settings.keep is None:
        group_builder.trace_groups(settings.dtype, default_data)
        if can_promote(settings.dtype):
            with suppress(Exception):  # as in `TracedModel.freeze`
                group_builder.trace_groups("float64", default_data)
    shapes = {name: sites[name].shape for name in start}
    init = common.convert_init(init, start, shapes, partial(_unconstrain_values, bound, start, None))
    stored = partial(compute_values, [name for name, site in sites.items() if site.role != "observed"])
    traced_model = TracedModel(
        latents.compute_logdensity,
        latents.convert_init(init, start),
        default_data,
        replace(settings, kernel=latents.kernel).with_view(latents.compose_view(stored)),
        describe_model(sites, default_data),
    )
    return common.Bridge(traced_model, inputs, lambda data: describe_model(describe_sites(data), data))


def _name_positional_arguments(model: Callable[..., Any], count: int) -> list[str]:
    """Those that `*args` takes are named by their indices, as in `args.0`."""
    try:
        bound = checks.get_signature(model).bind_partial(*range(count)).arguments
    except TypeError, ValueError:  # the call of the model reports too many arguments
        bound = {"args": tuple(range(count))}
    indices = flatten_with_names(dict(bound))
    return sorted(indices, key=indices.__getitem__)


def _convert_columns(inputs: dict[str, Any], trace_model: Callable[[dict], object]) -> dict[str, Any]:
    """Arrays for the pandas arguments, unless the model needs their pandas methods or runs without them."""
    arrays = {name: array for name, x in inputs.items() if (array := common.convert_column(x)) is not x}
    if not arrays or common.can_trace(trace_model, {}):
        return {}
    numeric = {name: array for name, array in arrays.items() if array.dtype.kind in "biuf"}
    # All of them, then all but one, then all but two. If none works, the error is that of the first.
    for kept in itertools.islice(
        itertools.chain(*(itertools.combinations(numeric, n) for n in range(3))), 64
    ):
        if common.can_trace(trace_model, converted := {n: x for n, x in numeric.items() if n not in kept}):
            return converted
    return numeric


def _substitute_inputs(arguments: dict, inputs: dict[str, Any], prefix: str = "") -> dict:
    """The inverse of `common.flatten_inputs`."""
    return {
        key: _substitute_inputs(x, inputs, f"{prefix}{key}.") if type(x) is dict else inputs[f"{prefix}{key}"]
        for key, x in arguments.items()
    }


def _trace_model(model: Model, data: dict | None) -> dict:
    from numpyro import handlers

    return handlers.trace(model).get_trace(data)


def _get_site_transform(distribution: Any) -> Any:
    """None if the model's point holds the site's value itself."""
    from numpyro.distributions import constraints

    if (
        distribution.is_discrete
        or distribution.support is constraints.real
        or is_circular(distribution.support)
    ):
        return None
    return get_transform(distribution.support)


def _constrain_model(model: Model, position: dict, has_factors: bool) -> Model:
    """The substitution of `numpyro.infer.util.potential_energy`, with the transforms of `get_transform`.

    The factors are the log Jacobians, and the supports of discrete sites, which `log_prob` need not check.
    """
    import numpyro
    from numpyro.distributions.util import sum_rightmost

    def constrain_site(site: dict) -> Any:
        if site["type"] != "sample" or site["name"] not in position:
            return None
        point, distribution = position[site["name"]], site["fn"]
        transform, step = _get_site_transform(distribution), site["infer"].get("_scan_current_index")
        shape = transform.inverse_shape(distribution.shape()) if transform else distribution.shape()
        if step is not None and jnp.ndim(point) > len(shape):
            point = jnp.asarray(point)[step]
        value, terms = transform(point) if transform else point, None
        if has_factors and transform:
            terms = transform.log_abs_det_jacobian(point, value)
        elif (
            has_factors and distribution.is_discrete and (bounds := get_integer_bounds(distribution.support))
        ):
            terms = jnp.where((bounds[0] <= value) & (value <= bounds[1]), 0.0, -jnp.inf)
        if terms is not None:
            event_rank = jnp.ndim(terms) - jnp.ndim(value) + distribution.event_dim
            numpyro.factor(f"_{site['name']}_log_det", sum_rightmost(terms, event_rank))
        return value

    return numpyro.handlers.substitute(model, substitute_fn=constrain_site)


def _takes_keyword(model: Callable[..., Any], name: str) -> bool:
    try:
        checks.get_signature(model).bind_partial(**{name: None})
    except TypeError:
        return False
    return True


def _unconstrain_values(model: Model, start: dict, data: dict | None, values: dict) -> dict:
    """A support may depend on a site that `values` lacks, which is then at its `start`."""
    from numpyro import handlers

    others = {name: point for name, point in start.items() if name not in values}
    model_trace = _trace_model(_constrain_model(handlers.substitute(model, values), others, False), data)
    transforms = {name: _get_site_transform(model_trace[name]["fn"]) for name in values}
    return {name: transforms[name].inv(x) if transforms[name] else x for name, x in values.items()}
