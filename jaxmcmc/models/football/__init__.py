"""Football scores under the hierarchical Poisson model of Baio and Blangiardo (2010)."""

from jaxmcmc.models.football.backtest import Backtest, run_backtest
from jaxmcmc.models.football.forecasts import Prediction, Season, forecast_fixtures, predict, simulate_season
from jaxmcmc.models.football.half_life import choose_half_life
from jaxmcmc.models.football.matches import Matches, premier_league_2013_14
from jaxmcmc.models.football.model import logdensity, statistics
from jaxmcmc.models.football.reading import read
from jaxmcmc.models.football.sampler import sample

__all__ = [
    "Backtest",
    "Matches",
    "Prediction",
    "Season",
    "choose_half_life",
    "forecast_fixtures",
    "logdensity",
    "predict",
    "premier_league_2013_14",
    "read",
    "run_backtest",
    "sample",
    "simulate_season",
    "statistics",
]
