"""A model beside baselines on the same users: the scores, and its lead with a paired interval."""

import re
from collections.abc import Mapping

import numpy as np
import torch

from dist_iova.evaluation.ranking import score_test
from dist_iova.evaluation.significance import Values, margin
from dist_iova.models.base import Model
from dist_iova.parallel.group import Group
from dist_iova.store.folder import Store
from dist_iova.store.matrix import TRAIN

METRIC = "ndcg@10"


def score_beside(
    model: Model, baselines: Mapping[str, Model], store: Store, group: Group, repeats: bool
) -> dict[str, float]:
    """Return the model's test metrics, and under keys such as `short/recent-pop/lead` how it compares."""

    def scored(model: Model) -> tuple[dict[str, float], Values, Values]:
        means, users, tally = score_test(model, store, group, repeats=repeats, by_user=True)
        values = group.all_reduce(tally.of_users(torch.from_numpy(users))[METRIC].contiguous().to(group.device))
        # A user who is only in a test file has no history, and scores 0 under every model.
        unknown = 0, store.summary.unknown_test_users
        return means, np.pad(values.cpu().numpy(), unknown), np.pad(store.matrix.lengths(TRAIN)[users], unknown)

    result, own, lengths = scored(model)
    others = {name: scored(baseline)[1] for name, baseline in baselines.items()}
    longest_short = result["short/longest_history"] = int(np.median(lengths))
    groups = {"": lengths >= 0, "short/": lengths <= longest_short, "long/": lengths > longest_short}
    for prefix, chosen in groups.items():
        if not chosen.any():
            continue
        if prefix:
            result |= {f"{prefix}users": int(chosen.sum()), f"{prefix}{METRIC}": float(own[chosen].mean())}
        for name, values in others.items():
            leads = (own - values)[chosen]
            found = {METRIC: float(values[chosen].mean()), "lead": float(leads.mean()), "margin": margin(leads)}
            result |= {f"{prefix}{name}/{key}": value for key, value in found.items() if value is not None}
    return result


def comparison_table(metrics: Mapping[str, float]) -> list[list[str]]:
    """Return what `evaluate` found as a header and rows of text, or nothing if it had no baselines."""
    names = [key.removesuffix("/lead") for key in metrics if key.endswith("/lead") and key.count("/") == 1]
    if not names:
        return []
    short = metrics["short/longest_history"]
    labels = {"": "All", "short/": f"Up to {short:,} items", "long/": f"Over {short:,} items"}
    for key in metrics:
        if earlier := re.fullmatch(r"(earlier-(\d+)/)users", key):
            labels[earlier[1]] = f"All, {earlier[2]} period{'s' * (earlier[2] != '1')} earlier"
    table = [["Histories", "Users", "Run", *(title for name in names for title in (name, f"Lead over {name}"))]]
    for prefix, label in labels.items():
        if f"{prefix}users" in metrics:
            table.append([label, f"{metrics[f'{prefix}users']:,}", f"{metrics[f'{prefix}{METRIC}']:.4f}"])
            for name in names:
                score, lead, half = (metrics.get(f"{prefix}{name}/{key}") for key in (METRIC, "lead", "margin"))
                table[-1] += [f"{score:.4f}", f"{lead:+.4f}" + ("" if half is None else f" ± {half:.4f}")]
    return table
