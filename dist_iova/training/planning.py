"""The memory that a job will need, found from the model's shapes alone, and the layout that follows from it."""

from typing import Any, NamedTuple

import torch
from torch import nn

from dist_iova import models
from dist_iova.config import Config
from dist_iova.errors import InputError
from dist_iova.ops.fast import KEPT_LOGIT_BYTES
from dist_iova.ops.layers import Catalogue, Table
from dist_iova.ops.plain import PlainOps
from dist_iova.parallel.group import Group
from dist_iova.parallel.memory import GIB
from dist_iova.training.saves import COPY_LIMIT_BYTES

LAYOUTS = "users", "items"
_RUNTIME_BYTES = {"cpu": GIB // 2, "cuda": 3 * GIB // 2}  # the libraries, and the tiles of the wide operations
_COPIES_OF_AN_ACTIVATION = 4  # around its non-linearity, going forward and back
_MOST_WORKERS = 1024


class Shape(NamedTuple):
    """In float32 values."""

    per_item: int  # over all tables
    head_width: int
    trunk: int
    per_user: int  # over all layers' outputs
    multinomial: bool

    @classmethod
    def of(cls, config: Config) -> "Shape":
        with torch.device("meta") as meta:
            model = models.build(config, Catalogue(1, PlainOps(), Group(meta)))
        per_item = sum(module.values.numel() for module in model.modules() if isinstance(module, Table))
        per_user = per_item + sum(module.out_features for module in model.modules() if isinstance(module, nn.Linear))
        trunk, head = sum(map(torch.numel, model.parameters())), model.head
        return cls(per_item, head.weight.values.numel(), trunk, per_user, head.likelihood == "multinomial")


class Planner:
    """`config` has its training settings resolved; `summary` is the store's."""

    def __init__(self, config: Config, summary: dict[str, Any]) -> None:
        self._config, self._summary, self._shape = config, summary, Shape.of(config)
        self._batch = min(int(config.train.batch_size), summary["users"])

    def training_bytes(self, layout: str, workers: int) -> int:
        """On the worker that needs most."""
        train, shape, exact = self._config.train, self._shape, self._config.train.head == "exact"
        items, share = self._held(layout, workers), -(-self._batch // workers)
        rows = self._batch if layout == "items" else share
        weights = 4 * (items * shape.per_item + shape.trunk)
        optimizer = getattr(self._config.model, "optimizer", None)
        logit_size = 2 if train.precision == "bf16" else 4
        head = items * shape.head_width * logit_size
        needs = [
            (_RUNTIME_BYTES[train.device] + weights, True),
            (2 * weights, optimizer is None or optimizer.name == "adam"),
            (weights, weights <= COPY_LIMIT_BYTES),  # the best so far
            (weights, exact and layout == "users" and workers > 1),  # the gradient
            (head, exact and train.precision == "bf16"),
            (min(rows * items * logit_size, max(KEPT_LOGIT_BYTES, head)), exact and shape.multinomial),
            (4 * rows * min(train.negatives, items) * 2, not exact),
            (4 * rows * items * _COPIES_OF_AN_ACTIVATION, train.kernels == "plain"),
            (4 * (share * shape.per_user + (rows - share) * shape.per_item) * _COPIES_OF_AN_ACTIVATION, True),
        ]
        return sum(size for size, applies in needs if applies)

    def training_layout(self, workers: int, capacity: int) -> str:
        """Of those that are allowed and fit, the one that moves fewer bytes."""
        wanted, plain = self._config.parallel.layout, self._config.train.kernels == "plain"
        if plain and wanted == "items":
            raise InputError(
                "Setting parallel.layout is 'items', but plain kernels hold the whole catalogue. Use users."
            )
        allowed = ["users"] if plain else [wanted] if wanted != "auto" else self._by_traffic(workers)
        for layout in allowed:
            if self.training_bytes(layout, workers) <= capacity:
                return layout
        need = min(self.training_bytes(layout, workers) for layout in allowed)
        raise InputError(
            f"Training needs about {need / GIB:,.1f} GiB on each of {workers} worker(s), which have "
            f"{capacity / GIB:,.1f} GiB. {self._what_would_fit(workers, capacity, need)}"
        )

    def _held(self, layout: str, workers: int) -> int:
        owners = workers if layout == "items" else 1
        ranks = range(max(owners - 2, 0), owners)  # the last has a longest slice, less its padding
        return max(len(Group(torch.device("cpu"), rank, owners).slice_of(self._summary["items"])) for rank in ranks)

    def _by_traffic(self, workers: int) -> list[str]:
        """For the same widths, `users` exchanges a row for each item with a gradient, and `items` one for each user."""
        summary, rows = self._summary, self._summary["items"]
        if self._config.train.head == "sampled":
            rows = min(rows, self._config.train.negatives + self._batch * summary["train"] // summary["users"])
        return ["items", "users"] if workers > 1 and self._batch < rows else ["users", "items"]

    def _what_would_fit(self, workers: int, capacity: int, need: int) -> str:
        counts = range(workers, _MOST_WORKERS + 1)
        enough = next((count for count in counts if self.training_bytes("items", count) <= capacity), None)
        runtime = _RUNTIME_BYTES[self._config.train.device]
        part = max(capacity - runtime, 0) / (need - runtime)
        smaller = (
            f"layers (model.latent, model.encoder_layers, model.decoder_layers) or a catalogue (prepare --min-item) "
            f"of about {part:.2g} times the size"
        )
        if enough is None:
            return f"It would fit with {smaller}."
        return f"It would fit on {enough} workers of that size with parallel.layout=items, or with {smaller}."
