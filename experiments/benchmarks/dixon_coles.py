"""Compare `football.run_backtest` with penaltyblog's Dixon-Coles model, on the same rounds."""

import argparse
import contextlib
import time
from collections.abc import Mapping

import numpy as np
import pandas as pd

from jaxmcmc.models import football
from jaxmcmc.models.football import backtest

MIN_WEIGHT = 2**-7  # older matches only slow the peer down


def forecast_with_peer(matches: football.Matches, rounds: list[np.ndarray], half_life: float) -> np.ndarray:
    """Return the outcome probabilities, and the low-score term's change to them, shaped (2, match, outcome).

    They are NaN where the peer's optimiser fails, or where it has no results for a team.
    """
    from penaltyblog.models import DixonColesGoalModel

    teams, forecasts = np.array(matches.teams), np.full((2, len(matches), 3), np.nan)
    for indices in rounds:
        history = matches.select_played(matches.dates < matches.dates[indices[0]])
        history = history.select_played(history.compute_weights(half_life) >= MIN_WEIGHT)
        results = history.home_goals, history.away_goals, teams[history.home], teams[history.away]
        peer = DixonColesGoalModel(*results, history.compute_weights(half_life), history.neutral.astype(int))
        try:
            peer.fit()
        except ValueError:
            continue
        rho = peer.get_params()["rho"]
        for index in indices:
            with contextlib.suppress(ValueError):
                sides = teams[matches.home[index]], teams[matches.away[index]]
                grid = peer.predict(*sides, neutral_venue=bool(matches.neutral[index]))
                rates = np.array([grid.home_goal_expectation, grid.away_goal_expectation])
                forecasts[0, index] = grid.home_draw_away
                forecasts[1, index] = rho * np.prod(rates * np.exp(-rates)) * np.array([1, -2, 1])
    return forecasts[:, np.concatenate(rounds)]


def compare_forecasts(
    weighted: football.Backtest, unweighted: football.Backtest, peers: Mapping[float, np.ndarray]
) -> pd.DataFrame:
    """Score every forecaster on the matches that the peer forecasts at every half-life."""
    probabilities = weighted.probabilities | {"unweighted model": unweighted.probabilities["model"]}
    probabilities |= {f"penaltyblog, {days:g} days": forecasts[0] for days, forecasts in peers.items()}
    is_common = np.isfinite(list(peers.values())).all(axis=(0, 1, 3))
    outcomes = backtest.encode_outcomes(weighted.matches)
    best = min(peers.values(), key=lambda peer: backtest.compute_rps(peer[0], outcomes)[is_common].mean())
    probabilities["model with the low-score term"] = np.clip(probabilities["model"] + best[1], 1e-6, 1)
    common = {name: values[is_common] for name, values in probabilities.items()}
    return football.Backtest(weighted.matches.select_played(is_common), common, None, 0, []).compute_scores()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file")
    parser.add_argument("--form", default="correlated")
    parser.add_argument("--start", default="2018")
    parser.add_argument("--refit-days", type=int, default=1)
    parser.add_argument("--half-lives", type=float, nargs="+", default=[360], help="the peer's")
    args = parser.parse_args()
    matches, own, peers = football.read(args.file), [], {}
    for form, half_life in (args.form, "auto"), ("centred", None):
        start = time.perf_counter()
        options = {"start": args.start, "half_life": half_life, "refit_days": args.refit_days, "seed": 0}
        own.append(scored := football.run_backtest(matches, form, **options))
        print(
            f"jaxmcmc, {scored.half_life} days: {scored.fit_count} fits, {time.perf_counter() - start:.1f} s"
        )
    rounds = backtest.plan_rounds(matches, args.start, args.refit_days)
    for days in args.half_lives:
        start = time.perf_counter()
        peers[days] = forecast_with_peer(matches, rounds, days)
        print(f"penaltyblog, {days:g} days: {time.perf_counter() - start:.1f} s")
    print(compare_forecasts(own[0], own[1], peers).to_string(float_format="{:.5f}".format))


if __name__ == "__main__":
    main()
