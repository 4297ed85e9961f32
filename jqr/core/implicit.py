"""Derivatives of a solution from its optimality conditions, by the implicit function theorem.

If F(theta, p) = 0 defines theta, then d theta = -J^-1 (dF/dp) dp, where J = dF/d theta. The
iterations that found theta are never differentiated.

References:
    Blondel and others (2022), Efficient and modular implicit differentiation.
"""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

type LinearMap = Callable[[Array], Array]


@partial(jax.custom_jvp, nondiff_argnums=(0, 1, 4))
def implicit_solution[Inputs](
    conditions: Callable[[Array, Inputs], Array],
    inverse_jacobian: Callable[[Array, Inputs], LinearMap],
    solution: Array,
    inputs: Inputs,
    refine: bool = False,
) -> Array:
    """The solution as it is, with derivatives in the inputs.

    Neither function may close over a traced value: pass it in `inputs`. Both are called only when
    a derivative is taken.

    Args:
        conditions: F(solution, inputs), which has the shape of the solution and is zero there.
        inverse_jacobian: From the same arguments, a linear function that solves J v = b for v. It
            is never differentiated.
        solution: The root of F. Any derivatives that it carries are ignored.
        inputs: A pytree of arrays.
        refine: Whether that function is only approximate, so that each of its results needs a step
            of iterative refinement.

    Example:
        >>> def square_root(p):
        ...     root = lax.stop_gradient(p) ** 0.5
        ...     return implicit_solution(
        ...         lambda x, p: x * x - p, lambda x, p: lambda b: b / (2 * x), root, p
        ...     )
        >>> float(jax.grad(square_root)(4.0)), float(jax.hessian(square_root)(4.0))
        (0.25, -0.03125)
    """
    return solution


@implicit_solution.defjvp
def _implicit_jvp[Inputs](
    conditions: Callable[[Array, Inputs], Array],
    inverse_jacobian: Callable[[Array, Inputs], LinearMap],
    refine: bool,
    primals: tuple[Array, Inputs],
    tangents: tuple[Array, Inputs],
) -> tuple[Array, Array]:
    (root, inputs), (_, input_tangents) = primals, tangents
    inverse = inverse_jacobian(*lax.stop_gradient(primals))

    # Higher derivatives need those of the solution within this rule. The rule's call of itself
    # gives them all, but JAX can drop it inside a scan. A Newton step of length zero then restores
    # the first, so that second derivatives are exact everywhere.
    root = implicit_solution(conditions, inverse_jacobian, lax.stop_gradient(root), inputs, refine)
    error = conditions(root, inputs)
    solution = root - inverse(error - lax.stop_gradient(error))

    def jacobian_times(vector: Array) -> Array:
        _, product = jax.jvp(lambda theta: conditions(theta, inputs), (solution,), (vector,))
        return product

    def transposed_inverse(vector: Array) -> Array:
        (product,) = jax.linear_transpose(inverse, vector)(vector)
        return product

    def solve(inverse: LinearMap, times: LinearMap, target: Array) -> Array:
        if not refine:
            return inverse(target)
        zero = jnp.zeros_like(target)
        return lax.fori_loop(0, 2, lambda _, v: v + inverse(target - times(v)), zero)

    _, change = jax.jvp(partial(conditions, solution), (inputs,), (input_tangents,))
    solvers = partial(solve, inverse), partial(solve, transposed_inverse)
    return solution, lax.custom_linear_solve(jacobian_times, -change, *solvers)
