"""The small runs under `stored/`, one set for each format version. A released set is never regenerated.

For a new version: python -m tests.checkpoint.stored_runs
"""

import itertools
import signal
from functools import partial
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxmcmc as jm
from jaxmcmc.checkpoint.directory import LOCK, VERSION
from jaxmcmc.runtime.synchronization import SyncPoint
from tests.support import standard_normal

STORED = Path(__file__).parent / "stored"
CENTRES = {"mu": 3.0, "w": np.array([-1.0, 1.0])}


def logdensity(p):
    return sum(standard_normal(p[name] - centre) for name, centre in CENTRES.items())


sample = partial(jm.sample, logdensity, CENTRES, num_chains=64, num_draws=8, seed=7)
CALLS = {
    "draws": partial(sample, num_warmup=12, keep_warmup=True),
    "moments": partial(sample, kernel=jm.RandomWalk(1.4), num_warmup=50, thin=20, keep=jm.Moments()),
    "warming": sample,
}


def flatten_result(result, version):
    """The values that `jm.load` must reproduce from a run in format `version`, by key path."""
    values = {
        "draws": result.draws,
        "warmup": result.warmup_draws,
        "stats": result.stats,
        "seed": result.seed,
        "converged": result.converged,
        "problems": "\n".join(result.problems),
        "sizes": np.array([result.num_chains, result.num_warmup, result.num_draws, result.thin]),
    }
    if result.num_draws:
        values |= {"mean": result.mean, "sd": result.sd}
    if version >= 2:
        codes = " ".join(f"{each.severity}:{each.code}" for each in result.diagnostics)
        values |= {"codes": codes, "gradient_count": result.gradient_count}
    return {jax.tree_util.keystr(path): leaf for path, leaf in jax.tree.leaves_with_path(values)}


def interrupt_sync_points(patch, should_interrupt):
    """Raise SIGINT at each synchronisation point whose index passes `should_interrupt`."""
    reach, indices = SyncPoint.reach, itertools.count()

    def interrupt_and_reach(self, *args, **kwargs):
        if should_interrupt(next(indices)):
            signal.raise_signal(signal.SIGINT)
        reach(self, *args, **kwargs)

    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    patch.setattr(SyncPoint, "reach", interrupt_and_reach)


def write_runs(directory):
    directory.mkdir(parents=True)
    for name, call in CALLS.items():
        with pytest.MonkeyPatch.context() as patch:
            if name == "warming":
                interrupt_sync_points(patch, lambda index: index == 3)
            try:
                result = call(checkpoint=directory / name)
            except jm.Interrupted:
                result = jm.load(directory / name)
        (directory / name / LOCK).unlink()
        np.savez_compressed(directory / f"{name}.npz", **flatten_result(result, VERSION))


if __name__ == "__main__":
    write_runs(STORED / str(VERSION))
