"""A P-spline basis along one covariate, and the ways in which it can adapt to the data."""

from dataclasses import dataclass, replace
from functools import lru_cache
from types import ModuleType
from typing import NamedTuple, Self

import jax
import numpy as np
from numpy.typing import ArrayLike

from jqr.core import checks
from jqr.core.arrays import matmul, pick, stacked
from jqr.core.dispatch import BoolArray, FloatArray, IntArray, Precision, namespace
from jqr.io import documents
from jqr.io.documents import Document
from jqr.terms.bsplines import SplineValues, de_boor, uniform
from jqr.terms.penalties import Spectrum, cyclic_spectrum, difference_spectrum
from jqr.terms.variables import Numbers
from jqr.terms.warp import COMPONENTS, Warp, identity

DEFAULT_SIZE = 24
# The penalty's SVD takes a second at this size, and its smallest eigenvalues begin to lose digits.
_MOST_FUNCTIONS = 1000
# The penalty's log weight is linear between this many nodes. A feature needs about two of them.
WEIGHT_NODES = 16
_SAME_WEIGHTS = 1.0  # Log weights nearer than this give bandwidths that differ by under 30%.


class Adaptation(NamedTuple):
    """What the data chose.

    Attributes:
        doublings: The number of B-splines in use is the margin's least size, doubled this often.
        warp: The knots are equally spaced in this function of the covariate, if there is one.
        log_weights: The logarithm of the penalty's weight, at equal steps along the coefficients.
    """

    doublings: IntArray
    warp: Warp | None
    log_weights: FloatArray


class PenaltyFactors(NamedTuple):
    """Coordinates in which a penalty with constant weights is the identity.

    Attributes:
        columns: (size, size). The coefficients of each coordinate. The unpenalised ones come first,
            and those of functions that are not in use are zero.
        differences: (size, size). The differences of each of those columns, padded with zeros.
        hats: (size, nodes). What interpolates the log weight of each difference from its nodes.
    """

    columns: FloatArray
    differences: FloatArray
    hats: FloatArray


@lru_cache(32)
def _penalty_factors(size: int, order: int, cyclic: bool, capacity: int) -> PenaltyFactors:
    values, vectors = (cyclic_spectrum if cyclic else difference_spectrum)(size, order)
    # The unpenalised curves have a root mean square of 1, whatever the size.
    columns = vectors / np.sqrt(np.where(values > 0, values, 1 / size))
    differences = np.diff(np.vstack([columns, columns[: order * cyclic]]), order, axis=0)
    position = np.linspace(0, WEIGHT_NODES - 1, len(differences))
    hats = np.maximum(1 - abs(position[:, None] - np.arange(WEIGHT_NODES)), 0)
    return PenaltyFactors(
        np.pad(columns, (0, capacity - size)),
        np.pad(differences * (values > 0), ((0, capacity - len(hats)), (0, capacity - size))),
        np.pad(hats, ((0, capacity - len(hats)), (0, 0))),
    )


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Margin:
    """A B-spline basis and its difference penalty: a P-spline, or one direction of a surface.

    The knots are equally spaced over the covariate's range, unless `knots`, a `period` or an
    `adaptation` says otherwise.

    Attributes:
        knots: All size + degree + 1 of them, in the covariate's standard units.
        period: That of a cyclic spline, in the same units.
        adaptation: What an automatic fit chose.
        size: The number of coefficients.
        least_size: Under tracing, the data may leave all but this many of them unused.
        grows: Whether the data may choose the size, since the caller did not.
        degree: That of the B-splines.
        order: That of the differences in the penalty.
    """

    knots: FloatArray | None
    period: FloatArray | None
    adaptation: Adaptation | None
    size: int = jax.tree.static()
    least_size: int = jax.tree.static()
    grows: bool = jax.tree.static()
    degree: int = jax.tree.static()
    order: int = jax.tree.static()

    @classmethod
    def read(
        cls,
        x: Numbers,
        k: int | None,
        degree: int,
        order: int,
        knots: ArrayLike | None,
        period: ArrayLike | None,
    ) -> Self:
        """Check the options of `pspline`, and put them in the standard units of x."""
        checks.whole("degree", degree, 0)
        if knots is not None:
            if period is not None:
                raise ValueError("Give knots or cyclic, not both.")
            knots = x.at(knots).values
            _check_knots(knots)
            k = len(knots) - degree - 1
        size = DEFAULT_SIZE if k is None else k
        _check_sizes(size, degree, order)
        if period is not None:
            if isinstance(period, bool) or np.ndim(period):
                raise ValueError("cyclic must be the period, such as 24 for the hours of a day.")
            period = checks.positive("cyclic", period) / x.scale.unit
        return cls(knots, period, None, int(size), int(size), k is None, int(degree), int(order))

    @property
    def can_warp(self) -> bool:
        return self.knots is None and self.period is None

    @property
    def null_size(self) -> int:
        """The dimension of the penalty's null space."""
        return self.order if self.period is None else 1

    @property
    def doublings(self) -> int:
        """How often `least_size` can be doubled within `size`."""
        return (self.size // self.least_size).bit_length() - 1

    def adaptable(self, like: FloatArray, most_functions: int) -> Self:
        """The margin as it was asked for, ready to adapt in the library and type of an array.

        In JAX it has its largest size at once, which is at most `most_functions` if it grows.
        """
        xp, least = namespace(like), DEFAULT_SIZE if self.grows else self.least_size
        plain = replace(self, adaptation=None, size=least, least_size=least)
        if xp is np:
            return self if self.adaptation is None else plain
        neutral = Adaptation(
            xp.zeros((), np.int32),
            identity(like) if self.can_warp else None,
            xp.zeros(WEIGHT_NODES, like.dtype),
        )
        doublings = max(most_functions // least, 1).bit_length() - 1
        return replace(plain, adaptation=neutral, size=least << doublings * self.grows)

    def adapted(self, adaptation: Adaptation) -> Self:
        """An `adaptable` margin with these choices. In NumPy it has only the functions in use."""
        adaptation = adaptation if self.can_warp else adaptation._replace(warp=None)
        if namespace(adaptation) is not np:
            return replace(self, adaptation=adaptation)
        size, unchanged = self.least_size << int(adaptation.doublings), np.zeros((), np.int32)
        adaptation = adaptation._replace(doublings=unchanged)
        return replace(self, adaptation=adaptation, size=size, least_size=size)

    def differs_from(self, other: Self) -> BoolArray:
        """Whether the two would give visibly different curves. This one must be adapted."""
        assert self.adaptation is not None
        own, xp = self.adaptation, namespace(self.adaptation)
        theirs = other.adaptation or Adaptation(own.doublings, None, 0 * own.log_weights)
        differs = xp.abs(own.log_weights - theirs.log_weights).max() > _SAME_WEIGHTS
        differs |= (own.doublings != theirs.doublings) | (self.size != other.size)
        if own.warp is None or theirs.warp is None:
            return differs | (own.warp is not theirs.warp)
        return differs | xp.any(own.warp.widths != theirs.warp.widths)

    def evaluate(self, x: Numbers) -> SplineValues:
        """The basis at x. Past the end knots, each function goes on along its tangent."""
        assert x.ends is not None
        precision = Precision.of(
            [x.values, x.ends, *jax.tree.leaves(self.adaptation)], [self.knots, self.period]
        )
        size: IntArray | int = self.size
        values, warp = precision.cast(x.filled()), None
        if self.adaptation is not None:
            size, warp = self.least_size << self.adaptation.doublings, self.adaptation.warp
        if self.knots is not None:
            return de_boor(values, precision.cast(self.knots), degree=self.degree)
        if self.period is not None:
            phase = (values - x.ends[0]) / self.period % 1 * precision.cast(size)
            function, value = uniform(phase, size, degree=self.degree)
            return SplineValues(function % size, value)
        position, spans = precision.cast(x.relative()), size - self.degree
        position = position if warp is None else warp(position)
        return uniform(position * precision.cast(spans), spans, degree=self.degree)

    def factors(self, xp: ModuleType, dtype: np.dtype) -> PenaltyFactors:
        """Those of the functions in use."""
        sizes = [self.least_size << doublings for doublings in range(self.doublings + 1)]
        tables = [
            _penalty_factors(n, self.order, self.period is not None, self.size) for n in sizes
        ]
        if self.adaptation is None or len(tables) == 1:
            return PenaltyFactors(*(xp.asarray(part, dtype) for part in tables[0]))
        table = PenaltyFactors(*(xp.asarray(part, dtype) for part in stacked(tables)))
        return pick(table, self.adaptation.doublings)

    def spectrum(self, x: Numbers) -> Spectrum:
        """Curves in which the penalty is diagonal, and that diagonal. The constant comes first.

        If x does not vary the other curves are zero, since they would only fit rounding errors.
        """
        assert x.ends is not None
        decompose = difference_spectrum if self.period is None else cyclic_spectrum
        values, vectors = decompose(self.size, self.order)
        if self.adaptation is not None:
            vectors = self._weighted_vectors(self.adaptation.log_weights, values)
        kept = (x.ends[1] > x.ends[0]) | (np.arange(self.size) == 0)
        return Spectrum(values, vectors * kept[None])

    def _weighted_vectors(self, log_weights: FloatArray, values: np.ndarray) -> FloatArray:
        """Curves in which the weighted penalty has the diagonal `values`, as the plain one does."""
        xp, dtype = namespace(log_weights), log_weights.dtype
        columns, differences, hats = self.factors(xp, dtype)
        penalty = matmul(differences.T * xp.exp(matmul(hats, log_weights))[None], differences)
        penalty += xp.diag(~differences.any(0))
        # In reverse order, each curve takes in only rougher ones, so they stay far from collinear.
        root = xp.linalg.inv(xp.linalg.cholesky(penalty[::-1, ::-1]))[::-1, ::-1]
        lengths = np.sqrt(np.where(values > 0, values, 1 / self.size)).astype(dtype)
        return matmul(columns, root.T) * lengths[None]

    def to_document(self) -> Document:
        """Its part of a model file."""
        adaptation = None
        if self.adaptation is not None:
            doublings, warp, log_weights = self.adaptation
            adaptation = {
                "least_size": self.least_size,
                "doublings": int(doublings),
                "warp": None if warp is None else {"centres": warp.centres, "widths": warp.widths},
                "log_weights": log_weights,
            }
        return {
            "size": self.size,
            "size_given": not self.grows,
            "degree": self.degree,
            "order": self.order,
            "knots": self.knots,
            "period": self.period,
            "adaptation": adaptation,
        }

    @classmethod
    def from_document(cls, document: Document) -> Self:
        """The inverse of `to_document`."""
        size, degree, order = document["size"], document["degree"], document["order"]
        _check_sizes(size, degree, order)
        knots = period = adaptation = warp = None
        least, chosen = size, document.get("adaptation")
        if document["knots"] is not None:
            knots = documents.array(document, "knots", size + degree + 1)
            _check_knots(knots)
        if document["period"] is not None:
            period = checks.positive("period", documents.array(document, "period"))
        if chosen is not None:
            least, doublings = chosen["least_size"], chosen["doublings"]
            _check_sizes(least, degree, order)
            checks.one_of("doublings", doublings, range((size // least).bit_length()))
            if chosen["warp"] is not None:
                parts = (
                    documents.array(chosen["warp"], k, COMPONENTS) for k in ("centres", "widths")
                )
                warp = Warp(*parts)
            log_weights = documents.array(chosen, "log_weights", WEIGHT_NODES)
            adaptation = Adaptation(np.array(doublings, np.int32), warp, log_weights)
        grows = not document.get("size_given", size != DEFAULT_SIZE or knots is not None)
        return cls(knots, period, adaptation, size, least, grows, degree, order)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Curve:
    """What an automatic fit needs of a term, to look at the residuals along its covariate.

    Attributes:
        x: The covariate.
        margin: The basis along it.
        by: (rows,). What multiplies the curve, if anything does.
        level, levels: Each row's curve and their number, if there are several.
    """

    x: Numbers
    margin: Margin
    by: FloatArray | None = None
    level: IntArray | None = None
    levels: int = jax.tree.static(default=1)


def _check_knots(knots: FloatArray) -> None:
    gaps = knots[1:] - knots[:-1]
    checks.require("The gaps between knots", gaps, lambda gap: gap > 0, "positive")


def _check_sizes(k: int, degree: int, order: int) -> None:
    checks.whole("degree", degree, 0)
    checks.whole("order", order, 1)
    checks.whole("k, the number of basis functions,", k, max(degree, order) + 1)
    if k > _MOST_FUNCTIONS:
        raise ValueError(f"k is {k:,}, and a spline has up to {_MOST_FUNCTIONS:,} functions.")
