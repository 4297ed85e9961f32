"""Componentwise boosting as compiled loops: one step, a run of steps, and cross-validation."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.special import ndtri

from jqr.additive import learners
from jqr.additive.design import Design, Problem
from jqr.additive.learners import Learners, Plan
from jqr.expectiles import expectile
from jqr.losses import Squared, normal_density, plain_loss
from jqr.precision import anywhere, matmul

_PATIENCE = 1500  # Steps after which learners of the default flexibility are judged too stiff.
_MOST_DF = 15


class Style(NamedTuple):
    """The static choices of a run."""

    loss: str
    scaled: bool


class Booster(NamedTuple):
    """All that a step needs. The learners serve every resample: they depend on no response."""

    problem: Problem
    plan: Plan
    learners: Learners
    rate: Array
    offset: Array | None
    lambdas: Array  # Of each learner, or NaN to follow from its degrees of freedom.

    def tuned(self, df: Array) -> tuple["Booster", Array]:
        ends = np.cumsum([len(batch.data) for batch in self.learners.batches])
        pairs = zip(self.learners.batches, jnp.split(self.lambdas, ends[:-1]), strict=True)
        batches, lambdas = zip(*(batch.tuned(df - 1, own) for batch, own in pairs), strict=True)
        return self._replace(
            learners=self.learners._replace(batches=list(batches))
        ), jnp.concatenate(lambdas)


class State(NamedTuple):
    theta: Array
    residual: Array
    score: Array  # Z' times the weighted negative gradient.
    risk: Array  # The mean loss on the rows that have weight.
    learner: Array  # The one that made the last step.


def _mean(weight: Array, values: Array) -> Array:
    # As one product, these sums stay on the calling thread, which at this size is quicker.
    total, mass = matmul(jnp.stack([values, jnp.ones_like(values)]), weight)
    return total / mass


def init(booster: Booster, tau: Array, weight: Array, style: Style) -> State:
    y, offset = booster.problem.y, booster.offset
    if offset is None and style.loss == "expectile":
        offset = expectile(y, tau, weights=weight)
    elif offset is None:
        ordered, weights = lax.sort((y, weight), num_keys=1)
        offset = ordered[(weights.cumsum() < tau * weights.sum() * (1 - 1e-7)).sum()]
    theta, residual = jnp.zeros_like(booster.learners.mean).at[0].set(offset), y - offset
    score = booster.problem.design.collect(weight * _gradient(residual, tau, style))
    return State(
        theta, residual, score, _mean(weight, plain_loss(residual, tau, style.loss)), jnp.int32(-1)
    )


def _gradient(residual: Array, tau: Array, style: Style) -> Array:
    return (
        jnp.where(residual < 0, tau - 1, tau)
        if style.loss == "quantile"
        else Squared().slope(residual, tau, None)
    )


def _length(tau: Array, weight: Array, state: State, style: Style) -> Array:
    """The reciprocal of the loss's curvature; for a quantile, were the residuals normal."""
    if style.loss == "quantile":
        return state.risk * jnp.minimum(
            normal_density(ndtri(tau)) ** -2, 40 / jnp.minimum(tau, 1 - tau)
        )
    return 1 / jnp.maximum(_mean(weight, Squared().curvature(state.residual, tau, None)), 0.25)


def _rescore(design: Design, score: Array, new: Array, change: Array) -> Array:
    """Z' new, from the last. A quantile's gradient changes only where a residual's sign does."""
    changed, which = lax.top_k((change != 0).astype(jnp.float32), len(new) // 64 + 1)

    def few() -> Array:
        return score + design.rows(which).collect(change[which])

    return lax.cond(anywhere(changed.min() > 0), lambda: design.collect(new), few)


def step(booster: Booster, tau: Array, weight: Array, state: State, style: Style) -> State:
    design, total = booster.problem.design, booster.problem.weight.sum()
    score = state.score * (total / weight.sum())
    winner, change = learners.best(booster.learners, score)
    change = change.at[0].set(score[0] / total - matmul(booster.learners.mean, change))
    change *= booster.rate * (_length(tau, weight, state, style) if style.scaled else 1)
    # Only the winner's entries of each row can have changed.
    first, count = booster.plan.first_entry[winner], len(booster.plan.entries)
    index, value = (
        lax.dynamic_slice_in_dim(part, first, count) for part in (design.index, design.value)
    )
    residual = state.residual - replace(design, index=index, value=value).times(change)
    old, new = (weight * _gradient(r, tau, style) for r in (state.residual, residual))
    score = (
        _rescore(design, state.score, new, new - old)
        if style.loss == "quantile"
        else design.collect(new)
    )
    return State(
        state.theta + change,
        residual,
        score,
        _mean(weight, plain_loss(residual, tau, style.loss)),
        winner,
    )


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
    (tau, df, steps), weight = member, booster.problem.weight
    booster, lambdas = booster.tuned(df)

    def advance(done: Array, now: tuple[State, Array, Array]) -> tuple[State, Array, Array]:
        state = step(booster, tau, weight, now[0], style)
        return state, now[1].at[done + 1].set(state.risk), now[2].at[done].set(state.learner)

    first = init(booster, tau, weight, style)
    risk = jnp.full(room + 1, jnp.nan, tau.dtype).at[0].set(first.risk)
    end, risk, chosen = lax.fori_loop(
        0, steps, advance, (first, risk, jnp.full(room, -1, jnp.int32))
    )
    counts = jnp.zeros_like(lambdas).at[chosen].add((chosen >= 0).astype(tau.dtype))
    edf, at = [], 0
    for batch in booster.learners.batches:
        left = (1 - booster.rate * batch.data * batch.gain) ** counts[
            at : at + len(batch.data), None
        ]
        edf.append((1 - left).sum(1))
        at += len(batch.data)
    return Trail(end.theta, risk, chosen, lambdas, jnp.concatenate(edf))


class Search(NamedTuple):
    df: Array
    steps: Array
    risk: Array  # Held out, after each step.
    turned: Array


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
    (tau, df), weight = member, booster.problem.weight
    held = fold[None] == jnp.arange(folds, dtype=fold.dtype)[:, None]
    training = jnp.where(held, 0, weight[None])

    def held_out(states: State) -> Array:
        return _mean(
            weight, plain_loss(jnp.where(held, states.residual, 0).sum(0), tau, style.loss)
        )

    first = jax.vmap(lambda weight: init(booster, tau, weight, style))(training)
    empty = jnp.full(room + 1, jnp.inf, tau.dtype).at[0].set(held_out(first))

    def search(state: tuple[Search, Array, Array]) -> tuple[Search, Array, Array]:
        best, df, _ = state
        tuned = booster.tuned(df)[0]
        limit = jnp.where(climb & (df < _MOST_DF), min(_PATIENCE, room), room)

        def advance(
            now: tuple[State, Array, Array, Array, Array],
        ) -> tuple[State, Array, Array, Array, Array]:
            states, risk, done, mark, record = now
            states = jax.vmap(lambda weight, state: step(tuned, tau, weight, state, style))(
                training, states
            )
            value = held_out(states)
            better = (
                value < record - 1e-4 * record - 1e-9 * empty[0]
            )  # Less than this is a plateau.
            return (
                states,
                risk.at[done + 1].set(value),
                done + 1,
                jnp.where(better, done + 1, mark),
                jnp.where(better, value, record),
            )

        def falling(done: Array, mark: Array) -> Array:
            return done < mark + mark // 3 + 100

        zero = jnp.int32(0)
        _, risk, done, mark, _ = lax.while_loop(
            lambda now: falling(now[2], now[3]) & (now[2] < limit),
            advance,
            (first, empty, zero, zero, empty[0]),
        )
        found = Search(df, risk.argmin().astype(jnp.int32), risk, ~falling(done, mark))
        kept = jax.tree.map(partial(jnp.where, risk.min() <= best.risk.min()), found, best)
        again = ~found.turned & (limit < room) & (risk.min() <= best.risk.min())
        return kept._replace(turned=kept.turned | (risk.min() > best.risk.min())), 2 * df, again

    start = Search(df, jnp.int32(0), empty, jnp.array(False)), df, jnp.array(True)
    return lax.while_loop(lambda state: state[2], search, start)[0]


@partial(jax.jit, static_argnames=("style",))
def resample(
    booster: Booster, most: Array, member: tuple[Array, Array, Array, Array], *, style: Style
) -> tuple[Array, Array]:
    """Theta and the learners used, with other weights. It stops at `most` different terms."""
    tau, df, steps, weight = member
    booster, terms = booster.tuned(df)[0], jnp.asarray(booster.plan.term)

    def advance(now: tuple[State, Array, Array, Array]) -> tuple[State, Array, Array, Array]:
        state, seen, count, done = now
        state = step(booster, tau, weight, state, style)
        return state, seen | (terms == terms[state.learner]), count + ~seen[state.learner], done + 1

    start = init(booster, tau, weight, style), terms < 0, jnp.int32(0), jnp.int32(0)
    end = lax.while_loop(lambda now: (now[3] < steps) & (now[2] < most), advance, start)
    return end[0].theta, end[1]
