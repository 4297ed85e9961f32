import jax
import jax.numpy as jnp
import pytest

from jqr.core import threads


@pytest.mark.skipif(threads.workers() < 2, reason="XLA splits operations only between CPU cores")
def test_xla_still_knows_the_pass_that_is_disabled():
    """XLA ignores an unknown name, so look for the partitions that the pass leaves behind."""

    def function(x):
        return jnp.tanh(jnp.exp(x) + jnp.sin(x))

    x = jax.ShapeDtypeStruct((2**20,), jnp.float32)
    partitioned = 'outer_dimension_partitions":["'
    assert partitioned in jax.jit(function).lower(x).compile().as_text()
    assert partitioned not in threads._unsplit.lower(function, (), x).compile().as_text()
