"""Newton's method for a smooth loss plus penalties, tuning lambdas and width as it goes."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jqr.additive.engine import Solution
from jqr.additive.penalized import marginal_likelihood
from jqr.additive.penalized.marginal_likelihood import Member, Tuner
from jqr.core.arrays import choose
from jqr.core.losses import Loss
from jqr.linalg import blocks
from jqr.linalg.blocks import Blocks
from jqr.linalg.cholesky import aliased, factorise
from jqr.linalg.design import Problem
from jqr.linalg.gram import Sums

_MAX_STEPS, _MAX_TRIES = 300, 20


class _State(NamedTuple):
    theta: Array
    curvature: Array  # Each row's, times its weight, as it stands in
    sums: Sums  # these.
    dropped: Array
    freedom: Array
    tuner: Tuner
    damping: Array  # The share of a safe bound on the curvature that is added to it.
    steps: Array
    converged: Array


class _Bracket(NamedTuple):
    length: Array
    low: Array
    high: Array
    tries: Array
    done: Array


def spread(problem: Problem) -> tuple[Array, Array]:
    """A centre of y and a positive distance from it, on neither of which an outlier pulls far."""
    y = problem.y
    scale = problem.mean(jnp.sqrt(abs(y - problem.mean(y)))) ** 2
    near = 1 / (abs(y - problem.mean(y)) + scale + jnp.finfo(y.dtype).tiny ** 0.5)
    centre = problem.mean(y * near) / problem.mean(near)
    scale = problem.mean(jnp.sqrt(abs(y - centre))) ** 2
    eps = jnp.finfo(y.dtype).eps
    return centre, jnp.where(scale > 8 * eps * abs(centre), scale, eps**0.5)


def _line_search(
    problem: Problem, loss: Loss, at: tuple[Array, ...], move: Array, fall: Array, bend: Array
) -> Array:
    """A step length at which little of the rate of descent, `fall`, is left.

    `move` is the step's change to the fit, and `bend` the penalty's second derivative along it.
    """
    residual, tau, width = at
    pull, slope = problem.weight * move, loss.score(*at)

    def search(now: _Bracket) -> _Bracket:
        length, low, high, tries, _ = now
        there = residual - length * move, tau, width
        left = fall + (pull * (loss.score(*there) - slope)).sum() - length * bend
        guess = length + left / ((pull * move * loss.curvature(*there)).sum() + bend)
        low, high = jnp.where(left > 0, length, low), jnp.where(left > 0, high, length)
        middle = jnp.where(low > 0, jnp.sqrt(low * jnp.minimum(high, 16 * low)), high / 8)
        guess = jnp.where((low < guess) & (guess < jnp.minimum(high, 4 * length)), guess, middle)
        done = ~(abs(left) > 0.25 * fall) | (tries >= _MAX_TRIES)
        return _Bracket(jnp.where(done, length, guess), low, high, tries + 1, done)

    one = jnp.ones_like(fall)
    start = _Bracket(one, 0 * one, jnp.inf * one, jnp.int32(0), ~(fall > 0))
    return lax.while_loop(lambda now: ~now.done, search, start).length


def _reweighted(problem: Problem, loss: Loss, at: tuple[Array, ...], now: _State) -> _State:
    design = problem.design
    if loss.piecewise_quadratic:  # Only a row that has changed sides has a new curvature.
        curvature = problem.weight * loss.curvature(*at)
        sums = now.sums.changed(design, curvature - now.curvature)
    else:
        curvature = problem.weight * (loss.curvature(*at) + now.damping * loss.curvature_bound(*at))
        sums = Sums.empty(design).added(design, curvature)
    return now._replace(curvature=curvature, sums=sums)


@partial(jax.jit, static_argnames=("loss", "calibrated"))
def solve(problem: Problem, member: Member, *, loss: Loss, calibrated: bool = True) -> Solution:
    """Minimise the loss plus penalties. Each factorisation serves a step of theta and of tuning."""
    design, penalty, y, weight = problem = problem.chained()
    eps = jnp.finfo(y.dtype).eps
    centre, distance = spread(problem)

    def begin(now: _State, gram: Blocks) -> tuple[Array, Tuner]:
        return aliased(gram, design, penalty), now.tuner.started(gram, penalty)

    def advance(now: _State) -> _State:
        residual = y - design.times(now.theta)
        at = residual, member.tau, now.tuner.width
        now = _reweighted(problem, loss, at, now)
        gram = now.sums.gram(design)
        dropped, tuner = lax.cond(
            now.steps == 0, begin, lambda now, _: (now.dropped, now.tuner), now, gram
        )

        lambdas = tuner.lambdas if member.lambdas is None else member.lambdas
        factor = factorise(gram, penalty, lambdas, dropped)
        score = design.collect(weight * loss.score(*at)) - 2 * penalty.times(lambdas, now.theta)
        direction = factor.solve(score)
        move, fall = design.times(direction), (score * direction).sum()
        rounding = eps * residual**2 + (16 * eps * (abs(y - residual) + distance)) ** 2
        small = fall <= (now.curvature * rounding).sum()
        bend = 2 * (direction * penalty.times(lambdas, direction)).sum()
        length = _line_search(problem, loss, at, move, jnp.where(small, 0, fall), bend)
        theta = now.theta + length * direction

        def measure() -> tuple[Array, Tuner]:
            freedom = blocks.freedom(factor.inverse(), gram)
            fit = marginal_likelihood.Progress(
                theta, residual - length * move, factor, freedom, now.steps
            )
            retuned = marginal_likelihood.retune(problem, loss, member, tuner, fit, calibrated)
            return freedom, choose(tuner.active, retuned, tuner)

        freedom, retuned = lax.cond(tuner.active | small, measure, lambda: (now.freedom, tuner))
        return now._replace(
            theta=theta,
            dropped=dropped,
            freedom=freedom,
            tuner=retuned,
            damping=jnp.clip(now.damping * jnp.where(length < 0.5, 30, 0.03), 1e-6, 1),
            steps=now.steps + 1,
            converged=small & ~retuned.active,
        )

    def busy(now: _State) -> Array:
        return ~now.converged & (now.steps < _MAX_STEPS) & ~jnp.isnan(now.theta[0])

    zero = jnp.zeros(design.shape.size, y.dtype)
    start = _State(
        theta=zero.at[0].set(centre),
        curvature=jnp.zeros_like(y),
        sums=Sums.empty(design),
        dropped=zero > 0,
        freedom=zero,
        tuner=Tuner.first(penalty, loss, member, distance),
        damping=jnp.full_like(distance, 0.1),
        steps=jnp.int32(0),
        converged=jnp.array(False),
    )
    end = lax.while_loop(busy, advance, start)
    lambdas = end.tuner.lambdas if member.lambdas is None else member.lambdas
    width = loss.kinked * (end.tuner.width if member.width is None else member.width)
    theta = jnp.where(end.dropped, 0, end.theta)
    return Solution(theta, lambdas, width, end.freedom, end.dropped, end.converged)
