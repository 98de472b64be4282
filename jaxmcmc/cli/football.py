"""Team strengths and forecasts from football results."""

import argparse
import contextlib
import json
import math
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from jaxmcmc.cli.common import CommandOutput, parse_count, parse_positive
from jaxmcmc.cli.printing import substitute_flags
from jaxmcmc.diagnostics.diagnostic import Diagnostic
from jaxmcmc.files.dates import ORDERS
from jaxmcmc.files.text import format_list
from jaxmcmc.kernels.random_walk import RandomWalk
from jaxmcmc.models import football
from jaxmcmc.models.football import backtest, backtest_section, sections
from jaxmcmc.models.football.forecasts import find_opponents
from jaxmcmc.models.football.half_life import spans_over_a_year
from jaxmcmc.models.football.headings import ROLES
from jaxmcmc.models.football.model import FORMS
from jaxmcmc.report.parts import Section
from jaxmcmc.result import Interrupted, Result

TABLES = ("teams.csv", "forecasts.csv", "season.csv", "backtest.csv")
RANDOM_WALK_SIGMA = 0.05
RANDOM_WALK_SIZES = {"num_chains": 64, "num_warmup": 5000, "num_draws": 5000}
READER_OPTIONS = ("season", "division", "since", "date_order", "sheet", "encoding")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "file", nargs="*", metavar="FILE", help="CSV, workbooks or JSON (the 2013-14 Premier League)"
    )
    parser.add_argument(
        "--predict", nargs=2, action="append", default=[], metavar=("HOME", "AWAY"), help="forecast a match"
    )
    parser.add_argument("--neutral", action="store_true", help="play the --predict matches on neutral ground")
    parser.add_argument(
        "--half-life",
        type=lambda text: math.inf if text == "inf" else parse_positive(text),
        metavar="DAYS",
        help="weight matches by age; inf weights all equally (automatic if they span over a year)",
    )
    parser.add_argument(
        "--form",
        choices=list(FORMS),
        help="the model's form (centred, or correlated with an automatic half-life)",
    )
    parser.add_argument(
        "--kernel", choices=["hmc", "random-walk"], default="hmc", help="the sampler (%(default)s)"
    )
    parser.add_argument(
        "--sigma",
        type=parse_positive,
        metavar="S",
        help=f"the random walk's proposal scale ({RANDOM_WALK_SIGMA})",
    )
    scoring = parser.add_argument_group("scoring past forecasts")
    scoring.add_argument(
        "--backtest", action="store_true", help="refit before each round, and score forecasts"
    )
    scoring.add_argument("--backtest-from", metavar="DATE", help="the first day to forecast (the last year)")
    scoring.add_argument(
        "--refit-days", type=parse_count, metavar="N", help="the fewest days between fits (1)"
    )
    reading = parser.add_argument_group("reading the files")
    reading.add_argument("--season", action="append", help="keep only this season; repeat it for several")
    reading.add_argument("--division", action="append", help="keep only this division, league or tournament")
    reading.add_argument(
        "--since", metavar="DATE", help="fit only matches from this date on, such as 2020-08-31"
    )
    reading.add_argument(
        "--date-order", choices=ORDERS, help="the order of day, month and year, if ambiguous"
    )
    reading.add_argument("--sheet", metavar="NAME", help="the workbook sheet to read")
    columns = parser.add_argument_group(
        "columns with unknown headings, by name or by number from 1 ('' for none)"
    )
    for role in ROLES:
        columns.add_argument(f"--{role.replace('_', '-')}-column", metavar="C")


def run_command(
    args: argparse.Namespace, options: dict[str, Any], print_input_summary: Callable[[Section], None]
) -> CommandOutput:
    form, options = _configure_sampler(args, options)
    matches = _read_matches(args)
    for pair in args.predict:
        find_opponents(matches.teams, *pair)
    if args.backtest:
        try:
            backtest.plan_rounds(matches, args.backtest_from, args.refit_days or 1)
        except ValueError as error:
            raise ValueError(f"{format_list(args.file)}: {error}") from None
    league = _select_season(args, matches)
    half_life, notes = _resolve_half_life(args, matches)
    if half_life and (args.half_life, args.form, form) == (None, None, "centred"):
        form = "correlated"
        notes.append("With an automatic half-life, the default is --form correlated.")
    notes = [*map(substitute_flags, matches.notes), *notes]
    if len(matches.fixtures) and league is None:
        notes.append(
            "The fixtures are not simulated, since these matches are not one season of one division."
        )
    data = sections.build_data_section(replace(matches, notes=tuple(notes)))
    print_input_summary(data)

    result = football.sample(matches, form, half_life=half_life, **options)
    neutral = args.neutral or bool(matches.neutral.all())
    predictions = [football.predict(result, home, away, neutral) for home, away in args.predict]
    season = None if league is None else football.simulate_season(result, league, seed=args.seed)
    forecasts = football.forecast_fixtures(result, matches)
    output_sections = [sections.build_teams_section(result, half_life)]
    tables = {"teams.csv": output_sections[0].table}
    output_sections += [sections.build_prediction_section(each, neutral) for each in predictions]
    if len(forecasts):
        output_sections.append(sections.build_fixtures_section(forecasts))
        tables["forecasts.csv"] = forecasts
    if season:
        output_sections.append(sections.build_season_section(season))
        tables["season.csv"] = output_sections[-1].table
    if scored := args.backtest and _run_backtest(args, matches, form, result):
        output_sections.append(backtest_section.build_backtest_section(scored))
        tables["backtest.csv"] = scored.to_frame()
        problems = [Diagnostic("backtest_not_converged", "error", text) for text in scored.problems]
        result = replace(result, diagnostics=problems + result.diagnostics)

    def build_json_fields() -> dict[str, Any]:
        def list_intervals(name: str) -> list[dict[str, float]]:
            rows = np.column_stack(sections.compute_interval(result, name))
            return [dict(zip(("mean", "low", "high"), row, strict=True)) for row in rows]

        dated = forecasts.assign(date=forecasts["date"].dt.strftime("%Y-%m-%d"))
        strengths = zip(matches.teams, list_intervals("att"), list_intervals("def"), strict=True)
        return {
            "form": form,
            "half_life": half_life,
            "read": _count_matches(matches) | {"notes": notes},
            **{name: list_intervals(name)[0] for name in FORMS[form].scalars},
            "teams": [{"team": team, "attack": att, "defence": defence} for team, att, defence in strengths],
            "predictions": [
                vars(prediction) | {"likely_scores": prediction.likely_scores(), "neutral": neutral}
                for prediction in predictions
            ],
            "forecasts": json.loads(dated.to_json(orient="records", double_precision=15)),
            "season": season and vars(season),
            "backtest": _summarize_backtest(scored) if scored else None,
        }

    names = format_list([Path(path).name for path in args.file])
    return CommandOutput(
        title=f"Football: {names or 'the 2013-14 Premier League'}",
        result=result,
        data=data,
        sections=output_sections,
        json_fields=build_json_fields,
        tables=lambda: tables,
        more_sections=lambda: [sections.build_checks_section(result, matches, half_life)],
    )


def _resolve_half_life(args: argparse.Namespace, matches: football.Matches) -> tuple[float | None, list[str]]:
    """Return the half-life, and a note if it was not given."""
    if args.half_life or not spans_over_a_year(matches):
        return None if args.half_life == math.inf else args.half_life, []
    if np.isnat(matches.dates).any():
        return None, ["All matches are weighted equally, since some have no date."]
    if half_life := football.choose_half_life(matches):
        note = f"Chose a half-life of {half_life} days by walk-forward score."
        return half_life, [f"{note} With --half-life inf, all matches are weighted equally."]
    return None, ["All matches are weighted equally, since no half-life had a better walk-forward score."]


def _run_backtest(
    args: argparse.Namespace, matches: football.Matches, form: str, result: Result
) -> football.Backtest:
    sizes = {"num_chains": args.chains, "num_warmup": args.warmup, "num_draws": args.draws, "thin": args.thin}
    try:
        return football.run_backtest(
            matches,
            form,
            start=args.backtest_from,
            half_life=None if args.half_life == math.inf else args.half_life or "auto",
            refit_days=args.refit_days or 1,
            seed=args.seed,
            **{name: value for name, value in sizes.items() if value is not None},
        )
    except KeyboardInterrupt:
        raise Interrupted(result) from None


def _summarize_backtest(scored: football.Backtest) -> dict[str, Any]:
    fields = {name: getattr(scored, name) for name in ("half_life", "fit_count", "problems")}
    return fields | {"scores": scored.compute_scores().to_dict("index")}


def _configure_sampler(args: argparse.Namespace, options: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    if args.neutral and not args.predict:
        raise ValueError(
            "--neutral is for --predict. A file marks its neutral matches in a column called neutral."
        )
    if not args.backtest and (args.backtest_from or args.refit_days):
        raise ValueError("--backtest-from and --refit-days are for --backtest.")
    if args.backtest and (args.kernel != "hmc" or args.form not in (None, *backtest.FORECAST_FORMS)):
        raise ValueError("--backtest needs the default kernel, and --form centred or correlated.")
    if args.kernel == "hmc":
        if args.sigma is not None:
            raise ValueError("--sigma is for --kernel random-walk. The default kernel tunes itself.")
        return args.form or "centred", options
    if args.form not in (None, "pinned"):
        raise ValueError(f"--kernel random-walk runs the pinned form, but --form is {args.form}.")
    return "pinned", RANDOM_WALK_SIZES | options | {"kernel": RandomWalk(args.sigma or RANDOM_WALK_SIGMA)}


def _read_matches(args: argparse.Namespace, **changes: Any) -> football.Matches:
    column_options = {role: name for role in ROLES if (name := getattr(args, f"{role}_column")) is not None}
    options = {name: value for name in READER_OPTIONS if (value := getattr(args, name)) is not None}
    require_dates = args.backtest or args.half_life not in (None, math.inf)
    if not args.file:
        if names := [*options, *(f"{role}_column" for role in column_options)]:
            raise ValueError(f"--{names[0].replace('_', '-')} needs a FILE.")
        if require_dates:
            raise ValueError(
                "--half-life and --backtest need a FILE with dates. The bundled season has none."
            )
        return football.premier_league_2013_14()
    columns = {role: int(name) if name.isdecimal() else name or None for role, name in column_options.items()}
    options |= {"path": args.file, "columns": columns, "require_dates": require_dates}
    return football.read(**options | changes)


def _select_season(args: argparse.Namespace, matches: football.Matches) -> football.Matches | None:
    """Return the season to simulate: that of all the files, or else of the only one that has fixtures.

    Points won before --since count if they are of the same season.
    """
    if not len(matches.fixtures):
        return None
    candidates = [matches if args.since is None else _read_matches(args, since=None), matches]
    for path in args.file if len(args.file) > 1 else ():
        with contextlib.suppress(ValueError):  # alone, it may have no results, or not the selected season
            part = _read_matches(args, path=path, since=None)
            # Its table is complete only if no other file has a match of the same period.
            is_complete = np.sum(matches.dates >= part.dates.min()) <= len(part)
            if is_complete and len(part.fixtures) == len(matches.fixtures):
                candidates.append(part)
    return next(filter(sections.has_season, candidates), None)


def _count_matches(matches: football.Matches) -> dict[str, Any]:
    sums = {name: getattr(matches, name).sum() for name in ("home_goals", "away_goals", "neutral")}
    return {"played": len(matches), "fixtures": len(matches.fixtures), "teams": len(matches.teams), **sums}
