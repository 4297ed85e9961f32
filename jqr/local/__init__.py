"""Local linear and local constant regression, for quantiles and expectiles.

Imports point one way: the public fits and their result, then `bandwidth`, then `setting`, `sweep`,
`method` and `sample`, then `solvers`, then `kernels`.
"""
