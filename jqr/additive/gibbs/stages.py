"""Running the chains of any sampler, in stages between which Python can be interrupted."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh

from jqr.additive.problem import Problem
from jqr.core.arrays import choose, concatenated, pick
from jqr.core.dispatch import IntArray, namespace
from jqr.core.parallel import each
from jqr.core.threads import progress

# Between two updates of the progress bar: the most sweeps, and the most of them times the rows.
_CHUNK, _CHUNK_ROWS = 50, 2**22
MAX_DRAWN = 500_000_000  # The numbers that are kept: 4 GB.


class Schedule(Protocol):
    """The options of `Gibbs` that say how its chains are run."""

    @property
    def draws(self) -> int: ...
    @property
    def warmup(self) -> int: ...
    @property
    def chains(self) -> int: ...
    @property
    def seed(self) -> int | IntArray: ...
    @property
    def mesh(self) -> Mesh | None: ...


class Kernel[P, S](NamedTuple):
    """A sampler, as two functions from a key, the data, the posterior and a state to a state.

    Attributes:
        start: A chain's random first state, from the one that all chains are given.
        step: One sweep.
    """

    start: Callable[[Array, Problem, P, S], S]
    step: Callable[[Array, Problem, P, S], S]


class _MarkovChain[P, S](NamedTuple):
    posterior: P
    state: S  # The last one.
    number: IntArray  # Among the chains of that posterior.


@partial(jax.jit, static_argnames=("kernel", "sweeps"))
def _advance[P, S](
    problem: Problem,
    seed: Array,
    done: Array,
    chain: _MarkovChain[P, S],
    *,
    kernel: Kernel[P, S],
    sweeps: int,
) -> S:
    """The next `sweeps` states of a chain that has had `done`, on a new first axis.

    Each sweep's key comes from its number, so the draws do not depend on how they are divided up.
    """
    chain_key = jax.random.fold_in(jax.random.wrap_key_data(seed), chain.number)
    start_key, key = jax.random.split(chain_key)
    first = kernel.start(start_key, problem, chain.posterior, chain.state)

    def sweep(state: S, number: Array) -> tuple[S, S]:
        state = kernel.step(jax.random.fold_in(key, number), problem, chain.posterior, state)
        return state, state

    numbers = done + jnp.arange(sweeps, dtype=jnp.int32)
    return lax.scan(sweep, choose(done == 0, first, chain.state), numbers)[1]


def run_chains[P, S](
    schedule: Schedule, kernel: Kernel[P, S], problem: Problem, posteriors: P, starts: S
) -> S:
    """Sample each of the posteriors, which like their `starts` have a first axis over the fits.

    Returns:
        The states that are kept, with axes (fit, chain, draw) in front.
    """
    xp, chains, warmup = namespace(problem), schedule.chains, schedule.warmup
    fits, total = len(jax.tree.leaves(starts)[0]), warmup + schedule.draws
    posteriors, starts = jax.tree.map(lambda own: xp.repeat(own, chains, 0), (posteriors, starts))
    running = _MarkovChain(posteriors, starts, np.tile(np.arange(chains, dtype=np.int32), fits))
    sweeps = max(1, min(_CHUNK, _CHUNK_ROWS // len(problem.y))) if xp is np else total
    seed, kept = xp.asarray(key_data(schedule.seed)), []
    for done in progress(range(0, total, sweeps), "Sampling"):
        shared = problem, seed, np.int32(done)
        states = each(_advance, shared, running, mesh=schedule.mesh, kernel=kernel, sweeps=sweeps)
        running = running._replace(state=pick(states, np.s_[:, -1]))
        kept.append(pick(states, np.s_[:, max(warmup - done, 0) : total - done]))
    return jax.tree.map(
        lambda values: values.reshape(fits, chains, *values.shape[1:]), concatenated(kept, axis=1)
    )


def check_size(schedule: Schedule, numbers: int) -> None:
    """Refuse chains whose draws, of so many numbers each, would not fit in memory."""
    kept = schedule.chains * schedule.draws * numbers
    if kept > MAX_DRAWN:
        raise ValueError(
            f"The draws would hold {kept:,} numbers, and the limit is {MAX_DRAWN:,}. Ask for "
            "fewer draws, chains or levels."
        )


def key_data(seed: int | IntArray) -> IntArray:
    """The two integers of a random key, from a seed, a key, or those integers."""
    if isinstance(seed, jax.Array | np.ndarray) and seed.shape == (2,):
        return seed
    with jax.ensure_compile_time_eval():
        if isinstance(seed, jax.Array) and jnp.issubdtype(seed.dtype, jax.dtypes.prng_key):
            return jax.random.key_data(seed)
        return jax.random.key_data(jax.random.key(seed))
