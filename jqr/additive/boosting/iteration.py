"""Boosting as compiled loops: a fit, its cross-validation, and a fit with other weights."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jqr.additive.boosting import descent
from jqr.additive.boosting.descent import Booster, BoostingState
from jqr.core.arrays import choose, weighted_mean
from jqr.core.dispatch import FloatArray, IntArray
from jqr.core.threads import on_cpu

# If the held-out risk still falls after this many steps, learners of the default flexibility are
# judged too stiff, and their df is doubled. That ends at a df near the size of the default basis.
_STEPS_BEFORE_DOUBLING, _MOST_DOUBLED_DF = 1500, 15
# The risk has turned once it has not improved for this many steps, plus a third of those before.
_PATIENCE = 100
# A smaller fall is a plateau. These are shares of the lowest risk so far, and of the first.
_LEAST_FALL, _LEAST_FALL_OF_FIRST = 1e-4, 1e-9


class BoostingSettings(NamedTuple):
    """The level, the learners' degrees of freedom and the number of steps of one fit."""

    tau: FloatArray
    df: FloatArray
    steps: IntArray


class BoostedFit(NamedTuple):
    """One fit.

    Attributes:
        theta: (coordinates,).
        risk: (capacity + 1,). At the start and after each step, and then NaN.
        learner: (capacity,). The choice of each step, and then -1.
        lambdas: (learners,).
        edf: (learners,). The degrees of freedom that each would have used, were it alone.
    """

    theta: Array
    risk: Array
    learner: Array
    lambdas: Array
    edf: Array


class _History(NamedTuple):
    state: BoostingState
    risk: Array
    learner: Array


@partial(jax.jit, static_argnames=("capacity",))
def fit(booster: Booster, settings: BoostingSettings, *, capacity: int) -> BoostedFit:
    """Boost for `settings.steps` steps, which are at most `capacity`."""
    tau, df, steps = map(jnp.asarray, settings)
    booster, weight = booster.with_df(df), jnp.asarray(booster.problem.weight)

    def advance(done: Array, history: _History) -> _History:
        state = descent.step(booster, tau, weight, history.state)
        risk = history.risk.at[done + 1].set(state.risk)
        return _History(state, risk, history.learner.at[done].set(state.learner))

    first = descent.init(booster, tau, weight)
    risk = jnp.full(capacity + 1, jnp.nan, tau.dtype).at[0].set(first.risk)
    end = lax.fori_loop(0, steps, advance, _History(first, risk, jnp.full(capacity, -1, jnp.int32)))
    lambdas = jnp.asarray(booster.lambdas)
    counts = jnp.zeros_like(lambdas).at[end.learner].add((end.learner >= 0).astype(tau.dtype))
    edf = [
        (1 - (1 - booster.rate * batch.hat_eigenvalues) ** count[:, None]).sum(1)
        for batch, count in zip(booster.learners.batches, booster.by_batch(counts), strict=True)
    ]
    return BoostedFit(end.state.theta, end.risk, end.learner, lambdas, jnp.concatenate(edf))


class EarlyStopping(NamedTuple):
    """What cross-validation chose."""

    df: Array
    steps: Array
    risk: Array  # The held-out risk at the start and after each step, and then infinity.
    turned: Array  # Whether that risk stopped falling.


class _FoldsState(NamedTuple):
    folds: BoostingState
    risk: Array
    done: Array
    best_step: Array  # The last step at which the risk fell by more than it would on a plateau.
    best_risk: Array

    def falling(self) -> Array:
        return self.done < self.best_step + self.best_step // 3 + _PATIENCE


class _DfSearch(NamedTuple):
    best: EarlyStopping
    next_df: Array
    unfinished: Array


def _step_folds(
    booster: Booster, tau: Array, weights: Array, states: BoostingState
) -> BoostingState:
    """The learners are read once for all folds. On a CPU, each fold's rows are quicker alone."""
    steps = jax.vmap(partial(descent.propose, booster, tau))(weights, states)
    folds, apply = (weights, states, steps), partial(descent.apply, booster, tau)
    return lax.map(lambda fold: apply(*fold), folds) if on_cpu() else jax.vmap(apply)(*folds)


@partial(jax.jit, static_argnames=("max_steps", "folds", "double_df"))
def cross_validate(
    booster: Booster,
    fold: Array,
    df: Array,
    tau: Array,
    *,
    max_steps: int,
    folds: int,
    double_df: bool,
) -> EarlyStopping:
    """Boost the folds in step until their held-out risk has turned. `fold` labels the rows.

    With `double_df`, a risk that is slow to turn starts the search again with twice the `df`.
    """
    weight, zero = jnp.asarray(booster.problem.weight), jnp.int32(0)
    is_held_out = fold[None] == jnp.arange(folds, dtype=fold.dtype)[:, None]
    training = jnp.where(is_held_out, 0, weight[None])

    def held_out_risk(states: BoostingState) -> Array:
        residual = states.residual[fold, jnp.arange(len(fold))]
        return weighted_mean(booster.weighted(weight), booster.loss.value(residual, tau))

    states = jax.vmap(partial(descent.init, booster, tau))(training)
    first_risk = held_out_risk(states)
    risks = jnp.full(max_steps + 1, jnp.inf, tau.dtype).at[0].set(first_risk)
    first = _FoldsState(states, risks, zero, zero, first_risk)

    def advance(tuned: Booster, last: _FoldsState) -> _FoldsState:
        states, done = _step_folds(tuned, tau, training, last.folds), last.done + 1
        risk = held_out_risk(states)
        needed = last.best_risk - _LEAST_FALL * last.best_risk - _LEAST_FALL_OF_FIRST * first_risk
        best_step, best_risk = choose(risk < needed, (done, risk), (last.best_step, last.best_risk))
        return _FoldsState(states, last.risk.at[done].set(risk), done, best_step, best_risk)

    def try_df(search: _DfSearch) -> _DfSearch:
        best, df = search.best, search.next_df
        may_double = double_df & (df < _MOST_DOUBLED_DF)
        limit = jnp.where(may_double, min(_STEPS_BEFORE_DOUBLING, max_steps), max_steps)
        end = lax.while_loop(
            lambda state: state.falling() & (state.done < limit),
            partial(advance, booster.with_df(df)),
            first,
        )
        found = EarlyStopping(df, end.risk.argmin().astype(jnp.int32), end.risk, ~end.falling())
        better = found.risk.min() <= best.risk.min()
        best = choose(better, found, best._replace(turned=jnp.array(True)))
        return _DfSearch(best, 2 * df, better & ~found.turned & (limit < max_steps))

    start = _DfSearch(EarlyStopping(df, zero, risks, jnp.array(False)), df, jnp.array(True))
    return lax.while_loop(lambda search: search.unfinished, try_df, start).best


class ResampledFit(NamedTuple):
    theta: Array
    selected: Array  # Whether each learner's term was ever chosen.


class _ResampleState(NamedTuple):
    state: BoostingState
    selected: Array
    terms: Array  # The number of different terms that have been chosen.
    done: Array


@jax.jit
def resample(
    booster: Booster, most_terms: Array, settings: BoostingSettings, weight: Array
) -> ResampledFit:
    """Boost with other weights, stopping early once `most_terms` different terms are in."""
    tau, df, steps = map(jnp.asarray, settings)
    booster, term = booster.with_df(df), jnp.asarray(booster.layout.term)

    def advance(last: _ResampleState) -> _ResampleState:
        state = descent.step(booster, tau, weight, last.state)
        selected = last.selected | (term == term[state.learner])
        terms = last.terms + ~last.selected[state.learner]
        return _ResampleState(state, selected, terms, last.done + 1)

    def unfinished(last: _ResampleState) -> Array:
        return (last.done < steps) & (last.terms < most_terms)

    zero = jnp.int32(0)
    start = _ResampleState(descent.init(booster, tau, weight), term < 0, zero, zero)
    end = lax.while_loop(unfinished, advance, start)
    return ResampledFit(end.state.theta, end.selected)
