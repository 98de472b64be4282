"""Sample a PyMC model, through PyTensor's translation to JAX."""

import os
import pickle
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmcmc.bridges import common
from jaxmcmc.bridges.latents import Latents, freeze_coupling_inputs, plan_latents, raise_unsupported
from jaxmcmc.keys import derive_key_data
from jaxmcmc.model_info import Group, ModelInfo
from jaxmcmc.options import Options
from jaxmcmc.population import PerChain
from jaxmcmc.precision import evaluate_traced, use_precision
from jaxmcmc.result import Result
from jaxmcmc.sampling import TracedModel, require_no_transformation
from jaxmcmc.tracing import trace
from jaxmcmc.trees import uses_float64

type Loader = Callable[[], Any]  # returns a new copy of the `pm.Model`

_FLAGS_LOCK = threading.RLock()  # PyTensor's flags are global, and the fits of a batch run in threads


def sample_pymc(model: Any = None, options: Mapping[str, Any] | None = None, **more: Any) -> Result:
    """Sample a `pm.Model`. The draws hold its free and deterministic variables, with their dimensions.

    Args:
        model: The model. It may be omitted inside `with model:`.
        options: As for `sample_numpyro`. `dtype` defaults to PyTensor's `floatX`, normally float64.
        **more: The same options, as keywords.
    """
    return build_pymc_bridge(model, common.merge_options(options, more), is_reusable=False).model.sample()


@contextmanager
def _disable_c_compiler() -> Iterator[None]:
    """PyTensor would compile a C module for each operation that it evaluates once, which takes seconds."""
    with _FLAGS_LOCK:
        _import_pymc()
        import pytensor

        with pytensor.config.change_flags(cxx=""):
            yield


@_disable_c_compiler()
def build_pymc_bridge(model: Any, options: Mapping[str, Any] | None, is_reusable: bool) -> common.Bridge:
    """If `is_reusable`, the `pm.Data` values that can be tracers become data. Otherwise all are constants."""
    require_no_transformation()
    pm = _import_pymc()
    import cloudpickle  # type: ignore[import-untyped]
    import pytensor

    model = pm.Model.get_context(error_if_none=False) if model is None else model
    if not isinstance(model, pm.Model):
        raise TypeError(f"model must be a pm.Model, but got {model!r:.60}.")
    given = common.read_options(options)
    names = sorted(variable.name for variable in model.free_RVs)
    if not names:
        raise ValueError("model must have a free variable to sample, but all are observed.")
    init = common.read_init(given.pop("init", None), names)
    settings = Options(**given | {"dtype": given.get("dtype") or pytensor.config.floatX})

    overrides = init if isinstance(init, dict) else None
    point = pm.initial_point.make_initial_point_fn(model=model, overrides=overrides, jitter_rvs=set())(0)
    start = {name: point[model.rvs_to_values[model[name]].name] for name in names}
    variables = pm.util.get_default_varnames(model.unobserved_value_vars, include_transformed=False)
    outputs = (
        _get_log_terms(model, model.basic_RVs + model.potentials),
        {each.name: each for each in variables},
    )
    inputs = {each.name: each.get_value() for each in model.data_vars if hasattr(each, "get_value")}

    def trace_outputs(data: dict) -> object:
        return [trace(_translate(model, each, data), start, data=data) for each in outputs]

    def build_logdensity(data: dict | None) -> Callable[..., jax.Array]:
        return partial(_sum_terms, _translate(model, outputs[0], data))

    observed = _find_observations(model)
    discrete = [model.values_to_rvs[value] for value in model.discrete_value_vars]
    transforms = {name: model.rvs_to_transforms[model[name]] for name in names}
    angles = [name for name in names if getattr(transforms[name], "name", None) == "circular"]
    with use_precision(settings.dtype):
        default_data = common.select_replaceable(inputs, trace_outputs) if is_reusable else None
        default_data = freeze_coupling_inputs(
            build_logdensity, start, [x.name for x in discrete], default_data
        )
        compute_terms, compute_values = (_translate(model, each, default_data) for each in outputs)
        _check_shapes(model, observed, trace(compute_terms, start, data=default_data).returns)
        compute_bounds = partial(_compute_integer_bounds, model, discrete, default_data) if discrete else None
        latents = plan_latents(
            partial(_sum_terms, compute_terms), start, default_data, settings.kernel, angles, compute_bounds
        )
    monitored = latents.list_monitored(names)

    coords = {name: _convert_labels(labels) for name, labels in model.coords.items() if labels is not None}
    model_info = ModelInfo(
        monitor=latents.compose_view(
            lambda *args: {n: x for n, x in compute_values(*args).items() if n in monitored}
        ),
        bounds=[_get_bounds(model, model[name]) for name in monitored],
        coords={} if settings.keep_function else coords,
        dims={} if settings.keep_function else pm.backends.arviz.coords_and_dims_for_inferencedata(model)[1],
        views_take_data=True,
        stores_monitored=not settings.keep_function,
    )
    # The groups hold a serialized model, so they can be pickled and later changes do not affect them.
    serialized = cloudpickle.dumps(model)

    def describe_model(data: dict) -> ModelInfo:
        load_model = partial(_load_model, serialized, data)
        values = _find_observations(load_model()) if data and observed else observed
        stores_model = not settings.keep_function
        return replace(
            model_info,
            inputs=values | inputs | data,
            check_starts=partial(_check_supports, load_model, values, latents, (default_data or {}) | data),
            build_groups=partial(_build_groups, load_model, values) if observed and stores_model else None,
            recover_position=partial(_recover_position, load_model, latents) if stores_model else None,
        )

    if isinstance(init, PerChain):
        with jax.enable_x64(True):
            constrained = evaluate_traced(trace(compute_values, start, data=default_data), start)
        unconstrain = partial(_unconstrain_values, _load_model(serialized, {}), jax.device_get(constrained))
        init = common.convert_init(
            init, start, {name: constrained[name].shape for name in names}, unconstrain
        )
    traced_model = TracedModel(
        latents.compute_logdensity,
        latents.convert_init(start if isinstance(init, dict) else init, start),
        default_data,
        replace(settings, kernel=latents.kernel).with_view(latents.compose_view(compute_values)),
        describe_model({}),
    )
    return common.Bridge(traced_model, inputs, describe_model)


@_disable_c_compiler()
def _find_observations(model: Any) -> dict[str, np.ndarray]:
    from pymc.backends.arviz import find_observations

    return {name: np.array(value) for name, value in find_observations(model).items()}


def _import_pymc() -> Any:
    """Importing `pymc.sampling.jax` changes XLA_FLAGS and `jax_enable_x64`, so both are restored."""
    from unittest import mock

    was_float64 = uses_float64()
    try:
        with mock.patch.dict(os.environ):
            import pymc
            import pymc.sampling.jax
    except ImportError as error:
        raise ImportError('sample_pymc needs PyMC: pip install "jaxmcmc[pymc]"') from error
    finally:
        if uses_float64() != was_float64:
            jax.config.update("jax_enable_x64", was_float64)
    return pymc


@_disable_c_compiler()
def _get_log_terms(model: Any, variables: list[Any], check_parameters: bool = True) -> dict[str, Any]:
    """Elementwise log probabilities. As in `pm.sample`, an invalid parameter gives -inf."""
    from pymc.logprob.utils import local_check_parameter_to_ninf_switch
    from pytensor.graph import FunctionGraph
    from pytensor.graph.rewriting.basic import in2out

    terms = model.logp(variables, sum=False)
    if check_parameters and model.check_bounds:  # PyMC's translation to JAX drops any check that remains
        graph = FunctionGraph(outputs=terms, clone=True, copy_inputs=False)
        in2out(local_check_parameter_to_ninf_switch).rewrite(graph)
        terms = graph.outputs
    return {variable.name: term for variable, term in zip(variables, terms, strict=True)}


@_disable_c_compiler()
def _translate(model: Any, outputs: dict[str, Any], default_data: dict | None = None) -> Callable[..., dict]:
    """A JAX function of the value variables, keyed by their random variables' names, and of the data."""
    from pymc.sampling.jax import get_jaxified_graph
    from pytensor.graph import clone_replace
    from pytensor.tensor import tensor

    arguments = {
        name: tensor(dtype=model[name].dtype, shape=x.shape) for name, x in (default_data or {}).items()
    }
    graph = list(outputs.values())
    if arguments:
        graph = clone_replace(graph, {model[name]: argument for name, argument in arguments.items()})
    function = get_jaxified_graph(inputs=[*model.value_vars, *arguments.values()], outputs=graph)
    order = [model.values_to_rvs[value].name for value in model.value_vars]

    def compute_outputs(position: dict, data: Any = None) -> dict:
        values = function(*(position[name] for name in order), *(data[name] for name in arguments))
        return dict(zip(outputs, values, strict=True))

    return compute_outputs


def _sum_terms(compute_terms: Callable[..., dict], *args: Any) -> jax.Array:
    return jnp.asarray(sum(map(jnp.sum, compute_terms(*args).values())))


def _compute_integer_bounds(model: Any, variables: list[Any], default_data: dict | None, *args: Any) -> dict:
    from pytensor.tensor import as_tensor

    outputs = {
        f"{side}:{variable.name}": as_tensor(bound)
        for variable in variables
        for side, bound in zip(("lower", "upper"), _get_integer_bounds(variable), strict=True)
    }
    outputs = dict(zip(outputs, model.replace_rvs_by_values(list(outputs.values())), strict=True))
    values = _translate(model, outputs, default_data)(*args)
    return {each.name: (values[f"lower:{each.name}"], values[f"upper:{each.name}"]) for each in variables}


def _get_integer_bounds(variable: Any) -> tuple[Any, Any]:
    """PyMC declares no supports. The log density of any other distribution is -inf outside its own."""
    pm, op = _import_pymc(), variable.owner.op
    if getattr(op, "ndim_supp", 0):
        raise_unsupported(variable.name, f"of a multivariate distribution ({op.name})")
    if isinstance(op, pm.Bernoulli):
        return 0, 1
    if isinstance(op, pm.Categorical):
        return 0, op.dist_params(variable.owner)[0].shape[-1] - 1
    if isinstance(op, pm.DiscreteUniform):
        return tuple(op.dist_params(variable.owner))
    if isinstance(op, pm.Binomial | pm.BetaBinomial):
        return 0, op.dist_params(variable.owner)[0]
    is_count = isinstance(op, pm.Poisson | pm.NegativeBinomial | pm.Geometric | pm.HyperGeometric)
    return 0 if is_count else -np.inf, np.inf


@_disable_c_compiler()
def _unconstrain_values(model: Any, defaults: dict, values: dict) -> dict:
    """A support may depend on a variable that `values` lacks, which is then at its default."""
    transforms = {variable.name: model.rvs_to_transforms[variable] for variable in model.free_RVs}
    model = _remove_transforms(model)
    points = [
        transforms[name].forward(model[name], *model[name].owner.inputs) if transforms[name] else model[name]
        for name in values
    ]
    return _translate(model, dict(zip(values, model.replace_rvs_by_values(points), strict=True)))(
        defaults | values
    )


def _recover_position(load_model: Loader, latents: Latents, key: jax.Array, draw: dict) -> dict:
    model = load_model()
    values = {variable.name: draw[variable.name] for variable in model.free_RVs}
    return latents.draw_position(key, _unconstrain_values(model, {}, values))


def _check_shapes(model: Any, observed: dict[str, np.ndarray], terms: dict[str, Any]) -> None:
    for name, value in observed.items():
        batch_rank = min(terms[name].ndim, value.ndim - getattr(model[name].owner.op, "ndim_supp", 0))
        common.check_broadcast(name, None, value.shape[:batch_rank], terms[name].shape, is_weighted=False)


def _check_supports(
    load_model: Loader, observed: dict[str, np.ndarray], latents: Latents, data: dict, starts: dict
) -> None:
    """Without parameter checks, only a row outside the support has zero density at every start.

    An observation that depends on an unbounded integer is skipped, since warm-up has yet to find its value.
    """
    from pytensor.graph import ancestors

    model = load_model()
    unbounded = {
        model[name] for name, (lower, upper) in latents.bounds.items() if np.isinf(upper - lower).any()
    }
    if not (variables := [x for x in model.observed_RVs if unbounded.isdisjoint(ancestors([x]))]):
        return
    compute_terms = _translate(model, _get_log_terms(model, variables, check_parameters=False))
    traced = trace(
        lambda position: compute_terms(latents.complete_point(position, *[data] * bool(data))),
        {name: leaf[..., 0] for name, leaf in starts.items()},
    )
    terms = jax.device_get(evaluate_traced(traced, starts))
    for name, value in ((name, observed[name]) for name in terms):
        is_invalid = np.isneginf(terms[name]).all(axis=-1)
        common.check_support(name, value, is_invalid, value.ndim - is_invalid.ndim)


def _get_bounds(model: Any, variable: Any) -> tuple[Any, Any] | None:
    """The constant bounds at which its transform saturates. PyTensor keeps `log(1 - sigmoid(x))` exact."""
    from pymc.logprob.transforms import IntervalTransform
    from pymc.pytensorf import constant_fold
    from pytensor.tensor import as_tensor

    transform = model.rvs_to_transforms[variable]
    if not isinstance(transform, IntervalTransform):
        return (0, np.inf) if getattr(transform, "name", None) in ("log", "logodds", "simplex") else None
    bounds = list(map(as_tensor, transform.get_a_and_b(variable.owner.inputs)[:2]))
    lower, upper = constant_fold(bounds, raise_not_constant=False)
    lower = lower if isinstance(lower, np.ndarray) else -np.inf
    return lower, upper if isinstance(upper, np.ndarray) else np.inf


def _convert_labels(labels: Any) -> Any:
    """Labels that NumPy, xarray and netCDF can all hold: numbers, strings, or dates in UTC without a zone."""
    import pandas as pd

    index = pd.Index(list(labels), tupleize_cols=False)
    if isinstance(index, pd.DatetimeIndex) and index.tz is not None:
        index = index.tz_convert(None)
    if isinstance(index.dtype, np.dtype) and index.dtype != np.object_:
        return index.to_numpy()
    return np.array(
        [", ".join(map(str, label)) if isinstance(label, tuple) else str(label) for label in index]
    )


def _build_groups(load_model: Loader, observed: dict[str, np.ndarray], result: Result) -> dict[str, Group]:
    size = sum(value.size for value in observed.values())
    return {
        "log_likelihood": Group(partial(_compute_log_likelihood, load_model), size),
        "posterior_predictive": Group(partial(_sample_predictive, load_model), size),
        "observed_data": Group(partial(common.get_stored_group, observed), 0),
    }


def _load_model(serialized: bytes, data: dict[str, Any]) -> Any:
    _import_pymc()
    model = pickle.loads(serialized)
    for name, value in data.items():
        model[name].set_value(np.asarray(value, model[name].dtype))
    return model


@_disable_c_compiler()
def _remove_transforms(model: Any) -> Any:
    """The draws are constrained values."""
    from pymc.model.transform.conditioning import remove_value_transforms

    for variable in model.free_RVs:  # PyMC cannot transform a model that has initial values
        model.set_initval(variable, None)
    return remove_value_transforms(model)


def _compute_log_likelihood(load_model: Loader, result: Result) -> dict:
    model = _remove_transforms(load_model())
    with use_precision(result.dtype):
        return result.map(_translate(model, _get_log_terms(model, model.observed_RVs)))


def _sample_predictive(load_model: Loader, result: Result) -> dict:
    model = _remove_transforms(load_model())
    return _import_pymc().sample_posterior_predictive(
        result.to_arviz(log_likelihood=False, posterior_predictive=False, observed_data=False),
        model=model,
        freeze_vars=[variable.name for variable in model.free_RVs],  # the labels may have been converted
        random_seed=int(derive_key_data(result.seed, 1)[0, 0]),
        progressbar=False,
        return_inferencedata=False,
    )
