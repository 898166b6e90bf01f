"""Which items a list may hold."""

from collections.abc import Callable, Mapping
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from dist_iova.errors import InputError
from dist_iova.ingest.spellings import as_known
from dist_iova.models.base import Model
from dist_iova.runs.folder import RunFolder
from dist_iova.serving.histories import Histories, rows_of, union
from dist_iova.serving.id_index import IdIndex, is_collection, spelt
from dist_iova.serving.item_table import ItemTable
from dist_iova.store.ids import positions
from dist_iova.store.matrix import Matrix


class Filters(NamedTuple):
    denied: NDArray[np.bool_] | None = None  # for each item, whether it is kept out of every list
    repeats: bool = False
    excluded: Histories | None = None  # for some users, items that are kept out of their own lists
    groups: NDArray[np.int32] | None = None  # for each item, which of a user's several lists it belongs to
    unknown_allowed: int = 0
    unknown_denied: int = 0
    unknown_excluded: int = 0

    def narrowed(self, items: IdIndex, allow: Any, deny: Any) -> "Filters":
        """Returns filters that also keep out what `allow` lacks and what `deny` holds."""
        if allow is None and deny is None:
            return self
        if isinstance(deny, Mapping):
            raise InputError("deny takes items that no user may get, but it is a mapping. Give that as exclude=.")
        denied, unknown = np.full(len(items.ids), allow is not None), [0, 0]
        if allow is not None:
            allowed, unknown[0] = items.match(allow, "The allow list", needed=True)
            denied[allowed] = False
        if deny is not None:
            named, unknown[1] = items.match(deny, "The deny list", needed=False)
            denied[named] = True
        return self._denying(denied)._replace(unknown_allowed=unknown[0], unknown_denied=unknown[1])

    def by_columns(self, table: Callable[[], ItemTable], where: Any, per: str | None = None) -> "Filters":
        """Returns filters that keep only the items `where` names, and that make a list for each value of `per`."""
        filters = self._denying(~table().matching(where)) if where else self
        if per is None:
            return filters
        groups = table().groups(per)
        return filters._denying(groups < 0)._replace(groups=groups)

    def _denying(self, denied: NDArray[np.bool_]) -> "Filters":
        if self.denied is not None:
            denied |= self.denied
        if denied.all():
            raise InputError("The filters allow no item, so every list would be empty. Widen them.")
        return self._replace(denied=denied)

    def excluding(self, run: RunFolder, items: IdIndex, pairs: Any, users: pa.Array) -> "Filters":
        """Returns filters that also keep out `pairs`: a log, or a mapping from some of `users` to lists of items."""
        if isinstance(pairs, Mapping):
            lists = {spelt(user): list(ids) if is_collection(ids) else ids for user, ids in pairs.items()}
            excluded, named = Histories.of_lists(items, lists), chain(*lists.values())
        else:
            excluded, named = _read_pairs(run, items, users, pairs)
        unknown = items.match(named, "The exclusion list", needed=False).unknown
        unknown += IdIndex(users, "user").match(excluded.ids, "The exclusion list", needed=False).unknown
        return self._replace(excluded=excluded, unknown_excluded=unknown) if len(excluded.ids) else self

    def hidden(self, histories: Histories) -> Matrix | None:
        """Returns the items that each user's list may not hold, their own history apart."""
        if self.excluded is None:
            return histories.disliked
        users = positions(histories.ids, self.excluded.ids).astype(np.int64)
        return union(histories.disliked, rows_of(self.excluded.matrix, users))

    def require_obeyed(self, model: Model, items: NDArray[np.int64]) -> None:
        """Refuses lists that hold a denied item, as those of a user's own model may."""
        if self.denied is not None and self.denied[items[items >= 0]].any():
            raise InputError(
                f"The model {model.settings.name} lists items that were denied, so --allow and --deny cannot hold. "
                "Let its `lists` pass its constraints to its Ranker or, if it has none, to its Head."
            )


def _read_pairs(run: RunFolder, items: IdIndex, users: pa.Array, source: Any) -> tuple[Histories, Any]:
    """Returns every pair of a log, whatever its rating, and the item ids that it names. It may have no rows."""
    from dist_iova.ingest.columns import ColumnChooser, LogOptions
    from dist_iova.ingest.events import read_events
    from dist_iova.ingest.text import NoEventsError

    layout = {role: run.data.columns.get(role, {}) | {"position": place} for place, role in enumerate(("user", "item"))}
    try:
        with read_events(source, ColumnChooser(LogOptions(), layout, timed=False)) as events:
            batches = [np.stack([batch.user, batch.item]) for batch in events.batches()]
    except NoEventsError:
        return Histories.of_lists(items, {}), []
    user_ids, item_ids = as_known(events.user_ids, users), as_known(events.item_ids, items.ids)
    owners, indices = np.concatenate([np.zeros((2, 0), np.int32), *batches], 1)
    lengths = np.bincount(owners, minlength=len(user_ids))
    pairs = Matrix.of_events(Matrix.from_lengths(lengths[:, None], indices, len(item_ids)))
    matrix = pairs.renumbered(positions(item_ids, items.ids), len(items.ids))
    return Histories(user_ids, matrix, matrix.items), item_ids
