"""Componentwise gradient boosting."""
