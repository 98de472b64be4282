"""Assemble a `Reparameterization` from the Gaussian terms of the log density.

A sparse precision is eliminated down to a small core, on which `basis` diagonalises the priors.
"""

from typing import Any

import numpy as np

from jaxmcmc.adaptation.elimination import (
    Factorization,
    Ordering,
    factorize_precision,
    select_block,
    solve_system,
)
from jaxmcmc.adaptation.hessian import Matrix
from jaxmcmc.adaptation.reparameterization.basis import (
    ROUNDING_ERROR,
    build_basis,
    compress_basis,
    factorize_prior,
)
from jaxmcmc.adaptation.reparameterization.scales import Scales
from jaxmcmc.adaptation.reparameterization.skew import IDENTITY_SKEW
from jaxmcmc.adaptation.reparameterization.terms import Terms
from jaxmcmc.adaptation.reparameterization.transform import SPARSE_PRODUCT_COST, Reparameterization

MIN_EIGENVALUE = 1e-9  # of the total precision with unit diagonal; below float32 rounding error
MAX_PRIOR_DISTANCE = 1e3  # conditional sds; float32 resolves 1e-4 sds about an origin this far away
SUM_ERROR_POWER = 0.75  # a sum of n terms has n to this power rounding errors: 0.5 if random, 1 at worst


def build_map(
    terms: Terms, scales: Scales, scale_offsets: np.ndarray, neck_offsets: np.ndarray
) -> Reparameterization:
    """The map without skew, expanded about scales that are `scale_offsets` from `terms.centre`.

    The sparse basis E is exact at `neck_offsets`, because the priors' weights amplify its errors.
    """
    size, weights = len(terms.centre), np.exp(np.r_[0, scales.slopes * scale_offsets])
    selector = np.zeros((len(scales.indices), size))
    selector[np.arange(len(selector)), scales.indices] = 1
    matrices = [weight * matrix for weight, matrix in zip(weights, terms.precisions, strict=True)]
    gradients, centre = weights[:, None] * terms.gradients, terms.centre + scale_offsets @ selector
    if not (ordering := terms.ordering).levels:
        dense = np.array([select_block(matrix, ordering.core) for matrix in matrices])
        offset, precisions, shifts, fields = _diagonalize_terms(dense, gradients, 0 * gradients, scales.fixed)
    else:
        neck_weights = np.exp(np.r_[0, scales.slopes * (neck_offsets - scale_offsets)])
        offset, precisions, shifts, fields = _eliminate_terms(
            matrices, gradients, neck_weights, scales.fixed, ordering
        )
    return Reparameterization(
        centre=(centre + offset)[:, None],
        selector=selector,
        slopes=scales.slopes[:, None],
        skew=np.tile(IDENTITY_SKEW[:, None, None], (1, len(selector), 1)),
        precisions=precisions.T,
        shifts=shifts.T,
        **fields,
    )


def _diagonalize_terms(
    matrices: np.ndarray, gradients: np.ndarray, errors: np.ndarray, fixed: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]:
    """The centre's offset, each term's diagonal precision and shift in the basis V, and the fields for V."""
    is_fixed = np.isin(np.arange(gradients.shape[1]), fixed)
    diagonal = np.abs(matrices.diagonal(axis1=1, axis2=2)).sum(axis=0) + is_fixed
    unit = 1 / np.sqrt(np.where(diagonal > 0, diagonal, 1))  # the linear algebra is done in these units
    gradients, (likelihood, *priors) = gradients * unit, matrices * unit * unit[:, None]
    factors = list(map(factorize_prior, priors, errors[1:] * unit**2, strict=True))
    for term, factor in enumerate(factors, 1):  # the weight would amplify errors outside the row space
        gradients[term] = np.linalg.solve(factor @ factor.T, factor @ gradients[term]) @ factor
    values, vectors = np.linalg.eigh((likelihood + likelihood.T) / 2 + np.diag(is_fixed))
    factors.insert(0, (vectors * np.sqrt(np.maximum(np.abs(values), MIN_EIGENVALUE))).T)
    total = np.sum([factor.T @ factor for factor in factors], axis=0)
    basis, blocks = build_basis(factors[1:], total, fixed)

    # Off-diagonal precisions are dropped about the conditional mode, where they contribute nothing.
    mode = np.linalg.solve(total, gradients.sum(axis=0))
    precisions = np.array([np.square(factor @ basis).sum(axis=0) for factor in factors])
    shifts = (gradients - [factor.T @ (factor @ mode) for factor in factors]) @ basis
    owners = np.zeros(len(basis), int)
    for term, block in enumerate(blocks, 1):
        owners[block] = term
    prior_mean = _compute_prior_mean(precisions, shifts, owners)
    fields = {"log_determinant": np.asarray(np.linalg.slogdet(basis)[1]), **compress_basis(basis, unit)}
    return (
        unit * (mode + basis @ prior_mean),
        precisions / unit**2,
        (shifts - precisions * prior_mean) / unit,
        fields,
    )


def _eliminate_terms(
    matrices: list[Matrix],
    gradients: np.ndarray,
    neck_weights: np.ndarray,
    fixed: np.ndarray,
    ordering: Ordering,
) -> tuple[np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]:
    """As `_diagonalize_terms`, in the basis E V."""
    matrices, core = [(matrix + matrix.T) / 2 for matrix in matrices], ordering.core
    at_centre, at_neck = (
        factorize_precision(sum(w * m for w, m in zip(weights, matrices, strict=True)), ordering)
        for weights in (np.ones_like(neck_weights), neck_weights)
    )
    if not (np.fmin(at_centre.pivots, at_neck.pivots) > 0).all():
        raise np.linalg.LinAlgError("The conditional precision is not positive definite.")
    basis, mode = at_neck.basis, solve_system(at_centre, ordering, gradients.sum(axis=0))
    shifts = np.array([basis.T @ (g - matrix @ mode) for g, matrix in zip(gradients, matrices, strict=True)])
    products = [matrix @ basis for matrix in matrices]
    precisions = np.abs([(basis * product).sum(axis=0) for product in products])
    # A prior's null directions, such as the effects' mean, cancel only to within the errors of its diagonal.
    errors = ROUNDING_ERROR * np.array(
        [m.diagonal() * np.diff(m.indptr) ** SUM_ERROR_POWER for m in matrices]
    )
    errors = np.sqrt(errors**2 @ basis**4)
    blocks = np.array([(basis[:, core].T @ product[:, core]).toarray() for product in products])
    core_offset, core_precisions, core_shifts, fields = _diagonalize_terms(
        blocks, shifts[:, core], errors[:, core], np.searchsorted(core, fixed)
    )

    is_null = precisions <= 2 * errors
    is_null[0] = False
    precisions[is_null] = shifts[is_null] = 0
    offset = _compute_prior_mean(precisions, shifts, (neck_weights[:, None] * precisions).argmax(axis=0))
    shifts -= precisions * offset
    offset[core], precisions[:, core], shifts[:, core] = core_offset, core_precisions, core_shifts
    return mode + basis @ offset, precisions, shifts, fields | _list_sparse_fields(at_neck, ordering)


def _compute_prior_mean(precisions: np.ndarray, shifts: np.ndarray, owners: np.ndarray) -> np.ndarray:
    """With y = 0 at the mean of its prior, the term in `owners`, float32 keeps y's precision in the neck."""
    precision, shift = (array[owners, np.arange(len(owners))] for array in (precisions, shifts))
    distances = np.abs(shift / precision) * np.sqrt(precisions.sum(axis=0))
    return np.where((owners > 0) & (distances < MAX_PRIOR_DISTANCE), shift / precision, 0)


def _list_sparse_fields(factorization: Factorization, ordering: Ordering) -> dict[str, Any]:
    fields: dict[str, Any] = {"core": ordering.core, "level_indices": [], "level_values": []}
    counts = (factorization.basis[:, ordering.core] != 0).sum(axis=0)
    hubs = ordering.core[counts * SPARSE_PRODUCT_COST > len(ordering.is_fixed)]
    for level in factorization.levels:
        entries = level.tocoo()
        if (is_kept := ~np.isin(entries.col, hubs)).any():
            fields["level_indices"].append(np.stack([entries.row, entries.col])[:, is_kept])
            fields["level_values"].append(entries.data[is_kept, None])
    if hubs.size:
        fields |= {"hubs": hubs, "hub_columns": factorization.basis[:, hubs].toarray()}
        fields["hub_columns"][hubs] = 0
    return fields
