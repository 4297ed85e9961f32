"""The interface of a term: its block of the design matrix, and its constraints and penalties."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Literal, NamedTuple, Self, dataclass_transform

import jax
import numpy as np
from numpy.typing import ArrayLike

from jqr.core.arrays import matmul, scatter_sum
from jqr.core.dispatch import BoolArray, FloatArray, IntArray, namespace
from jqr.io.documents import Document
from jqr.terms.margin import Curve, Margin
from jqr.terms.variables import Labels, Numbers, Variable

type Covariates = (
    ArrayLike | Sequence[ArrayLike]
)  # An array, or one for each of a term's variables.
type Holds = Literal["numbers", "labels", "either"]

# The normal equations are dense in these coordinates: 8,000 take 512 MB for each of a few copies.
MAX_CORE = 8_000
# Points along each axis of the grid on which an effect is shown: enough to look smooth in a plot.
_CURVE_POINTS, _SURFACE_POINTS = 100, 30


def check_size(name: str, size: int) -> None:
    """Refuse a term or a model with too many coefficients for dense normal equations."""
    if size > MAX_CORE:
        raise ValueError(
            f"{name} has {size:,} coefficients, and the limit is {MAX_CORE:,} outside the largest "
            "random effect. Lower k, or make a factor with many levels a random effect."
        )


class Rows(NamedTuple):
    """A term's block of the design matrix, with the same number of stored entries in each row.

    Attributes:
        index: The column of each entry, (rows, entries); or None if the block is dense.
        value: The entries, (rows, entries).
    """

    index: IntArray | None  # type: ignore[assignment]  # It hides the method of a tuple.
    value: FloatArray

    def mean(self, weight: FloatArray, size: int) -> FloatArray:
        """The weighted mean of each of the block's `size` columns."""
        if self.index is None:
            return matmul(weight, self.value) / weight.sum()
        return scatter_sum(weight[None] * self.value.T, self.index.T, size) / weight.sum()

    def centred(self, vectors: FloatArray, weight: FloatArray) -> FloatArray:
        """Shift each column of coefficients so that its curve has weighted mean zero over the rows.

        The rows must sum to one, as B-splines do, so that the curve shifts as its coefficients do.
        """
        return vectors - (self.mean(weight, len(vectors))[:, None] * vectors).sum(0, keepdims=True)


class Links(NamedTuple):
    """The off-diagonal entries of a sparse penalty matrix, in both triangles."""

    row: IntArray
    column: IntArray
    value: FloatArray


class Basis(NamedTuple):
    """The coordinates in which a term is fitted, and its penalties in those coordinates.

    Most terms are reparameterised so that their constraints hold and their penalties are diagonal,
    which keeps the normal equations accurate however large lambda is. A term with a column for each
    of many labels is too wide for that: its coordinates are its coefficients.

    Attributes:
        diagonals: The diagonal of each penalty, (penalties, coordinates). It cannot be traced.
        transform: The matrix that turns coordinates into coefficients, (coefficients, coordinates);
            or None for a wide term.
        links: The off-diagonal entries of a wide term's only penalty.
        means: Rows m, (means, coordinates). That penalty also has (m'g)^2 for each.
        centre: The mean row of a wide term. Its effect is reported with the intercept.
    """

    diagonals: FloatArray
    transform: FloatArray | None = None
    links: Links | None = None
    means: FloatArray | None = None
    centre: FloatArray | None = None


class Syntax(NamedTuple):
    """How a formula asks for a term, as in s(x, k=10, by=g).

    Attributes:
        function: The name that the formula calls.
        build: It makes the term from the covariates, `name=` and the options.
        covariates: What each positional argument holds.
        by: What `by=` holds, if it is allowed. Where "either" turns out to be labels, `build` is
            given `levels=` too.
        options: The names of the options, each of which is a number or a tuple of numbers.
        needs_map: Whether `build` is given `neighbours=`, the map of the first covariate.
    """

    function: str
    build: Callable[..., "Term"]
    covariates: tuple[Holds, ...]
    by: Holds | None = None
    options: tuple[str, ...] = ()
    needs_map: bool = False


@dataclass_transform(frozen_default=True, field_specifiers=(jax.tree.static,))
class _FrozenPytree:
    """Every subclass becomes a frozen dataclass and a JAX pytree, with no decorator."""

    def __init_subclass__(cls) -> None:
        jax.tree_util.register_dataclass(dataclass(frozen=True)(cls))


class Term(_FrozenPytree):
    """One effect of an additive model: a block Z of the design, with penalties g'Kg.

    A subclass defines `rows`, and also `basis` if it has a penalty or a constraint. It becomes a
    frozen dataclass and a JAX pytree by itself, so it takes no decorator. A field that holds no
    array is declared with `= jax.tree.static()`.

    Attributes:
        variables: The covariates, each a `Numbers` or a `Labels`.
        name: What summaries and plots call the term.
        syntax: How a formula asks for this kind of term, if it can.
        parametric: Whether a summary lists the effects one by one.
        reports_slopes: Whether the effects are slopes, rather than the values of a function.
        on_map: Whether the labels are regions, whose effects can be drawn on a map.

    References:
        Fahrmeir, Kneib and Lang (2004), Penalized structured additive regression for space-time
        data: a Bayesian perspective, Statistica Sinica 14.

    Example:
        >>> from jqr import additive_quantile
        >>> class Square(Term):
        ...     def rows(self):
        ...         return Rows(None, self.numbers[0].filled()[:, None] ** 2)
        >>> x = Numbers.read("x", [0, 1, 2, 3, 4], scaled=False)
        >>> fit = additive_quantile([Square((x,), "square")], [1, 3, 99, 19, 33], 0.5)
        >>> fit.coefficients.round(9)
        array([1., 2.])
    """

    variables: tuple[Variable, ...]
    name: str = jax.tree.static()

    syntax: ClassVar[Syntax | None] = None
    parametric: ClassVar[bool] = False
    reports_slopes: ClassVar[bool] = False
    on_map: ClassVar[bool] = False

    @property
    def numbers(self) -> list[Numbers]:
        """The numeric variables, in order."""
        return [variable for variable in self.variables if isinstance(variable, Numbers)]

    @property
    def factors(self) -> list[Labels]:
        """The categorical variables, in order."""
        return [variable for variable in self.variables if isinstance(variable, Labels)]

    @property
    def margins(self) -> tuple[Margin, ...]:
        """The spline bases of the term."""
        return ()

    @property
    def multipliers(self) -> int:
        """How many of the last variables only multiply the effect, and are shown at 1."""
        return 0

    def rows(self) -> Rows:
        """The block of the design at the variables' values. It must be finite in every row."""
        raise NotImplementedError(f"{type(self).__name__} must define rows().")

    def basis(self, rows: Rows, weight: FloatArray) -> Basis:
        """The constraints and penalties, given the fit's `rows()` and their weights, (rows,).

        By default a dense block has neither.
        """
        size = rows.value.shape[1]
        return Basis(np.zeros((0, size)), np.eye(size))

    def settled(self, weight: FloatArray) -> Self:
        """The term with all that it learns from the fit's rows, such as ranges and levels.

        Only rows of positive weight count. A loaded model keeps the result, and is not asked again.
        """
        return replace(self, variables=tuple(v.settled(weight) for v in self.variables))

    def adaptable(self, weight: FloatArray, most_functions: int) -> Self:
        """The settled term, ready for an automatic fit to choose its basis; see `Margin`."""
        return self

    def curve(self, weight: FloatArray) -> Curve | None:
        """The covariate along which an automatic fit looks at the residuals, if there is one."""
        return None

    def with_margins(self, margins: tuple[Margin, ...]) -> Self:
        """The term with other bases in place of its `margins`."""
        return self

    def marginal(self) -> Self:
        """The term on the same rows, as if none of their random effects had been seen."""
        return self

    def unseen(self) -> FloatArray | None:
        """What multiplies a random effect that the fit never saw, in each row; elsewhere 0."""
        return None

    def at(self, new: Covariates) -> Self:
        """The same term on new covariates: an array, or a tuple of one for each variable."""
        given = (new,) if len(self.variables) == 1 else new
        if not isinstance(given, tuple | list) or len(given) != len(self.variables):
            raise ValueError(f"{self.name} needs a tuple of {len(self.variables)} covariates.")
        pairs = zip(self.variables, given, strict=True)
        return replace(self, variables=tuple(variable.at(values) for variable, values in pairs))

    def check_new(self, new: Self, weight: FloatArray) -> None:
        """Warn of rows of `new` about which those of the fit, with this weight, say nothing."""

    def cut(self, rows: slice) -> Self:
        """The term on a slice of its rows."""
        return replace(self, variables=tuple(variable.cut(rows) for variable in self.variables))

    def missing(self) -> BoolArray:
        """Whether each row lacks a covariate."""
        flags = [variable.missing() for variable in self.variables]
        if len({len(flag) for flag in flags}) > 1:
            raise ValueError(f"The covariates of {self.name} must be of one length.")
        return namespace(flags).stack(flags).any(0)

    def published(self, coefficients: FloatArray) -> tuple[FloatArray, FloatArray]:
        """The coefficients in the covariates' own units, and what that adds to the intercept."""
        return coefficients, 0 * coefficients[..., 0]

    def grid(self) -> tuple[Self, list[np.ndarray]]:
        """The term at the points where its effect is shown, and each covariate at those points.

        Labels come in arrays of dtype object. The multipliers are 1, and are not listed.
        """
        shown = self.variables[: len(self.variables) - self.multipliers]
        is_curve = sum(isinstance(variable, Numbers) for variable in shown) == 1
        axes = [v.grid(_CURVE_POINTS if is_curve else _SURFACE_POINTS) for v in shown]
        values = [axis.ravel() for axis in np.meshgrid(*axes, indexing="ij")]
        every = (*values, *[np.ones(len(values[0]))] * self.multipliers)
        return self.at(every if len(every) > 1 else every[0]), values

    def options_to_document(self) -> Document:
        """What a model file must hold of the term, besides its name and its variables."""
        return {}

    @classmethod
    def from_document(cls, variables: tuple[Variable, ...], name: str, document: Document) -> Self:
        """The term, from a document that has the keys of `options_to_document`."""
        return cls(variables, name)
