"""What a ranking must leave out. Models pass it on unread, to a `Head` or a `Ranker`."""

from typing import NamedTuple

import torch
from torch import Tensor

from dist_iova.store.rows import Rows


class Constraints(NamedTuple):
    excluded: Rows  # for each user, items that their list may not hold
    denied: Tensor | None = None  # bool, for each item of the catalogue: whether no list may hold it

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
        masked[: len(held)].masked_fill_(self.denied[held.start : held.stop], -torch.inf)
        return masked
