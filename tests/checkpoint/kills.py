"""Kill runs at random times, resume each, and compare it with an uninterrupted run.

python -m tests.checkpoint.kills 50
"""

import sys
import tempfile
import time
from functools import cache, partial
from pathlib import Path

import numpy as np
import pytest

import jaxmcmc as jm
from jaxmcmc.checkpoint import saving
from jaxmcmc.models import grid, hmm
from tests.support import assert_same, collect_outputs, standard_normal, start_python

SCALES = np.geomspace(0.1, 10, 20)
CALLS = {
    "grid": partial(grid.sample, num_chains=1500, num_warmup=60_000, num_draws=900, thin=100),
    "hmc": partial(
        jm.sample, lambda x: standard_normal(x / SCALES), 0 * SCALES, num_warmup=2500, num_draws=2500
    ),
    "automatic": partial(grid.sample, keep=jm.Moments(), num_chains=2048, target_ess=15_000),
    "hmm": partial(hmm.sample, np.arange(300) // 7 % 4, 3, num_chains=64, num_warmup=1500, num_draws=1500),
}


def enable_frequent_saves(patch):
    """So that many kills arrive during a save."""
    for name, value in ("MIN_SAVE_INTERVAL", 0), ("MAX_SAVE_INTERVAL", 0), ("MAX_SAVE_COST", np.inf):
        patch.setattr(saving, name, value)


@cache
def run_uninterrupted(name):
    """The result without a checkpoint, and the seconds that a compiled run with frequent saves takes."""
    expected, start_time = collect_outputs(CALLS[name](seed=0)), time.perf_counter()
    with tempfile.TemporaryDirectory() as directory, pytest.MonkeyPatch.context() as patch:
        enable_frequent_saves(patch)
        CALLS[name](seed=0, checkpoint=directory)
    return expected, time.perf_counter() - start_time


def has_saved_steps(directory):
    with np.load(directory / "state.npz") as archive:
        return b'"step_count": 0,' not in archive["index.json"]


def kill_and_resume(name, directory, fraction, cache_directory):
    """Kill a child process after `fraction` of the run's time. Return the result that it last saved."""
    expected, seconds = run_uninterrupted(name)
    with start_python("-m", __spec__.name, name, directory, cache_directory) as child:
        # Most kills wait until compilation has ended.
        while not (directory / "state.npz").exists() or (fraction > 0.1 and not has_saved_steps(directory)):
            assert child.poll() is None, child.stdout.read()
            time.sleep(0.002)
        time.sleep(fraction * seconds)
        child.kill()
    saved = jm.load(directory)
    assert_same(collect_outputs(CALLS[name](checkpoint=directory)), expected)
    return saved


def run_child(name, directory, cache_directory):
    jm.use_compilation_cache(cache_directory)
    enable_frequent_saves(pytest.MonkeyPatch())
    CALLS[name](seed=0, checkpoint=directory)


def main(kill_count):
    with tempfile.TemporaryDirectory() as root:
        for index, fraction in enumerate(np.random.default_rng().random(kill_count)):
            name = list(CALLS)[index % len(CALLS)]
            saved = kill_and_resume(name, Path(root, str(index)), fraction, Path(root, "cache"))
            print(f"{name}: the same bits, from {saved.num_warmup} warm-up steps and {saved.num_draws} draws")


if __name__ == "__main__":
    main(int(sys.argv[1])) if len(sys.argv) == 2 else run_child(*sys.argv[1:])
