"""Which items a list may hold."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from dist_iova.data.matrix import EVERYTHING, Parts
from dist_iova.errors import InputError
from dist_iova.inference.id_lists import IdIndex
from dist_iova.models.base import Model
from dist_iova.ops.layers import Head, Ranker, Table


class Filters(NamedTuple):
    hidden: NDArray[np.bool_] | None = None  # for each item, whether it is kept out of every list
    repeats: bool = False
    unknown_allowed: int = 0
    unknown_denied: int = 0

    @classmethod
    def of(cls, items: IdIndex, allow: Any, deny: Any, repeats: bool) -> "Filters":
        if allow is None and deny is None:
            return cls(None, repeats)
        hidden, unknown = np.full(len(items.ids), allow is not None), [0, 0]
        if allow is not None:
            allowed, unknown[0] = items.match(allow, "--allow", needed=True)
            hidden[allowed] = False
        if deny is not None:
            denied, unknown[1] = items.match(deny, "--deny", needed=False)
            hidden[denied] = True
        if hidden.all():
            whole = "item of the run" if allow is None else "known item of --allow"
            raise InputError(f"--deny holds every {whole}, so every list would be empty. Leave some out of it.")
        return cls(hidden, repeats, *unknown)

    @property
    def seen(self) -> Parts:
        """The parts of a user's own row that are kept out of their list."""
        return Parts(0, 0) if self.repeats else EVERYTHING

    @contextmanager
    def applied_to(self, model: Model) -> Iterator[None]:
        """Rankings read a bias as `padded`, which is here a copy with -inf. A fold-in reads the true `values`."""
        if self.hidden is None:
            yield
            return
        # Where a Ranker makes the lists, a head may feed a normaliser, and must stay as it is.
        biases: list[Table] = [part for part in model.modules() if isinstance(part, Ranker)]
        biases = biases or [part.bias for part in model.modules() if isinstance(part, Head)]
        true, held = [bias.padded for bias in biases], model.catalogue.held
        mine = torch.from_numpy(np.flatnonzero(self.hidden[held.start : held.stop])).to(model.catalogue.device)
        try:
            for bias in biases:
                bias.padded = bias.padded.index_fill(0, mine, -torch.inf)
            yield
        finally:
            for bias, padded in zip(biases, true, strict=True):
                bias.padded = padded

    def require_kept(self, model: Model, items: NDArray[np.int64]) -> None:
        """A user's own model may rank by a bias that `applied_to` cannot find."""
        if self.hidden is not None and self.hidden[items[items >= 0]].any():
            raise InputError(
                f"The model {model.settings.name} lists items that were hidden, so --allow and --deny cannot hold. "
                "Let its `lists` rank with its Ranker or, if it has none, with its Head."
            )
