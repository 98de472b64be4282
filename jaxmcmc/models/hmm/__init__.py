"""A hidden Markov model with Dirichlet priors, sampled by Gibbs sweeps."""

from jaxmcmc.models.hmm.corpus import Corpus
from jaxmcmc.models.hmm.reading import read
from jaxmcmc.models.hmm.sampler import sample
from jaxmcmc.models.hmm.simulation import Simulation, simulate
from jaxmcmc.models.hmm.smoothing import state_probabilities
from jaxmcmc.models.hmm.tagging import Tagging, tag

__all__ = ["Corpus", "Simulation", "Tagging", "read", "sample", "simulate", "state_probabilities", "tag"]
