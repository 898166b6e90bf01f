"""Writes a run's scoring as an ONNX model."""

import logging
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from onnx import TensorProto
from onnxscript import ir
from onnxscript.ir.passes import common as passes
from torch import Tensor

from dist_iova.errors import InputError
from dist_iova.exporting.tracing import Scorer
from dist_iova.models.base import Model
from dist_iova.ops.constraints import Constraints
from dist_iova.ops.interface import Ranking
from dist_iova.ops.precision import tensor_cores
from dist_iova.runs.folder import RunFolder
from dist_iova.store.rows import Rows

OPSET = 18
_EXAMPLE = [[0, 1, 2], [3, -1, -1]]
_DEFAULTS = {"times": (torch.nan, torch.float64), "weights": (1.0, torch.float32)}
_MOST_INLINE_BYTES = 1536 << 20  # a protobuf message holds 2 GiB


@torch.no_grad()
def rank_example(model: Model) -> Ranking:
    """Returns the served lists that the traced model must reproduce."""
    example, device = torch.tensor(_EXAMPLE), model.catalogue.device
    known = (example >= 0) & (example < model.catalogue.items)
    history = Rows.of_lengths(example[known].to(device, torch.int32), known.sum(1).to(device)).as_cold_users()
    history = history._replace(
        events=history._replace(times=torch.full_like(history.items, torch.nan, dtype=torch.float64))
    )
    with tensor_cores(False):
        return Ranking(*(tensor.cpu() for tensor in model.lists(history, Constraints(history), 100)))


def write_onnx(run: RunFolder, served: Ranking, path: Path) -> None:
    """Traces the run's model, checks it against `rank_example`'s lists, and saves it."""
    example = torch.tensor(_EXAMPLE)
    try:
        scorer = Scorer(run).eval()
        defaults = _DEFAULTS if scorer.reads_events else {}
        inputs = example, *(torch.full(example.shape, value, dtype=dtype) for value, dtype in defaults.values())
        _require_same_scores(scorer(*inputs), served)  # the call also fills the model's caches
        with _quiet():
            # The optimiser would drop small constants that keep a division finite. A runtime has its own.
            program = torch.onnx.export(
                scorer,
                inputs,
                input_names=["history", *defaults],
                output_names=["scores"],
                dynamic_shapes=[{0: "batch", 1: "length"}] * len(inputs),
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
            f"The model {run.config.model.name} cannot be traced to ONNX: {cause}. "
            "Leave it out with --only, or set `traceable = False` in its class."
        ) from error
    # The metadata is stack traces, with this machine's paths.
    for tidy in (passes.RemoveUnusedNodesPass(), passes.ClearMetadataAndDocStringPass()):
        tidy(program.model)
    # An input that is also an initializer may be left out.
    for given, (name, (value, dtype)) in zip(program.model.graph.inputs[1:], defaults.items(), strict=True):
        given.shape = ir.Shape([f"{name}_batch", f"{name}_length"])
        given.const_value = ir.tensor(torch.full((1, 1), value, dtype=dtype).numpy(), name=name)
        program.model.graph.register_initializer(given)
    _save(program, path)


def _save(program: torch.onnx.ONNXProgram, path: Path) -> None:
    """Saves the weights without copying them. Over 1.5 GiB, they go to a second file, with `.data` added."""
    weights: dict[str, Any] = {name: value.const_value for name, value in program.model.graph.initializers.items()}
    if sum(tensor.nbytes for tensor in weights.values()) > _MOST_INLINE_BYTES:
        program.save(path, external_data=True)
        return
    # Serialising them would make three copies. Protobuf merges concatenated messages, so each is appended as a
    # model of its own, which holds only graph (field 7) > initializer (5) > raw_data (9).
    program.save(path, include_initializers=False)
    with path.open("r+b") as file:
        file.seek(0, os.SEEK_END)
        for name, tensor in weights.items():
            head = TensorProto(name=name, data_type=tensor.dtype, dims=tensor.shape.numpy()).SerializeToString()
            head += _field(9, tensor.nbytes)
            for number in (5, 7):
                head = _field(number, len(head) + tensor.nbytes) + head
            file.write(head)
            tensor.tofile(file)


def _field(number: int, size: int) -> bytes:
    """Returns the protobuf header of a field of `size` bytes: its tag, then the size at seven bits a byte."""
    *low, last = (size >> shift & 0x7F for shift in range(0, max(size.bit_length(), 1), 7))
    return bytes([number << 3 | 2, *(bits | 0x80 for bits in low), last])


def _require_same_scores(traced: Tensor, served: Ranking) -> None:
    items, scores = served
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
