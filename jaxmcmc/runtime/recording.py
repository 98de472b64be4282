"""Execute one chunk of a run, and record its draws as they arrive."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from jaxmcmc.runtime.context import Run
from jaxmcmc.runtime.executor import Batch, Request
from jaxmcmc.runtime.state import RunState
from jaxmcmc.runtime.stats import DIVERGENT_ROW, GRADIENT_ROW
from jaxmcmc.runtime.storage import Store


class Chunk(NamedTuple):
    """Draws that are taken before the host advances the schedule."""

    draw_count: int
    thin: int = 1
    is_sampling: bool = False
    is_monitored: bool = False
    last_stats: np.ndarray | None = None  # (draw, row, chain), to be filled from the last draws
    round_ends: tuple[int, ...] = ()  # steps after which the compiled loop adapts
    batch_ends: tuple[int, ...] = ()  # steps before the last at which a batch of the monitor ends

    @property
    def is_atomic(self) -> bool:
        """Whether a run cannot resume from inside it."""
        return self.last_stats is not None or bool(self.round_ends or self.batch_ends)


def execute_chunk(run: Run, state: RunState, chunk: Chunk) -> Iterator[RunState]:
    """Yield the state whenever all chains have the same step count. The store must have the capacity."""
    store = run.stores.draws if chunk.is_sampling else run.stores.warmup
    recorder = Recorder(run, state, chunk, store, store.num_draws if store else 0)
    if chunk.is_monitored:
        state.monitor.reserve(state.monitor.num_draws + chunk.draw_count)
    request = Request(
        chunk.draw_count, chunk.thin, recorder.list_fields(), recorder.consume, run.progress.report
    )
    for chains, draw_count in run.executor.advance(state.chains, state.step_count, request):
        if store:
            store.finish(recorder.first_draw + draw_count)
        yield state._replace(chains=chains, step_count=state.step_count + draw_count * chunk.thin)


@dataclass(frozen=True)
class Recorder:
    run: Run
    state: RunState
    chunk: Chunk
    store: Store | None  # of (kept value, stats), where the stats are None in warm-up
    first_draw: int

    def list_fields(self) -> set[str]:
        """The fields of each buffer that are read. The power sums need none."""
        readers = [
            (
                self.chunk.is_monitored and self.state.monitor.trace_buffer is not None,
                {"logdensity", "monitored"},
            ),
            (self.chunk.is_sampling and DIVERGENT_ROW in self.run.job.stats.names, {"stats", "monitored"}),
            (self.chunk.last_stats is not None, {"stats"}),
            (self.store, {"kept"}),
            (self.store and self.chunk.is_sampling, {"stats", "logdensity"}),
        ]
        return {name for is_on, names in readers if is_on for name in names}

    def consume(self, batch: Batch) -> None:
        chunk, buffer, write_tasks = self.chunk, batch.buffer, []
        if chunk.last_stats is not None:
            rows = np.arange(batch.draws.start, batch.draws.stop) - (chunk.draw_count - len(chunk.last_stats))
            chunk.last_stats[rows[rows >= 0], :, batch.chains] = buffer.stats[rows >= 0]
        if self.store:
            kept, stats = buffer.position if buffer.kept is None else buffer.kept, None
            if accumulator := self.state.accumulator:
                if chunk.is_sampling:
                    accumulator.add_draws(batch.chains, kept)
                kept = accumulator.select_stored(kept)
            if chunk.is_sampling:
                stats = self.run.job.stats.convert_for_storage(
                    buffer.stats.swapaxes(0, 1), buffer.logdensity, chunk.thin
                )
            write_tasks = self.store.split_write(
                self.first_draw + batch.draws.start, batch.chains, (kept, stats)
            )
        self.run.executor.run_with_writes(partial(self._add_moments, batch), write_tasks)

    def _add_moments(self, batch: Batch) -> None:
        state, stats, buffer, chains = self.state, self.run.job.stats, batch.buffer, batch.chains
        (origin, sums), count = batch.moments.monitored, batch.draws.stop - batch.draws.start
        parts = [(count, sums)]
        if sums.ndim == 4:  # they were split at `batch_ends`, all about the same origin
            ends = [
                (end - state.step_count) // self.chunk.thin - batch.draws.start
                for end in self.chunk.batch_ends
            ]
            edges = [0, *(min(max(end, 0), count) for end in ends), count]
            parts = [(stop - start, own) for (start, stop), own in zip(pairwise(edges), sums, strict=False)]
            origin, sums = origin[0], sums.sum(axis=0)
        self.run.progress.note_acceptance(origin[0], sums[0, 0], count)
        if (row := stats.find_row(GRADIENT_ROW)) is not None:
            state.gradient_counts[chains] += (
                count * origin[row].astype(float) + sums[0, row]
            ) * self.chunk.thin
        if not self.chunk.is_monitored:
            return
        monitored = buffer.position if buffer.monitored is None else buffer.monitored
        step = state.step_count + batch.draws.start * self.chunk.thin
        for part_count, part_sums in parts:
            if part_count:
                state.monitor.add_draws(chains, part_count, buffer.logdensity, monitored, origin, part_sums)
                if (step := step + part_count * self.chunk.thin) in self.chunk.batch_ends:
                    state.monitor.moments.end_batch()
        if not self.chunk.is_sampling:
            return
        if (row := stats.find_row(DIVERGENT_ROW)) is not None:
            state.monitor.add_divergences(chains, buffer.stats[:, row], monitored)
        if state.moments:
            first = len(stats.names) + 1
            state.moments.add_draws(
                chains, count, *(batch.moments.kept or (origin[first:], sums[:2, first:]))
            )
