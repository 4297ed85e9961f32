"""Random intercepts and slopes."""

from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jqr.core.dispatch import FloatArray, namespace
from jqr.io.model_file import storable
from jqr.terms.base import Basis, Rows, Term
from jqr.terms.variables import Labels, Numbers


@storable
@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Random(Term):
    def rows(self) -> Rows:
        cluster, *by = self.variables
        value = namespace(self).where(cluster.codes >= 0, by[0].filled() if by else 1.0, 0)
        return Rows(cluster.filled()[:, None], value[:, None])

    def basis(self, rows: Rows, weight: FloatArray) -> Basis:
        return Basis(np.ones((1, len(self.variables[0].labels))))

    @property
    def multipliers(self) -> int:
        return len(self.variables) - 1


def random(cluster: Any, *, by: Any = None, levels: Any = None, name: str = "random") -> Term:
    """An intercept for each cluster, or a slope on `by`, under a ridge penalty.

    An unseen cluster has effect 0. `levels` lists the clusters, or is their number if they are
    0, 1, 2 and so on; a traced `cluster` needs it.
    """
    slopes = () if by is None else (Numbers.read(f"by of {name}", by, scaled=False),)
    return Random((Labels.read(name, cluster, levels, closed=False), *slopes), name)
