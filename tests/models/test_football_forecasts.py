import dataclasses
import itertools
import pickle
from functools import cache

import jax
import numpy as np
import pandas as pd
import pytest
from scipy import stats

import jaxmcmc as jm
from jaxmcmc.models import football
from jaxmcmc.models.football import sections
from jaxmcmc.models.football.matches import find_team
from jaxmcmc.models.football.model import FORMS
from jaxmcmc.testing import counts_follow, mean_is, within_error
from tests.models.test_football import SEASON, fit_default, simulate_league
from tests.support import SHARED, has_diagnostic, needs_shared

pytestmark = pytest.mark.filterwarnings("ignore::jaxmcmc.ReadingWarning")


@cache
def fit_form(form):
    return fit_default() if form == "pinned" else football.sample(SEASON, form, seed=0)


def compute_log_rates(p, form, home, away, neutral=False):
    """Compute each form's log rates as docs/football.md defines them."""
    att, conceding, base = p["att"].T, p["def"].T * (1 if form == "paper" else -1), p.get("intercept", 0)
    return base + p["home"] * ~np.asarray(neutral) + att[home] + conceding[away], base + att[
        away
    ] + conceding[home]


def build_point_result(teams, **values):
    """Return a result whose posterior is a point mass."""
    point = {"home": 0.0, "intercept": 0.0, "tau_att": 1.0, "tau_def": 1.0} | values
    draws = {name: np.asarray(value, float)[None, None] for name, value in point.items()}
    return dataclasses.replace(
        fit_form("centred"), draws=draws, num_chains=1, num_draws=1, coords={"team": teams}
    )


@pytest.mark.parametrize(
    ("form", "case"), list(itertools.product(["centred", "correlated", "paper"], range(3)))
)
def test_the_forms_that_sum_to_zero_have_the_per_match_density(form, case):
    rng = np.random.default_rng(case)
    matches, differences = simulate_league(rng, rng.integers(2, 12), 60), []
    for _ in range(4):
        p = {name: rng.gamma(3) if "tau" in name else rng.normal() for name in FORMS[form].scalars}
        p |= {name: (x := rng.normal(size=len(matches.teams))) - x.mean() for name in ("att", "def")}
        reduced = p | {name: FORMS[form].reduce_strengths(p[name]) for name in ("att", "def")}
        rates = np.exp(compute_log_rates(p, form, matches.home, matches.away, matches.neutral))
        exact = stats.poisson.logpmf([matches.home_goals, matches.away_goals], rates).sum()
        exact += stats.norm.logpdf([p["home"], p.get("intercept", 0)], 0, 100).sum()
        exact += stats.norm.logpdf(p.get("slope", 0))
        for name, mean in (
            ("att", 0),
            ("def", p.get("slope", 0) * p["att"]),
        ):  # independent normals, given that their sum is zero
            tau = p[f"tau_{name}"]
            exact += stats.norm.logpdf(p[name], mean, tau**-0.5).sum() - stats.norm.logpdf(0, 0, tau**-0.5)
            exact += stats.gamma.logpdf(tau, 0.1, scale=10)
        with jax.enable_x64(True):
            differences.append(float(FORMS[form].logdensity(reduced, football.statistics(matches))) - exact)
    assert np.ptp(differences) < 1e-8


@pytest.mark.parametrize(("form", "is_the_same"), [("centred", True), ("pinned", False)])
@pytest.mark.slow
def test_renaming_teams_changes_only_the_pinned_form(form, is_the_same):
    names = np.array([name.replace("Manchester City", "A City") for name in SEASON.teams])
    renamed = football.Matches.from_results(
        names[SEASON.home], names[SEASON.away], SEASON.home_goals, SEASON.away_goals
    )
    means = []
    for result, teams in (
        (fit_form(form), list(names)),
        (football.sample(renamed, form, seed=1), renamed.teams),
    ):
        home, away = ([teams.index(name) for name in side] for side in (names, np.roll(names, 1)))
        flat = {name: leaf.reshape(-1, *leaf.shape[2:]) for name, leaf in result.draws.items()}
        means.append(
            np.reshape(compute_log_rates(flat, form, home, away), (40, result.num_chains, -1)).mean(axis=-1)
        )
    error = np.hypot(*(chains.std(axis=1, ddof=1) / np.sqrt(chains.shape[1]) for chains in means))
    assert within_error(means[0].mean(axis=1), means[1].mean(axis=1), error) == is_the_same


@pytest.mark.parametrize(
    ("form", "neutral"), [("pinned", False), ("centred", False), ("centred", True), ("paper", False)]
)
def test_a_prediction_is_the_average_over_the_draws(form, neutral):
    result = fit_form(form)
    flat = {name: leaf.reshape(-1, *leaf.shape[2:]).astype(float) for name, leaf in result.draws.items()}
    rates = np.exp(compute_log_rates(flat, form, 9, 2, neutral))
    actual = football.predict(result, "manchester  CITY", "Cardiff City", neutral)
    exact = (
        stats.skellam.sf(0, *rates).mean(),
        stats.skellam.pmf(0, *rates).mean(),
        stats.skellam.cdf(-1, *rates).mean(),
    )
    np.testing.assert_allclose([actual.home_win, actual.draw, actual.away_win], exact, atol=1e-7)
    assert actual.scores[3, 0] == pytest.approx(
        (stats.poisson.pmf(3, rates[0]) * stats.poisson.pmf(0, rates[1])).mean()
    )
    assert result.converged


def test_a_fit_predicts_after_it_is_pickled_or_loaded(tmp_path):
    result = football.sample(SEASON, "paper", seed=0, checkpoint=tmp_path)
    copies = result, jm.load(tmp_path), pickle.loads(pickle.dumps(fit_form("paper")))
    assert np.ptp([football.predict(copy, "Arsenal", "Fulham").draw for copy in copies]) < 1e-9


def test_a_simulated_season_matches_exact_probabilities():
    matches = football.Matches.from_results(["A", "C"], ["B", "B"], [2, 1], [0, 0])
    matches = dataclasses.replace(
        matches, fixtures=np.array([[1, 0], [2, 0]]), neutral_fixtures=np.array([False, True])
    )
    point = {"home": 0.5, "att": np.array([0.1, 0.3, -0.4]), "def": np.array([0.2, -0.3, 0.1])}
    rates = np.exp(
        compute_log_rates(point, "centred", *matches.fixtures.T, matches.neutral_fixtures)
    ).T.ravel()
    probabilities, places, points = (
        stats.poisson.pmf(np.arange(14)[:, None], rates),
        np.zeros((3, 3)),
        np.zeros((2, 3)),
    )
    for goals in itertools.product(range(14), repeat=4):
        table = [[0, 0, 0] for _ in range(3)]
        for home, away, *score in (0, 1, 2, 0), (2, 1, 1, 0), (1, 0, *goals[:2]), (2, 0, *goals[2:]):
            for team, scored, conceded in (home, *score), (away, *score[::-1]):
                gains = 3 * (scored > conceded) + (scored == conceded), scored - conceded, scored
                table[team] = [total + gain for total, gain in zip(table[team], gains, strict=True)]
        probability = probabilities[goals, range(4)].prod()
        for team, row in enumerate(table):
            ahead, level = sum(other > row for other in table), table.count(row)
            places[team, ahead : ahead + level] += probability / level
            points[:, team] += probability * row[0], probability * row[0] ** 2

    def matches_exact(matches):
        season = football.simulate_season(
            build_point_result(["C", "B", "A"], **point | {n: point[n][::-1] for n in ("att", "def")}),
            matches,
        )
        error = np.sqrt((points[1] - points[0] ** 2) / season.num_seasons)
        return within_error(season.expected_points, points[0], error) and all(
            map(counts_follow, season.places * season.num_seasons, places, strict=True)
        )

    assert matches_exact(matches)
    assert not matches_exact(dataclasses.replace(matches, neutral_fixtures=False))


def test_predictive_checks_accept_simulated_scores_and_detect_extra_draws():
    rng = np.random.default_rng(0)
    matches = dataclasses.replace(simulate_league(rng, 4, 3000), neutral=np.zeros(3000, bool))
    result = build_point_result(matches.teams, intercept=np.log(1.3), att=np.zeros(4), **{"def": np.zeros(4)})
    result = dataclasses.replace(
        result, draws=jax.tree.map(lambda leaf: leaf.repeat(1000, 1), result.draws), num_draws=1000
    )
    table = sections.build_checks_section(result, matches).table
    assert within_error(
        table["observed"].to_numpy(),
        table["replicated"].to_numpy(),
        (table["high"] - table["low"]).to_numpy() / 3.92,
    )
    extra_draws = dataclasses.replace(
        matches, away_goals=np.r_[matches.home_goals[:500], matches.away_goals[500:]]
    )
    assert "share of draws" in sections.build_checks_section(result, extra_draws).text[1]


def test_disconnected_neutral_matches_are_fitted_with_a_problem():
    rng = np.random.default_rng(0)
    sides = np.array([(a, b) for a, b in itertools.permutations(range(20), 2) if a // 10 == b // 10]).T
    matches = football.Matches.from_results(*sides.astype(str), *rng.poisson(1.3, sides.shape))
    result = football.sample(dataclasses.replace(matches, neutral=~matches.neutral), "centred", seed=0)
    assert result.converged
    assert has_diagnostic(result, "disconnected_teams", severity="note")
    assert within_error(result.mean["home"], 0, 100 / np.sqrt(result.ess["home"]))
    with pytest.raises(ValueError, match="do not identify the home advantage"):
        football.predict(result, "1", "2")


@needs_shared
@pytest.mark.slow
def test_the_paper_form_gives_table_2(monkeypatch):
    matches = football.read(SHARED / "data/football/serie_a_1991-92.csv")
    table = pd.read_csv(SHARED / "data/football/baio_blangiardo_table2.csv", keep_default_na=False)
    teams = [name.replace("Lazio Roma", "Lazio") for name in matches.teams]
    places = [next(k for k, name in enumerate(teams) if team in name) for team in table["team"][:18]]

    def sample_table_columns(form):
        draws = football.sample(matches, form, seed=0, target_ess=20_000).draws
        columns = draws["att"][..., places], draws["def"][..., places], draws["home"][..., None]
        return np.concatenate(columns, axis=-1).reshape(-1, 37).astype(float)

    # The paper gives no Monte Carlo error, but the random asymmetry of its intervals estimates it.
    draws = sample_table_columns("paper")
    asymmetry = (table["q2.5"] + table["q97.5"]) / 2 - table["mean"]
    asymmetry -= np.quantile(draws, [0.025, 0.975], axis=0).mean(axis=0) - draws.mean(axis=0)
    per_draw = 0.025 / stats.norm.pdf(1.96) ** 2 / 2 - 1  # the variance of that measure, over the posterior's
    error = draws.std(axis=0) * np.sqrt(np.mean((asymmetry / draws.std(axis=0)) ** 2) / per_draw + 1 / 20_000)
    assert within_error(draws.mean(axis=0), table["mean"].to_numpy(), error)
    assert not within_error(sample_table_columns("centred").mean(axis=0), table["mean"].to_numpy(), error)

    for name in "TAU_SHAPE", "TAU_RATE":
        monkeypatch.setattr(football.model, name, 0.01)
    assert np.std(sample_table_columns("paper").mean(axis=0) - table["mean"]) < np.std(
        draws.mean(axis=0) - table["mean"]
    )


def test_every_fixture_has_exact_markets_and_a_round():
    point = {"home": 0.3, "att": np.array([0.1, 0.3, -0.4, 0]), "def": np.array([0.2, -0.3, 0.1, 0])}
    result = build_point_result(list("ABCD"), **point)
    rows = [
        ("2024-09-14", "A", "C", None, False),
        ("2024-08-01", "D", "A", None, False),  # postponed
        ("2024-09-01", "A", "B", "1-0", False),
        ("2024-09-08", "C", "D", None, True),
        ("2024-09-07", "B", "A", None, False),
    ]
    matches = football.read(pd.DataFrame(rows, columns=["Date", "Home", "Away", "FT", "Neutral"]))
    table = football.forecast_fixtures(result, matches)
    assert list(table["round"].astype(str) + table["home"] + table["away"]) == ["1BA", "1CD", "2AC", "3DA"]
    home, away = compute_log_rates(point, "centred", [1, 2, 0, 3], [0, 3, 2, 0], [False, True, False, False])
    home, away = np.exp(home), np.exp(away)
    expected = {
        "home_win": stats.skellam.sf(0, home, away),
        "draw": stats.skellam.pmf(0, home, away),
        "away_win": stats.skellam.cdf(-1, home, away),
        "home_goals": home,
        "away_goals": away,
        "over_2_5": stats.poisson.sf(2, home + away),
        "both_score": np.expm1(-home) * np.expm1(-away),
    }
    np.testing.assert_allclose(table[list(expected)], pd.DataFrame(expected), atol=1e-5)
    assert list(sections.build_fixtures_section(table).table.index) == ["B v A", "C v D (neutral)"]
    assert football.forecast_fixtures(fit_form("centred"), SEASON).empty


@pytest.mark.parametrize(
    ("name", "expected"),
    [("arsenal", 0), ("Ham", 1), ("fulh", 2), ("sao paulo", 3), ("Niger", 4), ("Nigeri", 5)],
)
def test_a_unique_part_of_a_name_finds_the_team(name, expected):
    teams = ["Arsenal FC", "West Ham United", "Fulham FC", "São Paulo FC", "Niger", "Nigeria"]
    assert find_team(teams, name) == expected


def test_a_fixture_is_never_matched_to_a_team_by_part_of_its_name():
    matches = football.read(pd.DataFrame({"Home": "Arsenal", "Away": ["Fulham", "Ham"], "FT": ["1-0", None]}))
    with pytest.raises(ValueError, match="no team 'Ham'"):
        football.forecast_fixtures(fit_form("centred"), matches)


def test_a_team_without_results_gets_the_prior_for_a_new_team():
    matches = SEASON.select_played((SEASON.home > 0) & (SEASON.away > 0))
    result = football.sample(matches, "centred", seed=0)
    assert result.converged
    assert "no results for Arsenal" in result.diagnostics[-1].message
    # Given the precision, the new team differs from the mean of the 19 others by N(0, (1 + 1/19) / tau).
    att, tau = result.draws["att"].astype(float), result.draws["tau_att"]
    z = (att[..., 0] - att[..., 1:].mean(axis=-1)) * np.sqrt(tau / (1 + 1 / 19))
    assert mean_is(z.mean(axis=1), 0)
    assert mean_is((z**2).mean(axis=1), 1)
    with pytest.raises(ValueError, match="holds Arsenal at 0, but that team has no results"):
        football.sample(matches, "pinned")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: football.predict(fit_form("centred"), "Man City", "Arsenal"),
            "no team 'Man City'.* Manchester City",
        ),
        (
            lambda: football.predict(fit_form("centred"), "Arsenal", "Spurs Tottenham"),
            "nearest names are Tottenham",
        ),
        (lambda: football.predict(fit_form("centred"), "arsenal", "Arsenal"), "cannot play itself"),
        (lambda: football.predict(fit_form("centred"), "Manchester", "Ham"), "ambiguous.* Manchester United"),
        (lambda: football.predict(fit_form("centred"), "", "Ham"), "no team ''"),
        (lambda: football.predict(SEASON, "Arsenal", "Fulham"), "must hold the draws of football.sample"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()
