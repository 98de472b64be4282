"""Sum discrete variables out of a log density, and draw them again from their conditional distribution."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxmcmc import keys
from jaxmcmc.factorization import Factorization, rank_within_labels
from jaxmcmc.random import inverse_cdf
from jaxmcmc.trees import unstack_entries

IMPOSSIBLE_SCORE = -1e30  # nats, in place of -inf: an unreachable state would make the gradient NaN


@dataclass(frozen=True, eq=False)
class Summation:
    """The sum factorizes over components: the sets of elements that are connected by shared terms.

    The methods take the other variables' `position`, then the data if `logdensity` takes any.
    """

    logdensity: Callable[..., jax.Array]  # of all variables
    lower: dict[str, np.ndarray]  # the bounds of each summed element, by variable
    upper: dict[str, np.ndarray]

    def compute_log_size(self, position: dict, *data: Any) -> float:
        """The log of the number of joint values of the largest component."""
        labels = self._factorize(position, data).label_components()
        return np.bincount(labels, np.log(self._counts)).max()

    def compute_marginal(self, position: dict, *data: Any) -> jax.Array:
        scores, rest, *_ = self._score_configurations(position, data)
        return jax.nn.logsumexp(scores, axis=0).sum() + rest

    def draw_values(self, key: jax.Array, position: dict, *data: Any) -> dict[str, jax.Array]:
        scores, _, labels, strides = self._score_configurations(position, data)
        digits = _draw_indices(keys.uniform(key, scores.shape[1:], float), scores)
        if len(digits) < len(labels):
            digits = digits[labels] // strides % self._counts
        return unstack_entries(
            _flatten_entries(self.lower) + jnp.minimum(digits, self._counts - 1), self.lower
        )

    @property
    def _counts(self) -> np.ndarray:
        return _flatten_entries(self.upper) - _flatten_entries(self.lower) + 1

    def _factorize(self, position: dict, data: tuple) -> Factorization:
        return Factorization(
            lambda flat: self.logdensity(position | unstack_entries(flat, self.lower), *data),
            self._counts,
            is_differentiated=True,
        )

    def _score_configurations(self, position: dict, data: tuple) -> tuple[Any, Any, np.ndarray, np.ndarray]:
        """Log densities (configuration, component), and the other terms; each element's component and stride.

        A configuration is a mixed-radix number, with one digit for each element of its component.
        """
        factorization, counts = self._factorize(position, data), self._counts
        labels = factorization.label_components()
        ranks, strides, sizes = (
            rank_within_labels(labels),
            np.ones_like(counts),
            np.ones(labels.max() + 1, int),
        )
        for rank in range(ranks.max() + 1):
            members = np.flatnonzero(ranks == rank)
            strides[members] = sizes[labels[members]]
            sizes[labels[members]] *= counts[members]
        configurations = np.arange(sizes.max(), dtype=np.int32)[:, None]
        table = _flatten_entries(self.lower) + configurations // strides % counts
        scores, rest = jax.vmap(lambda values: factorization.sum_terms(values, labels))(table)
        is_valid = ~jnp.isnan(scores) if np.ptp(sizes) == 0 else ~jnp.isnan(scores) & (configurations < sizes)
        return jnp.where(is_valid, scores, -jnp.inf), rest[0], labels, strides


class MarkovSummation(Summation):
    """Sums over Markov chains by the forward algorithm, and draws their states by backward sampling."""

    def compute_log_size(self, position: dict, *data: Any) -> float:
        """The log of the number of pairs of states; infinite if the elements do not form Markov chains."""
        is_markov = np.ptp(self._counts) == 0 and self._factorize(position, data).find_markov_lag()
        return 2 * np.log(self._counts[0]) if is_markov else np.inf

    def compute_marginal(self, position: dict, *data: Any) -> jax.Array:
        return self._filter_states(position, data)[0]

    def draw_values(self, key: jax.Array, position: dict, *data: Any) -> dict[str, jax.Array]:
        _, transitions, filtered = self._filter_states(position, data)

        def draw_step(following: jax.Array, inputs: Any) -> tuple[jax.Array, jax.Array]:
            transition, scores, uniform = inputs
            states = _draw_indices(uniform, scores + following)
            is_drawn = np.arange(len(scores))[:, None] == states
            return jnp.where(is_drawn, transition, 0).sum(axis=1), states

        inputs = transitions, filtered, keys.uniform(key, filtered[:, 0].shape, float)
        states = lax.scan(draw_step, jnp.zeros_like(filtered[0]), inputs, reverse=True)[1]
        return unstack_entries(_flatten_entries(self.lower) + states.ravel(), self.lower)

    def _filter_states(self, position: dict, data: tuple) -> tuple[jax.Array, jax.Array, jax.Array]:
        """The marginal, scores (step, previous, state, sequence), and filtered (step, state, sequence).

        Even and odd steps take every pair of states, which evaluates every transition.
        """
        factorization, count = self._factorize(position, data), int(self._counts[0])
        lag, indices = factorization.find_markov_lag(), np.arange(factorization.size)
        assert lag is not None
        is_odd, (first, second) = indices // lag % 2 == 1, np.indices((count, count)).reshape(2, -1, 1)
        table = _flatten_entries(self.lower) + np.where(is_odd, second, first).astype(np.int32)
        scores, rest = jax.vmap(lambda values: factorization.sum_terms(values, indices, counts_once=True))(
            table
        )
        scores = jnp.where(scores > IMPOSSIBLE_SCORE, scores, IMPOSSIBLE_SCORE).reshape(count, count, -1)
        scores = jnp.where(is_odd, scores, scores.swapaxes(0, 1))
        transitions = jnp.moveaxis(scores.reshape(count, count, -1, lag), 2, 0)

        def filter_step(previous: jax.Array, transition: jax.Array) -> tuple[jax.Array, Any]:
            scores = jax.nn.logsumexp(previous[:, None] + transition, axis=0)
            total = jax.nn.logsumexp(scores, axis=0)
            return scores - total, (scores - total, total)

        # The first step's scores do not depend on a previous state, so any distribution of it will do.
        _, (filtered, totals) = lax.scan(
            filter_step, jnp.full((count, lag), -np.log(count), float), transitions
        )
        total = totals.sum()
        return jnp.where(total > IMPOSSIBLE_SCORE / 2, total + rest[0], -jnp.inf), transitions, filtered


def _draw_indices(uniform: jax.Array, scores: jax.Array) -> jax.Array:
    """An index along the first axis of the log weights `scores`; a uniform one if all are -inf."""
    maximum = scores.max(axis=0)
    return inverse_cdf(uniform, jnp.where(maximum == -jnp.inf, 1, jnp.exp(scores - maximum)).T)


def _flatten_entries(arrays: dict[str, np.ndarray]) -> np.ndarray:
    return np.concatenate([leaf.ravel() for leaf in jax.tree.leaves(arrays)]).astype(np.int32)
