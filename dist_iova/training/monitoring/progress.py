"""Shows a run on standard error: a bar on a terminal, and in a log a line an epoch, or more for a long one."""

import logging
import time

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

from dist_iova.parallel.link import Notice
from dist_iova.progress import SECONDS_A_LINE
from dist_iova.runs.manifest import Execution, StoredConfig
from dist_iova.training.events import Advanced, EpochEnded, Event, Started

log = logging.getLogger(__name__)


class ProgressDisplay:
    def __init__(self, quiet: bool = False) -> None:
        self._console = Console(stderr=True, quiet=quiet, markup=False, highlight=False, soft_wrap=True)
        self._bar = Progress(
            TextColumn("epoch {task.fields[epoch]}{task.fields[stage]}"),
            BarColumn(),
            TextColumn("{task.fields[rate]:,.0f} users/s"),
            TimeRemainingColumn(),
            TextColumn("left{task.fields[note]}"),
            console=self._console,
            transient=True,
            redirect_stdout=False,
            disable=quiet or not self._console.is_terminal,
        )
        self._task = self._bar.add_task("", epoch=1, stage="", rate=0, note="")
        self._last_line = time.monotonic()
        self._validation_share = 0.0  # of the last epoch's time, so that the bar moves evenly and the time left holds

    def __call__(self, event: Event) -> None:
        match event:
            case Started(_, config, execution, users, epochs, batches, best_epoch, lineage):
                self._users, self._train = users, config.train
                self._print(_describe(config, execution))
                if lineage.refit_of is not None:
                    self._console.print("This is the refit, on the held-out events too.")
                if lineage.warm_start:
                    self._console.print(f"It starts from the weights of {lineage.warm_start.path}.")
                if epochs or batches:
                    more = f" and {batches:,} batches" if batches else ""
                    self._console.print(f"Resuming from the checkpoint after {epochs} epochs{more}.")
                self._bar.reset(self._task, completed=epochs * users)
                self._expect(best_epoch, validated=False)
                self._bar.start()
            case Notice(text):
                log.warning("%s", text)
            case Advanced(epoch, part, stage):
                share, label = self._validation_share, f", {stage} ({part:.0%})"
                done = {"solving": 0, "training": (1 - share) * part, "validating": 1 - share * (1 - part)}[stage]
                self._bar.update(self._task, epoch=epoch, stage=label, completed=(epoch - 1 + done) * self._users)
                self._bar.update(self._task, rate=self._bar.tasks[0].speed or 0)
                if self._bar.disable and time.monotonic() > self._last_line + SECONDS_A_LINE:
                    self._print(f"epoch {epoch}{label}")
            case EpochEnded(record, best_epoch):
                metric = self._train.metric
                score = record.get(f"validation/{metric}")
                metrics = [name for name in record if name.endswith("/loss") or name.startswith("solve/")]
                line = f"epoch {record['epoch']}  "
                line += "".join(f"{name.partition('/')[2]} {record[name]:.5g}  " for name in metrics[:1])
                line += f"{record['users_per_second']:,.0f} users/s"
                seconds = sum(value for name, value in record.items() if name.startswith("seconds/"))
                self._validation_share = record["seconds/evaluation"] / seconds
                if score is not None:
                    line += f"  validation {metric} {score:.4f} (best: epoch {best_epoch})"
                    line += f"  {seconds:.1f} s, {self._validation_share:.0%} validating"
                self._bar.update(self._task, stage="", completed=record["epoch"] * self._users)
                self._expect(best_epoch, validated=score is not None or best_epoch < record["epoch"])
                self._print(line)

    def _print(self, line: str) -> None:
        self._console.print(line)
        self._last_line = time.monotonic()

    def _expect(self, best_epoch: int, validated: bool) -> None:
        last = (
            min(int(self._train.epochs), best_epoch + int(self._train.patience))
            if validated
            else int(self._train.epochs)
        )
        self._bar.update(self._task, total=last * self._users, note=" unless it improves" if validated else " at most")

    def close(self) -> None:
        if not self._bar.disable:
            self._bar.stop()


def _describe(config: StoredConfig, execution: Execution) -> str:
    model, train = config.model.name, config.train
    path = [f"{train.kernels} kernels", train.precision, f"{train.head} head"]
    path += [
        name for name, used in (("CUDA graphs", execution.cuda_graphs), ("streamed rows", execution.streamed)) if used
    ]
    if execution.workers > 1:
        path.append(f"{config.parallel.layout} layout")
    hardware = f"{execution.workers} × {execution.device}"
    return f"Training {model} on {hardware}, batch {train.batch_size}: {', '.join(path)}."
