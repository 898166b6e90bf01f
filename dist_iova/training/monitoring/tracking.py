"""Mirrors a run's metrics to Weights & Biases. `metrics.jsonl` is the record, so nothing here may end a run."""

import logging
from functools import partial
from pathlib import Path
from typing import Any, Self

from dist_iova.config import TrackingSettings
from dist_iova.evaluation.metrics import higher_is_better
from dist_iova.storage.files import Location
from dist_iova.training.events import EpochEnded, Event, Started

log = logging.getLogger(__name__)

PATIENCE_SECONDS = 20


def start_wandb(settings: TrackingSettings, folder: Location, run_id: str, config: dict[str, Any]) -> Any:
    """Start or resume a W&B run and return it. One that cannot be online is kept offline."""
    import wandb

    mode = settings.wandb
    # Without a key, `init` would stop to ask for one.
    if mode == "online" and not wandb.login(prompt=False, verify=False):
        log.warning("No W&B key was found, so the run is kept offline. Set WANDB_API_KEY, or `wandb sync` it later.")
        mode = "offline"
    init = partial(
        wandb.init,
        project=settings.project,
        entity=settings.entity,
        name=folder.name,
        id=run_id,
        resume="allow",
        dir=folder if isinstance(folder, Path) else None,
        allow_val_change=True,
        config=config,
        reinit="create_new",
        settings=wandb.Settings(
            console="off",
            quiet=True,
            init_timeout=PATIENCE_SECONDS,
            finish_timeout=PATIENCE_SECONDS,
            x_transaction_log_flush_interval=0.5,  # or a killed process loses its last 15 seconds
        ),
    )
    try:
        return init(mode=mode)
    except Exception as error:
        if mode == "offline":
            raise
        log.warning("W&B could not start online (%s), so the run is kept offline. `wandb sync` sends it.", error)
        return init(mode="offline", id=f"{run_id}-offline")  # the failed start still holds its id


class WandbMirror:
    def __init__(self, settings: TrackingSettings, folder: Location) -> None:
        self._settings, self._folder = settings, folder
        self._enabled = settings.wandb != "disabled"
        self._run: Any = None
        self._last_epoch, self._defined = 0.0, {"epoch"}

    def __call__(self, event: Event) -> None:
        if not self._enabled:
            return
        try:
            # Workers that were restarted announce themselves again, and repeat the epochs since their checkpoint.
            if isinstance(event, Started) and self._run is None:
                config = {**event.config.model_dump(mode="json"), "execution": event.execution.model_dump()}
                self._run = start_wandb(self._settings, self._folder, event.run_id, config)
            elif isinstance(event, EpochEnded) and event.record["epoch"] > self._last_epoch:
                self._log(event)
        except Exception as error:
            self._enabled = False
            log.warning("W&B failed (%s). Training goes on, and metrics.jsonl has every epoch.", error)

    def _log(self, event: EpochEnded) -> None:
        # Key by key, because W&B does not prefer the narrower of two patterns that match.
        for key in event.record.keys() - self._defined:
            best = "max" if higher_is_better(key) else "min"
            self._run.define_metric(key, step_metric="epoch", summary=best if key.startswith("validation/") else None)
            self._defined.add(key)
        self._last_epoch = event.record["epoch"]
        self._run.log(event.record)
        self._run.summary["best_epoch"] = event.best_epoch

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: type[BaseException] | None, *details: object) -> None:
        try:
            if self._run is not None:
                self._run.finish(exit_code=int(failure is not None))
        except Exception as error:
            log.warning("W&B failed to finish (%s). The run folder is complete.", error)
