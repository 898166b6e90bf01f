"""The columns of `prepare --items`, for filtering, grouping and naming a run's items."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from dist_iova.errors import InputError
from dist_iova.runs.folder import RunFolder
from dist_iova.serving.id_index import is_collection, spelt
from dist_iova.store.folder import Store
from dist_iova.store.ids import positions

_TITLE_COLUMNS = "title", "name", "productname", "itemname", "description"


@dataclass(frozen=True)
class ItemTable:
    """A row of text for each of the served run's items. A value that is missing is null."""

    table: pa.Table | None
    _coded: dict[str, tuple[NDArray[np.int32], dict[str, int]]] = field(default_factory=dict)

    @classmethod
    def of(cls, run: RunFolder, store: Store | None = None) -> "ItemTable":
        """Reads the table of `store` if that has one, and else of the run's own store."""
        if store is None or (store.item_table is None and store.hash != run.data.hash):
            store = run.training_store()
        if store.item_table is None:
            return cls(None)
        rows = positions(run.served.item_ids, store.item_ids)
        return cls(store.item_table.drop_columns("item").take(pa.array(rows, mask=rows < 0)).combine_chunks())

    def matching(self, where: Any) -> NDArray[np.bool_]:
        """Returns which items have, in each column that `where` names, its value or one of its values."""
        if not isinstance(where, Mapping):
            raise InputError(f"where is a {type(where).__name__}. Give a mapping, such as {{'category': 'Toys'}}.")
        matches = np.ones(len(self._whole()), bool)
        for name, given in where.items():
            codes, known = self._code(name)
            values = list(map(spelt, given if is_collection(given) else [given]))
            for value in values:
                if value not in known:
                    some = ", ".join(repr(each[:40]) for each in islice(known, 5))
                    raise InputError(
                        f"No item has the {name} {value[:100]!r}. Give one that some have, such as {some}."
                    )
            matches &= np.isin(codes, [known[value] for value in values])
        return matches

    def groups(self, name: str) -> NDArray[np.int32]:
        """Returns a number for each item's value in a column, in the order of the values, or -1 if it has none."""
        return self._code(name)[0]

    def shown(self, per: str | None, titles: bool) -> dict[str, pa.Array]:
        """Returns the columns that lists gain. The titles are the column of a usual name, or else the first."""
        names = self._whole().column_names
        stems = {name.lower().replace("_", "").replace(" ", ""): name for name in names}
        title = next((stems[stem] for stem in _TITLE_COLUMNS if stem in stems), names[0])
        shown = {} if per is None else {per: self._column(per)}
        return shown | ({"title": self._column(title)} if titles else {})

    def _code(self, name: str) -> tuple[NDArray[np.int32], dict[str, int]]:
        if name not in self._coded:
            column = self._column(name)
            values = column.drop_null().unique().sort()
            self._coded[name] = positions(column, values), {text: code for code, text in enumerate(values.to_pylist())}
        return self._coded[name]

    def _column(self, name: str) -> pa.Array:
        if name not in (names := self._whole().column_names):
            raise InputError(f"The table of items has no column {str(name)[:100]!r}. Give one of {', '.join(names)}.")
        return self._whole()[name].chunk(0).cast(pa.large_string())

    def _whole(self) -> pa.Table:
        if self.table is None or not self.table.num_columns:
            raise InputError("The run's store has no columns of items. Prepare it with --items FILE.")
        return self.table
