"""The posterior density, from sufficient statistics: its cost does not depend on the match count."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxmcmc.models.football.matches import Matches

VAGUE_PRECISION = 1e-4  # of the priors on home, intercept, mu_att and mu_def
TAU_SHAPE, TAU_RATE = 0.1, 0.1  # Gamma prior of the precisions (Baio and Blangiardo, 2010)
SLOPE_PRECISION = 1.0  # of the prior on slope, whose plausible values are from 0 to 1
STRENGTHS, PRECISIONS = ("att", "def"), ("tau_att", "tau_def")


class Statistics(NamedTuple):
    scored: Any  # (team,)
    conceded: Any  # (team,)
    home_goals: Any  # total of the home teams, excluding neutral venues
    at_home: Any  # (team, opponent): weighted count of home matches
    elsewhere: Any  # (team, opponent): weighted count of away and neutral matches


def statistics(matches: Matches, half_life: float | None = None) -> Statistics:
    """Return the likelihood's sufficient statistics.

    Args:
        matches: From `football.read`.
        half_life: As for `football.sample`.
    """
    team_count, is_hosted = len(matches.teams), ~np.asarray(matches.neutral, bool)
    team, opponent = np.r_[matches.home, matches.away], np.r_[matches.away, matches.home]
    goals, at_home = np.r_[matches.home_goals, matches.away_goals], np.r_[is_hosted, np.zeros_like(is_hosted)]
    weights = np.tile(matches.compute_weights(half_life), 2)
    goals, pair = goals * weights, team.astype(int) * team_count + opponent
    return Statistics(
        scored=np.bincount(team, goals, team_count),
        conceded=np.bincount(opponent, goals, team_count),
        home_goals=goals[at_home].sum(dtype=float),
        at_home=np.bincount(pair, weights * at_home, team_count**2).reshape(team_count, team_count),
        elsewhere=np.bincount(pair, weights * ~at_home, team_count**2).reshape(team_count, team_count),
    )


@dataclass(frozen=True)
class Form:
    """An identifiability constraint on the strengths. Each removes one degree of freedom."""

    scalars: tuple[str, ...]
    sums_to_zero: bool
    defence_sign: int = 1

    def logdensity(
        self, position: dict[str, jax.Array], data: Statistics, is_hosted: bool = True
    ) -> jax.Array:
        """If not `is_hosted`, leave `home` out of the likelihood: under its prior, `exp(home)` overflows."""
        home, att, defence = self.get_effects(self.expand_position(position))
        likelihood = compute_log_likelihood(home if is_hosted else jnp.zeros_like(home), att, defence, data)
        residuals = {name: position[name] for name in STRENGTHS}
        if "slope" in position:
            residuals["def"] = position["def"] - position["slope"] * position["att"]
            likelihood -= SLOPE_PRECISION * position["slope"] ** 2 / 2
        priors = (
            compute_log_prior(residuals[name], position.get(f"mu_{name}", 0.0), position[f"tau_{name}"])
            for name in STRENGTHS
        )
        if "intercept" in position:
            likelihood -= VAGUE_PRECISION * position["intercept"] ** 2 / 2
        return likelihood - VAGUE_PRECISION * home**2 / 2 + sum(priors)

    def expand_position(self, position: dict[str, Any]) -> dict[str, Any]:
        """Return `position` with a strength for every team."""
        return {**position, **{name: self._expand_strengths(position[name]) for name in STRENGTHS}}

    def reduce_strengths(self, strengths: np.ndarray) -> np.ndarray:
        """Invert `_expand_strengths` along the last axis."""
        if not self.sums_to_zero:
            return strengths[..., 1:]
        centred = strengths - strengths.mean(axis=-1, keepdims=True)
        return centred[..., 1:] - centred[..., :1] / (1 + math.sqrt(strengths.shape[-1]))

    def get_effects(self, draw: Mapping[str, Any]) -> tuple[Any, Any, Any]:
        """Return the likelihood's `home`, `att` and `defence`, for one draw or several."""
        att = (draw["att"].T + draw["intercept"]).T if "intercept" in draw else draw["att"]
        return draw["home"], att, draw["def"] if self.defence_sign > 0 else -draw["def"]

    def _expand_strengths(self, reduced: jax.Array) -> jax.Array:
        if not self.sums_to_zero:
            return jnp.concatenate([jnp.zeros(1, reduced.dtype), reduced])
        # A Householder reflection onto the zero-sum subspace. It is an isometry, so the prior is symmetric.
        root = math.sqrt(len(reduced) + 1)
        first = -reduced.sum(keepdims=True) / root
        return jnp.concatenate([first, reduced + first / (1 + root)])


FORMS = {
    "pinned": Form(("home", "mu_att", "mu_def", *PRECISIONS), sums_to_zero=False),
    "centred": Form(("home", "intercept", *PRECISIONS), sums_to_zero=True),
    "correlated": Form(("home", "intercept", "slope", *PRECISIONS), sums_to_zero=True),
    "paper": Form(("home", *PRECISIONS), sums_to_zero=True, defence_sign=-1),
}


def compute_log_likelihood(
    home: jax.Array, att: jax.Array, defence: jax.Array, data: Statistics
) -> jax.Array:
    """A team's log rate is its `att` minus the opponent's `defence`, plus `home` in a home match."""
    concession_rates = jnp.exp(-defence)
    expected = jnp.exp(att) * (
        jnp.exp(home) * (data.at_home @ concession_rates) + data.elsewhere @ concession_rates
    )
    return home * data.home_goals + jnp.sum(data.scored * att - data.conceded * defence - expected)


def logdensity(position: dict[str, jax.Array], data: Statistics) -> jax.Array:
    """Return the unnormalised log posterior density of the pinned form.

    Args:
        position: A dict of the parameters. `att` and `def` omit the first team, whose values are 0.
        data: From `football.statistics`.
    """
    return FORMS["pinned"].logdensity(position, data)


def compute_log_prior(strengths: jax.Array, mu: Any, tau: jax.Array) -> jax.Array:
    shape, rate = TAU_SHAPE + len(strengths) / 2, TAU_RATE + jnp.sum((strengths - mu) ** 2) / 2
    value = (shape - 1) * jnp.log(jnp.where(tau > 0, tau, 1)) - rate * tau - VAGUE_PRECISION * mu**2 / 2
    return jnp.where(tau > 0, value, -jnp.inf)
