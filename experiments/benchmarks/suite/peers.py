"""NumPyro and BlackJAX on a posterior's own density, each compiled once.

A peer is built for a number of draws per chain. Its `run(seed)` warms up and samples.
"""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from experiments.benchmarks.suite.accuracy import map_draws
from experiments.benchmarks.suite.native import NUTS_WARMUP, Draws, Run, count_cores
from experiments.benchmarks.suite.posterior import Posterior

CHEES_WARMUP = 300  # shorter than its default, which favours it
CHEES_CHAINS, ACCELERATOR_CHAINS = 32, 256


class FlatPosterior:
    """The posterior on one unconstrained vector."""

    def __init__(self, posterior: Posterior) -> None:
        from numpyro.distributions import biject_to, constraints

        self.posterior, self.data = posterior, jax.device_put(posterior.data)
        self._transforms = {
            name: biject_to(posterior.constraints.get(name, constraints.real)) for name in posterior.init
        }
        shapes = {
            name: self._transforms[name].inverse_shape(np.shape(x)) for name, x in posterior.init.items()
        }
        zeros, self._unravel = ravel_pytree({name: np.zeros(shape) for name, shape in shapes.items()})
        self.size = len(zeros)

    def constrain(self, vector: jax.Array) -> dict:
        return {
            name: self._transforms[name](unconstrained)
            for name, unconstrained in self._unravel(vector).items()
        }

    def logdensity(self, vector: jax.Array, data: Any) -> jax.Array:
        unconstrained, position = self._unravel(vector), self.constrain(vector)
        jacobians = (
            self._transforms[name].log_abs_det_jacobian(unconstrained[name], position[name])
            for name in unconstrained
        )
        assert self.posterior.logdensity is not None
        return self.posterior.logdensity(position, data) + sum(map(jnp.sum, jacobians))

    def starts(self, seed: int, chains: int) -> np.ndarray:
        return np.random.default_rng(seed).uniform(-2, 2, (chains, self.size))


def is_cpu() -> bool:
    return jax.default_backend() == "cpu"


def _compile_phases(
    warm_up: Callable, draw: Callable, starts: Callable, flat: FlatPosterior, threads: int
) -> Run:
    """Compile both phases now. A run then gives each thread its own starts."""
    data = flat.data
    example_args = jax.random.key(0), starts(0)[0], data
    warm_up = jax.jit(warm_up).lower(*example_args).compile()
    draw = jax.jit(draw).lower(warm_up.out_info, data).compile()
    x64 = bool(jax.enable_x64.value)

    def run_thread(seed: int, start: np.ndarray) -> tuple[np.ndarray, int, float]:
        with jax.enable_x64(x64):
            start_time = time.perf_counter()
            state = jax.block_until_ready(warm_up(jax.random.key(seed), start, data))
            seconds = time.perf_counter() - start_time
            positions, steps = jax.device_get(draw(state, data))
        chains = positions.reshape(len(positions), -1, positions.shape[-1]).swapaxes(0, 1)
        return chains, int(steps.sum(dtype=np.int64)), seconds

    def constrain_draws(chains: tuple[np.ndarray, ...]) -> dict:
        with jax.enable_x64(x64):
            return map_draws(flat.constrain, np.concatenate(chains))

    def run(seed: int) -> Draws:
        with ThreadPoolExecutor(threads) as pool:
            parts = pool.map(run_thread, range(seed * threads, (seed + 1) * threads), starts(seed))
            chains, gradients, seconds = zip(*parts, strict=True)
        return Draws(partial(constrain_draws, chains), sum(gradients), max(seconds))

    return run


def build_numpyro_nuts(flat: FlatPosterior, num_draws: int, dense: bool) -> Run:
    """One chain on each core, or many under `vmap` on an accelerator."""
    from numpyro.infer.hmc import hmc

    init, step = hmc(potential_fn_gen=lambda data: lambda x: -flat.logdensity(x, data))

    def scan(state: Any, data: Any, length: int) -> Any:
        def take_step(state: Any, _: None) -> Any:
            state = step(state, model_args=(data,))
            return state, (state.z, state.num_steps)

        return jax.lax.scan(take_step, state, length=length)

    def warm_up(key: jax.Array, start: jax.Array, data: Any) -> Any:
        state = init(
            start, NUTS_WARMUP, dense_mass=dense, model_args=(data,), rng_key=key, trajectory_length=None
        )
        return scan(state, data, NUTS_WARMUP)[0]

    def draw(state: Any, data: Any) -> Any:
        return scan(state, data, num_draws)[1]

    if is_cpu():
        return _compile_phases(warm_up, draw, partial(flat.starts, chains=count_cores()), flat, count_cores())

    def warm_up_all(key: jax.Array, starts: jax.Array, data: Any) -> Any:
        return jax.vmap(warm_up, (0, 0, None))(jax.random.split(key, len(starts)), starts, data)

    def starts(seed: int) -> np.ndarray:
        return flat.starts(seed, ACCELERATOR_CHAINS)[None]

    return _compile_phases(warm_up_all, jax.vmap(draw, (0, None), 1), starts, flat, 1)


def build_blackjax_chees(flat: FlatPosterior, num_draws: int) -> Run:
    """With a diagonal metric from the population. On a CPU each core has a population of its own."""
    import blackjax
    import optax

    threads, chains = (count_cores(), CHEES_CHAINS) if is_cpu() else (1, ACCELERATOR_CHAINS)
    functions = {}

    def warm_up(key: jax.Array, starts: jax.Array, data: Any) -> Any:
        adaptation = blackjax.chees_adaptation(
            partial(flat.logdensity, data=data),
            chains,
            mass_matrix_estimation="diagonal",
            adaptation_info_fn=lambda *_: None,
        )
        warmup_key, key = jax.random.split(key)
        optimiser = optax.adam(0.025, b1=0, b2=0.95)
        (states, settings), _ = adaptation.run(warmup_key, starts, 0.1, optimiser, CHEES_WARMUP)
        functions.update(
            {name: settings.pop(name) for name in ("next_random_arg_fn", "integration_steps_fn")}
        )
        return key, states, settings

    def draw(tuned: Any, data: Any) -> Any:
        key, states, settings = tuned
        kernel = blackjax.dynamic_hmc(partial(flat.logdensity, data=data), **settings, **functions)

        def take_step(states: Any, key: jax.Array) -> Any:
            states, info = jax.vmap(kernel.step)(jax.random.split(key, chains), states)
            return states, (states.position, info.num_integration_steps)

        return jax.lax.scan(take_step, states, jax.random.split(key, num_draws))[1]

    def starts(seed: int) -> np.ndarray:
        return flat.starts(seed, threads * chains).reshape(threads, chains, -1)

    return _compile_phases(warm_up, draw, starts, flat, threads)


PEERS: dict[str, Callable] = {
    "BlackJAX ChEES": build_blackjax_chees,
    "NumPyro dense": partial(build_numpyro_nuts, dense=True),
    "NumPyro diagonal": partial(build_numpyro_nuts, dense=False),
}


def build_peer(name: str, posterior: Posterior, num_draws: int, dtype: str) -> Run:
    with jax.enable_x64(dtype == "float64"):
        return PEERS[name](FlatPosterior(posterior), num_draws)
