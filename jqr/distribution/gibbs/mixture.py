"""The errors' law, a finite mixture of normals: its density, its prior and its update.

The Dirichlet prior is sparse, so components that the data do not need are left empty. See Rousseau
and Mengersen (2011), Asymptotic behaviour of the posterior distribution in overfitted mixture
models. The priors are for errors whose bulk has about unit size.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.special import logsumexp

from jqr.core.arrays import choose, matmul

COMPONENTS = 10  # Cauchy errors fill about half of them, on thousands of rows.
CONCENTRATION = 1 / COMPONENTS  # Of each weight. All of them together count as one row.
MEAN_DEVIATION = 2.0  # Of the means' normal prior. Errors further out go to a wide component.
# The variances' inverse gamma prior. The shape gives tails heavy enough for any wild value, and
# the rate lets a hump be a twentieth as wide as the whole, but not a spike on a few rows.
VARIANCE_SHAPE, VARIANCE_RATE = 1.0, 0.1
_WIDE = 3  # The components that start at 0, with deviations from 1 up to the largest error.
# The others start evenly spread over this distance from 0, and just overlap.
_START_REACH, _START_DEVIATION = 1.5, 0.5
_WIDE_ODDS = 0.1  # The first weight of a wide component, relative to that of another.


class Mixture(NamedTuple):
    """Each array has shape (components,). An empty component's weight can underflow."""

    log_weights: Array
    means: Array
    deviations: Array

    @staticmethod
    def covering(errors: Array) -> "Mixture":
        """A start under which none of these errors is far from every component."""
        narrow, dtype = COMPONENTS - _WIDE, errors.dtype
        wide = jnp.maximum(abs(errors).max(), 1) ** jnp.linspace(0, 1, _WIDE, dtype=dtype)
        odds = np.repeat([1, _WIDE_ODDS], [narrow, _WIDE])
        return Mixture(
            jnp.asarray(np.log(odds / odds.sum()), dtype),
            jnp.pad(jnp.linspace(-_START_REACH, _START_REACH, narrow, dtype=dtype), (0, _WIDE)),
            jnp.pad(wide, (narrow, 0), constant_values=_START_DEVIATION),
        )

    def _standardised(self, errors: Array) -> Array:
        return (errors[None] - self.means[:, None]) * (1 / self.deviations)[:, None]

    def _terms(self, errors: Array) -> tuple[Array, Array]:
        """The density's terms (components, rows) over each row's largest, and the log of that."""
        heights = self.log_weights - jnp.log(self.deviations)
        logs = heights[:, None] - self._standardised(errors) ** 2 / 2
        largest = logs.max(0)
        return jnp.exp(logs - largest[None]), largest

    def log_density(self, errors: Array) -> Array:
        """log f at each error, up to a constant."""
        return self.log_density_and_score(errors)[0]

    def log_density_and_score(self, errors: Array) -> tuple[Array, Array]:
        """The same, and its derivative."""
        terms, largest = self._terms(errors)
        total = terms.sum(0)
        slopes = self._standardised(errors) * (1 / self.deviations)[:, None]
        return largest + jnp.log(total), -(terms * slopes).sum(0) / total

    def log_prior(self) -> Array:
        """The log prior density of the means and the log deviations, up to a constant."""
        spreads = 2 * VARIANCE_SHAPE * jnp.log(self.deviations) + VARIANCE_RATE / self.deviations**2
        return -(spreads + (self.means / MEAN_DEVIATION) ** 2 / 2).sum()

    @property
    def centre(self) -> Array:
        """The mean of the means, weighted by their precisions so that wild values do not count."""
        shares = jax.nn.softmax(self.log_weights - 2 * jnp.log(self.deviations))
        return (shares * self.means).sum()

    def moved(self, shift: Array, log_stretch: Array) -> "Mixture":
        """The mixture stretched about its centre, and then shifted."""
        stretch, centre = jnp.exp(log_stretch), self.centre
        means = centre + shift + stretch * (self.means - centre)
        return Mixture(self.log_weights, means, stretch * self.deviations)


def _resampled(key: Array, errors: Array, weight: Array) -> tuple[Array, Array]:
    """Rows repeated about as often as their weights say: their numbers, and which slots are used.

    It is systematic resampling, which takes each row once if the weights are 0 or 1. The two
    extreme errors are never left out, since a proposal that ignored a wild one would be refused.
    """
    offset = jax.random.uniform(key, (), weight.dtype)
    whole = jnp.floor(weight)
    extra = jnp.diff(jnp.floor(jnp.cumsum(weight - whole) + offset), prepend=0)
    rows, used = jnp.arange(len(errors)), jnp.where(weight > 0, errors, jnp.nan)
    is_extreme = (rows == jnp.nanargmin(used)) | (rows == jnp.nanargmax(used))
    copies = jnp.maximum((whole + extra).astype(jnp.int32), is_extreme.astype(jnp.int32))
    slots = len(errors) + 2
    return jnp.repeat(rows, copies, total_repeat_length=slots), jnp.arange(slots) < copies.sum()


def _draw_members(key: Array, mixture: Mixture, errors: Array) -> Array:
    """(components, rows). Whether each error is drawn from each component."""
    terms, _ = mixture._terms(errors)
    running = matmul(jnp.tri(COMPONENTS, dtype=terms.dtype), terms)
    point = jax.random.uniform(key, errors.shape, jnp.float32).astype(terms.dtype) * running[-1]
    labels = (running[:-1] <= point[None]).sum(0, dtype=jnp.int32)
    return labels[None] == jnp.arange(COMPONENTS, dtype=jnp.int32)[:, None]


def _draw_given_members(key: Array, mixture: Mixture, errors: Array, members: Array) -> Mixture:
    """Conjugate draws. The means come before and after the deviations, to make it reversible."""
    gamma_key, normal_key = jax.random.split(key)
    counts = members.sum(1, dtype=errors.dtype)
    sums = jnp.where(members, errors[None], 0).sum(1)
    shapes = jnp.stack([CONCENTRATION + counts, VARIANCE_SHAPE + counts / 2])
    log_shares, log_gammas = jax.random.loggamma(gamma_key, shapes, dtype=errors.dtype)
    first, second = jax.random.normal(normal_key, shapes.shape, errors.dtype)

    def means(deviations: Array, noise: Array) -> Array:
        precision = counts / deviations**2 + MEAN_DEVIATION**-2
        return sums / deviations**2 / precision + noise * lax.rsqrt(precision)

    distances = jnp.where(members, errors[None] - means(mixture.deviations, first)[:, None], 0)
    deviations = jnp.sqrt(VARIANCE_RATE + (distances**2).sum(1) / 2) * jnp.exp(-log_gammas / 2)
    return Mixture(log_shares - logsumexp(log_shares), means(deviations, second), deviations)


def update(
    key: Array, mixture: Mixture, errors: Array, weight: Array, rounds: Array | int
) -> tuple[Mixture, Array]:
    """Rounds of data augmentation for the likelihood prod_i f(error_i)^weight_i.

    A fractional power has no latent labels. So the Gibbs step is made on resampled rows, and a
    Metropolis-Hastings step corrects for the difference. With equal weights it always accepts.

    Returns:
        The new mixture, and the share of the rounds that were accepted.
    """
    resample_key, key = jax.random.split(key)
    rows, filled = _resampled(resample_key, errors, weight)
    sample, surplus = errors[rows], weight.at[rows].add(-filled.astype(weight.dtype))

    def log_ratio(new: Mixture, old: Mixture) -> Array:
        change = new.log_density(errors) - old.log_density(errors)
        return jnp.where(surplus == 0, 0, surplus * change).sum()

    def one_round(number: Array, state: tuple[Mixture, Array]) -> tuple[Mixture, Array]:
        old, accepted = state
        member_key, draw_key, accept_key = jax.random.split(jax.random.fold_in(key, number), 3)
        members = _draw_members(member_key, old, sample) & filled[None]
        new = _draw_given_members(draw_key, old, sample, members)
        zero = jnp.zeros((), errors.dtype)
        ratio = lax.cond(surplus.any(), log_ratio, lambda *_: zero, new, old)
        accepts = ratio >= -jax.random.exponential(accept_key, dtype=errors.dtype)
        return choose(accepts, new, old), accepted + accepts.astype(errors.dtype)

    mixture, accepted = lax.fori_loop(0, rounds, one_round, (mixture, jnp.zeros((), errors.dtype)))
    return mixture, accepted / jnp.asarray(rounds, errors.dtype)
