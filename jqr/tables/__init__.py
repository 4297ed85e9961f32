"""Models on tables: formulas, frames and files."""
