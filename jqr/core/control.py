"""Loops and branches for code that runs on either array library.

On NumPy arrays they are Python's own, so work is really skipped and shapes may change between
turns. On JAX arrays they are those of `jax.lax`, and every turn has the same shapes and types.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from types import ModuleType

import jax
import numpy as np
from jax import lax

from jqr.core.arrays import pick, stacked
from jqr.core.dispatch import BoolArray


def while_loop[S](
    xp: ModuleType, condition: Callable[[S], BoolArray], body: Callable[[S], S], state: S
) -> S:
    """Apply `body` to the state for as long as `condition` holds."""
    if xp is not np:
        return lax.while_loop(condition, body, state)
    while condition(state):
        state = body(state)
    return state


def update_if[S](xp: ModuleType, condition: BoolArray, update: Callable[[S], S], state: S) -> S:
    """`update(state)` if the condition holds, and otherwise the state as it is."""
    if xp is not np:
        return lax.cond(condition, update, lambda same: same, state)
    return update(state) if condition else state


def repeat[S](xp: ModuleType, count: int, body: Callable[[S], S], state: S) -> S:
    """Apply `body` to the state `count` times."""
    if xp is not np:
        return lax.fori_loop(0, count, lambda _, state: body(state), state)
    for _ in range(count):
        state = body(state)
    return state


def scan[S, A, R](
    xp: ModuleType, body: Callable[[S, A], tuple[S, R]], state: S, items: A
) -> tuple[S, R]:
    """Carry the state through the items along their first axis, and stack what each gives."""
    if xp is not np:
        return lax.scan(body, state, items)
    results = []
    for at in range(len(jax.tree.leaves(items)[0])):
        state, result = body(state, pick(items, at))
        results.append(result)
    return state, stacked(results)


def map_alike[A, R](xp: ModuleType, function: Callable[[A], R], items: Sequence[A]) -> list[R]:
    """`function` of each item. In JAX, items of one structure and shape share one compiled loop."""
    if xp is np:
        return list(map(function, items))
    groups: defaultdict[object, list[int]] = defaultdict(list)
    found: dict[int, R] = {}
    for number, item in enumerate(items):
        leaves, structure = jax.tree.flatten(item)
        groups[structure, tuple(map(np.shape, leaves))].append(number)
    for numbers in groups.values():
        results = lax.map(function, stacked([items[number] for number in numbers]))
        found |= {number: pick(results, at) for at, number in enumerate(numbers)}
    return [found[number] for number in range(len(items))]
