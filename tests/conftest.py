import json
from pathlib import Path

import matplotlib
import pandas as pd
import pytest

matplotlib.use("agg")
SHARED = Path(__file__).parents[2] / "shared"


@pytest.fixture(scope="session")
def shared():
    """Read a real data set or a reference result, or skip the test where they are absent."""

    def read(name):
        path = SHARED / ("data" if name.endswith(".csv") else "reference") / name
        if not path.exists():
            pytest.skip(f"{name} is not available")
        return pd.read_csv(path) if name.endswith(".csv") else json.loads(path.read_text())

    return read
