"""Newton's method for a smooth loss plus penalties, tuning lambdas and width as it goes."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jqr.additive import normal, tuning
from jqr.additive.design import Problem
from jqr.additive.engine import Solution
from jqr.additive.normal import Blocks, Factor
from jqr.additive.tuning import Member, Tuner
from jqr.losses import Loss

_MAX_STEPS = 300


class _State(NamedTuple):
    theta: Array
    dropped: Array
    freedom: Array
    tuner: Tuner
    damping: Array  # The share of a safe bound on the curvature that is added to it.
    steps: Array
    converged: Array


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
    pull, slope = problem.weight * move, loss.slope(*at)

    def search(state: tuple[Array, ...]) -> tuple[Array, ...]:
        length, low, high, tries, _ = state
        there = residual - length * move, tau, width
        left = fall + (pull * (loss.slope(*there) - slope)).sum() - length * bend
        guess = length + left / ((pull * move * loss.curvature(*there)).sum() + bend)
        low, high = jnp.where(left > 0, length, low), jnp.where(left > 0, high, length)
        middle = jnp.where(low > 0, jnp.sqrt(low * jnp.minimum(high, 16 * low)), high / 8)
        guess = jnp.where((low < guess) & (guess < jnp.minimum(high, 4 * length)), guess, middle)
        done = ~(abs(left) > 0.25 * fall) | (tries >= 20)
        return jnp.where(done, length, guess), low, high, tries + 1, done

    one = jnp.ones_like(fall)
    start: tuple[Array, ...] = one, 0 * one, jnp.inf * one, jnp.int32(0), ~(fall > 0)
    return lax.while_loop(lambda state: ~state[-1], search, start)[0]


@partial(jax.jit, static_argnames=("loss", "calibrated"))
def solve(problem: Problem, member: Member, *, loss: Loss, calibrated: bool = True) -> Solution:
    """Minimise the loss plus penalties. Each factorisation serves a step of theta and of tuning."""
    design, penalty, y, weight = problem
    eps, (centre, distance) = jnp.finfo(y.dtype).eps, spread(problem)

    def begin(now: _State, gram: Blocks) -> _State:
        tuner = now.tuner.started(gram, penalty)
        return now._replace(dropped=normal.aliased(gram, design, penalty), tuner=tuner)

    def advance(now: _State) -> _State:
        residual = y - design.times(now.theta)
        at = residual, member.tau, now.tuner.width
        damping = now.damping * loss.bound(*at) if loss.power == 1 else 0
        curvature = weight * (loss.curvature(*at) + damping)
        gram = normal.gram(design, curvature)
        now = lax.cond(now.steps == 0, begin, lambda now, _: now, now, gram)

        lambdas = now.tuner.lambdas if member.lambdas is None else member.lambdas
        factor = Factor.of(normal.hessian(gram, penalty, lambdas, now.dropped))
        score = design.collect(weight * loss.slope(*at)) - 2 * penalty.times(lambdas, now.theta)
        direction = factor.solve(score)
        move, fall = design.times(direction), (score * direction).sum()
        rounding = (curvature * (16 * eps * (abs(y - residual) + distance)) ** 2).sum()
        small = fall <= eps * (curvature * residual**2).sum() + rounding
        bend = 2 * (direction * penalty.times(lambdas, direction)).sum()
        length = _line_search(problem, loss, at, move, jnp.where(small, 0, fall), bend)
        theta = now.theta + length * direction

        def measure() -> tuple[Array, Tuner]:
            inverse = factor.inverse()
            freedom = normal.freedom(inverse, gram)
            fit = tuning.Progress(
                theta, residual - length * move, inverse, freedom.sum(), now.steps
            )
            tuner = tuning.retune(problem, loss, member, now.tuner, fit, calibrated)
            return freedom, jax.tree.map(partial(jnp.where, now.tuner.active), tuner, now.tuner)

        freedom, tuner = lax.cond(
            now.tuner.active | small, measure, lambda: (now.freedom, now.tuner)
        )
        damping = jnp.clip(now.damping * jnp.where(length < 0.5, 30, 0.03), 1e-6, 1)
        return _State(
            theta, now.dropped, freedom, tuner, damping, now.steps + 1, small & ~tuner.active
        )

    def busy(now: _State) -> Array:
        return ~now.converged & (now.steps < _MAX_STEPS) & ~jnp.isnan(now.theta[0])

    zero, tuner = (
        jnp.zeros(design.shape.size, y.dtype),
        Tuner.first(penalty, loss, member, distance),
    )
    damping, no = jnp.full_like(distance, 0.1), jnp.array(False)
    start = _State(zero.at[0].set(centre), zero > 0, zero, tuner, damping, jnp.int32(0), no)
    end = lax.while_loop(busy, advance, start)
    lambdas = end.tuner.lambdas if member.lambdas is None else member.lambdas
    width = (loss.power == 1) * (end.tuner.width if member.width is None else member.width)
    theta = jnp.where(end.dropped, 0, end.theta)
    return Solution(theta, lambdas, width, end.freedom, end.dropped, end.converged)
