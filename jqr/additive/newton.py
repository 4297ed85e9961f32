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
from jqr.losses import Loss

_MAX_STEPS, _MAX_TUNING = 300, 60
_GAIN = 2e-3  # Tuning stops once a step promises less than this, in units of a log likelihood.
_RANGE = 25.0  # How far log lambda may go from its start.


class Member(NamedTuple):
    """What to fit. Lambdas or a width of None are to be chosen."""

    tau: Array
    lambdas: Array | None
    width: Array | None


class _Tuner(NamedTuple):
    """Log lambdas with the log width last, and what steers their steps."""

    logs: Array
    origin: Array
    pace: Array  # Halved whenever a step turns back, which ends any cycle.
    last: Array
    active: Array


class _State(NamedTuple):
    theta: Array
    curvature: Array  # Of each row, as it stands in `gram`.
    gram: Blocks
    dropped: Array
    freedom: Array
    tuner: _Tuner
    damping: Array
    steps: Array
    converged: Array


def spread(problem: Problem) -> tuple[Array, Array]:
    """A centre of y and a positive distance from it, on neither of which an outlier pulls far."""
    y = problem.y
    scale = problem.mean(jnp.sqrt(abs(y - problem.mean(y)))) ** 2
    near = 1 / (abs(y - problem.mean(y)) + scale + jnp.finfo(y.dtype).tiny ** 0.5)
    centre = problem.mean(y * near) / problem.mean(near)
    scale = problem.mean(jnp.sqrt(abs(y - centre))) ** 2
    return centre, jnp.where(scale > 8 * jnp.finfo(y.dtype).eps * abs(centre), scale, 1)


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
    """Minimise the loss plus penalties. Only rows whose curvature changes alter the equations."""
    design, penalty, y, weight = problem
    tau, eps, smoothed = member.tau, jnp.finfo(y.dtype).eps, loss.power == 1
    centre, distance = spread(problem)
    count = len(penalty.diagonals)
    choose_lambdas, choose_width = member.lambdas is None, smoothed and member.width is None

    def tune(now: _State, theta: Array, residual: Array, inverse: Blocks, edf: Array) -> _Tuner:
        logs, origin, pace, last, _ = now.tuner
        lambdas, width = jnp.exp(logs[:count]), jnp.exp(logs[count])
        step, gradient = jnp.zeros_like(logs), jnp.zeros_like(logs)
        seen = tuning.noise(problem, loss, residual, tau, width, edf)
        if choose_lambdas:
            scale = (
                seen.scale
                if calibrated
                else tuning.plain_scale(problem, loss, residual, tau, width, edf)
            )
            found = tuning.lambda_step(penalty, theta, lambdas, inverse, scale)
            step, gradient = (jnp.pad(values, (0, 1)) for values in found)
        if (
            smoothed
        ):  # A given width is approached from a wide one too, which Newton's method needs.
            goal = (
                tuning.best_width(problem, seen, tau, width, edf) if choose_width else member.width
            )
            assert goal is not None
            move = jnp.clip(jnp.nan_to_num(jnp.log(goal / width)), -1.5, 1)
            step, gradient = (
                step.at[count].set(move),
                gradient.at[count].set(move if choose_width else 1e30),
            )
        pace = jnp.where(step * last < 0, pace / 2, jnp.minimum(1.3 * pace, 1))
        reach = (
            jnp.full_like(logs, _RANGE)
            .at[count]
            .set(-jnp.log(eps) / 2 if choose_width else jnp.inf)
        )
        step = jnp.clip(logs + pace * step - origin, -reach, reach) + origin - logs
        promise = jnp.where(abs(step) > 64 * eps, abs(step * gradient), 0).max()
        active = (promise > _GAIN * (1 if calibrated else 1e-3)) & (now.steps < _MAX_TUNING)
        active |= now.steps < 2 * (choose_lambdas or choose_width)
        return _Tuner(jnp.where(active, logs + step, logs), origin, pace, step, active)

    def begin(now: _State) -> _State:
        lambdas = (
            tuning.first_lambdas(now.gram, penalty) if choose_lambdas else jnp.ones(count, y.dtype)
        )
        logs = now.tuner.logs.at[:count].set(jnp.log(lambdas))
        tuner = now.tuner._replace(logs=logs, origin=logs)
        return now._replace(dropped=normal.aliased(now.gram, design, penalty), tuner=tuner)

    def setting(tuner: _Tuner) -> tuple[Array, Array]:
        values = jnp.exp(tuner.logs)
        return values[:count] if member.lambdas is None else member.lambdas, values[count]

    def advance(now: _State) -> _State:
        residual = y - design.times(now.theta)
        at = residual, tau, setting(now.tuner)[1]
        curvature = loss.curvature(*at) + (now.damping * loss.bound(*at) if smoothed else 0)
        change = curvature - now.curvature
        change = jnp.where(abs(change) > smoothed * 1e-4 * loss.bound(*at), change, 0)
        gram = now.gram.plus(normal.gram(design, weight * change, sparse=True))
        now = now._replace(gram=gram, curvature=now.curvature + change)
        now = lax.cond(now.steps == 0, begin, lambda now: now, now)

        lambdas = setting(now.tuner)[0]
        factor = Factor.of(normal.hessian(gram, penalty, lambdas, now.dropped))
        score = design.collect(weight * loss.slope(*at)) - 2 * penalty.times(lambdas, now.theta)
        direction = factor.solve(score)
        move, fall = design.times(direction), (score * direction).sum()
        rounding = (weight * now.curvature * (64 * eps * (abs(y) + distance)) ** 2).sum()
        small = fall <= eps * (weight * loss.value(*at)).sum() + rounding
        bend = 2 * (direction * penalty.times(lambdas, direction)).sum()
        length = _line_search(problem, loss, at, move, jnp.where(small, 0, fall), bend)
        theta = now.theta + length * direction

        def measure() -> tuple[Array, _Tuner]:
            inverse = factor.inverse()
            freedom = normal.freedom(inverse, gram)
            tuner = tune(now, theta, residual - length * move, inverse, freedom.sum())
            return freedom, jax.tree.map(partial(jnp.where, now.tuner.active), tuner, now.tuner)

        freedom, tuner = lax.cond(
            now.tuner.active | small, measure, lambda: (now.freedom, now.tuner)
        )
        damping = jnp.clip(now.damping * jnp.where(length < 0.5, 30, 0.03), 1e-6, 1)
        return now._replace(
            theta=theta,
            freedom=freedom,
            tuner=tuner,
            damping=damping,
            steps=now.steps + 1,
            converged=small & ~tuner.active,
        )

    zero, nothing = jnp.zeros(count + 1, y.dtype), jnp.zeros(design.shape.size, y.dtype)
    first = distance if member.width is None else jnp.maximum(distance, member.width)
    tuner = _Tuner(
        zero.at[count].set(jnp.log(first)),
        zero,
        zero + 1,
        zero,
        jnp.array(smoothed or choose_lambdas),
    )
    start = _State(
        nothing.at[0].set(centre),
        jnp.zeros_like(y),
        normal.zeros(design),
        nothing > 0,
        nothing,
        tuner,
        jnp.full_like(tau, 0.1),
        jnp.int32(0),
        jnp.array(False),
    )
    end = lax.while_loop(
        lambda now: ~now.converged & (now.steps < _MAX_STEPS) & ~jnp.isnan(now.theta[0]),
        advance,
        start,
    )
    lambdas, width = setting(end.tuner)
    width = smoothed * (width if member.width is None else member.width)
    theta = jnp.where(end.dropped, 0, end.theta)
    return Solution(theta, lambdas, width, end.freedom, end.dropped, end.converged, end.steps)
