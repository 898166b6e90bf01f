"""From logs to a store."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dist_iova.cluster.signals import interrupts_reraised
from dist_iova.storage.files import Address
from dist_iova.storage.output import reserve_output

if TYPE_CHECKING:
    from dist_iova.store.folder import Store


@interrupts_reraised()
def prepare(
    source: Any, out: Address, *, test: Any = None, continues: Address | None = None, items: Any = None, **options: Any
) -> Store:
    """Filter and split a log into the store `out`.

    `source` and `test` are each a path, a glob, a folder, a data frame, an Arrow table, a scipy matrix, or a list of
    them. What the store `continues` trained on stays in training. `items` is a table with a row for each item.
    `options` are user, item, rating, time, time_format, weight, event, event_weights, missing, format, sep, encoding,
    header, trim, min_rating, min_user, min_item, split, window, held_out_users and seed.
    """
    from dist_iova.preparing.pipeline import PrepareOptions, prepare_store

    chosen = PrepareOptions.of(options)
    with reserve_output(out, folder=True) as path:
        return prepare_store(source, path, chosen, test, continues, items)


def fetch(name: str, *, cache: str | os.PathLike[str] | None = None, mirror: str | None = None) -> Path:
    """Download a public data set, unless it is in the folder `cache`, and return its ratings file.

    `mirror` is an address that serves the publishers' files under their own names.
    """
    from dist_iova.preparing import fetch

    return fetch.fetch(name, cache=cache, mirror=mirror)
