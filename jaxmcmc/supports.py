"""Constraints on a position, and the map onto them from unconstrained space."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmcmc.transforms import get_transform
from jaxmcmc.trees import PyTree, Shape, flatten_with_names

BOUNDARY_COORDINATE = 16.0  # in unconstrained space, for a value on its bound; exp(-16) is float32's epsilon


@dataclass(frozen=True, eq=False)
class Support:
    """The constraint on one leaf of the position."""

    name: str
    constraint: Any = None

    @property
    def is_discrete(self) -> bool:
        return self.constraint is not None and self.constraint.is_discrete

    def has_measure_zero(self, shape: Shape) -> bool:
        """Whether the support has measure zero, like a simplex or a discrete set."""
        if self.constraint is None:
            return False
        try:
            return self.is_discrete or math.prod(self.get_unconstrained_shape(shape)) < math.prod(shape)
        except ValueError:  # a custom constraint with no transform
            return False

    def get_unconstrained_shape(self, shape: Shape) -> Shape:
        if self.constraint is None:
            return shape
        try:
            return tuple(get_transform(self.constraint).inverse_shape(shape))
        except NotImplementedError:
            raise ValueError(
                f"constraints gives {self.name} the support {self.constraint}, for which NumPyro has no "
                "transform. Write it as a function of unconstrained parameters inside logdensity."
            ) from None


def read_supports(constraints: Any, starts: PyTree) -> PyTree:
    """A `Support` for each leaf of `starts`, whose leaves (..., chain) must satisfy them."""
    named = flatten_with_names(starts)
    supports = list(map(Support, named, _list_leaf_constraints(constraints, starts, ""), strict=True))
    for support, leaf in zip(supports, named.values(), strict=True):
        if support.constraint is not None:
            _require_inside(support, np.moveaxis(leaf, -1, 0))
    return jax.tree.unflatten(jax.tree.structure(starts), supports)


def _list_leaf_constraints(constraints: Any, position: PyTree, path: str) -> list[Any]:
    count = len(jax.tree.leaves(position))
    if constraints is None or (isinstance(constraints, Mapping) and not constraints):
        return [None] * count
    from numpyro import distributions

    if isinstance(constraints, distributions.constraints.Constraint):
        return [constraints] * count
    if not isinstance(constraints, Mapping):
        raise TypeError(
            f"constraints{path} must be a support such as jm.constraints.positive or "
            f"jm.constraints.interval(0, 5), or a dict of them, but got {constraints!r:.60}."
        )
    entries = position._asdict() if hasattr(position, "_asdict") else position
    names = list(entries) if isinstance(entries, Mapping) else []
    if unknown := [name for name in constraints if name not in names]:
        advice = f"Its entries are {names}." if names else "For an array, pass the support itself."
        raise ValueError(f"constraints{path} names {unknown[0]!r}, which is not in init{path}. {advice}")
    order = sorted(names) if type(position) is dict else names  # pytree order
    return [
        c
        for name in order
        for c in _list_leaf_constraints(constraints.get(name), entries[name], f"{path}[{name!r}]")
    ]


def _require_inside(support: Support, starts: np.ndarray) -> None:
    name, constraint, shape = support.name, support.constraint, starts.shape[1:]
    try:
        inside = np.asarray(constraint(starts * 1.0)) if len(shape) >= constraint.event_dim else None
    except TypeError, ValueError:
        inside = None
    if inside is None or inside.shape != starts.shape[: starts.ndim - constraint.event_dim]:
        raise ValueError(
            f"constraints gives {name} the support {constraint}, which does not fit its shape {shape}."
        )
    if not inside.all():
        chain, *index = map(int, np.unravel_index(inside.argmin(), inside.shape))
        where = f" in chain {chain}" if len(starts) > 1 else ""
        raise ValueError(
            f"init must satisfy its constraints, but {name}{index or ''} is {starts[chain, *index]}{where}, "
            f"outside {constraint}. Start inside the support."
        )


def get_constraints(supports: PyTree) -> list[Any]:
    """For each leaf, a constraint or None."""
    return [support.constraint for support in jax.tree.leaves(supports)]


def is_inside(constraints: list[Any], position: PyTree) -> jax.Array:
    pairs = zip(constraints, jax.tree.leaves(position), strict=True)
    return reduce(jnp.logical_and, (jnp.all(check(leaf)) for check, leaf in pairs if check is not None))


@jax.tree_util.register_static
@dataclass(frozen=True)
class Arrangement:
    """How an unconstrained vector is split into the leaves of a position."""

    structure: Any
    shapes: tuple[Shape, ...]

    @property
    def sizes(self) -> list[int]:
        return [math.prod(shape) for shape in self.shapes]


def arrange(supports: PyTree, position: PyTree) -> Arrangement:
    pairs = zip(jax.tree.leaves(supports), jax.tree.leaves(position), strict=True)
    return Arrangement(
        jax.tree.structure(position), tuple(s.get_unconstrained_shape(leaf.shape) for s, leaf in pairs)
    )


def constrain(
    vector: jax.Array, arrangement: Arrangement, constraints: list[Any]
) -> tuple[PyTree, jax.Array]:
    """One chain's position, and the log of the Jacobian determinant."""
    leaves, log_jacobian = [], jnp.zeros((), vector.dtype)
    pieces = jax.lax.split(vector, arrangement.sizes)
    for piece, shape, constraint in zip(pieces, arrangement.shapes, constraints, strict=True):
        leaves.append(piece := piece.reshape(shape))
        if constraint is not None:
            transform = get_transform(constraint)
            leaves[-1] = transform(piece).astype(vector.dtype)
            log_jacobian += transform.log_abs_det_jacobian(piece, leaves[-1]).sum().astype(vector.dtype)
    return arrangement.structure.unflatten(leaves), log_jacobian


def unconstrain(position: PyTree, constraints: list[Any]) -> jax.Array:
    def unconstrain_leaf(leaf: jax.Array, constraint: Any) -> jax.Array:
        if constraint is None:
            return leaf
        return jnp.nan_to_num(
            get_transform(constraint).inv(leaf),
            nan=np.nan,
            posinf=BOUNDARY_COORDINATE,
            neginf=-BOUNDARY_COORDINATE,
        )

    pairs = zip(jax.tree.leaves(position), constraints, strict=True)
    return jnp.concatenate(
        [unconstrain_leaf(leaf, constraint).astype(leaf.dtype).ravel() for leaf, constraint in pairs]
    )
