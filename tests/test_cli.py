import csv
import dataclasses
import json
import re
import signal

import numpy as np
import pytest

import jaxmcmc as jm
from jaxmcmc.cli import printing
from jaxmcmc.cli.main import main
from jaxmcmc.models import football
from jaxmcmc.report import page
from jaxmcmc.report.parts import Section
from tests.support import read_outputs, start_python, walk

SEASON = football.premier_league_2013_14()
NAMES = ["=1+1", "Esc\x1b[31m", *SEASON.teams[2:]]


@pytest.fixture
def league(tmp_path):
    """The bundled season in a random order, a match a day, with 30 still to play."""
    rows = [["Date", "Home", "Away", "Score"]]
    for day, match in enumerate(np.random.default_rng(0).permutation(380)):
        score = f"{SEASON.home_goals[match]}-{SEASON.away_goals[match]}" * (day < 350)
        rows.append(
            [
                np.datetime64("2013-08-01") + np.timedelta64(day, "D"),
                NAMES[SEASON.home[match]],
                NAMES[SEASON.away[match]],
                score,
            ]
        )
    with open(tmp_path / "league.csv", "w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(rows)
    return tmp_path / "league.csv"


@pytest.fixture
def run_command(capsys):
    def get_output(*args):
        main(list(map(str, args)))
        out = capsys.readouterr().out
        return json.loads(out, parse_constant=pytest.fail) if "--json" in args else out

    return get_output


def test_the_installed_command_fits_the_bundled_season(tmp_path):
    [out] = read_outputs(
        start_python(
            "-m", "jaxmcmc", "football", JAXMCMC_CACHE_DIR=str(tmp_path), JAX_COMPILATION_CACHE_DIR=""
        )
    )
    for phrase in "380 played", "Home advantage: 0.2", "Manchester City", "Converged":
        assert phrase in out
    assert any(tmp_path.iterdir())


@pytest.mark.slow
def test_files_are_written_after_stdout_closes(tmp_path):
    command = "-m", "jaxmcmc", "football", "--draws", 4, "--out", tmp_path / "out"
    with start_python(*command) as process:
        process.stdout.close()
    assert (tmp_path / "out/report.html").exists()


def test_a_league_gets_tables_forecasts_and_files(run_command, league, tmp_path):
    out = run_command("football", league, "--predict", "chelsea", "=1+1", "--out", tmp_path / "out")
    for phrase in "350 played, 30 to play", "The rest of the season", "Chelsea v =1+1: home win", "Esc\\x1b":
        assert phrase in out
    written = {path.name for path in (tmp_path / "out").glob("[!.]*")}
    assert written >= {"report.html", "posterior.nc", "teams.csv", "season.csv"}
    assert "\n'=1+1," in (tmp_path / "out/teams.csv").read_text(encoding="utf-8")


def test_json_has_the_librarys_estimates_and_since_keeps_the_points_won(run_command, league):
    actual = run_command(
        "football", league, "--json", "--since", "2013-10-01", "--predict", "Fulham", "Chelsea", "--neutral"
    )
    result = football.sample(football.read(league, since="2013-10-01"), "centred", seed=0)
    assert (actual["form"], actual["converged"], actual["read"]["played"]) == ("centred", True, 289)
    assert [team["attack"]["mean"] for team in actual["teams"]] == list(result.mean["att"])
    assert (
        actual["predictions"][0]["draw"] == football.predict(result, "Fulham", "Chelsea", neutral=True).draw
    )
    assert sum(actual["season"]["played"]) == 2 * 350
    np.testing.assert_allclose(np.sum(actual["season"]["places"], axis=0), 1)


@pytest.mark.slow
def test_the_random_walk_uses_its_options_and_reports_diagnostics(run_command):
    actual = run_command(
        "football", "--kernel", "random-walk", "--sigma", 0.005, "--thin", 3, "--draws", 50, "--json"
    )
    sizes = {"num_chains": 64, "num_warmup": 5000, "num_draws": 50, "thin": 3}
    result = football.sample(SEASON, kernel=jm.RandomWalk(0.005), seed=0, **sizes)
    assert (actual["form"], actual["converged"], actual["home"]["mean"]) == (
        "pinned",
        False,
        result.mean["home"],
    )
    fields = "code", "severity", "variable", "threshold"
    assert [[each[name] for name in fields] for each in actual["diagnostics"]] == [
        [getattr(each, name) for name in fields] for each in result.diagnostics
    ]
    assert [each["message"] for each in actual["diagnostics"]] == actual["problems"]
    assert not re.search(r"num_draws|num_warmup|None", " ".join(actual["problems"]))


def test_option_names_become_flags_except_in_paths_and_values():
    message = "thin.csv: 'thin' needs --thin. Raise num_draws or thin."
    assert printing.substitute_flags(message) == "thin.csv: 'thin' needs --thin. Raise --draws or --thin."


def test_a_diagnostic_about_the_input_is_not_printed_twice():
    notes = [jm.Diagnostic(code, "note", code) for code in ("disconnected_teams", "relocated_chains")]
    section = printing.build_convergence_section(dataclasses.replace(walk(), diagnostics=notes))
    assert section.text[1:] == ["- relocated_chains"]


def test_sequences_get_states_and_files(run_command, tmp_path):
    rng = np.random.default_rng(0)
    lines = [
        " ".join(f"{rng.choice(['<b>', '$x^$'])} {rng.choice(['=1+1', 'NA'])}" for _ in range(5))
        for _ in range(20)
    ]
    (tmp_path / "lines.txt").write_text("\n".join(lines))
    command = "hmm", tmp_path / "lines.txt", "--states", 2, "--warmup", 300, "--draws", 50
    assert "20 sequences in plain text: 200 tokens, 4 symbols" in run_command(*command, "--out", tmp_path)
    with open(tmp_path / "states.csv", encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    assert [row["token"] for row in rows] == " ".join(lines).replace("=", "'=").split()
    actual = run_command(*command, "--json")
    assert actual["tokens"]["state"] == [int(row["state"]) for row in rows] in ([0, 1] * 100, [1, 0] * 100)
    assert {frozenset(list(likely)[:2]) for likely in actual["likely_symbols"]} == {
        frozenset(["<b>", "$x^$"]),
        frozenset(["=1+1", "NA"]),
    }
    assert "<b>" not in (tmp_path / "report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("", "required"),
        ("football absent.csv", "absent.csv: No such file"),
        ("football .", ".: Is a directory"),
        ("football invalid.csv", "invalid.csv, line 2: home goals must be"),
        ("football invalid.csv --home-column Hosts", "invalid.csv, line 1: found no column 'Hosts'"),
        ("football invalid.csv --encoding klingon", "encoding must be"),
        ("football --predict Chelsae Fulham", "The nearest names are Chelsea"),
        ("football --season 2020", "--season needs a FILE"),
        ("football --sigma 1", "--sigma is for --kernel random-walk"),
        ("football --kernel random-walk --form paper", "runs the pinned form"),
        ("football --chains 0", "--chains: must be an integer of at least 1"),
        ("football --out invalid.csv/out", "invalid.csv is not a writable directory"),
        ("football --out .", "report.html was not written by jaxmcmc"),
        ("football --out run/out --checkpoint run", "--out run/out must be outside --checkpoint run"),
        ("football --checkpoint invalid.csv", "checkpoint must be a directory"),
        ("hmm invalid.csv", "--states --model"),
        ("hmm invalid.csv --states 2 --model .", "not allowed with argument --states"),
        ("hmm invalid.csv --model . --draws 5", "--draws is for a new fit"),
        ("hmm invalid.csv --model .", "there is no file posterior.nc"),
        ("hmm invalid.csv --model report.html", "report.html is not a file that result.save wrote"),
        ("hmm invalid.csv --states 2000", "--states must be at most 1024"),
    ],
)
def test_invalid_input_exits_with_one_line_before_any_sampling(
    command, message, tmp_path, monkeypatch, capsys, compilations
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "invalid.csv").write_text("Home,Away,HG,AG\nA,B,-1,0\n")
    (tmp_path / "report.html").write_text("mine")
    with pytest.raises(SystemExit, match="2"):
        main(command.split())
    [line] = capsys.readouterr().err.splitlines()
    assert message in line
    assert not compilations
    assert (tmp_path / "report.html").read_text() == "mine"


def test_ctrl_c_saves_the_draws_so_far(tmp_path, monkeypatch):
    import arviz as az

    def interrupt(*args, **options):
        raise jm.Interrupted(walk())

    monkeypatch.setattr(football, "sample", interrupt)
    with pytest.raises(SystemExit, match="130"):
        main(["football", "--out", str(tmp_path)])
    np.testing.assert_array_equal(az.from_netcdf(tmp_path / "interrupted.nc").posterior["x"], walk().draws)


def test_sigterm_saves_the_draws_beside_those_of_another_command(tmp_path, monkeypatch):
    def terminate(*args, **options):
        try:
            signal.raise_signal(signal.SIGTERM)
        except KeyboardInterrupt:
            signal.raise_signal(signal.SIGTERM)  # as `timeout` does
            raise jm.Interrupted(walk()) from None

    monkeypatch.setattr(football, "sample", terminate)
    for form in "paper", "pinned", "paper":
        with pytest.raises(SystemExit, match="130"):
            main(["football", "--form", form, "--out", str(tmp_path)])
    assert {path.name for path in tmp_path.glob("[!.]*")} == {"interrupted.nc", "interrupted-2.nc"}
    assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL


def test_only_the_same_command_replaces_its_output(run_command, league, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(page, "_build_chains_section", lambda result: Section("Chains"))  # plots are slow
    directory, text_file = tmp_path / "out", tmp_path / "lines.txt"
    text_file.write_text("a b a b")
    command = "football", "--out", directory, "--checkpoint", directory / "run", "--draws"
    run_command(*command, 4)
    files = {path: path.read_bytes() for path in directory.glob("*.*")}
    for other in ["hmm", text_file, "--states", 2], ["football", league], ["football", "--form", "paper"]:
        with pytest.raises(SystemExit, match="2"):
            run_command(*other, "--out", directory)
        output = capsys.readouterr()
        assert (output.out, "another run (jaxmcmc football)" in output.err) == ("", True)
    with pytest.warns(UserWarning, match="report-2.html"):
        walk().report(directory)
    assert all(path.read_bytes() == content for path, content in files.items() if path.name[0] != ".")
    run_command(*command, 8)
    assert (directory / "posterior.nc").read_bytes() != files[directory / "posterior.nc"]
    assert jm.load(directory / "run").num_draws == 8


@pytest.mark.slow
def test_the_hmm_command_extends_a_checkpoint_to_the_same_estimates(run_command, tmp_path):
    (tmp_path / "lines.txt").write_text("a x b y a y b x a x\n" * 20)
    command = "hmm", tmp_path / "lines.txt", "--states", 2, "--warmup", 300, "--json", "--draws"
    run_command(*command, 20, "--checkpoint", tmp_path / "run")
    extended, expected = (
        run_command(*command, 50, "--checkpoint", tmp_path / "run"),
        run_command(*command, 50),
    )
    for name in "num_draws", "in_mode", "transition", "tokens":
        assert extended[name] == expected[name]
