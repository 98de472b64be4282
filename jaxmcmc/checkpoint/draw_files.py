"""Draws on disk: a `.npy` file for each leaf, shaped (draw, ..., chain), that is append-only."""

import os
import zlib
from collections.abc import Callable
from concurrent.futures import Executor, Future
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from jaxmcmc.checkpoint import format_v1
from jaxmcmc.runtime.storage import Store
from jaxmcmc.trees import PyTree

CACHED_BYTES = 2**26  # of each file, that stay in the page cache after fsync


@dataclass
class DrawFile:
    path: Path
    empty: np.ndarray  # no draws, but their shape and dtype
    checksum: int = 0  # the CRC-32 of the draws so far

    def append(self, first: int, draws: np.ndarray) -> None:
        if not first:  # a new file, since an earlier result may still map the old one
            self.path.unlink(missing_ok=True)
            self.path.write_bytes(self._build_header(0))
        content = draws.reshape(-1).view(np.uint8).data
        with self.path.open("r+b") as file:
            file.seek(self._compute_offset(first))
            file.write(content)
        self.checksum = zlib.crc32(content, self.checksum)

    def sync_file(self, num_draws: int) -> None:
        with self.path.open("r+b", buffering=0) as file:
            file.write(self._build_header(num_draws))
            os.fsync(file.fileno())
            if hasattr(os, "posix_fadvise"):  # reusing these pages is faster than allocating new ones
                os.posix_fadvise(file.fileno(), CACHED_BYTES, 0, os.POSIX_FADV_DONTNEED)

    def verify(self, num_draws: int) -> None:
        """The file may continue past `num_draws`, with draws that were made after the last save."""
        try:
            format_v1.map_draw_file(
                self.path, (num_draws, *self.empty.shape[1:]), self.empty.dtype, self.checksum
            )
        except ValueError as error:
            raise ValueError(
                f"{error}. {format_v1.RESTORE_ADVICE} jm.load with skip_damaged=True loads any intact arrays."
            ) from None

    def map_draws(self, num_draws: int) -> np.ndarray:
        shape = (num_draws, *self.empty.shape[1:])
        if 0 in shape:
            return self.empty.reshape(shape)
        return np.asarray(np.memmap(self.path, self.empty.dtype, "r", self._compute_offset(0), shape))

    def _compute_offset(self, draw: int) -> int:
        return len(self._build_header(0)) + draw * int(np.prod(self.empty.shape[1:])) * self.empty.itemsize

    def _build_header(self, num_draws: int) -> bytes:
        """Unlike NumPy's header, its length is the same for every `num_draws` and in every release."""
        shape = ", ".join([f"{num_draws:20}", *map(str, self.empty.shape[1:])])
        text = f"{{'descr': '{self.empty.dtype.str}', 'fortran_order': False, 'shape': ({shape})}}"
        text += " " * (-(len(text) + 11) % 64) + "\n"
        return np.lib.format.magic(1, 0) + len(text).to_bytes(2, "little") + text.encode()


class DiskStore(Store):
    """Draws are buffered until a sync point, and threads then append them while the chains continue."""

    def __init__(
        self,
        stem: Path,
        one_draw: PyTree,
        num_chains: int,
        sync_rows: int = 0,
        writer: Executor | None = None,
        wait_for_writer: Callable[[], object] = lambda: None,
    ) -> None:
        """Without a `writer` it is read-only, and calls `wait_for_writer` before it reads."""
        super().__init__(one_draw, num_chains)
        self.files = [DrawFile(Path(f"{stem}.{n}.npy"), empty) for n, empty in enumerate(self._arrays)]
        self._sync_rows, self._writer, self._wait_for_writer = sync_rows, writer, wait_for_writer
        self._spare_arrays = self._arrays
        self._pending_appends: list[Future[None]] = []

    def describe(self) -> dict[str, Any]:
        self._flush()
        return {"num_draws": self.num_draws, "checksums": [file.checksum for file in self.files]}

    def restore(self, num_draws: int, checksums: list[int]) -> None:
        """The inverse of `describe`. It verifies the files."""
        self.num_draws = self._first_draw = num_draws
        for file, checksum in zip(self.files, checksums, strict=True):
            file.checksum = checksum
            if num_draws:
                file.verify(num_draws)

    def reserve(self, num_draws: int, spare_up_to: int = 0) -> None:
        rows = min(num_draws - self.num_draws, self._sync_rows)
        if self._writer and rows > len(self._arrays[0]):
            self._arrays, self._spare_arrays = (
                [np.empty((rows, *array.shape[1:]), array.dtype) for array in self._arrays] for _ in range(2)
            )

    def write(self, first_draw: int, chains: slice, draws: PyTree) -> None:
        if self._writer:
            super().write(first_draw, chains, draws)

    def finish(self, num_draws: int) -> None:
        self._flush()
        if self._writer:
            self._pending_appends = [
                self._writer.submit(file.append, self._first_draw, array[: num_draws - self._first_draw])
                for file, array in zip(self.files, self._arrays, strict=True)
            ]
            self._arrays, self._spare_arrays = self._spare_arrays, self._arrays
        self.num_draws = self._first_draw = num_draws

    def clear(self) -> None:
        self._flush()
        self.restore(0, [0] * len(self.files))

    def _flush(self) -> None:
        for future in self._pending_appends:
            future.result()

    def _get_finished_arrays(self) -> list[np.ndarray]:
        self._flush()
        self._wait_for_writer()
        return [file.map_draws(self.num_draws) for file in self.files]
