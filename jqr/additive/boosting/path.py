"""What a boosting run tells beyond its fit: its risks, its choices, and how stable those are."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from jqr.additive.boosting import learners
from jqr.additive.boosting.engine import Boosting, Record, check_steps, ranks, rerun
from jqr.additive.result import AdditiveFit
from jqr.core import checks, text
from jqr.core.dispatch import FloatArray

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_PAIRS, _STEPS = 25, 2000  # Of half samples, and the most that each is boosted for.


class Stability(NamedTuple):
    frequency: dict[str, np.ndarray]  # How often each term was among the first to be chosen.
    selected: dict[str, np.ndarray]
    bound: float  # On the expected number of terms that are selected and have no effect.


@dataclass(frozen=True, repr=False)
class Path:
    """Arrays start with the batch shape. A level that stopped earlier ends in NaN, or in -1."""

    fit: AdditiveFit
    method: Boosting

    @property
    def _record(self) -> Record:
        return self.fit.solution.details

    @property
    def steps(self) -> FloatArray:
        return self.fit.batched(self._record.steps)

    @property
    def df(self) -> FloatArray:
        return self.fit.batched(self._record.df)

    @property
    def learners(self) -> list[str]:
        task = self.fit.task
        return text.unique_names(learners.plan(task.structure, self.method.splits(task))[1])

    @property
    def selected(self) -> FloatArray:
        """The place in `learners` of each step's choice."""
        return self.fit.batched(self._record.learner)

    @property
    def risk(self) -> FloatArray:
        """The mean loss on the rows of the fit, at the start and after each step."""
        return self._in_units(self._record.risk)

    @property
    def held_out(self) -> FloatArray | None:
        """The same on held-out rows, if the steps were chosen by cross-validation."""
        return None if self._record.held_out is None else self._in_units(self._record.held_out)

    def _in_units(self, risk: FloatArray) -> FloatArray:
        task = self.fit.task
        return self.fit.batched(risk * task.y_scale.unit**task.loss.power)

    def importance(self, *, parts: bool = False) -> dict[str, np.ndarray]:
        """Each term's share of the fall in risk; with `parts`, each learner's."""
        falls, chosen = -np.nan_to_num(np.diff(self.risk)), np.asarray(self.selected)
        total = np.where(falls.sum(-1) > 0, falls.sum(-1), 1)
        names = self.learners if parts else self.fit.task.structure.names
        owner = np.arange(len(names)) if parts else self._owners()
        shares, owner = falls / total[..., None], owner[chosen]
        return {name: (shares * (owner == at)).sum(-1) for at, name in enumerate(names)}

    def _owners(self) -> np.ndarray:
        return learners.plan(self.fit.task.structure, self.method.splits(self.fit.task))[0].term

    def notes(self) -> dict[str, list[FloatArray]]:
        return {"importance": list(self.importance().values())}

    def at_step(self, step: int) -> AdditiveFit:
        """The fit after this many steps, which may be more than were taken."""
        check_steps(step)
        task = self.fit.task
        booster, style = self.method.booster(task)
        return self.fit.with_solution(rerun(task, booster, style, self._record.df, step))

    def stability(self, *, errors: float = 1.0, threshold: float = 0.9) -> Stability:
        """Stability selection on complementary halves of the rows (Meinshausen and Buhlmann).

        Each half is boosted until it has used as many terms as keeps the expected number of false
        selections within `errors`. A term is selected if a share `threshold` of the halves used it.
        """
        rule = "above 0.5 and at most 1"
        checks.require("threshold", threshold, lambda share: (share > 0.5) & (share <= 1), rule)
        task, names, owners = self.fit.task, self.fit.task.structure.names, self._owners()
        room = (2 * threshold - 1) * len(set(owners))
        most = int(np.sqrt(checks.positive("errors", errors) * room))
        if not most:
            raise ValueError(f"With so few terms, errors must be at least {1 / room:.3g}.")
        rank = np.asarray(ranks(task))
        tosses = np.random.default_rng(0).integers(2, size=(len(rank), _PAIRS))
        sides = rank % 2 == tosses[rank // 2].T  # Neighbours in y always go to different halves.
        df, steps = self.method.first_df(task), np.full(len(task.tau), _STEPS, np.int32)
        _, used = self.method.resample(task, df, steps, np.vstack([sides, ~sides]), most)
        shares = self.fit.batched(np.mean(used, 1))
        by_term = [shares[..., owners == at].max(-1, initial=0) for at in range(len(names))]
        frequency = dict(zip(names, by_term, strict=True))
        selected = {name: share >= threshold for name, share in frequency.items()}
        return Stability(frequency, selected, most**2 / room)

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Draw each level's risk against the step, held out where it was cross-validated."""
        from jqr.plots.engines import plot_path

        return plot_path(self, ax)

    def __repr__(self) -> str:
        steps = np.asarray(self.steps).tolist()
        return f"Boosting path of {steps} steps on {', '.join(self.learners)}"
