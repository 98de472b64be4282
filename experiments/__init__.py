"""Experiments and benchmarks. Run each with python -m experiments.NAME."""
