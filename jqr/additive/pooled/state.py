"""The state of the pooled model's fit between two of its turns."""

from typing import NamedTuple

from jqr.additive.assembly import Structure
from jqr.additive.pooled.model import PooledModel, Predictor
from jqr.additive.pooled.scores import residual_share
from jqr.additive.problem import Problem
from jqr.core.dispatch import BoolArray, FloatArray, IntArray, namespace

_WILD = 4.0  # When a basis is chosen, a residual counts as at most this many scales.


class Round(NamedTuple):
    """The state between two turns."""

    structure: Structure
    problem: Problem
    model: PooledModel
    residual: FloatArray  # These two are of the last location, even if its basis has changed since.
    leverage: FloatArray
    location_ratio: FloatArray  # Where each regression's lambdas start; see `Control`.
    scale_ratio: FloatArray
    serial_effect: FloatArray
    number: IntArray  # Of the scale's steps.
    scale_change: FloatArray  # In the last of them, or infinity if the scale is to start afresh.
    new_basis: BoolArray
    lacked_fit: BoolArray  # Whether the residuals are of a basis that did not fit, or of none.
    new_dependence: BoolArray

    def errors(self, power: float) -> FloatArray:
        """The residuals over their scales, and over this power of 1 - leverage."""
        return self.residual / (self.model.scale * residual_share(self.leverage) ** power)

    def with_model(self, **changes: FloatArray | Predictor) -> "Round":
        return self._replace(model=PooledModel._make((self.model._asdict() | changes).values()))

    def working_errors(self) -> FloatArray:
        """The errors without their wild values, about their mean."""
        errors = namespace(self).clip(self.errors(0), -_WILD, _WILD)
        return errors - self.problem.mean(errors)
