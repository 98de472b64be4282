"""One sampler on one posterior, in a fresh process that the parent can time or kill.

It imports only what a user of that sampler would. It prints a line of JSON when the sampler is compiled, when
it has finished, and when its draws have been checked.
"""

import json
import pickle
import sys
import time
from pathlib import Path
from typing import Any, NamedTuple

from experiments.benchmarks.suite import native

OURS = "jaxmcmc"


class Task(NamedTuple):
    model: str
    directories: dict[str, str | None]
    native_path: str  # of a pickled `NativeModel`
    sampler: str
    size: int  # our target ESS, or a peer's draws per chain
    dtype: str
    reference_path: str | None  # if given, the draws are checked


def print_report(**fields: Any) -> None:
    print(json.dumps(fields), flush=True)


def load_posterior(task: Task) -> Any:
    from experiments.benchmarks.suite import catalogue

    return catalogue.load(task.model, task.directories)


def run_task(task: Task) -> None:
    if task.sampler == OURS:
        print_report(converged=load_posterior(task).sample(target_ess=task.size, seed=0).converged)
        print_report(finished=time.time())
        return
    if task.sampler in native.PEERS:
        run = native.PEERS[task.sampler](pickle.loads(Path(task.native_path).read_bytes()), task.size)
    else:
        from experiments.benchmarks.suite import peers

        run = peers.build_peer(task.sampler, load_posterior(task), task.size, task.dtype)
    print_report(started=time.time())
    draws = run(0)
    print_report(finished=time.time(), warmup=draws.warmup_seconds, gradients=draws.gradients)
    if task.reference_path:
        from experiments.benchmarks.suite import accuracy

        posterior = load_posterior(task)
        reference = posterior.reference or accuracy.read_reference(Path(task.reference_path))
        ess, is_correct = accuracy.check_draws(posterior, draws.get_position(), reference)
        print_report(ess=ess, is_correct=is_correct)


if __name__ == "__main__":
    run_task(Task(*json.loads(sys.argv[1])))
