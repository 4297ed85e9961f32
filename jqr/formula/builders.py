"""From the terms of a formula, and a table, to the terms of a model."""

from collections.abc import Mapping

from jqr.formula.columns import CovariateReader, Product, TermCall, product_name, term_call
from jqr.formula.parsing import Formula, Part
from jqr.terms import Labels, Term, linear
from jqr.terms.factor import interaction
from jqr.terms.mrf import Neighbours


def build(
    formula: Formula, reader: CovariateReader, neighbours: Mapping[str, Neighbours]
) -> list[Term]:
    """A `Term` for each term of the formula. The reader's encoding is filled in on the way."""
    present = [set(), *(set(map(str, term)) for term in formula.terms)]
    terms = []
    for term in formula.terms:
        if call := term_call(term):
            terms.append(_called(term, call, reader, neighbours))
        else:
            marginal = [part for part in term if set(map(str, term)) - {str(part)} in present]
            terms.append(_parametric(term, marginal, reader))
    return terms


def _called(
    term: Product, call: TermCall, reader: CovariateReader, neighbours: Mapping[str, Neighbours]
) -> Term:
    covariates, shown = reader.covariates(term), list(map(str, call.covariates))
    options: dict[str, object] = {name: value.constant() for name, value in call.options.items()}
    if call.by is not None:
        shown.append(f"by={call.by}")
        options["by"] = by = covariates.pop()
        if call.syntax.by == "either" and reader.is_factor(call.by):
            options["levels"] = reader.levels(call.by, by)
    if call.syntax.needs_map:
        if shown[0] not in neighbours:
            raise ValueError(f'{term[0]} needs a map: pass neighbours={{"{shown[0]}": edges}}.')
        options["neighbours"] = neighbours[shown[0]]
    name = f"{call.syntax.function}({', '.join(shown)})"
    return call.syntax.build(*covariates, name=name, **options)


def _parametric(term: Product, marginal: list[Part], reader: CovariateReader) -> Term:
    """A slope, a factor, or an interaction of those.

    A part is `marginal` if the model also has this term without that part. Such a factor needs a
    reference level, and such a number can be shifted with no change to the fit.
    """
    for part in marginal:
        if len(term) > 1 and not reader.is_factor(part):
            reader.choose_origin(part, term)
    covariates, name = reader.covariates(term), product_name(term)
    parts = [part for part in term if reader.is_factor(part)]
    if not parts:
        return linear(covariates[0], name=name)
    factors = [
        Labels.read(str(part), values, reader.levels(part, values))
        for part, values in zip(parts, covariates, strict=False)
    ]
    by = covariates[-1] if len(covariates) > len(parts) else None
    return interaction(factors, [part in marginal for part in parts], by, name)
