"""A fit's tables and figures, for the HTML report and the command."""

from functools import partial
from typing import Any

import numpy as np

from jaxmcmc.models.football import predictive_checks
from jaxmcmc.models.football.forecasts import (
    FORECAST_COLUMNS,
    Prediction,
    Season,
    StrengthDraws,
    forecast_fixtures,
    simulate_season,
)
from jaxmcmc.models.football.matches import Matches
from jaxmcmc.report.parts import BLUE, GREY, ORANGE, Plot, Section, truncate_label
from jaxmcmc.result import Result

INTERVAL_QUANTILES = (0.025, 0.975)
MAX_PLOTTED_TEAMS = 40
QUANTILE_DRAWS = 2**16
MIN_TAIL_PROBABILITY = 0.01  # a check fails below this fraction of replicates


def build_sections(result: Result, matches: Matches, half_life: float | None) -> list[Section]:
    """Return the sections that `result.report` adds for this model."""
    sections = [build_data_section(matches), build_teams_section(result, half_life)]
    if len(matches.fixtures):
        sections.append(build_fixtures_section(forecast_fixtures(result, matches)))
    if has_season(matches):
        sections.append(build_season_section(simulate_season(result, matches)))
    return [*sections, build_checks_section(result, matches, half_life)]


def has_season(matches: Matches) -> bool:
    return bool(len(matches.fixtures) and matches.is_one_season)


def build_data_section(matches: Matches) -> Section:
    dates, neutral = matches.dates[~np.isnat(matches.dates)], int(np.sum(matches.neutral))
    summary = (
        f"{len(matches):,} played, {len(matches.fixtures):,} to play, {len(matches.teams):,} teams; "
        f"{int(matches.home_goals.sum()):,} home goals and {int(matches.away_goals.sum()):,} away goals"
        + (f"; {neutral:,} on neutral ground" if neutral else "")
        + (f"; from {dates.min()} to {dates.max()}" if dates.size else "")
    )
    return Section("Matches", [f"{summary}.", *matches.notes])


def compute_interval(result: Result, name: str) -> tuple[Any, Any, Any]:
    """Return the mean and the bounds of the central 95% interval."""
    stride = -(-result.num_chains * result.num_draws // QUANTILE_DRAWS) | 1
    low, high = np.quantile(result.draws[name][:, ::stride].astype(float), INTERVAL_QUANTILES, axis=(0, 1))
    return result.mean[name], low, high


def build_teams_section(result: Result, half_life: float | None = None) -> Section:
    import pandas as pd

    fit = StrengthDraws.from_result(result, 1000)
    columns: dict[str, Any] = {}
    for name, title in ("att", "attack"), ("def", "defence"):
        columns |= zip((title, f"{title} low", f"{title} high"), compute_interval(result, name), strict=True)
    table = pd.DataFrame(columns, pd.Index(fit.teams, name="team"))
    table = table.iloc[np.argsort(-(fit.att + fit.defence).mean(axis=0), kind="stable")]

    mean, low, high = compute_interval(result, "home")
    home = "The matches do not identify the home advantage."
    if fit.is_home_identified:
        home = f"Home advantage: {mean:.3f} (95%: {low:.3f} to {high:.3f}), or {np.exp(mean):.2f} × goals."
    baseline = f"{fit.teams[0]}" if "mu_att" in result.draws else "the average team"
    direction = "fewer" if {"mu_att", "intercept"} & result.draws.keys() else "more"
    caption = (
        f"Strengths are on the log scale of goals, relative to {baseline}, with 95% intervals. A higher "
        f"attack scores more, and a higher defence concedes {direction}. The strongest team is first."
    )
    if half_life:
        caption += f" Matches are weighted by age, with a half-life of {half_life:g} days."
    plotted = table[:MAX_PLOTTED_TEAMS]
    picture = Plot(
        "Attack and defence by team", partial(_plot_strengths, plotted), height=1 + 0.22 * len(plotted)
    )
    return Section("Teams", [home, caption], table, pictures=[picture])


def build_prediction_section(prediction: Prediction, neutral: bool) -> Section:
    scores = ", ".join(
        f"{home}-{away} ({probability:.1%})" for home, away, probability in prediction.likely_scores()
    )
    goals = (
        f"Expected goals: {prediction.home_goals:.2f} to {prediction.away_goals:.2f}. Over 2.5 goals: "
        f"{prediction.over_2_5:.1%}. Both teams score: {prediction.both_score:.1%}."
    )
    outcomes = f"{prediction}{', on neutral ground' * neutral}."
    return Section("Forecast", [outcomes, f"Most probable scores: {scores}.", goals])


def build_fixtures_section(forecasts: Any) -> Section:
    """Return the next round of `forecast_fixtures`' table."""
    rows = forecasts[forecasts["round"] == 1]
    titles = "home win", "draw", "away win", "home goals", "away goals", "over 2.5", "both score"
    table = rows[list(FORECAST_COLUMNS)].set_axis(titles, axis=1)
    if rows["date"].notna().any():
        table.insert(0, "date", rows["date"].dt.strftime("%Y-%m-%d").fillna(""))
    names = rows["home"] + " v " + rows["away"] + np.where(rows["neutral"], " (neutral)", "")
    caption = (
        f"Probabilities and expected goals for {len(rows):,} of the {len(forecasts):,} fixtures. "
        "The command's --out writes all to forecasts.csv."
    )
    formats = {"": ".1%", "home goals": ".2f", "away goals": ".2f"}
    return Section("The next round", [caption], table.set_axis(names.rename("match")), formats)


def build_season_section(season: Season) -> Section:
    import pandas as pd

    places = np.arange(1, len(season.teams) + 1)
    columns = {"played": season.played, "points": season.points, "expected": season.expected_points}
    probabilities = dict(zip(map(str, places), 100 * season.places.T, strict=True))
    table = pd.DataFrame(columns | probabilities, pd.Index(season.teams, name="team"))
    table = table.iloc[np.argsort(season.places @ places, kind="stable")]
    caption = (
        "Expected points after the listed fixtures, and the probability in % of each place, from "
        f"{season.num_seasons:,} simulations. A win is three points, and ties are broken by goal difference, "
        "then goals."
    )
    plotted = table.iloc[:MAX_PLOTTED_TEAMS, len(columns) :]
    picture = Plot(
        "The probability of each final place", partial(_plot_places, plotted), height=1 + 0.25 * len(plotted)
    )
    return Section("The rest of the season", [caption], table, {"": ".0f", "expected": ".1f"}, [picture])


def build_checks_section(result: Result, matches: Matches, half_life: float | None = None) -> Section:
    import pandas as pd

    matches = matches.select_played(matches.compute_weights(half_life) >= 0.5)
    if not len(matches):
        return Section("Posterior predictive checks", ["There are no matches to check."])
    observed, replicated = predictive_checks.simulate_replicates(result, matches)
    low, high = np.quantile(replicated.values, INTERVAL_QUANTILES, axis=0)
    above = np.mean(np.sign(replicated.values - observed.values) + 1, axis=0) / 2  # a tie counts half
    columns = {
        "observed": observed.values,
        "replicated": replicated.values.mean(axis=0),
        "low": low,
        "high": high,
    }
    table = pd.DataFrame(
        columns | {"fraction above": above}, pd.Index(predictive_checks.STATISTIC_NAMES, name="statistic")
    )
    failed = ", ".join(table.index[np.minimum(above, 1 - above) < MIN_TAIL_PROBABILITY])
    text = [
        f"The {f'matches of the last {half_life:g} days' if half_life else 'same matches'} were simulated "
        f"{len(replicated.points):,} times from the posterior. Low and high bound 95% of the replicates.",
        f"The model does not reproduce: {failed}."
        if failed
        else "The replicates agree with the results in every statistic.",
    ]
    best = np.argsort(-observed.points, kind="stable")[:MAX_PLOTTED_TEAMS]
    points = partial(
        _plot_points,
        [matches.teams[team] for team in best],
        observed.points[best],
        replicated.points[:, best],
    )
    pictures = [
        Plot(
            "Goals in a match, observed and replicated",
            partial(_plot_goals, observed.goals, replicated.goals),
            height=2.8,
        ),
        Plot("Points by team, observed and replicated", points, height=1 + 0.22 * len(best)),
    ]
    return Section("Posterior predictive checks", text, table, pictures=pictures)


def _label_rows(axes: Any, teams: Any) -> None:
    axes.set_yticks(range(len(teams)), list(map(truncate_label, teams)))
    axes.set_ylim(len(teams) - 0.5, -0.5)


def _plot_strengths(table: Any, figure: Any) -> None:
    panels, rows = figure.subplots(1, 2, sharey=True), range(len(table))
    for axes, name, colour in zip(panels, ("attack", "defence"), (BLUE, ORANGE), strict=True):
        axes.axvline(0, color=GREY, linewidth=0.6)
        axes.hlines(rows, table[f"{name} low"], table[f"{name} high"], color=colour, alpha=0.6)
        axes.plot(table[name], rows, "o", color=colour, markersize=4)
        axes.set_title(f"{name}: mean and 95% interval")
        axes.grid(axis="y", alpha=0.2)
    _label_rows(panels[0], table.index)


def _plot_places(probabilities: Any, figure: Any) -> None:
    axes = figure.subplots()
    extent = 0.5, probabilities.shape[1] + 0.5, len(probabilities) - 0.5, -0.5
    image = axes.imshow(probabilities, "Blues", vmin=0, aspect="auto", extent=extent, interpolation="none")
    figure.colorbar(image, label="probability, %", aspect=40)
    axes.set_xlabel("final place")
    axes.locator_params("x", integer=True, nbins=25)
    _label_rows(axes, probabilities.index)


def _plot_goals(observed: np.ndarray, replicated: np.ndarray, figure: Any) -> None:
    labels = [*map(str, range(predictive_checks.LAST_GOAL_BIN)), f"{predictive_checks.LAST_GOAL_BIN}+"]
    for side, axes in enumerate(figure.subplots(1, 2, sharey=True)):
        low, high = np.quantile(replicated[:, side], INTERVAL_QUANTILES, axis=0)
        axes.bar(labels, high - low, 0.5, low, color=BLUE, alpha=0.35, label="95% of replicates")
        axes.plot(labels, observed[side], "o", color=ORANGE, markersize=4, label="observed")
        axes.set(xlabel=f"{('home', 'away')[side]} goals", ylabel="share of matches" * (side == 0))
        axes.use_sticky_edges = False
    axes.legend()


def _plot_points(teams: list[str], observed: np.ndarray, replicated: np.ndarray, figure: Any) -> None:
    axes, rows = figure.subplots(), range(len(teams))
    axes.hlines(
        rows,
        *np.quantile(replicated, INTERVAL_QUANTILES, axis=0),
        color=BLUE,
        alpha=0.35,
        linewidth=6,
        label="95% of replicates",
    )
    axes.plot(observed, rows, "o", color=ORANGE, markersize=4, label="observed")
    axes.set_xlabel("points, at three for a win")
    axes.legend(loc="lower right")
    _label_rows(axes, teams)
