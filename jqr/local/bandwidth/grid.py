"""The default grid of bandwidths."""

import jax.numpy as jnp
from jax import Array

from jqr.core.dispatch import compiled
from jqr.local.kernels import KERNELS, Kernel, canonical
from jqr.local.solvers.windows import Table

GRID_SIZE = 32


@compiled
def default_grid(table: Table, *, kernel: Kernel) -> Array:
    """Geometric, from a typical window of a few distinct x to twice the range of x."""
    x, row = table.x, jnp.arange(len(table.x))
    new = jnp.diff(x, prepend=-jnp.inf) > 0
    distinct = new.sum()
    values = jnp.full_like(x, x[-1]).at[new.cumsum() - 1].set(x)
    # Ties fill a window too, and a large sample has no use for the very narrowest.
    reach = jnp.maximum(8, table.size**0.5 / 4) * (distinct / table.size)
    reach = jnp.clip(reach, 2, jnp.maximum(distinct - 1, 1)).astype(row.dtype)
    spans = jnp.where(row + reach < distinct, jnp.roll(values, -reach) - values, jnp.nan)
    span = jnp.where(distinct > 1, x[-1] - x[0], 1)
    low = jnp.where(distinct > 1, jnp.nanmedian(spans) / 2, span / 2)
    factor = canonical(kernel) / canonical(KERNELS["epanechnikov"])
    return factor * low * (2 * span / low) ** jnp.linspace(0, 1, GRID_SIZE, dtype=x.dtype)
