"""One step of componentwise boosting."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jqr.additive.boosting import learners
from jqr.additive.boosting.learners import Learners, Plan
from jqr.core.arrays import anywhere, matmul, weighted_mean
from jqr.core.losses import QUANTILE, Loss
from jqr.linalg.design import IN_RANGE, Design, Problem, stored_coefficients

_DEPTH = 128  # The rows in a bucket, of which one at a time is revisited.


class Style(NamedTuple):
    """The static choices of a run."""

    loss: Loss
    scaled: bool


class Booster(NamedTuple):
    """All that a step needs. The learners serve every resample: they depend on no response."""

    problem: Problem
    plan: Plan
    learners: Learners
    rate: Array
    offset: Array | None
    lambdas: Array  # Of each learner, or NaN to follow from its degrees of freedom.

    def by_batch(self, values: Array) -> list[Array]:
        """A vector over the learners, cut as their batches are."""
        sizes = [len(batch.data) for batch in self.learners.batches]
        return jnp.split(values, np.cumsum(sizes)[:-1])

    def tuned(self, df: Array) -> tuple["Booster", Array]:
        """With learners of `df` degrees of freedom, and their lambdas."""
        pairs = zip(self.learners.batches, self.by_batch(self.lambdas), strict=True)
        batches, lambdas = zip(*(batch.tuned(df - 1, own) for batch, own in pairs), strict=True)
        tuned = self.learners._replace(batches=list(batches))
        return self._replace(learners=tuned), jnp.concatenate(lambdas)


class State(NamedTuple):
    theta: Array
    residual: Array
    score: Array  # Z' times the weighted negative gradient.
    risk: Array  # The mean loss on the rows that have weight.
    learner: Array  # The one that made the last step.


class Move(NamedTuple):
    learner: Array
    change: Array  # Of theta.


def _score(design: Design, weight: Array, residual: Array, tau: Array, loss: Loss) -> Array:
    return design.collect(weight * loss.score(residual, tau))


def init(booster: Booster, tau: Array, weight: Array, style: Style) -> State:
    y, offset = booster.problem.y, booster.offset
    if offset is None:
        offset = style.loss.best_constant(y, tau, weight)
    theta, residual = jnp.zeros_like(booster.learners.mean).at[0].set(offset), y - offset
    score = _score(booster.problem.design, weight, residual, tau, style.loss)
    risk = weighted_mean(weight, style.loss.value(residual, tau))
    return State(theta, residual, score, risk, jnp.int32(-1))


def propose(booster: Booster, tau: Array, weight: Array, state: State, style: Style) -> Move:
    """A share of the best learner's fit to the negative gradient."""
    total = booster.problem.weight.sum()
    score = state.score * (total / weight.sum())
    winner, change = learners.best(booster.learners, score)
    change = change.at[0].set(score[0] / total - matmul(booster.learners.mean, change))
    length = style.loss.inverse_curvature(state.residual, tau, weight) if style.scaled else 1
    return Move(winner, booster.rate * length * change)


def _moved(booster: Booster, residual: Array, move: Move) -> Array:
    """Only the intercept and the learner's own term have changed."""
    design, plan = booster.problem.design, booster.plan
    coefficients = stored_coefficients(design.transform, move.change)

    def by_column(column: Array, residual: Array) -> Array:
        return residual - coefficients[column] * design.dense[column]

    def by_entry(entry: Array, residual: Array) -> Array:
        return residual - coefficients.at[design.index[entry]].get(**IN_RANGE) * design.value[entry]

    residual = residual - coefficients[0]
    if len(design.dense) > 1:
        first, stop = plan.columns[move.learner]
        residual = lax.fori_loop(first, stop, by_column, residual)
    if len(design.index):
        first, stop = plan.entries[move.learner]
        residual = lax.fori_loop(first, stop, by_entry, residual)
    return residual


def _rescored(design: Design, weight: Array, tau: Array, old: State, residual: Array) -> Array:
    """A quantile's gradient changes only where a residual's sign does, which is seldom.

    Those rows are dealt into buckets, and each round takes the last one left in every bucket.
    """
    crossed = (residual < 0) != (old.residual < 0)
    rows = jnp.where(crossed, jnp.arange(len(residual), dtype=jnp.int32), -1)
    rows = jnp.pad(rows, (0, -len(rows) % _DEPTH), constant_values=-1).reshape(_DEPTH, -1)
    last = rows.max(0)

    def add(now: tuple[Array, Array]) -> tuple[Array, Array]:
        score, last = now
        change = jnp.where(last < 0, 0, jnp.where(residual[last] < 0, -weight[last], weight[last]))
        earlier = jnp.where(rows < last[None], rows, -1).max(0)
        return score + design.rows(last).collect(change), earlier

    def few() -> Array:
        return lax.while_loop(lambda now: now[1].max() >= 0, add, (old.score, last))[0]

    def many() -> Array:
        return _score(design, weight, residual, tau, QUANTILE)

    # If most buckets have a crossing in their last eighth, the rounds would take too long.
    return lax.cond(anywhere((last >= rows.size * 7 // 8).mean() > 0.75), many, few)


def take(
    booster: Booster, tau: Array, weight: Array, state: State, move: Move, style: Style
) -> State:
    design, residual = booster.problem.design, _moved(booster, state.residual, move)
    if style.loss.kinked:
        score = _rescored(design, weight, tau, state, residual)
    else:
        score = _score(design, weight, residual, tau, style.loss)
    risk = weighted_mean(weight, style.loss.value(residual, tau))
    return State(state.theta + move.change, residual, score, risk, move.learner)


def step(booster: Booster, tau: Array, weight: Array, state: State, style: Style) -> State:
    return take(booster, tau, weight, state, propose(booster, tau, weight, state, style), style)
