"""Boosting as compiled loops: a run of steps, cross-validation, and a run on other weights."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jqr.additive.boosting.descent import Booster, State, Style, init, propose, step, take
from jqr.core.arrays import choose, weighted_mean
from jqr.core.threads import on_cpu

_PATIENCE = 1500  # Steps after which learners of the default flexibility are judged too stiff.
_MOST_DF = 15


class Trail(NamedTuple):
    """A run. Arrays over steps are longer than it, with NaN or -1 to spare."""

    theta: Array
    risk: Array
    learner: Array
    lambdas: Array  # Of each learner,
    edf: Array  # and the degrees of freedom that it would have spent, were it alone.


@partial(jax.jit, static_argnames=("style", "room"))
def run(booster: Booster, member: tuple[Array, Array, Array], *, style: Style, room: int) -> Trail:
    """`member` holds the level, the learners' degrees of freedom and the number of steps."""
    tau, df, steps = member
    booster, lambdas = booster.tuned(df)
    weight = booster.problem.weight

    def advance(done: Array, now: tuple[State, Array, Array]) -> tuple[State, Array, Array]:
        state, risk, chosen = now
        state = step(booster, tau, weight, state, style)
        return state, risk.at[done + 1].set(state.risk), chosen.at[done].set(state.learner)

    first = init(booster, tau, weight, style)
    risk = jnp.full(room + 1, jnp.nan, tau.dtype).at[0].set(first.risk)
    start = first, risk, jnp.full(room, -1, jnp.int32)
    end, risk, chosen = lax.fori_loop(0, steps, advance, start)
    counts = jnp.zeros_like(lambdas).at[chosen].add((chosen >= 0).astype(tau.dtype))
    edf = [
        (1 - (1 - booster.rate * batch.data * batch.gain) ** own[:, None]).sum(1)
        for batch, own in zip(booster.learners.batches, booster.by_batch(counts), strict=True)
    ]
    return Trail(end.theta, risk, chosen, lambdas, jnp.concatenate(edf))


class Search(NamedTuple):
    df: Array
    steps: Array
    risk: Array  # Held out, after each step.
    turned: Array


class _Folds(NamedTuple):
    states: State
    risk: Array
    done: Array
    mark: Array  # The last step that set a
    record: Array  # new lowest risk, by more than a plateau would.

    def falling(self) -> Array:
        return self.done < self.mark + self.mark // 3 + 100


def _step_folds(booster: Booster, tau: Array, weights: Array, states: State, style: Style) -> State:
    """The learners are read once for all folds. On a CPU, each fold's rows are quicker alone."""
    moves = jax.vmap(partial(propose, booster, tau, style=style))(weights, states)
    folds, own = (weights, states, moves), partial(take, booster, tau, style=style)
    return lax.map(lambda fold: own(*fold), folds) if on_cpu() else jax.vmap(own)(*folds)


@partial(jax.jit, static_argnames=("style", "room", "folds", "climb"))
def cross_validate(
    booster: Booster,
    fold: Array,
    member: tuple[Array, Array],
    *,
    style: Style,
    room: int,
    folds: int,
    climb: bool,
) -> Search:
    """Boost the folds in step until their held-out risk has turned.

    With `climb`, a risk that is slow to turn starts the search again with more flexible learners.
    """
    tau, df = member
    weight, zero = booster.problem.weight, jnp.int32(0)
    held = fold[None] == jnp.arange(folds, dtype=fold.dtype)[:, None]
    training = jnp.where(held, 0, weight[None])

    def held_out(states: State) -> Array:
        residual = states.residual[fold, jnp.arange(len(fold))]
        return weighted_mean(weight, style.loss.value(residual, tau))

    states = jax.vmap(partial(init, booster, tau, style=style))(training)
    risk = held_out(states)
    first = _Folds(states, jnp.full(room + 1, jnp.inf, tau.dtype).at[0].set(risk), zero, zero, risk)

    def advance(tuned: Booster, now: _Folds) -> _Folds:
        states, done = _step_folds(tuned, tau, training, now.states, style), now.done + 1
        risk = held_out(states)
        better = risk < now.record - 1e-4 * now.record - 1e-9 * first.record
        mark, record = choose(better, (done, risk), (now.mark, now.record))
        return _Folds(states, now.risk.at[done].set(risk), done, mark, record)

    def search(state: tuple[Search, Array, Array]) -> tuple[Search, Array, Array]:
        best, df, _ = state
        limit = jnp.where(climb & (df < _MOST_DF), min(_PATIENCE, room), room)
        tuned, _ = booster.tuned(df)
        end = lax.while_loop(
            lambda now: now.falling() & (now.done < limit), partial(advance, tuned), first
        )
        found = Search(df, end.risk.argmin().astype(jnp.int32), end.risk, ~end.falling())
        better = found.risk.min() <= best.risk.min()
        kept = choose(better, found, best._replace(turned=jnp.array(True)))
        return kept, 2 * df, better & ~found.turned & (limit < room)

    start = Search(df, zero, first.risk, jnp.array(False)), df, jnp.array(True)
    return lax.while_loop(lambda state: state[2], search, start)[0]


class _Resample(NamedTuple):
    state: State
    seen: Array  # The learners of the terms that have been chosen,
    terms: Array  # and the number of those terms.
    done: Array


@partial(jax.jit, static_argnames=("style",))
def resample(
    booster: Booster, most: Array, member: tuple[Array, Array, Array, Array], *, style: Style
) -> tuple[Array, Array]:
    """Theta and the learners used, with other weights. It stops at `most` different terms."""
    tau, df, steps, weight = member
    booster, _ = booster.tuned(df)
    term = jnp.asarray(booster.plan.term)

    def advance(now: _Resample) -> _Resample:
        state = step(booster, tau, weight, now.state, style)
        seen = now.seen | (term == term[state.learner])
        return _Resample(state, seen, now.terms + ~now.seen[state.learner], now.done + 1)

    start = _Resample(init(booster, tau, weight, style), term < 0, jnp.int32(0), jnp.int32(0))
    end = lax.while_loop(lambda now: (now.done < steps) & (now.terms < most), advance, start)
    return end.state.theta, end.seen
