"""The learned layer: its formulas against autodiff, and its fit against an exact conditional."""

import jax
import numpy as np
import pytest

from jaxmcmc.adaptation.reparameterization.fit import fit_reparameterization
from jaxmcmc.adaptation.reparameterization.layer import Layer
from jaxmcmc.adaptation.reparameterization.parents import find_parents
from jaxmcmc.adaptation.reparameterization.transform import Reparameterization
from jaxmcmc.protocols import Snapshot
from tests.adaptation.test_reparameterization import SIZE, make_random_map

COUNT = 20


def make_random_layer(seed):
    """Coordinates 0 and 1 are shared parents, 2 and 3 local ones, and 4 and 5 are partners."""
    generator = np.random.default_rng(seed)
    coefficients = generator.normal(0, 0.5, (6, SIZE, 3))
    coefficients[:, :4, 1:] = coefficients[5, :6] = 0
    local_slopes = generator.normal(size=(SIZE, 1)) * (np.arange(SIZE) > 3)[:, None]
    return Layer(
        coefficients,
        np.arange(2),
        generator.choice([2, 3], SIZE),
        local_slopes,
        generator.choice([4, 5], SIZE),
    )


@pytest.mark.parametrize(
    "inner", [Reparameterization(), make_random_map(3, 0)], ids=["alone", "with a scale map"]
)
def test_inverse_log_jacobian_and_gradient_match_autodiff(inner):
    @jax.jit
    def differentiate(transform, latent):
        outputs, pull_back = jax.vjp(transform.compute_position, latent)
        gradient = jax.numpy.cos(outputs[0])
        jacobian = jax.jacfwd(lambda latent: transform.compute_position(latent)[0])(latent)
        return (
            jacobian,
            pull_back((gradient, np.ones(3)))[0],
            transform.compute_latent_gradient(latent, gradient),
        )

    for seed in range(5):
        transform = inner._replace(layer=make_random_layer(seed))
        latent = np.random.default_rng(seed).normal(size=(SIZE, 3))
        with jax.enable_x64():
            jacobian, expected, traced = map(np.asarray, differentiate(transform, latent))
        position, log_jacobian = transform.compute_position(latent)
        np.testing.assert_allclose(transform.compute_latent(position), latent, atol=1e-8)
        np.testing.assert_allclose(log_jacobian, np.linalg.slogdet(np.einsum("icjc->cij", jacobian))[1])
        for gradient in traced, transform.compute_latent_gradient(latent, np.cos(position)):
            np.testing.assert_allclose(gradient, expected, atol=1e-8)


def evaluate_horseshoe(chains, points):
    """(log shared sd, log local sds, effects). The logs have Gaussian priors, and each observation is 1."""
    shared, local, effects = np.split(points.astype(np.float32), [1, 1 + COUNT])
    standardized = effects * np.exp(-shared - local)
    terms = standardized**2 + (1 - effects) ** 2 + local**2 / 2.25 + 2 * (shared + local)
    gradient = np.vstack(
        [
            (standardized**2 - 1).sum(axis=0) - shared,
            standardized**2 - 1 - local / 2.25,
            1 - effects - standardized * np.exp(-shared - local),
        ]
    )
    return Snapshot(-(terms.sum(axis=0) + shared[0] ** 2) / 2, np.vstack([shared, local, effects]), gradient)


def sample_horseshoe(seed):
    generator = np.random.default_rng(seed)
    logs = np.vstack([generator.normal(-0.5, 0.4, 256), generator.normal(0, 1, (COUNT, 256))])
    precisions = 1 + np.exp(-2 * (logs[0] + logs[1:]))
    effects = (1 + np.sqrt(precisions) * generator.normal(size=precisions.shape)) / precisions
    return evaluate_horseshoe(None, np.vstack([logs, effects]))


@pytest.mark.parametrize("seed", range(3))
def test_a_horseshoe_is_standardized_beyond_the_states(seed):
    sample = sample_horseshoe(seed)
    parents = find_parents(sample, lambda points: evaluate_horseshoe(None, points))
    assert parents.scales.tolist() == [0]
    assert parents.local_parents.tolist() == [-1] * (1 + COUNT) + list(range(1, 1 + COUNT))

    transform = fit_reparameterization([sample], evaluate_horseshoe, 1e5)
    assert transform.scale_indices == list(range(1 + COUNT))
    for local in -6, 0, 3:
        precision = 1 + np.exp(-2 * (local - 1))
        effects = (1 + np.sqrt(precision) * np.array([-1, 1])) / precision
        position = np.vstack([[-1, -1], np.full((COUNT, 2), local), np.tile(effects, (COUNT, 1))])
        assert np.abs(transform.compute_latent(position)[-COUNT:] - [-1, 1]).max() < 0.2
