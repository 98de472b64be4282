"""Walk-forward forecasts of played matches, and their scores."""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal

import jax
import numpy as np

from jaxmcmc import checks
from jaxmcmc.datasets import derive_seeds
from jaxmcmc.diagnostics.diagnostic import SamplingWarning
from jaxmcmc.files.dates import parse_day_argument
from jaxmcmc.models.football import model
from jaxmcmc.models.football.forecasts import MIN_DRAWS, OUTCOMES, StrengthDraws
from jaxmcmc.models.football.half_life import YEAR, choose_half_life
from jaxmcmc.models.football.matches import Matches, require_matches, split_rounds
from jaxmcmc.models.football.sampler import configure_model
from jaxmcmc.options import MIN_ESS
from jaxmcmc.result import Result
from jaxmcmc.sampler import Sampler

MIN_TRAINING_COUNT = 20  # matches before the first forecast: two rounds of a league
MAX_BATCH_SIZE, BATCH_TEAMS = 32, 2**12  # fits; fits times teams, which bounds the memory of their draws
SHORT_WARMUP = 16  # transitions from an earlier round's fit; on Brazil, 0 left one fit in 14 unconverged
FORECAST_FORMS = ("centred", "correlated")


@dataclass(frozen=True, eq=False)
class Backtest:
    """`probabilities` maps `"model"`, `"base rates"` and `"bookmakers"` to arrays shaped (match, outcome).

    The outcomes are a home win, a draw and an away win. `matches` holds the forecast matches, in order of
    date. A match without odds has NaN for the bookmakers, who are left out if all do.
    """

    matches: Matches
    probabilities: dict[str, np.ndarray]
    half_life: float | None
    fit_count: int
    problems: list[str]

    def compute_scores(self) -> Any:
        """Return a DataFrame of mean scores, where lower is better, with a row for each forecaster.

        `rps` is the ranked probability score. Each `_difference` is the forecaster's score minus the model's
        on the same matches, and each `_se` is that difference's standard error.
        """
        import pandas as pd

        outcomes = encode_outcomes(self.matches)
        columns: dict[str, Any] = {}
        for name, compute_score in ("rps", compute_rps), ("log_loss", compute_log_loss):
            scores = pd.DataFrame({key: compute_score(p, outcomes) for key, p in self.probabilities.items()})
            differences = scores.drop(columns="model").sub(scores["model"], axis=0)
            columns |= {"matches": scores.count(), name: scores.mean()}
            columns |= {f"{name}_difference": differences.mean(), f"{name}_se": differences.sem()}
        return pd.DataFrame(columns, pd.Index(self.probabilities, name="forecaster"))

    def to_frame(self) -> Any:
        """Return a DataFrame with each match's date, teams and goals, and each forecaster's probabilities."""
        import pandas as pd

        matches, teams = self.matches, np.array(self.matches.teams, object)
        columns = {"date": matches.dates, "home": teams[matches.home], "away": teams[matches.away]}
        columns |= {"home_goals": matches.home_goals, "away_goals": matches.away_goals}
        for name, values in self.probabilities.items():
            columns |= {f"{name} {each}".replace(" ", "_"): values[:, k] for k, each in enumerate(OUTCOMES)}
        return pd.DataFrame(columns)


def run_backtest(
    matches: Matches,
    form: str = "centred",
    *,
    start: Any = None,
    half_life: float | Literal["auto"] | None = None,
    refit_days: int = 1,
    **options: Any,
) -> Backtest:
    """Forecast each round from a fit to the matches before that round.

    Args:
        matches: From `football.read`, with a date for every played match.
        form: `"centred"` or `"correlated"`, as for `football.sample`.
        start: Forecast the matches from this date on. `None` is a year before the latest match. The first 20
            matches are only fitted.
        half_life: As for `football.sample`. `"auto"` chooses it on the matches before the first forecast.
        refit_days: The minimum number of days between fits. A round ends when a team plays again.
        **options: Those of `jm.sample`. `target_ess` is 400 by default.
    """
    if form not in FORECAST_FORMS:
        raise ValueError(f"form must be one of {FORECAST_FORMS}, but got {form!r}.")
    rounds = plan_rounds(matches, start, refit_days)
    first_days = [matches.dates[indices[0]] for indices in rounds]
    if half_life == "auto":
        half_life = choose_half_life(matches.select_played(matches.dates < first_days[0]))
    forecasts, base_rates, failures = [], [], []
    fits = _iterate_fits(matches, model.FORMS[form], first_days, half_life, options)
    for indices, (history, result) in zip(rounds, fits, strict=True):
        fit = StrengthDraws.from_result(replace(result, coords={"team": matches.teams}), MIN_DRAWS)
        neutral = matches.neutral[indices] | (not fit.is_home_rate_bounded)
        predictions = map(
            fit.predict_match, matches.home[indices], matches.away[indices], neutral, strict=True
        )
        forecasts += [[getattr(each, name) for name in OUTCOMES] for each in predictions]
        base_rates += list(_compute_base_rates(history, half_life)[matches.neutral[indices].astype(int)])
        if not result.converged:
            failures.append((matches.dates[indices[0]], result.problems[0]))

    held_out = matches.select_played(np.concatenate(rounds))
    probabilities = {"model": np.array(forecasts), "base rates": np.array(base_rates)}
    if held_out.odds_probabilities is not None and np.isfinite(held_out.odds_probabilities).any():
        probabilities["bookmakers"] = held_out.odds_probabilities
    problems = [
        f"{len(failures):,} of the back-test's {len(rounds):,} fits did not converge. The first is that for "
        f"{day}: {problem}"
        for day, problem in failures[:1]
    ]
    for problem in problems:
        warnings.warn(problem, SamplingWarning, stacklevel=2)
    return Backtest(held_out, probabilities, half_life, len(rounds), problems)


def _iterate_fits(
    matches: Matches, form: model.Form, days: list[Any], half_life: float | None, options: dict[str, Any]
) -> Iterator[tuple[Matches, Result]]:
    """Yield the matches before each day, and their fit.

    Each batch starts from the fit before it, with a short warm-up. A fit that fails is repeated in full.
    """
    # A full run has a margin, since a run that stops at MIN_ESS can have a lower ESS for the log density.
    targets = [{} if options.get("num_draws") else {"target_ess": factor * MIN_ESS} for factor in (1, 2)]
    logdensity, init, settings = configure_model(matches, form, None, options)
    data = model.statistics(matches.select_played(matches.dates < days[0]), half_life)
    options = options | {"data": data, "constraints": settings.constraints, "keep": form.expand_position}
    cold_sampler, previous = Sampler(logdensity, init, **targets[1] | options), None
    options = {"num_warmup": SHORT_WARMUP} | targets[0] | options
    batch_size = int(np.clip(BATCH_TEAMS // len(matches.teams), 1, MAX_BATCH_SIZE))
    seeds = [None] * len(days) if settings.seed is None else derive_seeds(settings.seed, len(days))
    for first in range(0, len(days), batch_size):
        histories = [matches.select_played(matches.dates < day) for day in days[first : first + batch_size]]
        datasets = [model.statistics(history, half_life) for history in histories]
        with warnings.catch_warnings(action="ignore", category=SamplingWarning):
            sampler = Sampler(logdensity, previous or cold_sampler.sample(), **options)
            results = sampler.sample_batch(jax.tree.map(lambda *x: np.stack(x), *datasets), seed=seeds[first])
            results = [
                result if result.converged else cold_sampler.sample(data, seed=result.seed)
                for data, result in zip(datasets, results, strict=True)
            ]
        previous = results[-1]
        yield from zip(histories, results, strict=True)


def plan_rounds(matches: Matches, start: Any, refit_days: int) -> list[np.ndarray]:
    """Return the match indices of each round to forecast."""
    require_matches(matches)
    matches.require_dates("a back-test")
    dates, refit_days = np.sort(matches.dates), checks.require_count("refit_days", refit_days)
    if len(dates) <= MIN_TRAINING_COUNT or dates[MIN_TRAINING_COUNT - 1] == dates[-1]:
        raise ValueError(
            f"a back-test needs {MIN_TRAINING_COUNT} played matches to fit and a later one to forecast, but "
            f"there are {len(dates):,} on {len(set(dates)):,} days."
        )
    first_day = dates[-1] - YEAR if start is None else parse_day_argument("the back-test's start", start)
    if first_day > dates[-1]:
        raise ValueError(f"the back-test's start, {first_day}, is after the latest match, on {dates[-1]}.")
    indices = np.flatnonzero((matches.dates >= first_day) & (matches.dates > dates[MIN_TRAINING_COUNT - 1]))
    days = matches.dates[indices].astype("datetime64[D]").astype(int)
    sides = np.c_[matches.home, matches.away][indices]
    return [indices[members] for members in split_rounds(sides, days, refit_days)]


def encode_outcomes(matches: Matches) -> np.ndarray:
    """Return a row for each match, with a 1 under home win, draw or away win."""
    return np.eye(3)[1 - np.sign(matches.home_goals.astype(int) - matches.away_goals.astype(int))]


def compute_rps(probabilities: np.ndarray, outcomes: np.ndarray) -> np.ndarray:
    """Return each match's ranked probability score."""
    return (np.cumsum(probabilities - outcomes, axis=1) ** 2).sum(axis=1) / 2


def compute_log_loss(probabilities: np.ndarray, outcomes: np.ndarray) -> np.ndarray:
    with np.errstate(divide="ignore"):
        return -np.log((probabilities * outcomes).sum(axis=1))


def _compute_base_rates(history: Matches, half_life: float | None) -> np.ndarray:
    """Return the weighted outcome frequencies at home and at neutral venues, with add-one smoothing."""
    weights = history.compute_weights(half_life) * np.stack([~history.neutral, history.neutral])
    counts = 1 + weights @ encode_outcomes(history)
    return counts / counts.sum(axis=1, keepdims=True)
