"""`load`: open a saved result or a checkpoint without its model."""

import os
from dataclasses import replace
from pathlib import Path

import jax

from jaxmcmc.checkpoint import format_v1, format_v2
from jaxmcmc.checkpoint.directory import Directory
from jaxmcmc.checkpoint.saved_result import read_result
from jaxmcmc.diagnostics.diagnostic import Diagnostic, report_unfinished
from jaxmcmc.diagnostics.estimates import Batches, compute_estimates
from jaxmcmc.result import Result

READERS = {1: format_v1.read_run, 2: format_v2.read_run}


def load(checkpoint: str | os.PathLike[str], *, skip_damaged: bool = False) -> Result:
    """Open a saved result, or a run as it was last checkpointed. That may be unfinished, or still running.

    Every array's checksum is verified. A checkpoint's draws stay on disk, and are read as they are used.

    Args:
        checkpoint: A file that `Result.save` or a report wrote, or the directory that was passed to `sample`.
        skip_damaged: Load the intact arrays even if others are damaged. A damaged statistic is absent from
            `stats`, a damaged leaf of the draws is `None`, and `problems` names each.
    """
    if not isinstance(checkpoint, str | os.PathLike):
        raise TypeError(f"checkpoint must be the path of a file or a directory, but got {checkpoint!r:.60}.")
    if not isinstance(skip_damaged, bool):
        raise TypeError(f"skip_damaged must be True or False, but got {skip_damaged!r:.60}.")
    path = Path(checkpoint).expanduser().absolute()
    if not (path.is_file() or path.is_dir()):
        raise ValueError(
            "checkpoint must be a file that result.save wrote or a directory that jm.sample wrote, but "
            f"{path} is not."
        )
    result, damaged = read_result(path) if path.is_file() else _read_checkpoint(Directory(path))
    if not damaged:
        return result
    if not jax.tree.leaves(result.one_draw):
        raise ValueError(f"{damaged[0]}. No draws are intact. {format_v1.RESTORE_ADVICE}")
    if not skip_damaged:
        raise ValueError(
            f"{damaged[0]}. Restore it from a copy, or load the intact arrays with "
            f"jm.load({str(checkpoint)!r}, skip_damaged=True)."
        )
    notes = [Diagnostic("damaged_file", "note", f"{text}. It was skipped.") for text in damaged]
    return replace(result, diagnostics=result.diagnostics + notes)


def _read_checkpoint(directory: Directory) -> tuple[Result, list[str]]:
    """The result, and a description of each damaged file."""
    if not directory.has_saved_state():
        raise ValueError(f"{directory.path} holds nothing yet: its run has not made its first save.")
    run = READERS[directory.read_version()](directory.path)
    attributes = dict(run.attributes)
    if (stored := attributes.pop("diagnostics", None)) is not None:
        diagnostics = [Diagnostic(**fields) for fields in stored]
    elif run.verdict:  # format 1 has messages without codes
        diagnostics = [Diagnostic("unclassified", "error", message) for message in run.verdict["failures"]]
        diagnostics += [Diagnostic("unclassified", "note", message) for message in run.verdict["notes"]]
    else:
        diagnostics = [report_unfinished("unfinished", attributes["num_draws"])]
    moments = run.batches and compute_estimates(Batches(*run.batches))
    return Result(**attributes, diagnostics=diagnostics, moments=moments), run.damaged_files
