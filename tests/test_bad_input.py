"""Each invalid argument raises before the first transition, with a message that names it."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import jaxmcmc as jm
from jaxmcmc.runtime.executor import Executor
from tests.support import standard_normal, walk

NAN_DATA = np.r_[np.ones(7), np.nan, np.ones(12)]
LATTICE = jm.LatticeWalk(2, 0, 9)

INVALID_CALLS = [
    ({"logdensity": lambda x: -(x**2) / 2, "init": np.zeros(3)}, r"logdensity .* shape \(3,\).*\.sum\(\)"),
    ({"logdensity": lambda x: (x, x)}, "logdensity must return one number"),
    ({"logdensity": lambda x: None}, "logdensity must return one number"),
    ({"logdensity": lambda x: x > 0}, "logdensity must return a real number"),
    ({"logdensity": None}, "logdensity must be a function"),
    ({"data": np.ones(3)}, r"logdensity must take \(position, data\)"),
    ({"logdensity": lambda x, data: x}, r"logdensity must take \(position\).*data="),
    ({"init": {"a": 0.0, "b": np.array([0, np.nan])}}, r"init .* init\.b\[1\] is NaN|init .* b\[1\] is NaN"),
    ({"init": np.inf}, "init must be finite"),
    ({"init": {}}, "init must hold at least one number"),
    ({"init": "0"}, "init must hold only numbers"),
    ({"init": jm.PerChain(np.zeros(5))}, "PerChain .* 64 chains .* has 5"),
    ({"init": jm.PerChain({"a": np.zeros(4), "b": np.zeros(5)}), "num_chains": None}, "PerChain .* b has 5"),
    ({"init": jm.PerChain(0.0)}, "PerChain needs a leading axis"),
    ({"init": {"a": jm.PerChain(np.zeros(64))}}, "PerChain must wrap the whole"),
    ({"logdensity": lambda x, y: standard_normal(x - y["y"]), "data": {"y": NAN_DATA}}, r"y\[7\] is NaN"),
    ({"logdensity": lambda x: standard_normal(x - NAN_DATA)}, r"shape \(20,\) that holds NaN"),
    ({"logdensity": lambda x, y: x, "data": {"team": ["a"]}}, "data must hold only numbers"),
    ({"logdensity": lambda x, y: x, "data": np.array([2**40])}, "data must be within the range of int32"),
    *[({name: 0}, f"{name} must be at least 1") for name in ("num_chains", "num_draws", "thin")],
    *[({name: -1}, f"{name} must be at least") for name in ("num_chains", "num_warmup", "num_draws", "thin")],
    ({"num_draws": 1e4}, "num_draws must be an integer.* Write 10000"),
    ({"num_chains": True}, "num_chains must be an integer"),
    *[({"target_ess": value}, "target_ess must be a positive") for value in (0, -1, np.nan, "many")],
    ({"thin": 2**31}, "thin must be at most"),
    *[({"checkpoint": value}, "checkpoint must be the path") for value in (True, "")],
    ({"init": np.zeros(1000), "num_chains": 10**5, "num_draws": 10**6}, "400.8 TB .* thin .* keep"),
    ({"num_chains": 10**5, "num_warmup": 10**9, "keep_warmup": True}, "400.0 TB .* keep_warmup"),
    ({"num_chains": 10**13, "keep": jm.Moments()}, "Lower num_chains"),
    ({"dtype": "float16"}, "dtype must be"),
    ({"seed": 1.5}, "seed must be an integer"),
    ({"progress": "yes"}, "progress must be"),
    ({"keep": "mu"}, "keep must be a function"),
    ({"keep": jm.Moments}, r"Call it: jm.Moments\(\)"),
    ({"keep": lambda x: None}, "keep must return"),
    ({"keep": lambda x, data: x}, r"keep must take \(position\)"),
    ({"kernel": jm.RandomWalk}, "kernel must be a kernel such as"),
    ({"init": np.zeros(3), "scale": np.ones(2)}, r"scale must .* \(3,\)"),
    ({"init": {"a": 0.0, "b": 0.0}, "scale": {"a": 1.0}}, "scale must be a number or a pytree like"),
    ({"kernel": LATTICE, "init": np.array([3, 10])}, r"\(0 to 9\), but init\[0, 1\] is 10|init\[1\] is 10"),
    ({"kernel": LATTICE, "init": 2.5}, "init must be whole numbers"),
    ({"kernel": jm.Metropolis(lambda key, x: x + jnp.ones(2))}, r"propose must keep the shape .* \(2,\)"),
    ({"kernel": jm.Metropolis(lambda key, x: x.astype(int))}, "propose must keep the dtype .* int32"),
    ({"kernel": jm.Metropolis(lambda key, x: (x, 0.0))}, "propose must return a position"),
    ({"kernel": jm.Metropolis(lambda x: x)}, r"propose must take \(key, position\)"),
    (
        {"kernel": jm.MetropolisHastings(lambda key, x: x, lambda a, b: jnp.ones(2))},
        r"log_proposal .* \(2,\)",
    ),
    ({"kernel": jm.Adapter(lambda logdensity: 3)}, "make must return an object with init and step"),
]

INVALID_KERNELS = [
    *[(jm.RandomWalk, (scale,), "scale must be positive") for scale in (0, -1.0, np.nan, np.inf)],
    (jm.RandomWalk, ({"a": 1, "b": np.array([1, 0])},), r"b\[1\] is 0"),
    (jm.RandomWalk, ({},), "scale must be"),
    (jm.LatticeWalk, (0, 0, 9), "radius must be at least 1"),
    (jm.LatticeWalk, (5, 0, 9), "radius 5 wraps onto itself.* at most 4"),
    (jm.LatticeWalk, (1, 5, 5), "high must be at least 6"),
    (jm.LatticeWalk, (1.5, 0, 9), "radius must be an integer"),
    (jm.LatticeWalk, (1, 0, 2**31), "high must be at most"),
    (jm.Metropolis, (0.5,), "propose must be a function"),
    (jm.MetropolisHastings, (abs, None), "log_proposal must be a function"),
    (jm.Adapter, (None,), "make must be a function"),
]


@pytest.mark.parametrize(("options", "message"), INVALID_CALLS, ids=[message for _, message in INVALID_CALLS])
def test_an_invalid_call_raises(options, message, monkeypatch):
    monkeypatch.setattr(Executor, "advance", lambda *args: pytest.fail("sampling started"))
    with pytest.raises((TypeError, ValueError), match=message):
        walk(**options)


@pytest.mark.parametrize(("kernel", "settings", "message"), INVALID_KERNELS)
def test_an_invalid_kernel_raises(kernel, settings, message):
    with pytest.raises((TypeError, ValueError), match=message):
        kernel(*settings)


def test_an_integer_start_for_a_continuous_proposal_is_cast_to_a_float():
    kernel = jm.Metropolis(lambda key, x: x + jax.random.normal(key))
    assert walk(init=1, kernel=kernel).draws.dtype == np.float32


def test_missing_values_that_the_density_masks_are_allowed():
    result = walk(lambda x, y: jnp.nansum(-((x - y) ** 2) / 2), scale=0.5, data=NAN_DATA)
    assert (result.converged, result.diagnostics) == (True, [])


@pytest.mark.parametrize(
    ("logdensity", "init", "data", "advice"),
    [
        (lambda x: -x if x > 0 else -np.inf, 1.0, None, "jnp.where"),
        (lambda x: x - np.exp(x), 1.0, None, "Write jnp for np"),
        (lambda x: -(x**2).sum(), [0.0, 0.0], None, "np.array"),
        (lambda x, frame: -x * frame["y"].sum(), 1.0, pd.DataFrame({"y": [1.0]}), r"dict\(frame\)"),
    ],
)
def test_a_tracing_error_includes_a_remedy(logdensity, init, data, advice):
    with pytest.raises(TypeError, match=f"jaxmcmc: .*{advice}"):
        jm.sample(logdensity, init, data=data)


def test_an_option_passed_as_a_keyword_and_in_options_is_refused():
    with pytest.raises(TypeError, match="seed must be given once"):
        jm.sample_numpyro(lambda: None, seed=0, options={"seed": 1})
