"""The table of engines, and the reader of `method=`."""

import jax

from jqr.additive.boosting.engine import Boosting
from jqr.additive.engine import Engine
from jqr.additive.gibbs.engine import Gibbs
from jqr.additive.penalized.engine import Penalized

ENGINES: dict[str, type[Engine]] = {engine.name: engine for engine in (Penalized, Gibbs, Boosting)}


def read_engine(method: Engine | None) -> Engine:
    """The engine that `method=` asks for, as a pytree, so that a fit can hold it under `jit`."""
    if method is None:
        return Penalized()
    if not isinstance(method, Engine):
        known = ", ".join(f"jqr.{engine.__name__}()" for engine in ENGINES.values())
        raise ValueError(f"method must be {known} or an instance of another jqr.Engine.")
    if jax.tree_util.all_leaves([method]):  # JAX does not know the class, so it has no arrays.
        jax.tree_util.register_static(type(method))
    return method
