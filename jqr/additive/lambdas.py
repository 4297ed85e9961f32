"""The lambdas of an automatic fit, which carry the rest of its choices with them."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import jax
import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import ArrayLike, DTypeLike

from jqr.additive.pooled.model import DepartureChoices
from jqr.additive.task import Task
from jqr.core.arrays import pick
from jqr.core.dispatch import FloatArray, is_traced

# Data are the fit's own if they differ by less than this many scales, as a root mean square. That
# leaves room for finite differences.
_SAME_DATA = 0.05


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class Lambdas(NDArrayOperatorsMixin):
    """An array of lambdas, (..., penalties), that also holds an automatic fit's other choices.

    Those are its bases, its rows' scales and how far each level may depart from the pooled model.
    Pass it back with the fit's `smoothing`, on the same rows, to reproduce the fit. In arithmetic,
    under `numpy.asarray` and on other data it is the plain lambdas of about the same smoothness.

    Example:
        >>> import jqr
        >>> clusters, y = [jqr.terms.random([0, 0, 0, 1, 1])], [1, 2, 1, 8, 9]
        >>> fit = jqr.additive_expectile(clusters, y, 0.5)
        >>> again = jqr.additive_expectile(clusters, y, 0.5, lambdas=fit.lambdas)
        >>> print(fit.lambdas.shape, np.allclose(again.fitted, fit.fitted))
        (1,) True
    """

    values: FloatArray
    departures: DepartureChoices
    task: Task

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.values, dtype, copy=copy)

    def __jax_array__(self) -> jax.Array:
        return jax.numpy.asarray(self.values)

    def __array_ufunc__(
        self, ufunc: np.ufunc, method: str, *inputs: object, **options: object
    ) -> object:
        plain = [one.values if isinstance(one, Lambdas) else one for one in inputs]
        if is_traced(plain):
            return getattr(jax.numpy, ufunc.__name__)(*plain, **options)
        return getattr(ufunc, method)(*plain, **options)

    def __getattr__(self, name: str) -> object:
        """Those of the plain array, such as `shape` and `mean`."""
        if name.startswith("_") or name == "values":
            raise AttributeError(name)
        return getattr(self.values, name)

    def __len__(self) -> int:
        return len(self.values)

    def __iter__(self) -> Iterator["Lambdas | FloatArray"]:
        return (self[at] for at in range(len(self)))

    def __getitem__(self, index: int | slice | tuple[object, ...]) -> "Lambdas | FloatArray":
        """A selection of levels keeps its choices, and one of penalties is a plain array."""
        parts = index if isinstance(index, tuple) else (index,)
        if len(parts) >= self.values.ndim or not all(
            isinstance(part, int | np.integer | slice) for part in parts
        ):
            return pick(self.values, index)
        return replace(
            self, values=pick(self.values, index), departures=pick(self.departures, index)
        )

    def __repr__(self) -> str:
        return f"Lambdas({self.values!s})"

    def restored(self, plain: Task, smoothing: ArrayLike | None) -> Task:
        """A task at the plain lambdas, with these choices instead if they are for its data."""
        old, (xp, dtype) = self.task, plain.precision
        if not _has_same_model(plain, old) or _is_exact(plain):
            return plain

        def own(values: FloatArray) -> FloatArray:
            return xp.asarray(values, dtype if values.dtype.kind == "f" else None)

        # The choices are in the standard units of the fit that made them.
        (shift, unit), problem = plain.y_scale, plain.problem
        y = problem.y * own(unit / old.y_scale.unit) + own(
            (shift - old.y_scale.shift) / old.y_scale.unit
        )
        weight = problem.weight * own(plain.weight_unit / old.weight_unit)
        task = replace(
            plain,
            problem=problem._replace(y=y, weight=weight),
            y_scale=old.y_scale,
            weight_unit=old.weight_unit,
        )
        pairs = zip(plain.structure.terms, old.structure.terms, strict=True)
        task = task.with_margins(
            [
                tuple(
                    replace(
                        fitted,
                        knots=given.knots,
                        period=given.period,
                        adaptation=jax.tree.map(own, fitted.adaptation),
                    )
                    for given, fitted in zip(term.margins, chosen.margins, strict=True)
                )
                for term, chosen in pairs
            ]
        )
        assert old.pooled is not None
        if task.structure.shape != old.structure.shape or not _has_same_data(task, old):
            return plain
        task = task.with_batch(plain.given_tau, self.values, smoothing)

        def by_fit(values: FloatArray) -> FloatArray:
            return xp.broadcast_to(own(values), (*task.batch, values.shape[-1])).reshape(
                len(task.tau), -1
            )

        model = jax.tree.map(own, old.pooled).with_rows(old.rows, len(y))
        return replace(task, pooled=model, departures=jax.tree.map(by_fit, self.departures))


def _is_exact(task: Task) -> bool:
    """Whether the exact check loss is asked for, which is always that of the plain objective."""
    return task.loss.kinked and (
        task.width is None or not (is_traced(task.width) or task.width.all())
    )


def _has_same_model(task: Task, old: Task) -> bool:
    kinds = [[type(term) for term in one.structure.terms] for one in (task, old)]
    return (task.loss, task.rows, kinds[0]) == (old.loss, old.rows, kinds[1])


def _has_same_data(task: Task, old: Task) -> bool:
    """Whether y and the pooled location are unchanged, as traced data are taken to be."""
    if is_traced(task.problem, old) or old.pooled is None:
        return True
    theta, rows = np.asarray(old.pooled.location.theta), slice(old.rows)
    new, before = jax.tree.map(np.asarray, (task.problem, old.problem))
    changes = (
        new.y[rows] - before.y[rows],
        new.design.times(theta)[rows] - before.design.times(theta)[rows],
    )
    relative = np.array(changes) / np.asarray(old.pooled.scale)[None, rows]
    return bool(np.average(relative**2, 1, before.weight[rows]).max() < _SAME_DATA**2)
