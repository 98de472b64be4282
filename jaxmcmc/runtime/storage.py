"""Storage for draws in host memory. `checkpoint.draw_files` stores them on disk."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial

import jax
import numpy as np

from jaxmcmc import resources
from jaxmcmc.runtime.layout import Layout
from jaxmcmc.trees import PyTree, count_bytes, move_chain_axis_first

COPY_BYTES = WRITE_TASK_BYTES = 2**22  # copied at once as a store grows, and written by one task


class Store(ABC):
    """Holds draws as (draw, ..., chain), the device's order, and returns them as (chain, draw, ...)."""

    def __init__(self, one_draw: PyTree, num_chains: int) -> None:
        self.bytes_per_draw = count_bytes(one_draw) * num_chains
        self.num_draws = 0  # that every chain has finished
        leaves, self._structure = jax.tree.flatten(one_draw)
        self._arrays = [np.empty((0, *leaf.shape, num_chains), leaf.dtype) for leaf in leaves]
        self._first_draw = 0  # the index of the draw in row 0 of `_arrays`

    @abstractmethod
    def reserve(self, num_draws: int, spare_up_to: int = 0) -> None:
        """Ensure capacity for `num_draws` in total. If it grows, it may allocate up to `spare_up_to`."""

    def write(self, first_draw: int, chains: slice, draws: PyTree) -> None:
        row = first_draw - self._first_draw
        for array, new in zip(self._arrays, jax.tree.leaves(draws), strict=True):
            array[row : row + len(new), ..., chains] = new

    def split_write(self, first_draw: int, chains: slice, draws: PyTree) -> list[Callable[[], None]]:
        """`write`, as tasks that may run in parallel."""
        leaves = jax.tree.leaves(draws)
        size = 1 + WRITE_TASK_BYTES // (1 + sum(leaf[:1].nbytes for leaf in leaves))
        return [
            partial(self.write, first_draw + row, chains, [leaf[row : row + size] for leaf in leaves])
            for row in range(0, max(map(len, leaves), default=0), size)
        ]

    def finish(self, num_draws: int) -> None:
        """Record that every chain has written `num_draws`."""
        self.num_draws = num_draws

    def clear(self) -> None:
        self.num_draws = 0

    def get_draws(self) -> PyTree:
        return move_chain_axis_first(jax.tree.unflatten(self._structure, self._get_finished_arrays()))

    @abstractmethod
    def _get_finished_arrays(self) -> list[np.ndarray]: ...


class MemoryStore(Store):
    """No result of `get_draws` may be alive when it grows."""

    _old_arrays: Sequence[np.ndarray] = ()  # the rows that are not yet copied to `_arrays`

    def reserve(self, num_draws: int, spare_up_to: int = 0) -> None:
        if num_draws > len(self._arrays[0]):
            rows = max(num_draws, min(num_draws * 3 // 2, spare_up_to))  # untouched pages cost nothing
            new_arrays = [np.empty((rows, *old.shape[1:]), old.dtype) for old in self._arrays]
            self._old_arrays, self._arrays = self._arrays, new_arrays
            self._move_old_rows()

    def _move_old_rows(self) -> None:
        """Shrink each old array as it is copied, so memory never doubles. It can resume after Ctrl-C."""
        for old, new in zip(self._old_arrays, self._arrays, strict=False):
            while stop := min(len(old), self.num_draws):
                start = max(0, stop - 1 - COPY_BYTES // (1 + old[0].nbytes))
                new[start:stop] = old[start:stop]
                old.resize((start, *old.shape[1:]), refcheck=False)
        self._old_arrays = ()

    def _get_finished_arrays(self) -> list[np.ndarray]:
        self._move_old_rows()
        return [array[: self.num_draws] for array in self._arrays]


class StorageBackend:
    """Creates a run's stores, and reports their capacity."""

    def create_store(self, name: str, one_draw: PyTree, layout: Layout) -> Store:
        return MemoryStore(one_draw, layout.num_chains)

    def get_free_bytes(self) -> int:
        return resources.get_available_bytes()

    def require_capacity(self, needed: int, what: str, advice: str) -> None:
        resources.require_memory(needed, what, f"{advice} With checkpoint=DIR the draws go to disk.")

    def count_memory_bytes(self, stored: int, layout: Layout, bytes_per_draw: int) -> int:
        return stored
