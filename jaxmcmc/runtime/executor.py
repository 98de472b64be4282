"""Move every tile of chains on worker threads, and pass their draws to a consumer."""

import threading
import time
from collections import deque
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxmcmc.adaptation.jitter import Jitter
from jaxmcmc.population import PerChain
from jaxmcmc.protocols import Snapshot
from jaxmcmc.runtime import chunk
from jaxmcmc.runtime.draw_buffer import ChunkMoments, DrawBuffer
from jaxmcmc.runtime.layout import MAX_SUMMED_STEPS
from jaxmcmc.runtime.placement import DeviceChains, Placement
from jaxmcmc.runtime.rounds import Rounds
from jaxmcmc.runtime.stats import list_row_names
from jaxmcmc.runtime.threads import capture_thread_settings
from jaxmcmc.trees import PyTree

EPOCH_STEPS = 2**30  # a device counts steps in 32 bits, so each epoch has new keys
SYNC_SECONDS = 0.2  # between the points at which all chains have the same step count
POLL_SECONDS = 0.1  # between progress reports, and between checks for Ctrl-C
COMPILE_DETECTION_SECONDS = 0.02  # a start that takes longer is being compiled
SHUTDOWN_TIMEOUT_SECONDS = 0.25
WRITER_COUNT = 8  # threads that fill fresh memory, which one core does more slowly than a GPU draws
MIN_THREADED_SECONDS = 3e-4  # shorter work is over before other threads have woken


class Batch(NamedTuple):
    """Consecutive draws of some chains, as NumPy arrays that are valid only until the consumer returns."""

    chains: slice
    draws: slice  # counted from the start of the call to `advance`
    buffer: DrawBuffer  # with None for the fields that were not requested
    moments: ChunkMoments


class Request(NamedTuple):
    draw_count: int
    thin: int
    fields: Collection[str] = ()  # of the buffer, that `consume` reads
    consume: Callable[[Batch], None] = lambda batch: None  # never called concurrently for one chain
    report: Callable[[float], None] = lambda step: None  # gets the mean step count


class Executor:
    """A context manager, which stops its threads on exit."""

    def __init__(self, placement: Placement, sum_kept: bool = False) -> None:
        self.placement, self.layout, self._devices = placement, placement.layout, placement.devices
        self._call_with_settings = capture_thread_settings()
        self._shapes = chunk.Shapes(
            self.layout.block_steps, self.layout.group_rows, sum_kept, is_unrolled=not self._devices.on_cpu
        )
        self._step_seconds = np.inf  # the least that a step of a tile has taken recently
        self._group_steps = np.zeros(placement.group_count)
        thread_count = min(self.layout.num_threads, placement.group_count)
        self._spare_buffers: list[deque[DrawBuffer]] = [deque() for _ in range(thread_count)]
        self._consumer_locks = [threading.Lock() for _ in range(thread_count)]
        self._workers = ThreadPoolExecutor(max(2, thread_count), thread_name_prefix="jaxmcmc")
        self._writers = ThreadPoolExecutor(WRITER_COUNT, thread_name_prefix="jaxmcmc")
        self._futures: list[Future[Any]] = []
        self._stop = threading.Event()
        self._views = placement.views
        self.set_params({})

    def __enter__(self) -> Executor:
        return self

    def __exit__(self, kind: type | None, *details: object) -> None:
        """A compiled call cannot be cancelled, so after Ctrl-C a long one is left to end unread."""
        self._stop.set()
        for lock in self._consumer_locks:
            with lock:
                pass
        timeout = SHUTDOWN_TIMEOUT_SECONDS if kind is KeyboardInterrupt else None
        self._workers.shutdown(wait=not wait(self._futures, timeout).not_done)
        self._writers.shutdown()

    def start_chains(
        self, starts: PyTree, jitter: Jitter, get_params: Callable[[dict[str, Snapshot]], Any] = dict
    ) -> DeviceChains:
        """While the start compiles, another core compiles the steps, with `get_params` of placeholders."""

        def compile_steps() -> None:
            with suppress(Exception):  # an adaptation may reject placeholders; a real error recurs later
                tile, snapshots = self.placement.build_placeholders(starts)
                self.set_params(get_params(snapshots))
                buffer = self._call_program(0, tile, self._create_buffer(tile), 0, 0, 0, 1, 0)[1]
                self._spare_buffers[0].append(buffer)

        started = self._submit(self.placement.start_chains, starts, jitter)
        if self._devices.count == 1 and wait([started], timeout=COMPILE_DETECTION_SECONDS).not_done:
            self._submit(compile_steps)
        self._wait_for_workers(lambda: None)
        return started.result()

    def set_params(self, params: dict[str, PyTree] | Rounds, gradients_per_step: float = 0) -> None:
        dtype = jax.dtypes.canonicalize_dtype(float)

        def convert_leaf(leaf: Any) -> Any:
            array = np.asarray(leaf.tree if isinstance(leaf, PerChain) else leaf)
            return array.astype(
                dtype if array.dtype.kind == "f" else jax.dtypes.canonicalize_dtype(array.dtype)
            )

        leaves, structure = jax.tree.flatten(params)
        arrays = list(map(convert_leaf, leaves))

        def slice_params(tile: int) -> PyTree:
            pairs = zip(leaves, arrays, strict=True)
            own = (
                self.placement.slice_tile(x, tile) if isinstance(leaf, PerChain) else x for leaf, x in pairs
            )
            return jax.tree.unflatten(structure, own)

        # Long trajectories must not make a call long.
        self._call_steps = max(1, int(self.layout.call_steps // max(gradients_per_step // 4, 1)))
        self._params = [
            self._devices.place_arguments(list(map(slice_params, self.placement.list_tiles(group))))
            for group in range(self.placement.group_count)
        ]

    def get_rounds(self) -> Rounds:
        """The `Rounds` that were set as the params, as the last call left them on the device."""
        return self._params[0]

    def set_keep_params(self, params: PyTree) -> None:
        """They are the last captured arrays of the `keep` view."""
        leaves, structure = jax.tree.flatten(self.placement.views.keep)
        new = self._devices.replicate(jax.tree.leaves(params))
        self._views = self._views._replace(keep=jax.tree.unflatten(structure, [*leaves[: -len(new)], *new]))

    def advance(
        self, chains: DeviceChains, step_count: int, request: Request
    ) -> Iterator[tuple[DeviceChains, int]]:
        """Take the draws, and yield the chains and the draw count whenever all chains have the same."""
        done, rows = 0, self.layout.count_buffer_rows(request.thin)
        self._group_steps[:] = step_count
        while done < request.draw_count:
            draw_seconds = self._step_seconds * request.thin * len(chains.tiles) / len(self._consumer_locks)
            if request.draw_count - done > rows:
                draw_seconds = max(self._devices.gather_from_hosts(draw_seconds))
            # Only whole buffers, so that timing cannot change a result.
            buffer_count = max(1, int(min(SYNC_SECONDS / draw_seconds, self.layout.sync_rows) // rows))
            draws = range(done, min(done + buffer_count * rows, request.draw_count))
            chains, groups = (
                DeviceChains(list(chains.tiles), list(chains.snapshots)),
                iter(range(len(chains.tiles))),
            )
            work = partial(self._run_worker, chains, groups, step_count, draws, request)
            max_inline_seconds = MIN_THREADED_SECONDS if len(self._consumer_locks) > 1 else POLL_SECONDS / 4
            if draw_seconds * len(draws) < max_inline_seconds:
                self._call_with_settings(work, 0)
            else:
                for thread in range(len(self._consumer_locks)):
                    self._submit(work, thread)
                self._wait_for_workers(lambda: request.report(self._group_steps.mean()))
            done = draws.stop
            yield chains, done
            request.report(step_count + done * request.thin)

    def plan_discarded_draws(self, step_count: int) -> tuple[int, int]:
        """The draw count and thinning that take up to `step_count` steps soonest, if no draw is read."""
        thin = max(1, min(step_count, self.layout.call_steps))
        return step_count // thin, thin

    def run_with_writes(self, main_task: Callable[[], None], write_tasks: list[Callable[[], None]]) -> None:
        """Run `main_task` and `write_tasks`. On an accelerator, `write_tasks` run in a thread pool."""
        if self._devices.on_cpu or len(write_tasks) < 2:
            for task in main_task, *write_tasks:
                task()
            return
        futures = [self._writers.submit(task) for task in write_tasks]
        main_task()
        for future in futures:
            future.result()

    def _submit(self, function: Callable[..., Any], *args: Any) -> Future[Any]:
        self._futures.append(self._workers.submit(self._call_with_settings, function, *args))
        return self._futures[-1]

    def _wait_for_workers(self, report: Callable[[], None]) -> None:
        while wait(self._futures, timeout=POLL_SECONDS).not_done:
            report()
        while self._futures:
            self._futures.pop(0).result()

    def _run_worker(
        self,
        chains: DeviceChains,
        groups: Iterator[int],
        first_step: int,
        draws: range,
        request: Request,
        thread: int,
    ) -> None:
        """A single worker consumes each buffer while the device fills another. Several have no spare core."""
        rows = self.layout.count_buffer_rows(request.thin)
        pending: deque[Callable[[], None]] = deque()

        def consume_pending() -> None:
            while pending:
                pending.popleft()()

        for group in groups:
            for first in draws[::rows]:
                filled = slice(first, min(first + rows, draws.stop))
                steps = range(first_step + first * request.thin, first_step + filled.stop * request.thin)
                if (
                    made := self._fill_buffer(chains, thread, group, steps, request.thin, consume_pending)
                ) is None:
                    return
                sent = self._send_buffer(*made, filled.stop - first, request.fields)
                pending.append(
                    partial(self._consume_buffer, thread, group, filled, made[0], sent, request.consume)
                )
                if len(self._consumer_locks) > 1:
                    consume_pending()
        consume_pending()

    def _fill_buffer(
        self,
        chains: DeviceChains,
        thread: int,
        group: int,
        steps: range,
        thin: int,
        while_waiting: Callable[[], None],
    ) -> tuple[DrawBuffer, ChunkMoments] | None:
        tile, spare = chains.tiles[group], self._spare_buffers[thread]
        buffer = spare.pop() if spare else self._create_buffer(tile)
        start, totals = steps.start, 0.0
        while start < steps.stop:
            if self._stop.is_set():
                return None
            stop = min(start + self._call_steps, steps.stop, start - start % EPOCH_STEPS + EPOCH_STEPS)
            if thin > MAX_SUMMED_STEPS:  # a draw this long has its own buffer, and its last step its own call
                stop = max(min(stop, steps.stop - 1), start + 1)
                if start > steps.start:
                    tile, totals = self._move_stats_to_host(tile, totals, is_last=stop == steps.stop)
            start_time, rows = time.perf_counter(), len(steps) // thin if stop == steps.stop else 0
            tile, buffer, moments, chains.snapshots[group], rounds = self._call_program(
                group, tile, buffer, start, stop, steps.start, thin, rows
            )
            while_waiting()
            tile.stats.block_until_ready()
            if rounds:  # as `place_arguments` does; a mix of array types would compile again
                self._params[group] = jax.tree.map(np.asarray, rounds) if self._devices.on_cpu else rounds
            self._step_seconds = min(
                2 * self._step_seconds, (time.perf_counter() - start_time) / (stop - start)
            )
            self._group_steps[group] = start = stop
        chains.tiles[group] = tile
        return buffer, moments

    def _move_stats_to_host(self, tile: chunk.Tile, totals: Any, is_last: bool) -> tuple[chunk.Tile, Any]:
        """The host sums a very long draw's stats in float64, and returns them before its last step."""
        totals = totals + np.array(self._devices.collect(tile.stats), float)
        stats = (totals if is_last else np.zeros_like(totals)).astype(tile.stats.dtype)
        return tile._replace(stats=self._devices.place(list(stats))), totals

    def _call_program(
        self,
        group: int,
        tile: chunk.Tile,
        buffer: DrawBuffer,
        start: int,
        stop: int,
        buffer_start: int,
        *sizes: int,
    ) -> Any:
        placement, (epoch, offset) = self.placement, divmod(start, EPOCH_STEPS)
        if epoch and not offset:
            tile = chunk.clip_counts(tile, EPOCH_STEPS)
        bounds = np.array([offset, offset + stop - start, offset + buffer_start - start, *sizes], np.int32)
        own = self._params[group], placement.get_streams(epoch)[group], tile, buffer
        return placement.programs.advance(
            placement.transition, self._views, bounds, *own, shapes=self._shapes
        )

    def _send_buffer(
        self, buffer: DrawBuffer, moments: ChunkMoments, rows: int, fields: Collection[str]
    ) -> PyTree:
        """Only what will be read leaves the device. The position replaces a view that does not exist."""
        needed = {"position" if getattr(buffer, name) is None else name for name in fields}
        buffer = DrawBuffer(
            *(getattr(buffer, name) if name in needed else None for name in DrawBuffer._fields)
        )
        rows = 1 << (rows - 1).bit_length()  # each length compiles a program, which only a network repays
        if needed and rows < self.layout.buffer_rows and self._devices.num_hosts > 1:
            buffer = self.placement.programs.take_rows(buffer, rows=rows)
        return self._devices.send((buffer, moments))

    def _consume_buffer(
        self,
        thread: int,
        group: int,
        draws: slice,
        buffer: DrawBuffer,
        sent: PyTree,
        consume: Callable[[Batch], None],
    ) -> None:
        first, parts = self.placement.list_tiles(group).start, self._devices.receive(sent)
        with self._consumer_locks[thread]:
            if self._stop.is_set():
                return
            for chains, part in zip(
                self.placement.tile_slices[first : first + len(parts)], parts, strict=False
            ):
                consume(Batch(chains, draws, *_trim_padding(part[0], part[1], draws, chains)))
        self._spare_buffers[thread].append(buffer)

    def _create_buffer(self, tile: chunk.Tile) -> DrawBuffer:
        rows, chains, is_sharded = self.layout.buffer_rows, self.layout.tile_chains, self._devices.count > 1
        stat_count = sum(map(len, list_row_names(self.placement.transition)))
        state = tile.state.logdensity, tile.state.position
        moved = jax.tree.map(lambda leaf: np.zeros((rows, *leaf.shape[is_sharded:]), leaf.dtype), state)
        returns = [view and view.returns for view in self._views]
        derived = jax.tree.map(lambda leaf: np.zeros((rows, *leaf.shape, chains), leaf.dtype), returns)
        buffer = DrawBuffer(np.zeros((rows, stat_count, chains), tile.stats.dtype), *moved, *derived)
        return self._devices.place([buffer] * self._devices.count)


def _trim_padding(
    buffer: DrawBuffer, moments: ChunkMoments, draws: slice, chains: slice
) -> tuple[DrawBuffer, ChunkMoments]:
    """Drop the rows that were not filled, and the chains that pad a tile."""
    rows, columns = draws.stop - draws.start, chains.stop - chains.start
    if columns < moments.monitored.origin.shape[-1]:
        moments = jax.tree.map(lambda leaf: leaf[..., :columns], moments)
    return jax.tree.map(lambda leaf: leaf[:rows, ..., :columns], buffer), moments
