"""Local linear and constant fits."""
