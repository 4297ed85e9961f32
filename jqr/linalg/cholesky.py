"""Solving the normal equations, and the part of their inverse that the rows can see."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import solve_triangular

from jqr.core.arrays import matmul
from jqr.linalg.banded_cholesky import Chain
from jqr.linalg.blocks import Blocks, flat, hessian
from jqr.linalg.design import Design, Penalty
from jqr.linalg.triangular import Apart, cholesky, invert_lower


class Factor(NamedTuple):
    """The factor L of L L', with the grouped coordinates eliminated first."""

    groups: Apart | Chain
    cross: Array
    lower: Array  # Of the core that the groups leave.

    @staticmethod
    def of(matrix: Blocks, groups: Chain | None = None) -> "Factor":
        """The `groups` have no entries between them, unless their factor is given."""
        own = Apart.of(matrix.groups) if groups is None else groups
        cross = own.forward(flat(matrix.cross))
        return Factor(own, cross, cholesky(matrix.core - matmul(cross.T, cross)))

    def forward(self, columns: Array) -> Array:
        """L^-1 columns. A chain adds rows to spare."""
        head, tail = jnp.split(columns, [len(self.lower)])
        tail = self.groups.forward(tail)
        head = solve_triangular(self.lower, head - matmul(self.cross.T, tail), lower=True)
        return jnp.concatenate([head, tail])

    def backward(self, columns: Array) -> Array:
        """L'^-1 columns."""
        head, tail = jnp.split(columns, [len(self.lower)])
        head = solve_triangular(self.lower, head, lower=True, trans=1)
        return jnp.concatenate([head, self.groups.backward(tail - matmul(self.cross, head))])

    def solve(self, target: Array) -> Array:
        return self.backward(self.forward(target[:, None]))[:, 0]

    def inverse(self) -> Blocks:
        root, own = invert_lower(self.lower), self.groups.inverse()
        core = matmul(root.T, root)
        reach = self.groups.backward(self.cross).reshape(*own.shape[:2], len(core))
        cross = -matmul(reach, core[None])
        return Blocks(core, cross, own - (cross[:, :, None] * reach[:, None]).sum(3))


def factorise(gram: Blocks, penalty: Penalty, lambdas: Array, dropped: Array) -> Factor:
    """The factor of the `hessian`."""
    matrix = hessian(gram, penalty, lambdas, dropped)
    if penalty.band is None or not gram.groups.size:
        return Factor.of(matrix)
    return Factor.of(matrix, Chain.of(matrix.groups.ravel(), penalty, 2 * lambdas))


def _log_determinant_of(factor: Factor) -> Array:
    assert isinstance(factor.groups, Apart)
    groups = jnp.log(factor.groups.whiten.diagonal(0, 1, 2)).sum()
    return 2 * (jnp.log(factor.lower.diagonal()).sum() - groups)


@jax.custom_jvp
def log_determinant(matrix: Blocks) -> Array:
    return _log_determinant_of(Factor.of(matrix))


@log_determinant.defjvp
def _log_determinant_jvp(primals: tuple[Blocks], tangents: tuple[Blocks]) -> tuple[Array, Array]:
    factor = Factor.of(*primals)
    return _log_determinant_of(factor), factor.inverse().inner(*tangents)


def aliased(gram: Blocks, design: Design, penalty: Penalty) -> Array:
    """The unpenalised coordinates whose columns earlier ones already span."""
    narrow, eps = design.transform.shape[1], jnp.finfo(gram.core.dtype).eps
    free, diagonal = penalty.free[:narrow], gram.core.diagonal()[:narrow]
    scale = jnp.where(free & (diagonal > 0), lax.rsqrt(diagonal), 0)
    correlation = gram.core[:narrow, :narrow] * scale[:, None] * scale[None]
    pivots = cholesky(correlation + eps**0.85 * jnp.eye(narrow, dtype=scale.dtype)).diagonal() ** 2
    return jnp.pad(free & ~(pivots > eps**0.65), (0, design.shape.size - narrow))
