"""A loaded run, which serves histories with nothing but its own folder."""

import logging
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from dist_iova.data.columns import ColumnChooser, LogOptions
from dist_iova.data.ids import as_text, positions
from dist_iova.data.matrix import EVERYTHING, Matrix
from dist_iova.errors import InputError
from dist_iova.inference.serve import check_k, ranked_tables, require_serves_strangers
from dist_iova.parallel.group import Group
from dist_iova.runs.folder import RunFolder

log = logging.getLogger(__name__)


class Recommender:
    def __init__(self, run: RunFolder, device: torch.device) -> None:
        self.run, self._group = run, Group(device)
        self.model = run.load_model(self._group)

    def recommend(self, histories: Any, k: int = 10) -> pa.Table:
        """The k best unseen items for each history, as a table of `user, item, rank, score`.

        `histories` maps users to their item ids, or is a list of such lists (the users are then 0, 1, ...), or is a
        log as `prepare` takes it. Items that the run does not know are passed over.
        """
        check_k(k)
        require_serves_strangers(self.run)
        if isinstance(histories, list | tuple):
            histories = dict(enumerate(histories))
        user_ids, matrix = self._from_lists(histories) if isinstance(histories, Mapping) else self._from_log(histories)
        if not matrix.users:
            raise InputError("No history was given. Give at least one, such as {'ann': ['item-1', 'item-2']}.")
        if unknown := int((matrix.lengths(EVERYTHING) == 0).sum()):
            log.warning(
                "%d of %d histories hold no known item, and get the list of an empty one.", unknown, matrix.users
            )
        item_ids = self.run.item_ids
        return pa.concat_tables(ranked_tables(self.model, matrix, user_ids, item_ids, k, self._group, strangers=True))

    @cached_property
    def _item_index(self) -> dict[str, int]:
        return {text: index for index, text in enumerate(as_text(self.run.item_ids).to_pylist())}

    def _from_lists(self, histories: Mapping[Any, Any]) -> tuple[pa.Array, Matrix]:
        lengths, indices = [], []
        for user, items in histories.items():
            if isinstance(items, str | bytes) or hasattr(items, "columns") or not isinstance(items, Iterable):
                raise InputError(
                    f"The history of user {user!r} is a {type(items).__name__}. Give a list of item ids for each user."
                )
            known = {self._item_index.get(_text(item), -1) for item in items} - {-1}
            lengths.append(len(known))
            indices += sorted(known)
        matrix = Matrix.from_lengths(np.array(lengths)[:, None], np.array(indices, np.int32), len(self._item_index))
        try:
            return pa.array(histories.keys()), matrix
        except (pa.ArrowException, OverflowError):  # of mixed types, or past int64
            return pa.array(map(_text, histories)), matrix

    def _from_log(self, source: Any) -> tuple[pa.Array, Matrix]:
        from dist_iova.data.logs import read_log
        from dist_iova.data.split import split

        events, item_ids = read_log(source, ColumnChooser(LogOptions(), self.run.data["columns"])), self.run.item_ids
        matrix = split(events.matrix, hold_out=False, seed=0)
        return events.user_ids, matrix.renumbered(positions(events.item_ids, item_ids), len(item_ids))


def _text(raw: Any) -> str:
    """As the log reader spells an id: a data frame's 7.0 is 7."""
    value = raw.item() if isinstance(raw, np.generic | torch.Tensor) else raw
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)
