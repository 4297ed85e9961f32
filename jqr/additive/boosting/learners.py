"""Boosting's learners: penalised least-squares fits of one term each, of equal flexibility.

Every learner also fits a constant. Its degrees of freedom are tr(2H - H'H) for its hat matrix H,
which is what a learner gains by chance, so equal values make the competition fair.
"""

from collections import defaultdict
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jqr.additive.assembly import DENSE, GROUPED, Structure
from jqr.core.arrays import anywhere, matmul
from jqr.core.dispatch import FloatArray, compiled
from jqr.linalg.blocks import Blocks
from jqr.linalg.design import Problem
from jqr.linalg.gram import gram
from jqr.linalg.triangular import invert_lower


class Plan(NamedTuple):
    """The learners in batches of one size. Their numbers run through the batches in order."""

    batches: tuple[np.ndarray, ...]  # Each is (learners, coordinates).
    diagonal: tuple[np.ndarray, ...]  # Likewise, for learners of grouped effects.
    term: np.ndarray
    columns: np.ndarray  # The start and stop of the term's dense columns in the design,
    entries: np.ndarray  # and of its indexed entries.


def plan(structure: Structure, split: bool) -> tuple[Plan, list[str]]:
    """The learners and their names. `split` parts each term's free coordinates from the rest."""
    batches = defaultdict(list)
    for at, (term, place) in enumerate(zip(structure.terms, structure.places, strict=True)):
        own = np.array(place.free, np.int32)
        free = np.isin(own, structure.free)
        parts = {term.name: own}
        if split and free.any() and not free.all():
            parts = {f"{term.name}, linear": own[free], f"{term.name}, nonlinear": own[~free]}
        for name, coordinates in parts.items():
            if len(coordinates):
                batches[place.kind == GROUPED, len(coordinates)].append((coordinates, at, name))
    if not batches:
        raise ValueError("Boosting needs at least one term that varies.")
    keys = sorted(batches)
    _, terms, names = zip(*(learner for key in keys for learner in batches[key]), strict=True)
    dense, diagonal = (
        tuple(np.stack([one[0] for one in batches[key]]) for key in keys if key[0] == grouped)
        for grouped in (False, True)
    )
    places = [structure.places[at] for at in terms]
    spans = [(own.stored if own.kind == DENSE else range(0), own.entries) for own in places]
    ends = np.array([[(span.start, span.stop) for span in pair] for pair in spans], np.int32)
    return Plan(dense, diagonal, np.array(terms, np.int32), ends[:, 0], ends[:, 1]), list(names)


class Batch(NamedTuple):
    """Learners in a basis where the centred Gram matrix is diag(data), and the penalty the rest."""

    coordinates: FloatArray
    basis: Array  # (learners, coordinates, directions), or only its diagonal.
    data: Array
    unit: Array  # The penalty as it is here, over the term's own.
    gain: FloatArray = None  # 1 / (data + lambda (1 - data)), once lambda is set.

    def project(self, score: Array) -> Array:
        own = score[self.coordinates]
        return self.basis * own if self.basis.ndim == 2 else matmul(own[:, None], self.basis)[:, 0]

    def expand(self, along: Array) -> Array:
        if self.basis.ndim == 2:
            return self.basis * along
        return matmul(self.basis, along[..., None])[..., 0]

    def tuned(self, df: Array, given: Array) -> tuple["Batch", Array]:
        """With `df` degrees of freedom beside the constant, and the lambdas that give them.

        A learner keeps one more than its unpenalised part has, or it could never bend. A
        lambda that is `given`, and not NaN, overrules all that.
        """
        free = (self.data == 1).sum(1, dtype=df.dtype)
        goal = jnp.where(df < free + 0.5, free + 1, df)

        def gain(logs: Array) -> Array:
            return 1 / (self.data + jnp.exp(logs)[:, None] * (1 - self.data))

        def halve(_: Array, ends: tuple[Array, Array]) -> tuple[Array, Array]:
            middle = (ends[0] + ends[1]) / 2
            hat = self.data * gain(middle)
            loose = (hat * (2 - hat)).sum(1) > goal
            return jnp.where(loose, middle, ends[0]), jnp.where(loose, ends[1], middle)

        reach = jnp.full_like(self.unit, -jnp.log(jnp.finfo(self.unit.dtype).eps))
        logs = lax.fori_loop(0, 60, halve, (-reach, reach))[0]
        logs = jnp.where(jnp.isnan(given), logs, jnp.log(given / self.unit))
        tuned = self._replace(gain=jnp.where(self.data > 0, gain(logs), 0))
        return tuned, jnp.exp(logs) * self.unit


def _diagonalise(data: Array, penalty: Array) -> tuple[Array, Array, Array]:
    eps, identity = jnp.finfo(data.dtype).eps, jnp.eye(len(data), dtype=data.dtype)
    penalty = jnp.where(penalty.any(), penalty, identity * data)  # A factor gets a ridge.
    unit = jnp.nan_to_num(data.trace() / penalty.trace(), nan=1.0)
    total = data + unit * penalty
    total += identity * jnp.where(total > 0, 8 * eps * total, 1)
    root = invert_lower(jnp.linalg.cholesky(total))
    shares, vectors = jnp.linalg.eigh(matmul(matmul(root, data), root.T))
    shares = jnp.where(shares < 64 * eps, 0, jnp.where(shares > 1 - 64 * eps, 1, shares))
    return matmul(root.T, vectors), shares, unit


class Learners(NamedTuple):
    batches: list[Batch]
    mean: Array  # The mean row of the design.


@compiled
def build(problem: Problem, plan: Plan) -> Learners:
    design, penalty, _, weight = problem
    matrix, mean = gram(design, weight), design.collect(weight) / weight.sum()
    head = mean[: design.shape.core]
    centred = matrix.core - weight.sum() * head[:, None] * head[None]
    ones = jnp.ones_like(penalty.diagonals[:, 0])
    rough = Blocks.zeros(design.shape, weight).penalised(penalty, ones).core
    batches = []
    for own in plan.batches:
        pairs = own[:, :, None], own[:, None]
        batches.append(Batch(own, *jax.vmap(_diagonalise)(centred[pairs], rough[pairs])))
    for own in plan.diagonal:
        data = matrix.diagonal()[own]
        unit = data.mean(1) + jnp.finfo(data.dtype).tiny
        total = data + unit[:, None]
        batches.append(Batch(own, lax.rsqrt(total), data / total, unit))
    return Learners(batches, mean)


def best(learners: Learners, score: Array) -> tuple[Array, Array]:
    """The learner that fits best, and its coefficients, from Z' times the weighted gradient."""
    centred = score - learners.mean * score[0]
    alongs = [batch.project(centred) for batch in learners.batches]
    falls = [
        (along**2 * batch.gain * (2 - batch.data * batch.gain)).sum(1)
        for along, batch in zip(alongs, learners.batches, strict=True)
    ]
    winner = jnp.concatenate(falls).argmax().astype(jnp.int32)
    step, first = jnp.zeros_like(score), 0
    for along, batch in zip(alongs, learners.batches, strict=True):
        won = (first + jnp.arange(len(along), dtype=jnp.int32) == winner)[:, None]
        own = jnp.where(won, along * batch.gain, 0)
        own = lax.cond(anywhere(won.any()), batch.expand, lambda zeros: zeros, own)
        step = step.at[batch.coordinates].set(own)
        first += len(along)
    return winner, step
