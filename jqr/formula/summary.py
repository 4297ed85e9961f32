"""The text of a model's repr and of its summary."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from jqr.additive.result import AdditiveFit
from jqr.core import text
from jqr.core.dispatch import FloatArray
from jqr.core.losses import normal_quantile
from jqr.distribution.result import DistributionFit
from jqr.formula.calibration import Residuals, share_below
from jqr.formula.effects import grid_labels

_MOST_LEVELS, _MOST_LAMBDAS = 12, 4  # Shown for one term, so that a summary fits on a screen.

type _BatchIndex = tuple[int, ...]


class Summary(str):
    """Text that a prompt or a notebook shows as it is."""

    def __repr__(self) -> str:
        return str(self)


class _ParametricEstimate(NamedTuple):
    """A coefficient and the half-width of its 95% interval, both with the shape of tau."""

    name: str
    value: FloatArray
    half_width: FloatArray | None


def overview(formula: str, fit: AdditiveFit, residuals: Residuals, score: np.ndarray) -> str:
    """The formula, and a line for each level with its mean loss, calibration and convergence."""
    loss, tau = fit.task.loss, np.asarray(fit.tau)
    method, rows = type(fit.method).__name__, text.count(len(residuals.weight), "row")
    columns = {
        "tau": tau,
        "loss": score,
        "below": share_below(loss, tau, residuals.residual, residuals.weight).share,
        "edf": fit.edf.sum(-1) + 1,
        **({"smoothing": fit.smoothing} if fit.smoothing.any() else {}),
        "converged": np.where(fit.converged, "yes", "NO"),
    }
    table = text.table({heading: np.ravel(values) for heading, values in columns.items()})
    return "\n".join([formula, f"Additive {loss.name} model of {rows} ({method})", *table])


def _parametric_estimates(fit: AdditiveFit) -> list[_ParametricEstimate]:
    """The intercept, slopes and levels, without reference levels."""
    found = [_ParametricEstimate("(intercept)", fit.coefficients[..., 0], None)]
    for index, (name, term) in enumerate(zip(fit.task.structure.names, fit.terms, strict=True)):
        if term.parametric:
            grid, values, half = fit.effect(index)
            assert half is not None
            found += [
                _ParametricEstimate(f"{name} {label}".strip(), values[..., at], half[..., at])
                for at, label in enumerate(grid_labels(grid))
                if values[..., at].any() or not label
            ][:_MOST_LEVELS]
    return found


def _estimates_table(
    tau: float, estimates: list[_ParametricEstimate], level: _BatchIndex
) -> list[str]:
    def limits(sign: int) -> list[object]:
        return [
            "" if own.half_width is None else own.value[level] + sign * own.half_width[level]
            for own in estimates
        ]

    return text.table(
        {
            f"tau = {tau:g}": [own.name for own in estimates],
            "estimate": [own.value[level] for own in estimates],
            "2.5%": limits(-1),
            "97.5%": limits(1),
        }
    )


def _listed(lambdas: np.ndarray) -> str:
    shown = (f"{value:.3g}" for value in lambdas[:_MOST_LAMBDAS] if not np.isnan(value))
    return ", ".join(shown) + " ..." * (len(lambdas) > _MOST_LAMBDAS)


def _terms_table(
    fit: AdditiveFit, notes: Mapping[str, Sequence[FloatArray]], level: _BatchIndex
) -> list[str]:
    structure = fit.task.structure
    columns: dict[str, Iterable[object]] = {"term": structure.names, "edf": fit.edf[level]}
    columns |= {heading: [own[level] for own in by_term] for heading, by_term in notes.items()}
    if not np.isnan(np.asarray(fit.lambdas)).all():
        lambdas = np.asarray(fit.lambdas[level])
        columns["lambda"] = [_listed(lambdas[list(own.penalties)]) for own in structure.places]
    return text.table(columns) if fit.terms else []


def summary(heading: str, fit: AdditiveFit) -> Summary:
    """The heading, and for each level a table of parametric estimates and a table of terms."""
    estimates = _parametric_estimates(fit)
    notes = fit.method.summary_columns(fit.task, fit.solution)
    lines = [heading]
    for level in np.ndindex(fit.tau.shape):
        lines += ["", *_estimates_table(float(fit.tau[level]), estimates, level)]
        lines += _terms_table(fit, notes, level)
    return Summary("\n".join(lines))


def _transformation(fit: DistributionFit, y: str) -> str:
    lower, upper = map(float, fit.origins)
    is_zero = abs(lower) <= 1e-9 * float(fit.task.y_unit) + 1e-12 * abs(
        float(fit.task.y_scale.shift)
    )
    shift = "" if is_zero else f" {'-+'[lower < 0]} {abs(lower):.4g}"
    parts = [f"log({y}{shift})"] * (lower > -np.inf)
    parts += [f"- log({upper:.4g} - {y})"] * (upper < np.inf)
    return " ".join(parts) or "none"


def _support(fit: DistributionFit) -> str:
    support, scale = fit.model.support, fit.task.y_scale
    bounds = np.array([support.floor.value, -support.ceiling.value])
    ends = (
        np.full(2, np.inf) if fit.model.hurdle is None else np.asarray(fit.model.hurdle.ends.values)
    )
    parts = ["from {:.6g} to {:.6g}".format(*scale.undo(np.where(np.isfinite(ends), ends, bounds)))]
    atoms = np.unique(scale.undo(np.append(support.atoms.value, ends)))
    atoms = atoms[np.isfinite(atoms)]
    if support.step > 0:
        parts.append(f"in steps of {support.step * scale.unit:.6g}")
    elif len(atoms):
        parts.append("with atoms at " + ", ".join(f"{own:.6g}" for own in atoms))
    return ", ".join(parts)


def of_distribution(heading: str, fit: DistributionFit, response: str) -> Summary:
    """The heading, what was chosen for the response, and each term's degrees of freedom."""
    errors = fit.model.law.quantile(normal_quantile(np.array([0.01, 0.25, 0.5, 0.75, 0.99])))
    # A normal law's quartiles are 1.349 apart.
    tails = (errors[[0, -1]] - errors[2]) * 1.349 / (errors[3] - errors[1])
    lines = [
        heading,
        f"Transformation: {_transformation(fit, response)}",
        f"Support: {_support(fit)}",
        f"Errors: the 1% and 99% points are {tails[0]:.2f} and {tails[1]:.2f}; if normal, 2.33",
        f"Mean CRPS: {fit.score():.4g}",
    ]
    edf = dict(zip(("edf of location", "of scale", "of shape"), np.round(fit.edf, 1), strict=True))
    terms = ["", *text.table({"term": fit.task.structure.names, **edf})] if fit.terms else []
    return Summary("\n".join([*lines, *terms]))
