"""The default grid of bandwidths."""

import jax.numpy as jnp
from jax import Array

from jqr.core.dispatch import compiled
from jqr.local.kernels import KERNELS, Kernel, canonical_bandwidth
from jqr.local.solvers.windows import SortedRows

GRID_SIZE = 32  # The risk is flat near its minimum, so a finer grid would gain little.

# The narrowest window holds this many rows, or this share of the square root of their number if
# that is more, since a large sample has no use for the very narrowest windows.
_LEAST_ROWS, _LEAST_ROOT_SHARE = 8, 0.25


@compiled
def default_grid(data: SortedRows, *, kernel: Kernel) -> Array:
    """A geometric grid, from a typical window of a few distinct x to twice the range of x.

    Those ends are the Epanechnikov kernel's. Other kernels get the equivalent bandwidths.
    """
    x, row = data.x, jnp.arange(len(data.x))
    new = jnp.diff(x, prepend=-jnp.inf) > 0
    distinct = new.sum()
    values = jnp.full_like(x, x[-1]).at[new.cumsum() - 1].set(x)
    # The number of gaps between distinct x that a window of that many rows spans.
    gaps = jnp.maximum(_LEAST_ROWS, _LEAST_ROOT_SHARE * data.size**0.5) * (distinct / data.size)
    gaps = jnp.clip(gaps, 2, jnp.maximum(distinct - 1, 1)).astype(row.dtype)
    spans = jnp.where(row + gaps < distinct, jnp.roll(values, -gaps) - values, jnp.nan)
    x_range = jnp.where(distinct > 1, x[-1] - x[0], 1)
    low = jnp.where(distinct > 1, jnp.nanmedian(spans) / 2, x_range / 2)
    factor = canonical_bandwidth(kernel) / canonical_bandwidth(KERNELS["epanechnikov"])
    return factor * low * (2 * x_range / low) ** jnp.linspace(0, 1, GRID_SIZE, dtype=x.dtype)
