import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jqr.core.implicit import implicit_solution


def cube_root(p, error=0.0):
    def inverse_jacobian(x, p):
        return lambda b: (1 + error) * b / (3 * x * x)

    root = jnp.cbrt(jax.lax.stop_gradient(p))
    return implicit_solution(lambda x, p: x**3 - p, inverse_jacobian, root, p, error != 0)


NESTINGS = {
    "plain": lambda f: f,
    "vmap": lambda f: lambda p: jax.vmap(f)(jnp.stack([p, 2 * p])).sum(),
    "map": lambda f: lambda p: jax.lax.map(f, jnp.stack([p, 2 * p])).sum(),
    "scan": lambda f: lambda p: jax.lax.scan(lambda c, _: (f(c + p), None), p, length=2)[0],
    "invariant": lambda f: lambda p: jax.lax.scan(lambda c, _: (c * f(p), None), p, length=2)[0],
}


@pytest.mark.parametrize("nesting", NESTINGS)
@pytest.mark.parametrize("inner", [jax.grad, jax.jacfwd])
@pytest.mark.parametrize("outer", [jax.grad, jax.jacfwd])
def test_second_derivatives(nesting, inner, outer):
    found, expected = (
        jax.jit(outer(inner(NESTINGS[nesting](f))))(2.0) for f in (cube_root, jnp.cbrt)
    )
    np.testing.assert_allclose(found, expected, rtol=1e-5)


def test_third_derivatives():
    found, expected = (jax.jit(jax.grad(jax.hessian(f)))(2.0) for f in (cube_root, jnp.cbrt))
    np.testing.assert_allclose(found, expected, rtol=1e-5)


@pytest.mark.parametrize("derivative", [jax.grad, jax.jacfwd])
def test_refinement_squares_the_error_of_an_approximate_inverse(derivative):
    np.testing.assert_allclose(derivative(cube_root)(8.0, 1e-3), 1 / 12, rtol=1e-5)
