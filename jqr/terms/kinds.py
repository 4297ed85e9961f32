"""The table of terms, in which both formulas and model files find them."""

from jqr.io.documents import Document, kind_of, look_up
from jqr.terms.base import Syntax, Term
from jqr.terms.custom import CustomTerm
from jqr.terms.factor import FactorEffect
from jqr.terms.linear import LinearEffect
from jqr.terms.mrf import MarkovRandomField
from jqr.terms.pspline import FactorSmooth, PSpline, VaryingCoefficient
from jqr.terms.random import RandomEffect
from jqr.terms.tensor import TensorProduct
from jqr.terms.variables import VARIABLES

# Model files hold these keys, so none of them may ever change.
TERMS: dict[str, type[Term]] = {
    "linear": LinearEffect,
    "factor": FactorEffect,
    "pspline": PSpline,
    "varying_coefficient": VaryingCoefficient,
    "factor_smooth": FactorSmooth,
    "tensor": TensorProduct,
    "mrf": MarkovRandomField,
    "random": RandomEffect,
    "custom": CustomTerm,
}


def formula_functions() -> dict[str, Syntax]:
    """The functions of a formula that make a term, by name."""
    return {term.syntax.function: term.syntax for term in TERMS.values() if term.syntax}


def term_to_document(term: Term) -> Document:
    """A term's kind, name, covariates and options, for a model file."""
    return {
        "kind": kind_of(TERMS, term, "term"),
        "name": term.name,
        "covariates": [
            {"kind": kind_of(VARIABLES, variable, "covariate"), **variable.to_document()}
            for variable in term.variables
        ],
        **term.options_to_document(),
    }


def term_from_document(document: Document, rows: int) -> Term:
    """The term of a fit with this many rows, from what `term_to_document` gave."""
    term = look_up(TERMS, document["kind"], "term")
    variables = tuple(
        look_up(VARIABLES, covariate["kind"], "covariate").from_document(covariate, rows)
        for covariate in document["covariates"]
    )
    return term.from_document(variables, str(document["name"]), document)
