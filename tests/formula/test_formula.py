import builtins

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jqr.formula import builders
from jqr.formula.columns import CovariateReader
from jqr.formula.parsing import parse
from jqr.io.sheet import as_sheet

SHEET = as_sheet(
    {name: np.arange(1.0, 9) for name in ["y", "x", "my.age", "größe", "a b", "class", "v0"]}
)


def names(formula):
    return [term.name for term in builders.build(parse(formula), CovariateReader(SHEET), {})]


def test_names_of_every_kind():
    formula = "y ~ s(my.age, k = 5, cyclic=2*pi) + s(`a b`, by=v0) + GRÖSSE*class + I(-x^2)"
    assert names(formula) == [
        "s(my.age)",
        "s(a b, by=v0)",
        "GRÖSSE",
        "class",
        "GRÖSSE:class",
        "I(-x^2)",
    ]
    assert parse(formula).columns(response=False) == ["my.age", "a b", "v0", "GRÖSSE", "class", "x"]


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("y", "a response, one ~"),
        ("y ~ x^2", r"I\(x\^2\)"),
        ("y ~ x - 1", "intercept"),
        ("y ~ s(x", "cannot be read"),
        ("y ~ s(x, bs=3)", "options: k, degree"),
        ("y ~ s(x, k=2.5)", "whole number"),
        ("y ~ s(x):v0", "use by="),
        ("y ~ s(z)", "no column 'z'"),
        ("y ~ mrf(x)", "needs a map"),
        ("y ~ log(x - 1)", "not finite in 1 row"),
        ("y ~ I(9^9^9^9)", "not finite"),
        ("y ~ exec(x)", "cannot use exec"),
        ("y ~ I(__import__('os'))", "no function"),
        ("y ~ {print(1)}", "cannot hold"),
        ("y ~ " + "*".join(f"x{k}" for k in range(30)), "expand"),
    ],
)
def test_mistakes_are_named(formula, message):
    with pytest.raises(ValueError, match=message):
        names(formula)


PIECES = [
    *"+-*/:^(),[]=.`'~ 012",
    "x",
    "y",
    "s(",
    "I(",
    "te(",
    "re(",
    "log(",
    "factor(",
    "k=",
    "by=",
    "x.real",
    "print(",
    "lambda",
    "if",
    "1e9",
]


@settings(max_examples=1500, deadline=None, derandomize=True)
@given(
    st.lists(st.sampled_from(PIECES), max_size=9).map("".join) | st.text(max_size=12),
    st.sampled_from(["{}", "s(x, {})", "I({})"]),
)
def test_any_text_gives_terms_or_a_value_error_and_runs_nothing(text, place):
    parse("y ~ x")  # Imports may use exec.
    with pytest.MonkeyPatch.context() as patch:
        for name in "eval", "print":
            patch.setattr(builtins, name, lambda *_: pytest.fail("code was run"))
        try:
            assert all(isinstance(name, str) for name in names("y ~ " + place.format(text)))
        except ValueError as error:
            assert str(error)
