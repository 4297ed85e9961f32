"""The normal equations Z'WZ + 2S: building them, factoring them, and the part of their inverse
that rows and penalties can see."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import solve_triangular

from jqr.additive.design import Design, Penalty, Shape
from jqr.precision import matmul, on_cpu


HELD = 1e30  # The curvature that holds a coordinate still.


class Blocks(NamedTuple):
    """A symmetric matrix over the coordinates, without the entries between different groups."""

    core: Array
    cross: Array  # (groups, grouped, core)
    groups: Array  # (groups, grouped, grouped)

    def plus(self, other: "Blocks", times: Array | float = 1.0) -> "Blocks":
        return jax.tree.map(lambda a, b: a + times * b, self, other)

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


def zeros(design: Design, size: int | None = None) -> Blocks:
    _, _, grouped, core, groups = design.shape
    core = core if size is None else size
    shapes = (core, core), (groups, grouped, core), (groups, grouped, grouped)
    return Blocks(*(jnp.zeros(shape, design.value.dtype) for shape in shapes))


def _chunk(design: Design) -> int:
    """Rows at a time. A CPU wants them in its cache, and a GPU wants many."""
    return min(design.value.shape[1], 512 if on_cpu() else 2**16)


class _Chunk(NamedTuple):
    """A few rows, with the narrow columns written out. The others count from their own run."""

    narrow: Array
    wide_index: Array
    wide: Array
    group: Array
    grouped: Array

    @staticmethod
    def of(design: Design) -> "_Chunk":
        banded, wide, grouped, core, _ = design.shape
        stored, narrow = design.transform.shape
        index, value = (
            jnp.split(v.T, [banded, banded + wide], 1) for v in (design.index, design.value)
        )
        row = jnp.arange(len(value[0]), dtype=jnp.int32)[:, None]
        full = jnp.pad(design.dense.T, ((0, 0), (0, stored - len(design.dense))))
        full = full.at[row, index[0]].add(value[0], mode="promise_in_bounds")
        group = (index[2][:, 0] - (stored + core - narrow)) // grouped if grouped else 0 * row[:, 0]
        return _Chunk(full, index[1] - stored, value[1], group, value[2])


class _Sums(NamedTuple):
    """The blocks of a matrix over the stored columns: narrow, wide and grouped."""

    nn: Array
    wn: Array
    ww: Array
    gn: Array
    gw: Array  # (groups, wide, grouped)
    gg: Array

    @staticmethod
    def zeros(design: Design) -> "_Sums":
        _, _, grouped, core, groups = design.shape
        stored, wide = len(design.transform), core - design.transform.shape[1]
        shapes = [(stored, stored), (wide, stored), (wide, wide), (groups, grouped, stored)]
        shapes += [(groups, wide, grouped), (groups, grouped, grouped)]
        return _Sums(*(jnp.zeros(shape, design.value.dtype) for shape in shapes))

    def add(self, design: Design, weight: Array) -> "_Sums":
        narrow, index, wide, group, grouped = _Chunk.of(design)
        heavy, wide_heavy = narrow * weight[:, None], wide * weight[:, None]
        return _Sums(
            self.nn + matmul(heavy.T, narrow),
            self.wn.at[index].add(wide[..., None] * heavy[:, None]),
            self.ww.at[index[..., None], index[:, None]].add(wide_heavy[..., None] * wide[:, None]),
            self.gn.at[group].add(grouped[..., None] * heavy[:, None]),
            self.gw.at[group[:, None], index].add(wide_heavy[..., None] * grouped[:, None]),
            self.gg.at[group].add((grouped * weight[:, None])[..., None] * grouped[:, None]),
        )

    def blocks(self, transform: Array) -> Blocks:
        nn, wn = matmul(transform.T, matmul(self.nn, transform)), matmul(self.wn, transform)
        cross = jnp.concatenate([matmul(self.gn, transform[None]), self.gw.swapaxes(1, 2)], 2)
        return Blocks(jnp.block([[nn, wn.T], [wn, self.ww]]), cross, self.gg)


def gram(design: Design, weight: Array, *, sparse: bool = False) -> Blocks:
    """Z' diag(weight) Z. `sparse` skips the rows of weight 0, and has no reverse derivative."""
    rows, size = len(weight), _chunk(design)
    count, order = rows, jnp.arange(rows, dtype=jnp.int32)
    if sparse:
        place = jnp.cumsum(weight != 0, dtype=jnp.int32)
        count, order = place[-1], order.at[jnp.where(weight != 0, place - 1, rows)].set(order)

    @jax.checkpoint
    def add(step: Array, sums: _Sums) -> _Sums:
        place = step * size + jnp.arange(size, dtype=jnp.int32)
        which = order.at[place].get(mode="clip")
        return sums.add(design.rows(which), jnp.where(place < count, weight[which], 0))

    return lax.fori_loop(0, -(-count // size), add, _Sums.zeros(design)).blocks(design.transform)


def quadratic(design: Design, matrix: Blocks) -> Array:
    """z_i' M z_i for each row. It is the transpose of `gram`, so that serves for both."""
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
