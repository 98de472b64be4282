"""The learned reparameterisation: the map against autodiff, and the fit against Gaussian hierarchies."""

from typing import NamedTuple

import jax
import numpy as np
import pytest
from scipy.special import ndtr, ndtri

from jaxmcmc.adaptation.reparameterization import fit, skew, validation
from jaxmcmc.adaptation.reparameterization.basis import MAX_CORRELATION, compress_basis
from jaxmcmc.adaptation.reparameterization.transform import Reparameterization
from jaxmcmc.protocols import Snapshot

SIZE, SCALE_INDICES, CHAIN_COUNT = 13, [9, 2], 5
BASIS_RANKS = {"identity": 0, "low rank": 3, "dense": 11}
GRADIENT_WORK = 1e5


def make_random_map(basis_rank, seed):
    generator, selector = np.random.default_rng(seed), np.eye(SIZE)[SCALE_INDICES]
    is_child = 1 - selector.sum(axis=0)[:, None]
    left, right = is_child * generator.normal(0, 0.2, (2, SIZE, basis_rank))
    basis = np.eye(SIZE) + left @ right.T
    precisions = is_child * generator.exponential(size=(SIZE, 3))
    precisions[SCALE_INDICES, 0] = 1
    return Reparameterization(
        centre=generator.normal(size=(SIZE, 1)),
        selector=selector,
        slopes=np.array([[-2.0], [1.0]]),
        skew=generator.uniform([-1, 0.2, 1, -1, 2, -1], [1, 0.5, 2, 1, 4, 1], (2, 6)).T[..., None],
        precisions=precisions,
        shifts=is_child * generator.normal(size=(SIZE, 3)),
        log_determinant=np.asarray(np.linalg.slogdet(basis)[1]),
        **compress_basis(basis, generator.uniform(0.5, 2, SIZE)),
    )


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("basis_rank", BASIS_RANKS.values(), ids=BASIS_RANKS)
def test_compute_latent_inverts_compute_position(basis_rank, seed):
    transform = make_random_map(basis_rank, seed)
    latent = np.random.default_rng(seed).normal(size=(SIZE, CHAIN_COUNT))
    position, _ = transform.compute_position(latent)
    np.testing.assert_allclose(transform.compute_latent(position), latent, atol=1e-9)


@pytest.mark.parametrize("basis_rank", BASIS_RANKS.values(), ids=BASIS_RANKS)
def test_log_jacobian_and_gradient_match_autodiff(basis_rank):
    @jax.jit
    def differentiate(transform, latent):
        def compute_logdensity(latent):
            position, log_jacobian = transform.compute_position(latent)
            return jax.numpy.sin(position).sum() + log_jacobian.sum()

        jacobian = jax.jacfwd(lambda latent: transform.compute_position(latent)[0])(latent)
        return jacobian, jax.grad(compute_logdensity)(latent)

    transform = make_random_map(basis_rank, 0)
    assert (transform.basis is None, transform.basis_factor is None) == (basis_rank == 0, basis_rank != 3)
    latent = np.random.default_rng(0).normal(size=(SIZE, CHAIN_COUNT))
    with jax.enable_x64():
        jacobian, expected_gradient = map(np.asarray, differentiate(transform, latent))
    position, log_jacobian = transform.compute_position(latent)
    np.testing.assert_allclose(
        log_jacobian, np.linalg.slogdet(np.einsum("icjc->cij", jacobian))[1], atol=1e-9
    )
    gradient = transform.compute_latent_gradient(latent, np.cos(position))
    np.testing.assert_allclose(gradient, expected_gradient, atol=1e-9)


def test_default_map_is_the_identity():
    transform, values = Reparameterization(), np.ones((3, 2))
    assert transform.compute_position(values) == (values, 0)
    assert transform.compute_latent(values) is values
    assert transform.compute_latent_gradient(None, values) is values
    assert transform.scale_indices == []


def test_skew_normalizes_the_log_of_a_half_normal():
    quantiles = np.log(ndtri((1 + ndtr(skew.NORMAL_QUANTILES)) / 2))
    latent = skew.invert_skew(skew.fit_skew(quantiles), quantiles)
    assert np.abs(latent - skew.NORMAL_QUANTILES).max() < 0.2


class Hierarchy(NamedTuple):
    """x = (h, u). Each log sd h[k] / power has a half-normal scale, and penalties[k] u ~ N(0, scale²).

    The likelihood is `observations` ~ N(design u, 1).
    """

    penalties: list[np.ndarray]
    design: np.ndarray
    observations: np.ndarray
    power: float = 1.0

    def evaluate(self, chains, points):
        """In float32, as in a default run."""
        points = points.astype(np.float32)
        log_sds, effects = np.split(points, [len(self.penalties)])
        log_sds, design = log_sds / self.power, self.design.astype(np.float32)
        residuals = self.observations.astype(np.float32)[:, None] - design @ effects
        logdensity = (log_sds - np.exp(2 * log_sds) / 2).sum(axis=0) - (residuals**2).sum(axis=0) / 2
        scale_gradient, gradient = 1 - np.exp(2 * log_sds), design.T @ residuals
        for index, penalty in enumerate(self.penalties):
            penalty, inverse_sd = penalty.astype(np.float32), np.exp(-log_sds[index])
            standardized = penalty @ effects * inverse_sd
            logdensity -= (standardized**2).sum(axis=0) / 2 + len(penalty) * log_sds[index]
            scale_gradient[index] += (standardized**2).sum(axis=0) - len(penalty)
            gradient -= penalty.T @ standardized * inverse_sd
        return Snapshot(logdensity, points, np.vstack([scale_gradient / self.power, gradient]))

    def compute_conditional(self, log_sd):
        """The mean and precision of u, with all log sds equal to `log_sd`."""
        precision = self.design.T @ self.design + np.exp(-2 * log_sd) * sum(p.T @ p for p in self.penalties)
        return np.linalg.solve(precision, self.design.T @ self.observations), precision

    def sample_bulk(self, seed, log_sd_spread=0.4):
        """States that have not entered the neck."""
        generator, columns = np.random.default_rng(seed), []
        for log_sd in generator.normal(-1, log_sd_spread, 256):
            mean, precision = self.compute_conditional(log_sd)
            offset = np.linalg.solve(np.linalg.cholesky(precision).T, generator.normal(size=len(mean)))
            columns.append(np.r_[np.full(len(self.penalties), self.power * log_sd), mean + offset])
        return [self.evaluate(None, np.array(columns).T)]

    def fit_map(self, seed):
        return fit.fit_reparameterization(self.sample_bulk(seed), self.evaluate, GRADIENT_WORK)


def make_hierarchy(name, seed, power=1.0):
    generator = np.random.default_rng(seed)
    identity = np.eye(81 if name == "many groups" else 21)
    effects = identity[1:] * generator.uniform(0.5, 2, (len(identity) - 1, 1))
    penalties, design = {
        "funnel": ([identity], np.empty((0, 21))),
        "groups": ([identity[1:] - identity[0]], effects),
        "many groups": ([identity[1:] - identity[0]], effects),
        "spline": ([np.diff(identity, 2, axis=0)], identity),
        "nested": ([identity[1:5] - identity[0], identity[5:21] - identity[1:5].repeat(4, 0)], effects[4:]),
    }[name]
    return Hierarchy(penalties, design, 0.7 * generator.normal(size=len(design)) + design.sum(axis=1), power)


def compute_whitening_error(model, transform, log_sd):
    """The largest error in the mean or the precision of z, given the scales. Both should be standard."""
    count, (mean, precision) = len(model.penalties), model.compute_conditional(log_sd)
    points = np.column_stack([mean, mean[:, None] + np.eye(len(mean))])
    scales = np.full((count, len(mean) + 1), model.power * log_sd)
    latent = transform.compute_latent(np.vstack([scales, points]))[count:]
    basis = np.linalg.inv(latent[:, 1:] - latent[:, :1])
    return max(np.abs(latent[:, 0]).max(), np.abs(basis.T @ precision @ basis - np.eye(len(mean))).max())


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("power", [1, 2, -2], ids=["sd", "variance", "precision"])
@pytest.mark.parametrize("name", ["funnel", "groups"])
def test_one_scale_is_recovered_exactly_from_float32_gradients(name, power, seed):
    model = make_hierarchy(name, seed, power)
    transform = model.fit_map(seed)
    assert transform.scale_indices == [0]
    np.testing.assert_allclose(transform.slopes, -2 / power, rtol=1e-4)
    for log_sd in (-8, -4, -1, 1):
        assert compute_whitening_error(model, transform, log_sd) < 0.01


@pytest.mark.parametrize("seed", range(3))
def test_a_spline_penalty_is_diagonalized(seed):
    model = make_hierarchy("spline", seed)
    transform = model.fit_map(seed)
    for log_sd in (-6, -1, 1):
        assert (
            compute_whitening_error(model, transform, log_sd) < MAX_CORRELATION
        )  # left between free coordinates


@pytest.mark.parametrize("seed", range(3))
def test_nested_effects_are_standard_in_the_neck(seed):
    model = make_hierarchy("nested", seed)
    transform = model.fit_map(seed)
    assert sorted(transform.scale_indices) == [0, 1]
    assert compute_whitening_error(model, transform, -8) < 0.01


def test_many_groups_get_a_low_rank_basis():
    model = make_hierarchy("many groups", 0)
    transform = model.fit_map(0)
    assert transform.basis_factor.shape == (82, 2)
    assert compute_whitening_error(model, transform, -8) < 0.01


def test_a_funnel_gets_no_basis():
    assert make_hierarchy("funnel", 0).fit_map(0).basis is None


def test_float32_map_is_accurate_in_the_neck():
    model = make_hierarchy("groups", 0)
    transform = model.fit_map(0)
    latent = np.random.default_rng(0).normal(size=(22, CHAIN_COUNT))
    latent[0] = skew.invert_skew(transform.skew, -8 - transform.centre[:1])
    single = jax.tree.map(lambda array: array.astype(np.float32), transform)
    position, _ = single.compute_position(latent.astype(np.float32))
    gradient = single.compute_latent_gradient(
        latent.astype(np.float32), model.evaluate(None, position).gradient
    )
    assert gradient.dtype == np.float32
    # Rounding x near 1 moves z by about 1e-7 / exp(-8) = 4e-4.
    np.testing.assert_allclose(single.compute_latent(position), latent, atol=0.01)
    np.testing.assert_allclose(gradient[1:], -latent[1:], atol=0.01)


def test_fit_is_deterministic():
    model = make_hierarchy("nested", 0)
    jax.tree.map(np.testing.assert_array_equal, model.fit_map(0), model.fit_map(0))


def test_fit_ignores_outlying_and_nonfinite_chains():
    model = make_hierarchy("groups", 0)
    points = model.sample_bulk(0)[0].position
    points[:, [0, 200]], points[:, 1] = 1e3 * np.sign(points[:, [0, 200]]), np.nan
    with np.errstate(all="ignore"):
        transform = fit.fit_reparameterization([model.evaluate(None, points)], model.evaluate, GRADIENT_WORK)
    assert compute_whitening_error(model, transform, -4) < 0.01


def test_a_well_determined_scale_gets_no_map():
    """With 100 observations in each group, the centred form is already efficient."""
    identity, generator = np.eye(40), np.random.default_rng(0)
    model = Hierarchy([identity], 10 * identity, generator.normal(0, np.hypot(10 / np.e, 1), 40))
    assert fit.fit_reparameterization(model.sample_bulk(0, 0.12), model.evaluate, GRADIENT_WORK) is None


def test_a_map_that_costs_more_than_it_gains_is_rejected(monkeypatch):
    monkeypatch.setattr(validation, "WORK_PER_MULTIPLICATION", 1e30)
    assert make_hierarchy("groups", 0).fit_map(0) is None


def test_a_non_centred_scale_gets_no_scale_map():
    def evaluate(chains, points):
        sd, effects = np.exp(points[0]), points[1:]
        residuals = 1 - sd * effects
        logdensity = -((points**2).sum(axis=0) + (residuals**2).sum(axis=0)) / 2
        gradient = np.vstack([(residuals * effects).sum(axis=0) * sd, residuals * sd]) - points
        return Snapshot(logdensity, points, gradient)

    states = evaluate(None, np.random.default_rng(0).normal(size=(9, 256)))
    assert fit.fit_reparameterization([states], evaluate, GRADIENT_WORK).centre is None


@pytest.mark.parametrize(
    ("size", "chain_count", "expected_call_count"),
    [(20, 128, 1), (1, 128, 0), (20, 4, 0), (2000, 256, 1)],
)
def test_a_gaussian_returns_none_after_at_most_one_evaluation(size, chain_count, expected_call_count):
    calls = []

    def evaluate(chains, points):
        calls.append(chains)
        return Snapshot(-(points**2).sum(axis=0) / 2, points, -points)

    states = evaluate(None, np.random.default_rng(0).normal(size=(size, chain_count)))
    calls.clear()
    assert fit.fit_reparameterization([states], evaluate, GRADIENT_WORK) is None
    assert len(calls) == expected_call_count
