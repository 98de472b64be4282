"""A back-test's table and calibration plot."""

from functools import partial
from typing import Any

import numpy as np

from jaxmcmc.models.football.backtest import Backtest, encode_outcomes
from jaxmcmc.report.parts import BLUE, GREY, ORANGE, Plot, Section

MAX_BINS, MIN_BIN_SIZE = 10, 50  # of the calibration plot; matches
TITLES = ("matches", "RPS", "RPS - model", "RPS s.e.", "log loss", "loss - model", "loss s.e.")


def build_backtest_section(backtest: Backtest) -> Section:
    dates, half_life = backtest.matches.dates, backtest.half_life
    weighting = f"a half-life of {half_life:g} days" if half_life else "equal weights"
    text = [
        f"{len(dates):,} matches from {dates.min()} to {dates.max()} were forecast by {backtest.fit_count:,} "
        f"fits, each to the matches before its round, with {weighting}.",
        "RPS is the ranked probability score, and lower scores are better. A positive difference means that "
        "the model did better on the same matches, and s.e. is that difference's standard error.",
    ]
    table = backtest.compute_scores().set_axis(TITLES, axis=1)
    formats = {"": ".4f", "matches": ",d", "RPS - model": "+.4f", "loss - model": "+.4f"}
    plot = Plot("Calibration of the back-test's forecasts", partial(_plot_calibration, backtest), height=3.7)
    return Section("Back-test", text, table, formats, [plot])


def _plot_calibration(backtest: Backtest, figure: Any) -> None:
    """Plot the observed frequency against the mean forecast, in bins of equal size."""
    from scipy import stats

    outcomes, panels = encode_outcomes(backtest.matches), figure.subplots(1, 3, sharey=True)
    for index, (axes, title) in enumerate(zip(panels, ("home win", "draw", "away win"), strict=True)):
        axes.plot([0, 1], [0, 1], color=GREY, linewidth=0.6)
        for name, colour, marker in ("model", BLUE, "o"), ("bookmakers", ORANGE, "s"):
            if name not in backtest.probabilities:
                continue
            forecasts = backtest.probabilities[name][:, index]
            order = np.argsort(forecasts)[: np.isfinite(forecasts).sum()]
            bins = np.array_split(order, np.clip(len(order) // MIN_BIN_SIZE, 1, MAX_BINS))
            means = [forecasts[members].mean() for members in bins]
            tests = [stats.binomtest(int(outcomes[members, index].sum()), len(members)) for members in bins]
            bounds = np.transpose([test.proportion_ci(method="wilson") for test in tests])
            axes.vlines(means, *bounds, color=colour, alpha=0.4)
            axes.plot(means, [test.statistic for test in tests], marker, color=colour, ms=4, label=name)
        axes.set(title=title, xlabel="forecast probability", xlim=(0, 1), ylim=(0, 1))
    panels[0].set_ylabel("observed frequency, with 95% interval")
    panels[0].legend(loc="upper left")
