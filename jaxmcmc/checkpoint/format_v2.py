"""Checkpoint format 2, which stores the run state by key path. docs/checkpoints.md specifies it.

Its files and its description of a draw are those of format 1. `read_run` and the key paths that it names are
frozen, and it imports no runtime class.
"""

from pathlib import Path
from typing import Any

from jaxmcmc.checkpoint import format_v1


def read_run(directory: Path) -> format_v1.StoredRun:
    """Verify every file in `directory`, and memory-map the intact draws."""
    index = format_v1.read_state(directory / format_v1.STATE_FILE)
    state = index["state"]

    def read_list(path: str) -> list[Any]:
        return [state[f"{path}.{index}"] for index in range(state[f"{path}#"])]

    def read_moments(path: str) -> dict[str, Any] | None:
        if f"{path}.counts" not in state:
            return None
        marks = zip(read_list(f"{path}.batch_ends"), read_list(f"{path}.batch_sums"), strict=True)
        return {name: state[f"{path}.{name}"] for name in ("counts", "origin", "sums")} | {
            "marks": list(marks)
        }

    records = index["stores"] | {
        "moments": read_moments("moments"),
        "watch": {"stats": read_moments("monitor.stats")},
    }
    as_format_1 = {"run": {"records": records, "driver": {"steps": state["step_count"]}}, "verdict": None}
    run = format_v1.build_run(directory, index | as_format_1)
    extra = {"gradient_count": round(state["gradient_counts"].sum()), **(index["outcome"] or {})}
    extra["last_positions"] = format_v1.build_positions(
        index["description"].get("position"), read_list("chains")
    )
    if params := index.get("adapted_params"):
        extra["adapted_params"] = format_v1.fill_tree(**params)
    return run._replace(attributes=run.attributes | extra)
