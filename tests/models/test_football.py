import dataclasses
import json
from functools import cache

import jax
import numpy as np
import pytest
from scipy import stats

import jaxmcmc as jm
from jaxmcmc.models import football
from jaxmcmc.testing import within_error
from tests.support import SHARED, needs_shared

SEASON = football.premier_league_2013_14()


def compute_reference_logdensity(p, matches):
    att, defence, h, a = np.r_[0, p["att"]], np.r_[0, p["def"]], matches.home, matches.away
    terms = [
        stats.poisson.logpmf(matches.home_goals, np.exp(p["home"] * ~matches.neutral + att[h] - defence[a])),
        stats.poisson.logpmf(matches.away_goals, np.exp(att[a] - defence[h])),
        stats.norm.logpdf([p["home"], p["mu_att"], p["mu_def"]], 0, 100),
        stats.gamma.logpdf([p["tau_att"], p["tau_def"]], 0.1, scale=10),
        *(stats.norm.logpdf(p[name], p[f"mu_{name}"], p[f"tau_{name}"] ** -0.5) for name in ("att", "def")),
    ]
    return sum(term.sum() for term in terms)


def simulate_league(rng, size, count):
    home = rng.integers(size, size=count)
    away = (home + rng.integers(1, size, size=count)) % size
    matches = football.Matches.from_results(home.astype(str), away.astype(str), *rng.poisson(1.3, (2, count)))
    return dataclasses.replace(matches, neutral=rng.random(count) < 0.2)


@cache
def fit_default():
    return football.sample(SEASON, seed=0)


def test_the_bundled_season_has_the_known_totals():
    scored = dict(zip(SEASON.teams, football.statistics(SEASON).scored, strict=True))
    assert (len(SEASON), SEASON.home_goals.sum(), SEASON.away_goals.sum()) == (380, 598, 454)
    assert (scored["Manchester City"], scored["Liverpool"]) == (102, 101)
    np.testing.assert_array_equal(football.statistics(SEASON).at_home, 1 - np.eye(20))
    assert SEASON.teams == sorted(SEASON.teams)


@pytest.mark.parametrize("case", range(5))
def test_sufficient_statistics_give_the_per_match_density(case):
    rng = np.random.default_rng(case)
    matches = simulate_league(rng, rng.integers(2, 12), 60) if case else SEASON
    differences = []
    for _ in range(4):
        p = {name: rng.normal() for name in ("home", "mu_att", "mu_def")}
        p |= {name: rng.gamma(3) for name in ("tau_att", "tau_def")}
        p |= {name: rng.normal(size=len(matches.teams) - 1) for name in ("att", "def")}
        with jax.enable_x64(True):
            actual = float(football.logdensity(p, football.statistics(matches)))
        differences.append(actual - compute_reference_logdensity(p, matches))
    assert np.ptp(differences) < 1e-8


def test_the_default_run_converges_and_names_the_teams():
    result = fit_default()
    assert (result.converged, result.problems) == (True, [])
    assert result.draws.keys() == {"home", "att", "def", "mu_att", "mu_def", "tau_att", "tau_def"}
    assert result.draws["att"].shape[2:] == (20,)
    assert not result.draws["att"][..., 0].any()
    assert not result.draws["def"][..., 0].any()
    assert list(result.to_arviz().posterior["team"].to_numpy()) == SEASON.teams


def compute_reference_z_scores(result):
    """For each of the 43 parameters: the error in its mean and in its sd, each over its standard error."""
    reference = json.loads((SHARED / "premier_league_reference.json").read_text())["parameters"]
    rows = []
    for name, truth in reference.items():
        mean, sd, mcse = (np.atleast_1d(truth[key]) for key in ("mean", "sd", "mcse_mean"))
        for entry in np.flatnonzero(sd):
            draws = np.atleast_3d(result.draws[name])[..., entry].astype(float)
            squares = (draws - draws.mean()) ** 2 / (2 * sd[entry])
            actual = [values.mean(axis=1).std(ddof=1) / np.sqrt(len(draws)) for values in (draws, squares)]
            errors = [draws.mean() - mean[entry], draws.std() - sd[entry]]
            rows.append(errors / np.hypot(actual, mcse[entry]))
    assert len(rows) == 43
    return np.array(rows)


@needs_shared
def test_the_default_run_matches_the_reference_posterior():
    assert within_error(compute_reference_z_scores(fit_default()), 0, 1)


@needs_shared
def test_the_reference_comparison_detects_swapped_venues():
    swapped = dataclasses.replace(SEASON, home=SEASON.away, away=SEASON.home)
    result = football.sample(swapped, num_warmup=4000, num_draws=20, seed=0)
    assert not within_error(compute_reference_z_scores(result), 0, 1)


# An independent run of the same experiment at t = 50: the acceptance rate, and the means of home and tau_def.
@pytest.mark.parametrize(
    ("sigma", "acceptance", "home", "tau_def"),
    [(0.005, 0.89, 0.287, 4.2), (0.05, 0.17, 0.285, 11.7), (0.5, 0.0, 0.280, 1.7)],
)
@pytest.mark.slow
def test_random_walk_matches_an_independent_run_and_does_not_converge(sigma, acceptance, home, tau_def):
    sizes = {"num_chains": 64, "num_warmup": 5000, "num_draws": 5000, "thin": 50}
    result = football.sample(SEASON, kernel=jm.RandomWalk(sigma), keep=jm.Moments(), seed=0, **sizes)
    rates = result.stats["acceptance_rate"]
    comparisons = [
        (rates.mean(), rates.std(ddof=1) / 8, acceptance, 0.01 if acceptance else 2e-4),
        (result.mean["home"], result.mcse["home"], home, 0.001),
        (result.mean["tau_def"], result.mcse["tau_def"], tau_def, 0.1),
    ]
    for (
        estimate,
        error,
        expected,
        last_digit,
    ) in comparisons:  # the other run has the same error, and was rounded
        assert within_error(max(abs(estimate - expected) - last_digit / 2, 0), 0, np.sqrt(2) * error)
    assert not result.converged


def test_init_and_scale_may_include_the_pinned_team():
    start = {name: draws[:4, -1] for name, draws in fit_default().draws.items()}
    scale = jax.tree.map(lambda sd: 1e-4 * (sd + 1), fit_default().sd)
    sizes = {"num_warmup": 0, "num_draws": 1}
    result = football.sample(SEASON, init=jm.PerChain(start), kernel=jm.RandomWalk(scale), seed=0, **sizes)
    np.testing.assert_allclose(result.draws["att"][:, 0], start["att"], atol=1e-3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: football.sample("season.dat"), "matches must come from football.read"),
        (lambda: football.sample(SEASON, "centered"), "form must be"),
        (lambda: football.sample(SEASON, init={"home": 0}), "init must be a dict with"),
        (lambda: dataclasses.replace(SEASON, home=SEASON.home + 1), "home must be an index from 0 to 19"),
        (lambda: dataclasses.replace(SEASON, away_goals=SEASON.away_goals - 1), "away_goals must be whole"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
