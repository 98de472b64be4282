"""Weights by age, the choice of their half-life, and walk-forward scores."""

import dataclasses
from functools import cache

import jax
import numpy as np
import pytest
from scipy import stats

import jaxmcmc as jm
from jaxmcmc.models import football
from jaxmcmc.models.football import backtest, half_life
from jaxmcmc.models.football.forecasts import StrengthDraws
from jaxmcmc.models.football.matches import split_rounds
from jaxmcmc.testing import within_error
from tests.models.test_football import SEASON, compute_reference_logdensity, simulate_league
from tests.support import SHARED, needs_shared, slow_except

FIRST_DAY = np.datetime64("2020-01-04")


def simulate_weeks(week_count, drift, seed=0):
    """Twenty teams play weekly. Their strengths are autoregressive, with a weekly innovation of `drift`."""
    rng, strengths, weeks = np.random.default_rng(seed), np.linspace([-0.5] * 2, [0.5] * 2, 20).T, []
    for _ in range(week_count):
        strengths = np.sqrt(1 - drift**2) * strengths + drift * rng.normal(0, 0.3, (2, 20))
        sides = rng.permutation(20).reshape(2, 10)
        rates = np.exp([[0.35], [0.05]] + strengths[0, sides] - strengths[1, sides[::-1]])
        weeks.append(np.r_[sides, rng.poisson(rates)])
    home, away, *goals = np.concatenate(weeks, axis=1)
    matches = football.Matches.from_results(*np.array(SEASON.teams)[[home, away]], *goals)
    return dataclasses.replace(
        matches, dates=FIRST_DAY + np.arange(len(matches)) // 10 * np.timedelta64(7, "D")
    )


WEEKS = simulate_weeks(12, 0)


@cache
def run_default_backtest():
    return football.run_backtest(WEEKS, start="2020-03-01", half_life=30, seed=0)


@pytest.mark.parametrize("case", range(3))
def test_the_weighted_density_counts_a_match_once_for_each_half_life_since_the_oldest(case):
    rng = np.random.default_rng(case)
    matches, ages, differences = simulate_league(rng, 6, 40), np.r_[0, rng.integers(3, size=39)], []
    matches = dataclasses.replace(matches, dates=FIRST_DAY - ages * np.timedelta64(100, "D"))
    repeated, empty = matches.select_played(np.repeat(range(40), 4 // 2**ages)), matches.select_played([])
    for _ in range(4):
        p = {name: rng.normal() for name in ("home", "mu_att", "mu_def")}
        p |= {"tau_att": 2.0, "tau_def": 3.0, "att": rng.normal(size=5), "def": rng.normal(size=5)}
        prior = compute_reference_logdensity(p, empty)
        with jax.enable_x64(True):
            actual = float(football.logdensity(p, football.statistics(matches, half_life=100)))
        differences.append(actual - prior - (compute_reference_logdensity(p, repeated) - prior) / 4)
    assert np.ptp(differences) < 1e-8


def test_the_approximation_for_the_search_is_close_to_the_posterior_mean():
    fit = StrengthDraws.from_result(football.sample(WEEKS, "centred", half_life=40, seed=0))
    data = football.statistics(WEEKS, 40)
    home, (att, defence) = half_life.approximate_posterior_mean(data, 0.0, np.zeros((2, 20)))
    for actual, draws in (home, fit.home), (att, fit.att), (defence, fit.defence):
        assert np.all(abs(actual - draws.mean(axis=0)) < draws.std(axis=0) / 3)


def test_the_chosen_half_life_follows_the_rate_of_change():
    fast, slow, constant = (football.choose_half_life(simulate_weeks(400, each)) for each in (0.3, 0.07, 0))
    assert fast <= 180 < slow < (constant or np.inf)
    assert football.choose_half_life(simulate_weeks(52, 0.3)) is None


def test_a_mistyped_year_does_not_discard_the_other_matches():
    matches = simulate_weeks(120, 0.3)
    matches.dates[600] += np.timedelta64(3650, "D")
    assert football.choose_half_life(matches) is None


@pytest.mark.parametrize("case", range(5))
def test_rounds_partition_the_matches_without_splitting_a_day(case):
    rng = np.random.default_rng(case)
    sides, days = rng.integers(30, size=(60, 2)), rng.integers(50, size=60)
    rounds = split_rounds(sides, days, min_days := 1 + 2 * case)
    assert sorted(np.concatenate(rounds)) == list(range(60))
    for earlier, later in zip(rounds, rounds[1:], strict=False):  # noqa: RUF007
        assert days[earlier].max() < days[later].min() >= days[earlier].min() + min_days
        assert set(sides[earlier].flat) & set(sides[days == days[later].min()].flat)


def test_a_round_is_forecast_as_by_a_separate_fit_to_the_earlier_matches():
    scored = run_default_backtest()
    assert (scored.fit_count, len(scored.matches), scored.problems) == (3, 30, [])

    def agrees_with_fit_to(history):
        fit = StrengthDraws.from_result(football.sample(history, "centred", half_life=30, seed=1), 2000)
        rates = fit.compute_rates(np.arange(2000), (WEEKS.home[100:110], WEEKS.away[100:110]), False)
        wins = stats.skellam.sf(0, *rates)
        error = wins.std(axis=0) * np.sqrt(1 / 400 + 1 / 2000)
        return within_error(scored.probabilities["model"][10:20, 0], wins.mean(axis=0), error)

    assert agrees_with_fit_to(WEEKS.select_played(np.arange(100)))
    assert not agrees_with_fit_to(WEEKS.select_played(np.arange(110)))


def test_no_forecast_depends_on_its_own_round():
    changed = dataclasses.replace(WEEKS, home_goals=WEEKS.home_goals + 3 * (np.arange(120) >= 100))
    scored = football.run_backtest(changed, start="2020-03-01", half_life=30, seed=0)
    for name, expected in run_default_backtest().probabilities.items():
        np.testing.assert_array_equal(scored.probabilities[name][:20], expected[:20])
        assert (scored.probabilities[name][20:, 0] != expected[20:, 0]).all()


def test_the_automatic_half_life_sees_only_matches_before_the_first_forecast(monkeypatch):
    monkeypatch.setattr(backtest, "choose_half_life", len)
    assert football.run_backtest(WEEKS, start="2020-03-15", half_life="auto", seed=0).half_life == 110


def test_scores_and_their_paired_differences():
    model = np.array([[1, 0, 0], [0.5, 0.2, 0.3], [0.25, 0.5, 0.25]])
    odds = np.array([[0.5, 0.5, 0], [0.5, 0.2, 0.3], [np.nan] * 3])
    matches = football.Matches.from_results(["A"] * 3, ["B"] * 3, [1, 1, 0], [0, 0, 0])
    scores = football.Backtest(matches, {"model": model, "bookmakers": odds}, None, 1, []).compute_scores()
    assert list(scores.loc["model"].dropna()) == pytest.approx([3, 0.2325 / 3, 2 * np.log(2) / 3])
    assert list(scores.loc["bookmakers"]) == pytest.approx(
        [2, 0.1475, 0.0625, 0.0625, np.log(2), np.log(2) / 2, np.log(2) / 2]
    )


@pytest.mark.slow
def test_fits_that_do_not_converge_are_reported():
    with pytest.warns(jm.SamplingWarning, match="3 of the back-test's 3 fits did not converge"):
        assert football.run_backtest(WEEKS, start="2020-03-01", num_warmup=1, num_draws=4, seed=0).problems


@needs_shared
@pytest.mark.parametrize("name", slow_except(["E0_2004-05.csv", "E0_2013-14.csv", "fbref_wsl_2020-21.csv"]))
@pytest.mark.filterwarnings("ignore::jaxmcmc.ReadingWarning")
def test_forecasts_beat_the_base_rates(name):
    scored = football.run_backtest(football.read(SHARED / "data/football" / name), seed=0)
    assert scored.compute_scores().loc["base rates", "rps_difference"] > 0
    assert not scored.problems


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: football.sample(SEASON, half_life=90), "half_life needs a date .* 380 of 380 have none"),
        (lambda: football.sample(WEEKS, half_life=0), "half_life must be a positive number"),
        (lambda: football.sample(WEEKS, half_life="90"), "half_life must be a positive number"),
        (lambda: football.choose_half_life(SEASON), "choose_half_life needs a date"),
        (lambda: football.run_backtest(SEASON), "a back-test needs a date"),
        (lambda: football.run_backtest(WEEKS.select_played(np.arange(20))), "needs 20 played matches"),
        (lambda: football.run_backtest(WEEKS, start="1/2/2020"), "start must be a date"),
        (lambda: football.run_backtest(WEEKS, start=2021), "is after the latest match"),
        (lambda: football.run_backtest(WEEKS, refit_days=0), "refit_days"),
    ],
)
def test_bad_input(call, message, compilations):
    with pytest.raises(ValueError, match=message):
        call()
    assert not compilations
