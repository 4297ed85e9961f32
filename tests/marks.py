"""Marks for single cases of parametrised tests."""

import pytest


def slow(*values):
    """A case that runs with the slow tests."""
    return pytest.param(*values, marks=pytest.mark.slow)
