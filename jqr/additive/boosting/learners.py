"""The base learners: penalised least-squares fits of one term each, of equal flexibility.

Every learner also fits a constant. Its degrees of freedom are tr(2H - H'H) for its hat matrix H,
which is what it gains by chance, so equal values make the selection unbiased. See Hofner, Hothorn,
Kneib and Schmid (2011), A framework for unbiased model selection based on boosting.
"""

from collections import defaultdict
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jqr.additive.assembly import Storage, Structure
from jqr.additive.problem import Problem
from jqr.core.arrays import anywhere, matmul
from jqr.core.dispatch import IntArray, compiled
from jqr.linalg.blocks import BlockMatrix
from jqr.linalg.gram import gram
from jqr.linalg.triangular import invert_lower

_BISECTIONS = 60  # They narrow log lambda from all that eps allows down to its rounding.
_ROUNDING = 64  # An eigenvalue within this many eps of 0 or 1 is taken to be exactly that.


class LearnerLayout(NamedTuple):
    """Where the learners lie. They are numbered through the batches in order, dense ones first.

    Attributes:
        dense_batches: Each is (learners, size): the coordinates of the learners of one size.
        diagonal_batches: The same for grouped effects, whose Gram matrices are diagonal.
        term: (learners,). The number of each one's term.
        columns: (learners, 2). The start and stop of its term's dense columns in the design.
        entries: (learners, 2). The start and stop of its term's indexed entries.
    """

    dense_batches: tuple[np.ndarray, ...]
    diagonal_batches: tuple[np.ndarray, ...]
    term: np.ndarray
    columns: np.ndarray
    entries: np.ndarray


class _Learner(NamedTuple):
    name: str
    term: int
    coordinates: np.ndarray


def lay_out(structure: Structure, split: bool) -> tuple[LearnerLayout, list[str]]:
    """The learners and their names. With `split`, a term's unpenalised part is a learner too."""
    dense: dict[int, list[_Learner]] = defaultdict(list)
    diagonal: dict[int, list[_Learner]] = defaultdict(list)
    for number, (term, place) in enumerate(zip(structure.terms, structure.places, strict=True)):
        own = np.array(place.coordinates, np.int32)
        linear = np.isin(own, structure.unpenalised)
        parts = {term.name: own}
        if split and linear.any() and not linear.all():
            parts = {f"{term.name}, linear": own[linear], f"{term.name}, nonlinear": own[~linear]}
        by_size = diagonal if place.storage == Storage.GROUPED else dense
        for name, coordinates in parts.items():
            if len(coordinates):
                by_size[len(coordinates)].append(_Learner(name, number, coordinates))
    if not dense and not diagonal:
        raise ValueError("Boosting needs at least one term that varies.")
    batches = [by_size[size] for by_size in (dense, diagonal) for size in sorted(by_size)]
    stacks = tuple(np.stack([learner.coordinates for learner in batch]) for batch in batches)
    learners = [learner for batch in batches for learner in batch]
    places = [structure.places[learner.term] for learner in learners]

    def ends(ranges: list[range]) -> np.ndarray:
        return np.array([(one.start, one.stop) for one in ranges], np.int32)

    layout = LearnerLayout(
        dense_batches=stacks[: len(dense)],
        diagonal_batches=stacks[len(dense) :],
        term=np.array([learner.term for learner in learners], np.int32),
        columns=ends([one.columns if one.storage == Storage.DENSE else range(0) for one in places]),
        entries=ends([one.entries for one in places]),
    )
    return layout, [learner.name for learner in learners]


class LearnerBatch(NamedTuple):
    """Learners of one size, each in its Demmler-Reinsch basis.

    In that basis the centred Gram matrix is diag(d), and the penalty is diag(1 - d).

    Attributes:
        coordinates: (learners, size).
        basis: (learners, size, size), or only the diagonals, for grouped effects.
        eigenvalues: (learners, size). The d, from 0 to 1.
        lambda_unit: (learners,). The multiple of the term's own penalty that diag(1 - d) is.
        inverse: (learners, size). 1 / (d + lambda (1 - d)), or 0 until lambda is set.
    """

    coordinates: IntArray
    basis: Array
    eigenvalues: Array
    lambda_unit: Array
    inverse: Array

    @property
    def hat_eigenvalues(self) -> Array:
        return self.eigenvalues * self.inverse

    def project(self, score: Array) -> Array:
        """The score of all coordinates, in each learner's basis."""
        own = score[self.coordinates]
        return self.basis * own if self.basis.ndim == 2 else matmul(own[:, None], self.basis)[:, 0]

    def expand(self, coefficients: Array) -> Array:
        """Each learner's coordinates, from coefficients in its basis."""
        if self.basis.ndim == 2:
            return self.basis * coefficients
        return matmul(self.basis, coefficients[..., None])[..., 0]

    def with_df(self, df: Array, given: Array) -> tuple["LearnerBatch", Array]:
        """The learners with `df` degrees of freedom beside the constant, and their lambdas.

        A learner keeps at least one more than its unpenalised part has, or it could never bend. A
        lambda that is `given`, and not NaN, takes the place of all that.
        """
        d = self.eigenvalues
        unpenalised = (d == 1).sum(1, dtype=df.dtype)
        goal = jnp.where(df < unpenalised + 0.5, unpenalised + 1, df)

        def inverse(log_lambda: Array) -> Array:
            return 1 / (d + jnp.exp(log_lambda)[:, None] * (1 - d))

        def bisect(_: Array, ends: tuple[Array, Array]) -> tuple[Array, Array]:
            low, high = ends
            middle = (low + high) / 2
            hat = d * inverse(middle)
            too_flexible = (hat * (2 - hat)).sum(1) > goal
            return jnp.where(too_flexible, middle, low), jnp.where(too_flexible, high, middle)

        limit = jnp.full_like(self.lambda_unit, -jnp.log(jnp.finfo(d.dtype).eps))
        log_lambda, _ = lax.fori_loop(0, _BISECTIONS, bisect, (-limit, limit))
        log_lambda = jnp.where(jnp.isnan(given), log_lambda, jnp.log(given / self.lambda_unit))
        batch = self._replace(inverse=jnp.where(d > 0, inverse(log_lambda), 0))
        return batch, jnp.exp(log_lambda) * self.lambda_unit


def _demmler_reinsch(gram: Array, penalty: Array) -> tuple[Array, Array, Array]:
    """The `basis`, `eigenvalues` and `lambda_unit` of one learner.

    A learner's fit depends on the basis only through sums over all the vectors of one eigenvalue,
    so the signs and rotations that the eigensolver chooses do not matter.
    """
    eps, identity = jnp.finfo(gram.dtype).eps, jnp.eye(len(gram), dtype=gram.dtype)
    penalty = jnp.where(penalty.any(), penalty, identity * gram)  # With no penalty, use a ridge.
    unit = jnp.nan_to_num(gram.trace() / penalty.trace(), nan=1.0)
    total = gram + unit * penalty
    total += identity * jnp.where(total > 0, 8 * eps * total, 1)
    root = invert_lower(jnp.linalg.cholesky(total))
    d, vectors = jnp.linalg.eigh(matmul(matmul(root, gram), root.T))
    d = jnp.where(d < _ROUNDING * eps, 0, jnp.where(d > 1 - _ROUNDING * eps, 1, d))
    return matmul(root.T, vectors), d, unit


class Learners(NamedTuple):
    batches: list[LearnerBatch]
    mean_row: Array  # Of the design.
    total_weight: Array


@compiled
def build(problem: Problem, layout: LearnerLayout) -> Learners:
    """Diagonalise every learner. The result depends on the design and weights, and not on y."""
    design, penalty, weight = problem.design, problem.penalty, jnp.asarray(problem.weight)
    matrix, mean_row = gram(design, weight), design.transpose_times(weight) / weight.sum()
    core_mean = mean_row[: design.shape.core]
    centred = matrix.core - weight.sum() * core_mean[:, None] * core_mean[None]
    ones = jnp.ones_like(penalty.diagonals[:, 0])
    penalties = BlockMatrix.zeros(design.shape, weight).plus_penalty(penalty, ones).core
    batches = []
    for own in layout.dense_batches:
        block = own[:, :, None], own[:, None]
        basis, d, unit = jax.vmap(_demmler_reinsch)(centred[block], penalties[block])
        batches.append(LearnerBatch(own, basis, d, unit, jnp.zeros_like(d)))
    for own in layout.diagonal_batches:
        diagonal = matrix.diagonal()[own]
        unit = diagonal.mean(1) + jnp.finfo(diagonal.dtype).tiny
        total = diagonal + unit[:, None]
        d = diagonal / total
        batches.append(LearnerBatch(own, lax.rsqrt(total), d, unit, jnp.zeros_like(d)))
    return Learners(batches, mean_row, weight.sum())


def best_fit(learners: Learners, score: Array) -> tuple[Array, Array]:
    """The learner that most reduces the sum of squares of a gradient u, from `score` = Z'Wu.

    Returns:
        Its number, and its fit as a vector of all coordinates, without the constant.
    """
    centred = score - learners.mean_row * score[0]
    projections = [batch.project(centred) for batch in learners.batches]
    reductions = [
        (projection**2 * batch.inverse * (2 - batch.hat_eigenvalues)).sum(1)
        for projection, batch in zip(projections, learners.batches, strict=True)
    ]
    best = jnp.concatenate(reductions).argmax().astype(jnp.int32)
    fit, first = jnp.zeros_like(score), 0
    for projection, batch in zip(projections, learners.batches, strict=True):
        is_best = (first + jnp.arange(len(projection), dtype=jnp.int32) == best)[:, None]
        own = jnp.where(is_best, projection * batch.inverse, 0)
        own = lax.cond(anywhere(is_best.any()), batch.expand, lambda zeros: zeros, own)
        fit = fit.at[batch.coordinates].set(own)
        first += len(projection)
    return best, fit
