"""The normal equations Z'WZ + 2S: building them, factoring them, and the part of their inverse
that rows and penalties can see."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.linalg import solve_triangular

from jqr.additive.design import IN_RANGE, Design, Penalty, Shape
from jqr.precision import matmul

HELD = 1e30  # The curvature that holds a coordinate still.


class Blocks(NamedTuple):
    """A symmetric matrix over the coordinates, without the entries between different groups."""

    core: Array
    cross: Array  # (groups, grouped, core)
    groups: Array  # (groups, grouped, grouped)

    def plus(self, other: "Blocks") -> "Blocks":
        return jax.tree.map(jnp.add, self, other)

    def diagonal(self) -> Array:
        return jnp.concatenate([self.core.diagonal(), self.groups.diagonal(0, 1, 2).ravel()])

    def with_diagonal(self, added: Array) -> "Blocks":
        head, tail = split(self, added)
        identity = jnp.eye(tail.shape[1], dtype=added.dtype)[None]
        return Blocks(
            self.core + jnp.diag(head), self.cross, self.groups + identity * tail[..., None]
        )

    def penalised(self, penalty: Penalty, lambdas: Array) -> "Blocks":
        """The matrix plus sum lambda_j K_j."""
        total = self.with_diagonal(matmul(lambdas, penalty.diagonals))
        links = lambdas[penalty.owner] * penalty.value
        return total._replace(core=total.core.at[penalty.row, penalty.column].add(links))

    def inner(self, other: "Blocks") -> Array:
        """The trace of the product."""
        core, cross, groups = ((a * b).sum() for a, b in zip(self, other, strict=True))
        return core + 2 * cross + groups

    def traces(self, penalty: Penalty) -> Array:
        """The trace of the product with each K_j."""
        links = penalty.value * self.core[penalty.row, penalty.column]
        return matmul(penalty.diagonals, self.diagonal()).at[penalty.owner].add(links)

    def times(self, theta: Array) -> Array:
        head, tail = split(self, theta)
        first = matmul(self.core, head) + matmul(tail.ravel(), _flat(self.cross))
        second = matmul(self.cross, head) + (self.groups * tail[:, None]).sum(2)
        return jnp.concatenate([first, second.ravel()])


def split(blocks: Blocks, theta: Array) -> tuple[Array, Array]:
    return theta[: len(blocks.core)], theta[len(blocks.core) :].reshape(blocks.cross.shape[:2])


def _flat(cross: Array) -> Array:
    return cross.reshape(cross.shape[0] * cross.shape[1], cross.shape[2])


def zeros(design: Design) -> Blocks:
    _, grouped, core, groups = design.shape
    shapes = (core, core), (groups, grouped, core), (groups, grouped, grouped)
    return Blocks(*(jnp.zeros(shape, design.value.dtype) for shape in shapes))


def _products(
    design: Design, weight: Array, pairs: np.ndarray, first: int, shape: tuple[int, int]
) -> Array:
    """For pairs of a row's entries, add their weighted product at their two columns.

    The first of each pair counts its columns from `first`. An entry paired with itself counts half.
    """

    @jax.checkpoint
    def add(total: Array, pair: Array) -> tuple[Array, None]:
        a, b = pair
        cell = (design.index[a] - first) * shape[1] + design.index[b]
        product = weight * design.value[a] * design.value[b]
        return total.at[cell].add(jnp.where(a == b, product / 2, product), **IN_RANGE), None

    total = jnp.zeros(shape[0] * shape[1], weight.dtype)
    if pairs.size:
        total = lax.scan(add, total, pairs.reshape(2, -1).T.astype(np.int32))[0]
    return total.reshape(shape)


def _with_dense(design: Design, weight: Array, columns: int) -> Array:
    """The products of every stored column with the dense ones."""
    heavy = design.dense * weight[None]

    @jax.checkpoint
    def add(total: Array, entry: tuple[Array, Array]) -> tuple[Array, None]:
        return total.at[entry[0]].add(entry[1][:, None] * by_row, **IN_RANGE), None

    by_row, own = heavy.T, matmul(heavy, design.dense.T)
    return lax.scan(
        add, jnp.pad(own, ((0, columns - len(own)), (0, 0))), (design.index, design.value)
    )[0]


def gram(design: Design, weight: Array) -> Blocks:
    """Z' diag(weight) Z, in time that does not grow with the number of columns."""
    entries, grouped, core, groups = design.shape
    transform, dense = design.transform, len(design.dense)
    stored, narrow = transform.shape
    size, tail = stored + core - narrow, groups * grouped
    edge = _with_dense(design, weight, size + tail)
    half = _products(design, weight, np.array(np.triu_indices(entries)), 0, (size, size))
    half = half.at[:, :dense].set(edge[:size].at[:dense].multiply(0.5))
    cross = _products(
        design, weight, np.mgrid[entries : entries + grouped, :entries], size, (tail, size)
    )
    cross = cross.at[:, :dense].set(edge[size:])
    own = jnp.zeros((groups, grouped, grouped), weight.dtype)
    if grouped:
        value = design.value[entries:].T
        products = (value * weight[:, None])[..., None] * value[:, None]
        own = own.at[(design.index[entries] - size) // grouped].add(products, **IN_RANGE)

    def turned(matrix: Array) -> Array:
        return jnp.hstack([matmul(matrix[:, :stored], transform), matrix[:, stored:]])

    full = half + half.T
    side = turned(matmul(transform.T, full[:stored]))
    matrix = jnp.vstack([side, jnp.hstack([side[:, narrow:].T, full[stored:, stored:]])])
    return Blocks(matrix, turned(cross).reshape(groups, grouped, core), own)


def quadratic(design: Design, matrix: Blocks) -> Array:
    """z_i' M z_i for each row. It is the transpose of `gram`, so that serves for both."""
    if not len(design.value):  # The transpose of a dense product is laid out badly for a CPU.
        inner = matmul(matmul(design.transform, matrix.core), design.transform.T)
        products = matmul(inner, design.dense) * design.dense
        return matmul(jnp.ones(len(inner), inner.dtype), products)
    weight = jnp.zeros(design.value.shape[1], design.value.dtype)
    return jax.grad(lambda weight: gram(design, weight).inner(matrix))(weight)


class Factor(NamedTuple):
    """A Cholesky factor, with the groups eliminated first."""

    lower: Array  # Of the core that the groups leave.
    cross: Array
    whiten: Array  # The inverse of each group's own factor.

    @staticmethod
    def of(matrix: Blocks) -> "Factor":
        whiten = _inverse_lower(_cholesky(matrix.groups))
        cross = _each(whiten, matrix.cross)
        return Factor(_cholesky(matrix.core - matmul(_flat(cross).T, _flat(cross))), cross, whiten)

    def forward(self, target: Array) -> Array:
        """L^-1 target, where the matrix is L L'. The columns of `target` are its right sides."""
        head, tail = self._split(target)
        tail = _flat(_each(self.whiten, tail))
        head = solve_triangular(self.lower, head - matmul(_flat(self.cross).T, tail), lower=True)
        return jnp.concatenate([head, tail])

    def backward(self, target: Array) -> Array:
        """L'^-1 target."""
        head, tail = self._split(target)
        head = solve_triangular(self.lower, head, lower=True, trans=1)
        tail = _each(self.whiten.swapaxes(1, 2), tail - matmul(self.cross, head[None]))
        return jnp.concatenate([head, _flat(tail)])

    def _split(self, target: Array) -> tuple[Array, Array]:
        head, tail = jnp.split(target, [len(self.lower)])
        return head, tail.reshape(*self.cross.shape[:2], target.shape[1])

    def solve(self, target: Array) -> Array:
        return self.backward(self.forward(target[:, None]))[:, 0]

    def inverse(self) -> Blocks:
        root = _inverse_lower(self.lower)
        core = matmul(root.T, root)
        reach = _each(self.whiten.swapaxes(1, 2), self.cross)
        cross = -matmul(reach, core[None])
        own = _each(self.whiten.swapaxes(1, 2), self.whiten)
        return Blocks(core, cross, own - (cross[:, :, None] * reach[:, None]).sum(3))

    def log_determinant(self) -> Array:
        return 2 * (
            jnp.log(self.lower.diagonal()).sum() - jnp.log(self.whiten.diagonal(0, 1, 2)).sum()
        )


def _each(small: Array, blocks: Array) -> Array:
    """The product for each group. These matrices are too small to repay a matrix multiplication."""
    return (small[..., None] * blocks[:, None]).sum(2)


def _cholesky(matrix: Array) -> Array:
    if matrix.shape[-1] <= 1:
        return jnp.sqrt(matrix)
    return lax.linalg.cholesky(matrix, symmetrize_input=False)


def _inverse_lower(lower: Array) -> Array:
    if lower.shape[-1] <= 1:
        return 1 / lower
    identity = jnp.broadcast_to(jnp.eye(lower.shape[-1], dtype=lower.dtype), lower.shape)
    return solve_triangular(lower, identity, lower=True)


@jax.custom_jvp
def log_determinant(matrix: Blocks) -> Array:
    return Factor.of(matrix).log_determinant()


@log_determinant.defjvp
def _log_determinant_jvp(primals: tuple[Blocks], tangents: tuple[Blocks]) -> tuple[Array, Array]:
    factor = Factor.of(*primals)
    return factor.log_determinant(), factor.inverse().inner(*tangents)


def aliased(matrix: Blocks, design: Design, penalty: Penalty) -> Array:
    """The unpenalised coordinates whose columns earlier ones already span, in a Gram matrix."""
    narrow, eps = design.transform.shape[1], jnp.finfo(matrix.core.dtype).eps
    free, diagonal = penalty.free[:narrow], matrix.core.diagonal()[:narrow]
    scale = jnp.where(free & (diagonal > 0), lax.rsqrt(diagonal), 0)
    correlation = matrix.core[:narrow, :narrow] * scale[:, None] * scale[None]
    pivots = _cholesky(correlation + eps**0.85 * jnp.eye(narrow, dtype=scale.dtype)).diagonal() ** 2
    return jnp.pad(free & ~(pivots > eps**0.65), (0, design.shape.size - narrow))


def hessian(matrix: Blocks, penalty: Penalty, lambdas: Array, dropped: Array) -> Blocks:
    """`matrix` + 2S, with the `dropped` coordinates held still.

    A ridge just above rounding keeps it positive definite. Every solver takes steps with it toward
    the root of exact equations, so the ridge changes no solution.
    """
    total = matrix.penalised(penalty, 2 * lambdas)
    diagonal = lax.stop_gradient(total.diagonal())
    ridge = jnp.where(diagonal > 0, jnp.finfo(diagonal.dtype).eps ** 0.8 * diagonal, 1)
    return total.with_diagonal(jnp.where(dropped, HELD, ridge))


def freedom(inverse: Blocks, matrix: Blocks) -> Array:
    """Each coordinate's degrees of freedom: the diagonal of `inverse` times the Gram `matrix`."""
    core, cross, groups = (a * b for a, b in zip(inverse, matrix, strict=True))
    return jnp.concatenate(
        [core.sum(1) + cross.sum((0, 1)), (cross.sum(2) + groups.sum(2)).ravel()]
    )


def outer(shape: Shape, columns: Array) -> Blocks:
    """The sum of the outer products of the columns."""
    head, tail = jnp.split(columns, [shape.core])
    tail = tail.reshape(shape.groups, shape.grouped, columns.shape[1])
    return Blocks(
        matmul(head, head.T), matmul(tail, head.T[None]), matmul(tail, tail.swapaxes(1, 2))
    )
