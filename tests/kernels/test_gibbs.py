"""Sweeps over a mixed target: z ~ Bernoulli(0.7), x ~ N(2z - 1, 1), y ~ N(x, 0.5)."""

import itertools

import blackjax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import jaxmcmc as jm
from jaxmcmc.kernels import gibbs
from jaxmcmc.testing import counts_follow, follows, mean_is, step_from, within_error
from tests.support import assert_same, has_diagnostic, slow_except

ORIGIN = {"z": 0, "x": 0, "y": 0}
BINARY, WALK = jm.Enumerate([0, 1]), jm.RandomWalk(1.0)


def logdensity(p):
    return (
        jnp.log(jnp.array([0.3, 0.7]))[p["z"]]
        - (p["x"] - 2 * p["z"] + 1) ** 2 / 2
        - 2 * (p["y"] - p["x"]) ** 2
    )


def draw_y(key, p):
    return p["x"] + 0.5 * jax.random.normal(key)


def draw_x_and_y(key, p):
    first, second = jax.random.split(key)
    x = 2 * p["z"] - 1 + jax.random.normal(first)
    return x, draw_y(second, {"x": x})


def flip(key, z):
    return 1 - z


BLOCKS = {"y": jm.Exact(draw_y), "x": WALK, "z": BINARY}
CORRECT = {
    "fixed": jm.Gibbs(BLOCKS),
    "shuffled": jm.Gibbs(BLOCKS, order="shuffled"),
    "nested": jm.Gibbs({("x", "y"): jm.Gibbs({"x": WALK, "y": WALK}, "shuffled"), "z": jm.Metropolis(flip)}),
    "joint draw": jm.Gibbs({("x", "y"): jm.Exact(draw_x_and_y), "z": BINARY, "x": WALK}),
    "gradients": jm.Gibbs({"z": BINARY, ("x", "y"): jm.Adapter(lambda f: blackjax.mala(f, 0.2))}),
}


def is_invariant(kernel):
    rng = np.random.default_rng(0)
    z = (rng.random(60_000) < 0.7).astype(int)
    x = rng.normal(2 * z - 1)
    start = {"z": z, "x": x, "y": rng.normal(x, 0.5)}
    end = step_from(start, kernel, logdensity, steps=8)
    assert all(
        (end[name] != np.float32(start[name])).mean() > 0.1 for name in end
    )  # the identity kernel is invariant too
    noises = end["x"] - 2 * end["z"] + 1, 2 * (end["y"] - end["x"])
    return mean_is(end["z"], 0.7) and all(follows(noise, stats.norm) for noise in noises)


@pytest.mark.parametrize("name", slow_except(CORRECT, "fixed", "shuffled", "nested", "gradients"))
def test_a_sweep_keeps_the_target(name):
    assert is_invariant(CORRECT[name])


def test_a_wrong_conditional_is_detected():
    wide = jm.Exact(lambda key, p: p["x"] + 0.55 * jax.random.normal(key))
    assert not is_invariant(jm.Gibbs({**BLOCKS, "y": wide}))


def test_a_stale_density_is_detected(monkeypatch):
    @jax.tree_util.register_dataclass
    @gibbs.dataclass(frozen=True)
    class Stale(gibbs.Sweep):
        def _update_block(self, index, noise, state):
            moved, info = super()._update_block(index, noise, state)
            return (moved if index else moved._replace(logdensity=state.logdensity)), info

    monkeypatch.setattr(gibbs, "Sweep", Stale)
    assert not is_invariant(CORRECT["fixed"])


def test_one_call_gives_the_exact_answer_and_each_blocks_acceptance():
    result = jm.sample(logdensity, ORIGIN, kernel=CORRECT["fixed"], seed=0)
    assert (result.converged, result.problems) == (True, [])
    assert {name: draws.dtype.kind for name, draws in result.draws.items()} == {"z": "i", "x": "f", "y": "f"}
    for name, exact in {"z": 0.7, "x": 0.4, "y": 0.4}.items():
        assert within_error(result.mean[name], exact, result.mcse[name])
    assert mean_is(((result.draws["x"] - 0.4) ** 2).mean(axis=1), 1.84)
    np.testing.assert_allclose(result.stats["lp"], result.map(logdensity), atol=1e-4)

    rate = 2 / np.pi * np.arctan(2 / np.sqrt(5))  # of a unit jump on a normal with precision 5
    assert mean_is(result.stats["acceptance_rate_x"].mean(axis=1), rate)
    assert mean_is(result.stats["acceptance_rate"].mean(axis=1), (2 + rate) / 3)
    assert (result.stats["acceptance_rate_y"] == 1).all()


def test_each_chain_draws_a_new_order_for_each_sweep():
    counter = jm.Exact(lambda key, p: 1 + jnp.max(jnp.stack(list(p.values()))))
    kernel = jm.Gibbs(dict.fromkeys("abc", counter), order="shuffled")
    sizes = {"num_chains": 5000, "num_warmup": 0, "num_draws": 2}
    result = jm.sample(None, dict.fromkeys("abc", 0), kernel=kernel, seed=0, **sizes)
    times = np.stack(list(result.draws.values()), axis=-1)
    assert (np.sort(times) == [[1, 2, 3], [4, 5, 6]]).all()
    _, counts = np.unique(times.reshape(5000, 6), axis=0, return_counts=True)
    assert counts_follow(counts, np.full(36, 1 / 36))
    assert "lp" not in result.stats


VALUES = np.array([-1, 0, 3])
COUPLINGS = np.array([[0, 0.3, -0.1], [0, -0.05, 0.2], [0, 0, 0.02]])


@pytest.mark.parametrize(("temperature", "is_correct"), [(1, True), (1.1, False)])
def test_enumerate_matches_the_enumerated_target(temperature, is_correct):
    def energy(p, couplings):
        x = jnp.append(p["pair"], p["last"])
        return jnp.where(x[0] + x[2] == 6, -jnp.inf, x @ couplings @ x)

    states = np.array(list(itertools.product(VALUES, repeat=3)))
    weights = np.exp([energy({"pair": x[:2], "last": x[2]}, COUPLINGS) for x in states], dtype=float)
    options = {"kernel": jm.Enumerate(VALUES), "num_chains": 200_000, "num_warmup": 40, "num_draws": 1}
    init = {"pair": np.zeros(2), "last": 0}
    draws = jm.sample(energy, init, data=COUPLINGS / temperature, seed=0, **options).draws
    ends = np.searchsorted(VALUES, np.c_[draws["pair"][:, 0], draws["last"]]) @ [9, 3, 1]
    assert counts_follow(np.bincount(ends, minlength=27), weights / weights.sum()) == is_correct


def all_equal(x):
    return jnp.where(jnp.all(x == x[0]), 0.0, -jnp.inf)


def test_enumerate_disperses_its_starts_to_reveal_modes():
    options = {"kernel": BINARY, "num_chains": 64, "num_warmup": 10, "num_draws": 50, "seed": 0}
    result = jm.sample(all_equal, np.zeros(2), **options)
    assert set(result.draws[:, 0, 0]) == {0, 1}
    assert not result.converged
    assert not jm.sample(all_equal, jm.PerChain(np.zeros((64, 2))), **options).draws.any()


def test_a_start_that_dispersal_would_put_outside_the_support_is_kept():
    sizes = {"num_chains": 64, "num_warmup": 0, "num_draws": 1}
    assert jm.sample(all_equal, np.ones(40), kernel=BINARY, seed=0, **sizes).draws.all()


def test_discrete_entries_that_never_moved_are_listed():
    kernel = jm.Gibbs({"z": BINARY, "x": WALK})
    init = {"z": np.zeros(3, int), "x": 0.0}
    result = jm.sample(lambda p: p["z"] @ jnp.array([0, 99, 1]) - p["x"] ** 2, init, kernel=kernel, seed=0)
    assert result.converged
    assert has_diagnostic(result, "constant_variable", "z[1]", "note")


def test_enumerate_skips_and_reports_non_finite_densities():
    table = jnp.array([0, 1, jnp.nan, jnp.inf])
    result = jm.sample(lambda k: table[k], 0, kernel=jm.Enumerate(range(4)), num_draws=50, seed=0)
    assert set(result.draws.ravel()) == {0, 1}
    assert has_diagnostic(result, "nan_density", severity="note")
    assert has_diagnostic(result, "infinite_density")


def test_a_draw_that_is_nan_fails_convergence():
    kernel = jm.Exact(lambda key, x: jnp.log(jax.random.normal(key) + 2))
    assert not jm.sample(None, 0.0, kernel=kernel, num_warmup=0, num_draws=100, seed=0).converged


def test_new_data_compiles_nothing_and_reaches_the_draw(compilations):
    kernel = jm.Gibbs({"p": jm.Exact(lambda key, _, heads: jm.random.beta(key, 1 + heads, 11 - heads))})
    for heads in 2, 9:
        compilations.clear()
        result = jm.sample(None, {"p": 0.5}, data=heads, kernel=kernel, num_draws=100, seed=0)
        assert follows(result.draws["p"].ravel(), stats.beta(1 + heads, 11 - heads))
    assert compilations == []


def test_a_density_that_no_kernel_reads_is_still_stored_for_each_draw():
    kernel = jm.Exact(lambda key, x: jax.random.normal(key, (3,)))
    result = jm.sample(lambda x: 1e6 - x @ x / 2, np.zeros(3), kernel=kernel, num_draws=70, thin=3, seed=0)
    assert (result.converged, result.dtype) == (True, "float32")
    np.testing.assert_allclose(result.stats["lp"], 1e6 - (result.draws**2).sum(axis=-1) / 2, atol=0.2)


def test_blocks_within_a_dict_entry():
    inner = jm.Gibbs({"a": jm.Exact(lambda key, p: p["b"] + p["a"]["b"]), "b": jm.Exact(lambda key, p: 7)})
    kernel = jm.Gibbs({"a": inner, "b": jm.Exact(lambda key, p: 10 * p["a"]["a"])})
    chain = kernel.bind(None)
    state, info = chain.step(jax.random.key(0), chain.init({"a": {"a": 0, "b": 1}, "b": 2}))
    assert_same(jax.tree.map(int, state.position), {"a": {"a": 3, "b": 7}, "b": 30})
    assert info.by_block.keys() == {"a", "a.a", "a.b", "b"}


@pytest.mark.parametrize("name", slow_except(["shuffled", "nested"], "nested"))
def test_bind_works_under_the_users_scan_and_vmap(name):
    chain = CORRECT[name].bind(logdensity)

    def run(key):
        return jax.lax.scan(lambda s, k: chain.step(k, s), chain.init(ORIGIN), jax.random.split(key, 500))[0]

    end = jax.jit(jax.vmap(run))(jax.random.split(jax.random.key(0), 4000)).position
    assert mean_is(np.c_[end["z"], end["x"]], [0.7, 0.4])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: jm.Gibbs({**BLOCKS, "w": WALK}), "'w' names no numbers"),
        (lambda: jm.Gibbs({"x": WALK, "z": BINARY}), "'y' is in no block"),
        (lambda: jm.Gibbs({**BLOCKS, "x": jm.Gibbs({"x": WALK})}), "Gibbs needs a dict position"),
        (
            lambda: jm.Gibbs({**BLOCKS, "y": jm.Exact(lambda key, p: jnp.zeros(2))}),
            r"shape of y, \(\).* \(2,\)",
        ),
        (lambda: jm.Gibbs({**BLOCKS, "y": jm.Exact(lambda key, p: p)}), "draw must return a position"),
        (lambda: jm.Gibbs({**BLOCKS, "y": jm.Exact(lambda p: 0.0)}), r"draw must take \(key, position\)"),
        (lambda: jm.Gibbs({**BLOCKS, "y": draw_y}), "block 'y' must be a kernel.*jm.Exact"),
        (lambda: jm.Gibbs({("x", "x"): WALK}), "each once"),
        (lambda: jm.Gibbs({}), "blocks must be a dict"),
        (lambda: jm.Gibbs(BLOCKS, "random"), "order must be"),
        (lambda: jm.Enumerate(3), "values must list"),
        (lambda: jm.Enumerate([]), "values must be a flat list"),
        (lambda: jm.Enumerate([0, 1, 1]), "values must be distinct"),
        (lambda: jm.Enumerate(range(10**12)), "values must number at most"),
    ],
)
def test_bad_input(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jm.sample(logdensity, ORIGIN, kernel=make())
