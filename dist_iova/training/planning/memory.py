"""The memory that a job will need, found from the model's shapes alone, and the layout that follows from it."""

import torch
from torch import nn

from dist_iova import models
from dist_iova.config import Config
from dist_iova.errors import InputError
from dist_iova.models.abilities import NeedsScratch
from dist_iova.models.base import Model, Trained
from dist_iova.ops.fast import KEPT_LOGIT_BYTES
from dist_iova.ops.layers import Catalogue, Head, Table
from dist_iova.ops.plain import PlainOps
from dist_iova.parallel.group import Group
from dist_iova.parallel.memory import GIB
from dist_iova.store.manifest import StoreSummary
from dist_iova.training.checkpointer import COPY_LIMIT_BYTES

LAYOUTS = "users", "items"
_RUNTIME_BYTES = {"cpu": GIB // 2, "cuda": 3 * GIB // 2}  # the libraries, and the tiles of the wide operations
_COPIES_OF_AN_ACTIVATION = 4  # around its non-linearity, going forward and back
_BYTES_AN_EVENT = 48  # a solved model has the rows by user and by item, and makes the one from the other
_MOST_WORKERS = 1024


def outline(config: Config, summary: StoreSummary) -> Model:
    """The model with shapes, and no memory."""
    with torch.device("meta") as meta:
        return models.build(config, Catalogue.of(summary, PlainOps(), Group(meta), "fp32"))


def _table_widths(model: nn.Module) -> int:
    return sum(module.values[0].numel() for module in model.modules() if isinstance(module, Table))


class Planner:
    """`config` has its training settings resolved; `summary` is the store's."""

    def __init__(self, config: Config, summary: StoreSummary) -> None:
        self._config, self._summary, self._model = config, summary, outline(config, summary)
        self._batch = min(int(config.train.batch_size), summary.users)
        self._head = next((module for module in self._model.modules() if isinstance(module, Head)), None)

    def weight_bytes(self, layout: str, workers: int, of: nn.Module | None = None) -> int:
        """Of the whole model, or of a part."""
        part = self._model if of is None else of
        whole = sum(tensor.nbytes for tensor in part.state_dict().values())
        return whole - 4 * (self._summary.items - self._held(layout, workers)) * _table_widths(part)

    def training_bytes(self, layout: str, workers: int) -> int:
        """On the worker that needs most."""
        train, model, exact = self._config.train, self._model, self._config.train.head == "exact"
        items, weights = self._held(layout, workers), self.weight_bytes(layout, workers)
        share = -(-self._batch // workers)
        rows = self._batch if layout == "items" else share
        scratch = model.scratch_values(rows) if isinstance(model, NeedsScratch) else 0
        needs = _RUNTIME_BYTES[train.device] + weights + 4 * scratch
        needs += weights * (weights <= COPY_LIMIT_BYTES)  # the best so far
        if not isinstance(model, Trained):
            return needs + _BYTES_AN_EVENT * self._summary.train
        logit_size = 2 if train.precision == "bf16" else 4
        head = items * self._head.weight.values.shape[1] * logit_size if self._head else 0
        keeps_logits = exact and self._head is not None and self._head.likelihood == "multinomial"
        learning = nn.ModuleList(phase.network for phase in model.phases())
        learned = self.weight_bytes(layout, workers, learning)
        outputs = sum(module.out_features for module in learning.modules() if isinstance(module, nn.Linear))
        more = [
            (2 * learned, model.phases()[0].optimizer.name == "adam"),
            (learned, exact and layout == "users" and workers > 1),  # the gradient that is summed
            (learned, not model.fused),  # and autograd's own
            (head, exact and train.precision == "bf16"),
            (min(rows * items * logit_size, max(KEPT_LOGIT_BYTES, head)), keeps_logits),
            (4 * rows * min(train.negatives, items) * 2, not exact),
            (4 * rows * items * _COPIES_OF_AN_ACTIVATION, train.kernels == "plain"),
            (4 * (share * outputs + rows * _table_widths(learning)) * _COPIES_OF_AN_ACTIVATION, True),
        ]
        return needs + sum(size for size, applies in more if applies)

    def training_layout(self, workers: int, capacity: int) -> str:
        """Of those that are allowed and fit, the one that moves fewer bytes."""
        wanted, name = self._config.parallel.layout, self._config.model.name
        if wanted == "items" and not self.can_slice:
            whose = "plain kernels hold" if self._model.fused else f"the model {name} holds"
            raise InputError(f"Setting parallel.layout is 'items', but {whose} the whole catalogue. Use users.")
        allowed = ["users"] if not self.can_slice else [wanted] if wanted != "auto" else self._by_traffic(workers)
        for layout in allowed:
            if self.training_bytes(layout, workers) <= capacity:
                return layout
        need = min(self.training_bytes(layout, workers) for layout in allowed)
        largest = max(self._model.state_dict().values(), key=lambda tensor: tensor.nbytes)
        shape = " × ".join(f"{size:,}" for size in largest.shape)
        raise InputError(
            f"Training needs about {need / GIB:,.1f} GiB on each of {workers} worker(s), which have "
            f"{capacity / GIB:,.1f} GiB. The largest weights of {name} are {shape}, "
            f"or {largest.nbytes / 1e9:,.1f} GB. {self._what_would_fit(workers, capacity, need)}"
        )

    @property
    def can_slice(self) -> bool:
        return self._model.fused and self._config.train.kernels != "plain"

    def _held(self, layout: str, workers: int) -> int:
        owners = workers if layout == "items" else 1
        ranks = range(max(owners - 2, 0), owners)  # the last has a longest slice, less its padding
        return max(len(Group(torch.device("cpu"), rank, owners).slice_of(self._summary.items)) for rank in ranks)

    def _by_traffic(self, workers: int) -> list[str]:
        """For the same widths, `users` exchanges a row for each item with a gradient, and `items` one for each user."""
        summary, rows = self._summary, self._summary.items
        if self._config.train.head == "sampled":
            rows = min(rows, self._config.train.negatives + self._batch * summary.train // summary.users)
        return ["items", "users"] if workers > 1 and self._batch < rows else ["users", "items"]

    def _what_would_fit(self, workers: int, capacity: int, need: int) -> str:
        counts = range(workers, _MOST_WORKERS + 1) if self.can_slice else ()
        enough = next((count for count in counts if self.training_bytes("items", count) <= capacity), None)
        runtime = _RUNTIME_BYTES[self._config.train.device]
        part = max(capacity - runtime, 0) / (need - runtime)
        smaller = f"a model of {part:.2g} times the size: narrower layers, or fewer items (prepare --min-item)"
        more = f"on {enough} workers of that size with parallel.layout=items, or " if enough else ""
        return f"It would fit {more}with {smaller}."
