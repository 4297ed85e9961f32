"""One step of componentwise functional gradient descent."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jqr.additive.boosting.learners import LearnerLayout, Learners, best_fit
from jqr.additive.problem import Problem
from jqr.core.arrays import anywhere, matmul, weighted_mean
from jqr.core.dispatch import FloatArray
from jqr.core.losses import Loss
from jqr.linalg.design import IN_RANGE, stored_coefficients

_BUCKET_SIZE = 128  # A pass over one row of every bucket is then under 1% of a pass over all rows.
# If this share of the buckets have a change of sign in their last eighth, there are so many changes
# that it is quicker to compute the score afresh.
_MOST_BUSY_BUCKETS = 0.75


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Booster:
    """All that a step needs but the level and the weights. It serves every fold and resample.

    Attributes:
        problem: The data.
        scale: Each row's, relative to the others. The loss is that of the residuals over these.
        largest_residual: The most that one counts for in the length of a step.
        layout, learners: The base learners.
        rate: The share of the best learner's fit that a step adds.
        offset: The constant to start from, or None for the best one.
        lambdas: (learners,). Each is NaN if it is to follow from the degrees of freedom.
        loss: The loss to descend.
        scaled: Whether a step is divided by the loss's curvature.
    """

    problem: Problem
    scale: FloatArray | None
    largest_residual: FloatArray | None
    layout: LearnerLayout
    learners: Learners
    rate: FloatArray
    offset: FloatArray | None
    lambdas: FloatArray
    loss: Loss = jax.tree.static()
    scaled: bool = jax.tree.static()

    def weighted(self, weight: Array) -> Array:
        """The weights that make the residuals' loss that of the residuals over `scale`."""
        return weight if self.scale is None else weight / self.scale**self.loss.power

    def step_length(self, tau: Array, weight: Array, residual: Array) -> Array:
        """The reciprocal of the loss's mean curvature."""
        if self.largest_residual is not None:
            residual = jnp.clip(residual, -self.largest_residual, self.largest_residual)
        errors = residual if self.scale is None else residual / self.scale
        return self.loss.inverse_curvature(errors, tau, weight)

    def by_batch(self, values: FloatArray) -> list[Array]:
        """A vector over the learners, cut as their batches are."""
        sizes = [len(batch.eigenvalues) for batch in self.learners.batches]
        return jnp.split(values, np.cumsum(sizes)[:-1])

    def with_df(self, df: FloatArray) -> "Booster":
        """With learners of `df` degrees of freedom, counting the constant, and their lambdas."""
        pairs = zip(self.learners.batches, self.by_batch(self.lambdas), strict=True)
        found = [batch.with_df(jnp.asarray(df - 1), given) for batch, given in pairs]
        learners = self.learners._replace(batches=[batch for batch, _ in found])
        return replace(self, learners=learners, lambdas=jnp.concatenate([own for _, own in found]))


class BoostingState(NamedTuple):
    """The fit after some steps, in standard units."""

    theta: Array
    residual: Array
    score: Array  # Z' times the weighted negative gradient.
    risk: Array  # The weighted mean loss.
    learner: Array  # The one that made the last step, or -1.


class BoostingStep(NamedTuple):
    learner: Array
    change: Array  # Of theta.


def _score(booster: Booster, tau: Array, weight: Array, residual: Array) -> Array:
    return booster.problem.design.transpose_times(
        booster.weighted(weight) * booster.loss.score(residual, tau)
    )


def init(booster: Booster, tau: Array, weight: Array) -> BoostingState:
    """The constant fit that boosting starts from."""
    y, offset = jnp.asarray(booster.problem.y), booster.offset
    if offset is None:
        offset = booster.loss.best_constant(y, tau, weight)
    theta, residual = jnp.zeros_like(booster.learners.mean_row).at[0].set(offset), y - offset
    score = _score(booster, tau, weight, residual)
    risk = weighted_mean(weight, booster.loss.value(residual, tau))
    return BoostingState(theta, residual, score, risk, jnp.int32(-1))


def propose(booster: Booster, tau: Array, weight: Array, state: BoostingState) -> BoostingStep:
    """A share of the best learner's fit to the negative gradient."""
    total = booster.problem.weight.sum()
    score = state.score * (total / weight.sum())
    learner, change = best_fit(booster.learners, score)
    change = change.at[0].set(
        score[0] / booster.learners.total_weight - matmul(booster.learners.mean_row, change)
    )
    length = booster.step_length(tau, weight, state.residual) if booster.scaled else 1
    return BoostingStep(learner, change * (booster.rate * length))


def _updated_residual(booster: Booster, residual: Array, step: BoostingStep) -> Array:
    """The residuals after a step, from only the columns of the intercept and the step's term."""
    design, layout = booster.problem.design, booster.layout
    coefficients = stored_coefficients(design.transform, step.change)

    def by_column(column: Array, residual: Array) -> Array:
        return residual - coefficients[column] * design.dense[column]

    def by_entry(entry: Array, residual: Array) -> Array:
        return residual - coefficients.at[design.index[entry]].get(**IN_RANGE) * design.value[entry]

    residual = residual - coefficients[0]
    if len(design.dense) > 1:
        start, stop = layout.columns[step.learner]
        residual = lax.fori_loop(start, stop, by_column, residual)
    if len(design.index):
        start, stop = layout.entries[step.learner]
        residual = lax.fori_loop(start, stop, by_entry, residual)
    return residual


class _ScoreUpdate(NamedTuple):
    score: Array
    pending: Array  # In each bucket, the last row whose change is not yet in the score, or -1.


def _updated_quantile_score(
    booster: Booster, tau: Array, weight: Array, old: BoostingState, residual: Array
) -> Array:
    """The check loss's gradient changes only where a residual's sign does, which is seldom.

    The rows are dealt into buckets, and each pass takes one changed row from every bucket.
    """
    changed = (residual < 0) != (old.residual < 0)
    rows = jnp.where(changed, jnp.arange(len(residual), dtype=jnp.int32), -1)
    rows = jnp.pad(rows, (0, -len(rows) % _BUCKET_SIZE), constant_values=-1)
    rows = rows.reshape(_BUCKET_SIZE, -1)
    start = _ScoreUpdate(old.score, rows.max(0))

    def add(update: _ScoreUpdate) -> _ScoreUpdate:
        score, row = update
        own = weight[row] if booster.scale is None else weight[row] / booster.scale[row]
        change = jnp.where(row < 0, 0, jnp.where(residual[row] < 0, -own, own))
        score += booster.problem.design.rows(row).transpose_times(change)
        return _ScoreUpdate(score, jnp.where(rows < row[None], rows, -1).max(0))

    def by_buckets() -> Array:
        return lax.while_loop(lambda update: update.pending.max() >= 0, add, start).score

    many = (start.pending >= rows.size * 7 // 8).mean() > _MOST_BUSY_BUCKETS
    return lax.cond(anywhere(many), lambda: _score(booster, tau, weight, residual), by_buckets)


def apply(
    booster: Booster, tau: Array, weight: Array, state: BoostingState, step: BoostingStep
) -> BoostingState:
    """The state after a proposed step."""
    residual = _updated_residual(booster, state.residual, step)
    if booster.loss.kinked:
        score = _updated_quantile_score(booster, tau, weight, state, residual)
    else:
        score = _score(booster, tau, weight, residual)
    risk = weighted_mean(weight, booster.loss.value(residual, tau))
    return BoostingState(state.theta + step.change, residual, score, risk, step.learner)


def step(booster: Booster, tau: Array, weight: Array, state: BoostingState) -> BoostingState:
    """The state after one more step."""
    return apply(booster, tau, weight, state, propose(booster, tau, weight, state))
