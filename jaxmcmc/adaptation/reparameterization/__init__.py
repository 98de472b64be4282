"""A learned change of variables that removes the funnels of hierarchical models.

`transform` is the map, and `fit` fits it. docs/reparameterization.md has the formulas.
"""
