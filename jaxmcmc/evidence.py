"""The log of a density's normalising constant, by bridge sampling (Meng and Wong 1996).

Half of the draws fit a proposal, and the other half enter the estimate, so the fit does not bias it.
Points are columns, (entry, point), in float64 NumPy.
"""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxmcmc import keys, supports
from jaxmcmc.adaptation.modes import Mixture
from jaxmcmc.adaptation.reparameterization.transform import Reparameterization
from jaxmcmc.diagnostics.estimates import estimate_leaves
from jaxmcmc.mapping import map_draws
from jaxmcmc.metric import Metric
from jaxmcmc.precision import MAX_NOISE
from jaxmcmc.tracing import Traced
from jaxmcmc.trees import PyTree, count_entries, is_float

MIN_DRAW_COUNT = 64  # over all chains
MAX_DRAW_COUNT, MAX_DRAW_ELEMENTS = 2**16, 2**24  # longer runs are thinned; 128 MiB of float64
PROPOSAL_RATIO = 4  # proposal draws per posterior draw; each costs one density, not a trajectory
MIN_SPLIT_CHAINS = 32  # with fewer, each chain is split in time
MAX_DENSE_SIZE = 1024  # coordinates; with more, only the adapted metric supplies correlations
CORRELATION_WEIGHTS = 0.0, 0.1, 0.3, 0.6, 0.85, 0.999  # candidates for the shrinkage of the sample's
MAX_MCSE = 0.15  # nats; under about 50 effective points lie in the overlap, and the error is then too low
EVIDENCE_STREAM = (3,)  # after those in `keys`


@dataclass(frozen=True)
class LogEvidence:
    """An estimate of the log of a density's normalising constant.

    Args:
        value: The estimate, in nats.
        mcse: Its Monte Carlo standard error.
        problems: The reasons not to trust `value` and `mcse`. It is empty if there are none.
    """

    value: float
    mcse: float
    problems: list[str]


@dataclass(frozen=True, eq=False)
class PosteriorDensity:
    """The density that a run sampled. Leaves that are not real numbers are summed over."""

    logdensity: Traced
    position: PyTree  # one chain's shapes and dtypes
    supports: PyTree
    # `f(key, draw)`, if the draws are not positions. It redraws any auxiliary coordinates.
    recover_position: Callable[[jax.Array, PyTree], PyTree] | None = None

    def __reduce__(self) -> tuple:
        return type(None), ()  # a traced program cannot be pickled

    def __deepcopy__(self, memo: dict) -> Self:
        return self

    def encode_draw(self, key: jax.Array, draw: PyTree) -> tuple[jax.Array, list[jax.Array]]:
        """The unconstrained vector, and the discrete leaves."""
        reals, discrete = self._split_leaves(
            self.recover_position(key, draw) if self.recover_position else draw
        )
        return supports.unconstrain(reals, self._constraints) if reals else jnp.zeros(0), discrete

    def evaluate_point(self, point: tuple[jax.Array, list[jax.Array]]) -> tuple[jax.Array, jax.Array]:
        """The log density and the log Jacobian, at a result of `encode_draw`."""
        reals: list[jax.Array] = []
        log_jacobian = jnp.zeros(())
        if self._constraints:
            arrangement = supports.arrange(
                self._split_leaves(self.supports)[0], self._split_leaves(self.position)[0]
            )
            reals, log_jacobian = supports.constrain(point[0], arrangement, self._constraints)
        sources = iter(point[1]), iter(reals)
        pairs = zip(self._is_real, jax.tree.leaves(self.position), strict=True)
        return self.logdensity([next(sources[flag]).astype(like.dtype) for flag, like in pairs]), log_jacobian

    @cached_property
    def _is_real(self) -> list[bool]:
        pairs = zip(jax.tree.leaves(self.position), jax.tree.leaves(self.supports), strict=True)
        return [is_float(leaf) and not support.is_discrete for leaf, support in pairs]

    @property
    def _constraints(self) -> list[Any]:
        return supports.get_constraints(self._split_leaves(self.supports)[0])

    def _split_leaves(self, tree: PyTree) -> tuple[list[Any], list[Any]]:
        pairs = list(zip(jax.tree.leaves(tree), self._is_real, strict=True))
        return [leaf for leaf, flag in pairs if flag], [leaf for leaf, flag in pairs if not flag]


class Gaussian(NamedTuple):
    """The distribution of `outer.apply_factor(mean + inner.apply_factor(noise))`."""

    outer: Metric
    mean: np.ndarray
    inner: Metric

    @classmethod
    def fit(cls, points: np.ndarray, outer: Metric, correlation_weight: float) -> Self:
        whitened = outer.whiten(points)
        mean, sd = whitened.mean(axis=1, keepdims=True), whitened.std(axis=1, keepdims=True)
        if not correlation_weight:
            return cls(outer, mean, Metric(sd))
        standardized = (whitened - mean) / sd
        correlation = correlation_weight * standardized @ standardized.T / points.shape[1]
        np.fill_diagonal(correlation, 1)
        return cls(outer, mean, Metric(sd, np.linalg.cholesky(correlation)))

    def draw_points(self, rng: np.random.Generator, count: int) -> np.ndarray:
        return self.outer.apply_factor(
            self.mean + self.inner.apply_factor(rng.normal(size=(len(self.mean), count)))
        )

    def compute_logdensity(self, points: np.ndarray) -> np.ndarray:
        noise = self.inner.whiten(self.outer.whiten(points) - self.mean)
        log_volume = _compute_log_determinant(self.outer) + _compute_log_determinant(self.inner)
        return -(noise**2 + np.log(2 * np.pi)).sum(axis=0) / 2 - log_volume


class GaussianMixture(NamedTuple):
    weights: np.ndarray
    components: list[Gaussian]

    @classmethod
    def from_modes(cls, modes: Mixture) -> Self:
        identity, used = Metric(np.ones((modes.means.shape[1], 1))), slice(int(modes.count))
        pairs = zip(modes.means[used], modes.factors[used], strict=True)
        components = [
            Gaussian(identity, mean[:, None], identity._replace(dense=factor)) for mean, factor in pairs
        ]
        return cls(modes.weights[used] / modes.weights[used].sum(), components)

    def draw_points(self, rng: np.random.Generator, count: int) -> np.ndarray:
        pairs = zip(self.components, rng.multinomial(count, self.weights), strict=True)
        return rng.permutation(np.hstack([each.draw_points(rng, size) for each, size in pairs]), axis=1)

    def compute_logdensity(self, points: np.ndarray) -> np.ndarray:
        terms = [each.compute_logdensity(points) for each in self.components]
        return np.logaddexp.reduce(np.log(self.weights)[:, None] + terms)


@np.errstate(all="ignore")
def estimate_log_evidence(result: Any, seed: Any) -> LogEvidence:
    density: PosteriorDensity = _require_density(result)
    rng = np.random.default_rng(None if seed is None else keys.derive_key_data(seed, 1, EVIDENCE_STREAM)[0])
    max_count = np.clip(MAX_DRAW_ELEMENTS // count_entries(density.position), 2**11, MAX_DRAW_COUNT)
    draw_count = int(np.clip(max_count // result.num_chains, 1, result.num_draws))
    used = np.s_[:max_count, :: result.num_draws // draw_count]

    def evaluate_points(points: PyTree) -> tuple[np.ndarray, np.ndarray]:
        return jax.tree.map(np.float64, map_draws(density.evaluate_point, points, None, None))

    with jax.enable_x64(result.dtype == "float64"):
        draws = jax.tree.map(lambda leaf: leaf[used], result.draws)
        points = map_draws(density.encode_draw, draws, None, int(rng.integers(2**31)))
        logdensity, log_jacobian = evaluate_points(points)
        if result.converged:
            redrawn = evaluate_points(map_draws(density.encode_draw, draws, None, int(rng.integers(2**31))))
            _require_unchanged_density(logdensity - result.stats["lp"][used], logdensity - redrawn[0])
        first, second = _split_in_halves(*logdensity.shape)
        fitted, held_out = (jax.tree.map(lambda x, half=half: x[half], points) for half in (first, second))
        proposal = Proposal.fit(fitted, held_out, result.adapted_params)
        posterior_ratios = (logdensity + log_jacobian)[second] - proposal.compute_logdensity(held_out)
        proposal_ratios = []
        for _ in range(PROPOSAL_RATIO):
            proposed = proposal.draw_points(rng, posterior_ratios.size)
            proposal_ratios.append(np.add(*evaluate_points(proposed)) - proposal.compute_logdensity(proposed))

    value, mcse = solve_bridge_equation(posterior_ratios, np.ravel(proposal_ratios))
    problems = []
    if not result.converged:
        problems.append(
            "The run did not converge, so its draws may not represent the density: see result.problems."
        )
    if not mcse <= MAX_MCSE:
        problems.append(
            f"The draws and the fitted proposal overlap too little: the standard error is {mcse:.2g}, and "
            f"above {MAX_MCSE} it may be much too low. Raise target_ess, or reparameterise the model so that "
            "its posterior is closer to a Gaussian."
        )
    return LogEvidence(value, mcse, problems)


def solve_bridge_equation(posterior_ratios: np.ndarray, proposal_ratios: np.ndarray) -> tuple[float, float]:
    """The log constant and its standard error (Frühwirth-Schnatter 2004).

    Each argument is the log density minus the proposal's: at draws (chain, draw), and at independent points.
    """
    from scipy.optimize import brentq
    from scipy.special import log_expit, logsumexp

    proposal_ratios = np.where(proposal_ratios < np.inf, proposal_ratios, -np.inf)  # as the kernels do
    finite = [ratios[np.isfinite(ratios)] for ratios in (posterior_ratios, proposal_ratios)]
    if not all(map(len, finite)) or np.isnan(posterior_ratios).any():
        return np.nan, np.inf
    # The optimal bridge function weights each sample by its effective size.
    ranks = np.searchsorted(np.sort(posterior_ratios, axis=None), posterior_ratios)
    ess = np.fmin(estimate_leaves([ranks * 1.0]).ess[0], ranks.size)
    log_odds = np.log(ess / len(proposal_ratios))

    def compute_log_terms(value: float) -> tuple[np.ndarray, np.ndarray]:
        return log_expit(value - posterior_ratios - log_odds), log_expit(proposal_ratios + log_odds - value)

    def compute_imbalance(value: float) -> float:
        first, second = (logsumexp(terms) - np.log(terms.size) for terms in compute_log_terms(value))
        return first + log_odds - second

    # The imbalance increases with the value, so a wide enough interval brackets its one root.
    center, radius = np.median(finite[0]), 50.0
    while compute_imbalance(center - radius) > 0 or compute_imbalance(center + radius) < 0:
        radius *= 16
    value = brentq(compute_imbalance, center - radius, center + radius, maxiter=2000)
    posterior_terms, proposal_terms = (np.exp(terms - terms.max()) for terms in compute_log_terms(value))
    posterior_error = estimate_leaves([posterior_terms]).mcse[0] / posterior_terms.mean()
    proposal_error = proposal_terms.std() / np.sqrt(len(proposal_terms)) / proposal_terms.mean()
    return float(value), float(np.hypot(posterior_error, proposal_error))


class Proposal(NamedTuple):
    """A Gaussian in the adapted coordinates, or one per mode, times each discrete entry's frequencies.

    Its methods take and return results of `PosteriorDensity.encode_draw`, with leaves (chain, draw, ...).
    """

    transform: Reparameterization
    gaussian: Gaussian | GaussianMixture
    discrete: list[np.ndarray]  # (entry, point) for each leaf, with sorted rows
    like: PyTree  # the shapes and dtypes of one point

    @classmethod
    def fit(cls, points: PyTree, held_out: PyTree, params: dict[str, PyTree]) -> Self:
        vectors = _to_columns(points[0]).astype(float)
        like = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape[2:], leaf.dtype), points)
        discrete = [np.sort(_to_columns(leaf)) for leaf in points[1]]
        transform, metrics = Reparameterization(), [Metric(np.ones((len(vectors), 1)))]
        # Only the parameters of a block that holds all real coordinates apply.
        for own in jax.tree.map(lambda x: x.astype(float) if is_float(x) else x, params).values():
            modes, metric = getattr(own, "mixture", None), getattr(own, "metric", None)
            if isinstance(modes, Mixture) and (modes.count or 0) > 1 and modes.means.shape[1] == len(vectors):
                return cls(transform, GaussianMixture.from_modes(modes), discrete, like)
            if isinstance(metric, Metric) and metric.scale.size == len(vectors):
                transform, metrics = getattr(own, "transform", None) or transform, [*metrics, metric]
        _require_continuous(vectors, _to_columns(held_out[0]), is_adapted=len(metrics) > 1)
        return cls(transform, _select_gaussian(transform.compute_latent(vectors), metrics), discrete, like)

    def draw_points(self, rng: np.random.Generator, count: int) -> PyTree:
        columns = [self.transform.compute_position(self.gaussian.draw_points(rng, count))[0]]
        for values in self.discrete:
            indices = rng.integers(values.shape[1], size=(len(values), count))
            columns.append(np.take_along_axis(values, indices, axis=1))
        return jax.tree.map(
            lambda x, like: x.T.reshape(1, count, *like.shape).astype(like.dtype),
            (columns[0], columns[1:]),
            self.like,
        )

    def compute_logdensity(self, points: PyTree) -> np.ndarray:
        latent = self.transform.compute_latent(_to_columns(points[0]).astype(float))
        total = self.gaussian.compute_logdensity(latent) - self.transform.compute_position(latent)[1]
        for leaf, sorted_rows in zip(points[1], self.discrete, strict=True):
            for values, row in zip(_to_columns(leaf), sorted_rows, strict=True):
                total += np.log((row.searchsorted(values, "right") - row.searchsorted(values)) / len(row))
        return total.reshape(points[0].shape[:2])


def _select_gaussian(points: np.ndarray, metrics: list[Metric]) -> Gaussian:
    """The candidate that best predicts points that it was not fitted to, refitted to all."""
    training, validation = np.split(points, [points.shape[1] * 3 // 4], axis=1)
    weights = CORRELATION_WEIGHTS if 1 < len(points) <= MAX_DENSE_SIZE else (0.0,)

    def compute_loss(candidate: tuple[Metric, float]) -> float:
        loss = -Gaussian.fit(training, *candidate).compute_logdensity(validation).mean()
        return np.nan_to_num(loss, nan=np.inf)

    return Gaussian.fit(points, *min(itertools.product(metrics, weights), key=compute_loss))


def _to_columns(leaf: np.ndarray) -> np.ndarray:
    return leaf.reshape(leaf.shape[0] * leaf.shape[1], leaf[0, 0].size).T


def _split_in_halves(num_chains: int, num_draws: int) -> tuple[Any, Any]:
    if num_chains >= MIN_SPLIT_CHAINS:
        return np.s_[::2], np.s_[1::2]
    return np.s_[:, : num_draws // 2], np.s_[:, num_draws // 2 :]


def _compute_log_determinant(metric: Metric) -> float:
    total = np.log(metric.scale).sum()
    if metric.dense is not None:
        return total + np.linalg.slogdet(metric.dense)[1]
    return total if metric.basis is None else total + np.log1p(metric.stretch).sum()


def _require_density(result: Any) -> Any:
    if result.draws is None:
        raise ValueError("estimate_log_evidence needs stored draws, but this run kept only jm.Moments.")
    if result.density is None:
        raise ValueError(
            "estimate_log_evidence needs the log density and the positions. A result lacks them if it was "
            "loaded or unpickled, or if it was sampled with keep or with logdensity=None. Sample again "
            "without keep, and call it on that result."
        )
    if (count := result.num_chains * result.num_draws) < MIN_DRAW_COUNT:
        raise ValueError(
            f"estimate_log_evidence needs {MIN_DRAW_COUNT} draws or more, but the run has {count}."
        )
    return result.density


def _require_unchanged_density(changes: np.ndarray, noise: np.ndarray) -> None:
    """The density reads the user's arrays, not copies. `noise` is the effect of the auxiliary coordinates."""
    change, typical_noise = np.median(np.abs(changes)), np.median(np.abs(noise))
    if change > 2 * typical_noise + MAX_NOISE or abs(np.median(changes)) > typical_noise / 2 + MAX_NOISE:
        raise ValueError(
            f"The log density at the draws differs by about {change:.2g} from its values in the run. An "
            "array or a global that the model reads has changed since: sample again."
        )


def _require_continuous(first: np.ndarray, second: np.ndarray, is_adapted: bool) -> None:
    """Separate halves of a run share most of their values only in an entry that is discrete or constant."""
    for index, (row, other) in enumerate(zip(first, second, strict=True)):
        if np.ptp(row) == 0 or (not is_adapted and np.isin(other, row).mean() > 0.9):
            raise ValueError(
                f"estimate_log_evidence integrates over floats, but coordinate {index} takes only "
                f"{len(np.unique(row)):,} distinct values. Give a discrete variable an integer dtype, and "
                "pass a constant as data."
            )
