"""Batching with the chain axis last must agree with `jax.vmap`."""

from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import sparse
from jax.scipy import linalg, special, stats

from jaxmcmc.batching.interpreter import requires_vmap
from jaxmcmc.batching.sums import MIN_FOLDED_TERMS
from jaxmcmc.keys import wrap
from jaxmcmc.tracing import trace
from tests.support import slow_except

RNG = np.random.default_rng(0)
MATRIX, INDEX = RNG.normal(size=(3, 4)).astype(np.float32), np.array([2, 0, 3, 3, 1])
SHAPE = (3, 4)


@jax.custom_vjp
def multiply_by_two(x):
    return 2 * x


multiply_by_two.defvjp(lambda x: (2 * x, None), lambda _, g: (2 * g,))


def accumulate_in_reference(x):
    total = jax.new_ref(jnp.zeros(4))
    lax.fori_loop(0, 3, lambda i, _: jax.ref.addupdate(total, ..., x[i]), None)
    return total[...]


def count_until_all_are_large(x):
    def take_step(carry):
        return eqx.internal.nonbatchable(carry[0]) + 1, 2 * carry[1]

    return lax.while_loop(
        lambda carry: eqx.internal.unvmap_any(carry[1] < 5), take_step, (0, jnp.exp(x[0, 0]))
    )


# These are batched by one `jax.vmap`. The others must keep the faster layout.
VMAP_FUNCTIONS = {
    "reference": accumulate_in_reference,
    "unbatched predicate": count_until_all_are_large,
    "error_if": lambda x: eqx.error_if(x, x[0, 0] > 100, "too large"),
    "sparse": lambda x: sparse.BCOO((x[0], np.c_[INDEX[:4], INDEX[1:]]), shape=(4, 4)) @ x[1],
    "custom_vmap": jax.custom_batching.sequential_vmap(lambda x: x[0] * x[1, 1]),
}
FUNCTIONS = VMAP_FUNCTIONS | {
    "broadcast": lambda x: x[:, :1] * MATRIX + x[0] - x[1, 1],
    "outer": lambda x: x[0][:, None] * x[:, 0][None, :],
    "constant": lambda x: (jnp.ones(2), 3.0),
    "identity": lambda x: {"x": x},
    "clip and select": lambda x: jnp.where(x[0, 0] > 0, jnp.clip(x, -0.5, x[1, 1] + 9), 0.0),
    "scalar clamp and select": lambda x: lax.select(x[0, 0] > 0, lax.clamp(x[1, 1] - 1, x, 9.0), MATRIX),
    "powers": lambda x: jnp.abs(x) ** x[0] + x**3 + 2.0**x + jnp.abs(x) ** INDEX[:4],
    "concatenate": lambda x: jnp.concatenate([x, MATRIX, x[:1]]),
    "stack, pad and roll": lambda x: jnp.roll(jnp.pad(jnp.stack([x, MATRIX], -1), 1), 2, 1),
    "reshape": lambda x: x.T.reshape(2, 6)[::-1, 1::2].ravel(),
    "gather": lambda x: (x[:, INDEX], x[INDEX % 3, INDEX], x.T[INDEX.reshape(5, 1)]),
    "gather out of bounds": lambda x: jnp.take(x[0], np.array([1, 9]), mode="fill", fill_value=-1.0),
    "gather along an axis": lambda x: jnp.take_along_axis(x, INDEX[:3, None], axis=1),
    "gather by position": lambda x: (jnp.asarray(MATRIX)[:, x[0].argmax()], x[1, jnp.argsort(x[0])]),
    "scatter": lambda x: (jnp.zeros(5).at[INDEX[:4]].add(x[0]), x.at[1, x[0].argmax()].set(0.0)),
    "reductions": lambda x: (x.sum(), x.sum(0), x.max(1), x.prod(), (x > 0).any(0), x.cumsum(1), x.var()),
    "products": lambda x: (MATRIX @ x[0], x @ x.T, jnp.einsum("ij,ij->j", x, MATRIX)),
    "linear algebra": lambda x: linalg.cho_solve((jnp.linalg.cholesky(x @ x.T + jnp.eye(3)), True), x),
    "densities": lambda x: (stats.t.logpdf(x, 4), special.logsumexp(x, 1), special.xlogy(x, x**2)),
    "custom rules": lambda x: (
        jax.nn.relu(x),
        jax.nn.softplus(x),
        multiply_by_two(x),
        jax.checkpoint(jnp.sin)(x),
    ),
    "gradient": jax.grad(lambda x: jax.nn.log_softmax(multiply_by_two(x))[:, INDEX].sum()),
    "scan": lambda x: lax.scan(lambda total, row: (total * 0.5 + row, total), jnp.zeros(4), x),
    "while": lambda x: lax.while_loop(lambda y: y < 5, lambda y: 2 * y, jnp.abs(x[0, 0]) + 0.1),
    "fori with slices": lambda x: lax.fori_loop(1, 4, lambda i, y: y.at[:, i].add(y[:, i - 1] * i), x),
    "scan backwards": lambda x: lax.scan(
        lambda c, r: ((c[1] + r[0], c[2], r[1], c[3] + 1), (c, MATRIX[0])),
        (*jnp.zeros((3, 4)), 0),
        (MATRIX, x),
        reverse=True,
    ),
    "scan in a while": lambda x: lax.while_loop(
        lambda c: c[1].sum() < 40,
        lambda c: (c[0] + 1, lax.scan(lambda t, r: (t + r, t + r), 1.0, c[1])[1]),
        (0, x[0] ** 2),
    ),
    "while on a counter": lambda x: lax.while_loop(
        lambda c: c[0] < 3, lambda c: (c[0] + 1, c[1] * x), (0, MATRIX)
    ),
    "gradient through loops": jax.grad(
        lambda x: (
            lax.scan(jax.checkpoint(lambda c, r: (jnp.sin(c * r + x[0]), r * MATRIX[0])), x[1], x)[0].sum()
            + lax.scan(lambda c, r: (c, (r, jnp.exp(x[0]) * r * c)), x[1], x)[1][1].sum()
            + lax.fori_loop(0, 3, lambda i, y: jnp.tanh(y * x[i, i]), 1.0)
        )
    ),
    "empty scan": lambda x: lax.scan(lambda c, r: (c + r, c), x[0], x[:0]),
    "histogram": lambda x: (
        jnp.zeros(4).at[(3 * x).astype(int)].add(x),
        jnp.bincount((3 * x[0] ** 2).astype(int), length=3),
        x[0].at[(9 * x[1]).astype(int)].add(1, mode="clip"),
    ),
    "rows by shared indices": lambda x: (
        x.at[np.array([2, 7])].set(x[:2] ** 2, mode="drop"),
        lax.dynamic_update_slice(MATRIX, lax.dynamic_slice(x, (1, 9), (2, 2)), (0, 1)),
    ),
    "keys": lambda x: lax.while_loop(
        lambda c: c[1].max() < 1,
        lambda c: (jax.random.fold_in(c[0], 1), jax.random.normal(c[0], (2, 3))),
        (wrap((x[0, :2] ** 2 * 1e6).astype(np.uint32)), jnp.zeros((2, 3))),
    )[1],
    "two streams of bits": lambda x: jax.random.normal(
        wrap((x[0, :2] ** 2 * 1e6).astype(np.uint32)), (3,), mode="highest"
    ),
    "cond": lambda x: lax.cond(x[0, 0] > 0, lambda: x[0], lambda: jnp.asarray(MATRIX[0])),
    "inner vmap": lambda x: jax.vmap(lambda row, i: row[i] * row)(x, INDEX[:3]),
    "integers": lambda x: (((100 * x).astype(int) % 7 // 2 << 1) & 5, (x > 0) ^ (x[0] > 1)),
    "bitcast": lambda x: x.view(np.uint8)[::-1].view(np.float32),
    "complex": lambda x: jnp.abs(jnp.fft.rfft(x) + 1j * x[0, 0]),
    "convolve and interpolate": lambda x: jnp.interp(jnp.convolve(x[0], x[1]), np.arange(4.0), x[2]),
}


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize("num_chains", slow_except([1, 4, 7], 4))  # 1 and 4 can be mistaken for other axes
def test_batching_agrees_with_vmap(name, num_chains):
    x = np.random.default_rng(num_chains).normal(size=(*SHAPE, num_chains)).astype(np.float32)
    assert requires_vmap(jax.make_jaxpr(FUNCTIONS[name])(x[..., 0])) == (name in VMAP_FUNCTIONS)
    assert_agrees_with_vmap(FUNCTIONS[name], x)


def assert_agrees_with_vmap(function, x):
    outputs = jax.jit(lambda f, x: f(x))(trace(function, x[..., 0]), x)
    references = jax.jit(jax.vmap(function, 0, -1))(np.moveaxis(x, -1, 0))
    for actual, expected in zip(jax.tree.leaves(outputs), jax.tree.leaves(references), strict=True):
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5)


def select_index(x):
    """An index that depends on `x`, and may be negative or out of bounds."""
    return (5 * x[0, 0]).astype(int)


# Each maps two arrays of shape (3, 3) to a third. `f` and `g` are generated functions of the same type.
OPERATIONS = [
    lambda a, b: a * b[0] - b[:, :1],
    lambda a, b: a @ b.T,
    lambda a, b: jnp.where(a[0] > 0, a, b[1, 1]),
    lambda a, b: jnp.concatenate([a[:1], b[:0:-1]]),
    lambda a, b: jnp.stack([a.sum(0), b.mean(1), a.cumsum(1)[1]], axis=1),
    lambda a, b: a.ravel()[::-1].reshape(3, 3).T + jnp.pad(b[1:], ((1, 0), (0, 0))),
    lambda a, b: a[INDEX[:3] % 3] * b[:, INDEX[2:] % 3],
    lambda a, b: a + a.at[:, select_index(b)].get(mode="fill", fill_value=0.5),
    lambda a, b: a.at[np.array([0, 2, 0])].add(b),
    lambda a, b: a.at[select_index(b)].set(b[1]),
    lambda a, b: a + jnp.zeros(3).at[(4 * b).astype(int)].add(a),
    lambda a, b: lax.dynamic_update_slice(a, lax.dynamic_slice(b, (1, select_index(a)), (2, 2)), (0, 1)),
    lambda a, b: jnp.linalg.cholesky(a @ a.T + jnp.eye(3)) + jax.nn.softmax(b),
    lambda a, b: multiply_by_two(a) + jax.nn.softplus(b),
]
HIGHER_ORDER_OPERATIONS = [
    lambda f, g, a, b: f(g(a, b), a),
    lambda f, g, a, b: jax.jit(f)(a, b) + jax.checkpoint(g)(b, a),
    lambda f, g, a, b: lax.cond(b[0, 1] > 0, f, g, a, b),
    lambda f, g, a, b: lax.switch(select_index(b), [f, g, jnp.minimum], a, b),
    lambda f, g, a, b: lax.fori_loop(0, 2, lambda i, c: (c[1] + i / 4, f(*c)), (a, g(b, b)))[1],
    lambda f, g, a, b: lax.scan(lambda c, row: (f(c, a + row), g(c, a)[0]), a, b, reverse=True)[1],
    lambda f, g, a, b: jax.vmap(lambda row: f(a * row, g(a, b))[1], 1)(b),
    lambda f, g, a, b: a + lax.fori_loop(0, select_index(b), lambda _, c: f(c, c), lax.stop_gradient(a)),
]


def generate_function(rng, depth):
    """A random function of two arrays. Either operand may be replaced by an unbatched constant."""
    if depth:
        bodies = generate_function(rng, depth - 1), generate_function(rng, depth - 1)
        operation = partial(rng.choice(HIGHER_ORDER_OPERATIONS), *bodies)
    else:
        operation = rng.choice(OPERATIONS)
    constant, constant_index = jnp.asarray(rng.uniform(-1, 1, (3, 3)), np.float32), rng.integers(5)
    return lambda *args: jnp.tanh(operation(*(constant if i == constant_index else args[i] for i in (0, 1))))


@pytest.mark.parametrize("seed", slow_except(range(40), 0))
def test_generated_programs_and_their_gradients_agree_with_vmap(seed):
    rng = np.random.default_rng(seed)
    function = generate_function(rng, depth=2)
    x = rng.uniform(-1, 1, (2, 3, 3, rng.choice([1, 2, 3, 5]))).astype(np.float32)
    assert_agrees_with_vmap(jax.value_and_grad(lambda x: jnp.vdot(function(*x), x[0])), x)


@pytest.mark.parametrize("size", [MIN_FOLDED_TERMS + extra for extra in (0, 1, 7, 8, 129)])
def test_a_long_sum_counts_each_term_once(size):
    counts = np.random.default_rng(size).integers(1, 50, size=(2, size), dtype=np.int32)
    has_infinite_term = np.where(np.arange(size) == size - size // 8 - 1, -np.inf, 1).astype(np.float32)

    def compute_sums(x):
        terms = x * counts
        return (
            terms.sum(),
            terms.sum(axis=1),
            terms.T.sum(axis=0),
            (x * 1.0 * counts).sum(),
            (x * has_infinite_term).sum(),
        )

    batched = jax.jit(lambda f, x: f(x))(trace(compute_sums, np.int32(3)), np.array([3], np.int32))
    for actual, expected in zip(batched, compute_sums(np.int32(3)), strict=True):
        np.testing.assert_array_equal(actual[..., 0], expected)  # float32 holds these whole numbers exactly


@pytest.mark.parametrize("size", [1, 2, 11, 17])
def test_cholesky_factors_match_lapack_including_failures(size):
    roots = np.random.default_rng(size).normal(size=(20, size, size + 3))
    matrices = (roots @ roots.swapaxes(1, 2)).astype(np.float32)
    matrices[0, 0, 0], matrices[1, -1, -1], matrices[2] = -1, -1, 0
    batched = trace(jnp.linalg.cholesky, matrices[0])(jnp.asarray(np.moveaxis(matrices, 0, -1)))
    np.testing.assert_allclose(np.moveaxis(batched, -1, 0), jnp.linalg.cholesky(matrices), atol=1e-4)
