"""The default sampler beside NUTS and ChEES, on posteriordb's posteriors and three large ones."""
