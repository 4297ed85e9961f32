"""Additive models on tables: formulas, `Model` and its summaries."""
