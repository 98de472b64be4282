"""Batching rules for loops, which keep the chain axis last inside their bodies."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxmcmc.batching.values import Value, broadcast_to_chains
from jaxmcmc.jax_compat import Jaxpr, JaxprEqn, count_scan_operands

type Evaluator = Callable[[Jaxpr, Sequence[Value], int], list[Value]]  # evaluates a body on many chains

MAX_UNROLLED_EQUATIONS = 128
ACCELERATOR_UNROLL = 4  # iterations


def batch_scan(equation: JaxprEqn, inputs: list[Value], num_chains: int, evaluate: Evaluator) -> list[Value]:
    body, params = equation.params["jaxpr"], equation.params
    const_count, carry_count = count_scan_operands(equation)
    carry_end = const_count + carry_count
    consts, initial, stacked = inputs[:const_count], inputs[const_count:carry_end], inputs[carry_end:]
    batched = _find_batched_fixed_point(body, consts, initial, stacked)

    def take_step(carry: list[Any], rows: list[Any]) -> tuple[list[Any], list[Any]]:
        slices = [Value(row, value.is_batched) for row, value in zip(rows, stacked, strict=True)]
        outputs = evaluate(body, [*consts, *map(Value, carry, batched, strict=False), *slices], num_chains)
        arrays = _broadcast_batched(outputs, batched, num_chains)
        return arrays[:carry_count], arrays[carry_count:]

    options = {"length": params["length"], "reverse": params["reverse"], "unroll": _choose_unroll(params)}
    start = _broadcast_batched(initial, batched, num_chains)
    carry, rows = jax.lax.scan(take_step, start, [value.array for value in stacked], **options)
    return list(map(Value, [*carry, *rows], batched, strict=True))


def _choose_unroll(params: dict[str, Any]) -> Any:
    """On a GPU every iteration has an overhead of microseconds."""
    is_small = len(params["jaxpr"].eqns) <= MAX_UNROLLED_EQUATIONS
    is_long = params["length"] >= 8 * ACCELERATOR_UNROLL
    if is_small and is_long and params["unroll"] == 1 and jax.default_backend() != "cpu":
        return ACCELERATOR_UNROLL
    return params["unroll"]


def batch_while(equation: JaxprEqn, inputs: list[Value], num_chains: int, evaluate: Evaluator) -> list[Value]:
    """Iterate while the condition holds for any chain. The other chains keep their values."""
    condition, body = equation.params["cond_jaxpr"], equation.params["body_jaxpr"]
    body_start, carry_start = equation.params["cond_nconsts"], len(inputs) - len(equation.outvars)
    condition_consts, consts = inputs[:body_start], inputs[body_start:carry_start]
    initial = inputs[carry_start:]
    batched = _find_batched_fixed_point(body, consts, initial, [])
    (is_masked,) = _find_batched_outputs(condition, [*(v.is_batched for v in condition_consts), *batched])
    batched = [is_masked or flag for flag in batched]

    def evaluate_on_carry(jaxpr: Jaxpr, consts: list[Value], carry: list[Any]) -> list[Value]:
        return evaluate(jaxpr, [*consts, *map(Value, carry, batched, strict=True)], num_chains)

    def attach_mask(carry: list[Any]) -> tuple[Any, list[Any]]:
        return evaluate_on_carry(condition, condition_consts, carry)[0].array, carry

    def take_step(state: Any) -> Any:
        is_active, old = state
        new = _broadcast_batched(evaluate_on_carry(body, consts, old), batched, num_chains)
        if is_masked:
            pairs = zip(new, old, strict=True)
            new = [jax.lax.select(jnp.broadcast_to(is_active, a.shape), a, b) for a, b in pairs]
        return attach_mask(new)

    start = attach_mask(_broadcast_batched(initial, batched, num_chains))
    _, final = jax.lax.while_loop(lambda state: jnp.any(state[0]), take_step, start)
    return list(map(Value, final, batched, strict=True))


def _find_batched_fixed_point(
    body: Jaxpr, consts: list[Value], initial: list[Value], stacked: list[Value]
) -> list[bool]:
    """Which outputs of a loop's body are batched in any iteration. A counter should stay unbatched."""
    before, carry, after = ([value.is_batched for value in part] for part in (consts, initial, stacked))
    while True:
        outputs = _find_batched_outputs(body, [*before, *carry, *after])
        next_carry = [old or new for old, new in zip(carry, outputs, strict=False)]
        if next_carry == carry:
            return [*carry, *outputs[len(carry) :]]
        carry = next_carry


def _find_batched_outputs(jaxpr: Jaxpr, batched_inputs: list[bool]) -> list[bool]:
    """Which outputs may depend on a batched input."""
    batched = {id(variable) for variable, flag in zip(jaxpr.invars, batched_inputs, strict=True) if flag}
    for equation in jaxpr.eqns:
        if any(id(variable) in batched for variable in equation.invars):
            batched.update(map(id, equation.outvars))
    return [id(variable) in batched for variable in jaxpr.outvars]


def _broadcast_batched(values: Sequence[Value], batched: list[bool], num_chains: int) -> list[Any]:
    pairs = zip(values, batched, strict=False)
    return [broadcast_to_chains(value, num_chains) if flag else value.array for value, flag in pairs]
