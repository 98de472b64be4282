"""Ready-made models. Each one's `sample` takes the options of `jaxmcmc.sample`."""

from jaxmcmc.models import football, grid, hmm, ising

__all__ = ["football", "grid", "hmm", "ising"]
