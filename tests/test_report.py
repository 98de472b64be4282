import base64
import dataclasses
import os
import re
import shutil
from functools import cache

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import jaxmcmc as jm
from jaxmcmc.files.output import Output, write_csv
from jaxmcmc.models import football
from jaxmcmc.report import page
from tests.support import walk

SPECIAL_NAMES = ["<b>bold</b>", "$x^$", "=1+1", "<script>document.title='x'</script>", "東京 & Co"]


@cache
def fit_league_with_special_names():
    season = football.premier_league_2013_14()
    season = dataclasses.replace(
        season, teams=SPECIAL_NAMES + season.teams[5:], fixtures=np.array([[0, 1], [2, 3]])
    )
    return football.sample(season, "centred", seed=0)


@pytest.fixture
def browser():
    programs = shutil.which("chromium") or shutil.which("google-chrome"), shutil.which("chromedriver")
    if not all(programs):
        pytest.skip("Chromium and ChromeDriver are not installed")
    from selenium import webdriver

    options = webdriver.ChromeOptions()
    options.binary_location = programs[0]
    quiet = "disable-background-networking", "disable-component-update", "disable-sync", "no-first-run"
    is_root = hasattr(os, "geteuid") and os.geteuid() == 0
    for flag in "headless", "disable-gpu", "disable-dev-shm-usage", *quiet, *["no-sandbox"] * is_root:
        options.add_argument(f"--{flag}")
    options.add_argument("--host-resolver-rules=MAP * ~NOTFOUND")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(programs[1])) as driver:
        yield driver


def test_the_page_in_a_browser(browser, tmp_path):
    path = fit_league_with_special_names().report(tmp_path)
    for width in 1200, 400:
        browser.set_window_size(width, 800)
        browser.get(path.as_uri())
        assert browser.execute_script("return document.documentElement.scrollWidth <= window.innerWidth")

    def query_all(selector, value="e.textContent"):
        return browser.execute_script(
            f"return [...document.querySelectorAll('{selector}')].map(e => {value})"
        )

    assert query_all("section")[0].strip().startswith("Converged")
    assert query_all("h2") == [
        "Matches",
        "Teams",
        "The next round",
        "The rest of the season",
        "Posterior predictive checks",
        "Summary",
        "Chains",
    ]
    assert query_all("img", "e.naturalWidth > 500") == [True] * 15
    assert set(SPECIAL_NAMES) < set(query_all("tbody th"))
    assert (query_all("b, script"), browser.title, browser.get_log("browser")) == ([], "Sampling report", [])
    assert browser.execute_script("return performance.getEntriesByType('resource').length") == 0
    strengths = query_all('img[alt^="Attack"]', "e.src")[0]
    assert ">$x^$</text>" in base64.b64decode(strengths.partition(",")[2]).decode()
    browser.find_element("link text", "Teams").click()
    assert abs(query_all("#part-2", "e.getBoundingClientRect().top")[0]) < 50


def test_a_failed_run_of_4096_chains_shows_its_diagnostics_first_and_opens_in_arviz(tmp_path):
    import arviz as az

    starts = jm.PerChain({"a/b": np.where(np.arange(4096) % 2, 9.0, -9.0)})
    result = walk(lambda p: -((jnp.abs(p["a/b"]) - 9) ** 2), starts, num_chains=4096, num_draws=50, scale=1.0)
    text = result.report(tmp_path / "run.html").read_text(encoding="utf-8")
    assert (
        text.index("NOT converged")
        < text.index(result.problems[0][:12])
        < text.index("<table")
        < text.index("<img")
    )
    assert len(text) < 300_000
    saved = az.from_netcdf(tmp_path / "posterior.nc")
    np.testing.assert_array_equal(saved.posterior["a|b"], result.draws["a/b"])
    np.testing.assert_array_equal(saved.sample_stats["lp"], result.stats["lp"])
    assert not saved.posterior.attrs["converged"]


@pytest.mark.parametrize(
    "options",
    [
        {"keep": jm.Moments()},
        {"num_chains": 1, "num_draws": 1},
        {"keep": lambda x: (x > 0, jnp.round(x).astype(int), 3.0, x / 0)},
    ],
)
@pytest.mark.slow
def test_any_run_has_a_page(options, tmp_path):
    result = walk(**options)
    assert "<table" in result.report(tmp_path).read_text(encoding="utf-8")
    assert jm.load(tmp_path / "posterior.nc").estimates().equals(result.estimates())


def test_a_notebook_gets_the_convergence_status_and_a_short_table():
    result = fit_league_with_special_names()
    display = dataclasses.replace(result, diagnostics=[jm.Diagnostic("example", "note", "<i>")])._repr_html_()
    assert len(re.findall("<tr", display)) == 1 + page.NOTEBOOK_ROWS
    assert "Converged" in display
    assert not re.search("<(b|i|script)>", display)


def test_two_reports_share_a_directory(tmp_path):
    for name in "a.html", "b.html", "b.html", "a.html":
        walk().report(tmp_path / name)
    assert sorted(path.name for path in tmp_path.glob("[!.]*")) == [
        "a.html",
        "b.html",
        "b.html.nc",
        "posterior.nc",
    ]


def test_a_report_keeps_the_files_of_another_model(tmp_path):
    walk().report(tmp_path)
    files = {path: path.read_bytes() for path in tmp_path.glob("[!.]*")}
    moments = walk(keep=jm.Moments())
    renamed = dataclasses.replace(moments, one_draw={"y": moments.one_draw})
    for result, name in (moments, "report-2.html"), (renamed, "report-3.html"), (moments, "report-2.html"):
        with pytest.warns(UserWarning, match=f"this report is in .*{name}"):
            assert result.report(tmp_path) == tmp_path / name
    assert {path: path.read_bytes() for path in files} == files


def test_an_ess_of_nan_is_a_blank_cell(tmp_path):
    result = walk(keep=jm.Moments())
    unknown = np.full(1, np.nan)
    result = dataclasses.replace(result, moments=result.moments._replace(ess=unknown, mcse=unknown))
    for text in result._repr_html_(), result.report(tmp_path).read_text(encoding="utf-8"):
        assert "<td></td><td></td></tr>" in text


def test_only_unchanged_files_of_the_same_owner_are_replaced(tmp_path):
    def write(*names, text="ours"):
        Output(tmp_path, "page").write({name: lambda path: path.write_text(text) for name in names})

    (tmp_path / "theirs").write_text("theirs")
    (tmp_path / "link").symlink_to(tmp_path / "nowhere")
    write("kept", "edited", "stale")
    (tmp_path / "edited").write_text("theirs")
    for name in "theirs", "edited", "link":
        with pytest.raises(ValueError, match=f"{name} was not written by jaxmcmc"):
            write("kept", name, text="lost")
    with pytest.raises(TypeError):
        write("kept", text=None)  # a writer that fails midway
    assert (tmp_path / "kept").read_text() == "ours"
    write("kept", text="new")
    actual = {path.name: path.read_text() for path in tmp_path.glob("[!.l]*")}
    assert actual == {"kept": "new", "edited": "theirs", "theirs": "theirs"}


def test_a_spreadsheet_runs_no_name_as_a_formula(tmp_path):
    names = ["=1", "+A1", "@SUM(A1)", "-1+2", "-", "--", "-3.5", "a=b"]
    write_csv(pd.DataFrame({"x": -1.0}, pd.Index(names, name="name")), tmp_path / "table.csv")
    saved = pd.read_csv(tmp_path / "table.csv")
    assert list(saved["name"]) == [f"'{name}" for name in names[:4]] + names[4:]
    assert (saved["x"] == -1).all()


def test_a_dimension_may_have_a_slash_in_its_name(tmp_path):
    import arviz as az

    result = walk(init=np.zeros(2))
    result = dataclasses.replace(result, dims={"x": ["home/away"]}, coords={"home/away": ["h/1", "a/2"]})
    assert list(result.summary().index) == ["x[h/1]", "x[a/2]"]
    result.report(tmp_path)
    saved = az.from_netcdf(tmp_path / "posterior.nc").posterior["x"]
    np.testing.assert_array_equal(saved.sel({"home|away": "a/2"}), result.draws[..., 1])
