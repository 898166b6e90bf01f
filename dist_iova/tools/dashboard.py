"""The W&B workspace for a project's runs."""

from typing import Any

from dist_iova.config import CUTOFFS
from dist_iova.errors import DistIovaError, InputError

_ACTIVITIES = "data", "autoencoder", "discriminator", "communication", "evaluation", "saving"

SECTIONS: dict[str, dict[str, list[str]]] = {
    "Throughput": {
        "Users a second": ["users_per_second"],
        "Seconds by phase": [f"seconds/{activity}" for activity in _ACTIVITIES],
        "Bytes reduced a step": ["workers/bytes_reduced_per_step"],
    },
    "Workers": {
        "Peak memory, GiB": ["workers/peak_memory_gib"],
        "Slowest worker's time over the mean": ["workers/slowest_over_mean"],
        "Slowest worker, and how many there are": ["workers/slowest", "workers/count"],
    },
    "Losses": {
        "Loss": ["autoencoder/loss"],
        "Reconstruction": ["autoencoder/reconstruction"],
        "KL to the standard normal, and mean T": ["autoencoder/kl0", "autoencoder/mean_t"],
    },
    "Discriminator health": {
        "Accuracy (1 is saturated)": ["discriminator/accuracy"],
        "Loss (1.386 is chance)": ["discriminator/loss"],
    },
    "Validation": {
        title: [f"validation/{metric}@{k}" for k in CUTOFFS]
        for title, metric in (("NDCG", "ndcg"), ("Recall", "recall"), ("Coverage", "coverage"))
    },
}


def workspace(entity: str, project: str) -> Any:
    """Build the workspace, which needs no server."""
    from wandb_workspaces import workspaces
    from wandb_workspaces.reports.v2 import LinePlot

    sections = [
        workspaces.Section(
            name=name, is_open=True, panels=[LinePlot(title=title, x="epoch", y=keys) for title, keys in plots.items()]
        )
        for name, plots in SECTIONS.items()
    ]
    by_time = LinePlot(title="NDCG@10 by seconds of training", x="elapsed_seconds", y=["validation/ndcg@10"])
    sections[-1].panels.append(by_time)
    return workspaces.Workspace(entity=entity, project=project, name="dist_iova", sections=sections)


def publish(entity: str, project: str) -> str:
    """Save it as a new view, and return its address."""
    import wandb

    if not wandb.login(prompt=False, verify=False):
        raise InputError("No W&B key was found. Set WANDB_API_KEY, or run `wandb login`.")
    view = workspace(entity, project)
    try:
        return str(view.save().url)
    except Exception as error:
        raise DistIovaError(f"W&B did not save the dashboard in {entity}/{project}: {error}") from None
