"""The solvers of local fits, and how a sweep is scheduled on them."""
