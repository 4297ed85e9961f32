"""What every fitted formula does with a table: reading its rows as the fit's own were read."""

from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from jqr.formula.columns import ColumnEncoding, CovariateReader
from jqr.formula.parsing import Formula
from jqr.io.sheet import Sheet, Table, as_sheet
from jqr.terms import Labels
from jqr.terms.base import Covariates
from jqr.terms.mrf import Neighbours


class FitRows(NamedTuple):
    """A table that is to be fitted. y is NaN in a row that lacks its cluster."""

    sheet: Sheet
    y: np.ndarray
    cluster: np.ndarray | None

    @staticmethod
    def read(
        formula: Formula,
        data: Table,
        neighbours: Mapping[str, Neighbours] | None,
        cluster: ArrayLike | None,
    ) -> "FitRows":
        sheet = as_sheet(data)
        if not sheet.length:
            raise ValueError("The data have no rows.")
        if neighbours is not None and not isinstance(neighbours, Mapping):
            raise ValueError(
                'neighbours must name its column, as in neighbours={"district": edges}.'
            )
        sheet = sheet.without_totals(formula.columns())
        y = CovariateReader(sheet).response(formula.response)
        if cluster is None:
            return FitRows(sheet, y, None)
        codes = np.asarray(Labels.read("cluster", sheet.labels(cluster, "cluster")).codes)
        if codes.shape != y.shape:
            raise ValueError("cluster must have a label for each row.")
        return FitRows(sheet, np.where(codes < 0, np.nan, y), np.maximum(codes, 0))


class FittedFormula:
    """The part of a model that turns new rows into the covariates of its terms."""

    encoding: ColumnEncoding

    @property
    def parsed(self) -> Formula:
        """The response, and all the terms."""
        raise NotImplementedError

    def _sheet(self, new: Table) -> Sheet:
        return replace(as_sheet(new), plain_numbers=self.encoding.plain_numbers)

    def _with_response(self, new: Table) -> tuple[Sheet, np.ndarray]:
        """The new rows without any totals, and their response."""
        sheet = self._sheet(new).without_totals(self.parsed.columns())
        return sheet, CovariateReader(sheet).response(self.parsed.response)

    def _at[R](self, new: Table | None, answer: Callable[[Sequence[Covariates] | None], R]) -> R:
        """The `answer` at the covariates of the new rows."""
        if new is None:
            return answer(None)

        def at(sheet: Sheet) -> R:
            reader = CovariateReader(sheet, deepcopy(self.encoding))
            found = [reader.covariates(term) for term in self.parsed.terms]
            return answer([own[0] if len(own) == 1 else tuple(own) for own in found])

        return self._sheet(new).despite_totals(at, self.parsed.columns(response=False))

    def _for_each_row(self, values: ArrayLike, new: Table | None) -> np.ndarray:
        """A fit without terms cannot see how many new rows there are."""
        values = np.asarray(values)
        if new is None or self.parsed.terms or values.shape[-1] != 1:
            return values
        return np.repeat(values, as_sheet(new).length, -1)
