"""Basic solutions of a local quantile regression, and the test of their optimality.

The problem is a linear program, and a vertex of it is a line through two rows, the basic rows. An
edge from that vertex releases one basic row and turns the line about the other. The vertex is
optimal when the loss falls along none of the four edges. A local constant has one basic row, and
moves up or down instead of turning.

References:
    Koenker (2005), Quantile Regression, sections 2.2 and 6.2.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jqr.core.arrays import choose
from jqr.local.kernels import Kernel
from jqr.local.solvers.continuation import MOVE, OPTIMAL
from jqr.local.solvers.least_squares import unfused_product
from jqr.local.solvers.windows import Target, WindowRows, row_hash

# A bound on the rounding error of a sum over a window, as a share of its terms' magnitudes.
SUM_ROUNDING = {"float64": 1e-13, "float32": 1e-6}

_RESIDUAL_ROUNDING = 4  # A bound, in machine epsilons, on the relative error of a residual.
_PERTURBATION = 2.0**-80  # The size of the symbolic perturbation, far below any real residual.
# In multiples of the rounding error: the penalty on an edge that is not to win a tie, and the
# descent within which an edge may be a tie. Both exceed the bonus of 1 on an edge that is to win.
_TIE_PENALTY, _TIE_MARGIN = 3, 4
# Shares of a basic row's weight. If the rounding error is above the first, float32 cannot tell a
# tie from a rise of the loss. Above the second, a near tie is checked on the whole window.
_TIES_RESOLVED = 0.01
_INACCURATE = {"float64": 1e-8, "float32": 0.25}


def perturbation(rows: WindowRows) -> Array:
    """A fixed pseudo-random number in [-1, 1) for each row, so that no three are collinear."""
    return row_hash(rows.row).astype(rows.x.dtype) * 2.0**-31


def quantile_score(residual: Array, tau: Array) -> Array:
    """The derivative of the check loss, taken as 0 for the basic rows."""
    return jnp.where(residual > 0, tau, jnp.where(residual < 0, tau - 1, 0))


def lever_arm(degree: int, x: Array, pivot: Array) -> Array:
    """The rate at which the fit at x rises as the line turns about `pivot`."""
    return x - pivot if degree else jnp.ones_like(x)


class BasicLine(NamedTuple):
    """A line through two basic rows.

    Degeneracy is resolved by perturbation: any further row on the line takes its side from an
    infinitesimal change of y.

    Attributes:
        basis: The basic rows, of shape (lanes, 2). An artificial one has weight 0 and no number.
        slope: The slope of the line.
        perturbation_slope: The slope of the line through the perturbations of the basic rows.
        tolerance: A residual below this share of y counts as zero, as does one within rounding.
        y_magnitude: That of the sorted data.
    """

    basis: WindowRows
    slope: Array
    perturbation_slope: Array
    tolerance: Array
    y_magnitude: Array

    def basic_row(self, which: int) -> WindowRows:
        return WindowRows(*(column[:, which, None] for column in self.basis))

    def with_basis(self, degree: int, basis: WindowRows) -> "BasicLine":
        dx = jnp.diff(basis.x) if degree else jnp.inf
        slope, perturbation_slope = jnp.diff(basis.y) / dx, jnp.diff(perturbation(basis)) / dx
        return self._replace(basis=basis, slope=slope, perturbation_slope=perturbation_slope)

    def lever_arms(self, degree: int, x: Array) -> list[Array]:
        """For each basic row, the lever arm of x when that row is released."""
        return [lever_arm(degree, x, self.basic_row(1 - which).x) for which in (0, 1)]

    def residual(self, rows: WindowRows) -> Array:
        """Zero for the basic rows, and infinitesimal for any other row on the line."""
        first = self.basic_row(0)
        dx = rows.x - first.x
        real = (rows.y - first.y) - unfused_product(self.slope, dx)
        symbolic = perturbation(rows) - perturbation(first)
        symbolic -= unfused_product(self.perturbation_slope, dx)
        share = _RESIDUAL_ROUNDING * jnp.finfo(dx.dtype).eps + self.tolerance
        near = unfused_product(share, abs(rows.y) + abs(first.y))
        near += unfused_product(self.tolerance, self.y_magnitude)
        residual = jnp.where(abs(real) <= near, _PERTURBATION * symbolic, real)
        return jnp.where(rows.row == self.basic_row(1).row, 0, residual)


class BasicSolution(NamedTuple):
    """The fits of the simplex method, as arrays of shape (lanes, 2, points).

    Attributes:
        rows: The numbers of the basic rows.
        multipliers: Their dual variables. One is NaN if its row has no weight, and infinite if the
            search failed.
    """

    rows: Array
    multipliers: Array


class Pricing(NamedTuple):
    """The result of the optimality test, at each point.

    Attributes:
        status: OPTIMAL, or the edge to follow, as MOVE + 2 * (the basic row to release) + (1 if
            the slope is to rise).
        descent: The rate at which the loss falls along that edge.
        inaccurate: Whether rounding swamps the weight of a basic row, so that a tie may not be one.
        solution: The vertex that was tested.
    """

    status: Array
    descent: Array
    inaccurate: Array
    solution: BasicSolution


def price_edges(
    kernel: Kernel,
    degree: int,
    line: BasicLine,
    target: Target,
    gradients: list[Array],
    magnitudes: list[Array],
    break_ties: Array | bool,
) -> Pricing:
    """Test a vertex for optimality, and choose its steepest edge.

    Args:
        gradients: For each basic row, the sum over the other rows of weight times score times
            `line.lever_arms`. Each has shape (lanes, points).
        magnitudes: Bounds on the sums of the absolute values of those terms.
        break_ties: Whether an optimal line yields to one of lower value, then of lower slope.
    """
    dtype = line.slope.dtype
    weights = [target.weights(kernel, line.basic_row(which)) for which in (0, 1)]
    zero = jnp.zeros_like(gradients[0])
    status, descent, steepest = jnp.full_like(zero, OPTIMAL, jnp.int32), zero, zero
    inaccurate, multipliers = zero > 0, [zero + jnp.nan] * 2
    for which in range(1 + degree):
        pivot = line.basic_row(1 - which).x
        arm = lever_arm(degree, line.basic_row(which).x, pivot)
        # As the line rises at the released row, the loss of the other rows falls at the rate
        # `others`, and its own rises at (1 - tau) times `own`.
        others, own = gradients[which] * jnp.sign(arm), weights[which] * abs(arm)
        rounding = SUM_ROUNDING[dtype.name] * magnitudes[which]
        side = jnp.where(target.point == pivot, 1, target.point - pivot) * arm
        fit_rises = (side > 0) | (weights[1 - which] == 0)
        # An edge that wins a tie gets a bonus and the others a larger penalty, so that rounding
        # cannot send the line back and forth. Where ties cannot be told, a bonus would cycle.
        resolved = (dtype == jnp.float64) | (own == 0) | (rounding < _TIES_RESOLVED * own)
        # A row without weight cannot return, so one of its two edges is always taken.
        penalty = -jnp.where(own == 0, rounding, _TIE_PENALTY * rounding)
        bonus = jnp.where(break_ties & resolved, rounding, penalty)
        up = others - own * (1 - target.tau) + jnp.where(fit_rises, penalty, bonus)
        down = -others - own * target.tau + jnp.where(fit_rises, bonus, penalty)
        rate = jnp.maximum(up, down)
        # A basic row that has left the window is released first.
        steepness = rate / magnitudes[which] + 2 * (own == 0)
        steepness = jnp.where((magnitudes[which] > 0) & (rate > 0), steepness, 0)
        edge = MOVE + 2 * which + ((up > down) == (arm > 0)).astype(jnp.int32)
        status, descent, steepest = choose(
            steepness > steepest, (edge, rate, steepness), (status, descent, steepest)
        )
        near_tie = abs(rate) <= _TIE_MARGIN * rounding
        inaccurate |= near_tie & (rounding > _INACCURATE[dtype.name] * own)
        multipliers[which] = jnp.where(own > 0, -others / own, jnp.nan)
    found = jnp.stack(multipliers, axis=1)
    solution = BasicSolution(jnp.broadcast_to(line.basis.row[:, :, None], found.shape), found)
    return Pricing(status, descent, inaccurate, solution)
