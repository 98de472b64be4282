"""A run's checkpoint directory: the run resumes from what is there, and saves periodically."""

import os
import shutil
import time
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict, replace
from typing import Any

import jax
import numpy as np

from jaxmcmc.checkpoint import description, format_v1, identity
from jaxmcmc.checkpoint.directory import MARKER, Directory
from jaxmcmc.checkpoint.draw_files import DiskStore
from jaxmcmc.files import pytrees
from jaxmcmc.resources import format_bytes, get_available_bytes
from jaxmcmc.result import Result
from jaxmcmc.runtime.context import Run
from jaxmcmc.runtime.devices import Devices
from jaxmcmc.runtime.job import Job
from jaxmcmc.runtime.layout import Layout
from jaxmcmc.runtime.results import get_adapted_params
from jaxmcmc.runtime.state import RunState, Status
from jaxmcmc.runtime.storage import StorageBackend
from jaxmcmc.trees import PyTree, count_bytes

MIN_SAVE_INTERVAL, MAX_SAVE_INTERVAL = 1.0, 60.0  # seconds; in between, a twentieth of the run so far
MAX_SAVE_COST = 0.01  # as a fraction of the run's time
PROBED_CHAINS = 8  # whose initial log densities identify a model that calls back into Python
APPEND_THREADS = 4  # so that no one core, and its tile, falls behind


class Checkpoint(StorageBackend):
    """A context manager, which holds the lock. Every host reads the directory, and the first one writes."""

    def __init__(self, path: str | os.PathLike[str], devices: Devices) -> None:
        self.directory, self._devices = Directory(path), devices
        self.saved: dict[str, Any] | None = None
        self._outcome: dict[str, Any] | None = None
        self._stores: dict[str, DiskStore] = {}
        self._appender = ThreadPoolExecutor(APPEND_THREADS, thread_name_prefix="jaxmcmc")
        self._saver = ThreadPoolExecutor(1, thread_name_prefix="jaxmcmc")
        self._pending_save: Future[None] | None = None
        self._start_time = self._due_time = time.monotonic()

    def __enter__(self) -> Checkpoint:
        try:
            with self._devices.synchronize_hosts():
                if self._devices.is_first_host:
                    self.directory.claim()
            with self._devices.synchronize_hosts():
                if not (self.directory.path / MARKER).exists():
                    raise ValueError(
                        f"checkpoint must be shared by all hosts, but {self.directory.path} is not."
                    )
                self.saved = self.directory.read()
        except BaseException:
            self.directory.release()
            raise
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, *details: object) -> None:
        try:
            self._appender.shutdown()
            self._saver.shutdown()
        finally:
            self.directory.release()
        if isinstance(error, OSError):
            error.add_note(
                f"The last save in {self.directory.path} is intact. The same call resumes from it."
            )

    @property
    def seed(self) -> Any:
        return format_v1.decode_seed(self.saved["description"]["seed"]) if self.saved else None

    @property
    def dtype(self) -> str | None:
        return self.saved["identity"]["dtype"] if self.saved else None

    @property
    def replica_count(self) -> int:
        return self.saved["identity"]["replicas"] if self.saved else 1

    @property
    def was_finished(self) -> bool:
        return bool(self.saved and self.saved["was_finished"])

    def plan_layout(self, job: Job) -> Layout:
        """The layout of the saved run, if `job` is the same call. Nothing has been written yet."""
        num_chains = job.num_chains or (self.saved["identity"]["num_chains"] if self.saved else None)
        layout = replace(job, num_chains=num_chains).plan_layout(self._devices.describe_hardware())
        self._identity, self._description = (
            identity.identify_call(job, layout.num_chains),
            description.describe_job(job),
        )
        if saved := self.saved:
            self._require_no_differences(
                identity.list_differences(saved["identity"], self._identity, (self.seed, job.options.seed))
            )
            if job.options.num_draws is not None and job.options.num_draws < saved["num_draws"]:
                raise ValueError(
                    f"num_draws must be at least the {saved['num_draws']:,} that {self.directory.path} "
                    f"holds, but is {job.options.num_draws:,}. Open them with jm.load."
                )
            layout = replace(layout, **saved["layout"])
        if job.disk_entries:  # draws that wait to be written must not fill a small memory
            capacity = min(self._devices.gather_from_hosts(get_available_bytes())) // 8
            rows = capacity // (layout.num_chains * count_bytes((job.kept, job.stats.describe_draw())))
            layout = replace(layout, sync_rows=min(layout.sync_rows, max(1, rows)))
        return layout

    def attach(self, run: Run, initial_state: RunState) -> None:
        self._run, probed = run, np.arange(min(run.num_chains, PROBED_CHAINS))
        self._start = run.placement.gather(initial_state.chains, lambda tile: tile.state.logdensity, probed)

    def restore_run(self, run: Run, initial_state: RunState) -> RunState:
        assert self.saved is not None
        self.attach(run, initial_state)
        if not np.allclose(self._start, self.saved["start"], rtol=1e-3, atol=1e-3):
            self._require_no_differences([identity.PROGRAMS["model"]])
        with self._devices.synchronize_hosts():
            for name, store in self._stores.items():
                store.restore(**self.saved["stores"][name])
        flat = self.saved.pop("state")
        state = pytrees.restore_tree(initial_state._replace(chains=[]), flat)  # type: ignore[arg-type]
        if paths := flat.keys() - dict(pytrees.iterate_leaves(state)):
            raise ValueError(
                f"checkpoint {self.directory.path} holds {min(paths)}, which is not in this run's initial "
                "state. An adaptation's state must keep the pytree structure that init_state returns, apart "
                "from the lengths of lists and arrays that replace None."
            )
        jax.tree.map(np.copyto, initial_state.accumulator, state.accumulator)  # the model holds this object
        self._schedule_save(0)
        chains = run.placement.replace_leaves(initial_state.chains, state.chains)
        state = state._replace(chains=chains, accumulator=initial_state.accumulator, status=Status.RUNNING)
        return state.update_draw_plan(max_draws=0)

    def finish(self, state: RunState, result: Result) -> None:
        self._outcome = {
            "diagnostics": list(map(asdict, result.diagnostics)),
            "constant_mcse": result.constant_mcse,
        }
        self.save(state, wait=True)

    def discard_run(self) -> None:
        self._wait_for_save()
        for store in self._stores.values():
            store.clear()
        self.saved = None

    def is_due(self) -> bool:
        if self._pending_save and self._pending_save.done():
            self._wait_for_save()  # for its error, if it failed
        return self._devices.is_first_host and not self._pending_save and time.monotonic() >= self._due_time

    def save(self, state: RunState, wait: bool) -> None:
        """Only the copying delays the chains. A thread does the writing."""
        start_time, run = time.monotonic(), self._run
        index = {
            "identity": self._identity,
            "description": self._description,
            "outcome": self._outcome,
            "was_finished": self.was_finished or self._outcome is not None,
            "layout": run.executor.layout.get_saved_fields(),
            "start": self._start,
            "adapted_params": pytrees.encode_tree(get_adapted_params(run, state)),
            "num_draws": run.count_draws(state),
            "stores": dict.fromkeys(("draws", "warmup"))
            | {name: s.describe() for name, s in self._stores.items()},
            "state": pytrees.flatten_tree(
                state._replace(chains=run.placement.gather(state.chains, jax.tree.leaves))
            ),
        }
        with self._devices.synchronize_hosts():
            self._wait_for_save()
            if self._devices.is_first_host:
                counts = [(store, store.num_draws) for store in self._stores.values() if store.num_draws]
                self._pending_save = self._saver.submit(
                    self._write, index, counts, time.monotonic() - start_time
                )
            if wait:
                self._wait_for_save()

    def create_store(self, name: str, one_draw: PyTree, layout: Layout) -> DiskStore:
        writer = self._appender if self._devices.is_first_host else None
        sizes = layout.num_chains, layout.sync_rows
        self._stores[name] = DiskStore(
            self.directory.path / name,
            one_draw,
            *sizes,
            writer,
            lambda: self._devices.gather_from_hosts(None),
        )
        return self._stores[name]

    def get_free_bytes(self) -> int:
        return shutil.disk_usage(self.directory.path).free

    def require_capacity(self, needed: int, what: str, advice: str) -> None:
        free = self.get_free_bytes() + sum(file.stat().st_size for file in self.directory.path.glob("*.npy"))
        if needed > free:
            raise ValueError(
                f"{what} would need {format_bytes(needed)} in {self.directory.path}, but its disk has "
                f"{format_bytes(free)} free. {advice}"
            )

    def count_memory_bytes(self, stored: int, layout: Layout, bytes_per_draw: int) -> int:
        return 2 * min(stored, layout.sync_rows * bytes_per_draw)

    def _write(self, index: dict[str, Any], counts: list[tuple[DiskStore, int]], copy_seconds: float) -> None:
        """The draws must be on the disk before an index that counts them."""
        for store, num_draws in counts:
            for file in store.files:
                file.sync_file(num_draws)
        start_time = time.thread_time()
        self.directory.write(index)
        self._schedule_save(copy_seconds + time.thread_time() - start_time)

    def _schedule_save(self, cost_seconds: float) -> None:
        now = time.monotonic()
        interval = np.clip((now - self._start_time) / 20, MIN_SAVE_INTERVAL, MAX_SAVE_INTERVAL)
        self._due_time = now + max(interval, cost_seconds / MAX_SAVE_COST)

    def _wait_for_save(self) -> None:
        pending, self._pending_save = self._pending_save, None
        if pending:
            pending.result()

    def _require_no_differences(self, differences: list[str]) -> None:
        if differences:
            raise ValueError(
                f"checkpoint {self.directory.path} holds a run that differs from this call in "
                f"{'; '.join(differences)}. Repeat its call to resume it, open it with jm.load, or choose "
                "another directory."
            )
