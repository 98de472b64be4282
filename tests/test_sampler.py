"""A `Sampler` compiles once, reads new data everywhere, and freezes everything else."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import stats

import jaxmcmc as jm
from jaxmcmc.testing import within_error
from tests.support import assert_same, has_moments, slow_except, standard_normal

Y, NEW_Y = np.linspace(-1, 1, 8), np.linspace(2, 5, 8)
GROUPS = np.arange(8) % 2
WALK = {"kernel": jm.RandomWalk(0.8), "num_chains": 64, "num_warmup": 200, "num_draws": 200, "seed": 0}


@pytest.fixture
def jax_events():
    """A list that grows whenever JAX traces, lowers or compiles a function."""
    events = []

    def record_event(event, seconds, **details):
        if event.startswith("/jax/core/compile/"):
            events.append((event, details))

    jax.monitoring.register_event_duration_secs_listener(record_event)
    yield events
    jax.monitoring.unregister_event_duration_listener(record_event)


def compute_logdensity(mu, data):
    return standard_normal(mu) + standard_normal(data["y"] - mu)


def normal_model(y, scale=1.0):
    numpyro.sample("y", dist.Normal(numpyro.sample("mu", dist.Normal()), scale), obs=y)


def build_pymc_sampler():
    pm = pytest.importorskip("pymc")
    with pm.Model() as model:
        pm.Normal("obs", pm.Normal("mu"), observed=pm.Data("y", Y))
    sampler = jm.Sampler.from_pymc(model, {"seed": 0})
    pm.set_data({"y": Y + 100}, model=model)  # must have no effect
    return sampler


CONSTRUCTORS = {
    "density": lambda: jm.Sampler(
        lambda p, data: compute_logdensity(p["mu"], data), {"mu": 0.0}, data={"y": Y}, seed=0
    ),
    "numpyro": lambda: jm.Sampler.from_numpyro(normal_model, Y, options={"seed": 0}),
    "pymc": build_pymc_sampler,
}


@pytest.mark.parametrize("name", CONSTRUCTORS)
def test_new_data_give_the_new_posterior_without_tracing_or_compiling(name, jax_events):
    sampler = CONSTRUCTORS[name]()
    first = sampler.sample()
    assert jax_events  # confirms that the fixture records events
    y, device_y = NEW_Y.copy(), NEW_Y
    if name != "pymc":  # a float64 run compiles a check of the first float32 input
        device_y = jnp.asarray(NEW_Y)
    jax_events.clear()
    second, third = sampler.sample({"y": y}, seed=1), sampler.sample({"y": device_y})
    assert_same(sampler.sample().draws, first.draws)
    assert jax_events == []
    assert (first.seed, second.seed) == (0, 1)
    for result, values in (first, Y), (second, NEW_Y), (third, NEW_Y):
        assert result.converged
        assert has_moments(result, {"mu": values.sum() / 9}, {"mu": 1 / 3})
    if name == "density":
        return
    y += 50
    for result, values in (first, Y), (pickle.loads(pickle.dumps(second)), NEW_Y):
        groups, site = result.to_arviz(), "y" if name == "numpyro" else "obs"
        np.testing.assert_array_equal(groups.observed_data[site], values)
        expected = stats.norm.logpdf(values, result.draws["mu"][..., None])
        np.testing.assert_allclose(groups.log_likelihood[site], expected, atol=1e-4)
        assert float(groups.posterior_predictive[site].mean()) == pytest.approx(values.sum() / 9, abs=0.05)


def draw_posterior(key, position, data):
    return data["y"].sum() / 9 + jax.random.normal(key) / 3


KERNELS = {
    "Gibbs": jm.Gibbs({"a": jm.HMC(), "b": jm.Exact(draw_posterior)}),
    "Tempered": jm.Tempered(),
    "proposal": jm.Metropolis(  # reflects about the mean, so it is accepted only with the new data
        lambda key, p, data: {
            name: 2 * data["y"].sum() / 9 - p[name] + jax.random.normal(subkey) / 2
            for name, subkey in zip("ab", jax.random.split(key), strict=True)
        }
    ),
}


@pytest.mark.parametrize("name", slow_except(KERNELS, "Gibbs", "proposal"))
def test_every_kernel_reads_the_new_data(name):
    def logdensity(p, data):
        return compute_logdensity(p["a"], data) + compute_logdensity(p["b"], data)

    sampler = jm.Sampler(logdensity, {"a": 0.0, "b": 0.0}, data={"y": Y}, kernel=KERNELS[name], seed=0)
    result = sampler.sample({"y": NEW_Y})
    assert result.converged
    assert has_moments(result, dict.fromkeys("ab", NEW_Y.sum() / 9), dict.fromkeys("ab", 1 / 3))


def test_a_float64_restart_reads_the_new_data_and_the_frozen_closure():
    offset = np.zeros(1)

    def logdensity(x, data):
        return standard_normal(data["y"] - data["origin"] - x - offset)

    sampler = jm.Sampler(logdensity, 0.0, data={"y": Y, "origin": 0.0}, **WALK)
    offset += 30
    result = sampler.sample({"y": 1e9 + NEW_Y, "origin": 1e9})
    assert (result.dtype, result.converged) == ("float64", True)
    assert has_moments(result, NEW_Y.mean(), 8**-0.5)
    assert sampler.sample().dtype == "float32"


WRAPPERS = {
    "plain": lambda function: function,
    "jit": jax.jit,
    "cond": lambda function: lambda x: jax.lax.cond(x > 0, function, function, x),
}


@pytest.mark.parametrize("name", slow_except(WRAPPERS, "jit"))
def test_closures_default_data_and_init_are_frozen(name):
    shift, factor, y, init = (np.array(x, np.float32) for x in ([0, 0], [1], Y, 0))
    scalar, settings = np.zeros((), np.float32), {"center": 0.0}

    def logdensity(mu, y):
        return standard_normal(
            y - WRAPPERS[name](lambda x: x + jnp.sum(x * 0 + shift) + scalar)(mu) - settings["center"]
        )

    sampler = jm.Sampler(logdensity, init, data=y, keep=lambda mu: (factor * mu)[0], **WALK)
    for array in shift, factor, y, init, scalar:
        array += 1000
    settings["center"] = 7.0
    result = sampler.sample()
    assert (result.converged, result.dtype) == (True, "float32")
    assert has_moments(result, 0, 8**-0.5)


def test_a_retrace_for_more_rungs_rejects_a_changed_closure():
    center = np.zeros(1)
    model = jm.Sampler(
        lambda x: standard_normal(x - center), 0.0, kernel=jm.Tempered(), dtype="float32"
    )._model
    assert model._get_job(12).transition.replica_count == 12
    center += 1
    with pytest.raises(ValueError, match="has changed since the first trace"):
        model._get_job(13)


def test_one_array_may_be_two_leaves_and_a_closed_over_value():
    y = Y.astype(np.float32)

    def logdensity(x, data):
        return standard_normal(x - jnp.stack([data["a"], 2 * data["b"], 4 * (x * 0 + y)]).sum(axis=0).max())

    sampler = jm.Sampler(logdensity, 0.0, data={"a": y, "b": y}, **WALK | {"kernel": jm.RandomWalk(2.0)})
    for data, expected in (None, 7), ({"a": y + 1, "b": y + 3}, 14), (dict.fromkeys("ab", y - 1), 4):
        result = sampler.sample(data)
        assert within_error(result.mean, expected, result.mcse)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"y": np.ones(9)}, r"y has shape \(9,\), not \(8,\)"),
        ({"y": None}, "y is missing"),
        ({"z": Y}, "z is unexpected"),
        ({"y": Y + 1j}, r"representable as float64, but y\[0\]"),
        ({"y": np.array(list("abcdefgh"))}, "only numbers .* y is"),
        ({"group": GROUPS + 0.5}, r"representable as int64, but group\[0\] is 0.5"),
        ({"group": GROUPS + 1}, "index 2 is out of bounds .* length 2"),
        ({"y": np.r_[Y[:7], np.nan]}, r"y\[7\] is NaN"),
    ],
)
def test_invalid_data_are_reported_by_leaf(changes, message):
    data = {"y": Y, "group": GROUPS}
    sampler = jm.Sampler(lambda x, d: standard_normal(d["y"] - x[d["group"]]), np.zeros(2), data=data, **WALK)
    with pytest.raises((TypeError, ValueError, IndexError), match=message):
        sampler.sample(data | changes)


@pytest.mark.parametrize("transform", [jax.jit, jax.vmap])
def test_sampling_under_a_transformation_raises(transform):
    sampler = jm.Sampler(compute_logdensity, 0.0, data={"y": Y}, **WALK)
    for sample in (
        lambda y: sampler.sample({"y": y}),
        lambda y: jm.Sampler(compute_logdensity, 0.0, data={"y": y}),
        lambda y: jm.sample(compute_logdensity, 0.0, data={"y": y}),
        lambda y: jm.sample_numpyro(normal_model, y),
    ):
        with pytest.raises(TypeError, match=r"cannot run under jax.jit.*jm.Sampler.*kernel.bind"):
            transform(sample)(np.ones((3, 8)))


def counts_model(group, table, row, mask, use_prior=True):
    rate = numpyro.sample("rate", dist.Gamma(2 if use_prior else 1, 1).expand([len(np.unique(group))]))
    with numpyro.plate("row", table["size"]), numpyro.handlers.mask(mask=mask):
        numpyro.deterministic("fitted", rate[group][row])
        numpyro.sample("counts", dist.Poisson(rate[group][row]), obs=table["counts"])


@pytest.fixture(scope="module")
def counts_sampler():
    table = {"counts": np.arange(8), "size": 8}
    return jm.Sampler.from_numpyro(
        counts_model, GROUPS, table, np.arange(8), mask=np.ones(8, bool), options={"seed": 0}
    )


def test_numpyro_masks_indices_and_dict_entries_are_replaced(counts_sampler):
    counts, mask, row = np.r_[-1, np.arange(7) * 3], np.arange(8) > 0, np.arange(8)[::-1]
    result = counts_sampler.sample(
        {"table": {"counts": counts, "size": 8}, "mask": mask, "row": list(row), "group": GROUPS}
    )
    totals, sizes = (np.bincount(GROUPS[row][mask], weights) for weights in (counts[mask], None))
    assert within_error(result.mean["rate"], (2 + totals) / (1 + sizes), result.mcse["rate"])
    assert_same(result.draws["fitted"], result.draws["rate"][..., GROUPS[row]])
    groups = result.to_arviz()
    assert list(groups.log_likelihood["counts_row"]) == list(range(1, 8))
    assert list(groups.observed_data["counts"]) == list(counts[mask])


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"group": 1 - GROUPS}, "cannot replace 'group'.* concrete value"),
        ({"table": {"size": 9}}, "cannot replace 'table.size'"),
        (
            {"count": GROUPS},
            r"names 'count', but the replaceable inputs are \['mask', 'row', 'table.counts'\]",
        ),
        (GROUPS, "data must be a dict"),
        ({"row": np.arange(9)}, r"row has shape \(9,\)"),
        ({"row": np.arange(1, 9)}, "index 8 is out of bounds"),
        ({"table": {"counts": np.arange(8) - 1}}, r"counts\[0\] is -1"),
    ],
)
def test_numpyro_invalid_data_are_reported(counts_sampler, data, message):
    with pytest.raises((TypeError, ValueError, IndexError), match=message):
        counts_sampler.sample(data)


@pytest.mark.parametrize("is_reusable", slow_except([False, True], False))
def test_numpyro_model_may_branch_on_its_data(is_reusable):
    def model(y, scale):
        normal_model(y if y.sum() > 0 else -y, numpyro.param("scale", scale))

    if is_reusable:
        result = jm.Sampler.from_numpyro(model, -NEW_Y, 9.0, options=WALK).sample({"scale": 1.0})
    else:
        result = jm.sample_numpyro(model, -NEW_Y, 1.0, options=WALK)
    assert within_error(result.mean["mu"], NEW_Y.sum() / 9, result.mcse["mu"])


def test_numpyro_missing_values_in_new_data_are_reported():
    with pytest.raises(ValueError, match=r"y\[7\] is NaN"):
        CONSTRUCTORS["numpyro"]().sample({"y": np.r_[Y[:7], np.nan]})


@pytest.mark.slow
def test_pymc_new_data_are_validated():
    pm = pytest.importorskip("pymc")
    with pm.Model() as model:
        rate = pm.Gamma("rate", 2, 1, shape=2)
        pm.Deterministic("ramp", rate[0] * pm.math.ones((pm.Data("length", np.int32(3)),)))
        mean = rate[pm.Data("group", GROUPS)] * pm.Data("exposure", np.ones(8))
        pm.Poisson("counts", mean, observed=pm.Data("y", np.arange(8)))
    sampler = jm.Sampler.from_pymc(model, {"seed": 0})
    for data, message in (
        ({"length": 4}, "cannot replace 'length'"),
        ({"group": GROUPS + 1}, "index 2 is out of bounds"),
        ({"y": np.arange(8) - 1}, r"counts\[0\] is -1"),
        ({"exposure": np.r_[np.nan, np.ones(7)]}, r"exposure\[0\] is NaN"),
    ):
        with pytest.raises((ValueError, IndexError), match=message):
            sampler.sample(data)
    result = sampler.sample({"group": 1 - GROUPS, "exposure": np.full(8, 2)})
    assert within_error(result.mean["rate"], np.array([18, 14]) / 9, result.mcse["rate"])
