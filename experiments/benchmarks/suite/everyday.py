"""NumPyro and PyMC models on real data, from a directory of model files.

A NumPyro file defines `model` and `load_arguments()`, and a PyMC file `build_model()`.
"""

import inspect
import runpy
from pathlib import Path
from typing import Any

import jax
import numpy as np

import jaxmcmc as jm
from experiments.benchmarks.suite.posterior import Posterior

FILE_NAMES = {"sp500_volatility": "volatility"}  # where the suite already has a model of the file's name
MODELS = (
    "radon_intercept",
    "radon_centred",
    "radon_lkj",
    "radon_pymc",
    "mrp",
    "mrp_centred",
    "horseshoe",
    "irt",
    "hsgp",
    "latent_gp",
    "local_level",
    "sp500_volatility",
    "mixture",
)


def read(name: str, directory: Path) -> Posterior:
    path = directory / f"{FILE_NAMES.get(name, name)}.py"
    source = runpy.run_path(str(path))
    if "build_model" in source:
        return _wrap_radon_pymc(source["build_model"](), path)
    return _wrap_numpyro(source["model"], source["load_arguments"]())


def _wrap_numpyro(model: Any, args: tuple) -> Posterior:
    """Only the JAX peers use `logdensity`, `init` and `constraints`."""
    from numpyro import handlers
    from numpyro.infer.util import log_density

    sites = {}

    def record_sites() -> dict:
        trace = handlers.trace(handlers.seed(model, 0)).get_trace(*args)
        sites.update({name: site for name, site in trace.items() if site.get("is_observed") is False})
        return {name: site["value"] for name, site in sites.items()}

    shapes = jax.eval_shape(record_sites)
    arguments = dict(inspect.signature(model).bind(*args).arguments)
    indices = arguments.pop("indices", {})

    def select(draws: dict) -> dict:  # the other entries of a 2 × 2 Cholesky factor are constant or derived
        return {name: draws[name][..., 1, 0] if name == "cholesky" else draws[name] for name in shapes}

    return Posterior(
        lambda position, _: log_density(model, args, {}, position)[0],
        {name: np.zeros(shape.shape) for name, shape in shapes.items()},
        None,
        {name: site["fn"].support for name, site in sites.items()},
        select=select,
        native_data=arguments | indices,
        sample_model=lambda options: jm.sample_numpyro(model, *args, options=options),
    )


def _wrap_radon_pymc(model: Any, path: Path) -> Posterior:
    names = [variable.name for variable in model.free_RVs]
    data = {"county": model["county_index"].get_value(), "floor": model["floor"].get_value()}
    return Posterior(
        None,
        dict.fromkeys(names),
        None,
        select=lambda draws: {name: draws[name] for name in names},
        native_data=data | {"log_radon": model.rvs_to_values[model["y"]].data, "path": str(path)},
        sample_model=lambda options: jm.sample_pymc(model, options),
    )
