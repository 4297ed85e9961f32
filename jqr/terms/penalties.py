"""Eigendecompositions of penalty matrices that do not depend on the linear algebra library.

An eigenvector is determined only up to its sign, and those of a repeated eigenvalue only up to a
rotation. Libraries differ in both, and the choice would reach Gibbs draws and cross-validation
folds, so it is fixed here.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from jqr.core.dispatch import FloatArray

# An eigenvector's sign is that of its first entry above this share of the largest. The largest
# itself would not do, since in an antisymmetric vector two of opposite signs tie for it. The share
# is irrational so that no entry of a structured vector lies on it.
_LEADING_SHARE = 1 / np.e


class Spectrum(NamedTuple):
    """K = vectors diag(values) vectors', with the values ascending and the vectors in columns."""

    values: np.ndarray
    vectors: FloatArray


def _with_fixed_signs(vectors: np.ndarray) -> np.ndarray:
    leading = (abs(vectors) > _LEADING_SHARE * abs(vectors).max(0)).argmax(0)
    return vectors * np.sign(vectors[leading, np.arange(vectors.shape[1])])


@lru_cache(32)
def difference_spectrum(size: int, order: int) -> Spectrum:
    """Of D'D, where D takes differences of this order between `size` coefficients.

    The null space comes first, as orthonormal polynomials of rising degree with positive leading
    coefficients. The other eigenvalues are distinct. They come from the SVD of D, which keeps
    twice as many digits of the small ones as an eigendecomposition would.
    """
    differences = np.diff(np.eye(size), order, axis=0)
    _, roots, vectors = np.linalg.svd(differences, full_matrices=False)
    powers, triangle = np.linalg.qr(np.vander(np.linspace(-1, 1, size), order, increasing=True))
    polynomials = powers * np.copysign(1, triangle.diagonal())
    values = np.concatenate([np.zeros(order), roots[::-1] ** 2])
    return Spectrum(values, np.hstack([polynomials, _with_fixed_signs(vectors[::-1].T)]))


@lru_cache(32)
def cyclic_spectrum(size: int, order: int) -> Spectrum:
    """Of D'D, where the differences wrap around.

    That matrix is circulant, so its eigenvectors are the Fourier basis: the constant, and then a
    cosine and a sine at each frequency f, with eigenvalue (2 sin(pi f / size))^(2 order).
    """
    column = np.arange(size)
    frequency = (column + 1) // 2
    angle = 2 * np.pi * (np.outer(column, frequency) % size) / size
    vectors = np.where((column % 2 == 0) & (column > 0), np.sin(angle), np.cos(angle))
    values = (2 * np.sin(np.pi * frequency / size)) ** (2 * order)
    return Spectrum(values, vectors / np.linalg.norm(vectors, axis=0))


def symmetric_spectrum(penalty: np.ndarray, tolerance: float) -> Spectrum:
    """Of any symmetric matrix. An eigenvalue below `tolerance` times the largest becomes 0.

    Where an eigenvalue is repeated, its vectors are chosen to diagonalise a fixed diagonal matrix
    within their span, so that a ridge penalty keeps the coefficients as they are.
    """
    values, vectors = np.linalg.eigh(penalty)
    values = np.where(abs(values) > tolerance * abs(values).max(), values, 0)
    rounding = len(values) * np.finfo(np.float64).eps * abs(values).max()
    tie_breaker = np.sqrt(np.arange(1, len(values) + 1))[:, None]
    spaces = np.split(vectors, np.flatnonzero(np.diff(values) > rounding) + 1, axis=1)
    rotated = [space @ np.linalg.eigh(space.T @ (tie_breaker * space))[1] for space in spaces]
    return Spectrum(values, _with_fixed_signs(np.hstack(rotated)))
