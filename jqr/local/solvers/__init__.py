"""The solvers of local fits, and how a sweep is scheduled on them.

A sweep fits several curves, each with its own level, bandwidth and smoothing, at the same sorted
evaluation points. It is cut into lanes. A lane is one curve at some consecutive points, which are
solved in order, each starting from the solution at the last. A group of lanes advances together,
as the lanes of a vector instruction do.

In compiled code every array has the lanes on its first axis, and rows or evaluation points on its
last. A quantity with one value for each lane, such as the level, has shape (lanes, 1).
"""
