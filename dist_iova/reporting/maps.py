"""The section that maps and clusters a sample of a run's item and user vectors."""

import os
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.cluster.vq import kmeans2

from dist_iova.errors import InputError
from dist_iova.reporting.content import Map, Point, Section
from dist_iova.runs.folder import RunFolder
from dist_iova.serving.vectors import run_vectors
from dist_iova.store.folder import Store
from dist_iova.store.ids import as_text
from dist_iova.store.matrix import EVERYTHING
from dist_iova.study.tables import TEXT, Table

MOST_POINTS, CLUSTERS, _EXAMPLES = 1200, 8, 4

Vectors = NDArray[np.floating[Any]]
Titles = Mapping[str, str]


def read_titles(path: str | os.PathLike[str], reading: Mapping[str, Any]) -> Titles:
    """Return the titles in a table's second column, by the ids in its first. A header matches no item."""
    from dist_iova.ingest.columns import LogOptions
    from dist_iova.ingest.id_lists import read_item_table

    table = read_item_table(path, LogOptions.of({"item": 0, "header": False, "trim": False, **reading}))
    if table.num_columns < 2:
        raise InputError(f"--titles {path} has one column. Give ids and then titles, or the file's --sep.")
    return {item: title for item, title in zip(table[0].to_pylist(), table[1].to_pylist(), strict=True) if title}


def vector_maps(run: RunFolder, store: Store | None, titles: Titles, whose: str) -> Section:
    """Map the items and, if the store is at hand, the users."""
    rng, counts = np.random.default_rng(0), run.served.item_counts
    items = (rng.permutation(len(run.served.item_ids)) if counts is None else np.argsort(-counts, kind="stable"))[
        :MOST_POINTS
    ]
    names = [titles.get(each, each) for each in as_text(run.served.item_ids.take(items)).to_pylist()]
    users = None if store is None else np.sort(rng.permutation(store.matrix.users)[:MOST_POINTS])
    vectors, user_vectors = run_vectors(run, store, users)
    vectors = vectors[items]
    chosen = f"{len(items):,} items at random" if counts is None else f"The {len(items):,} most used items"
    item_map, members = mapped(chosen, vectors, names)
    rows = [[number, len(own), _listed(names, own)] for number, own in enumerate(members, 1)]
    note = (
        f"The vectors of {whose}, scaled to unit length and drawn on their first two principal components. "
        "Clusters are by k-means on the whole vectors, so they may overlap here. Point at a dot for its name."
    )
    section = Section("Items and users", note, maps=[item_map])
    section.tables["item-clusters"] = Table("Item clusters", {"cluster": "d", "items": ",d", "examples": TEXT}, rows)
    if store is None or users is None or user_vectors is None:
        section.note += " Users are left out, because the store is not at hand."
        return section

    lengths = store.matrix.lengths(EVERYTHING)[users]
    ids = as_text(store.user_ids.take(users)).to_pylist()
    user_map, members = mapped(f"{len(users):,} users at random", user_vectors, ids)
    rows = []
    for number, own in enumerate(members, 1):
        affinity = vectors @ (user_vectors[own].mean(0) - user_vectors.mean(0))
        rows.append([number, len(own), np.median(lengths[own]), _listed(names, np.argsort(-affinity))])
    columns = {"cluster": "d", "users": ",d", "median events": ",.0f"}
    columns["items that it favours more than others do"] = TEXT
    section.maps.append(user_map)
    section.tables["user-clusters"] = Table("User clusters", columns, rows)
    return section


def _listed(names: list[str], places: NDArray[np.intp]) -> str:
    return " · ".join(names[place] for place in places[:_EXAMPLES])


def mapped(caption: str, vectors: Vectors, names: list[str]) -> tuple[Map, list[NDArray[np.intp]]]:
    """Return the map, and each cluster's members, largest cluster first."""
    unit = vectors.astype(np.float64) / np.linalg.norm(vectors, axis=1, keepdims=True).clip(min=1e-12)
    unit -= unit.mean(0)
    left, strengths, _ = np.linalg.svd(unit, full_matrices=False)
    plane = np.pad(left * strengths, ((0, 0), (0, 1)))[:, :2]
    low, high = plane.min(0), plane.max(0)
    plane = 0.5 + (plane - (low + high) / 2) / max((high - low).max(), 1e-12)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "One of the clusters is empty")
        found = kmeans2(unit, min(CLUSTERS, len(np.unique(unit.round(6), axis=0))), 30, minit="++", seed=0)[1]
    members = sorted((np.flatnonzero(found == each) for each in np.unique(found)), key=len, reverse=True)
    cluster = {int(place): number for number, own in enumerate(members) for place in own}
    points = [Point(x, y, cluster[place], names[place]) for place, (x, y) in enumerate(plane)]
    shown = np.square(strengths[:2]).sum() / max(np.square(strengths).sum(), 1e-12)
    return Map(f"{caption}: {shown:.0%} of the variance", points), members
