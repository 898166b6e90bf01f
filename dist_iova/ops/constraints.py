"""What a ranking must leave out. Models pass it on unread, to a `Head` or a `Ranker`."""

from typing import NamedTuple

import torch
from torch import Tensor

from dist_iova.store.rows import Rows

_MINUS_INFINITY_BITS = -0x800000  # of a float32, read as an int32


class Constraints(NamedTuple):
    excluded: Rows  # for each user, items that their list may not hold
    denied: Tensor | None = None  # bool, for each item of the catalogue: whether no list may hold it
    hides_history: bool = False  # whether `excluded` has all of the history, whose scores then do not matter

    @property
    def size(self) -> int:
        return self.excluded.size

    def take(self, rows: slice) -> "Constraints":
        return self._replace(excluded=self.excluded.take(rows))

    def masked(self, bias: Tensor, held: range) -> Tensor:
        """Returns the padded `bias` of the items `held`, with -inf for those that are denied."""
        if self.denied is None:
            return bias
        masked = bias.clone()
        # Adds 0 or -inf. On a CPU, `masked_fill` branches at every item and takes eight times as long.
        terms = self.denied[held.start : held.stop].view(torch.uint8).int().mul_(_MINUS_INFINITY_BITS)
        masked[: len(held)] += terms.view(torch.float32)
        return masked
