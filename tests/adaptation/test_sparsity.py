"""Sparse Hessians: the pattern, the factorisation and the map, against dense linear algebra."""

import jax
import numpy as np
import pytest
from scipy import sparse

from jaxmcmc.adaptation import elimination, geometry, hessian
from jaxmcmc.adaptation.reparameterization.fit import fit_reparameterization
from jaxmcmc.protocols import Snapshot

SIZE = 900


def make_penalty(name, size=SIZE):
    """Rows of differences. Coordinate 0 is the mean of the groups."""
    unit, indices = sparse.eye_array(size, format="csr"), np.arange(size)
    width = int(np.sqrt(size))
    return {
        "independent": unit,
        "groups": unit[1:] - unit[0 * indices[1:]],
        "tree": unit[1:] - unit[(indices[1:] - 1) // 12],
        "walk": unit[1:] - unit[:-1],
        "spline": unit[2:] - 2 * unit[1:-1] + unit[:-2],
        "lattice": sparse.vstack([unit[1:] - unit[:-1], unit[width:] - unit[:-width]]),
    }[name]


@pytest.mark.parametrize("name", ["independent", "groups", "tree", "walk", "spline", "lattice"])
def test_a_permuted_sparse_precision_is_recovered_and_factorized(name):
    generator, counts = np.random.default_rng(0), []
    penalty = make_penalty(name).tocsr()[:, generator.permutation(SIZE)]
    expected = penalty.T @ penalty + sparse.diags_array(generator.uniform(0.1, 1, SIZE))

    def probe(points):
        counts.append(points.shape[1])
        return Snapshot(points[0], points, -expected @ points)

    point, steps = generator.normal(size=SIZE), generator.uniform(0.1, 1, SIZE)
    pattern = hessian.find_pattern(point, steps, np.arange(SIZE), probe, 10)
    precision = hessian.measure_precision(pattern, point, steps, probe)[1]
    np.testing.assert_allclose(precision.toarray(), expected.toarray(), atol=1e-9)
    assert sum(counts) < SIZE / 3
    assert counts[-1] < 25

    ordering = elimination.plan_ordering(pattern)
    factorization = elimination.factorize_precision(precision, ordering)
    assert len(ordering.core) < SIZE / 3
    np.testing.assert_allclose(
        expected @ elimination.solve_system(factorization, ordering, point), point, atol=1e-8
    )
    [log_volume] = geometry.estimate_log_volumes([0], point[:, None], steps, lambda _, points: probe(points))
    assert log_volume == pytest.approx(-np.linalg.slogdet(expected.toarray())[1] / 2)


def test_a_large_dense_hessian_has_no_pattern():
    def probe(points):
        return Snapshot(points[0], points, -points - points.sum(axis=0))

    assert hessian.find_pattern(np.zeros(SIZE), np.ones(SIZE), np.arange(SIZE), probe, SIZE - 1) is None


def make_evaluator(penalty, observations):
    """x = (log sd, u) in float32, with penalty u ~ N(0, sd²), a half-normal sd and unit noise."""
    penalty, observations = penalty.astype(np.float32), observations.astype(np.float32)[:, None]

    def evaluate(chains, points):
        points = points.astype(np.float32)
        log_sd, residuals = points[0], observations - points[1:]
        standardized = penalty @ points[1:] * np.exp(-log_sd)
        squares, count = np.square(standardized).sum(axis=0, dtype=float), penalty.shape[0] - 1
        logdensity = -(squares + np.square(residuals).sum(axis=0, dtype=float) + np.exp(2 * log_sd)) / 2
        gradient = residuals - penalty.T @ standardized * np.exp(-log_sd)
        scale_gradient = squares - count - np.exp(2 * log_sd)
        return Snapshot(logdensity - count * log_sd, points, np.vstack([scale_gradient, gradient]))

    return evaluate


def sample_mouth(penalty, observations, log_sds):
    """Exact draws of u given each log sd."""
    generator, (values, vectors) = np.random.default_rng(0), np.linalg.eigh((penalty.T @ penalty).toarray())
    precisions = 1 + values[:, None] * np.exp(-2 * log_sds)
    noise = generator.normal(size=precisions.shape) * np.sqrt(precisions)
    return np.vstack([log_sds, vectors @ (((observations @ vectors)[:, None] + noise) / precisions)])


@pytest.mark.parametrize("name", ["groups", "tree", "walk"])
def test_a_sparse_map_standardizes_the_neck_that_no_state_has_entered(name):
    generator, penalty = np.random.default_rng(0), make_penalty(name)
    observations = generator.normal(size=SIZE)
    evaluate = make_evaluator(penalty, observations)
    states = sample_mouth(penalty, observations, generator.normal(-1.5, 0.1, 128))
    transform = fit_reparameterization([evaluate(None, states)], evaluate, 1e5)
    assert len(transform.core) < SIZE / 3

    latent = generator.normal(size=(SIZE + 1, 3))
    latent[0] = [-2, 0, 2]
    position, log_jacobian = transform.compute_position(latent)
    gradient = evaluate(None, position).gradient.astype(float)
    latent_gradient = transform.compute_latent_gradient(latent, gradient)
    assert position[0, 0] < -4
    assert (latent_gradient + latent)[1:].std(axis=0).max() < 0.2
    np.testing.assert_allclose(transform.compute_latent(position), latent, atol=1e-8)

    @jax.jit
    def differentiate(transform, latent):
        outputs, pull_back = jax.vjp(transform.compute_position, latent)
        own = transform.compute_latent_gradient(latent, jax.numpy.asarray(gradient))
        return *outputs, pull_back((gradient, np.ones(3)))[0], own, transform.compute_latent(outputs[0])

    with jax.enable_x64():
        expected = position, log_jacobian, latent_gradient, latent_gradient, latent
        for actual, each in zip(differentiate(transform, latent), expected, strict=True):
            np.testing.assert_allclose(actual, each, atol=1e-7)


def test_the_funnel_probe_works_beyond_the_dense_limit():
    generator, size = np.random.default_rng(0), geometry.MAX_DENSE_COUNT + 500
    observations = generator.normal(size=size)
    evaluate = make_evaluator(make_penalty("independent", size), observations)
    log_sds = generator.normal(-2, 0.3, 128)
    precisions = 1 + np.exp(-2 * log_sds)
    effects = (observations[:, None] + np.sqrt(precisions) * generator.normal(size=(size, 128))) / precisions
    sample = evaluate(None, np.vstack([log_sds, effects]))
    steps = 1 / sample.gradient.std(axis=1, keepdims=True)
    with np.errstate(all="ignore"):
        funnel = geometry.find_funnel(sample, sample, evaluate, lambda gradients: steps * gradients, 0.02)
    assert funnel.coordinate == 0
    assert funnel.children.min() > 0
    assert funnel.step_factor < 0.25
