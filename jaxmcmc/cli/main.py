"""The parts that both commands share: options, exit statuses and output."""

import argparse
import contextlib
import json
import shlex
import sys
import warnings
from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import jaxmcmc as jm
from jaxmcmc.cli import football, hmm, printing
from jaxmcmc.cli.common import CommandOutput, parse_count
from jaxmcmc.files.output import Output, generate_numbered_paths, write_csv
from jaxmcmc.report import page
from jaxmcmc.runtime.synchronization import interrupt_on_sigterm

COMMANDS = {"football": football, "hmm": hmm}
INTERRUPTED = "interrupted.nc"
# A command that differs only in these fits the same model to the same data, and may replace its own output.
RERUN_OPTIONS = {
    "out",
    "json",
    "checkpoint",
    "chains",
    "warmup",
    "draws",
    "thin",
    "seed",
    "predict",
    "neutral",
    "backtest",
    "backtest_from",
    "refit_days",
}


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {printing.escape_unprintable(printing.substitute_flags(message))}\n")


def build_parser() -> Parser:
    parser = Parser(prog="jaxmcmc", description="Bayesian models of your own data, with convergence checks.")
    parser.add_argument("--version", action="version", version=f"jaxmcmc {jm.__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="{football,hmm}")
    for name, module in COMMANDS.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.add_argument("--encoding", metavar="NAME", help="of text that is not Unicode or Windows-1252")
        command.add_argument(
            "--out", type=Path, metavar="DIR", help="write report.html, posterior.nc and tables there"
        )
        command.add_argument(
            "--checkpoint",
            type=Path,
            metavar="DIR",
            help="save the run there, so the same command resumes it",
        )
        command.add_argument("--json", action="store_true", help="print JSON for programs")
        run = command.add_argument_group("the run (sizes are automatic by default)")
        run.add_argument("--chains", type=parse_count, metavar="N")
        run.add_argument(
            "--warmup", type=partial(parse_count, minimum=0), metavar="N", help="steps before the first draw"
        )
        run.add_argument("--draws", type=parse_count, metavar="N", help="of each chain")
        run.add_argument("--thin", type=parse_count, metavar="T", help="steps for each draw")
        run.add_argument(
            "--seed", type=partial(parse_count, minimum=0), default=0, metavar="S", help="(%(default)s)"
        )
    return parser


def main(argv: Sequence[str] | None = None) -> None:
    """Exit with status 2 on invalid input, 130 on an interrupt, and otherwise 0, converged or not."""
    parser = build_parser()
    args = parser.parse_args(argv)
    parser.prog += f" {args.command}"
    try:
        with (
            warnings.catch_warnings(),
            interrupt_on_sigterm() if args.out or args.checkpoint else contextlib.nullcontext(),
        ):
            for kind in jm.SamplingWarning, jm.ReadingWarning:  # the output includes their text
                warnings.simplefilter("ignore", kind)
            try:
                _run_command(args)
            except KeyboardInterrupt as interrupt:
                saved = _save_interrupted_draws(getattr(interrupt, "result", None), args)
                parser.exit(130, f"{parser.prog}: interrupted. {saved}\n")
    except OSError as error:
        parser.error(f"{error.filename}: {error.strerror}." if error.filename else str(error))
    except (ValueError, MemoryError) as error:
        parser.error(str(error))


def _run_command(args: argparse.Namespace) -> None:
    module = COMMANDS[args.command]
    if args.out and args.checkpoint and args.out.resolve().is_relative_to(args.checkpoint.resolve()):
        raise ValueError(
            f"--out {args.out} must be outside --checkpoint {args.checkpoint}, which may hold no other files."
        )
    output = args.out and Output(args.out, _identify_command(args))
    if output:
        output.require_writable([page.PAGE, page.POSTERIOR, *module.TABLES])
    sizes = {"num_chains": args.chains, "num_warmup": args.warmup, "num_draws": args.draws, "thin": args.thin}
    options = sizes | {"seed": args.seed, "checkpoint": args.checkpoint}
    options = {name: value for name, value in options.items() if value is not None}
    command_output: CommandOutput = module.run_command(
        args, options, print_input_summary=(lambda _: None) if args.json else printing.print_section
    )
    diagnostics = [
        replace(each, message=printing.substitute_flags(each.message))
        for each in command_output.result.diagnostics
    ]
    command_output = replace(command_output, result=replace(command_output.result, diagnostics=diagnostics))
    try:
        _print_output(command_output, args.json)
        if output:
            _write_files(command_output, output)
    except KeyboardInterrupt:
        raise jm.Interrupted(command_output.result) from None


def _identify_command(args: argparse.Namespace) -> str:
    """The command line in canonical form: an absolute FILE, and no defaults or `RERUN_OPTIONS`."""
    parser = Parser()
    COMMANDS[args.command].add_arguments(parser)
    options = [
        f"--{name.replace('_', '-')}={value.resolve() if isinstance(value, Path) else value}"
        for name, value in sorted(vars(args).items())
        if name not in {"command", "file", *RERUN_OPTIONS} and value != parser.get_default(name)
    ]
    paths = [args.file] if isinstance(args.file, str) else args.file or []
    return shlex.join(["jaxmcmc", args.command, *(str(Path(path).resolve()) for path in paths), *options])


def _print_output(command_output: CommandOutput, as_json: bool) -> None:
    if as_json:
        names = "converged", "problems", "num_chains", "num_warmup", "num_draws", "thin", "seed"
        json_fields = {name: getattr(command_output.result, name) for name in names}
        json_fields["diagnostics"] = list(map(asdict, command_output.result.diagnostics))
        json_fields |= command_output.json_fields()
        printing.print_text(json.dumps(printing.convert_to_json_types(json_fields)))
    else:
        for section in *command_output.sections, printing.build_convergence_section(command_output.result):
            printing.print_section(section)


def _write_files(command_output: CommandOutput, output: Output) -> None:
    tables: dict[str, Any] = {
        name: partial(write_csv, table) for name, table in command_output.tables().items()
    }
    sections = [command_output.data, *command_output.sections, *command_output.more_sections()]
    output.write(
        writers := {**page.build_writers(command_output.result, command_output.title, sections), **tables}
    )
    print(printing.escape_unprintable(f"Wrote {', '.join(writers)} in {output.directory}"), file=sys.stderr)


def _save_interrupted_draws(result: jm.Result | None, args: argparse.Namespace) -> str:
    """Return the message for stderr."""
    resume = f"The same command resumes from {args.checkpoint}." if args.checkpoint else ""
    if result is None:
        return resume or "No run had draws to save."
    if args.out is None:
        return resume or "With --out DIR, the draws so far are saved."
    output = Output(args.out, f"{_identify_command(args)}, interrupted")
    path = next(
        path for path in generate_numbered_paths(args.out / INTERRUPTED) if output.is_writable(path.name)
    )
    output.write({path.name: result.save})
    return f"{resume} The {result.num_draws:,} draws per chain so far are in {path}".lstrip()
