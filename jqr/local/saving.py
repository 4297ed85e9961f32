"""A local fit's data and options in a model file, which docs/model-file.md describes."""

import numpy as np

from jqr.core.losses import LOSSES
from jqr.io import documents
from jqr.io.documents import Document
from jqr.local.kernels import KERNELS
from jqr.local.method import LocalMethod
from jqr.local.sample import Sample
from jqr.local.setting import Setting


def setting_to_document(setting: Setting) -> Document:
    """All that predictions and intervals are computed from. A mesh of devices is not kept."""
    sample, method = setting.sample, setting.method
    epoch = None if sample.epoch is None else str(sample.epoch)
    return {
        "loss": method.loss.name,
        "kernel": method.kernel,
        "degree": method.degree,
        "solver": method.solver,
        "x": {**documents.scaled(sample.x, sample.x_scale), "epoch": epoch},
        "response": documents.scaled(sample.y, sample.y_scale),
        "weights": sample.weight,
        "tau": setting.tau,
        "bandwidth": setting.bandwidth,
        "smoothing": setting.smoothing,
    }


def setting_from_document(document: Document) -> Setting:
    """The inverse of `setting_to_document`, in NumPy float64."""
    documents.look_up(KERNELS, document["kernel"], "kernel")
    x, response = document["x"], document["response"]
    *stack, rows = np.shape(x["values"])  # Fits that vmap has stacked have axes in front.
    sample = Sample(
        x=documents.array(x, "values", *stack, rows),
        y=documents.array(response, "values", *stack, rows),
        weight=documents.array(document, "weights", *stack, rows),
        x_scale=documents.scale(x, *stack),
        y_scale=documents.scale(response, *stack),
        epoch=None if x["epoch"] is None else np.datetime64(x["epoch"]),
    )
    return Setting(
        sample=sample,
        tau=np.asarray(document["tau"], np.float64),
        bandwidth=np.asarray(document["bandwidth"], np.float64),
        smoothing=documents.optional_array(document, "smoothing"),
        method=LocalMethod(
            loss=documents.look_up(LOSSES, document["loss"], "loss"),
            kernel=document["kernel"],
            degree=document["degree"],
            solver=document["solver"],
        ),
    )
