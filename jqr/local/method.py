"""The static choices of a local fit."""

from dataclasses import dataclass
from typing import Literal

from jax.sharding import Mesh

from jqr.core import checks
from jqr.core.losses import QUANTILE, Loss
from jqr.core.parallel import check_mesh
from jqr.local.kernels import KERNELS, Kernel

type SolverName = Literal["exact", "irls"]


@dataclass(frozen=True)
class LocalMethod:
    """The options of a local fit that are fixed at compile time. They are checked on creation.

    Attributes:
        loss: The loss that each local line minimises.
        kernel: The name of the kernel, a key of `KERNELS`.
        degree: 1 for local lines, and 0 for local constants.
        solver: "exact", or "irls" for the unsmoothed check loss by reweighted least squares.
        mesh: The devices over which to spread the fits, if any. It changes no result.
    """

    loss: Loss = QUANTILE
    kernel: str = "epanechnikov"
    degree: int = 1
    solver: str = "exact"
    mesh: Mesh | None = None

    def __post_init__(self) -> None:
        check_mesh(self.mesh)
        checks.one_of("kernel", self.kernel, KERNELS)
        checks.one_of("degree", self.degree, (0, 1))
        solvers = ("exact", "irls") if self.loss.kinked else ("exact",)
        checks.one_of("solver", self.solver, solvers)

    @property
    def kernel_function(self) -> Kernel:
        return KERNELS[self.kernel]
