"""The default engine: the minimiser of the loss plus penalties."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jqr.additive.engine import Solution, Task
from jqr.additive.penalized import criteria, exact, newton, sandwich
from jqr.additive.penalized.marginal_likelihood import Member
from jqr.core import checks, text
from jqr.core.arrays import constant
from jqr.core.dispatch import FloatArray, is_traced
from jqr.core.losses import Loss
from jqr.core.parallel import each
from jqr.io.model_file import storable
from jqr.linalg.blocks import Blocks
from jqr.linalg.design import Problem

CRITERIA = ("calibrated", "schall", *criteria.SCORES)


@storable
@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Penalized:
    """Minimise the loss plus penalties.

    Args:
        criterion: How to choose lambdas that are not given. "calibrated" is a marginal likelihood
            whose scale is set so that outer levels are not overfitted, and the most accurate.
            "reml", "gcv" and "loo" are minimised by L-BFGS, through the fit's implicit
            derivatives. "schall" is the plain mixed-model iteration.
        lambdas, smoothing: As for `additive_quantile`.
    """

    criterion: str = jax.tree.static(default="calibrated")
    lambdas: Any = None
    smoothing: Any = None

    def __post_init__(self) -> None:
        checks.one_of("criterion", self.criterion, CRITERIA)

    def solve(self, task: Task) -> Solution:
        xp, loss = task.precision.xp, task.loss
        member = Member(task.tau, task.lambdas, task.width)
        sharp: FloatArray = False
        if loss.kinked:
            sharp = task.lambdas is not None if task.width is None else task.width == 0
            sharp = sharp if is_traced(sharp) else np.broadcast_to(sharp, task.tau.shape)
        if not is_traced(sharp) and not np.any(sharp):
            return self._smooth(task.problem, member, loss)
        if task.lambdas is None:  # The lambdas are chosen on the best smoothed loss.
            problem, asked = constant((task.problem, member._replace(width=None)))
            member = member._replace(lambdas=self._smooth(problem, asked, loss).lambdas)
        rough = each(_exact, (task.problem,), (task.tau, member.lambdas), derivatives=xp is jnp)
        if not is_traced(sharp) and np.all(sharp):
            return rough
        member = member._replace(width=xp.where(sharp, 1, task.width))
        smooth = self._smooth(task.problem, member, loss)

        def own(if_sharp: FloatArray, otherwise: FloatArray) -> FloatArray:
            flags = xp.reshape(sharp, (-1,) + (1,) * (if_sharp.ndim - 1))
            return xp.where(flags, if_sharp, otherwise)

        return jax.tree.map(own, rough._replace(details=None), smooth)

    def _smooth(self, problem: Problem, member: Member, loss: Loss) -> Solution:
        criterion = self.criterion if member.lambdas is None else "calibrated"
        in_jax = isinstance(problem.y, jax.Array)
        return each(_smooth, (problem,), member, loss=loss, criterion=criterion, derivatives=in_jax)

    def covariance(self, task: Task, solution: Solution, cluster: FloatArray | None) -> Blocks:
        members = task.tau, solution._replace(details=None)
        return each(sandwich.covariance, (task.problem, cluster), members, loss=task.loss)

    def details(self, fit: Any) -> exact.Duals | None:
        return fit.certificate

    def report(self, task: Task, solution: Solution) -> None:
        failed = (~np.asarray(solution.converged)).sum()
        if failed:
            checks.warn(
                f"{failed} of {text.count(len(task.tau), 'fit')} did not converge; see "
                "`converged`. Try float64 data, larger lambdas or more smoothing."
            )


@partial(jax.jit, static_argnames=("loss", "criterion", "derivatives"))
def _smooth(
    problem: Problem, member: Member, *, loss: Loss, criterion: str, derivatives: bool
) -> Solution:
    fixed, asked = lax.stop_gradient((problem, member))
    found = newton.solve(fixed, asked, loss=loss, calibrated=criterion not in ("schall", "reml"))
    if criterion in criteria.SCORES:
        asked = Member(asked.tau, found.lambdas, found.width)
        lambdas = criteria.minimise(fixed, asked, loss=loss, criterion=criterion)
        found = newton.solve(fixed, asked._replace(lambdas=lambdas), loss=loss)
    if not derivatives:
        return found
    return found._replace(theta=criteria.differentiable(problem, member, found, loss))


@partial(jax.jit, static_argnames=("derivatives",))
def _exact(problem: Problem, member: tuple[Array, Array], *, derivatives: bool) -> Solution:
    tau, lambdas = member
    found, stiffness = exact.solve(*lax.stop_gradient((problem, member)))
    if not derivatives:
        return found
    solved = lax.stop_gradient(problem.y - problem.design.times(found.theta))
    arguments = tau - lax.stop_gradient(tau) + found.details.multipliers, stiffness, solved
    inputs = problem, lambdas, arguments
    theta = derivatives.attach(_held, inputs, (found.theta, found.dropped, stiffness))
    return found._replace(theta=theta)


def _held(residual: Array, multipliers: Array, stiffness: Array, solved: Array) -> Array:
    """The check loss's slope near a solution, where stiff springs hold the fit to its rows."""
    return multipliers + stiffness * (residual - solved)
