"""A job past a limit is refused before anything is compiled."""

import numpy as np
import pytest

import jqr
from jqr.core import programs
from jqr.local import setting

X = np.linspace(0, 1, 50)


@pytest.mark.parametrize(
    "job",
    [
        lambda: jqr.local_quantile(X, X, 0.5),
        lambda: jqr.local_expectile(X[:9], X[:9], [0.1, 0.9], at=X[:30]),
        lambda: jqr.select_bandwidth(X, X, 0.5),
        lambda: jqr.fit("y ~ s(x)", {"x": X, "y": X}, method=jqr.Gibbs(draws=10**8)),
    ],
    ids=["automatic local", "many points", "bandwidth", "draws"],
)
def test_nothing_compiles(job, monkeypatch):
    monkeypatch.setattr(setting, "MAX_FITS", 49)
    before = programs._jitted.cache_info()
    with pytest.raises(ValueError, match=r"makes up to 49|limit is 500,000,000"):
        job()
    assert programs._jitted.cache_info() == before
