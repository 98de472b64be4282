"""The options of `sample`, parsed and validated in one place."""

import numbers
import os
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np

from jaxmcmc import checks
from jaxmcmc.kernels.base import Kernel
from jaxmcmc.kernels.hmc import HMC
from jaxmcmc.keys import derive_key_data
from jaxmcmc.trees import PyTree

DEFAULT_TARGET_ESS = 4000
MIN_ESS = 400  # for reliable estimates and errors (Vehtari and others 2021)
MAX_THIN = 2**31 - 2**11  # a draw's steps are counted in 32 bits, with a margin for one block of noise


@dataclass(frozen=True)
class Moments:
    """As `keep`: store only each chain's running mean and variance, of the position or of `f(position)`.

    Args:
        f: `f(position)`, whose moments are stored. `None` uses the position.
    """

    f: Callable[[PyTree], PyTree] | None = None

    def __post_init__(self) -> None:
        if self.f is not None:
            checks.require_function("Moments' f", self.f, "f(position)")


@dataclass(frozen=True)
class Options:
    kernel: Any = None
    num_chains: int | None = None
    num_warmup: int | None = None
    num_draws: int | None = None
    thin: int = 1
    keep: Callable[[PyTree], PyTree] | Moments | None = None
    keep_warmup: bool = False
    target_ess: float | None = None
    dtype: Any = None
    seed: Any = None
    progress: bool | None = None
    constraints: Any = None
    checkpoint: str | os.PathLike[str] | None = None
    has_default_target: bool = False  # whether `target_ess` was filled in, not passed
    stop_event: threading.Event | None = None  # of the batch that this run is one fit of

    def __post_init__(self) -> None:
        def set_field(name: str, value: Any) -> None:
            object.__setattr__(self, name, value)

        if self.kernel is None:
            set_field("kernel", HMC())
        if not isinstance(self.kernel, Kernel):
            raise TypeError(
                f"kernel must be a kernel such as jm.HMC(), but got {self.kernel!r:.80}. "
                "Wrap another library's kernel in jm.Adapter."
            )
        for name, minimum in ("num_chains", 1), ("num_warmup", 0), ("num_draws", 1):
            if getattr(self, name) is not None:
                set_field(name, checks.require_count(name, getattr(self, name), minimum))
        set_field("thin", checks.require_count("thin", self.thin))
        if self.thin > MAX_THIN:
            raise ValueError(f"thin must be at most {MAX_THIN:,}, but got {self.thin:,}. Take more draws.")
        if self.keep is Moments:
            raise TypeError(
                "keep must be a function or jm.Moments(), but got the class. Call it: jm.Moments()."
            )
        if self.keep is not None and not isinstance(self.keep, Moments):
            checks.require_function("keep", self.keep, "f(position), or jm.Moments()")
        if self.keep_function is not None:
            checks.require_arguments("keep", self.keep_function, "position")
        for name, allowed in ("keep_warmup", (True, False)), ("progress", (True, False, None)):
            if getattr(self, name) not in allowed:
                raise TypeError(f"{name} must be one of {allowed}, but got {getattr(self, name)!r}.")

        if self.target_ess is None and self.num_draws is None:
            set_field("target_ess", DEFAULT_TARGET_ESS)
            set_field("has_default_target", True)
        elif self.target_ess is None:
            set_field("has_default_target", False)
        elif not (isinstance(self.target_ess, numbers.Real) and 0 < self.target_ess < np.inf):
            raise ValueError(f"target_ess must be a positive number, but got {self.target_ess!r}. Try 4000.")
        if self.dtype is not None:
            set_field("dtype", read_precision(self.dtype))
        if self.seed is not None:
            derive_key_data(self.seed, 1)
        if not isinstance(self.checkpoint, str | os.PathLike | None) or self.checkpoint == "":
            raise TypeError(
                f'checkpoint must be the path of a directory, such as "run", but got {self.checkpoint!r}.'
            )

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, Any]) -> Options:
        if unknown := [name for name in keywords if name not in OPTION_NAMES]:
            raise TypeError(
                f"{unknown[0]!r} is not an option. The options are {', '.join(sorted(OPTION_NAMES))}."
            )
        return cls(**keywords)

    @property
    def is_batched(self) -> bool:
        return self.stop_event is not None

    @property
    def planned_ess(self) -> float:
        """The ESS whose Monte Carlo error a bias is compared with."""
        return max(self.target_ess or DEFAULT_TARGET_ESS, MIN_ESS)

    @property
    def keep_function(self) -> Callable[[PyTree], PyTree] | None:
        return self.keep.f if isinstance(self.keep, Moments) else self.keep

    def with_view(self, view: Callable[..., PyTree]) -> Options:
        """The options with `view` applied to each position before it is stored or passed to `keep`."""
        keep = self.keep_function

        def compute_stored(*args: PyTree) -> PyTree:
            return view(*args) if keep is None else keep(view(*args))

        return replace(self, keep=Moments(compute_stored) if self.moments_only else compute_stored)

    @property
    def moments_only(self) -> bool:
        return isinstance(self.keep, Moments)


OPTION_NAMES = {option.name for option in fields(Options)} - {"has_default_target", "stop_event"}


def read_precision(dtype: Any) -> str:
    for name in "float32", "float64":
        try:
            if np.dtype(dtype) == name:
                return name
        except TypeError:
            break
    raise ValueError(f'dtype must be "float32", "float64" or None, but got {dtype!r}.')
