"""A posterior as a user would write it, and the estimates that a sampler must reproduce."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

import jaxmcmc as jm


class Estimates(NamedTuple):
    """Vectors over the reported entries, in the order of their names."""

    mean: np.ndarray
    sd: np.ndarray
    mcse_mean: np.ndarray
    mcse_sd: np.ndarray | None  # None where the source does not give it


@dataclass(frozen=True)
class Posterior:
    logdensity: Callable[[dict, Any], Any] | None  # None if the model is not written in JAX
    init: dict
    data: Any
    constraints: dict = field(default_factory=dict)
    report: Callable[[dict, Any], dict] | None = None  # what the reference describes, if not the position
    reference: Estimates | None = None  # None: from a long run of Stan
    select: Callable[[dict], dict] = dict  # of any sampler's draws, the entries that are compared
    native_data: dict | None = None  # for Stan and PyMC, if not `data`
    sample_model: Callable[[dict], jm.Result] | None = None  # our call for these options, if not `jm.sample`

    def sample(self, **options: Any) -> jm.Result:
        if self.sample_model:
            return self.sample_model(options)
        return jm.sample(self.logdensity, self.init, data=self.data, constraints=self.constraints, **options)
