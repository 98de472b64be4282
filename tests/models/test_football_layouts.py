"""Match statuses, headings, nested JSON and workbook errors."""

import gzip
import json

import numpy as np
import openpyxl
import pytest

import jaxmcmc as jm
from jaxmcmc.models import football
from tests.support import SHARED, needs_shared

pytestmark = pytest.mark.filterwarnings("ignore::jaxmcmc.ReadingWarning")

TABLE = "Date,Home,Away,FT,Notes\n2024-08-03,A,B,2-1,\n2024-08-10,B,C,0-0,\n2024-08-17,C,A,,\n"
COUNTS = (2, 1, 3, 2, 1)


@pytest.fixture
def read(write_file):
    return lambda content, **options: football.read(write_file(content, "season.dat"), **options)


def count_matches(matches):
    """Played, unplayed, teams, home goals and away goals."""
    goals = matches.home_goals.sum(), matches.away_goals.sum()
    return len(matches), len(matches.fixtures), len(matches.teams), *goals


@needs_shared
@pytest.mark.parametrize(
    ("name", "expected", "note"),
    [
        ("fbref_cancelled.csv", (5, 1, 4, 8, 5), "line 8, 9: cancelled"),
        ("cup_byes.csv", (5, 0, 4, 8, 5), "line 7: a bye"),
        ("openfootball_scorers.json", (5, 1, 4, 8, 5), ""),
        ("football_data_org_v4.json", (5, 1, 4, 8, 5), ""),
        ("statsbomb_matches.json", (5, 0, 4, 8, 5), ""),
        ("portuguese_headers.csv", (5, 0, 4, 8, 5), ""),
    ],
)
def test_sample_files(name, expected, note):
    matches = football.read(SHARED / "data/small" / name)
    assert (count_matches(matches), str(matches.dates[0])) == (expected, "2024-08-03")
    assert note in matches.notes[0] if note else not matches.notes


@pytest.mark.parametrize(
    ("row", "expected", "note"),
    [
        ("A,D,0-0,Match Cancelled", COUNTS, "cancelled"),
        ("A,C,1-0,Abandoned after 60 minutes", COUNTS, "cancelled"),
        ("A,C,canc.,", COUNTS, "cancelled"),
        ("A,C,1-0 (abandoned),", COUNTS, "cancelled"),
        ("A,C,,Walkover", COUNTS, "awarded without a score"),
        ("A,C,w/o,", COUNTS, "awarded without a score"),
        ("A,C,3-0 awd.,", (3, 1, 3, 5, 1), "was awarded"),
        ("A,C,3-0,Match awarded to A", (3, 1, 3, 5, 1), "was awarded"),
        ("A,C,3-0,C forfeited", (3, 1, 3, 5, 1), "mentions an award"),
        ("A,C,0-0,Postponed", (2, 2, 3, 2, 1), "not finished"),
        ("A,BYE,3-0,", COUNTS, "a bye"),
        ("A,,,", COUNTS, "a bye"),
        *(
            (f"{pair},,", COUNTS, "not yet known")
            for pair in ("N.N.,N.N.", "A,TBD", "W49,1A", "Winner SF1,B")
        ),
    ],
)
def test_a_status_changes_the_counts_with_a_note(read, row, expected, note):
    with pytest.warns(jm.ReadingWarning, match="line 5") as caught:
        assert count_matches(read(f"{TABLE}2024-08-24,{row}\n")) == expected
    assert [note in str(warning.message) for warning in caught] == [True]


@pytest.mark.parametrize("text", ["Goal cancelled by VAR", "Abd El Aziz", "Live", "Postponed from 3 May"])
def test_other_text_is_not_a_status(read, text):
    matches = read(TABLE.replace("2-1,", f"2-1,{text}"))
    assert (count_matches(matches), matches.notes) == (COUNTS, ())


def test_a_total_row_and_a_final_full_stop_change_nothing(read):
    assert count_matches(read(TABLE.replace("B,C", "B.,C") + "Total,,,2-1,\n")) == COUNTS


@pytest.mark.parametrize("status", ["POSTPONED", "Suspended", "incomplete"])
def test_an_unfinished_status_overrides_the_score(read, status):
    content = TABLE.replace("Notes", "Status").replace("C,A,,", f"C,A,1-0,{status}")
    assert count_matches(read(content)) == COUNTS


def test_a_status_column_can_be_named_or_ignored(read):
    content = TABLE + "2024-08-24,A,C,1-0,IN_PLAY\n2024-08-25,B,A,1-0,Cancelled\n2024-08-26,C,B,0-0,Odd\n"
    matches = read(content, columns={"status": "Notes"})
    assert count_matches(matches) == (3, 2, 3, 2, 1)
    assert "line 7 is not recognised" in matches.notes[-1]
    assert count_matches(read(content, columns={"status": None})) == (5, 1, 3, 4, 1)


@pytest.mark.parametrize(
    "header",
    [
        "Date,HT,AT,FTHG,FTAG,HTHG",
        "Datum,Heim,Gast,Tore Heim,Tore Gast,Home xG",
        "match_date,team_h,team_a,team_h_score,team_a_score,HT",
        "fecha,equipo_local,equipo_visitante,goles_local,goles_visitante,Home",
    ],
)
def test_headings_are_matched_by_their_words(read, header):
    matches = read(f"{header}\n2024-08-03,A,B,2,1,7\n")
    assert (count_matches(matches), str(matches.dates[0]), matches.notes) == (
        (1, 0, 2, 2, 1),
        "2024-08-03",
        (),
    )


def test_dates_under_an_unknown_heading_get_a_note(read):
    matches = read(TABLE.replace("Date", "Päivä"))
    assert (str(matches.dates[0]), matches.notes) == ("2024-08-03", ("Read the dates from column Päivä.",))
    matches = read("When,Updated,Home,Away,FT\n2024-08-03,2025-01-01,A,B,1-0\n")
    assert np.isnat(matches.dates).all()
    assert "Ignored the dates in column When, Updated" in matches.notes[0]


def test_a_column_error_lists_every_heading_and_option(read):
    headings = [f"sarake{number}" for number in range(20)]
    with pytest.raises(ValueError, match=", ".join(headings)) as caught:
        read(",".join(headings) + "\n" + ",".join("x" * 20))
    for role in "home", "away", "score", "home-goals", "away-goals":
        assert f"--{role}-column" in str(caught.value)


@pytest.mark.parametrize(
    "second_header", ["Home,Away,FTAG,FTHG", "Home,Away,HTHG,HTAG", "Away,Home,FTHG,FTAG"]
)
def test_a_second_header_with_other_columns_is_rejected(read, second_header):
    with pytest.raises(ValueError, match="line 3: "):
        read(f"Home,Away,FTHG,FTAG\nA,B,2,1\n{second_header}\nB,A,0,3\n")


def build_api_football_record(home, away, goals, status):
    return {
        "fixture": {"date": "2024-08-03T15:00:00+00:00", "status": {"long": status}},
        "teams": {"home": {"id": 1, "name": home}, "away": {"id": 2, "name": away}},
        "score": {"halftime": {"home": 9, "away": 9}, "fulltime": {"home": goals[0], "away": goals[1]}},
    }


@pytest.mark.parametrize(
    "document",
    [
        {
            "errors": [],
            "response": [
                build_api_football_record("A", "B", (2, 1), "Match Finished"),
                build_api_football_record("B", "C", (0, 0), "Match Finished"),
                build_api_football_record("C", "A", (None, None), "Not Started"),
                build_api_football_record("A", "C", (1, 0), "Match Abandoned"),
                build_api_football_record(None, None, (None, None), "Not Started"),
            ],
        },
        {
            "rounds": [
                {
                    "matches": [
                        {"team1": "A", "team2": "B", "score": {"ft": [2, 1]}, "goals1": [{"name": "X"}]}
                    ]
                },
                {"matches": [{"team1": "B", "team2": "C", "score": [0, 0], "goals2": []}]},
                {
                    "matches": [
                        {"team1": "C", "team2": "A"},
                        {"team1": "A", "team2": "C", "status": "cancelled"},
                    ]
                },
            ]
        },
        {
            "results": [
                {"home": "A", "away": "B", "score": {"fullTime": {"home": 2, "away": 1}}},
                {
                    "home": "B",
                    "away": "C",
                    "score": {"fullTime": {"home": 5, "away": 4}, "regularTime": {"home": 0, "away": 0}},
                },
            ],
            "fixtures": [
                {"home": "C", "away": "A"},
                {"home": "A", "away": "C", "status": {"cancelled": True}},
            ],
        },
    ],
)
def test_nested_json(read, document):
    assert count_matches(read(json.dumps(document))) == COUNTS


def test_json_errors_name_the_match_or_the_headings(read):
    records = [{"home": "A", "away": "B", "score": {period: [1, 0]}} for period in ("ft", "et")]
    with pytest.raises(ValueError, match=r"match 2: it has score\.et, but no full-time score"):
        read(json.dumps(records))
    with pytest.raises(ValueError, match=r"among vieras, koti\.nimi"):
        read(json.dumps({"ottelut": [{"koti": {"nimi": "A"}, "vieras": "B"}]}))


def test_gzipped_csv(read):
    assert count_matches(read(gzip.compress(TABLE.encode()))) == COUNTS


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("row", "message"),
    [
        (["B", "A", "#N/A", "#N/A"], None),
        (["B", "A", "#REF!", "#REF!"], "cell C3 holds the spreadsheet error #REF!"),
        (["B", "#NAME?", 1, 0], "cell B3 holds the spreadsheet error #NAME"),
    ],
)
def test_error_values_in_a_workbook(tmp_path, row, message):
    workbook = openpyxl.Workbook()
    for values in ["Home", "Away", "HG", "AG"], ["A", "B", 2, 1], row:
        workbook.active.append(values)
    workbook.save(path := tmp_path / "league.xlsx")
    if message is None:
        assert count_matches(football.read(path)) == (1, 1, 2, 2, 1)
    else:
        with pytest.raises(ValueError, match=message):
            football.read(path)
