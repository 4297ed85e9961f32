"""What boosting tells beyond its fit: its risks, its choices, and how stable those are."""

__lazy_modules__ = ["jqr.plots.engines"]

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from jqr.additive.boosting.driver import BoostingDriver, BoostingRecord, check_steps
from jqr.additive.engine import Solution
from jqr.additive.ranks import row_ranks
from jqr.core import checks, text
from jqr.core.dispatch import FloatArray, IntArray
from jqr.plots.engines import plot_path

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_PAIRS = 25  # Of complementary halves. They give a frequency near 0.9 to about 0.04.
_MOST_STEPS = 2000  # Ends a half in which too few terms are ever chosen.


class Stability(NamedTuple):
    """The result of `Path.stability`. Its arrays have the batch shape.

    Attributes:
        frequency: By term, the share of the half samples in which it was among the first chosen.
        selected: By term, whether that share reached the threshold.
        bound: A bound on the expected number of terms that are selected and have no effect.
    """

    frequency: dict[str, np.ndarray]
    selected: dict[str, np.ndarray]
    bound: float


class Path[R]:
    """The course of a boosted fit, which is of type R.

    Arrays start with the batch shape. A level that stopped earlier ends in NaN, or in -1.

    Example:
        >>> import jqr
        >>> line = [jqr.terms.linear(range(5))]
        >>> fit = jqr.additive_expectile(line, [1, 3, 5, 7, 9], 0.5, method=jqr.Boosting(200))
        >>> fit.details.risk[:2].round(6)
        array([4.  , 3.24])
        >>> fit.details.at_step(1).coefficients.round(6)
        array([4.6, 0.2])
    """

    def __init__(
        self, driver: BoostingDriver, record: BoostingRecord, finish: Callable[[Solution], R]
    ) -> None:
        self._driver, self._task, self._record, self._finish = driver, driver.task, record, finish

    @property
    def steps(self) -> IntArray:
        """The number of steps of each fit."""
        return self._task.batched(self._record.steps)

    @property
    def df(self) -> FloatArray:
        """The degrees of freedom of each fit's learners."""
        return self._task.batched(self._record.df)

    @property
    def learners(self) -> list[str]:
        """The names of the base learners."""
        _, names = self._driver.layout()
        return text.unique_names(names)

    @property
    def selected(self) -> IntArray:
        """(..., steps). The place in `learners` of each step's choice."""
        return self._task.batched(self._record.learner)

    @property
    def risk(self) -> FloatArray:
        """(..., steps + 1). The mean loss on the rows of the fit, from the start on."""
        return self._in_units(self._record.risk)

    @property
    def held_out(self) -> FloatArray | None:
        """The same on held-out rows, if the steps were chosen by cross-validation."""
        return None if self._record.held_out is None else self._in_units(self._record.held_out)

    def _in_units(self, risk: FloatArray) -> FloatArray:
        return self._task.batched(risk * self._task.y_scale.unit**self._task.loss.power)

    def _term_of_learner(self) -> np.ndarray:
        layout, _ = self._driver.layout()
        return layout.term

    def importance(self, *, parts: bool = False) -> dict[str, np.ndarray]:
        """Each term's share of the fall in training risk.

        Args:
            parts: Give the share of each of the `learners` instead.

        Returns:
            By name, an array of the batch shape.
        """
        falls = -np.nan_to_num(np.diff(self.risk))
        shares = falls / np.where(falls.sum(-1) > 0, falls.sum(-1), 1)[..., None]
        names = self.learners if parts else self._task.structure.names
        chosen = np.asarray(self.selected)
        chosen = chosen if parts else self._term_of_learner()[chosen]
        return {name: (shares * (chosen == number)).sum(-1) for number, name in enumerate(names)}

    def at_step(self, step: int) -> R:
        """The fit after this many steps, which may be more than were taken."""
        check_steps(step)
        return self._finish(self._driver.fit(self._record.df, step))

    def stability(self, *, errors: float = 1.0, threshold: float = 0.9) -> Stability:
        """Stability selection on complementary halves of the rows.

        Each half is boosted until it has used q of the p terms. The expected number of false
        selections is then at most q^2 / ((2 threshold - 1) p).

        Args:
            errors: q is the largest number that keeps that bound within this.
            threshold: A term is selected if this share of the halves used it.

        Returns:
            A `Stability`.

        References:
            Meinshausen and Buehlmann (2010), Stability selection.
            Shah and Samworth (2013), Variable selection with error control.
        """
        rule = "above 0.5 and at most 1"
        checks.require("threshold", threshold, lambda share: (share > 0.5) & (share <= 1), rule)
        task, term = self._task, self._term_of_learner()
        denominator = (2 * threshold - 1) * len(set(term))
        q = int(np.sqrt(checks.positive("errors", errors) * denominator))
        if not q:
            raise ValueError(f"With so few terms, errors must be at least {1 / denominator:.3g}.")
        rank = np.asarray(row_ranks(task.structure, task.problem))
        tosses = np.random.default_rng(0).integers(2, size=(len(rank), _PAIRS))
        halves = rank % 2 == tosses[rank // 2].T  # Neighbours in y always go to different halves.
        steps = np.full(len(task.tau), _MOST_STEPS, np.int32)
        weights = np.vstack([halves, ~halves])
        fits = self._driver.resampled(self._driver.initial_df(), steps, weights, q)
        shares = np.asarray(task.batched(np.mean(fits.selected, 1)))
        frequency = {
            name: shares[..., term == number].max(-1, initial=0)
            for number, name in enumerate(task.structure.names)
        }
        selected = {name: share >= threshold for name, share in frequency.items()}
        return Stability(frequency, selected, q**2 / denominator)

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Draw each level's risk against the step, held out where it was cross-validated.

        Args:
            ax: The axes to draw on; by default, those of a new figure.

        Returns:
            The axes.
        """
        record, tau = self._record, np.asarray(self._task.tau)
        kind = "training" if record.held_out is None else "held-out"
        risk = record.risk if record.held_out is None else record.held_out
        return plot_path(np.asarray(risk), np.asarray(record.steps), tau, kind, ax)

    def __repr__(self) -> str:
        steps = np.asarray(self.steps).tolist()
        return f"Boosting path of {steps} steps on {', '.join(self.learners)}"
