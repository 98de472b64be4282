import numpy as np
import pytest

from jaxmcmc.adaptation import mass_matrix, step_size
from jaxmcmc.adaptation.samples import estimate_largest_sd, pool_snapshots
from jaxmcmc.metric import Metric
from jaxmcmc.protocols import Snapshot


def draw_gaussian_samples(generator, covariance, points):
    """Far from converged: the points are neither centred nor spread as the target is."""
    position = generator.uniform(3, 5, (len(covariance), points))
    snapshot = Snapshot(np.zeros(points), position, -np.linalg.solve(covariance, position))
    return pool_snapshots([snapshot], mass_matrix.build_identity(len(covariance), True), points)


@pytest.mark.parametrize("seed", range(10))
def test_the_dense_fit_is_exact_on_a_gaussian_before_convergence(seed):
    generator = np.random.default_rng(seed)
    size = generator.integers(2, 30)
    root = generator.normal(size=(size, size + 2)) * 10 ** generator.uniform(-1, 1, (size, 1))
    metric = mass_matrix.refit(
        mass_matrix.build_identity(size, True), draw_gaussian_samples(generator, root @ root.T, 2 * size + 8)
    )
    whitened = metric.whiten(root)
    np.testing.assert_allclose(whitened @ whitened.T, np.eye(size), atol=1e-3)


@pytest.mark.parametrize("form", ["diagonal", "dense", "low rank"])
def test_a_metrics_four_operations_agree(form):
    generator = np.random.default_rng(0)
    scale, basis = generator.uniform(1, 9, (7, 1)), np.linalg.qr(generator.normal(size=(7, 3)))[0]
    rest = {
        "dense": (generator.normal(size=(7, 7)),),
        "low rank": (None, basis, np.array([[4], [-0.9], [0]])),
    }
    metric = Metric(scale, *rest.get(form, ()))
    factor = metric.apply_factor(np.eye(7))
    np.testing.assert_allclose(metric.apply_transpose(np.eye(7)), factor.T)
    np.testing.assert_allclose(metric.whiten(factor), np.eye(7), atol=1e-9)
    np.testing.assert_allclose(metric.compute_sds()[:, 0], np.linalg.norm(factor, axis=1))


def test_noise_in_many_dimensions_does_not_look_like_a_wide_direction():
    points = np.random.default_rng(0).normal(size=(1000, 128))
    assert estimate_largest_sd(points) < 1.4  # the largest singular value would say 3.8
    points[0] *= 20
    assert 14 < estimate_largest_sd(points) < 26


def test_points_that_are_not_finite_or_far_away_do_not_bias_a_fit():
    position = np.random.default_rng(0).normal(size=(3, 500))
    gradient, logdensity = -position.copy(), np.zeros(500)
    position[:, 0], gradient[1, 1], logdensity[2] = 1e12, np.nan, -np.inf
    old = mass_matrix.build_identity(3, True)
    metric = mass_matrix.refit(old, pool_snapshots([Snapshot(logdensity, position, gradient)], old, 500))
    np.testing.assert_allclose(metric.compute_sds(), 1, rtol=0.05)


def test_the_step_shrinks_for_a_few_large_errors_as_for_many_small_ones():
    def choose_step(errors):
        return step_size.choose_step_size(1.0, 0.8, np.ones(1000), errors, np.ones(1000))

    tiny = np.full(1000, 0.01)
    assert choose_step(tiny) > 1 > choose_step(100 * tiny)
    assert choose_step(np.where(np.arange(1000) < 30, 1000, tiny)) < 1
