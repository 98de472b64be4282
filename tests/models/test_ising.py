import itertools

import numpy as np
import pytest
from scipy import special

import jaxmcmc as jm
from jaxmcmc.models import ising
from jaxmcmc.models.ising import graph
from jaxmcmc.testing import counts_follow, mean_is
from tests.support import has_diagnostic, slow_except

CYCLE = np.array([[0, 1], [1, 2], [2, 3], [3, 4], [4, 0]])
MIXED = np.array([0.8, -0.6, 0.5, 1.0, -0.9])
CASES = {
    "odd cycle": (CYCLE, 1.0, np.zeros(5), None),
    "mixed signs, and a site with no edges": (CYCLE, MIXED, np.linspace(-1, 1, 6), None),
    "complete, with an edge twice": (
        [*itertools.combinations(range(6), 2), (1, 0)],
        -0.3,
        np.full(6, 0.2),
        None,
    ),
    "Potts": (CYCLE, MIXED, np.random.default_rng(0).normal(0, 0.5, (5, 3)), 3),
}


def matches_enumeration(edges, weights, field, num_values):
    edges, size, values = np.array(edges), len(field), num_values or 2
    digits = np.array(list(itertools.product(range(values), repeat=size)))
    same = digits[:, edges[:, 0]] == digits[:, edges[:, 1]]
    if num_values:
        exact = 0.5 * ((same * weights).sum(axis=1) + field[np.arange(size), digits].sum(axis=1))
    else:
        exact = 0.5 * (((2 * same - 1) * weights).sum(axis=1) + (2 * digits - 1) @ field)
    options = {"num_chains": 100_000, "num_warmup": 60, "num_draws": 1, "seed": 0}
    result = ising.sample(edges, weights, field, inverse_temperature=0.5, num_values=num_values, **options)
    final_states = np.ravel_multi_index(np.maximum(result.draws[:, 0], 0).T, [values] * size)
    np.testing.assert_allclose(result.stats["lp"][:, 0], exact[final_states], atol=1e-5)
    return counts_follow(np.bincount(final_states, minlength=len(exact)), special.softmax(exact))


@pytest.mark.parametrize("name", slow_except(CASES, "mixed signs, and a site with no edges", "Potts"))
def test_small_graphs_match_enumeration(name):
    assert matches_enumeration(*CASES[name])


@pytest.mark.parametrize("name", slow_except(["odd cycle", "Potts"], "Potts"))
def test_two_colours_on_an_odd_cycle_are_detected(name, monkeypatch):
    monkeypatch.setattr(graph, "colour", lambda edges, size: np.arange(size) % 2)
    assert not matches_enumeration(*CASES[name])


@pytest.mark.parametrize("num_values", [None, 3])
@pytest.mark.slow
def test_a_tree_with_a_hub_has_independent_edges(num_values):
    rng = np.random.default_rng(0)
    edges = np.array([(0 if site < 100 else rng.integers(site), site) for site in range(1, 400)])
    weights = rng.uniform(-0.15, 0.15, len(edges))
    result = ising.sample(edges, weights, num_values=num_values, seed=0)
    agree = (result.draws[..., edges[:, 0]] == result.draws[..., edges[:, 1]]).mean(axis=1)
    assert mean_is(agree, special.expit(weights - np.log(2) if num_values else 2 * weights))
    assert result.converged


def test_a_lattice_has_the_exact_energy():
    result = ising.sample(ising.lattice(4, 4), inverse_temperature=0.4, seed=0)
    assert mean_is(-result.stats["lp"].mean(axis=1) / (0.4 * 16), -1.379116)  # by Kaufman's formula
    assert result.converged
    assert set(result.draws.ravel()) == {-1, 1}


@pytest.mark.parametrize("side", slow_except([8, 20], 20))
def test_a_cold_lattice_fails_unless_per_chain_starts_select_one_phase(side):
    options = {"inverse_temperature": 0.7, "num_warmup": 1000, "num_draws": 200, "seed": 0}
    assert has_diagnostic(ising.sample(ising.lattice(side, side), **options), "high_rhat")
    assert not ising.sample(ising.lattice(side, side), init=1, **options).converged
    all_down = jm.PerChain(-np.ones((64, side * side)))
    assert ising.sample(ising.lattice(side, side), init=all_down, **options).mean.max() < -0.9


@pytest.mark.parametrize("case", range(10))
def test_stages_hold_each_site_once_and_never_two_neighbours(case):
    rng = np.random.default_rng(case)
    size = rng.integers(2, 3000)
    edges = (size * rng.random((rng.integers(1, 5 * size), 2)) ** 3).astype(int)
    edges = edges[edges[:, 0] != edges[:, 1]]
    plans = graph.plan_stages(edges, np.ones(len(edges)), np.zeros(size))
    stages = [sites[sites < size] for plan in plans for sites in plan.sites]
    assert sorted(np.concatenate(stages)) == list(range(size))
    stage_indices = np.repeat(range(len(stages)), list(map(len, stages)))[np.argsort(np.concatenate(stages))]
    assert (stage_indices[edges[:, 0]] != stage_indices[edges[:, 1]]).all()
    assert sum(plan.weights.size for plan in plans) <= 5 * (len(edges) + size)


@pytest.mark.parametrize(
    ("shape", "periodic", "count"),
    [((3, 4), True, 24), ((3, 4), False, 17), ((2, 2), True, 4), ((1, 5), True, 5)],
)
def test_a_lattice_lists_each_edge_once(shape, periodic, count):
    edges = ising.lattice(*shape, periodic)
    assert len(edges) == len({frozenset(edge) for edge in edges.tolist() if edge[0] != edge[1]}) == count


def test_a_graph_with_no_edges():
    result = ising.sample([], field=[0.5, -1], seed=0)
    assert mean_is(result.draws.mean(axis=1), np.tanh([0.5, -1]))


@pytest.mark.parametrize(
    ("edges", "options", "message"),
    [
        ([[0, -1]], {}, r"edges\[0, 1\] is -1"),
        ([[0, 1], [1, 3]], {"field": np.zeros(3)}, r"from 0 to 2, but edges\[1, 1\] is 3"),
        ([[0, 1.5]], {}, "edges must be integers"),
        ([[0, 10**12]], {}, "edges must be integers from 0 to 16,777,215"),
        ([[0, 1], [2, 2]], {}, r"edges\[1\] joins site 2 to itself"),
        ([0, 1, 2], {}, r"shaped \(edge, 2\)"),
        ([], {}, "Pass num_sites"),
        (CYCLE, {"weights": [1, 2]}, "weights must be a number, or one per edge"),
        (CYCLE, {"field": np.nan}, "field must be finite"),
        (CYCLE, {"field": 1.0, "num_values": 3}, "each of the 3 Potts values"),
        (CYCLE, {"inverse_temperature": np.inf}, "inverse_temperature must be finite"),
        (CYCLE, {"num_values": 1}, "num_values must be at least 2"),
        (CYCLE, {"init": 0}, "init must be -1 or 1"),
        (CYCLE, {"init": jm.PerChain(np.ones((4, 6)))}, "init must have a value per site"),
    ],
)
def test_bad_input(edges, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ising.sample(edges, **options)
