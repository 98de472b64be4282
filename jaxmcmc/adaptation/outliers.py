"""Find the chains that warm-up may relocate, because their region holds no appreciable mass."""

from collections.abc import Sequence

import numpy as np

from jaxmcmc.adaptation.geometry import estimate_log_volumes
from jaxmcmc.adaptation.samples import median
from jaxmcmc.protocols import Evaluate, Snapshot

NEGLIGIBLE_LOG_MASS = 12.0  # nats: 6e-6 of the mass, far below the Monte Carlo error of a default run
MAX_WIDTH_FACTOR = 1e3  # an unmeasured width is at most this many times the distance to the other chains
MAX_HESSIAN_SIZE = 1024  # dimensions; its eigendecomposition then takes 0.2 s
MAX_HESSIANS = 8  # per call; chains in one region share theirs
LINE_SEARCH_FACTORS = np.array([0, 0.5, 1, 2])  # of the linear step; 2 reaches a Gaussian peak of that height
MAX_SPARSE_HESSIANS = 32  # per call, one for each chain; each takes about 3 √size gradients
MIN_NECK_STIFFNESS = 10.0  # a chain's typical gradient entry over the other chains'
MIN_NEGATIVE_CURVATURE = 0.05  # with a unit diagonal; a Gaussian funnel has about 0.4
CHORD_FRACTIONS = np.array([0.25, 0.5, 0.75, 1.0])


def find_low_chains(logdensity: np.ndarray, size: int) -> np.ndarray:
    """A mask of the chains far below the highest."""
    return ~(logdensity > logdensity.max() - _compute_margin(size))


def _compute_margin(size: int) -> float:
    """In nats. Within one mode, the log density has sd √(size / 2)."""
    return NEGLIGIBLE_LOG_MASS + 6 * size**0.5


def compute_stiffness(gradient: np.ndarray) -> np.ndarray:
    """For each chain, its typical gradient entry over that of the other chains."""
    return median(np.abs(gradient).T / median(np.abs(gradient)))


def find_outliers(snapshots: Sequence[Snapshot], evaluate: Evaluate) -> np.ndarray:
    """A mask of the chains that are low or in a stiff region, and whose region has a negligible mass.

    A low but wide mode can hold most of the mass, and a high but narrow one none, so height never decides.
    """
    logdensity = np.array([snapshot.logdensity for snapshot in snapshots], float)
    is_low = find_low_chains(logdensity.max(axis=0), len(snapshots[0].position))
    is_outlier = np.zeros_like(is_low)
    if is_low.all() or len(snapshots) < 4:
        return is_outlier
    gain = np.maximum(np.nan_to_num(logdensity[-1] - logdensity[0], nan=0, posinf=0), 0)
    heights = logdensity.max(axis=0) + 4 * gain
    if is_low.any():
        is_outlier = _find_negligible(snapshots, is_low, ~is_low, heights, evaluate)
    if (gradient := snapshots[-1].gradient) is not None:
        is_stiff = (compute_stiffness(gradient) > MIN_NECK_STIFFNESS) & ~is_outlier
        if is_stiff.any() and (is_reference := ~is_stiff & ~is_outlier & np.isfinite(heights)).any():
            is_outlier |= _find_negligible(
                snapshots, is_stiff, is_reference, heights, evaluate, finds_necks=True
            )
    return is_outlier


def find_failed_searches(snapshots: Sequence[Snapshot], search_count: int, evaluate: Evaluate) -> np.ndarray:
    """A mask of the search chains, the last `search_count`, that have not found a region of their own."""
    logdensity, position, *_ = snapshots[-1]
    size, num_chains = position.shape
    is_search = np.arange(num_chains) >= num_chains - search_count
    ranked = np.argsort(logdensity[:-search_count])
    is_typical = logdensity >= logdensity[ranked[len(ranked) // 10]]
    is_candidate = is_search & ~is_typical

    gain = logdensity - snapshots[max(-3, -len(snapshots))].logdensity
    has_failed = is_candidate & ~(np.isfinite(logdensity) & (gain < 4 + 3 * np.sqrt(size)))
    typical_chain, latest = ranked[len(ranked) // 2], snapshots[-1]
    # A chain that is still climbing may be in a narrow mode, so it is judged by where its gradient leads.
    if latest.gradient is not None and (chains := np.flatnonzero(has_failed & np.isfinite(logdensity))).size:
        latest = _search_along_gradient(latest, chains, logdensity[typical_chain], evaluate)
        has_failed[chains] = ~(latest.logdensity[chains] > logdensity[typical_chain] - _compute_margin(size))
    if (chains := np.flatnonzero(is_candidate & ~has_failed)).size:
        has_failed[chains] = _is_concave_towards(latest, chains, typical_chain, evaluate)
    is_candidate &= ~has_failed
    if is_candidate.any():
        is_reference = ~is_search & is_typical
        has_failed |= _find_negligible(
            [*snapshots[-2:-1], latest], is_candidate, is_reference, latest.logdensity, evaluate
        )
    return has_failed


def _search_along_gradient(
    snapshot: Snapshot, chains: np.ndarray, height: float, evaluate: Evaluate
) -> Snapshot:
    """Replace each of `chains` by the highest of a few points along its gradient, aimed at `height`."""
    gradient = snapshot.gradient[:, chains, None].astype(float)
    steps = (
        (height - snapshot.logdensity[chains, None]) * LINE_SEARCH_FACTORS / np.square(gradient).sum(axis=0)
    )
    points = snapshot.position[:, chains, None] + np.nan_to_num(steps * gradient, posinf=0, neginf=0)
    found = evaluate(chains.repeat(len(LINE_SEARCH_FACTORS)), points.reshape(len(points), -1))
    best = found.logdensity.reshape(len(chains), -1).argmax(axis=1) + len(LINE_SEARCH_FACTORS) * np.arange(
        len(chains)
    )
    moved = Snapshot(*(array.astype(float) for array in snapshot[:3]))
    for array, new in zip(moved[:3], found[:3], strict=True):
        array[..., chains] = new[..., best]
    return moved


def _is_concave_towards(
    snapshot: Snapshot, chains: np.ndarray, typical_chain: int, evaluate: Evaluate
) -> np.ndarray:
    """Whether each chain is in the typical chain's basin: the log density between them is above the chord."""

    def interpolate(values: np.ndarray) -> np.ndarray:
        start = values[..., chains, None].astype(float)
        chord = start + CHORD_FRACTIONS * (values[..., typical_chain, None, None] - start)
        return chord.reshape(*values.shape[:-1], -1)

    found = evaluate(chains.repeat(len(CHORD_FRACTIONS)), interpolate(snapshot.position)).logdensity
    return (found > interpolate(snapshot.logdensity) - 0.5).reshape(len(chains), -1).all(axis=1)


def _find_negligible(
    snapshots: Sequence[Snapshot],
    is_candidate: np.ndarray,
    is_reference: np.ndarray,
    heights: np.ndarray,
    evaluate: Evaluate,
    finds_necks: bool = False,
) -> np.ndarray:
    """Compare an upper estimate of each candidate's log mass with a lower one of the reference chains'.

    A stiff region with an indefinite Hessian is a funnel's neck, not a mode. The funnel probe answers for its
    mass, so with `finds_necks` it counts as negligible unless it holds more than the reference.
    """
    position, size = snapshots[-1].position.astype(float), len(snapshots[-1].position)
    points = np.hstack([snapshot.position[:, is_reference] for snapshot in snapshots], dtype=float)
    has_gradient = snapshots[-1].gradient is not None
    log_volume = _estimate_log_determinant(points - points.mean(axis=1, keepdims=True)) / 2
    if has_gradient:
        # Stam's inequality: the entropy is at least a Gaussian's of equal Fisher information. Chains that
        # started at the mode have small gradients until they disperse; their covariance covers that.
        gradients = np.hstack([snapshot.gradient[:, is_reference] for snapshot in snapshots], dtype=float)
        log_volume = min(log_volume, -_estimate_log_determinant(np.nan_to_num(gradients)) / 2)
    reference = median(snapshots[-1].logdensity[is_reference]) + log_volume
    # A candidate is negligible if the log volume of its region is below this.
    margin = NEGLIGIBLE_LOG_MASS + 3 * np.sqrt(size)
    limits = reference - margin - heights

    distances = np.abs(position - median(points)[:, None]) + points.std(axis=1, keepdims=True)
    max_widths = MAX_WIDTH_FACTOR * distances
    is_negligible = is_candidate & ~(np.log(max_widths).sum(axis=0) > limits)
    is_pending = is_candidate & ~is_negligible
    if not (has_gradient and is_pending.any()):
        return is_negligible
    steps = 0.5 / np.sqrt(np.mean(np.square(np.nan_to_num(gradients)), axis=1))
    if size > MAX_HESSIAN_SIZE:
        chains = np.flatnonzero(is_pending)[:MAX_SPARSE_HESSIANS]
        log_volumes = estimate_log_volumes(chains, position[:, chains], steps, evaluate)
        is_negligible[chains] = log_volumes < limits[chains]
        return is_negligible
    for _ in range(MAX_HESSIANS):
        if not is_pending.any():
            break
        chain = int(np.where(is_pending, heights, -np.inf).argmax())
        found = _estimate_precision_factor(chain, position[:, chain], steps, max_widths[:, chain], evaluate)
        is_pending[chain] = False
        if found is not None:
            factor, is_indefinite = found
            allowance = margin * (finds_necks and is_indefinite)
            squares = np.square(factor @ (position - position[:, chain, None])).sum(axis=0)
            shares_region = is_pending & (squares < 2 * size + 12 * np.sqrt(size) + 20)
            shares_region[chain] = True
            is_negligible |= shares_region & (-np.linalg.slogdet(factor)[1] < limits + allowance)
            is_pending &= ~shares_region
    return is_negligible


def _estimate_log_determinant(columns: np.ndarray) -> float:
    """Of the second moment matrix. With few columns, its diagonal gives Hadamard's upper bound."""
    size, count = columns.shape
    if count < 4 * size or size > MAX_HESSIAN_SIZE:
        return float(np.log(np.mean(np.square(columns), axis=1)).sum())
    return float(np.linalg.slogdet(columns @ columns.T / count)[1])


def _estimate_precision_factor(
    chain: int, point: np.ndarray, steps: np.ndarray, max_widths: np.ndarray, evaluate: Evaluate
) -> tuple[np.ndarray, bool] | None:
    """R such that RᵀR is the magnitude of the Hessian, less its error; and whether the Hessian is indefinite.

    None if it is not finite.
    """
    points = point[:, None] + np.hstack([np.diag(steps), -np.diag(steps)])
    above, below = np.split(evaluate(np.full(points.shape[1], chain), points).gradient.astype(float), 2, 1)
    hessian = steps[:, None] * (below - above) / 2
    if not np.isfinite(hessian).all():
        return None
    # With a unit diagonal, the error in a stiff coordinate does not swamp the curvature of the wide ones.
    min_curvatures = (steps / max_widths) ** 2
    units = 1 / np.sqrt(np.abs(hessian.diagonal()) + min_curvatures)
    hessian *= units * units[:, None]
    values, vectors = np.linalg.eigh((hessian + hessian.T) / 2)
    errors = np.linalg.norm((hessian - hessian.T) @ vectors, axis=0)  # an exact Hessian is symmetric
    is_indefinite = bool((values + errors < -MIN_NEGATIVE_CURVATURE).any())
    values = np.maximum(np.abs(values) - errors, (min_curvatures * units**2) @ vectors**2)
    return np.sqrt(values)[:, None] * vectors.T / (steps * units), is_indefinite
