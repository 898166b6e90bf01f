"""The section that shows a few users' recent items beside their lists."""

import numpy as np

from dist_iova import api
from dist_iova.reporting.content import Section
from dist_iova.reporting.maps import Titles
from dist_iova.runs.folder import RunFolder
from dist_iova.serving.item_table import ItemTable
from dist_iova.store.folder import Store
from dist_iova.store.ids import as_text
from dist_iova.store.matrix import TRAIN
from dist_iova.study.tables import TEXT, Table

_USERS, _ITEMS = 4, 5


def stored_titles(run: RunFolder, store: Store) -> Titles:
    """Return the titles that `prepare --items` kept."""
    table = ItemTable.of(run, store)
    if table.table is None or not table.table.num_columns:
        return {}
    ids, titles = as_text(run.served.item_ids).to_pylist(), table.shown(None, titles=True)["title"].to_pylist()
    return {item: title for item, title in zip(ids, titles, strict=True) if title}


def example_lists(run: RunFolder, store: Store, titles: Titles) -> Section:
    loaded = api.load(run.path, data=store.path, device="cpu", unfinished=True)
    chosen = np.random.default_rng(0).permutation(store.matrix.users)[:_USERS]
    histories = loaded.look_up(store.user_ids.take(chosen).to_pylist())
    (lists,), _ = loaded.rank(histories, _ITEMS, loaded.filters)
    events, ids = histories.matrix.events or histories.matrix, as_text(loaded.items.ids)

    def names(items: list[int]) -> list[str]:
        found = [ids[item].as_py() for item in items if item >= 0]
        return [*(titles.get(item, item) for item in found), *[""] * _ITEMS][:_ITEMS]

    rows: list[tuple[str, ...]] = []
    for user, bounds, listed in zip(as_text(histories.ids), events.bounds(lists.users), lists.items, strict=True):
        recent = list(dict.fromkeys(events.indices[bounds[TRAIN.start] : bounds[TRAIN.stop]][::-1].tolist()))
        rows += zip([user.as_py()] * _ITEMS, names(recent[:_ITEMS]), names(listed.tolist()), strict=True)
    had = "some of their items" if events.times is None else "their items, newest first"
    table = Table("Example lists", dict.fromkeys(("user", had, "their list"), TEXT), rows)
    return Section("Example lists", "For a few users, drawn at random.", tables={"examples": table})
