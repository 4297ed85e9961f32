"""The errors' law, a finite mixture of normals: its density, its prior and its update.

The Dirichlet prior is sparse, so components that the data do not need are left empty. See Rousseau
and Mengersen (2011), Asymptotic behaviour of the posterior distribution in overfitted mixture
models. The priors are for errors whose bulk has about unit size.
"""

from functools import reduce
from itertools import accumulate
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.special import logsumexp

from jqr.core.arrays import choose, matmul
from jqr.distribution.gibbs.gamma import log_gamma_variates
from jqr.linalg.design import IN_RANGE

COMPONENTS = 10  # Cauchy errors fill about half of them, on thousands of rows.
CONCENTRATION = 1 / COMPONENTS  # Of each weight. All of them together count as one row.
# The variances' inverse gamma prior. The shape gives tails heavy enough for any wild value, and
# the rate lets a hump be a tenth as wide as the whole, but not a spike on a few rows.
VARIANCE_SHAPE, VARIANCE_RATE = 1.0, 0.1
# A mean's normal prior has this times the precision of its component. So means have about unit
# size, and a component far out is wide unless many rows say otherwise.
MEAN_PRECISION = 0.1
_WIDE = 3  # The components that start at 0, with deviations from 1 up to the largest error.
# The others start evenly spread over this distance from 0, and just overlap.
_START_REACH, _START_DEVIATION = 1.5, 0.5
_WIDE_ODDS = 0.1  # The first weight of a wide component, relative to that of another.


def _total(terms: Array) -> Array:
    """The sum over components. On a CPU, `sum` would fuse with `exp` into far slower code."""
    return matmul(jnp.ones(len(terms), terms.dtype), terms)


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

    def terms(self, errors: Array) -> tuple[Array, Array]:
        """The density's terms (components, rows) over each row's largest, and the log of that."""
        heights = self.log_weights - jnp.log(self.deviations)
        logs = heights[:, None] - self._standardised(errors) ** 2 / 2
        largest = reduce(jnp.maximum, logs)  # Not `max`, for the reason in `_total`.
        return jnp.exp(logs - largest[None]), largest

    def log_density(self, errors: Array) -> Array:
        """log f at each error, up to a constant."""
        return self.log_density_and_score(errors)[0]

    def log_density_and_score(self, errors: Array) -> tuple[Array, Array]:
        """The same, and its derivative."""
        terms, largest = self.terms(errors)
        total = _total(terms)
        slopes = self._standardised(errors) * (1 / self.deviations)[:, None]
        return largest + jnp.log(total), -_total(terms * slopes) / total

    def log_prior(self) -> Array:
        """The log prior density of the means and the log deviations, up to a constant."""
        rates = VARIANCE_RATE + MEAN_PRECISION * self.means**2 / 2
        powers = (2 * VARIANCE_SHAPE + 1) * jnp.log(self.deviations)
        return -(powers + rates / self.deviations**2).sum()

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


def _copies(offset: Array, errors: Array, weight: Array) -> Array:
    """Whole numbers near the weights, by systematic resampling in the order of the errors.

    The two extreme errors are never left out, since a proposal that ignored a wild one would fail.
    """
    whole, order = jnp.floor(weight), jnp.argsort(errors)
    extra = jnp.diff(jnp.floor(jnp.cumsum((weight - whole)[order]) + offset), prepend=0)
    used = jnp.where(weight > 0, errors, jnp.nan)
    extremes = jnp.stack([jnp.nanargmin(used), jnp.nanargmax(used)])
    return whole.at[order].add(extra).at[extremes].max(1)


def _resampled(key: Array, errors: Array, weight: Array) -> tuple[Array, Array]:
    """Rows repeated about as often as their weights say: their numbers, and the slots in use."""
    offset = jax.random.uniform(key, (), weight.dtype)
    fractional = (weight != jnp.floor(weight)).any()
    copies = lax.cond(fractional, lambda: _copies(offset, errors, weight), lambda: weight)
    counts, slots = copies.astype(jnp.int32), len(errors) + 2  # The weights' mean is at most 1.
    rows = jnp.repeat(jnp.arange(len(errors)), counts, total_repeat_length=slots)
    return rows, jnp.arange(slots) < counts.sum()


def _draw_labels(key: Array, mixture: Mixture, errors: Array) -> Array:
    """The component from which each error is drawn."""
    terms, _ = mixture.terms(errors)
    point = jax.random.uniform(key, errors.shape, jnp.float32).astype(terms.dtype) * _total(terms)
    passed = ((running <= point).astype(jnp.int32) for running in accumulate(terms[:-1]))
    return sum(passed, jnp.int32(0))


def _draw_given_labels(keys: Array, mixture: Mixture, errors: Array, labels: Array) -> Mixture:
    """A conjugate draw. An error whose label is the number of components does not count."""

    def by_component(values: Array) -> Array:
        return jnp.zeros(COMPONENTS + 1, values.dtype).at[labels].add(values, **IN_RANGE)[:-1]

    # Moments about the old means, which are near enough to lose no digits.
    distances = errors - mixture.means.at[labels].get(mode="clip")
    counts, sums, squares = (by_component(distances**power) for power in range(3))
    shifts = sums / jnp.maximum(counts, 1)
    averages, within = mixture.means + shifts, jnp.maximum(squares - shifts * sums, 0)
    shrinkage = counts / (counts + MEAN_PRECISION)
    rates = VARIANCE_RATE + (within + MEAN_PRECISION * shrinkage * averages**2) / 2
    shapes = jnp.stack([CONCENTRATION + counts, VARIANCE_SHAPE + counts / 2])
    log_shares, log_gammas = log_gamma_variates(keys[0], shapes)
    deviations = jnp.sqrt(rates) * jnp.exp(-log_gammas / 2)
    noise = jax.random.normal(keys[1], counts.shape, errors.dtype)
    means = shrinkage * averages + noise * deviations * lax.rsqrt(counts + MEAN_PRECISION)
    return Mixture(log_shares - logsumexp(log_shares), means, deviations)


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
        keys = jax.random.split(jax.random.fold_in(key, number), 4)
        labels = jnp.where(filled, _draw_labels(keys[0], old, sample), COMPONENTS)
        new = _draw_given_labels(keys[1:3], old, sample, labels)
        zero = jnp.zeros((), errors.dtype)
        ratio = lax.cond(surplus.any(), log_ratio, lambda *_: zero, new, old)
        accepts = ratio >= -jax.random.exponential(keys[3], dtype=errors.dtype)
        return choose(accepts, new, old), accepted + accepts.astype(errors.dtype)

    mixture, accepted = lax.fori_loop(0, rounds, one_round, (mixture, jnp.zeros((), errors.dtype)))
    return mixture, accepted / jnp.asarray(rounds, errors.dtype)
