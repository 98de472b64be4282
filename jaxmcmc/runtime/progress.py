"""The progress bar. It is plain text, which a terminal and a notebook both show with no widget installed."""

import sys
from typing import Any

import numpy as np

FORMAT = "{desc} {percentage:3.0f}%|{bar}| {n_fmt}/{total_fmt}, {rate_noinv_fmt}, {remaining} left{postfix}"


class Progress:
    """It counts the steps that each chain has taken."""

    def __init__(self, show: bool | None, unit: str = "steps") -> None:
        self._bar: Any = None
        self._unit = unit
        self._phase, self._first_step = "", 0
        self._acceptance = np.nan
        self._show = _is_interactive() if show is None else show

    def show(self, phase: str, first_step: int, step: int, last_step: int) -> None:
        """`last_step` is where the phase is now expected to end. A resumed phase is past its first step."""
        if self._show and phase != self._phase:
            self.close()
            self._phase, self._first_step = phase, first_step
            from tqdm import tqdm

            look = {"unit": f" {self._unit}", "unit_scale": True, "bar_format": FORMAT, "dynamic_ncols": True}
            self._bar = tqdm(desc=phase, initial=step - first_step, miniters=0, leave=False, **look)
        self._set_end(last_step)

    def _set_end(self, last_step: int) -> None:
        if self._bar is not None:
            self._bar.total = max(last_step - self._first_step, self._bar.n)

    def note_acceptance(self, first: np.ndarray, offsets: np.ndarray, count: int) -> None:
        """Of `count` draws: each chain's first rate, and the sum of the differences from it."""
        if self._bar is not None:
            rate = float(np.mean(first + offsets / count))
            self._acceptance = rate if np.isnan(self._acceptance) else 0.8 * self._acceptance + 0.2 * rate

    def report(self, step: float) -> None:
        if self._bar is not None:
            if not np.isnan(self._acceptance):
                self._bar.set_postfix_str(f"acceptance {self._acceptance:.2f}", refresh=False)
            self._set_end(max(int(step), self._first_step + (self._bar.total or 0)))
            self._bar.update(int(step) - self._first_step - self._bar.n)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
        self._bar = None


def _is_interactive() -> bool:
    in_notebook = not sys.modules.keys().isdisjoint({"ipykernel", "marimo"})
    return in_notebook or (sys.stderr is not None and sys.stderr.isatty())
