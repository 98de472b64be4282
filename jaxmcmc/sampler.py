"""`sample`, and `Sampler` for running one compiled model many times."""

import os
import secrets
import threading
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, Self

import jax
import numpy as np

from jaxmcmc import checks
from jaxmcmc import datasets as batches
from jaxmcmc.bridges.common import Bridge, flatten_inputs, merge_options
from jaxmcmc.bridges.numpyro_models import build_numpyro_bridge
from jaxmcmc.bridges.pymc_models import build_pymc_bridge
from jaxmcmc.kernels.base import Kernel
from jaxmcmc.model_info import ModelInfo
from jaxmcmc.options import Moments, Options
from jaxmcmc.result import Result
from jaxmcmc.sampling import TracedModel, require_no_transformation, sample_model
from jaxmcmc.trace_cache import copy_arrays
from jaxmcmc.trees import PyTree


class Sampler:
    """A model that is traced and compiled once, and sampled many times.

    Values that the functions close over are frozen when it is built. Pass what changes as `data`.

    Args:
        logdensity: As for `sample`.
        init: As for `sample`.
        data: The default data. Later data must have the same structure and shapes.
        **options: The other arguments of `sample`.
    """

    def __init__(
        self, logdensity: Callable[..., Any] | None, init: PyTree, *, data: PyTree = None, **options: Any
    ) -> None:
        data = copy_arrays(checks.convert_to_arrays(data, "data"))
        self._model = TracedModel(logdensity, init, data, Options.from_keywords(options), ModelInfo())
        self._model.freeze()
        self._bridge: Bridge | None = None

    @classmethod
    def from_numpyro(
        cls, model: Callable[..., Any], *args: Any, options: Mapping[str, Any] | None = None, **kwargs: Any
    ) -> Self:
        """A sampler of `model(*args, **kwargs)`. Its `data` is a dict that replaces array arguments by name.

        An argument whose concrete value the model needs, as in `np.unique(group)`, cannot be replaced.

        Args:
            model: As for `sample_numpyro`.
            *args: Positional arguments of the model, which are the default data.
            options: As for `sample_numpyro`.
            **kwargs: Keyword arguments of the model, which are the default data.
        """
        return cls._from_bridge(build_numpyro_bridge(model, args, kwargs, options, is_reusable=True))

    @classmethod
    def from_pymc(cls, model: Any = None, options: Mapping[str, Any] | None = None, **more: Any) -> Self:
        """A sampler of a `pm.Model`. Its `data` is a dict that replaces `pm.Data` values by name.

        Args:
            model: As for `sample_pymc`. Later changes to it, such as `pm.set_data`, have no effect.
            options: As for `sample_pymc`.
            **more: The same options, as keywords.
        """
        return cls._from_bridge(build_pymc_bridge(model, merge_options(options, more), is_reusable=True))

    @classmethod
    def _from_bridge(cls, bridge: Bridge) -> Self:
        sampler = cls.__new__(cls)
        sampler._model, sampler._bridge = bridge.model, bridge
        bridge.model.freeze()
        return sampler

    def sample(self, data: PyTree = None, *, seed: Any = None) -> Result:
        """Run warm-up and sampling, with the programs that earlier calls compiled.

        Args:
            data: Values in place of the default data, for this call only.
            seed: An integer or a JAX key, in place of the sampler's `seed`.
        """
        require_no_transformation()
        return self._sample_with(self._model, data, seed)

    def sample_batch(self, datasets: PyTree, *, seed: Any = None) -> list[Result]:
        """Fit each of many data sets, with its own adaptation, stopping and diagnostics.

        A fit whose data are invalid has the diagnostic `invalid_data` and NaN estimates. Ctrl-C raises
        `Interrupted`, whose `results` holds the finished fits.

        Args:
            datasets: As `data`, with a leading axis of data sets on every leaf.
            seed: An integer or a JAX key, from which each fit gets its own `result.seed`.
        """
        require_no_transformation()
        stop_event, options = threading.Event(), self._model.options
        model, slices = self._model.bind_to_batch(stop_event), batches.split_datasets(datasets)
        if slices:  # a wrong structure or shape is an error of the call, not of one fit
            zeros = jax.tree.map(np.zeros_like, slices[0])
            if self._bridge and isinstance(zeros, Mapping):
                zeros = (model.data or {}) | flatten_inputs(zeros)
            checks.validate_replacement(zeros, model.data)
        seed = next(each for each in (seed, options.seed, secrets.randbits(63)) if each is not None)
        seeds = batches.derive_seeds(seed, len(slices))

        def fit(index: int) -> Result:
            try:
                return self._sample_with(model, slices[index], seeds[index])
            except (ValueError, IndexError) as error:
                return batches.build_failed_result(error, model.describe_draw(), seeds[index])

        return batches.run_fits(fit, len(slices), stop_event, options.progress)

    def _sample_with(self, model: TracedModel, data: PyTree, seed: Any) -> Result:
        if data is None:
            return model.sample(seed=seed)
        if self._bridge:
            return replace(self._bridge, model=model).sample(data, seed)
        return model.sample(checks.validate_replacement(data, model.data), seed)


def sample(
    logdensity: Callable[..., Any] | None,
    init: PyTree,
    *,
    data: PyTree = None,
    constraints: Any = None,
    kernel: Kernel | None = None,
    num_chains: int | None = None,
    num_warmup: int | None = None,
    num_draws: int | None = None,
    thin: int = 1,
    keep: Callable[[PyTree], PyTree] | Moments | None = None,
    keep_warmup: bool = False,
    target_ess: float | None = None,
    dtype: Any = None,
    seed: Any = None,
    progress: bool | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
) -> Result:
    """Run many Markov chains on `logdensity`, and check their convergence.

    Args:
        logdensity: `f(position)`, or `f(position, data)`, for one chain. Constants may be omitted.
            `None` if every kernel is `Exact`.
        init: One chain's position, an array or any pytree; or `PerChain(tree)`; or a `Result`, to start from
            its last positions and adapted parameters.
        data: A pytree of arrays. New values of the same shapes compile nothing.
        constraints: Supports by name, such as `{"sigma": constraints.positive}`, or one for an array.
            Positions, densities and draws are in constrained space, and the Jacobian is added for you.
        kernel: The Markov transition. `None` is `HMC()`, which adapts in warm-up.
        num_chains: The number of chains. `None` chooses it from the device and the cost of the density.
        num_warmup: Transitions before the first draw. `None` continues until the chains are stationary.
        num_draws: Stored draws per chain. `None` continues until `target_ess` is reached.
        thin: Transitions per stored draw. Skipped states cost no memory.
        keep: `f(position)`, to store its result in place of the position; or `Moments()`.
        keep_warmup: Also store every warm-up state, through `keep`.
        target_ess: Sample until the minimum effective sample size reaches this, for at most `num_draws`.
            It is 4000 when both are `None`.
        dtype: `"float32"`, `"float64"`, or `None` for float32 unless its rounding error is too large.
        seed: An integer or a JAX key. `None` generates one, or the checkpoint's: see `result.seed`.
        progress: `None` shows a bar on a terminal or in a notebook.
        checkpoint: A directory for the run's state and draws. The same call again resumes from it, and one
            that asks for more draws extends it. `load` opens it.

    A run that did not converge warns with `SamplingWarning`. Ctrl-C raises `Interrupted`, and so does
    SIGTERM if there is a `checkpoint`.
    """
    sizes = num_chains, num_warmup, num_draws, thin
    rest = dtype, seed, progress, constraints, checkpoint
    options = Options(kernel, *sizes, keep, keep_warmup, target_ess, *rest)
    return sample_model(logdensity, init, data, options, ModelInfo())
