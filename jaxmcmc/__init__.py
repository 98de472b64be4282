"""Thousands of Markov chains at once in JAX, with a plain verdict on whether to trust them."""

from typing import Any

from jaxmcmc import models, random, testing
from jaxmcmc.bridges.numpyro_models import sample_numpyro
from jaxmcmc.bridges.pymc_models import sample_pymc
from jaxmcmc.checkpoint.loading import load
from jaxmcmc.compile_cache import use_compilation_cache
from jaxmcmc.diagnostics.diagnostic import Diagnostic, SamplingWarning
from jaxmcmc.estimators.importance import importance_sample
from jaxmcmc.estimators.mixing_time import mixing_time
from jaxmcmc.estimators.rejection import rejection_sample
from jaxmcmc.estimators.selection import select_minimum
from jaxmcmc.evidence import LogEvidence
from jaxmcmc.files.text import ReadingWarning
from jaxmcmc.kernels.adapter import Adapter
from jaxmcmc.kernels.base import Kernel
from jaxmcmc.kernels.custom import Metropolis, MetropolisHastings
from jaxmcmc.kernels.enumeration import Enumerate
from jaxmcmc.kernels.exact import Exact
from jaxmcmc.kernels.gibbs import Gibbs
from jaxmcmc.kernels.hmc import HMC
from jaxmcmc.kernels.lattice_walk import LatticeWalk
from jaxmcmc.kernels.metropolis import accept_or_reject
from jaxmcmc.kernels.random_walk import RandomWalk
from jaxmcmc.kernels.tempered import Tempered
from jaxmcmc.options import Moments
from jaxmcmc.population import PerChain
from jaxmcmc.protocols import Adaptation, Chains, KernelState, StepInfo
from jaxmcmc.result import Interrupted, Result
from jaxmcmc.sampler import Sampler, sample
from jaxmcmc.version import VERSION

__version__ = VERSION

__all__ = [
    "HMC",
    "Adaptation",
    "Adapter",
    "Chains",
    "Diagnostic",
    "Enumerate",
    "Exact",
    "Gibbs",
    "Interrupted",
    "Kernel",
    "KernelState",
    "LatticeWalk",
    "LogEvidence",
    "Metropolis",
    "MetropolisHastings",
    "Moments",
    "PerChain",
    "RandomWalk",
    "ReadingWarning",
    "Result",
    "Sampler",
    "SamplingWarning",
    "StepInfo",
    "Tempered",
    "accept_or_reject",
    "importance_sample",
    "load",
    "mixing_time",
    "models",
    "random",
    "rejection_sample",
    "sample",
    "sample_numpyro",
    "sample_pymc",
    "select_minimum",
    "testing",
    "use_compilation_cache",
]


def __getattr__(name: str) -> Any:
    if name == "constraints":  # NumPyro is slow to import
        # ArviZ sets it to load lazily, and importing a submodule first would then run that twice.
        from numpyro import distributions

        return distributions.constraints
    raise AttributeError(f"module 'jaxmcmc' has no attribute {name!r}")
