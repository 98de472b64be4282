"""Markov transitions."""
