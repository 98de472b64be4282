"""`jm.Kernel` and `jm.Adaptation` with the notebook's MALA, the options of `jm.HMC`, and tuned kernels."""

import json
import shutil
from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import jaxmcmc as jm
from jaxmcmc.checkpoint.saving import Checkpoint
from jaxmcmc.testing import follows, mean_is
from tests.support import (
    ROOT,
    assert_same,
    collect_outputs,
    gamma3,
    has_diagnostic,
    has_moments,
    read_outputs,
    slow_except,
    standard_normal,
    start_python,
)

CELLS = json.loads((ROOT / "notebooks/own_kernel.ipynb").read_text(encoding="utf-8"))["cells"]
MALA_SOURCE = next("".join(cell["source"]) for cell in CELLS if "class MALA(jm.Kernel):\n" in cell["source"])
exec(MALA_SOURCE, NOTEBOOK := {"jax": jax, "jnp": jnp, "np": np, "jm": jm})
MALA = NOTEBOOK["MALA"]

INIT, CONSTRAINTS = {"rate": 1.0, "x": 0.0}, {"rate": jm.constraints.positive}
MEAN, SD = {"rate": 3, "x": 15}, {"rate": np.sqrt(3), "x": 10}


class BiasedMALA(MALA):
    def compute_hastings_term(self, noise, reverse_noise):
        return 0.0


def compute_logdensity(p):
    return gamma3(p["rate"]) + standard_normal(p["x"] / 5 - p["rate"])


def sample_with(kernel, **options):
    defaults = {"constraints": CONSTRAINTS, "num_chains": 128, "seed": 0}
    return jm.sample(compute_logdensity, INIT, kernel=kernel, **defaults | options)


KERNELS = {
    "MALA": MALA(),
    "HMC": jm.HMC(),
    "RandomWalk": jm.RandomWalk(),
    "Gibbs": jm.Gibbs({"rate": MALA(), "x": jm.HMC()}),
    "Tempered": jm.Tempered(MALA(), num_rungs=4),
}


@cache
def get_result(name):
    return sample_with(KERNELS[name])


def run_bound_chains(chain, init):
    def run_chain(key):
        keys = jax.random.split(key, 400)
        return jax.lax.scan(lambda state, key: chain.step(key, state), chain.init(init), keys)

    return jax.jit(jax.vmap(run_chain))(jax.random.split(jax.random.key(0), 2000))


def test_the_notebook_defines_mala_in_under_40_lines():
    assert len(MALA_SOURCE.splitlines()) < 40


@pytest.mark.parametrize("name", slow_except(["MALA", "Gibbs", "Tempered"], "MALA", "Gibbs"))
def test_mala_matches_exact_moments_under_constraints(name):
    result = get_result(name)
    assert result.converged, result.problems
    assert has_moments(result, MEAN, SD)
    expected = compute_logdensity(jax.tree.map(lambda leaf: leaf[0, -1], result.draws))
    assert result.stats["lp"][0, -1] == pytest.approx(float(expected), abs=1e-4)
    rate = result.stats["acceptance_rate_rate" if name == "Gibbs" else "acceptance_rate"]
    assert rate.mean() == pytest.approx(0.574, abs=0.1)


def test_a_missing_hastings_term_is_detected():
    assert not has_moments(sample_with(BiasedMALA(), num_warmup=300, num_draws=500), MEAN, SD)


def test_gradient_count_sums_the_step_infos():
    result = sample_with(MALA(), num_warmup=40, num_draws=10)
    assert 128 * 50 <= result.gradient_count <= 128 * 60  # the rest are at the starts and in probes


def test_mala_gets_diagnostics():
    def logdensity(x):
        return jnp.logaddexp(standard_normal(x - 20), standard_normal(x + 20))

    init = jm.PerChain(np.tile([-20.0, 20.0], 32))
    result = jm.sample(logdensity, init, kernel=MALA(), num_warmup=60, num_draws=100, seed=0)
    assert not result.converged
    assert has_diagnostic(result, "high_rhat")


def test_mala_resumes_to_the_same_bits(tmp_path, monkeypatch):
    copies, save = [], Checkpoint.save

    def save_and_copy(self, state, wait):
        save(self, state, wait=True)
        copies.append(shutil.copytree(tmp_path / "run", tmp_path / str(len(copies))))

    sizes = {"num_warmup": 40, "num_draws": 30}
    with monkeypatch.context() as patch:
        patch.setattr(Checkpoint, "save", save_and_copy)
        patch.setattr(Checkpoint, "is_due", lambda self: True)
        sample_with(MALA(), checkpoint=tmp_path / "run", **sizes)
    expected, resumed = collect_outputs(sample_with(MALA(), **sizes)), copies[1 :: len(copies) // 4]
    assert any(0 < jm.load(directory).num_warmup < 40 for directory in resumed)
    for directory in resumed:
        assert_same(collect_outputs(sample_with(MALA(), checkpoint=directory, **sizes)), expected)


@pytest.mark.slow
def test_mala_is_sharded_over_devices():
    (output,) = read_outputs(start_python("-m", __name__, JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="4"))
    assert output.splitlines()[-1] == "4 True True"


class Scripted(jm.Kernel):
    def __init__(self, step):
        self.step = step

    def take_step(self, key, state, params, target):
        return self.step(state)


INFO = jm.StepInfo(1.0)


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda s: (s._replace(position=jnp.zeros(3)), INFO), r"shape of position, \(2,\).*\(3,\)"),
        (lambda s: (s._replace(position=s.position > 0), INFO), "dtype of position, float32.*bool"),
        (lambda s: (s._replace(logdensity=s.position), INFO), r"shape of logdensity, \(\).*\(2,\)"),
        (lambda s: (s._replace(gradient=s.position), INFO), "but returned PyTreeDef"),
        (lambda s: (s.position, INFO), "must return a jm.KernelState"),
        (lambda s: s, "a jm.KernelState and a jm.StepInfo"),
        (lambda s: (s, jm.StepInfo(s.position)), r"acceptance_rate has shape \(2,\)"),
        (lambda s: (s, jm.StepInfo(1.0, extras=1.0)), "a dict as StepInfo.extras, not 1.0"),
    ],
)
def test_an_invalid_step_is_rejected_before_compiling(step, message, compilations):
    with pytest.raises((TypeError, ValueError), match=f"Scripted.take_step.*{message}"):
        jm.sample(standard_normal, np.zeros(2), kernel=Scripted(step))
    assert not compilations


def test_a_kernel_without_take_step_is_rejected():
    with pytest.raises(TypeError, match="Kernel must define take_step"):
        jm.sample(standard_normal, 0.0, kernel=jm.Kernel())


def test_extras_and_divergences_reach_the_result():
    def step(state):
        info = jm.StepInfo(0.5, is_divergent=True, extras={"count": 3, "_hidden": 1.0})
        return state, info

    result = jm.sample(standard_normal, 0.0, kernel=Scripted(step), num_warmup=0, num_draws=8, seed=0)
    assert result.stats.keys() == {"acceptance_rate", "diverging", "count", "lp"}
    assert (result.stats["count"] == 3).all()
    assert has_diagnostic(result, "divergences")


def test_per_chain_params_reach_each_chain_and_their_median_is_the_tuned_value():
    class ChainIndex(jm.Adaptation):
        def init_state(self, chains):
            return np.arange(len(chains.logdensity), dtype=float)

        def update_state(self, state, chains, info):
            return state

        def get_params(self, state):
            return jm.PerChain(state)

    class ReportParams(jm.Kernel):
        def build_adaptation(self):
            return ChainIndex()

        def take_step(self, key, state, params, target):
            return state, jm.StepInfo(1.0, extras={"index": params})

    sizes = {"num_chains": 5, "num_warmup": 4, "num_draws": 2}
    result = jm.sample(standard_normal, 0.0, kernel=ReportParams(), seed=0, **sizes)
    assert result.stats["index"][:, -1].tolist() == [0, 1, 2, 3, 4]
    assert result.tuned_kernel.params == {"": 2}


SDS = np.array([1.0, 1.0, 2.0, 2.0, 4.0, 20.0])


def sample_gaussian(kernel):
    result = jm.sample(
        lambda x: standard_normal(x / SDS), 0 * SDS, kernel=kernel, num_chains=128, num_draws=200, seed=0
    )
    assert has_moments(result, 0, SDS)
    return result


def test_target_acceptance_is_a_lower_bound():
    def compute_acceptance(target):
        return sample_with(jm.HMC(target_acceptance=target), num_draws=100).stats["acceptance_rate"].mean()

    low, high = compute_acceptance(0.6), compute_acceptance(0.99)
    assert 0.55 < low < high
    assert high > 0.98


def test_a_given_step_size_is_used_in_every_draw():
    assert (sample_gaussian(jm.HMC(step_size=0.25)).stats["step_size"] == 0.25).all()


def test_a_given_inverse_mass_matrix_is_not_adapted():
    """With a unit metric a trajectory must cross 20 standard deviations of the narrowest coordinate."""
    assert sample_gaussian(jm.HMC(inverse_mass_matrix=1.0)).stats["n_steps"].mean() > 16
    assert sample_gaussian(jm.HMC(inverse_mass_matrix=SDS**2)).stats["n_steps"].mean() < 4


def test_a_dense_inverse_mass_matrix_is_the_tuned_kernels_metric():
    matrix = np.outer(SDS, SDS) * (0.3 + 0.7 * np.eye(6))
    params = sample_gaussian(jm.HMC(inverse_mass_matrix=matrix)).tuned_kernel.params[""]
    factor = params.metric.apply_factor(np.eye(6))
    np.testing.assert_allclose(factor @ factor.T, matrix, rtol=1e-5)


def test_max_gradient_count_limits_every_trajectory():
    assert (
        sample_gaussian(jm.HMC(max_gradient_count=11, inverse_mass_matrix=1.0)).stats["n_steps"].max() == 10
    )


@pytest.mark.slow
def test_reparameterize_decides_a_funnel_and_the_tuned_kernel_keeps_the_transform():
    def funnel(p):
        return standard_normal(p["v"] / 3) + standard_normal(p["x"] * jnp.exp(-p["v"] / 2)) - 2 * p["v"]

    init = {"v": 0.0, "x": np.zeros(4)}
    assert not jm.sample(funnel, init, kernel=jm.HMC(reparameterize=False), num_draws=64, seed=0).converged
    result = jm.sample(funnel, init, seed=0)
    assert result.converged
    state, _ = run_bound_chains(result.tuned_kernel.bind(funnel), init)
    assert follows(state.position["v"], stats.norm(0, 3))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target_acceptance": 1.0}, "target_acceptance.*1.0"),
        ({"target_acceptance": "high"}, "target_acceptance.*high"),
        ({"max_gradient_count": 1}, "max_gradient_count.*1"),
        ({"max_gradient_count": 2.5}, "max_gradient_count.*2.5"),
        ({"step_size": 0}, "step_size.*0"),
        ({"step_size": np.nan}, "step_size.*nan"),
        ({"step_size": np.inf}, "step_size.*inf"),
        ({"step_size": 0.1, "target_acceptance": 0.9}, "target_acceptance=0.9.*step_size=0.1"),
        ({"inverse_mass_matrix": np.array([1, -1])}, "inverse_mass_matrix.*-1"),
        ({"inverse_mass_matrix": np.ones((2, 2))}, "inverse_mass_matrix.*positive definite"),
        ({"inverse_mass_matrix": np.ones((2, 3))}, r"inverse_mass_matrix.*\(2, 3\)"),
        ({"inverse_mass_matrix": np.ones(3)}, r"inverse_mass_matrix.*\(2,\).*\(3,\)"),
        ({"reparameterize": "yes"}, "reparameterize.*yes"),
    ],
    ids=str,
)
def test_an_invalid_hmc_option_is_rejected_before_compiling(options, message, compilations):
    with pytest.raises((TypeError, ValueError), match=message):
        jm.sample(standard_normal, np.zeros(2), kernel=jm.HMC(**options))
    assert not compilations


@pytest.mark.parametrize("name", slow_except(KERNELS, "MALA"))
def test_a_tuned_kernel_samples_without_adapting(name):
    kernel = get_result(name).tuned_kernel
    assert not kernel.is_adaptive
    result = sample_with(kernel, num_warmup=300, num_draws=200)
    assert has_moments(result, MEAN, SD)
    assert result.tuned_kernel is kernel
    # Warm-up changes no parameter, so its transitions equal those of a run without one.
    unwarmed = sample_with(kernel, num_warmup=0, num_draws=500)
    assert_same(result.draws, jax.tree.map(lambda leaf: leaf[:, 300:], unwarmed.draws))


@pytest.mark.parametrize("name", slow_except(KERNELS, "HMC"))
def test_a_bound_tuned_kernel_runs_under_jit_scan_and_vmap(name):
    state, info = run_bound_chains(get_result(name).tuned_kernel.bind(compute_logdensity), INIT)
    rate, x = state.position["rate"], state.position["x"]
    assert follows(rate, stats.gamma(3))
    assert follows(x / 5 - rate, stats.norm)
    expected = get_result(name).stats["acceptance_rate"].mean()
    assert info.acceptance_rate[:, 200:].mean() == pytest.approx(expected, abs=0.03)


@pytest.mark.slow
def test_a_tuned_kernel_works_in_float64():
    result = sample_with(get_result("MALA").tuned_kernel, num_warmup=300, num_draws=200, dtype="float64")
    assert result.draws["x"].dtype == np.float64
    assert mean_is(result.draws["x"].mean(axis=1), MEAN["x"])


def test_a_tuned_kernel_rejects_other_shapes_and_constraints():
    kernel = get_result("MALA").tuned_kernel
    with pytest.raises(ValueError, match=r"shapes that the kernel was tuned for.*\(3,\)"):
        kernel.bind(compute_logdensity).init(INIT | {"x": np.zeros(3)})
    with pytest.raises(ValueError, match=r"constraints gives x the support .* tuned for no constraint"):
        sample_with(kernel, constraints={"x": jm.constraints.interval(-1, 1)})
    with pytest.raises(TypeError, match=r"bind result.tuned_kernel"):
        MALA().bind(compute_logdensity)


if __name__ == "__main__":
    result = sample_with(MALA())
    print(jax.device_count(), result.converged, has_moments(result, MEAN, SD))
