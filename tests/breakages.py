"""Mutation tests: inject plausible bugs, and check a test fails. Run: python -m tests.breakages [TEXT...]

Each breakage is applied to a copy of the project. TEXT selects those whose names contain it.
"""

import re
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).parents[1]

# For each file of the package, the tests to run, and each breakage's text before and after.
BREAKAGES = {
    ("kernels/metropolis.py", "kernels/test_continuous_targets.py"): {
        "Hastings term inverted": ("(log_reverse - log_forward)", "(log_forward - log_reverse)"),
        "proposal and acceptance share a key": (
            "keys.log_uniform(accept_key,",
            "keys.log_uniform(jax.random.split(proposal_key)[0],",
        ),
        "density of a rejected proposal kept": (
            "proposed, current), info",
            "proposed, current)._replace(logdensity=proposed.logdensity), info",
        ),
    },
    ("kernels/random_walk.py", "kernels/test_continuous_targets.py"): {
        "one jump for all entries": (
            "keys.normal(key, (steps, len(self.scale), *chains))",
            "keys.normal(key, (steps, 1, *chains)).repeat(len(self.scale), 1)",
        ),
    },
    ("kernels/lattice_walk.py", "kernels/test_finite_targets.py"): {
        "lattice walk clipped at the edge": ("x > self.high, x - width", "x > self.high, self.high"),
    },
    ("kernels/traced.py", "kernels/test_public_interface.py"): {
        "a user's kernel reuses a key": (
            "keys.draw_key_data(key, steps, chains)",
            "keys.draw_key_data(key, 1, chains).repeat(steps, 0)",
        ),
        "a user's kernel drops the Jacobian": ("(position) + log_jacobian", "(position)"),
    },
    ("kernels/unconstrained.py", "test_constraints.py"): {
        "Jacobian dropped": (".astype(vector.dtype) + log_jacobian", ".astype(vector.dtype)"),
        "Jacobian left in lp": ("inner.logdensity - log_jacobian", "inner.logdensity"),
    },
    ("kernels/hmc.py", "kernels/test_invariance.py kernels/test_hmc.py"): {
        "last momentum update omitted": ("update_momentum(momentum, latent_gradient, outer)", "momentum"),
        "stale gradient in the last momentum update": ("latent_gradient, outer", "state.gradient, outer"),
        "kinetic energy has the wrong sign": ("- kinetic_change + allowance", "+ kinetic_change + allowance"),
        "jitter reuses the acceptance draw": ("_jitter(*jitter)", "_jitter(jitter[0], log_uniform)"),
        "warm-up's allowance never ends": (
            "jnp.where(own.is_initial_phase, jnp.maximum(gain - 10, 0) / 2, 0)",
            "jnp.maximum(gain, 0) / 2",
        ),
    },
    ("kernels/gibbs.py", "kernels/test_gibbs.py"): {
        "stale density between blocks": ("(position, moved.logdensity,", "(position, state.logdensity,"),
        "blocks share a key": ("t.draw_noise(key, steps, chains)", "t.draw_noise(keys[0], steps, chains)"),
    },
    ("target.py", "kernels/test_gibbs.py"): {
        "a block's arguments in the wrong order": (
            "sorted(range(len(indices)), key=indices.__getitem__)",
            "indices",
        ),
    },
    ("kernels/exact.py", "kernels/test_gibbs.py"): {
        "Exact keeps the old density": (
            "self.init(self.redraw(noise, state.position))",
            "state._replace(position=self.redraw(noise, state.position))",
        ),
    },
    ("kernels/enumeration.py", "kernels/test_invariance.py kernels/test_gibbs.py"): {
        "elements share a uniform": (
            "keys.uniform(key, flat.shape, float)",
            "keys.uniform(key, (1,), float).repeat(len(flat))",
        ),
    },
    ("kernels/ladder.py", "kernels/test_tempered.py"): {
        "swap has the wrong sign": ("log_ratios[:-1] - log_ratios[1:]", "log_ratios[1:] - log_ratios[:-1]"),
        "swap omits the reference": ("replicas.logdensity - replicas.log_reference", "replicas.logdensity"),
        "rung starts from the untempered density": ("(logdensity=tempered)", "(logdensity=logdensity)"),
    },
    ("kernels/jumps.py", "kernels/test_tempered.py"): {
        "jump drops its Jacobian": (
            "+ new_log_jacobian - state.logdensity - log_jacobian",
            "- state.logdensity",
        ),
        "jump omits the modes' widths": (" + jnp.log(jnp.diagonal(inverse)).sum()", ""),
    },
    ("adaptation/step_size.py", "adaptation/test_mass_matrix.py"): {
        "step size ignores rare large errors": ("(is_accurate & is_stable)", "is_accurate"),
    },
    ("adaptation/mass_matrix.py", "adaptation/test_mass_matrix.py"): {
        "metric is the covariance, not its root": ("values[-1]) ** 0.25", "values[-1]) ** 0.5"),
    },
    ("adaptation/hamiltonian.py", "adaptation/test_hamiltonian.py"): {
        "trajectory ignores the widest direction": ("LENGTH * state.width *", "LENGTH *"),
        "divergences lengthen the step": ("factor * state.step_size", "state.step_size / factor"),
    },
    ("kernels/hmc.py", "adaptation/test_defaults.py"): {
        "reparameterisation's Jacobian dropped": ("state.logdensity + jacobian_change", "state.logdensity"),
    },
    ("kernels/hmc.py", "test_modes.py"): {
        "a trajectory may end in another mode's frame": ("jnp.where(is_inside,", "jnp.where(True,"),
    },
    ("runtime/rounds.py", "runtime/test_compiled_rounds.py"): {
        "compiled rounds never adapt": ("step == self.round_ends[index]", "False"),
    },
    ("adaptation/walk.py", "kernels/test_hmc.py"): {
        "walk's step size update has the wrong sign": ("np.exp(gain *", "np.exp(-gain *"),
    },
    ("adaptation/outliers.py", "adaptation/test_defaults.py"): {
        "outliers classified by log density alone": (
            "(-np.linalg.slogdet(factor)[1] < limits + allowance)",
            "True",
        ),
    },
    ("adaptation/ladder.py", "kernels/test_tempered.py"): {
        "temperatures never adapted": ("np.maximum(np.exp(logs[:-1]), 1e-30)", "betas[:-1]"),
    },
    ("adaptation/rungs.py", "kernels/test_tempered.py"): {
        "rungs' step size update has the wrong sign": ("math.exp(gain *", "math.exp(-gain *"),
    },
    ("runtime/chunk.py", "kernels/test_invariance.py"): {
        "every block of steps has the same noise": (
            "stream[:2], first, stream[2]",
            "stream[:2], 0, stream[2]",
        ),
    },
    ("runtime/placement.py", "runtime/test_options.py"): {
        "tiles share their random streams": ("np.uint32(tile * size)", "np.uint32(0)"),
    },
    ("random.py", "test_random.py"): {
        "gamma's boost reuses a key": (
            "log_uniform(jax.random.fold_in(key, 0),",
            "log_uniform(jax.random.split(jax.random.fold_in(key, 1))[0],",
        ),
    },
    ("models/hmm/rows.py", "models/test_hmm_sweeps.py"): {
        "transitions counted across sequences": (
            "jnp.where(tokens.is_first, size, jnp.roll(states, 1))",
            "jnp.roll(states, 1).at[0].set(size)",
        ),
    },
    ("models/hmm/states.py", "models/test_hmm_sweeps.py"): {
        "backward step reads the matrix transposed": ("jnp.vstack([transition.T,", "jnp.vstack([transition,"),
    },
    ("models/ising/model.py", "models/test_ising.py"): {
        "Ising's factor of two dropped": ("jnp.exp(-2 * local_field)", "jnp.exp(-local_field)"),
    },
    ("estimators/couplings.py", "estimators/test_mixing_time.py"): {
        "coupling's reflection omitted": ("lead - 2 * along", "lead - 0 * along"),
    },
}


def run_breakage(name, source, tests, old, new):
    """The first test that fails, or None."""
    with tempfile.TemporaryDirectory() as directory:
        for part in "jaxmcmc", "experiments", "tests", "notebooks":
            shutil.copytree(ROOT / part, Path(directory, part))
        shutil.copy(ROOT / "pyproject.toml", directory)
        path = Path(directory, "jaxmcmc", source)
        path.write_text(path.read_text(encoding="utf-8").replace(old, new, 1), encoding="utf-8")
        command = [
            sys.executable,
            "-m",
            "pytest",
            "-xq",
            "--tb=no",
            *(f"tests/{each}" for each in tests.split()),
        ]
        failed = re.search(
            r"FAILED tests/(\S+)(.*)",
            subprocess.run(command, cwd=directory, capture_output=True, text=True).stdout,
        )
    print(f"{name}: {failed[1] + failed[2] if failed else 'NOT DETECTED'}", flush=True)
    return failed


if __name__ == "__main__":
    selected = [
        (name, *files, *change)
        for files, changes in BREAKAGES.items()
        for name, change in changes.items()
        if any(text in name for text in sys.argv[1:] or [""])
    ]
    with ThreadPoolExecutor(2) as pool:
        sys.exit(not all(list(pool.map(lambda each: run_breakage(*each), selected))))
