"""Abberger's algorithm: iteratively reweighted least squares from the kernel quantile."""

from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jqr.core.arrays import choose
from jqr.core.dispatch import FloatArray, namespace
from jqr.core.losses import QUANTILE, asymmetry
from jqr.local.kernels import Kernel
from jqr.local.solvers import simplex
from jqr.local.solvers.lines import Estimate, Line, Normal, blank_estimate, survey
from jqr.local.solvers.simplex import Simplex
from jqr.local.solvers.windows import Rows, Target, Window

_MAX_STEPS = 300


class Exact(NamedTuple):
    """Exact fits that the walk carries along. The iteration itself always starts afresh."""

    constant: simplex.Line
    line: simplex.Line


@dataclass(frozen=True)
class Reweighted:
    """IRLS can rest at a wrong vertex, so only a match with the exact loss counts as converged."""

    kernel: Kernel
    degree: int

    def curvature(self, r: FloatArray, tau: FloatArray, floor: FloatArray) -> FloatArray:
        return asymmetry(r, tau) / namespace(r).maximum(abs(r), floor)

    def start(self, window: Window) -> Exact:
        return Exact(*(Simplex(self.kernel, degree).start(window) for degree in (0, self.degree)))

    def blank(self, line: Exact) -> Array:
        return blank_estimate(line.line.slope)

    def solve(self, window: Window, line: Exact, target: Target) -> tuple[Exact, Array]:
        constant, _ = Simplex(self.kernel, 0).solve(window, line.constant, target)
        exact, _ = Simplex(self.kernel, self.degree).solve(window, line.line, target)
        mass, centre, extent = survey(self.kernel, self.degree, window, target)
        flat = extent == 0

        def loss(line: Line) -> Array:
            def terms(rows: Rows) -> list[Array]:
                spent = QUANTILE.value(line.residual(rows), target.tau)
                return [target.weigh(self.kernel, rows) * spent]

            return window.total(terms)[0] / mass

        start = Line(centre, constant.pin(0).y, jnp.zeros_like(centre))
        eps = jnp.finfo(centre.dtype).eps
        share, scale = eps**0.4, loss(start)  # The floor costs the equations about half the digits.
        floor = jnp.where(scale > 0, share * scale, 1)

        def reweight(state: tuple[Line, Array, Array, Array]) -> tuple[Line, Array, Array, Array]:
            line, gain, moving, steps = state

            def terms(rows: Rows) -> list[Array]:
                r, dx = line.residual(rows), rows.x - centre
                weight = target.weigh(self.kernel, rows) * self.curvature(r, target.tau, floor)
                return [weight * r, weight * r * dx, *Normal.terms(weight, dx)]

            level, tilt, *sums = window.only(moving).total(terms)
            height, slope = Normal(*sums).solve(level, tilt, flat)
            new_gain = Normal(*sums).gain(target.point - centre, flat)
            change = abs(height) + abs(slope) * extent
            # The line stays where the gain was measured once its step is of no account.
            moves = moving & (change > 1e-3 * floor) & (steps < _MAX_STEPS)
            line = choose(moves, line.moved(centre, height, slope), line)
            return line, jnp.where(moving, new_gain, gain), moves, steps + 1

        state = start, jnp.zeros_like(mass), mass > 0, jnp.int32(0)
        found, gain, _, _ = lax.while_loop(lambda state: state[2].any(), reweight, state)
        pin = exact.pin(0)
        least = loss(Line(pin.x, pin.y, exact.slope))
        converged = loss(found) <= least + 2 * share * scale + 8 * eps * abs(found.y)
        fit = Estimate(found.at(target.point), found.slope, gain, floor, converged).packed()
        return Exact(constant, exact), jnp.where(mass[:, None] > 0, fit, self.blank(line))
