"""Ising and Potts models on any graph."""

from jaxmcmc.models.ising.graph import colour, lattice
from jaxmcmc.models.ising.sampler import sample

__all__ = ["colour", "lattice", "sample"]
