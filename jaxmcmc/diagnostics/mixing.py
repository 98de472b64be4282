"""Whether the chains have reached their target, and agree on it. docs/verdict.md explains each test."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from jaxmcmc.diagnostics import arviz_compat
from jaxmcmc.diagnostics.diagnostic import Diagnostic
from jaxmcmc.diagnostics.estimates import Batches, compute_batches, compute_estimates
from jaxmcmc.diagnostics.monitor import MANY_CHAINS, Monitor

FALSE_ALARM_RATE = 1e-3  # of each test, over all quantities together
RANKED_COUNT = 3  # ranking is expensive, so moments pick the quantities that ArviZ examines
SUPERCHAINS, MAX_NESTED_CHAINS = 16, 1024
SUPERCHAIN_F_LIMIT = 3.2  # chi-squared on 15 degrees of freedom, over 15, passes this 3 times in 10^5
MIN_AUTOCORRELATION = 0.14  # at which nested R-hat is 1.01


class Thresholds(NamedTuple):
    rhat: float
    ess_per_chain: int  # counted over at most four chains


SAMPLING_THRESHOLDS = Thresholds(rhat=1.01, ess_per_chain=100)  # Vehtari and others (2021)
WARMUP_THRESHOLDS = Thresholds(rhat=1.05, ess_per_chain=50)


class Advice(NamedTuple):
    """Sentences that fit the options which were passed."""

    more_draws: str
    more_warmup: str
    tempering: str


@dataclass
class Mixing:
    monitor: Monitor
    get_name: Callable[[int], str]  # of a quantity
    advice: Advice
    thresholds: Thresholds = SAMPLING_THRESHOLDS
    midway: np.ndarray | None = None  # (quantity, monitored chain) halfway through a long warm-up

    @np.errstate(all="ignore")
    def diagnose(self) -> list[Diagnostic]:
        if self._is_short and (self.midway is None or self.monitor.num_chains < MANY_CHAINS):
            count = self.monitor.num_draws
            message = f"{count} draws per chain are too few to check convergence. {self.advice.more_draws}"
            return [Diagnostic("too_few_draws", "error", message, value=count, threshold=4)]
        if not self._varying.size:
            return []
        return list(filter(None, (self._find_drift(), self._find_disagreement(), self._find_low_ess())))

    @property
    def _is_short(self) -> bool:
        return self.monitor.num_draws < 4 or len(self._batches.lengths) < 2

    @cached_property
    def _batches(self) -> Batches:
        return self.monitor.moments.compute_batches()

    @cached_property
    def _squares(self) -> Batches:
        return self.monitor.moments.compute_square_batches()

    @cached_property
    def _varying(self) -> np.ndarray:
        return np.flatnonzero(self._batches.variance > 0)

    @cached_property
    def _z_limit(self) -> float:
        return -NormalDist().inv_cdf(FALSE_ALARM_RATE / (4 * len(self._varying)))

    def _select_worst(self, scores: np.ndarray) -> np.ndarray:
        return self._varying[np.argsort(-scores[self._varying], kind="stable")[:RANKED_COUNT]]

    def _find_drift(self) -> Diagnostic | None:
        """At equilibrium each chain is as likely to rise as to fall, and the chains are independent."""
        mean = self._batches.compute_chain_means().mean(axis=-1, keepdims=True)
        for batches, moment in (self._batches, "average"), (self._squares, "variance"):
            early, late = _average_ends(batches, 4)
            if self._is_short and self.midway is not None:
                early = self.midway if batches is self._batches else (self.midway - mean) ** 2
            change = late - early
            score = np.abs(change.sum(axis=-1)) / np.sqrt(np.square(change).sum(axis=-1))
            score = np.where(batches.variance > 0, np.nan_to_num(score), 0)
            # Name a parameter if one drifts, though the log density often shows it more clearly.
            worst = 1 + int(score[1:].argmax()) if score[1:].max() > self._z_limit else 0
            if score[worst] > self._z_limit:
                name = self.get_name(worst)
                message = (
                    f"The chains are still drifting together: the {moment} of {name} went from "
                    f"{early[worst].mean():.4g} to {late[worst].mean():.4g} over the run "
                    f"({score[worst]:.0f} standard errors). {self.advice.more_warmup}"
                )
                return Diagnostic("drift", "error", message, name, score[worst], self._z_limit)
        return None

    def _find_disagreement(self) -> Diagnostic | None:
        rhat = np.maximum(_compute_split_rhat(self._batches), _compute_split_rhat(self._squares))
        if (trace := self.monitor.trace) is not None:
            selected = np.union1d(self._select_worst(rhat), self._varying[:1])
            ranked = arviz_compat.compute_rank_rhat(trace[:, selected].transpose(1, 2, 0))
            ranked, rhat = np.where(np.isnan(ranked), rhat[selected], ranked), np.ones_like(rhat)
            rhat[selected] = ranked
        if not (high := np.flatnonzero(rhat > self.thresholds.rhat)).size:
            return None

        worst, evidence = int(high[rhat[high].argmax()]), ""
        if self.monitor.num_chains >= MANY_CHAINS:  # short chains fail R-hat even at equilibrium
            if (correlated := self._find_autocorrelation(high)) is None:
                return None
            worst, evidence = correlated
        name, means, chains = (
            self.get_name(worst),
            self._batches.compute_chain_means()[worst],
            self.monitor.chains,
        )
        subject = "The chain's early and late draws"
        if self.monitor.num_chains > 1:
            subject = "The chains"
            evidence += (
                f", and their means run from {means.min():.4g} (chain {chains[means.argmin()]}) "
                f"to {means.max():.4g} (chain {chains[means.argmax()]})"
            )
        message = (
            f"{subject} disagree on {name}: R-hat is {rhat[worst]:.3f}{evidence}. This points to different "
            f"modes, or to slow mixing. {self.advice.more_draws}{self.advice.tempering}"
        )
        return Diagnostic("high_rhat", "error", message, name, rhat[worst], self.thresholds.rhat)

    def _find_autocorrelation(self, quantities: np.ndarray) -> tuple[int, str] | None:
        """The quantity, if any, whose late values still depend on each chain's early ones."""
        early, late = _average_ends(self._batches, 4)
        if self.midway is not None:
            early, late = self.midway, self._batches.compute_chain_means()
        had_separated = np.ptp(early[self._varying], axis=-1).any()
        early, late = (x[quantities] - x[quantities].mean(axis=-1, keepdims=True) for x in (early, late))
        scale = np.sqrt(np.square(early).sum(axis=-1) * np.square(late).sum(axis=-1))
        # Chains that were still identical show no decorrelation. Later, a constant is an unseen rare value.
        correlation = np.nan_to_num((early * late).sum(axis=-1) / scale, nan=float(not had_separated))
        order, num_chains = np.argsort(-correlation, kind="stable")[:RANKED_COUNT], early.shape[-1]
        if correlation[order[0]] > max(MIN_AUTOCORRELATION, np.tanh(self._z_limit / np.sqrt(num_chains - 3))):
            return quantities[order[0]], f", early and late values correlate at {correlation[order[0]]:.2f}"

        if self.midway is not None and len(self._batches.lengths) >= 4:
            size = min(num_chains, MAX_NESTED_CHAINS) // SUPERCHAINS
            chosen = np.arange(size * SUPERCHAINS) * num_chains // (size * SUPERCHAINS)
            for index in order:
                # A superchain is the chains that were neighbours halfway through warm-up.
                neighbours = chosen[np.argsort(early[index, chosen], kind="stable")]
                draws = self._batches.means[:, quantities[index], neighbours].T
                nested = arviz_compat.compute_nested_rhat(draws, SUPERCHAINS)
                if nested > max(self.thresholds.rhat, np.sqrt(1 + SUPERCHAIN_F_LIMIT / size)):
                    return quantities[index], f", nested R-hat is {nested:.3f}"
        return None

    def _find_low_ess(self) -> Diagnostic | None:
        selected, trace = self._varying, self.monitor.trace
        if self.monitor.num_chains < MANY_CHAINS:
            selected = self._select_worst(self._batches.means.var(axis=(0, 2)) / self._batches.variance)
        batches = self._batches.select(selected) if trace is None else compute_batches(trace[:, selected])
        ess = (
            np.nan_to_num(compute_estimates(batches).ess) * self.monitor.num_chains / len(self.monitor.chains)
        )
        if ess.min() >= (required := self.thresholds.ess_per_chain * min(self.monitor.num_chains, 4)):
            return None
        name = self.get_name(selected[ess.argmin()])
        message = (
            f"The effective sample size (ESS) of {name} is only {ess.min():.0f}, and estimates need "
            f"{required}. {self.advice.more_draws}"
        )
        return Diagnostic("low_ess", "error", message, name, ess.min(), required)


def _average_ends(batches: Batches, part_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Each chain's mean over the first and over the last of `part_count` parts of the run."""
    count = max(1, len(batches.lengths) // part_count)
    return batches.compute_chain_means(slice(count)), batches.compute_chain_means(slice(-count, None))


def _compute_split_rhat(batches: Batches) -> np.ndarray:
    """Split R-hat without ranks, from moments alone. It is 1 for a constant."""
    half = batches.lengths.sum() / 2
    means = np.concatenate(_average_ends(batches, 2), axis=-1)
    within = np.maximum(batches.variance - means.var(axis=-1), 0)
    rhat = np.sqrt((1 - 1 / half) * (1 + means.var(axis=-1, ddof=1) / within)) if half >= 2 else np.inf
    return np.where(batches.variance > 0, rhat, 1)
