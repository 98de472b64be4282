"""Several files at once, and bookmakers' odds."""

import numpy as np
import pytest

from jaxmcmc.models import football
from tests.models.test_football_layouts import count_matches

pytestmark = pytest.mark.filterwarnings("ignore::jaxmcmc.ReadingWarning")

FIRST = "Date,Home,Away,FT\n2024-08-03,Ajax,PSV,2-1\n2024-08-10,PSV,AZ,0-0\n2024-08-17,AZ,Ajax,\n"


@pytest.fixture
def read(write_file):
    def read_contents(*contents, **options):
        return football.read([write_file(text, f"{k}.csv") for k, text in enumerate(contents)], **options)

    return read_contents


def test_files_in_different_layouts_share_their_teams(read):
    matches = read(FIRST, "Datum;Gast;Heim;Tore Heim;Tore Gast\n24.08.2024;AJAX;NEC;3;0\n")
    assert (matches.teams, count_matches(matches)) == (["AZ", "Ajax", "NEC", "PSV"], (3, 1, 4, 5, 1))
    assert (matches.notes, matches.is_one_season, str(matches.fixture_dates[0])) == ((), True, "2024-08-17")
    assert read("1,0,1,2\n", "0,0,2,10\n").teams == ["Team 01", "Team 02", "Team 10"]


def test_a_match_in_two_files_is_counted_once_with_its_result(read):
    later = "Date,Home,Away,FT\n2024-08-10,PSV,AZ,0-0\n2024-08-17,AZ,Ajax,4-0\n"
    for contents in (FIRST, later), (later, FIRST):
        matches = read(*contents)
        assert count_matches(matches) == (3, 0, 3, 6, 1)
        assert "another file lists the same match" in matches.notes[0]
    with pytest.raises(ValueError, match=r"1\.csv, line 2: \S*0\.csv gives this match another score"):
        read(FIRST, later.replace("0-0", "1-0"))


def test_a_file_without_a_score_column_is_a_list_of_fixtures(read):
    matches = read(FIRST, "Wk,Date,Time,Home,Away\n4,2024-08-24,15:00,NEC,PSV\n")
    assert count_matches(matches) == (2, 2, 4, 2, 1)
    assert "1.csv: There is no score column" in matches.notes[0]
    assert "no results for NEC" in matches.notes[1]
    for unknown in "Uitslag\nNEC,PSV,2-1", "DT,DU\nNEC,PSV,2,1":
        with pytest.raises(ValueError, match=r"1\.csv, line 1: found no column for the score"):
            read(FIRST, f"Home,Away,{unknown}\n")


def test_a_selection_applies_across_files(read):
    contents = [
        f"Season,Date,Home,Away,FT\n{year},{year}-08-03,A,B,{year - 2020}-0\n" for year in (2023, 2024)
    ]
    assert not read(*contents).is_one_season
    for options in {"season": 2024}, {"since": 2024}:
        assert list(read(*contents, **options).home_goals) == [4]
    with pytest.raises(ValueError, match="no season 2022. It has 2023, 2024"):  # noqa: RUF043
        read(*contents, season=2022)


def test_results_in_two_files_are_one_season_only_if_their_dates_say_so(read):
    assert not read(FIRST, "Date,Home,Away,FT\n2025-08-09,AZ,PSV,1-1\n").is_one_season
    assert not read(FIRST, "Home,Away,FT\nAZ,PSV,1-1\n").is_one_season


@pytest.mark.parametrize("headings", ["B365H;B365D;B365A", "1;X;2", "home_odds;draw_odds;away_odds"])
def test_odds_become_probabilities_without_the_margin(read, headings):
    matches = read(
        f"Home;Away;FT;{headings}\nA;B;1-0;\uff11\uff0e\uff19; 3,8;\uff13,8\nB;A;0-0;;;\nA;C;;2;3;4\n"
    )
    np.testing.assert_allclose(matches.odds_probabilities, [[0.5, 0.25, 0.25], [np.nan] * 3])


def test_bookmakers_are_averaged_and_counts_are_not_odds(read):
    matches = read("Home,Away,FT,PSH,PSD,PSA,WHH,WHD,WHA\nA,B,1-0,2,4,4,4,4,2\nB,A,1-0,2,4,4,#N/A,,\n")
    np.testing.assert_allclose(matches.odds_probabilities, [[0.375, 0.25, 0.375], [0.5, 0.25, 0.25]])
    assert (
        read("Home,Away,FT,H,D,A\nA,B,1-0,3,3,3\nB,A,1-0,9,4,7\nA,C,1-0,1,0,0\n").odds_probabilities is None
    )
