"""The model T(y) = location(x) + scale(x) shape(x, error), and its distribution at given rows."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jqr.additive.marginal import added_variance, has_unseen
from jqr.additive.pooled.model import PooledModel
from jqr.additive.task import Task
from jqr.core.dispatch import BoolArray, FloatArray, namespace
from jqr.core.losses import normal_cdf, normal_quantile
from jqr.distribution.law import Law
from jqr.distribution.shape import Shape
from jqr.distribution.support import Support
from jqr.distribution.transformation import Transformation
from jqr.linalg.design import Design
from jqr.terms.base import Term


class DistributionModel(NamedTuple):
    """All that was fitted, in standard units.

    Attributes:
        support: How the latent response gives the observed one.
        transformation: T, of the latent response.
        pooled: The location and the scale of T(y).
        shape: None if the errors are alike in every row.
        law: That of the errors before any change of shape.
        marginal_law: That of the errors together with the random effects, if there are any.
    """

    support: Support
    transformation: Transformation
    pooled: PooledModel
    shape: Shape | None
    law: Law
    marginal_law: Law | None


class Conditional(NamedTuple):
    """The distribution in each of some rows, in standard units.

    An argument has the rows, or an axis of length 1, last. A level is given by its normal score z.

    Attributes:
        model: What the rows share.
        location, scale: (rows,).
        effects: (steps, rows). Those of the shape, if there is one.
        is_marginal: (rows,). Whether a row has a random effect that the fit never saw, if any may.
    """

    model: DistributionModel
    location: FloatArray
    scale: FloatArray
    effects: FloatArray | None
    is_marginal: BoolArray | None

    @staticmethod
    def of(
        task: Task, model: DistributionModel, terms: Sequence[Term], design: Design
    ) -> "Conditional":
        """At the rows of the `terms`, whose design this is."""
        xp, theta = namespace(model, design), model.pooled.location.theta
        location, scale = design.times(theta), model.pooled.scale_at(design)
        effects = None if model.shape is None else model.shape.effects(design)
        if not has_unseen(terms):
            return Conditional(model, location, scale, effects, None)
        flags = xp.stack([own != 0 for term in terms if (own := term.unseen()) is not None]).any(0)
        scale = xp.sqrt(scale**2 + added_variance(task, terms, theta))
        effects = None if effects is None else xp.where(flags[None], 0, effects)
        return Conditional(model, location, scale, effects, flags)

    def _by_row(self, values: FloatArray, like: FloatArray) -> FloatArray:
        return values.reshape((1,) * (like.ndim - 1) + (-1,))

    def _of_law(self, method: str, values: FloatArray) -> FloatArray:
        """A method of each row's own `Law`."""
        own = getattr(self.model.law, method)(values)
        if self.is_marginal is None:
            return own
        marginal = getattr(self.model.marginal_law, method)(values)
        return namespace(own).where(self._by_row(self.is_marginal, own), marginal, own)

    def errors(self, z: FloatArray) -> FloatArray:
        """The quantile of each row's error."""
        errors, shape = self._of_law("quantile", z), self.model.shape
        return (
            errors if shape is None or self.effects is None else shape.apply(self.effects, errors)
        )

    def transformed(self, z: FloatArray) -> FloatArray:
        """The quantile of T(y)."""
        return self._by_row(self.location, z) + self._by_row(self.scale, z) * self.errors(z)

    def observed(self, t: FloatArray) -> FloatArray:
        """The response at values of T(y)."""
        return self.model.support.observed(self.model.transformation.undo(t))

    def quantile(self, z: FloatArray) -> FloatArray:
        return self.observed(self.transformed(z))

    def latent_scores(self, latent: FloatArray) -> tuple[FloatArray, FloatArray]:
        """The normal scores of latent responses, and the logarithm of their derivative."""
        xp, transformation, shape = (
            namespace(self, latent),
            self.model.transformation,
            self.model.shape,
        )
        is_end = xp.isinf(latent)
        finite = xp.where(is_end, transformation.centre, latent)
        location, scale = (self._by_row(part, latent) for part in (self.location, self.scale))
        errors = (transformation.apply(finite) - location) / scale
        log_slope = xp.log(transformation.derivative(finite) / scale)
        if shape is not None and self.effects is not None:
            errors, of_shape = shape.undo(self.effects, errors)
            log_slope = log_slope + of_shape
        z = self._of_law("score", errors)
        return xp.where(is_end, latent, z), log_slope - xp.log(self._of_law("slope", z))

    def scores(self, y: FloatArray) -> tuple[FloatArray, FloatArray]:
        """The normal scores of P(Y < y) and of P(Y <= y)."""
        lower, upper, _ = self.model.support.interval(y)
        return self.latent_scores(lower)[0], self.latent_scores(upper)[0]

    def z_score(self, y: FloatArray) -> FloatArray:
        """That of the mid-cdf. It is computed in the nearer tail, which keeps its digits."""
        xp, (lower, upper) = namespace(self, y), self.scores(y)
        sign, is_atom = xp.where(lower > -upper, -1, 1), lower < upper
        middle = (normal_cdf(sign * lower) + normal_cdf(sign * upper)) / 2
        return xp.where(is_atom, sign * normal_quantile(xp.where(is_atom, middle, 0.5)), upper)

    def log_density(self, y: FloatArray, unit: FloatArray) -> FloatArray:
        """The log mass at an atom, and elsewhere the log density for each `unit` of y."""
        xp, (start, stop, slope) = namespace(self, y), self.model.support.interval(y)
        (lower, _), (upper, log_slope) = self.latent_scores(start), self.latent_scores(stop)
        sign, is_atom = xp.where(lower > -upper, -1, 1), start < stop
        mass = abs(normal_cdf(sign * upper) - normal_cdf(sign * lower))
        z = xp.where(is_atom, 0, upper)
        density = log_slope + xp.log(slope * unit) - z**2 / 2 - np.log(2 * np.pi).item() / 2
        return xp.where(is_atom, xp.log(xp.where(is_atom, mass, 1)), density)
