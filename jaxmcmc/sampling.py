"""A model with its traced programs, and one run of it from the options to the result."""

import threading
import warnings
from collections.abc import Callable
from contextlib import nullcontext, suppress
from copy import copy, deepcopy
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from jaxmcmc import checks
from jaxmcmc.checkpoint import identity
from jaxmcmc.checkpoint.saving import Checkpoint
from jaxmcmc.diagnostics.diagnostic import report_unfinished
from jaxmcmc.jax_compat import is_under_transformation
from jaxmcmc.meshes import unshard_array
from jaxmcmc.model_info import ModelInfo
from jaxmcmc.options import Options
from jaxmcmc.precision import use_precision
from jaxmcmc.result import Interrupted, Result
from jaxmcmc.runtime import adapting, warmup
from jaxmcmc.runtime.context import Run
from jaxmcmc.runtime.devices import Devices
from jaxmcmc.runtime.diagnosis import diagnose_run
from jaxmcmc.runtime.executor import Executor
from jaxmcmc.runtime.job import Job
from jaxmcmc.runtime.layout import Layout
from jaxmcmc.runtime.loop import init_run_state, iterate_states
from jaxmcmc.runtime.placement import Placement
from jaxmcmc.runtime.progress import Progress
from jaxmcmc.runtime.results import build_result
from jaxmcmc.runtime.state import RunState, Status
from jaxmcmc.runtime.storage import StorageBackend
from jaxmcmc.runtime.stores import Stores
from jaxmcmc.runtime.synchronization import SyncPoint, interrupt_on_sigterm
from jaxmcmc.target import Target
from jaxmcmc.trace_cache import copy_arrays
from jaxmcmc.trees import PyTree, uses_float64


def sample_model(
    logdensity: Callable[..., Any] | None, init: PyTree, data: PyTree, options: Options, model_info: ModelInfo
) -> Result:
    return TracedModel(logdensity, init, data, options, model_info).sample()


def require_no_transformation() -> None:
    if is_under_transformation():
        raise TypeError(
            "Sampling cannot run under jax.jit, jax.vmap or another JAX transformation: it compiles and "
            "batches by itself. For many data sets, call jm.Sampler(...).sample_batch(datasets). "
            "Inside a transformation, use kernel.bind(logdensity)."
        )


class TracedModel:
    """A model and its `Job` for each precision and replica count that its runs have needed."""

    def __init__(
        self,
        logdensity: Callable[..., Any] | None,
        init: PyTree,
        data: PyTree,
        options: Options,
        model_info: ModelInfo,
    ) -> None:
        require_no_transformation()
        self.data = jax.tree.map(_make_distinct, checks.convert_to_arrays(data, "data"))
        self._target, self._init = Target(logdensity, self.data), init
        self._options, self._model_info = options, model_info
        self._jobs: dict[tuple[bool, int], Job] = {}
        self._lock = threading.Lock()

    @property
    def options(self) -> Options:
        return self._options

    def describe_draw(self) -> PyTree:
        """The shapes and dtypes of one stored draw."""
        with use_precision(self._options.dtype):
            return self._get_job(1).kept

    def bind_to_batch(self, stop_event: threading.Event) -> TracedModel:
        """The same programs, for runs that are fits of a batch: silent, and on one core each."""
        if self._options.checkpoint is not None:
            raise ValueError(
                f"sample_batch cannot use checkpoint={self._options.checkpoint!r}, which holds one run. "
                "Build the sampler without it, and store each fit with result.save."
            )
        model = copy(self)
        model._options = replace(self._options, progress=False, stop_event=stop_event)
        return model

    def freeze(self) -> None:
        """Trace now, in each precision that a run may need, and copy the arrays that the model reads."""
        self._init = self._init if isinstance(self._init, Result) else deepcopy(self._init)
        with use_precision(self._options.dtype):
            can_promote = self._freeze_job().can_promote
        if can_promote:  # an error in float64 matters only to a run that restarts, which raises it again
            with suppress(Exception), warnings.catch_warnings(action="ignore"), use_precision("float64"):
                self._freeze_job()

    def _freeze_job(self) -> Job:
        job = self._get_job(1)
        if job.precision:
            job.precision.get_float64_density()
            job.float64_traces.freeze()
        programs = {"density": job.density, "transition": job.transition, "views": job.views}
        starts = {"starts": job.starts, "original_starts": job.original_starts}
        self._jobs[uses_float64(), 1] = replace(job, **copy_arrays(programs | starts, job.target.data))
        return job

    def sample(self, data: PyTree = None, seed: Any = None, model_info: ModelInfo | None = None) -> Result:
        """`data` must have the structure, shapes and kinds of dtype of `self.data`."""
        devices, path = Devices.find_available(), self._options.checkpoint
        seed = self._options.seed if seed is None else seed
        try:
            with (
                nullcontext() if path is None else interrupt_on_sigterm(),
                nullcontext() if path is None else Checkpoint(path, devices) as checkpoint,
            ):
                seed = checkpoint.seed if checkpoint and seed is None else seed
                options = replace(self._options, seed=devices.resolve_seed(seed))
                data = self.data if data is None else jax.tree.map(_make_distinct, data)
                result = self._run_with_restarts(
                    data, options, model_info or self._model_info, devices, checkpoint
                )
        except Interrupted:
            raise
        except KeyboardInterrupt:
            raise Interrupted(None) from None
        if not options.is_batched:
            result.warn_unless_converged()
        return result

    def _run_with_restarts(
        self,
        data: PyTree,
        options: Options,
        model_info: ModelInfo,
        devices: Devices,
        checkpoint: Checkpoint | None,
    ) -> Result:
        dtype = options.dtype or (checkpoint.dtype if checkpoint else None)
        if isinstance(self._init, Result) and self._init.dtype == "float64":  # it would be promoted again
            dtype = dtype or "float64"
        replica_count, discarded_gradients = checkpoint.replica_count if checkpoint else 1, 0
        while True:
            with use_precision(dtype):
                job = replace(self._get_job(replica_count), model_info=model_info)
                job = job.replace_inputs(data, replace(options, kernel=job.options.kernel))
                run, state, result = _run_job(job, devices, checkpoint, discarded_gradients)
            if result is not None:
                return result
            if state.status == Status.NEEDS_REPLICAS:
                replica_count = max(
                    summary.replica_count for summary in adapting.summarize_adaptations(run, state)
                )
            else:
                dtype = "float64"
            discarded_gradients = round(state.gradient_counts.sum())
            del run, state  # their draws must not take memory from the next attempt
            if checkpoint:
                checkpoint.discard_run()

    def _get_job(self, replica_count: int) -> Job:
        with self._lock:
            if (key := (uses_float64(), replica_count)) not in self._jobs:
                kernel = self._options.kernel
                options = replace(
                    self._options, kernel=kernel.with_replicas(replica_count) if replica_count > 1 else kernel
                )
                job = Job.trace(self._target, self._init, options, self._model_info)
                if first := self._jobs.get((uses_float64(), 1)):
                    _require_same_model(first, job)
                self._jobs[key] = job
            return self._jobs[key]


def _require_same_model(first: Job, second: Job) -> None:
    if len({identity.compute_digest((job.density, job.views)) for job in (first, second)}) > 1:
        raise ValueError(
            "The model must be traced again with more rungs, but a value that logdensity or keep closes over "
            "has changed since the first trace. Build a new jm.Sampler, or pass the value as data."
        )


def _make_distinct(leaf: Any) -> Any:
    """Traced programs hold data by identity, so no leaf may be an object that is used elsewhere."""
    leaf = unshard_array(leaf)
    return leaf.view() if isinstance(leaf, np.ndarray) else jax.device_put(leaf, may_alias=False)


def _run_job(
    job: Job, devices: Devices, checkpoint: Checkpoint | None, discarded_gradients: int = 0
) -> tuple[Run, RunState, Result | None]:
    """The result is None if the state's status asks for a restart."""
    options = job.options
    layout = checkpoint.plan_layout(job) if checkpoint else job.plan_layout(devices.describe_hardware())
    if devices.num_hosts > 1:
        _require_same_call(job, layout, devices)
    with devices.synchronize_hosts():
        stores = Stores(job, layout, checkpoint or StorageBackend())
    devices = devices.limit_count(len(layout.tiles))
    placement = Placement(job.transition, job.views, options.seed, layout, devices)
    progress = Progress(options.progress if devices.is_first_host else False)
    run = state = None
    try:
        with Executor(placement, sum_kept=options.moments_only and bool(job.views.keep)) as executor:
            sync_point = SyncPoint(checkpoint, devices)
            run = Run(
                job, executor, stores, progress, sync_point, bool(checkpoint and checkpoint.was_finished)
            )
            state = init_run_state(run, discarded_gradients)
            if state.status != Status.RUNNING:
                return run, state, None
            if checkpoint and checkpoint.saved:
                state = checkpoint.restore_run(run, state)
            else:
                state = _prepare_run(run, state, checkpoint)
            with sync_point:
                for state in iterate_states(run, state):  # noqa: B020
                    sync_point.reach(state, may_save=state.status <= Status.FINISHED)
                    if options.stop_event and options.stop_event.is_set():
                        raise KeyboardInterrupt
                diagnostics = diagnose_run(run, state) if state.status == Status.FINISHED else None
                if diagnostics is None:
                    sync_point.reach(state, may_save=False)  # so that a restart does not swallow Ctrl-C
                    return run, state, None
                result = build_result(run, state, diagnostics)
                if checkpoint:
                    checkpoint.finish(state, result)
                return run, state, result
    except KeyboardInterrupt:
        # A host that stops alone cannot wait for the others' draws.
        if (
            run
            and state
            and (count := run.count_draws(state))
            and (devices.num_hosts == 1 or sync_point.agreed_to_stop)
        ):
            raise Interrupted(build_result(run, state, [report_unfinished("interrupted", count)])) from None
        raise Interrupted(None) from None
    finally:
        progress.close()


def _prepare_run(run: Run, state: RunState, checkpoint: Checkpoint | None) -> RunState:
    """Start the schedule of a new run, and make its first save."""
    if checkpoint:
        checkpoint.attach(run, state)
    if run.job.model_info.fit_keep_params and run.options.keep_warmup:
        # Warm-up is stored through a `keep` whose parameters depend on how warm-up ends, so it runs twice.
        options = replace(run.options, keep_warmup=False, num_draws=1, target_ess=None, checkpoint=None)
        pilot = replace(run.job, options=options, num_chains=run.num_chains)
        state = state._replace(keep_params=_run_job(pilot, run.placement.devices, None)[1].keep_params)
    state = warmup.start_warmup(run, state)
    run.sync_point.save(state)
    return state


def _require_same_call(job: Job, layout: Layout, devices: Devices) -> None:
    own = identity.identify_call(job, layout.num_chains)
    own |= {"num_draws": job.options.num_draws, "target_ess": job.options.target_ess}
    first, *others = devices.gather_from_hosts(
        {name: identity.compute_digest(value)[:16] for name, value in own.items()}
    )
    for host, other in enumerate(others, 1):
        if names := [name for name in first if first[name] != other[name]]:
            raise ValueError(
                f"Every host must make the same call, but host {host} differs from host 0 in {names[0]}."
            )
