"""Structured additive models: one design and one set of normal equations under every engine."""
