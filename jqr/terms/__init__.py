"""The terms of an additive model. Each is a structured block of the design, with its penalties."""

from jqr.terms.base import Term
from jqr.terms.custom import custom
from jqr.terms.linear import factor, linear
from jqr.terms.mrf import mrf
from jqr.terms.pspline import pspline
from jqr.terms.random import random
from jqr.terms.tensor import tensor

__all__ = ["Term", "custom", "factor", "linear", "mrf", "pspline", "random", "tensor"]
