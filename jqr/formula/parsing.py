"""Reading a formula. formulaic expands its operators; what they join is checked here, never run.

Column names are swapped for plain tokens first, so that dots, accents and Python's keywords are
no trouble to either parser.
"""

__lazy_modules__ = ["formulaic.parser", "formulaic.parser.types"]

import ast
import math
import operator
import re
import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from formulaic.parser import DefaultFormulaParser
from formulaic.parser.types import Factor

from jqr.core import checks, text

type Constant = int | float | tuple[Constant, ...]
type Value = np.ndarray | float

_NUMPY = ("log", "log2", "log10", "log1p", "exp", "sqrt", "abs", "sin", "cos", "tanh")
FUNCTIONS: dict[str, Callable[..., Value]] = {"I": np.positive} | {
    f: getattr(np, f) for f in _NUMPY
}
_OPERATORS: dict[type, Callable[..., Value]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.Pow: operator.pow,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
}
_TOKEN = re.compile(
    r"`([^`]+)`|(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?|([^\W\d][\w.]*)(\s*[(=])?|(\S)"
)
# Limits on a formula's characters and on its expanded terms, which keep parsing to seconds.
_LONGEST, _MOST_TERMS = 20_000, 2_000


@dataclass(frozen=True)
class Part:
    """A piece of a formula: a column, arithmetic on columns, or a call."""

    node: ast.expr
    columns: tuple[str, ...]  # All of the formula's, by token.

    def __str__(self) -> str:
        text = ast.unparse(self.node).replace(" ** ", "^")
        return re.sub(r"\bv(\d+)\b", lambda token: self.columns[int(token[1])], text)

    def _part(self, node: ast.expr) -> "Part":
        return Part(node, self.columns)

    @property
    def column(self) -> str | None:
        return self.columns[int(self.node.id[1:])] if isinstance(self.node, ast.Name) else None

    @property
    def function(self) -> str | None:
        called = isinstance(self.node, ast.Call) and self.node.func
        return called.id if isinstance(called, ast.Name) else None

    def arguments(self) -> tuple[list["Part"], dict[str, "Part"]]:
        """Those of a call: the positional ones, and the named ones."""
        assert isinstance(self.node, ast.Call)
        named = {str(keyword.arg): self._part(keyword.value) for keyword in self.node.keywords}
        return list(map(self._part, self.node.args)), named

    def used_columns(self) -> list[str]:
        """Not the names of functions, nor any in an option that is a number."""
        nodes = list(ast.walk(self.node))
        options = [node for node in nodes if isinstance(node, ast.keyword) and node.arg != "by"]
        unread = {node for option in options for node in ast.walk(option)}
        unread |= {node.func for node in nodes if isinstance(node, ast.Call)}
        names = (node for node in nodes if isinstance(node, ast.Name) and node not in unread)
        return [str(self._part(node).column) for node in names]

    def constant(self) -> Constant:
        """A number, or a tuple of them. Whole numbers stay whole."""
        if isinstance(self.node, ast.Tuple | ast.List):
            return tuple(self._part(item).constant() for item in self.node.elts)

        def refuse(name: str) -> float:
            if name == "pi":
                return math.pi
            raise ValueError(f"In the formula, {self} must be a number.")

        value = float(self.evaluate(refuse))
        return int(value) if value.is_integer() else value

    def evaluate(self, column: Callable[[str], Value]) -> Value:
        """Do the arithmetic, with `column` to give each column by its name."""
        node = self.node
        if self.column is not None:
            return column(self.column)
        if isinstance(node, ast.Constant) and isinstance(node.value, int | float):
            return np.float64(min(node.value, 1e308))
        if isinstance(node, ast.BinOp | ast.UnaryOp) and type(node.op) in _OPERATORS:
            apply = _OPERATORS[type(node.op)]
            operands = [node.left, node.right] if isinstance(node, ast.BinOp) else [node.operand]
        elif self.function in FUNCTIONS and list(map(len, self.arguments())) == [1, 0]:
            apply, operands = FUNCTIONS[self.function], [self.arguments()[0][0].node]
        else:
            raise ValueError(
                f"The formula cannot compute {self}. It has + - * / ^ and these functions of one "
                f"argument: {', '.join(FUNCTIONS)}."
            )
        parts = map(self._part, operands)
        values = [checks.numbers(str(part), part.evaluate(column)) for part in parts]
        with np.errstate(all="ignore"):
            result = apply(*values)
        broken = np.flatnonzero(~np.isfinite(result) & ~np.isnan(np.asarray(sum(values, 0.0))))
        if broken.size:
            rows = text.count(broken.size, "row")
            raise ValueError(f"{self} is not finite in {rows}. Shift the column, or drop them.")
        return result


@dataclass(frozen=True)
class Formula:
    """A parsed formula. The intercept is not among its terms."""

    response: Part
    terms: tuple[tuple[Part, ...], ...]  # Each is the product of its parts.

    def columns(self, response: bool = True) -> list[str]:
        """The columns that the terms use, and with `response` that too."""
        parts = [self.response] * response + [part for term in self.terms for part in term]
        return list(dict.fromkeys(name for part in parts for name in part.used_columns()))

    @property
    def spelled(self) -> list[tuple[str, ...]]:
        """Each term's parts as text, by which it is known in another formula."""
        return [tuple(map(str, term)) for term in self.terms]

    @staticmethod
    def union(formulas: Sequence["Formula"]) -> "Formula":
        """The first one's response, and each different term of any of them once."""
        terms: dict[tuple[str, ...], tuple[Part, ...]] = {}
        for formula in formulas:
            for key, term in zip(formula.spelled, formula.terms, strict=True):
                terms.setdefault(key, term)
        return Formula(formulas[0].response, tuple(terms.values()))


def _tokens(text: str) -> tuple[str, tuple[str, ...]]:
    """The formula with its columns renamed v0, v1 and so on, and their real names."""
    columns: dict[str, int] = {}

    def swap(match: re.Match[str]) -> str:
        quoted, name, after, mark = match.groups()
        if mark and mark not in "~+-*/:^(),[]":
            raise ValueError(f"The formula cannot hold {mark!r}. Put an odd name in `backticks`.")
        if after and not re.fullmatch(r"(?!v\d)[A-Za-z]\w*", name, re.ASCII):
            raise ValueError(f"The formula has no function or option {name!r}.")
        if after or not (quoted or name):
            return name + after.strip() if after else match[0].replace("^", "**")
        return f" v{columns.setdefault(quoted or name, len(columns))} "

    return _TOKEN.sub(swap, " ".join(text.splitlines())), tuple(columns)


def _outline(code: str) -> str:
    """The code with each call as one token, and each bracket as <a&b>, so that + parts terms."""
    while True:
        simpler = re.sub(r"(?<!\w)\(([^()]*)\)", lambda m: f"<{m[1].replace('+', '&')}>", code)
        simpler = re.sub(r"\w+\(([^()]*)\)", "v", simpler)
        if simpler == code:
            return code
        code = simpler


def _check_expansion(code: str) -> None:
    """Refuse a power that would be read as something else, and a product too long to write out."""
    outline = _outline(code)
    if re.search(r"v\d*\s*\*\*", outline):
        raise ValueError("In a formula ^ crosses terms. For the square of x, write I(x^2).")
    for summand in outline.split("+"):
        exponents = re.findall(r"\*\*[\s<]*(\d+)", summand)
        power = math.prod(min(int(digits[:3]), 99) or 1 for digits in exponents)
        factors = power * (1 + len(re.findall(r"[*/]|> ?:", summand.replace("**", ""))))
        # A product is longest when its factors share the tokens evenly.
        if factors * math.log(1 + power * summand.count("v") / factors) > math.log(_MOST_TERMS):
            raise ValueError(
                f"The formula may expand to more than {_MOST_TERMS:,} terms. "
                "Write out the ones you need."
            )


def _expand(code: str, columns: tuple[str, ...]) -> list[list[tuple[Part, ...]]]:
    """The terms of each side."""

    def part(factor: Factor) -> Part:
        return Part(ast.parse(factor.expr.strip(), mode="eval").body, columns)

    parser = DefaultFormulaParser(feature_flags=DefaultFormulaParser.FeatureFlags.TWOSIDED)
    sides = parser.get_terms(code)
    return [[tuple(map(part, term.factors)) for term in side] for side in (sides.lhs, sides.rhs)]


def parse(text: str) -> Formula:
    """The response and the terms of a formula, with its operators expanded."""
    if not isinstance(text, str) or len(text) > _LONGEST:
        raise ValueError(f'The formula must be text like "y ~ s(x)", up to {_LONGEST:,} long.')
    return _parse(text)


def parse_predictors(location: str, scale: str | None, shape: str | None) -> list[Formula]:
    """A formula, and two right-hand sides. One that is None repeats the one before it."""
    formulas = [parse(location)]
    for name, terms in ("scale", scale), ("shape", shape):
        if terms is None:
            formulas.append(formulas[-1])
            continue
        if not isinstance(terms, str) or terms.rpartition("~")[0].strip():
            raise ValueError(f'{name} must be the right side of a formula, such as "s(x)" or "1".')
        try:
            formulas.append(parse(f"y ~ {terms.rpartition('~')[2]}"))
        except ValueError as error:
            raise ValueError(f"In {name}: {error}") from None
    return formulas


@lru_cache(maxsize=128)
def _parse(text: str) -> Formula:
    code, columns = _tokens(unicodedata.normalize("NFC", text))
    if code.count("~") != 1 or not all(side.strip() for side in code.split("~")):
        raise ValueError('The formula must have a response, one ~ and terms, as in "y ~ s(x) + g".')
    _check_expansion(code)
    try:
        left, right = _expand(code, columns)
    except ImportError:
        raise
    except Exception:  # On odd text the two parsers raise errors of many kinds.
        raise ValueError(
            f"The formula {text!r} cannot be read. Check its brackets and operators; "
            "put arithmetic in I(), and a name with spaces in `backticks`."
        ) from None
    terms = tuple(term for term in right if list(map(str, term)) != ["1"])
    if len(terms) == len(right):
        raise ValueError("Every model has an intercept: take the 0 or -1 out of the formula.")
    if len(left) != 1 or len(left[0]) != 1:
        raise ValueError("The formula must have one response; put arithmetic on it in I().")
    return Formula(left[0][0], terms)
