import datetime
import json

import numpy as np
import pandas as pd
import pytest

import jaxmcmc as jm
from jaxmcmc.files import tables, text
from jaxmcmc.models import football
from tests.support import SHARED, assert_same, needs_shared

pytestmark = pytest.mark.filterwarnings("ignore::jaxmcmc.ReadingWarning")

ROWS = [[2, 1, 0, 1], [0, 0, 1, 2], [3, 4, 2, 0]]


def format_matrix(separator=",", ending="\n", cell="{}"):
    return "".join(separator.join(map(cell.format, row)) + ending for row in ROWS)


def extract_matrix(matches):
    return np.column_stack([matches.home_goals, matches.away_goals, matches.home, matches.away]).tolist()


@pytest.fixture
def read(write_file):
    return lambda content, **options: football.read(write_file(content, "season.dat"), **options)


@pytest.mark.parametrize(
    "content",
    [
        *(format_matrix(separator) for separator in (",", ", ", ";", "\t", " ", "   ", "|")),
        *(format_matrix(ending=ending) for ending in ("\r\n", "\r", "\n\n", ",\n", "\n,,,\n")),
        *(format_matrix(cell=cell) for cell in ('"{}"', "{:.1f}", "{:.18e}")),
        format_matrix(";", cell="{},0"),
        "\ufeff" + format_matrix(),
        format_matrix().encode("utf-16"),
        "```\n" + format_matrix() + "# a comment\n```\n",
        "home,away,home goals,away goals\n0,1,2,1\n1,2,0,0\n2,0,3,4",
        "# a comment\n" + format_matrix(),
        "Season 2013\n\nHOME GOALS,Away goals,home,away\n" + format_matrix(),
        "Résultats\n".encode("cp1252") + format_matrix().encode(),
    ],
)
def test_matrix_format_variants(read, content):
    assert extract_matrix(read(content)) == ROWS


HEADER = "Date,Home,Away,HG,AG\n"
TABLE = (
    HEADER
    + "17/08/2024,Bayern München,São Paulo,2,1\n01/09/2024,NA,Bayern München,0,0\n02/10/2024,São Paulo,NA,,\n"
)
EXPECTED = (
    ["Bayern München", "NA", "São Paulo"],
    [[2, 1, 0, 2], [0, 0, 1, 0]],
    ["2024-08-17", "2024-09-01"],
    [[2, 1]],
)


def summarize_matches(matches):
    return matches.teams, extract_matrix(matches), list(map(str, matches.dates)), matches.fixtures.tolist()


def format_dates(date_format):
    content = TABLE
    for day in "17/08/2024", "01/09/2024", "02/10/2024":
        content = content.replace(day, f'"{datetime.datetime.strptime(day, "%d/%m/%Y"):{date_format}}"')
    return content


def format_scores(won, drawn, unplayed=""):
    return (
        TABLE.replace("HG,AG", "Score")
        .replace(",2,1", f",{won}")
        .replace(",0,0", f",{drawn}")
        .replace(",,", f",{unplayed}")
    )


def format_json(**changes):
    rows = [
        {
            "date": "2024-08-17",
            "team1": "Bayern München",
            "team2": "São Paulo",
            "score": {"ht": [0, 0], "ft": [2, 1]},
        },
        {"date": "2024-09-01", "team1": {"name": "NA"}, "team2": "Bayern München", "score": [0, 0]} | changes,
        {"date": "2024-10-02", "team1": "São Paulo", "team2": "NA", "score": {}},
    ]
    return json.dumps({"name": "A league", "matches": rows})


@pytest.mark.parametrize(
    "content",
    [
        *(TABLE.replace(",", separator) for separator in (",", ", ", ";", "\t", "|", "   ")),
        *(TABLE.replace("\n", ending) for ending in ("\r\n", "\r", "\n\n", ",,\n", "\n,,,,\n")),
        *(TABLE.encode(encoding) for encoding in ("utf-8-sig", "utf-16")),
        *(
            format_dates(date_format)
            for date_format in ("%Y-%m-%d", "%m/%d/%Y", "%d.%m.%y", "%y-%m-%d", "%Y%m%d")
        ),
        *(
            format_dates(date_format)
            for date_format in ("%a %b %d %Y(P)", "%d-%b-%y", "%B %d, %Y", "%Y-%m-%dT15:00Z")
        ),
        *(format_scores(f"2{dash}1", f"0{dash}0") for dash in ("-", "\u2013", ":", " - ")),
        format_scores("2-1 (a.e.t.)", "(4) 0\u20130 (3)", "P-P"),
        TABLE.replace("17/08/2024", "45521").replace("01/09/2024", "45536").replace("02/10/2024", "TBD"),
        TABLE.replace(HEADER, "DATE,home_team,AWAY TEAM,Home Goals,FTAG\n"),
        TABLE.replace("HG,AG", "Goals,Goals"),
        TABLE.replace(",,\n", ",NA,NA\n").replace(",2,1", ",2.0,1.0"),
        TABLE.replace("NA,Bayern München", "NA, bayern\u00a0 MU\u0308NCHEN"),
        'Results, "2024\n\nsep=,\n' + TABLE,
        TABLE.replace("AG\n", "AG,Notes\n").replace("2,1\n", '2,1,"two\nlines"\n'),
        "".join(
            f"| {line.replace(',', ' | ')} |\n"
            for line in TABLE.replace("AG\n", "AG\n-,-,-,-,-\n").splitlines()
        ),
        format_json(),
    ],
)
def test_table_format_variants(read, content):
    matches = read(content)
    assert (summarize_matches(matches), matches.notes) == (EXPECTED, ())


def test_an_assumed_encoding_gets_a_note_with_the_affected_words(read):
    matches = read(TABLE.encode("cp1252"))
    assert summarize_matches(matches) == EXPECTED
    assert "Windows-1252: München, São." in matches.notes[0]
    content = "Home,Away,FT\nSlavia,Plzeň,1\u20130".encode("cp1250")
    assert "Windows-1252: Plzeò. " in read(content).notes[0]
    assert not read(content, encoding="cp1250").notes
    assert not read("Home,Away,FT\nA,B,1\u20130".encode("cp1250")).notes


def test_a_dataframe_and_a_workbook(read, tmp_path):
    frame = pd.DataFrame(
        [line.split(",") for line in TABLE.splitlines()[1:]], columns=HEADER.strip().split(",")
    )
    frame = frame.assign(Date=pd.to_datetime(frame["Date"], dayfirst=True), HG=[2, 0, None], AG=[1, 0, None])
    assert (
        summarize_matches(football.read(frame))
        == summarize_matches(football.read(frame.set_index("Date")))
        == EXPECTED
    )
    with pytest.raises(ValueError, match="the DataFrame, row 1: only half a score"):
        football.read(frame.assign(AG=[1, None, None]))

    with pd.ExcelWriter(path := tmp_path / "league.xlsx") as book:
        pd.DataFrame([["Read me"]]).to_excel(book, sheet_name="About")
        frame.to_excel(book, sheet_name="2024", startrow=2, startcol=1, index=False)
    assert summarize_matches(football.read(path)) == EXPECTED
    with pd.ExcelWriter(path, mode="a") as book:
        frame.assign(HG=[2, -1, None]).to_excel(book, sheet_name="2025", startrow=2, index=False)
    assert summarize_matches(football.read(path, sheet="2024")) == EXPECTED
    for options, message in (
        ({}, "2024, 2025 all hold matches"),
        ({"sheet": "2025"}, "'2025', row 5: home goals"),
    ):
        with pytest.raises(ValueError, match=message):
            football.read(path, **options)


def test_options_name_the_columns_and_the_encoding(read):
    names = dict(zip(("date", "home", "away", "home_goals", "away_goals"), "abcde", strict=True))
    assert summarize_matches(read(TABLE.replace(HEADER, "A,B,C,D,E\n"), columns=names)) == EXPECTED
    numbers = {role: number for number, role in enumerate(names, 1)}
    assert (
        summarize_matches(read(TABLE.replace(HEADER, ""), columns=numbers))
        == summarize_matches(read(TABLE, columns=numbers))
        == EXPECTED
    )
    assert read("Home,Away,FT\nŁódź,Plzeň,1-0".encode("cp1250"), encoding="cp1250").teams == ["Plzeň", "Łódź"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "the file is empty"),
        (HEADER, "found no matches"),
        (HEADER + "17/08/2024,A,B,,", "found no played matches"),
        (b"\x89PNG\0\0", "this is not a text file"),
        (b"PK\x03\x04", "this is not a workbook"),
        (format_matrix() + "1,2,0\n", "line 4: the away team is missing"),
        (format_matrix() + "1,2,0,1,7\n", "line 4: found more than 4 columns"),
        (format_matrix() + "1,,0,1\n", "line 4: only half a score: the away goals"),
        (format_matrix() + "1,1,0,x\n", "line 4: a team's index must be a whole number"),
        ("x,1,0,1\n" + format_matrix(), "line 1: home goals must be a whole number"),
        ("-1,1,0,1\n", "line 1: home goals"),
        ("1.5,1,0,1\n", "line 1: home goals"),
        ("1,1,2,2\n", "line 1: Team 2 plays itself"),
        ("a,b,goals a,goals b\n" + format_matrix(), "line 1: .* not in a matrix's order"),
        ("A title\n\n" + TABLE.replace("NA,Bayern München", "NA,n a"), "line 5: NA plays itself"),
        ("16/08/2024,A,B,1,0\n" + TABLE, "line 1: this match is above the header"),
        (TABLE.replace(",AG", ",X"), "line 1: found no column for the away goals"),
        (TABLE.replace("Date", "Home"), "line 1: columns 1 and 2 are both called 'Home'"),
        (TABLE.replace(",NA,B", ',"NA,B'), "line 3: a quotation mark"),
        (TABLE.replace("1\n", '1,"a\n').replace("0,0\n", '0,0,b"\n'), "line 2: a quotation mark"),
        (TABLE + "03/10/2024;A;B;1;1\n", "line 5: this row has another separator"),
        (TABLE.replace("01/09", "31/09"), "line 3: there is no such date"),
        (TABLE.replace("01/09", "09/30"), "line 3: there is no such date .* order"),
        (TABLE.replace("17/08/2024", "Aug 17"), "line 2: 'Aug 17' is not a date"),
        (TABLE.replace("17/08", "07/08"), "line 2: .* could be 2024-08-07 or 2024-07-08"),
        *(
            (format_scores(score, "0-0"), "line 2: the score must be")
            for score in ("2-", "-2-1", "2.5-1", "2")
        ),
        *(
            (format_scores(score, "0-0"), "line 2: .* looks like a date or a time")
            for score in ("02-Jan", "15:00")
        ),
        ("Score,Home,Away\n1-0,Brighton, Hove,Leeds\n", "line 2: found more than 3 columns"),
        ("Home,Away,FT,Neutral\nA,B,1-0,maybe\n", "line 2: neutral must be true or false"),
        (format_json(score={"ft": [1]}), "match 2: the score must be two whole numbers"),
        (format_json(score={"ft": [1, -1]}), "match 2: the score must be"),
        ("```\n" + format_json(), "line 1: this is not valid JSON"),
        (format_json()[:-5], "line 1: this is not valid JSON"),
        ("Home,Away,FT\n" + "".join(f"A,T{n},1-0\n" for n in range(2000)), "the limit is 2,000 teams"),
        (TABLE + "," * 3000, "the limits are 2,000 columns"),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_errors_name_the_file_and_line(read, content, message):
    with pytest.raises(ValueError, match=rf"^\S*season\.dat.* {message}[^\n]*$"):
        read(content)


def test_a_file_over_the_size_limit_is_rejected(tmp_path):
    with open(tmp_path / "large.csv", "wb") as file:
        file.truncate(text.MAX_BYTES + 1)
    with pytest.raises(ValueError, match="the limit is 100 MB"):
        football.read(tmp_path / "large.csv")


def test_numbered_columns_keep_the_first_fixture_and_skip_a_title(read):
    matches = read(
        "The results of our own league\nA,B,\nB,A,2-1\n", columns={"home": 1, "away": 2, "score": 3}
    )
    assert (extract_matrix(matches), matches.fixtures.tolist()) == ([[2, 1, 1, 0]], [[0, 1]])


def test_two_digit_years_that_come_first(read):
    assert str(read("Date,Home,Away,FT\n91-09-01,A,B,1-0\n").dates[0]) == "1991-09-01"


def test_a_workbook_over_the_uncompressed_limit_is_rejected(tmp_path, monkeypatch):
    pd.DataFrame({"Home": ["A"]}).to_excel(tmp_path / "book.xlsx")
    monkeypatch.setattr(tables, "MAX_WORKBOOK_BYTES", 100)
    with pytest.raises(ValueError, match="MB unpacked"):
        football.read(tmp_path / "book.xlsx")


def test_date_order_resolves_ambiguous_dates(read):
    content = TABLE.replace("17/08", "07/08")
    assert [str(read(content, date_order=order).dates[0]) for order in ("dmy", "mdy")] == [
        "2024-08-07",
        "2024-07-08",
    ]
    assert np.isnat(read(content, columns={"date": None}).dates).all()


@pytest.mark.parametrize(
    ("rows", "note"),
    [
        ("Source: the club\n" + HEADER, "Skipped line 5, 6"),
        ("17/08/2024,Bayern München,São Paulo,2,1\n", "listed again, and counted again, in line 5"),
        ("17/08/2024,X,Y,2,1\n", "2 groups that never meet.* X, Y"),
        ("18/08/2024,Sao Paulo,NA,2,1\n", "Sao Paulo, São Paulo differ only in accents"),
        ("17/08/2020,NA,São Paulo,2,1\n", "span several seasons"),
    ],
)
def test_suspicious_rows_produce_a_note(read, rows, note):
    with pytest.warns(jm.ReadingWarning, match=note):
        assert len(read(TABLE + rows).notes) == 1


def test_season_division_and_since_filters(read):
    content = (
        "Season,Div,Date,Home,Away,FT,Neutral\n2022/23,E0,2022-09-01,A,B,1-0,TRUE\n"
        "2023/24,E0,2023-09-01,A,C,2-0,no\n2023/24,E1,2023-10-01,C,D,3-0,\n2023/24,E1,2023-11-01,D,C,,1\n"
    )
    unfiltered = read(content)
    assert (list(unfiltered.neutral), list(unfiltered.neutral_fixtures)) == ([True, False, False], [True])
    assert [note.split(" (")[0] for note in unfiltered.notes] == [
        f"These matches are of 2 {kind}" for kind in ("seasons", "divisions")
    ]
    selected = read(content, season="2023-24", division="e1")
    assert (selected.teams, selected.notes, selected.is_one_season, unfiltered.is_one_season) == (
        ["C", "D"],
        (),
        True,
        False,
    )
    assert list(read(content, since="2023-09-01").home_goals) == [2, 3]
    assert len(read(content, division=["E0", "E1"], since=2022)) == 3
    for options, message in [
        ({"season": 2021}, "no season 2021. It has 2022/23, 2023/24"),
        ({"since": "01/02/2023"}, "since must be a date"),
        ({"since": "2030-01-01"}, "no played matches among those selected"),
        ({"since": 2023, "columns": {"date": None}}, "line 2: the match has no date"),
        ({"columns": {"hom": "A"}}, "columns must be"),
    ]:
        with pytest.raises(ValueError, match=message):
            read(content, **options)


@pytest.mark.parametrize("case", range(10))
def test_connected_components_are_counted(case):
    from scipy.sparse import coo_array, csgraph

    sides = np.random.default_rng(case).integers(60, size=(2, 20 + 8 * case))
    matches = football.Matches.from_results(*sides.astype(str), *np.ones_like(sides))
    count = csgraph.connected_components(
        coo_array((matches.home_goals, (matches.home, matches.away)), (len(matches.teams),) * 2)
    )[0]
    assert [f"form {count} groups" in note for note in matches.describe_disconnected_teams()] == [True] * (
        count > 1
    )


@needs_shared
@pytest.mark.parametrize(
    ("name", "options", "counts"),
    [
        ("premier_league_2013_2014.dat", {}, (380, 0, 20, 598, 454, 0)),
        ("E0_2013-14.csv", {}, (380, 0, 20, 598, 454, 0)),
        ("E0_1993-94.csv", {}, (462, 0, 22, 663, 532, 0)),
        ("E0_2004-05.csv", {}, (380, 0, 20, 570, 405, 0)),
        ("BRA_semicolon.csv", {}, (4824, 1, 36, 6818, 4636, 0)),
        ("BRA_semicolon.csv", {"season": 2023}, (380, 0, 20, 539, 407, 0)),
        ("BRA_semicolon.csv", {"season": "2024"}, (265, 0, 20, 374, 272, 0)),
        ("footballcsv_eng1_2020-21.csv", {}, (380, 0, 20, 514, 510, 0)),
        ("openfootball_en1_2025-26.json", {}, (291, 89, 20, 441, 366, 0)),
        ("fbref_wsl_2020-21.csv", {}, (132, 0, 12, 208, 205, 0)),
        ("international_results.csv", {}, (49520, 0, 337, 87017, 58553, 13156)),
        ("serie_a_1991-92.csv", {}, (306, 0, 18, 410, 285, 0)),
    ],
)
def test_real_files(name, options, counts):
    matches = football.read(SHARED / "data/football" / name, **options)
    sums = matches.home_goals.sum(), matches.away_goals.sum(), matches.neutral.sum()
    assert (len(matches), len(matches.fixtures), len(matches.teams), *sums) == counts


def test_teams_keep_the_numbers_that_the_file_gives_them(read):
    assert read("1,0,10,2\n0,0,2,1\n").teams == ["Team 01", "Team 02", "Team 10"]


def test_the_bundled_season_is_recognised_in_any_row_order(read):
    season = football.premier_league_2013_14()
    rows = np.random.default_rng(0).permutation(extract_matrix(season))
    assert read("\n".join(",".join(map(str, row)) for row in rows)).teams == season.teams


@needs_shared
@pytest.mark.parametrize("name", ["premier_league_2013_2014.dat", "E0_2013-14.csv"])
def test_both_published_files_give_the_bundled_posterior(name):
    """The density reads nothing but these statistics."""
    both = football.read(SHARED / "data/football" / name), football.premier_league_2013_14()
    assert_same(*map(football.statistics, both))
