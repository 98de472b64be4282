"""Estimates, their errors, and the convergence diagnostics."""
