"""The terms of an additive model. Each is a structured block of the design, with its penalties.

`Term`, `Rows`, `Basis`, `Numbers` and `Labels` are for writing a term of your own.
"""

from jqr.terms.base import Basis, Rows, Term
from jqr.terms.custom import custom
from jqr.terms.factor import factor
from jqr.terms.linear import linear
from jqr.terms.mrf import mrf
from jqr.terms.pspline import pspline
from jqr.terms.random import random
from jqr.terms.tensor import tensor
from jqr.terms.variables import Labels, Numbers

__all__ = [
    "Basis",
    "Labels",
    "Numbers",
    "Rows",
    "Term",
    "custom",
    "factor",
    "linear",
    "mrf",
    "pspline",
    "random",
    "tensor",
]
