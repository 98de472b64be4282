"""The command-line options and output files that all experiments share."""

import argparse
import contextlib
import json
import os
import platform
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np

import jaxmcmc as jm

MIN_CHAINS = 2  # every experiment compares chains


def make_parser(name: str, description: str | None, chains: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog=f"python -m experiments.{name}", description=description)
    parser.add_argument(
        "--out", type=Path, default=Path("out", name), metavar="DIR", help="for the results (%(default)s)"
    )
    parser.add_argument("--chains", type=int, metavar="N", help=chains)
    parser.add_argument("--seed", type=int, default=0, metavar="S", help="for every run (%(default)s)")
    parser.add_argument("--quick", action="store_true", help="short runs, to check that it works")
    return parser


def run_command(
    parser: argparse.ArgumentParser, run_experiment: Callable[[Any], dict[str, Any]], argv: list[str] | None
) -> None:
    """Call `run_experiment(args)` and save its summary. Bad input exits with a one-line error."""
    args = parser.parse_args(argv)
    with contextlib.suppress(OSError):  # without a writable cache directory, it only starts more slowly
        jm.use_compilation_cache()
    try:
        if args.chains is not None and args.chains < MIN_CHAINS:
            raise ValueError(f"--chains must be at least {MIN_CHAINS}, but got {args.chains}.")
        args.out.mkdir(parents=True, exist_ok=True)
        if not os.access(args.out, os.W_OK):
            raise ValueError(f"--out must be a writable directory, but {args.out} is not.")
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", jm.SamplingWarning)  # the diagnostics are printed and saved
            results = run_experiment(args)
    except (OSError, ValueError) as error:
        parser.exit(2, f"{parser.prog}: {error}\n")
    except KeyboardInterrupt as interrupt:
        parser.exit(
            130, f"{parser.prog}: interrupted. {save_draws(getattr(interrupt, 'result', None), args.out)}\n"
        )
    save_summary({"seed": args.seed, "quick": args.quick, **results}, args.out)
    print(f"\nFigures, tables and summary.json are in {args.out}")


def save_draws(result: jm.Result | None, directory: Path) -> str:
    """Save an interrupted run's draws, and return a message with their path."""
    if result is None:
        return "No run had draws to save."
    results = {"mean": result.mean, "sd": result.sd} if result.draws is None else {"draws": result.draws}
    leaves = jax.tree.leaves_with_path(results | {"stats": result.stats})
    path = directory / "interrupted.npz"
    np.savez(path, **{jax.tree_util.keystr(key, simple=True, separator="."): leaf for key, leaf in leaves})
    return f"The {result.num_draws:,} draws per chain of the interrupted run are in {path}"


def describe_machine() -> dict[str, Any]:
    return {
        "device": jax.devices()[0].device_kind,
        "devices": jax.device_count(),
        "cores": os.process_cpu_count(),
        "python": platform.python_version(),
        "jax": jax.__version__,
    }


def save_summary(summary: dict[str, Any], directory: Path) -> None:
    text = json.dumps({**describe_machine(), **summary}, default=lambda array: array.tolist())
    sanitized = json.loads(text, parse_constant=lambda _: None)  # NaN and Infinity are not JSON
    (directory / "summary.json").write_text(json.dumps(sanitized, indent=2))


def time_call(sample: Callable[..., jm.Result], *args: Any, **options: Any) -> tuple[jm.Result, float]:
    start = time.perf_counter()
    result = sample(*args, **options)
    return result, time.perf_counter() - start


def describe_run(result: jm.Result, seconds: float) -> dict[str, Any]:
    names = "num_chains", "num_warmup", "num_draws", "thin", "converged", "problems"
    acceptance = result.stats["acceptance_rate"].mean(dtype=float)
    return {**{name: getattr(result, name) for name in names}, "acceptance": acceptance, "seconds": seconds}
