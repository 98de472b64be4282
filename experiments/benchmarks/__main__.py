"""Time cases beside their peers. Run: python -m experiments.benchmarks [CASE...]"""

import argparse
import importlib
import importlib.metadata
import os
from pathlib import Path
from typing import Any

from experiments import command
from experiments.benchmarks import harness, long_runs, scaling
from jaxmcmc.compile_cache import DIRECTORY_VARIABLE

WITHOUT_PEERS = {"scaling": scaling.run_measurements, "long_runs": long_runs.run_measurements}
CASES = (
    "grid",
    "football",
    "densities",
    "kernels",
    "shapes",
    "hmm",
    "ising",
    "random",
    "tempering",
    "weighing",
    "bridges",
    "discrete",
    "batches",
    "calls",
    "commands",
    *WITHOUT_PEERS,
    "suite",
)
PEERS = dict.fromkeys(CASES[:5], "blackjax") | {
    "hmm": "dynamax",
    "ising": "thrml",
    "bridges": "pymc",
    "discrete": "pymc",
    "tempering": "tfp-nightly",
    "suite": "stanli",
}


def format_row(row: dict[str, Any]) -> str:
    if "text" in row:
        return row["text"]
    if "limit" in row:
        return f"{row['case']}: {row['value']:.2f} (limit {row['limit']})"
    density_text = (
        f"; the density is {row['density_share']:.0%} of the peer" if "density_share" in row else ""
    )
    note = f"; {row['note']}" if row["note"] else ""
    philox = f"; {row['philox_ratio']:.1f}× with Philox keys" if "philox_ratio" in row else ""
    scale, unit = (1e6, "ms") if row["unit"] in ("call", "fit") else (1, "ns")
    goal = (
        f"goal {row['goal']}× {'met' if row['ratio'] >= row['goal'] else 'MISSED'}"
        if row["goal"]
        else "a lower bound"
    )
    return (
        f"{row['case']}: {row['ratio']:.2f}× ({row['lowest']:.2f} to {row['highest']:.2f}, "
        f"n={row['repeats']}), {goal}{philox}{note}\n"
        f"    ours, peer: {row['ours_ns'] / scale:.1f}, {row['peer_ns'] / scale:.1f} {unit} per "
        f"{row['unit']}; first call {row['ours_first_s']:.2f}, {row['peer_first_s']:.2f} s, "
        f"of which compiling {row['ours_compile_s']:.2f}, {row['peer_compile_s']:.2f} s{density_text}"
    )


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m experiments.benchmarks", description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"any of {', '.join(CASES)}; all by default")
    parser.add_argument("--quick", action="store_true", help="tiny sizes: a check that it runs, not a timing")
    parser.add_argument(
        "--out", type=Path, default=Path("out/benchmarks"), help="the directory for summary.json"
    )
    parser.add_argument("--only", default="", metavar="TEXT", help="only benchmarks with this in their name")
    parser.add_argument("--repeats", type=int, default=5, metavar="N", help="of each timing (%(default)s)")
    parser.add_argument(
        "--time-limit",
        type=float,
        metavar="SECONDS",
        help="for the repeats of one timing, and for a pilot; the suite extrapolates a longer run of a peer",
    )
    parser.add_argument("--skip-philox", action="store_true", help="give the peer JAX's default keys only")
    suite = parser.add_argument_group("the suite")
    suite.add_argument("--posteriordb", metavar="DIR", help="adds its posteriors")
    suite.add_argument("--everyday", metavar="DIR", help="adds the NumPyro and PyMC model files in it")
    suite.add_argument("--models", nargs="+", metavar="NAME", help="models, or: posteriordb, everyday, large")
    suite.add_argument("--peers", nargs="+", metavar="PREFIX", help="any of Stan, nutpie, BlackJAX, NumPyro")
    suite.add_argument("--skip-cold", action="store_true", help="time no new processes")
    suite.add_argument("--pilots-only", action="store_true", help="only store references and pilots in --out")
    args = parser.parse_args(argv)
    args.repeats = 1 if args.quick else args.repeats
    if args.repeats < 1:
        parser.error(f"--repeats must be at least 1, but got {args.repeats}")
    if unknown := set(args.cases) - set(CASES):
        parser.error(f"unknown case {sorted(unknown)}: choose from {', '.join(CASES)}")
    try:
        peers = sorted({PEERS[case] for case in args.cases or CASES if case in PEERS})
        versions = {name: importlib.metadata.version(name) for name in peers}
    except importlib.metadata.PackageNotFoundError as error:
        parser.error(f'{error.name} is not installed: run pip install ".[bench]"')
    args.out.mkdir(parents=True, exist_ok=True)

    machine = command.describe_machine()
    print(", ".join(f"{name} {value}" for name, value in (machine | versions).items()))
    rows = []
    for case in args.cases or CASES:
        if case in WITHOUT_PEERS:
            measured = WITHOUT_PEERS[case](args.quick, args.repeats)
        elif case == "suite":
            from experiments.benchmarks.suite import comparison

            try:
                measured = comparison.run_measurements(comparison.build_comparisons(args))
            except (OSError, ValueError) as error:
                parser.error(str(error))
        else:
            benchmarks = importlib.import_module(f"experiments.benchmarks.{case}").build_benchmarks(
                args.quick
            )
            measured = (
                harness.run_benchmark(benchmark, args)
                for benchmark in benchmarks
                if args.only in benchmark.name
            )
        for row in measured:
            print(format_row(row), flush=True)
            rows.append(row)
            command.save_summary({**versions, "rows": rows}, args.out)


if __name__ == "__main__":
    os.environ[DIRECTORY_VARIABLE] = ""  # so that a first call compiles
    main()
