"""A constant basis V in which each prior's precision is diagonal, and the total precision nearly so.

Each prior gets a block of coordinates, such as the effects minus their mean. The other coordinates are free.
"""

import numpy as np

ROUNDING_ERROR = 2e-7  # relative: a few float32 operations
MIN_SINGULAR_VALUE = 1e-4  # of a block's orthonormal rows on the free coordinates; below it, blocks overlap
MAX_SMALL_BLOCK = 32  # coordinates; rotating so few adds little to the rank of V - I
MAX_CORRELATION = 0.1  # under the total precision, in a large block that is not rotated
DIAGONAL_TOLERANCE = 1e-4  # correlation; a prior's errors are amplified by its weight, so this is strict


def factorize_prior(precision: np.ndarray, errors: np.ndarray) -> np.ndarray:
    """Orthogonal rows R with RᵀR = `precision`, without the eigenvalues that are within its error.

    A spurious eigenvalue would shrink a direction that the prior leaves free, such as the effects' mean.
    `errors` are those of the diagonal, beyond its rounding error.
    """
    diagonal = precision.diagonal() + errors / ROUNDING_ERROR
    support = np.flatnonzero(diagonal > ROUNDING_ERROR**2 * np.abs(diagonal).max())
    root = np.sqrt(diagonal[support])
    scaled = precision[np.ix_(support, support)] / root / root[:, None]
    values, vectors = np.linalg.eigh((scaled + scaled.T) / 2)
    error = np.linalg.norm(scaled - scaled.T, axis=0).max(initial=0) + ROUNDING_ERROR * values.max(initial=1)
    is_kept = values > 2 * error
    rows = np.zeros((is_kept.sum(), len(precision)))
    rows[:, support] = (vectors[:, is_kept] * np.sqrt(values[is_kept])).T * root
    return rows


def build_basis(
    factors: list[np.ndarray], precision: np.ndarray, fixed: np.ndarray
) -> tuple[np.ndarray, list[np.ndarray]]:
    """V, and for each of the priors' `factors` the indices of its block.

    A prior that overlaps earlier ones, as a noise scale's does, gets an empty block. If the two sum to
    the total `precision`, V still diagonalises both.
    """
    from scipy import linalg

    basis, free = np.eye(len(precision)), np.setdiff1d(np.arange(len(precision)), fixed)
    blocks = []
    for factor in factors:
        rows = factor @ basis
        block = free[_select_pivots(rows[:, free])]
        if block.size:  # change variables, so that the prior depends on this block alone
            others = np.setdiff1d(np.arange(len(basis)), block)
            basis[:, others] -= basis[:, block] @ np.linalg.solve(rows[:, block], rows[:, others])
        blocks.append(block)
        free = np.setdiff1d(free, block)

    # Free coordinates follow their regression on the blocks, which removes an intercept's ridge.
    children, coupling = np.concatenate(blocks), basis[:, free].T @ precision
    free_precision = coupling @ basis[:, free]
    basis[:, children] -= basis[:, free] @ np.linalg.solve(free_precision, coupling @ basis[:, children])
    if len(free) <= MAX_SMALL_BLOCK and _compute_max_correlation(free_precision) > MAX_CORRELATION:
        basis[:, free] = basis[:, free] @ np.linalg.eigh(free_precision)[1]

    for factor, block in zip(factors, blocks, strict=True):
        rows, columns = factor @ basis[:, block], basis[:, block]
        prior, total = rows.T @ rows, columns.T @ precision @ columns
        tolerance = DIAGONAL_TOLERANCE if len(block) <= MAX_SMALL_BLOCK else MAX_CORRELATION
        if (
            _compute_max_correlation(prior) > DIAGONAL_TOLERANCE
            or _compute_max_correlation(total) > tolerance
        ):
            basis[:, block] = columns @ linalg.eigh(prior, total)[1]
    return basis, blocks


def compress_basis(basis: np.ndarray, unit: np.ndarray) -> dict[str, np.ndarray]:
    """The fields of a `Reparameterization` for diag(unit) `basis` diag(unit)⁻¹, in their cheapest form."""
    size = len(basis)
    left, values, right = np.linalg.svd(basis - np.eye(size))
    rank = int((values > ROUNDING_ERROR).sum())
    if not rank:
        return {}
    if 4 * rank > size:  # two thin products would not halve the work
        return {
            "basis": unit[:, None] * basis / unit,
            "inverse_basis": unit[:, None] * np.linalg.inv(basis) / unit,
        }
    left, right = left[:, :rank] * values[:rank], right[:rank]
    inverse = -np.linalg.solve(np.eye(rank) + right @ left, right)  # the Woodbury identity
    return {"basis_factor": unit[:, None] * left, "basis": right / unit, "inverse_basis": inverse / unit}


def _select_pivots(rows: np.ndarray) -> np.ndarray:
    """The indices of a well-conditioned square submatrix's columns, or none if `rows` are dependent."""
    from scipy import linalg

    if not 0 < len(rows) <= rows.shape[1]:
        return np.empty(0, int)
    # With columns of equal norm, a shared mean has the least leverage, so it stays free.
    norms = np.linalg.norm(rows, axis=0)
    scaled = rows / np.maximum(norms, MIN_SINGULAR_VALUE * norms.max())
    _, values, orthonormal = np.linalg.svd(scaled, full_matrices=False)
    if not values[-1] > MIN_SINGULAR_VALUE * values[0]:
        return np.empty(0, int)
    return np.sort(linalg.qr(orthonormal, mode="r", pivoting=True)[1][: len(rows)])


def _compute_max_correlation(matrix: np.ndarray) -> float:
    root = np.sqrt(matrix.diagonal())
    return float(np.abs(matrix / root / root[:, None] - np.eye(len(matrix))).max(initial=0))
