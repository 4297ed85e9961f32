"""Reading a formula. formulaic expands its operators; what they join is checked here, never run.

Column names are swapped for plain tokens first, so that dots, accents and Python's keywords are
no trouble to either parser.
"""

import ast
import math
import operator
import re
import unicodedata
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from jqr import checks

_NUMPY = ("log", "log2", "log10", "log1p", "exp", "sqrt", "abs", "sin", "cos", "tanh")
FUNCTIONS: dict[str, Callable[..., Any]] = {"I": np.positive} | {f: getattr(np, f) for f in _NUMPY}
_OPERATORS: dict[type, Callable[..., Any]] = {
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
        assert isinstance(self.node, ast.Call)
        named = {str(keyword.arg): self._part(keyword.value) for keyword in self.node.keywords}
        return list(map(self._part, self.node.args)), named

    def constant(self) -> Any:
        """A number, or a tuple of them. Whole numbers stay whole."""
        if isinstance(self.node, ast.Tuple | ast.List):
            return tuple(self._part(item).constant() for item in self.node.elts)

        def refuse(name: str) -> float:
            if name == "pi":
                return math.pi
            raise ValueError(f"In the formula, {self} must be a number.")

        value = float(self.evaluate(refuse))
        return int(value) if value.is_integer() else value

    def evaluate(self, column: Callable[[str], Any]) -> Any:
        node = self.node
        if self.column is not None:
            return column(self.column)
        if isinstance(node, ast.Constant) and isinstance(node.value, int | float):
            return np.float64(min(node.value, 1e308))
        if isinstance(node, ast.BinOp | ast.UnaryOp) and type(node.op) in _OPERATORS:
            apply = _OPERATORS[type(node.op)]
            operands = [node.left, node.right] if isinstance(node, ast.BinOp) else [node.operand]
        elif (
            isinstance(node, ast.Call)
            and self.function in FUNCTIONS
            and len(node.args) == 1
            and not node.keywords
        ):
            apply, operands = FUNCTIONS[self.function], node.args
        else:
            raise ValueError(
                f"The formula cannot compute {self}. It has + - * / ^ and these functions of one "
                f"argument: {', '.join(FUNCTIONS)}."
            )
        values = [
            checks.numbers(str(part), part.evaluate(column)) for part in map(self._part, operands)
        ]
        with np.errstate(all="ignore"):
            result = apply(*values)
        broken = np.flatnonzero(~np.isfinite(result) & ~np.isnan(sum(values)))
        if broken.size:
            raise ValueError(
                f"{self} is not finite in {checks.count(broken.size, 'row')}. Shift the column, "
                "or drop them."
            )
        return result


@dataclass(frozen=True)
class Formula:
    response: Part
    terms: tuple[tuple[Part, ...], ...]  # Each is the product of its parts.

    def columns(self, response: bool = True) -> list[str]:
        """The columns that the terms use, and with `response` that too."""
        parts = [self.response] * response + [part for term in self.terms for part in term]
        found = []
        for part in parts:
            options = [
                k.value
                for n in ast.walk(part.node)
                for k in getattr(n, "keywords", [])
                if k.arg != "by"
            ]
            unread = {node for option in options for node in ast.walk(option)}
            unread |= {node.func for node in ast.walk(part.node) if isinstance(node, ast.Call)}
            found += [
                Part(node, part.columns).column
                for node in ast.walk(part.node)
                if isinstance(node, ast.Name) and node not in unread
            ]
        return list(dict.fromkeys(map(str, found)))


def _tokens(text: str) -> tuple[str, tuple[str, ...]]:
    columns: dict[str, int] = {}

    def swap(match: re.Match[str]) -> str:
        quoted, name, after, mark = match.groups()
        if mark and mark not in "~+-*/:^(),[]":
            raise ValueError(
                f"The formula cannot hold {mark!r}. Put an unusual column name in `backticks`."
            )
        if after and not re.fullmatch(r"(?!v\d)[A-Za-z]\w*", name, re.ASCII):
            raise ValueError(f"The formula has no function or option {name!r}.")
        if after or not (quoted or name):
            return name + after.strip() if after else match[0].replace("^", "**")
        return f" v{columns.setdefault(quoted or name, len(columns))} "

    return _TOKEN.sub(swap, " ".join(text.splitlines())), tuple(columns)


def _check_expansion(code: str) -> None:
    """Refuse a power that would be read as something else, and a product too long to write out."""
    while (
        simpler := re.sub(
            r"\w+\(([^()]*)\)",
            "v",
            re.sub(r"(?<!\w)\(([^()]*)\)", lambda m: f"<{m[1].replace('+', '&')}>", code),
        )
    ) != code:
        code = simpler
    if re.search(r"v\d*\s*\*\*", code):
        raise ValueError("In a formula ^ crosses terms. For the square of x, write I(x^2).")
    for summand in code.split("+"):
        power = math.prod(
            min(int(digits[:3]), 99) or 1 for digits in re.findall(r"\*\*[\s<]*(\d+)", summand)
        )
        factors = power * (
            1
            + len(re.findall(r"[*/]", summand.replace("**", "")))
            + summand.count(">:")
            + summand.count("> :")
        )
        if factors * math.log(1 + power * summand.count("v") / factors) > math.log(_MOST_TERMS):
            raise ValueError(
                f"The formula may expand to more than {_MOST_TERMS:,} terms. Write out the ones "
                "you need."
            )


def parse(text: Any) -> Formula:
    from formulaic.errors import FormulaicError
    from formulaic.parser import DefaultFormulaParser as Parser

    if not isinstance(text, str) or len(text) > _LONGEST:
        raise ValueError(
            f'The formula must be text such as "y ~ s(x)", of up to {_LONGEST:,} characters.'
        )
    code, columns = _tokens(unicodedata.normalize("NFC", text))
    if code.count("~") != 1 or not all(side.strip() for side in code.split("~")):
        raise ValueError(
            'The formula must have a response, one ~ and terms, as in "y ~ s(x) + group".'
        )
    _check_expansion(code)
    try:
        sides = Parser(feature_flags=Parser.FeatureFlags.TWOSIDED).get_terms(code)
        left, right = (
            [
                tuple(
                    Part(ast.parse(f.expr.strip(), mode="eval").body, columns) for f in term.factors
                )
                for term in side
            ]
            for side in (sides.lhs, sides.rhs)
        )
    except (
        FormulaicError,
        SyntaxError,
        RecursionError,
        MemoryError,
        TypeError,
        ValueError,
        AttributeError,
        StopIteration,
    ):
        raise ValueError(
            f"The formula {text!r} cannot be read. Check its brackets and operators; put "
            "arithmetic "
            "in I(), and a name with spaces in `backticks`."
        ) from None
    terms = tuple(term for term in right if list(map(str, term)) != ["1"])
    if len(terms) == len(right):
        raise ValueError("Every model has an intercept: take the 0 or -1 out of the formula.")
    if len(left) != 1 or len(left[0]) != 1:
        raise ValueError("The formula must have one response; put arithmetic on it in I().")
    return Formula(left[0][0], terms)
