"""Writes a run's scoring as an ONNX model."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from onnxscript.ir.passes import common as passes
from torch import Tensor

from dist_iova.errors import InputError
from dist_iova.exporting.tracing import Scorer
from dist_iova.models.base import Model
from dist_iova.ops.constraints import Constraints
from dist_iova.ops.precision import tensor_cores
from dist_iova.runs.folder import RunFolder
from dist_iova.store.rows import Rows

OPSET = 18


def write_onnx(run: RunFolder, model: Model, path: Path) -> None:
    """`model` is the run's, as it serves. Weights of over 1.5 GiB go to a second file, with `.data` added."""
    example = torch.tensor([[0, 1, 2], [3, -1, -1]])
    try:
        scorer = Scorer(run).eval()
        _require_same_scores(scorer(example), example, model)  # the call also fills the model's caches
        with _quiet():
            # The optimiser would drop small constants that keep a division finite. A runtime has its own.
            program = torch.onnx.export(
                scorer,
                (example,),
                input_names=["history"],
                output_names=["scores"],
                dynamic_shapes=({0: "batch", 1: "length"},),
                opset_version=OPSET,
                optimize=False,
                verbose=False,
            )
        assert program is not None
        if any(isinstance(size, int) for size in program.model.graph.inputs[0].shape or ()):
            raise ValueError("its code fixes the size of the batch")
    except (RuntimeError, ValueError, TypeError, IndexError, AttributeError) as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0][:200]
        raise InputError(
            f"The model {model.settings.name} cannot be traced to ONNX: {cause}. "
            "Leave it out with --only, or set `traceable = False` in its class."
        ) from error
    # The metadata is stack traces, with this machine's paths.
    for tidy in (passes.RemoveUnusedNodesPass(), passes.ClearMetadataAndDocStringPass()):
        tidy(program.model)
    program.save(path)


def _require_same_scores(traced: Tensor, example: Tensor, model: Model) -> None:
    known, device = (example >= 0) & (example < model.catalogue.items), model.catalogue.device
    history = Rows.of_lengths(example[known].to(device, torch.int32), known.sum(1).to(device)).as_cold_users()
    with torch.no_grad(), tensor_cores(False):
        items, scores = (tensor.cpu() for tensor in model.lists(history, Constraints(history), 100))
    errors = (traced.gather(1, items.clamp(min=0)) - scores)[items >= 0]
    if not (errors.abs() <= 1e-3 * (1 + scores[items >= 0].abs())).all():
        raise ValueError("its traced scores differ from those that it serves")


@contextmanager
def _quiet() -> Iterator[None]:
    """The exporter warns of torchvision's absence, and of its own deprecations."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.setLevel(level)
