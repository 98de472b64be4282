"""A few targets and helpers. The statistical checks are in `jaxmcmc.testing`."""

import os
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxmcmc as jm
from jaxmcmc.testing import mean_is

ROOT = Path(__file__).parents[1]
SHARED = ROOT.parent / "shared"
needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="the reference files are absent")


def standard_normal(x):
    return -jnp.sum(x**2) / 2


def gamma3(x):
    return jax.scipy.stats.gamma.logpdf(x, 3.0)


def walk(logdensity=standard_normal, init=0.0, scale=2.0, **options):
    """A seeded random walk. Most tests keep its 64 chains, and so share one compiled program."""
    sizes = {"num_chains": 64, "num_warmup": 100, "num_draws": 200}
    return jm.sample(logdensity, init, **{"kernel": jm.RandomWalk(scale), "seed": 0, **sizes, **options})


def assert_same(first, second):
    jax.tree.map(lambda a, b: np.testing.assert_array_equal(a, b, strict=True), first, second)


def has_message(result, *phrases):
    return any(all(phrase in problem for phrase in phrases) for problem in result.problems)


def has_moments(result, mean, sd):
    """Whether a run of many chains has these means and standard deviations, judged by the chains' spread."""

    def agrees(draws, mean, sd):
        squares = (draws.astype(float) - mean) ** 2
        return mean_is(draws.mean(axis=1, dtype=float), mean) and mean_is(squares.mean(axis=1), np.square(sd))

    return all(jax.tree.leaves(jax.tree.map(agrees, result.draws, mean, sd)))


def collect_outputs(result):
    """All that two runs of one call must share."""
    verdict = result.converged, "\n".join(result.problems), result.num_warmup, result.num_draws, result.dtype
    return result.draws, result.warmup_draws, result.stats, result.mean, result.sd, result.mcse, verdict


def slow_except(cases, *quick):
    return [pytest.param(case, marks=[] if case in quick else pytest.mark.slow) for case in cases]


def start_python(*args, **environment):
    """Start another Python process that can import the tests."""
    command = [sys.executable, *map(str, args)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen(command, cwd=ROOT, env=os.environ | environment, **pipes)


def read_outputs(*processes):
    try:
        outputs = [process.communicate(timeout=600)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert not any(process.returncode for process in processes), "\n".join(outputs)
    return outputs


def has_diagnostic(result, code, variable=None, severity="error"):
    return any(
        (each.code, each.severity) == (code, severity) and variable in (None, each.variable)
        for each in result.diagnostics
    )
