"""Which items a list may hold."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dist_iova.errors import InputError
from dist_iova.models.base import Model
from dist_iova.serving.id_lists import IdIndex
from dist_iova.store.matrix import EVERYTHING, Parts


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

    def require_kept(self, model: Model, items: NDArray[np.int64]) -> None:
        """A user's own model may ignore its constraints."""
        if self.hidden is not None and self.hidden[items[items >= 0]].any():
            raise InputError(
                f"The model {model.settings.name} lists items that were hidden, so --allow and --deny cannot hold. "
                "Let its `lists` rank with its Ranker or, if it has none, with its Head."
            )
