"""Split a log density into additive terms, and find the elements of a vector that each term reads.

Elements that share no term are conditionally independent. This is derived from the density's operations, so
it holds for any values of the data and of the other variables.
"""

from collections import defaultdict
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmcmc.dependence import ALL, MAX_ROW_DEPENDENCES, build_incidence, find_dependences, get_dependence
from jaxmcmc.jax_compat import CALL_BODIES, Literal, iterate_equations
from jaxmcmc.partial_evaluation import Scope
from jaxmcmc.term_evaluation import (
    defer_selections,
    evaluate_equations,
    force_selection,
    guard_gradients,
    inline_calls,
)
from jaxmcmc.tracing import trace
from jaxmcmc.trees import is_float

# The sum of such an equation's output is a weighted sum of its operands' sums. A boolean counts as its log.
ADDITIVE = {"add", "add_any", "sub", "neg", "reduce_sum", "and", "reduce_and"}
REARRANGING = {"broadcast_in_dim", "reshape", "squeeze", "transpose", "copy", "convert_element_type"}
JOINING = {"concatenate", "stack"}


class Factorization:
    """The terms of `logdensity(vector)`. A tracer that it closes over may have any value."""

    def __init__(
        self, logdensity: Callable[[jax.Array], jax.Array], vector: Any, is_differentiated: bool = False
    ) -> None:
        self.size, self._rule = vector.size, guard_gradients if is_differentiated else defer_selections
        inline = partial(
            inline_calls, {"jit"} if is_differentiated else CALL_BODIES
        )  # keep custom derivatives
        traced = trace(logdensity, vector)

        def evaluate_inlined(vector: jax.Array) -> jax.Array:  # the copy is a variable, even for a literal
            return jnp.copy(evaluate_equations(traced.program.jaxpr, [*traced.captured, vector], inline)[0])

        closed = jax.make_jaxpr(evaluate_inlined)(jax.ShapeDtypeStruct(vector.shape, vector.dtype))
        self._jaxpr, self._constants = closed, list(closed.consts)
        self._has_effects = any(equation.effects for equation in iterate_equations(closed))
        # The output of each split equation, last first, with (operand, factor, scalar, exponent) tuples.
        self._splits: list[tuple[Any, list[tuple[Any, float, Any, int]]]] = []
        terms = dict.fromkeys(closed.outvars)
        self._dependences: dict[Any, Any] = dict.fromkeys(terms, ALL)
        if not self._has_effects:
            with jax.ensure_compile_time_eval():
                self._split_terms(terms)
        self._terms: dict[Any, Any] = {term: self._dependences.get(term) for term in terms}

    @cached_property
    def colors(self) -> np.ndarray:
        """A number from 0 for each element. Elements with equal numbers are conditionally independent."""
        if self.is_fully_coupled:
            return np.arange(self.size)
        incidence, colors = self._coupling_incidence, np.zeros(self.size, int)
        neighbors = (incidence.T @ incidence).tocsr()
        for index in np.flatnonzero(np.diff(neighbors.indptr) > 1):
            others = neighbors.indices[neighbors.indptr[index] : neighbors.indptr[index + 1]]
            used = set(colors[others[others < index]].tolist())
            colors[index] = min(set(range(len(used) + 1)) - used)
        return colors

    @cached_property
    def is_fully_coupled(self) -> bool:
        """Whether a term reads too many elements for their independence to be worth finding."""
        return any(_count_widest_row(dependence) > MAX_ROW_DEPENDENCES for dependence in self._terms.values())

    def label_components(self) -> np.ndarray:
        """A number from 0 for each element. The sets with different numbers are conditionally independent."""
        from scipy.sparse.csgraph import connected_components

        if self.is_fully_coupled:
            return np.zeros(self.size, int)
        incidence = self._coupling_incidence
        return connected_components(incidence.T @ incidence, directed=False)[1]

    def find_markov_lag(self) -> int | None:
        """The distance d, if every term reads at most two elements, i - d and i, and d divides the size."""
        if self.is_fully_coupled or _count_widest_row(self._coupling_incidence) != 2:
            return None
        rows, columns = (self._coupling_incidence.T @ self._coupling_incidence).nonzero()
        lags = np.unique(np.abs(rows - columns)[rows != columns])
        return int(lags[0]) if len(lags) == 1 and self.size % lags[0] == 0 else None

    def sum_terms(
        self, vector: jax.Array, labels: np.ndarray, counts_once: bool = False
    ) -> tuple[jax.Array, jax.Array]:
        """For each label, the sum of the terms that read one of its elements; and the sum of the others.

        If `counts_once`, a term that reads several labels is added to the largest only.
        """
        label_count = labels.max() + 1
        membership = build_incidence(np.arange(self.size), labels, (self.size, label_count))
        sums, rest = jnp.zeros(label_count), jnp.zeros(())
        for dependence, term in zip([*self._terms.values(), None], self._evaluate_terms(vector), strict=True):
            if dependence is None:
                rest += term.sum()
            elif dependence is ALL:
                sums += term.sum()
            else:
                rows, row_labels = (dependence @ membership).sorted_indices().nonzero()
                if counts_once:
                    is_last = np.diff(rows, append=-1) != 0
                    rows, row_labels = rows[is_last], row_labels[is_last]
                sums += _sum_by_label(term, rows, row_labels, label_count)
                if (is_unread := np.diff(dependence.indptr) == 0).any():
                    rest += jnp.where(is_unread, term, 0).sum()
        return sums, rest

    @cached_property
    def _coupling_incidence(self) -> Any:
        from scipy.sparse import vstack

        coupling = [dependence for dependence in self._terms.values() if _count_widest_row(dependence) > 1]
        return vstack([build_incidence([], [], (1, self.size)), *coupling], "csr")

    def _split_terms(self, terms: dict[Any, None]) -> None:
        """Replace each term that couples elements with its summands, from the output backwards."""
        scope = Scope.from_inputs(self._jaxpr, [*self._constants, None])
        indices = np.arange(self.size)
        own = ALL if self.size == 1 else build_incidence(indices, indices, (self.size, self.size))
        self._dependences = find_dependences(scope, [own])
        for equation in reversed(self._jaxpr.eqns):
            if len(equation.outvars) != 1 or (output := equation.outvars[0]) not in terms:
                continue
            if _count_widest_row(self._dependences.get(output)) > 1 and (
                summands := self._list_summands(equation, scope)
            ):
                self._splits.append((output, summands))
                del terms[output]
                terms |= dict.fromkeys(
                    operand for operand, *_ in summands if not isinstance(operand, Literal)
                )

    def _list_summands(self, equation: Any, scope: Scope) -> list[tuple[Any, float, Any, int]]:
        name, operands, output = equation.primitive.name, equation.invars, equation.outvars[0].aval

        def describe_summand(operand: Any, sign: int = 1, scalar: Any = None, exponent: int = 1) -> tuple:
            is_broadcast = name not in (*JOINING, "reduce_sum", "reduce_and") and is_float(operand.aval)
            return (
                operand,
                sign * output.size / max(operand.aval.size, 1) if is_broadcast else sign,
                scalar,
                exponent,
            )

        def is_constant_scalar(variable: Any) -> bool:
            return variable.aval.size == 1 and get_dependence(self._dependences, variable) is None

        if not output.size or not (is_float(output) or output.dtype == bool):
            return []
        if name == "select_n":  # where(is_valid, term, -inf), as a check of parameters or of a support
            is_guard = operands[0].aval.dtype == bool and len(operands) == 3 and is_float(output)
            if is_guard and (fill := scope.read(operands[1])) is not None and np.isneginf(fill).all():
                return [describe_summand(operands[0]), describe_summand(operands[2])]
        elif any(operand.aval.dtype.kind != output.dtype.kind for operand in operands):
            return []
        elif name in ADDITIVE | REARRANGING | JOINING:
            signs = {"sub": (1, -1), "neg": (-1,)}.get(name, (1,) * len(operands))
            return list(map(describe_summand, operands, signs, strict=True))
        elif name in ("mul", "div") and is_constant_scalar(operands[1]):
            return [describe_summand(operands[0], 1, operands[1], 1 if name == "mul" else -1)]
        elif name == "mul" and is_constant_scalar(operands[0]):
            return [describe_summand(operands[1], 1, operands[0])]
        return []

    def _evaluate_terms(self, vector: jax.Array) -> list[jax.Array]:
        """A flat array for each term, then the sum of the literal summands. All add up to the log density."""
        scalars = [
            scalar for _, summands in self._splits for _, _, scalar, _ in summands if scalar is not None
        ]
        outputs = [*scalars, *self._terms]
        needed, equations = {v for v in outputs if not isinstance(v, Literal)}, []
        for equation in reversed(self._jaxpr.eqns):
            if self._has_effects or needed.intersection(equation.outvars):
                needed.update(v for v in equation.invars if not isinstance(v, Literal))
                equations.append(equation)
        pruned = self._jaxpr.replace(eqns=equations[::-1], outvars=outputs)
        rule = partial(self._rule, lambda variable: get_dependence(self._dependences, variable) is not None)
        values = (
            jnp.ravel(force_selection(x))
            for x in evaluate_equations(pruned, [*self._constants, vector], rule)
        )

        def weight_term(weight: Any, term: jax.Array) -> jax.Array:
            return weight * (jnp.where(term, 0, -jnp.inf) if term.dtype == bool else term).astype(float)

        weights: dict[Any, Any] = defaultdict(float, {self._jaxpr.outvars[0]: 1.0})
        constant = jnp.zeros(())
        for output, summands in self._splits:
            for operand, factor, scalar, exponent in summands:
                weight = weights[output] * factor * (1 if scalar is None else next(values)[0] ** exponent)
                if isinstance(operand, Literal):
                    constant += weight_term(weight, jnp.asarray(operand.val)).sum()
                else:
                    weights[operand] += weight
        return [*map(weight_term, (weights[term] for term in self._terms), values, strict=True), constant]


def rank_within_labels(labels: np.ndarray) -> np.ndarray:
    """For each element, the number of earlier elements with the same label."""
    order, ranks = np.argsort(labels, kind="stable"), np.empty_like(labels)
    ranks[order] = np.arange(len(labels)) - np.searchsorted(labels[order], labels[order])
    return ranks


def _count_widest_row(dependence: Any) -> float:
    if dependence is None or dependence is ALL:
        return 0 if dependence is None else np.inf
    return np.diff(dependence.indptr).max(initial=0)


def _sum_by_label(term: jax.Array, rows: np.ndarray, labels: np.ndarray, label_count: int) -> jax.Array:
    """Add `term[rows]` to `labels`. A regular pattern needs no scatter, which XLA does not vectorize."""
    if np.array_equal(rows, np.arange(term.size)) and term.size % label_count == 0:
        if np.array_equal(labels, rows // max(term.size // label_count, 1)):
            return term.reshape(label_count, term.size // label_count).sum(axis=1)
        if np.array_equal(labels, rows % label_count):
            return term.reshape(-1, label_count).sum(axis=0)
    return jax.ops.segment_sum(term[rows], labels, label_count)
