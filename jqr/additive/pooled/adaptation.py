"""The turn of the pooled model's fit that chooses the bases and measures the dependence."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from jqr.additive.assembly import as_slice
from jqr.additive.pooled.basis import BasisChoice, FittedCurve, choose_basis
from jqr.additive.pooled.dependence import Grouping, by_term, cluster_effects
from jqr.additive.pooled.scores import (
    LOCATION_LEVELS,
    LOCATION_WIDTHS,
    scale_step,
)
from jqr.additive.pooled.state import Round
from jqr.core.control import map_alike, update_if
from jqr.core.dispatch import BoolArray, FloatArray, IntArray, namespace
from jqr.linalg.design import stored_coefficients
from jqr.terms.base import Term

_ROUGH_SCALE = 6  # The further edf with which a log scale's curve counts as far the rougher.
_DEPENDENCE_CHANGE = 1.5  # A design effect that moves by a smaller factor changes an edf by 10%.


def _instead(new: FittedCurve, _: FittedCurve) -> FittedCurve:
    return new


@dataclass(frozen=True)
class Adapter:
    """`terms` are those that the bases are adapted from. They change only if it `adapts`."""

    terms: tuple[Term, ...]
    cluster: IntArray | None
    adapts: bool

    def fitted_curves(self, now: Round) -> tuple[dict[int, FittedCurve], BoolArray]:
        """The curves whose bases are to be chosen, by term, and whether any is the log scale's.

        A term's basis serves both predictors. It follows the location, unless that has been tried
        and the scale is far the rougher. A slope's curve is zero.
        """
        xp, structure, model, rows = (
            namespace(now),
            now.structure,
            now.model,
            slice(now.structure.rows),
        )
        weight, transform = now.problem.weight[rows], now.problem.design.transform
        used = (weight > 0).astype(weight.dtype)
        residuals = (
            (now.working_errors() * model.scale)[rows],
            scale_step(now.errors(0.5), now.problem.weight, first=False)[rows],
        )
        precisions = used * (model.scale.min() / model.scale[rows]) ** 2, used
        known, found, of_scale = (
            xp.maximum(model.design_effect / now.serial_effect, 1),
            {},
            xp.asarray(False),
        )
        for number, (given, place) in enumerate(zip(self.terms, structure.places, strict=True)):
            curve = given.curve(weight)
            if curve is None:
                continue
            (margin,) = structure.terms[number].margins or (curve.margin,)
            both = []
            for fit, residual, precision in zip(
                (model.location, model.log_scale), residuals, precisions, strict=True
            ):
                own = stored_coefficients(transform, fit.theta)[as_slice(place.columns)]
                own = (
                    own.reshape(curve.levels, -1)
                    if given.margins
                    else xp.zeros((1, margin.size), own.dtype)
                )
                edf = fit.edf[as_slice(place.coordinates)].sum()
                both.append(
                    FittedCurve(curve, margin, own, edf, residual, precision, known[number + 1])
                )
            location, scale = both
            rougher = (now.number > 1) & (scale.edf > _ROUGH_SCALE * curve.levels + location.edf)
            found[number] = update_if(xp, rougher, partial(_instead, scale), location)
            of_scale = of_scale | rougher
        return found, of_scale

    def serial_effects(self, now: Round, choices: Sequence[BasisChoice]) -> FloatArray:
        """Each term's design effect, from the strongest serial dependence along any covariate."""
        xp, problem = namespace(now), now.problem
        effects = xp.stack([choice.design_effect for choice in choices])

        def by_stretches(_: FloatArray) -> FloatArray:
            effect, bins = (
                effects.max(),
                xp.stack([choice.bin_of_row for choice in choices])[effects.argmax()],
            )
            # A stretch has as many rows as count for one, and at least two.
            length = xp.ceil(xp.maximum(effect, 2) * (bins.max() + 1) / (problem.weight > 0).sum())
            stretches = xp.pad(bins // length.astype(np.int32), (0, len(problem.y) - len(bins)))
            theta = now.model.location.theta
            return by_term(
                effect, Grouping(stretches, problem.weight).shares(now.structure, problem, theta)
            )

        return update_if(xp, effects.max() > 1, by_stretches, xp.ones_like(now.serial_effect))

    def choose_bases(self, now: Round) -> Round:
        """Each curve's basis, and the dependence among the errors."""
        xp, (curves, of_scale) = namespace(now), self.fitted_curves(now)
        if not curves:
            return self.with_dependence(now)
        choices = map_alike(xp, choose_basis, list(curves.values()))
        serial = xp.where(of_scale, now.serial_effect, self.serial_effects(now, choices))
        now = self.with_dependence(now._replace(serial_effect=serial))
        kept = [
            (at, one)
            for at, one in zip(curves, choices, strict=True)
            if self.adapts and self.terms[at].margins
        ]
        if not kept:
            return now
        changed = xp.stack([choice.changed for _, choice in kept]).any()
        return update_if(xp, changed, partial(self.with_bases, dict(kept), ~of_scale), now)

    def with_bases(
        self, choices: dict[int, BasisChoice], of_location: BoolArray, now: Round
    ) -> Round:
        """With the chosen bases, and a location that is to start afresh in them."""
        xp, model = namespace(now), now.model
        terms = [
            term.with_margins((choices[at].margin,)) if at in choices else term
            for at, term in enumerate(now.structure.terms)
        ]
        structure, problem = now.problem.with_terms(now.structure, terms)
        intercept = np.arange(structure.shape.size) == 0
        lacked_fit = (
            xp.stack([choice.lacked_fit for choice in choices.values()]).any() & of_location
        )
        # The residuals of a basis that did not fit overstate the scale, and have the wrong shape.
        sharpening = xp.stack([choice.sharpening for choice in choices.values()]).max(0)
        sharpening = xp.pad(
            xp.where(lacked_fit, sharpening, 1), (0, len(model.scale) - len(sharpening)), "edge"
        )
        return now._replace(
            structure=structure,
            problem=problem,
            location_ratio=xp.minimum(now.location_ratio, 0),  # A stiff start could miss detail.
            scale_ratio=xp.minimum(now.scale_ratio, 0),
            scale_change=xp.where(lacked_fit, np.inf, now.scale_change),
            new_basis=xp.asarray(True),
            lacked_fit=lacked_fit,
        ).with_model(
            location=model.location._replace(theta=model.location.theta[0] * intercept),
            location_tau=xp.where(lacked_fit, LOCATION_LEVELS[0], model.location_tau),
            location_width=xp.where(lacked_fit, LOCATION_WIDTHS[0], model.location_width),
            scale=model.scale / sharpening,
            aliased=xp.zeros_like(intercept),
        )

    def with_dependence(self, now: Round) -> Round:
        """With the larger of the serial design effects and those of the caller's clusters."""
        xp, effect, location = namespace(now), now.serial_effect, now.model.location
        if self.cluster is not None:
            clusters, scores = Grouping(self.cluster, now.problem.weight), now.working_errors()
            fit = now.structure, now.problem, location.theta, location.edf
            effect = xp.maximum(effect, cluster_effects(clusters, *fit, scores))
        moved = abs(xp.log(effect / now.model.design_effect)).max() > np.log(_DEPENDENCE_CHANGE)
        return now._replace(new_dependence=moved).with_model(design_effect=effect)
