"""The model T(y) = location(x) + scale(x) shape(x, error), and its distribution at given rows."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from jqr.additive.marginal import added_variance, has_unseen
from jqr.additive.pooled.model import PooledModel
from jqr.additive.prediction import linear_predictors
from jqr.additive.task import Task
from jqr.core.arrays import pick
from jqr.core.dispatch import BoolArray, FloatArray, namespace
from jqr.core.losses import log_normal_cdf, normal_cdf, normal_quantile
from jqr.distribution.components.hurdle import EndMasses, Hurdle
from jqr.distribution.components.law import Law
from jqr.distribution.components.shape import Shape
from jqr.distribution.components.support import Support
from jqr.distribution.components.transformation import Transformation
from jqr.linalg.design import Design
from jqr.terms.base import Term

# The share of a variance that rounding may explain. Beyond it most rows are in one cell, and the
# correction fails.
_MOST_ROUNDING = 0.4


class DistributionModel(NamedTuple):
    """All that was fitted, in standard units.

    Attributes:
        hurdle: The atoms at the ends, or None if there is known to be none. The rest describes the
            other rows.
        support: How the latent response gives the observed one.
        transformation: T, of the latent response.
        pooled: The location and the scale of T(y).
        shape: None if the errors are alike in every row.
        law: That of the errors before any change of shape.
        marginal_law: That of the errors together with the random effects, if there are any.
    """

    hurdle: Hurdle | None
    support: Support
    transformation: Transformation
    pooled: PooledModel
    shape: Shape | None
    law: Law
    marginal_law: Law | None


def _without_rounding(
    model: DistributionModel, location: FloatArray, scale: FloatArray
) -> tuple[FloatArray, FloatArray]:
    """The location and the scale, with Sheppard's correction about the median.

    Rounding to a lattice adds a twelfth of its squared step to the variance, and spreading each
    value over its cell adds another.
    """
    xp, transformation = namespace(model, scale), model.transformation
    lower, median, upper = model.law.quantile(np.array([-1, 0, 1], scale.dtype))
    step = model.support.step * transformation.derivative(
        transformation.undo(location + median * scale)
    )
    added = (2 * step / (scale * (upper - lower))) ** 2 / 6
    corrected = scale * xp.sqrt(1 - xp.minimum(added, _MOST_ROUNDING))
    return location + median * (scale - corrected), corrected


class Conditional(NamedTuple):
    """The distribution in each of some rows, in standard units.

    An argument is a matrix with a column for each row, or with one column. A level is given by its
    normal score z.

    Attributes:
        model: What the rows share.
        location, scale: (rows,).
        effects: (steps, rows). Those of the shape, if there is one.
        probits: (2, rows). Those of the hurdle, if there is one.
        is_marginal: (rows,). Whether a row has a random effect that the fit never saw, if any may.
    """

    model: DistributionModel
    location: FloatArray
    scale: FloatArray
    effects: FloatArray | None
    probits: FloatArray | None
    is_marginal: BoolArray | None

    @staticmethod
    def of(
        task: Task, model: DistributionModel, terms: Sequence[Term], design: Design
    ) -> "Conditional":
        """At the rows of the `terms`, whose design this is."""
        xp, theta = namespace(model, design), model.pooled.location.theta
        location, scale = design.times(theta), model.pooled.scale_at(design)
        if xp is not np or model.support.step > 0:
            location, scale = _without_rounding(model, location, scale)
        effects = None if model.shape is None else model.shape.effects(design)
        probits = None
        if model.hurdle is not None:
            probits = linear_predictors(design, model.hurdle.predictor.theta)
        if not has_unseen(terms):
            return Conditional(model, location, scale, effects, probits, None)
        flags = xp.stack([own != 0 for term in terms if (own := term.unseen()) is not None]).any(0)
        scale = xp.sqrt(scale**2 + added_variance(task, terms, theta))
        effects = None if effects is None else xp.where(flags[None], 0, effects)
        if model.hurdle is not None:
            added = [added_variance(task, terms, own) for own in model.hurdle.predictor.theta]
            probits = probits / xp.sqrt(1 + xp.stack(added))
        return Conditional(model, location, scale, effects, probits, flags)

    def cut(self, rows: slice) -> "Conditional":
        """At a slice of the rows."""
        return Conditional(self.model, *pick(self[1:], np.s_[..., rows]))

    def _of_law(
        self, method: Callable[[Law, FloatArray], FloatArray], values: FloatArray
    ) -> FloatArray:
        """A method of each row's own law."""
        own = method(self.model.law, values)
        if self.is_marginal is None or self.model.marginal_law is None:
            return own
        marginal = method(self.model.marginal_law, values)
        return namespace(own).where(self.is_marginal[None], marginal, own)

    def _masses(self) -> EndMasses | None:
        if self.model.hurdle is None or self.probits is None:
            return None
        return EndMasses.of(self.model.hurdle.ends, self.probits)

    def inner_score(self, z: FloatArray) -> FloatArray:
        """That of a level among the values between the ends. On an atom at one it is infinite."""
        return z if (masses := self._masses()) is None else masses.inner_score(z)

    def errors(self, z: FloatArray) -> FloatArray:
        """The quantile of each row's error, at a finite inner score."""
        errors, shape = self._of_law(Law.quantile, z), self.model.shape
        return (
            errors if shape is None or self.effects is None else shape.apply(self.effects, errors)
        )

    def transformed(self, z: FloatArray) -> FloatArray:
        """The quantile of T(y), at a finite inner score."""
        return self.location[None] + self.scale[None] * self.errors(z)

    def observed(self, t: FloatArray, z: FloatArray) -> FloatArray:
        """The response at values of T(y); or the end of its range, where `z` is infinite."""
        xp, support = namespace(t, z), self.model.support
        least, greatest = support.floor.value, -support.ceiling.value
        if self.model.hurdle is not None:
            ends = self.model.hurdle.ends
            least, greatest = xp.where(ends.exist, ends.values, xp.stack([least, greatest]))
        found = support.observed(self.model.transformation.undo(t))
        return xp.where(z == -np.inf, least, xp.where(z == np.inf, greatest, found))

    def quantile(self, z: FloatArray) -> FloatArray:
        inner = self.inner_score(z)
        return self.observed(self.transformed(finite(inner)), inner)

    def _latent_scores(self, latent: FloatArray) -> tuple[FloatArray, FloatArray]:
        """The inner scores of latent responses, and the logarithm of their derivative."""
        xp, transformation, shape = (
            namespace(self, latent),
            self.model.transformation,
            self.model.shape,
        )
        errors = (transformation.apply(finite(latent)) - self.location[None]) / self.scale[None]
        log_slope = xp.log(transformation.derivative(finite(latent)) / self.scale[None])
        if shape is not None and self.effects is not None:
            errors, of_shape = shape.undo(self.effects, errors)
            log_slope = log_slope + of_shape
        z = self._of_law(Law.score, errors)
        return xp.where(xp.isinf(latent), latent, z), log_slope - xp.log(self._of_law(Law.slope, z))

    def scores(self, y: FloatArray) -> tuple[FloatArray, FloatArray]:
        """The normal scores of P(Y < y) and of P(Y <= y)."""
        with np.errstate(invalid="ignore"):  # An infinite y is compared with infinite bounds.
            xp, (start, stop, _) = namespace(self, y), self.model.support.interval(y)
        lower, upper = self._latent_scores(start)[0], self._latent_scores(stop)[0]
        if self.model.hurdle is None or (masses := self._masses()) is None:
            return lower, upper
        least, greatest = self.model.hurdle.ends.values
        lower, upper = masses.outer_score(lower), masses.outer_score(upper)
        lower = xp.where(y <= least, -np.inf, xp.where(y > greatest, np.inf, lower))
        return lower, xp.where(y < least, -np.inf, xp.where(y >= greatest, np.inf, upper))

    def z_score(self, y: FloatArray) -> FloatArray:
        """That of the mid-cdf. It is computed in the nearer tail, which keeps its digits."""
        xp, (lower, upper) = namespace(self, y), self.scores(y)
        sign, is_atom = xp.where(lower > -upper, -1, 1), lower < upper
        middle = (normal_cdf(sign * lower) + normal_cdf(sign * upper)) / 2
        found = sign * normal_quantile(xp.where(is_atom & (middle > 0), middle, 0.5))
        # Where that probability underflows, the edge that is nearer the median stands for it.
        return xp.where(is_atom & (middle > 0), found, xp.where(sign > 0, upper, lower))

    def log_density(self, y: FloatArray, unit: FloatArray) -> FloatArray:
        """The log mass at an atom, and elsewhere the log density for each `unit` of y."""
        xp, (lower, upper) = namespace(self, y), self.scores(y)
        is_atom, is_upper = lower < upper, lower > -upper
        near = log_normal_cdf(xp.where(is_atom, xp.where(is_upper, -lower, upper), 1))
        far = log_normal_cdf(xp.where(is_atom, xp.where(is_upper, -upper, lower), 0))
        _, stop, slope = self.model.support.interval(y)
        z, log_slope = self._latent_scores(stop)
        slope = (
            slope * unit if (masses := self._masses()) is None else slope * unit * masses.between
        )
        density = log_slope + xp.log(slope) - finite(z) ** 2 / 2 - math.log(2 * math.pi) / 2
        density = xp.where(xp.isinf(z), -np.inf, density)
        return xp.where(is_atom, near + xp.log(-xp.expm1(far - near)), density)


def finite(values: FloatArray) -> FloatArray:
    """With 0 for each infinity, which would spoil a derivative even where it is not used."""
    xp = namespace(values)
    return xp.where(xp.isinf(values), 0, values)
