"""A study's test scores, with their intervals and their tests against the reference."""

from typing import Any

import numpy as np
import pyarrow.parquet as pq

from dist_iova.evaluation.significance import LEVEL, Values, holm, margin, paired_p
from dist_iova.storage.files import reading
from dist_iova.study.folder import Cell, StudyFolder


def summarise(study: StudyFolder, manifest: dict[str, Any], names: list[str]) -> dict[str, Any]:
    """Of the cells that are done on the data sets in `names`. Those that are not are listed under `missing`."""
    scores: list[dict[str, Any]] = []
    missing = []
    for data in names:
        done: dict[str, list[Cell]] = {}
        for label in manifest["data"][data]["arms"]:
            for cell in study.cells(manifest, data, label):
                if cell.read("result"):
                    done.setdefault(label, []).append(cell)
                else:
                    problem = (cell.read("failure") or {}).get("problem")
                    missing.append({"data": data, "label": label, "seed": cell.seed, "problem": problem})
        rows = {
            label: {"data": data, "label": label, "group": manifest["lines"][label]["group"]}
            | {"seeds": [cell.seed for cell in cells], "runs": [str(cell.run) for cell in cells]}
            for label, cells in done.items()
        }
        for metric in manifest["metrics"]:
            for label, figures in _compared(done, metric, manifest["reference"]).items():
                rows[label][metric] = figures
        scores += rows.values()
    return {key: manifest[key] for key in ("title", "reference", "metrics")} | {"scores": scores, "missing": missing}


def _compared(done: dict[str, list[Cell]], metric: str, reference: str) -> dict[str, dict[str, Any]]:
    """A user's score is their mean over the seeds. Holm's family is the distinct models on one data set and metric."""
    by_user, figures = {}, {}
    for label, cells in done.items():
        table = np.stack([_column(cell, metric) for cell in cells])
        by_user[label] = table.mean(0)
        figures[label] = {
            "mean": float(table.mean()),
            "margin": margin(by_user[label]),
            "seed_deviation": float(table.mean(1).std(ddof=1)) if len(cells) > 1 else None,
        }
    if reference not in done:
        return figures
    others = {label: cells[0].arm for label, cells in done.items() if cells[0].arm != done[reference][0].arm}
    p_values = {arm: paired_p(by_user[label], by_user[reference]) for label, arm in others.items()}
    adjusted = dict(zip(p_values, holm(list(p_values.values())), strict=True))
    for label, arm in others.items():
        differences, base = by_user[label] - by_user[reference], figures[reference]["mean"]
        figures[label] |= {
            "difference": float(differences.mean()),
            "difference_margin": margin(differences),
            "change": float(differences.mean()) / base if base else None,
            "p": p_values[arm],
            "p_holm": adjusted[arm],
            "significant": adjusted[arm] < LEVEL,
        }
    return figures


def _column(cell: Cell, metric: str) -> Values:
    with reading(cell.users):
        return np.asarray(pq.ParquetFile(cell.users).read([metric])[metric])
