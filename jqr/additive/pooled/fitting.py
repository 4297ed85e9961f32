"""Fitting the pooled model by turns: the scale, the location, the bases and the dependence."""

from dataclasses import dataclass

import numpy as np

from jqr.additive.assembly import Structure
from jqr.additive.pooled.adaptation import Adapter
from jqr.additive.pooled.atoms import Atoms, find_atoms
from jqr.additive.pooled.errors import LOGITS, ErrorLaw
from jqr.additive.pooled.model import PooledModel, Predictor
from jqr.additive.pooled.regression import ridge_terms
from jqr.additive.pooled.roles import FEW_FOR_LOCATION, FEW_FOR_SPREAD, Roles
from jqr.additive.pooled.scores import (
    LOCATION_WIDTHS,
    most_efficient,
    robust_scale,
    scale_step,
)
from jqr.additive.pooled.state import Round
from jqr.additive.problem import Problem
from jqr.additive.ranks import row_ranks
from jqr.core.control import update_if, while_loop
from jqr.core.dispatch import BoolArray, FloatArray, IntArray, namespace, portable
from jqr.core.losses import QUANTILE, Loss
from jqr.terms.base import Term

# The scale takes another scoring step if the last changed its logarithm by more than this, as a
# root mean square. Weights that are wrong by less cost the location under 10% of its efficiency.
_SCALE_CHANGE, _MOST_SCALE_STEPS = 0.15, 10
_LAST_CHOICE = 3  # Bases are chosen again as the scale sheds their lack of fit, up to this round.
_INTERPOLATED = 0.9  # A row with more leverage shows too little of its error to tell of the scale.
_HIDDEN_SHARE = 0.5  # Of the typical residual. A rare event then weighs as a few rows, not as all.
_TANGENT_ERROR = 0.015  # As a share of the scale: less than its standard error on 2,000 rows.


@dataclass(frozen=True)
class _Fitter:
    """The steps of a round."""

    adapter: Adapter
    loss: Loss
    roles: Roles | None
    least_scale: FloatArray
    hidden_noise: FloatArray | float  # By row: the most that an atom which is not spread can hide.

    def error_sizes(self, now: Round) -> FloatArray:
        """The errors from which the scale is found.

        Rows that all lie on one atom have no residual, though their next could be a rare event. So
        they count as having some of the mean squared residual, and their scale cannot collapse.
        """
        xp, typical = namespace(now), now.problem.mean(now.residual**2) ** 0.5
        hidden = xp.minimum(self.hidden_noise, _HIDDEN_SHARE * typical)
        return xp.hypot(now.errors(0.5), hidden / now.model.scale)

    def normalised(self, now: Round) -> Round:
        """With the scale multiplied by the constant that gives the errors unit size."""
        xp, model = namespace(now), now.model
        factor = robust_scale(self.error_sizes(now), now.problem.weight)
        factor = xp.maximum(factor, self.least_scale / model.scale.max())
        theta = model.log_scale.theta
        theta = theta + xp.log(factor) * (np.arange(len(theta)) == 0)
        log_scale = model.log_scale._replace(theta=theta)
        return now.with_model(scale=model.scale * factor, log_scale=log_scale)

    def fit_scale(self, now: Round) -> Round:
        """One scoring step for the log scale."""
        xp, problem, weight = namespace(now), now.problem, now.problem.weight
        step = scale_step(self.error_sizes(now), weight, first=now.scale_change == np.inf)
        step = xp.where(now.leverage < _INTERPOLATED, step, 0)
        if self.roles is None:
            regressor = now.model.regressor(now.structure, problem, ridge=True)
        else:
            regressor = Roles.regressor(self.roles.scale, now.model, now.structure, problem)
            regressor = regressor.wary(FEW_FOR_SPREAD)
        old = xp.log(now.model.scale)
        fit = regressor.fit(regressor.mean_request(old + step, now.scale_ratio), self.loss)
        new = problem.within_used(fit.fitted)
        change = new - old - problem.mean(new - old)
        now = now._replace(
            scale_ratio=fit.log_ratio,
            scale_change=xp.nan_to_num(xp.sqrt(problem.mean(change**2))),
        )
        return self.normalised(now.with_model(scale=xp.exp(new), log_scale=Predictor.of(fit)))

    def choose_loss(self, now: Round) -> Round:
        errors = ErrorLaw.of(now.errors(1), now.problem.weight)
        tau, width = most_efficient(self.loss, errors, now.leverage.sum())
        return now.with_model(location_tau=tau, location_width=width)

    def fit_location(self, now: Round) -> Round:
        xp, model = namespace(now), now.model
        problem = now.problem.standardised(model.scale)
        regressor = model.regressor(now.structure, problem, ridge=False)
        if self.roles is not None:
            held = Roles.held(self.roles.location, now.structure)
            regressor = regressor._replace(aliased=regressor.aliased | held).wary(FEW_FOR_LOCATION)
        start = model.location.theta
        # From a poor start, Newton's method needs a loss that is smooth across the residuals.
        distance = problem.mean(xp.sqrt(abs(problem.y - problem.design.times(start)))) ** 2
        request = regressor.request(
            problem.y,
            model.location_tau,
            model.location_width,
            start=start,
            first_width=xp.where(now.new_basis, distance, 0),
            log_ratio=now.location_ratio,
            rough=now.lacked_fit,
            leverages=True,
        )
        fit = regressor.fit(request, self.loss)
        return now._replace(
            residual=now.problem.y - fit.fitted * model.scale,
            leverage=fit.leverage,
            location_ratio=fit.log_ratio,
            new_basis=xp.asarray(False),
            lacked_fit=xp.asarray(False),
        ).with_model(location=Predictor.of(fit), aliased=fit.aliased)

    def rescaled(self, now: Round) -> Round:
        return self.choose_loss(self.fit_scale(self.normalised(now)))

    def turn(self, now: Round) -> Round:
        """A scale from the last residuals, a location, and bases.

        Where those residuals are of no use, as at first, only the location is fitted. No basis is
        chosen without a scale, since large noise in one region would pass for a rough curve.
        """
        xp, has_residuals = namespace(now), ~now.lacked_fit
        now = now._replace(number=now.number + has_residuals, new_dependence=xp.asarray(False))
        now = self.fit_location(update_if(xp, has_residuals, self.rescaled, now))
        now = update_if(
            xp, has_residuals & (now.number <= _LAST_CHOICE), self.adapter.choose_bases, now
        )
        if self.adapter.cluster is not None:
            now = update_if(xp, now.number == 0, self.adapter.with_dependence, now)
        return now

    def unfinished(self, now: Round) -> BoolArray:
        moving = (now.scale_change > _SCALE_CHANGE) & (now.number < _MOST_SCALE_STEPS)
        return moving | now.new_basis | now.new_dependence

    def additive_scale(self, now: Round) -> FloatArray:
        """The sum of terms that is nearest to the scale, in relative error."""
        xp, model = namespace(now), now.model
        problem, typical = now.problem.standardised(model.scale), model.typical_scale(now.problem)
        # The exponential's tangent at the typical scale serves, if the scale varies little.
        intercept = np.arange(len(model.aliased)) == 0
        tangent = typical * (model.log_scale.theta + intercept * (1 - xp.log(typical)))
        relative = model.scale / typical
        error = problem.mean(((1 + xp.log(relative)) / relative - 1) ** 2) ** 0.5

        def projected(_: FloatArray) -> FloatArray:
            regressor = model.regressor(now.structure, problem, ridge=False)
            ones = xp.ones_like(relative)
            width, ratio = xp.abs(1 - 1 / relative).max() + 1, xp.minimum(now.scale_ratio, 0)
            request = regressor.request(
                ones, 0.5, width, start=typical * intercept, log_ratio=ratio
            )
            return regressor.fit(request, self.loss).theta

        return update_if(xp, error > _TANGENT_ERROR, projected, tangent)

    def finished(self, now: Round) -> PooledModel:
        errors, weight = now.errors(1), now.problem.weight
        return now.model._replace(
            additive_scale=0 * now.model.additive_scale if self.roles else self.additive_scale(now),
            leave_one_out=errors - now.errors(0),
            errors=ErrorLaw.of(errors, weight),
        )


def _atoms(structure: Structure, problem: Problem) -> tuple[Atoms | None, IntArray | None]:
    xp, atoms = namespace(problem), find_atoms(problem.y, problem.weight)
    if xp is np and not atoms.exist:
        return None, None
    unranked = xp.zeros(len(problem.y), np.int32)
    return atoms, update_if(xp, atoms.exist, lambda _: row_ranks(structure, problem), unranked)


@portable
def fit_pooled(
    structure: Structure,
    problem: Problem,
    cluster: IntArray | None,
    *,
    loss: Loss,
    adapts: bool,
    roles: Roles | None = None,
) -> tuple[tuple[Term, ...], PooledModel]:
    """Fit y = location(x) + scale(x) error, where both predictors have the model's terms.

    Args:
        structure, problem: The model. Its splines must be `adaptable`.
        cluster: Each row's, numbered from 0, if rows within a cluster may be dependent.
        loss: That of the fit to come. For quantiles the location is robust and atoms are spread.
        adapts: Whether to choose the splines' bases.
        roles: The terms of each predictor, for a model of the whole distribution. That has no use
            for the additive scale, which is left at 0.

    Returns:
        The terms with their bases, and the model in the coordinates of those.
    """
    xp, dtype, size = namespace(problem), problem.y.dtype, structure.shape.size
    atoms, rank = _atoms(structure, problem) if loss.kinked else (None, None)
    lower, upper = (0, 0) if loss.kinked else find_atoms(problem.y, problem.weight).reach(problem.y)
    if atoms is not None and rank is not None:
        problem = problem._replace(y=atoms.spread(problem.y, rank))
    median, eps = QUANTILE.best_constant(problem.y, 0.5, problem.weight), np.finfo(dtype).eps
    spread = robust_scale(problem.y - median, problem.weight)
    spread = xp.where(spread > 0, spread, eps**0.25)

    zero, zeros, flag = xp.zeros((), dtype), xp.zeros_like(problem.y), xp.asarray(False)
    ratio = xp.zeros(len(structure.term_of_penalty) + len(ridge_terms(structure)), dtype)
    constant = Predictor(median * (np.arange(size) == 0), xp.zeros(size, dtype), ratio, zero)
    independent = xp.ones(len(structure.terms) + 1, dtype)
    no_errors = ErrorLaw(xp.zeros(len(LOGITS), dtype), zero)
    model = PooledModel(
        atoms=atoms,
        rank=rank,
        location=constant,
        location_tau=zero + 0.5,
        location_width=zero + LOCATION_WIDTHS[0],
        log_scale=constant,
        scale=zeros + spread,
        additive_scale=constant.theta,
        leave_one_out=zeros,
        errors=no_errors,
        design_effect=independent,
        aliased=xp.zeros(size, bool),
    )
    first = Round(
        structure=structure,
        problem=problem,
        model=model,
        residual=zeros,
        leverage=zeros,
        location_ratio=ratio,
        scale_ratio=ratio,
        serial_effect=independent,
        number=xp.zeros((), np.int32),
        scale_change=zero + np.inf,
        new_basis=flag,
        lacked_fit=~flag,
        new_dependence=flag,
    )
    adapter = Adapter(structure.terms, cluster, adapts)
    fitter = _Fitter(
        adapter, loss, roles, spread * eps**0.4, hidden_noise=(upper - lower) / 12**0.5
    )
    end = while_loop(xp, fitter.unfinished, fitter.turn, first)
    return end.structure.terms, fitter.finished(end)
