"""Boosting as compiled loops: a fit, its cross-validation, and a fit with other weights.

A compiled loop cannot be interrupted, so each is run in stages. A `start_` function gives its
first state. Its `continue_` function takes up to `allowed` more steps, which fit the
`capacity` of its history, and gives a `Stage`.
"""

from functools import partial
from typing import Any, NamedTuple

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


class Stage(NamedTuple):
    """A loop's state, whether it has more steps to take, and vectors over this stage's steps."""

    state: Any
    unfinished: Array
    history: tuple[Array, ...] = ()


class BoostedFit(NamedTuple):
    """One fit, after the steps that are `done`.

    Attributes:
        state: Its coordinates and risk.
        done: The number of steps.
        counts: How many of them each learner made.
        lambdas: Each learner's.
        edf: Each learner's trace of I - (I - rate S)^k, where S is its hat matrix and k its count.
    """

    state: BoostingState
    done: Array
    counts: Array
    lambdas: Array
    edf: Array


@jax.jit
def start_fit(booster: Booster, tau: Array) -> BoostedFit:
    """The fit before its first step."""
    first = descent.init(booster, tau, jnp.asarray(booster.problem.weight))
    zeros = jnp.zeros(len(booster.layout.term), tau.dtype)
    return BoostedFit(first, jnp.int32(0), zeros, zeros, zeros)


@partial(jax.jit, static_argnames=("capacity",))
def continue_fit(
    booster: Booster,
    allowed: Array,
    progress: tuple[BoostingSettings, BoostedFit],
    *,
    capacity: int,
) -> Stage:
    """Boost toward `settings.steps`. The history is the risk, or NaN; and the learner, or -1."""
    settings, begun = progress
    tau, df, steps = map(jnp.asarray, settings)
    booster, weight = booster.with_df(df), jnp.asarray(booster.problem.weight)

    def advance(at: Array, last: tuple[BoostingState, Array, Array]) -> tuple[Any, ...]:
        state = descent.step(booster, tau, weight, last[0])
        return state, last[1].at[at].set(state.risk), last[2].at[at].set(state.learner)

    taken = jnp.minimum(steps - begun.done, allowed)
    empty = jnp.full(capacity, jnp.nan, tau.dtype), jnp.full(capacity, -1, jnp.int32)
    state, risk, learner = lax.fori_loop(0, taken, advance, (begun.state, *empty))
    counts = begun.counts.at[learner].add((learner >= 0).astype(tau.dtype))
    edf = [
        (1 - (1 - booster.rate * batch.hat_eigenvalues) ** count[:, None]).sum(1)
        for batch, count in zip(booster.learners.batches, booster.by_batch(counts), strict=True)
    ]
    lambdas = jnp.asarray(booster.lambdas)
    end = BoostedFit(state, begun.done + taken, counts, lambdas, jnp.concatenate(edf))
    return Stage(end, end.done < steps, (risk, learner))


class EarlyStopping(NamedTuple):
    """One try of cross-validation, with one df."""

    df: Array
    start: Array  # The number of steps in the tries before it.
    done: Array
    steps: Array  # Where the held-out risk was least.
    risk: Array  # That risk.
    turned: Array  # Whether it stopped falling.


class _FoldsState(NamedTuple):
    folds: BoostingState
    found: EarlyStopping
    best_step: Array  # The last step at which the risk fell by more than it would on a plateau.
    best_risk: Array

    def falling(self) -> Array:
        return self.found.done < self.best_step + self.best_step // 3 + _PATIENCE


class _DfSearch(NamedTuple):
    best: EarlyStopping
    first: _FoldsState  # Where each try starts.
    now: _FoldsState
    unfinished: Array


def _step_folds(
    booster: Booster, tau: Array, weights: Array, states: BoostingState
) -> BoostingState:
    """The learners are read once for all folds. On a CPU, each fold's rows are quicker alone."""
    steps = jax.vmap(partial(descent.propose, booster, tau))(weights, states)
    folds, apply = (weights, states, steps), partial(descent.apply, booster, tau)
    return lax.map(lambda fold: apply(*fold), folds) if on_cpu() else jax.vmap(apply)(*folds)


def _training_weights(booster: Booster, fold: Array, folds: int) -> Array:
    is_held_out = fold[None] == jnp.arange(folds, dtype=fold.dtype)[:, None]
    return jnp.where(is_held_out, 0, jnp.asarray(booster.problem.weight)[None])


def _held_out_risk(booster: Booster, fold: Array, tau: Array, states: BoostingState) -> Array:
    residual = states.residual[fold, jnp.arange(len(fold))]
    weight = booster.weighted(jnp.asarray(booster.problem.weight))
    return weighted_mean(weight, booster.loss.value(residual, tau))


@partial(jax.jit, static_argnames=("folds",))
def start_cross_validation(
    booster: Booster, fold: Array, tau_and_df: tuple[Array, Array], *, folds: int
) -> _DfSearch:
    """The start of a search for the steps and the df. `fold` labels the rows."""
    (tau, df), zero = tau_and_df, jnp.int32(0)
    states = jax.vmap(partial(descent.init, booster, tau))(_training_weights(booster, fold, folds))
    risk = _held_out_risk(booster, fold, tau, states)
    best = EarlyStopping(df, zero, zero, zero, risk, jnp.array(False))
    first = _FoldsState(states, best, zero, risk)
    return _DfSearch(best, first, first, jnp.array(True))


@partial(jax.jit, static_argnames=("capacity", "max_steps", "double_df"))
def continue_cross_validation(
    booster: Booster,
    fold: Array,
    allowed: Array,
    progress: tuple[Array, _DfSearch],
    *,
    capacity: int,
    max_steps: int,
    double_df: bool,
) -> Stage:
    """Boost the folds in step until their held-out risk, which is the history, has turned.

    With `double_df`, a risk that is slow to turn starts the search again with twice the `df`.
    """
    tau, begun = progress
    first = begun.first
    training = _training_weights(booster, fold, len(first.folds.risk))

    def taken(now: _FoldsState) -> Array:
        return now.found.start + now.found.done - begun.now.found.start - begun.now.found.done

    def advance(tuned: Booster, carry: tuple[_FoldsState, Array]) -> tuple[_FoldsState, Array]:
        last, history = carry
        states, done = _step_folds(tuned, tau, training, last.folds), last.found.done + 1
        risk = _held_out_risk(booster, fold, tau, states)
        steps = jnp.where(risk < last.found.risk, done, last.found.steps)
        found = last.found._replace(done=done, steps=steps, risk=jnp.minimum(risk, last.found.risk))
        fall = _LEAST_FALL * last.best_risk + _LEAST_FALL_OF_FIRST * first.best_risk
        best = choose(risk < last.best_risk - fall, (done, risk), (last.best_step, last.best_risk))
        return _FoldsState(states, found, *best), history.at[taken(last)].set(risk)

    def try_df(carry: tuple[_DfSearch, Array]) -> tuple[_DfSearch, Array]:
        search, history = carry
        df = search.now.found.df
        may_double = double_df & (df < _MOST_DOUBLED_DF)
        limit = jnp.where(may_double, min(_STEPS_BEFORE_DOUBLING, max_steps), max_steps)

        def unfinished(now: _FoldsState) -> Array:
            return now.falling() & (now.found.done < limit)

        end, history = lax.while_loop(
            lambda carry: unfinished(carry[0]) & (taken(carry[0]) < allowed),
            partial(advance, booster.with_df(df)),
            (search.now, history),
        )
        found = end.found._replace(turned=~end.falling())
        better = found.risk <= search.best.risk
        best = choose(better, found, search.best._replace(turned=jnp.array(True)))
        doubled = first.found._replace(df=2 * df, start=found.start + found.done)
        again = better & ~found.turned & (limit < max_steps)
        tried = _DfSearch(best, first, first._replace(found=doubled), again)
        return choose(unfinished(end), search._replace(now=end), tried), history

    end, history = lax.while_loop(
        lambda carry: carry[0].unfinished & (taken(carry[0].now) < allowed),
        try_df,
        (begun, jnp.full(capacity, jnp.nan, tau.dtype)),
    )
    return Stage(end, end.unfinished, (history,))


class ResampledFit(NamedTuple):
    theta: Array
    selected: Array  # Whether each learner's term was ever chosen.


class _ResampleState(NamedTuple):
    state: BoostingState
    selected: Array
    terms: Array  # The number of different terms that have been chosen.
    done: Array


@jax.jit
def start_resample(
    booster: Booster, most_terms: Array, settings: BoostingSettings, weight: Array
) -> _ResampleState:
    """The start of a fit with other weights."""
    first, zero = descent.init(booster, jnp.asarray(settings.tau), weight), jnp.int32(0)
    return _ResampleState(first, jnp.zeros(len(booster.layout.term), bool), zero, zero)


@jax.jit
def continue_resample(
    booster: Booster,
    most_terms: Array,
    settings: BoostingSettings,
    allowed: Array,
    progress: tuple[Array, _ResampleState],
) -> Stage:
    """Boost toward `settings.steps`, stopping early once `most_terms` different terms are in."""
    weight, begun = progress
    tau, df, steps = map(jnp.asarray, settings)
    booster, term = booster.with_df(df), jnp.asarray(booster.layout.term)

    def advance(last: _ResampleState) -> _ResampleState:
        state = descent.step(booster, tau, weight, last.state)
        selected = last.selected | (term == term[state.learner])
        terms = last.terms + ~last.selected[state.learner]
        return _ResampleState(state, selected, terms, last.done + 1)

    def unfinished(last: _ResampleState) -> Array:
        return (last.done < steps) & (last.terms < most_terms)

    end = lax.while_loop(
        lambda last: unfinished(last) & (last.done < begun.done + allowed), advance, begun
    )
    return Stage(end, unfinished(end))
