"""The result of `additive_distribution`: every question about y given x."""

import math
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal, NamedTuple, Self

import jax
import numpy as np
from numpy.typing import ArrayLike

from jqr.additive.gibbs.stages import key_data
from jqr.additive.pooled.roles import Roles
from jqr.additive.prediction import NewRows, TermGrid, linear_predictors
from jqr.additive.task import Task
from jqr.core import checks, rearrangement, text
from jqr.core.arrays import concatenated, constant, matmul, pick
from jqr.core.conformal import conformal_score
from jqr.core.dispatch import BoolArray, FloatArray, IntArray, Precision, is_traced, namespace
from jqr.core.losses import normal_cdf, normal_quantile
from jqr.core.scaling import Scale
from jqr.distribution import quadrature, saving, uncertainty
from jqr.distribution.gibbs.chains import MixtureDraws
from jqr.distribution.model import Conditional, DistributionModel, finite
from jqr.distribution.posterior import named_draws
from jqr.io import model_file
from jqr.io.documents import Document
from jqr.linalg.design import Design
from jqr.terms.base import Covariates, Term

type New = Sequence[Covariates] | None

_CHUNK = 2**17  # Numbers in one NumPy array of an integral, which then stays in the cache.
MAX_ANSWERS = 500_000_000  # Numbers in one answer: 4 GB.


def _matrix(values: FloatArray) -> FloatArray:
    return values.reshape(math.prod(values.shape[:-1]), values.shape[-1])


class _Rows(NamedTuple):
    """The rows that a question is about, in the library and precision of its answer."""

    conditional: Conditional
    design: Design
    missing: BoolArray
    y_scale: Scale
    precision: Precision

    def shown(self, values: FloatArray, leading: tuple[int, ...]) -> FloatArray:
        """With NaN in the rows that lack a covariate, and with these `leading` axes."""
        values = self.precision.xp.where(self.missing[None], np.nan, _matrix(values))
        return values.reshape(*leading, values.shape[-1])

    def responses(self, values: FloatArray, leading: tuple[int, ...]) -> FloatArray:
        """As `shown`, in the caller's units."""
        return self.shown(self.y_scale.undo(values), leading)

    def integrated(self, integral: Callable[..., FloatArray], *by_row: FloatArray) -> FloatArray:
        """`integral(conditional, *by_row)`, for a few NumPy rows at a time."""
        whole, size = self.conditional, _CHUNK // quadrature.NODES
        if self.precision.xp is not np or len(self.missing) <= size:
            return integral(whole, *by_row)
        found = []
        for start in range(0, len(self.missing), size):
            rows = slice(start, start + size)
            found.append(integral(whole.cut(rows), *pick(by_row, rows)))
        return concatenated(found, -1)


@jax.tree_util.register_dataclass
@dataclass(frozen=True, repr=False, eq=False)
class DistributionFit:
    """The conditional distribution of y, as `additive_distribution` returns it.

    In every method, `new` has an entry for each of `terms`, as for `AdditiveFit.predict`; by
    default the rows are those of the fit. Levels lead, and the rows come last. A row that lacks a
    covariate gets NaN. `marginal=True` answers over all values of the random effects, as is always
    done for a cluster that the fit never saw.

    Attributes:
        task: The terms and the rows.
        model: What was fitted.
        held_out: The sorted z-scores of the rows that `calibrated` was given, or None.
        posterior: A sampler's draws in standard units, or None.
        roles: The terms of the location, the scale and the shape, counted from 1.

    Example:
        >>> import jqr
        >>> y = np.random.default_rng(0).poisson(np.repeat([2, 20], 200))
        >>> fit = jqr.additive_distribution([jqr.terms.factor(np.repeat([0, 1], 200))], y)
        >>> fit.quantile(0.5, [[0, 1]])
        array([ 2., 20.])
    """

    task: Task
    model: DistributionModel
    roles: Roles = jax.tree.static()
    held_out: FloatArray | None = None
    posterior: MixtureDraws | None = None

    @property
    def terms(self) -> tuple[Term, ...]:
        """Those of the location, and then any others of the scale and of the shape."""
        return self.task.structure.terms

    @property
    def edf(self) -> FloatArray:
        """(3, terms). The effective degrees of freedom in the location, the scale and the shape."""
        pooled, shape, xp = self.model.pooled, self.model.shape, namespace(self.model)
        of_shape = 0 * pooled.location.edf if shape is None else shape.predictor.edf.sum(-2)
        edf = xp.stack([pooled.location.edf, pooled.log_scale.edf, of_shape], -2)
        parts = self.task.structure.split(edf)
        return xp.stack([own.sum(-1) for own in parts], -1)[..., 1:]

    @property
    def draws(self) -> dict[str, FloatArray]:
        """The posterior draws of a fit by `Gibbs`, by name, each as (chain, draw, coefficient)."""
        if self.posterior is None:
            raise AttributeError("Only a distribution fitted with method=jqr.Gibbs() has draws.")
        return named_draws(self.task, self.roles, self.posterior)

    @property
    def origins(self) -> tuple[FloatArray, FloatArray]:
        """The a and b in T(y) = log(y - a) - log(b - y). An infinite one's term is left out."""
        transformation, undo = self.model.transformation, self.task.y_scale.undo
        with np.errstate(divide="ignore"):
            lower, upper = -1 / transformation.below, 1 / transformation.above
        return undo(transformation.centre + lower), undo(transformation.centre + upper)

    def quantile(self, tau: ArrayLike, new: New = None, *, marginal: bool = False) -> FloatArray:
        """The least y with `cdf` at least tau, in the shape of `tau` followed by the rows."""
        rows, tau = self._at_levels(checks.levels(tau), new, marginal)
        flat, xp = tau.reshape(-1, 1), rows.precision.xp
        if self.held_out is None:
            return rows.responses(rows.conditional.quantile(normal_quantile(flat)), tau.shape)
        z = conformal_score(rows.precision.cast(self.held_out), flat)
        found = rows.conditional.quantile(finite(z))
        return rows.responses(xp.where(xp.isinf(z), z, found), tau.shape)

    def expectile(self, tau: ArrayLike, new: New = None, *, marginal: bool = False) -> FloatArray:
        """The expectiles, in the shape of `tau` followed by the rows."""
        rows, tau = self._at_levels(checks.levels(tau), new, marginal)
        return rows.responses(
            rows.integrated(partial(quadrature.expectiles, tau.ravel())), tau.shape
        )

    def mean(self, new: New = None, *, marginal: bool = False) -> FloatArray:
        """The mean of each row."""
        rows = self._rows(new, marginal)
        return rows.responses(rows.integrated(quadrature.mean), ())

    def expected_shortfall(
        self,
        alpha: ArrayLike,
        new: New = None,
        *,
        tail: Literal["lower", "upper"] = "lower",
        marginal: bool = False,
    ) -> FloatArray:
        """The mean of the quantiles in the lowest or the highest share `alpha` of the levels."""
        checks.one_of("tail", tail, ("lower", "upper"))
        rows, alpha = self._at_levels(checks.shares("alpha", alpha), new, marginal)
        integral = partial(quadrature.shortfalls, alpha.ravel(), 1 if tail == "lower" else -1)
        return rows.responses(rows.integrated(integral), alpha.shape)

    def sample(
        self, draws: int, new: New = None, *, seed: int | IntArray, marginal: bool = False
    ) -> FloatArray:
        """Independent responses, (draws, rows). `seed` is an integer or a JAX key."""
        checks.whole("draws", draws, 1)
        key = key_data(seed)
        rows = self._rows(new, marginal, key)
        shape = _checked_size("draws", draws, rows)
        z: FloatArray
        if rows.precision.xp is np:
            z = np.random.default_rng(np.asarray(key)).standard_normal(shape)
        else:
            z = jax.random.normal(
                jax.random.wrap_key_data(jax.numpy.asarray(key)), shape, rows.precision.dtype
            )
        return rows.responses(rows.conditional.quantile(z), (draws,))

    def cdf(
        self, new: New = None, *, y: ArrayLike | None = None, marginal: bool = False
    ) -> FloatArray:
        """P(Y <= y). `y` broadcasts against the rows; by default it is that of the fit."""
        rows, y = self._at_responses(new, y, marginal)
        return rows.shown(normal_cdf(rows.conditional.scores(_matrix(y))[1]), y.shape[:-1])

    def z_score(
        self, new: New = None, *, y: ArrayLike | None = None, marginal: bool = False
    ) -> FloatArray:
        """The normal quantile of `cdf`. At an atom, half of its mass counts."""
        rows, y = self._at_responses(new, y, marginal)
        return rows.shown(rows.conditional.z_score(_matrix(y)), y.shape[:-1])

    def residuals(self, new: New = None, *, y: ArrayLike | None = None) -> np.ndarray:
        """As `z_score`, but at a pseudo-random point of an atom's mass, so that all are normal."""
        rows, y = self._at_responses(new, y, False, one_each=True)
        lower, upper = map(np.asarray, rows.conditional.scores(y[None]))
        share = np.random.default_rng(0).uniform(size=lower.shape)
        drawn = normal_quantile(share * normal_cdf(lower) + (1 - share) * normal_cdf(upper))
        return np.asarray(rows.shown(np.clip(drawn, lower, upper), ()))

    def logpdf(
        self, new: New = None, *, y: ArrayLike | None = None, marginal: bool = False
    ) -> FloatArray:
        """The logarithm of the density, or of the mass at an atom."""
        rows, y = self._at_responses(new, y, marginal)
        with np.errstate(all="ignore"):
            found = rows.conditional.log_density(_matrix(y), 1 / rows.y_scale.unit)
        return rows.shown(found, y.shape[:-1])

    def crps(
        self, new: New = None, *, y: ArrayLike | None = None, marginal: bool = False
    ) -> FloatArray:
        """Each row's continuous ranked probability score, in the units of y."""
        rows, y = self._at_responses(new, y, marginal, one_each=True)
        y = y + rows.precision.xp.zeros_like(rows.conditional.location)
        return rows.shown(rows.integrated(quadrature.crps, y) * rows.y_scale.unit, ())

    def score(
        self, new: New = None, *, y: ArrayLike | None = None, weights: ArrayLike | None = None
    ) -> FloatArray:
        """The complete rows' mean `crps`; lower is better. `weights` are those of `new` rows."""
        scores = self.crps(new, y=y)
        weight = checks.weights(np.ones(scores.shape) if weights is None else weights)
        if weight.shape != scores.shape:
            raise ValueError(f"weights must have a value for each of the {len(scores):,} rows.")
        if new is None and weights is None:
            weight = self.task.problem.weight[: self.task.rows]
        xp = namespace(scores, weight)
        used = ~xp.isnan(scores) & (weight > 0)
        return (
            xp.where(used, weight * xp.where(used, scores, 0), 0).sum()
            / xp.where(used, weight, 0).sum()
        )

    def interval(
        self,
        tau: ArrayLike,
        new: New = None,
        *,
        coverage: float = 0.95,
        simultaneous: bool = False,
        marginal: bool = False,
    ) -> tuple[FloatArray, FloatArray]:
        """Lower and upper confidence limits for the true quantiles, each shaped as `quantile`.

        With `simultaneous`, those of each level hold for all the rows at once.
        """
        share = checks.coverage(coverage)
        rows, tau = self._at_levels(checks.levels(tau), new, marginal, share)
        curves = self.quantile(tau, new, marginal=marginal)
        if not curves.size:
            return curves, curves
        options = tau.ravel(), rows.precision.cast(share), bool(simultaneous)
        found = uncertainty.limits(
            self.task, self._covariances(), rows.conditional, constant(rows.design), *options
        )
        xp, (lower, upper) = rows.precision.xp, (rows.responses(end, tau.shape) for end in found)
        return xp.minimum(lower, curves), xp.maximum(upper, curves)

    def effect(
        self, place: int, *, coverage: float | None = 0.95, simultaneous: bool = False
    ) -> tuple[list[np.ndarray], FloatArray, FloatArray | None]:
        """One term's effect on the location of T(y), and on the logarithm of its scale.

        T has slope 1 at the median of y. The arguments and results are as for `AdditiveFit.effect`,
        with those two predictors on a first axis.
        """
        self._require_single()
        (grid, design, centre), pooled = TermGrid.of(self.task, place), self.model.pooled
        xp = namespace(pooled)
        unit = xp.stack([self.task.y_unit, xp.ones_like(self.task.y_unit)])[:, None]
        theta = xp.stack([pooled.location.theta, pooled.log_scale.theta])
        centres = xp.zeros_like(theta) if centre is None else xp.stack([centre, centre])
        values = unit * (linear_predictors(design, theta) - matmul(theta, centres[0])[:, None])
        if coverage is None:
            return grid, values, None
        found = self._covariances()
        found = found._replace(matrices=pick(found.matrices, slice(2)), centres=centres)
        share = self.task.precision.cast(checks.coverage(coverage))
        variances, critical = uncertainty.row_variances(found, design, share, bool(simultaneous))
        return grid, values, unit * critical[:, None] * variances**0.5

    def calibrated(self, new: Sequence[Covariates], *, y: ArrayLike) -> Self:
        """The fit with conformal quantiles, from rows that it has not seen.

        A new row, exchangeable with those, is above the quantile of a level tau >= 1/2 with
        probability at most 1 - tau, and below that of a lower level with probability at most tau.
        Where the rows are too few to promise that, the quantile is infinite. The other answers
        do not change.

        References:
            Chernozhukov, Wuthrich and Zhu (2021), Distributional conformal prediction.
        """
        rows, y = self._at_responses(new, y, False, one_each=True)
        scores = rows.shown(rows.conditional.z_score(y[None]), ())
        checks.complete_rows(rows.precision.xp.isnan(scores), np.ones(len(scores)))
        return replace(self, held_out=rows.precision.xp.sort(constant(scores)))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a file for `jqr.load`. It holds the rows of the fit, which intervals need."""
        model_file.write(path, self.to_document())

    def to_document(self) -> Document:
        """The content of its model file."""
        return saving.to_document(self.task, self.model, self.roles, self.held_out, self.posterior)

    @staticmethod
    def from_document(document: Document) -> "DistributionFit":
        """The inverse of `to_document`."""
        return DistributionFit(*saving.from_document(document))

    def _require_single(self) -> None:
        if rearrangement.stacked_axes(self, self.task.y_scale.unit):
            raise ValueError(
                "These fits are stacked. Ask inside the mapped function, or pick a fit, such as "
                "jax.tree.map(lambda a: a[0], fits)."
            )

    def _rows(self, new: New, marginal: bool, *arguments: object) -> _Rows:
        self._require_single()
        task, rows = self.task, NewRows.read(self.task, new, marginal=marginal)
        design = rows.design(task).rows(slice(len(rows.missing)))
        precision = Precision.of([design.value], [self.model, *arguments])

        def cast[T](tree: T) -> T:
            return jax.tree.map(
                lambda own: (
                    precision.cast(own) if own.dtype.kind == "f" else precision.xp.asarray(own)
                ),
                tree,
            )

        model = self.model if precision.xp is np else cast(self.model)
        conditional = Conditional.of(task, model, rows.terms, design := cast(design))
        return _Rows(
            conditional, design, rows.missing | ~task.valid[0], cast(task.y_scale), precision
        )

    def _at_levels(
        self, levels: FloatArray, new: New, marginal: bool, *others: object
    ) -> tuple[_Rows, FloatArray]:
        rows = self._rows(new, marginal, levels, *others)
        if not levels.size:
            raise ValueError("tau or alpha must hold at least one level.")
        _checked_size("levels", levels.size, rows)
        return rows, rows.precision.cast(levels)

    def _at_responses(
        self, new: New, y: ArrayLike | None, marginal: bool, one_each: bool = False
    ) -> tuple[_Rows, FloatArray]:
        """The rows, and y in standard units with at least one axis."""
        if y is None and new is not None:
            raise ValueError("y must be given for new rows.")
        y = None if y is None else checks.numbers("y", y)
        rows, task = self._rows(new, marginal, y), self.task
        xp, count = rows.precision.xp, len(rows.missing)
        if y is None:
            own = xp.where(task.problem.weight > 0, task.problem.y, np.nan)[: task.rows]
            return rows, rows.precision.cast(own)
        if (one_each and y.ndim > 1) or (
            y.ndim and 1 not in (count, y.shape[-1]) and y.shape[-1] != count
        ):
            raise ValueError(f"y has shape {y.shape}, which does not fit the {count:,} rows.")
        scale = task.y_scale if namespace(y, task.y_scale) is np else rows.y_scale
        return rows, xp.atleast_1d(rows.precision.cast(scale.apply(y)))

    def _covariances(self) -> uncertainty.Covariances:
        """They can take as long as the fit, so concrete ones are kept."""
        found = vars(self).get("_kept")
        if found is None:
            task, model = constant((self.task, self.model))
            found = uncertainty.covariances(task, model, self.roles, self.posterior)
            if not is_traced(found):
                vars(self)["_kept"] = found
        return found

    def __repr__(self) -> str:
        names = ", ".join(term.name for term in self.terms) or "a constant"
        return f"Conditional distribution of {text.count(self.task.rows, 'row')} on {names}"


def _checked_size(noun: str, count: int, rows: _Rows) -> tuple[int, int]:
    shape = count, len(rows.missing)
    if math.prod(shape) > MAX_ANSWERS:
        raise ValueError(
            f"{count:,} {noun} at {shape[1]:,} rows are more than the limit of {MAX_ANSWERS:,} "
            "numbers. Ask for fewer at a time."
        )
    return shape
