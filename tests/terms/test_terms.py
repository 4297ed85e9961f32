import numpy as np
import pytest
from models import bsplines, roughness, table
from scipy import linalg, sparse
from scipy.interpolate import BSpline

import jqr
from jqr import terms
from jqr.terms import penalties

DATA = table()
X, U, Y = DATA["x"], DATA["u"], DATA["y"]
GROUP = np.array(["a", "b"])[DATA["cluster"] % 2]
CYCLE = np.eye(8) - 2 * np.roll(np.eye(8), 1, 1) + np.roll(np.eye(8), 2, 1)
WRAPPED = (
    BSpline.design_matrix((X - X.min()) % 0.7 / 0.7 * 8, np.arange(-3.0, 12), 3)
    @ np.eye(8)[np.arange(11) % 8]
)
KNOTS = np.array([-0.3, -0.1, 0, 0.1, 0.5, 0.6, 1, 1.2, 1.3])
B5, U5 = bsplines(X, 5), bsplines(U, 4)
ISLANDS = linalg.block_diag([[1.25, -0.75], [-0.75, 1.25]], 1, [[1.25, -0.75], [-0.75, 1.25]])
CASES = {
    "steps": (terms.pspline(X, k=5, degree=1, order=1), X, bsplines(X, 5, 1), roughness(5, 1)),
    "knots": (
        terms.pspline(X, knots=KNOTS, degree=2, order=3),
        X,
        BSpline.design_matrix(X, KNOTS, 2).toarray(),
        roughness(6, 3),
    ),
    "cyclic": (terms.pspline(X, k=8, cyclic=0.7), X + 7, WRAPPED, CYCLE.T @ CYCLE),
    "varying": (terms.pspline(X, k=5, by=U), (X, U), B5 * U[:, None], roughness(5)),
    "by level": (
        terms.pspline(X, k=5, by=GROUP),
        (X, GROUP),
        np.hstack([B5 * (level == GROUP)[:, None] for level in "ab"]),
        np.kron(np.eye(2), roughness(5)),
    ),
    "tensor": (
        terms.tensor(X, U, k=(5, 4)),
        (X, U),
        np.einsum("ij,ik->ijk", B5, U5).reshape(300, -1),
        np.kron(roughness(5), np.eye(4)) + np.kron(np.eye(5), roughness(4)),
    ),
    "custom": (terms.custom(sparse.csr_array(B5), roughness(5)), B5, B5, roughness(5)),
    "islands": (
        terms.mrf(DATA["region"] % 4, {0: [1], 2: [], 3: [4]}),
        DATA["region"] % 4,
        np.eye(5)[DATA["region"] % 4],
        ISLANDS,
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_a_term_has_its_design_and_penalty(name):
    term, new, design, penalty = CASES[name]
    design, penalty = np.c_[np.ones(300), design], linalg.block_diag(0, penalty)
    expected = design @ np.linalg.lstsq(design.T @ design + 0.6 * penalty, design.T @ Y, 1e-12)[0]
    fit = jqr.additive_expectile([term], Y, 0.5, lambdas=0.3)
    for found in fit.fitted, fit.predict([new]), design @ fit.coefficients:
        np.testing.assert_allclose(found, expected, atol=1e-8)


def assert_decomposes(spectrum, penalty):
    values, vectors = spectrum
    assert (np.diff(values) >= 0).all()
    np.testing.assert_allclose(vectors.T @ vectors, np.eye(len(values)), atol=1e-10)
    np.testing.assert_allclose(vectors * values @ vectors.T, penalty, atol=1e-10)


@pytest.mark.parametrize("size", [4, 7, 8, 24])
@pytest.mark.parametrize("order", [1, 2, 3])
def test_a_spline_basis_owes_nothing_to_the_library(size, order, monkeypatch):
    steps = np.linalg.matrix_power(np.eye(size) - np.roll(np.eye(size), 1, 1), order)
    assert_decomposes(penalties.cyclic_spectrum(size, order), steps.T @ steps)
    expected = penalties.difference_spectrum(size, order)
    assert_decomposes(expected, roughness(size, order))

    def other_svd(matrix, full_matrices):
        left, roots, right = linalg.svd(matrix, full_matrices, lapack_driver="gesvd")
        signs = (-1.0) ** (np.arange(len(roots)) // 2)
        return left * signs, roots, signs[:, None] * right

    monkeypatch.setattr(np.linalg, "svd", other_svd)
    monkeypatch.setattr(np.linalg, "qr", lambda a: [-m for m in linalg.qr(a, mode="economic")])
    found = penalties.difference_spectrum.__wrapped__(size, order)
    np.testing.assert_allclose(found.vectors, expected.vectors, atol=1e-10)


@pytest.mark.parametrize("penalty", [np.eye(8), CYCLE.T @ CYCLE, roughness(8)])
def test_a_custom_basis_owes_nothing_to_the_library(penalty, monkeypatch):
    expected, eigh = penalties.symmetric_spectrum(penalty, 1e-14), np.linalg.eigh
    assert_decomposes(expected, penalty)

    def other_eigh(matrix):
        rotation = np.linalg.qr(np.random.default_rng(0).normal(size=matrix.shape))[0]
        values, vectors = eigh(rotation.T @ matrix @ rotation)
        return values, rotation @ vectors

    monkeypatch.setattr(np.linalg, "eigh", other_eigh)
    found = penalties.symmetric_spectrum(penalty, 1e-14)
    np.testing.assert_allclose(found.vectors, expected.vectors, atol=1e-10)


class Quadratic(jqr.Term):
    def rows(self):
        return terms.Rows(None, self.numbers[0].filled()[:, None] ** np.array([[1, 2]]))


def test_a_term_of_ones_own_fits():
    fit = jqr.additive_expectile([Quadratic((terms.Numbers.read("x", X),), "x")], Y, 0.5)
    expected = np.polynomial.Polynomial.fit(X, Y, 2)
    np.testing.assert_allclose(fit.predict([U]), expected(U), atol=1e-8)


def test_a_spline_goes_on_as_its_tangent():
    fit = jqr.additive_expectile([terms.pspline(X, k=5, degree=3)], Y, 0.5, lambdas=1e-3)
    for end, way in (X.max(), 1), (X.min(), -1):
        inside, edge, far = fit.predict([end + way * np.array([-1e-7, 0, 5])])
        np.testing.assert_allclose((far - edge) / 5, (edge - inside) / 1e-7, rtol=1e-4)


def test_neighbours_in_every_form_give_one_map():
    region, matrix = np.array(["7", "8.0", "c"]), sparse.coo_array(([1], ([0], [1])), (3, 3))
    expected = terms.mrf(region, {7: [8], 8.0: [7], "c": []})
    with pytest.warns(jqr.FitWarning, match="'c'.*islands"):
        found = [
            terms.mrf(region, [(7.0, "8"), (8, 7)]),
            terms.mrf(region, matrix, regions=[7, 8, "c"]),
        ]
    for term in found:
        assert term.edges == expected.edges == ((0, 1),) and term.variables[0].labels == (7, 8, "c")


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: terms.mrf(["a", "z"], {"a": ["b"]}), "'z'"),
        (lambda: terms.mrf(["y", "z"], [("a", "b")]), "'y', 'z'"),
        (lambda: terms.pspline(X, k=3), "at least 4"),
        (lambda: terms.pspline(X, knots=KNOTS[::-1]), "gaps between knots"),
        (lambda: terms.pspline(GROUP), "must hold numbers"),
        (lambda: terms.custom(B5, -np.eye(5)), "positive semi-definite"),
        (
            lambda: jqr.additive_expectile([terms.factor(np.arange(30_000))], np.ones(30_000), 0.5),
            "limit is 8,000",
        ),
    ],
)
def test_mistakes_are_named(make, message):
    with pytest.raises(ValueError, match=message):
        make()
