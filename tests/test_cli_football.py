"""The football command's forecasts, half-life and back-test."""

import json

import numpy as np
import pandas as pd
import pytest

from jaxmcmc.cli.main import main
from jaxmcmc.models import football
from tests.models.test_football_backtest import simulate_weeks

pytestmark = pytest.mark.filterwarnings("ignore::jaxmcmc.ReadingWarning")


@pytest.fixture
def files(tmp_path, monkeypatch):
    """Two years of results in old.csv, and ten weeks and two rounds of fixtures in new.csv."""
    matches = simulate_weeks(116, 0.3)
    teams = np.array(matches.teams)
    table = pd.DataFrame({"Date": matches.dates, "Home": teams[matches.home], "Away": teams[matches.away]})
    table = table.join(pd.DataFrame({"HG": matches.home_goals, "AG": matches.away_goals})[:-20])
    monkeypatch.chdir(tmp_path)
    table[:1040].to_csv("old.csv", index=False)
    table[1040:].assign(PSH=2, PSD=4, PSA=4).to_csv("new.csv", index=False)
    table.drop(columns="Date").to_csv("undated.csv", index=False)
    return ["old.csv", "new.csv"]


def test_several_seasons_get_a_half_life_forecasts_and_the_last_seasons_table(files, capsys):
    main(["football", *files, "--json", "--predict", "Tottenham", "Palace"])
    actual, matches = json.loads(capsys.readouterr().out), football.read(files)
    assert actual["half_life"] == football.choose_half_life(matches) < 365
    assert f"Chose a half-life of {actual['half_life']} days" in actual["read"]["notes"][-2]
    result = football.sample(matches, "correlated", half_life=actual["half_life"], seed=0)
    expected = football.forecast_fixtures(result, matches)
    assert [row["draw"] for row in actual["forecasts"]] == pytest.approx(list(expected["draw"]))
    assert [row["round"] for row in actual["forecasts"]] == [1] * 10 + [2] * 10
    assert (actual["predictions"][0]["away_team"], actual["season"]["played"]) == (
        "Crystal Palace",
        [10] * 20,
    )

    main(["football", *files, "--json", "--half-life", "inf"])
    unweighted = json.loads(capsys.readouterr().out)
    assert unweighted["half_life"] is None
    assert unweighted["home"]["mean"] == football.sample(matches, "centred", seed=0).mean["home"]


def test_a_backtest_is_printed_as_json(files, capsys):
    main(["football", *files, "--backtest", "--backtest-from", "2022-02-20", "--half-life", "90", "--json"])
    actual = json.loads(capsys.readouterr().out)["backtest"]
    assert (actual["half_life"], actual["fit_count"], actual["scores"]["bookmakers"]["matches"]) == (
        90,
        2,
        20,
    )


@pytest.mark.slow
def test_a_backtest_and_the_forecasts_are_written(files, capsys, tmp_path):
    main(["football", "new.csv", "--backtest", "--refit-days", "14", "--out", "out"])
    printed, page = capsys.readouterr().out, (tmp_path / "out/report.html").read_text(encoding="utf-8")
    for phrase in "The next round", "80 matches from 2022-01-15", "by 4 fits", "bookmakers":
        assert phrase in printed
        assert phrase in page
    assert "Calibration" in page
    forecasts, scored = pd.read_csv("out/forecasts.csv"), pd.read_csv("out/backtest.csv")
    assert (len(forecasts), forecasts["date"][0], list(scored["bookmakers_draw"])) == (
        20,
        "2022-03-12",
        [0.25] * 80,
    )
    np.testing.assert_allclose(forecasts[["home_win", "draw", "away_win"]].sum(axis=1), 1, atol=1e-5)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--backtest", "need a FILE with dates"),
        ("new.csv undated.csv --half-life 90", "undated.csv, line 2: the match has no date"),
        ("undated.csv --backtest", "undated.csv, line 2: the match has no date"),
        ("new.csv --half-life 0", "--half-life: must be a positive number"),
        ("new.csv --backtest --backtest-from 2030", "new.csv: the back-test's start, 2030-01-01, is after"),
        ("new.csv --refit-days 7", "are for --backtest"),
        ("new.csv --backtest --form paper", "--form centred or correlated"),
        ("new.csv --predict Manchester Fulham", "is ambiguous"),
    ],
)
def test_invalid_input_exits_with_one_line_before_any_sampling(
    arguments, message, files, capsys, compilations
):
    with pytest.raises(SystemExit, match="2"):
        main(["football", *arguments.split()])
    [line] = capsys.readouterr().err.splitlines()
    assert message in line
    assert not compilations
