"""The block Cholesky factor of the normal equations: solves, selected inverse and determinant."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import solve_triangular

from jqr.core.arrays import matmul
from jqr.linalg.banded_cholesky import BandedCholesky
from jqr.linalg.blocks import BlockMatrix, hessian, stack_rows
from jqr.linalg.design import Design
from jqr.linalg.penalty import Penalty
from jqr.linalg.triangular import BlockDiagonalCholesky, cholesky, invert_lower

# Powers of eps. The ridge lets a singular correlation matrix be factorised. A column is aliased if
# its squared pivot, 1 - R^2 on the earlier columns, is under a threshold well above that ridge.
_RIDGE_POWER, _ALIASED_POWER = 0.85, 0.65


class CholeskyFactor(NamedTuple):
    """The factor L of a `BlockMatrix` L L', with the grouped coordinates eliminated first.

    Attributes:
        groups: The factor G of the grouped coordinates' own part.
        cross: G^-1 times the entries between the grouped coordinates and the core.
        core: The lower Cholesky factor of the core's Schur complement.
    """

    groups: BlockDiagonalCholesky | BandedCholesky
    cross: Array
    core: Array

    @staticmethod
    def of(matrix: BlockMatrix, banded: BandedCholesky | None = None) -> "CholeskyFactor":
        """Factorise a matrix. Its grouped part is block diagonal, unless `banded` is its factor."""
        groups = BlockDiagonalCholesky.of(matrix.groups) if banded is None else banded
        cross = groups.forward(stack_rows(matrix.cross))
        return CholeskyFactor(groups, cross, cholesky(matrix.core - matmul(cross.T, cross)))

    def forward(self, columns: Array) -> Array:
        """L^-1 columns. With a banded factor the result has extra rows, for its padding."""
        core, grouped = jnp.split(columns, [len(self.core)])
        grouped = self.groups.forward(grouped)
        core = solve_triangular(self.core, core - matmul(self.cross.T, grouped), lower=True)
        return jnp.concatenate([core, grouped])

    def backward(self, columns: Array) -> Array:
        """L'^-1 columns."""
        core, grouped = jnp.split(columns, [len(self.core)])
        core = solve_triangular(self.core, core, lower=True, trans=1)
        return jnp.concatenate([core, self.groups.backward(grouped - matmul(self.cross, core))])

    def solve(self, target: Array) -> Array:
        """(L L')^-1 target, for one vector."""
        return self.backward(self.forward(target[:, None]))[:, 0]

    def inverse(self) -> BlockMatrix:
        """(L L')^-1 without its entries between groups, which no row of the design involves."""
        root, groups = invert_lower(self.core), self.groups.inverse()
        core = matmul(root.T, root)
        regression = self.groups.backward(self.cross).reshape(*groups.shape[:2], len(core))
        cross = -matmul(regression, core[None])
        return BlockMatrix(core, cross, groups - (cross[:, :, None] * regression[:, None]).sum(3))


def factorise(
    gram: BlockMatrix, penalty: Penalty, lambdas: Array, aliased: Array
) -> CholeskyFactor:
    """The factor of the `hessian`. It is banded if the groups are the regions of a field."""
    matrix = hessian(gram, penalty, lambdas, aliased)
    if penalty.band is None or not gram.groups.size:
        return CholeskyFactor.of(matrix)
    return CholeskyFactor.of(matrix, BandedCholesky.of(matrix.groups.ravel(), penalty, 2 * lambdas))


def _log_determinant_of(factor: CholeskyFactor) -> Array:
    assert isinstance(factor.groups, BlockDiagonalCholesky)
    groups = jnp.log(factor.groups.inverse_blocks.diagonal(0, 1, 2)).sum()
    return 2 * (jnp.log(factor.core.diagonal()).sum() - groups)


@jax.custom_jvp
def log_determinant(matrix: BlockMatrix) -> Array:
    """log |M|, with the derivative tr(M^-1 dM)."""
    return _log_determinant_of(CholeskyFactor.of(matrix))


@log_determinant.defjvp
def _log_determinant_jvp(
    primals: tuple[BlockMatrix], tangents: tuple[BlockMatrix]
) -> tuple[Array, Array]:
    factor = CholeskyFactor.of(*primals)
    return _log_determinant_of(factor), factor.inverse().inner(*tangents)


def find_aliased(gram: BlockMatrix, design: Design, penalty: Penalty, held: Array) -> Array:
    """Whether each coordinate is `held`, or is unpenalised and spanned by earlier free ones."""
    narrow, eps = design.transform.shape[1], jnp.finfo(gram.core.dtype).eps
    unpenalised, diagonal = (penalty.unpenalised & ~held)[:narrow], gram.core.diagonal()[:narrow]
    scale = jnp.where(unpenalised & (diagonal > 0), lax.rsqrt(diagonal), 0)
    correlation = gram.core[:narrow, :narrow] * scale[:, None] * scale[None]
    ridge = eps**_RIDGE_POWER * jnp.eye(narrow, dtype=scale.dtype)
    independent = cholesky(correlation + ridge).diagonal() ** 2 > eps**_ALIASED_POWER
    return held | jnp.pad(unpenalised & ~independent, (0, design.shape.size - narrow))
