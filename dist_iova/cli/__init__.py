"""The `dist-iova` command. Results go to standard output, and progress to standard error."""

import logging
import os
import signal
import sys
from pathlib import Path

import typer

from dist_iova.cli import machine, nightly, preparing, serving, study, training
from dist_iova.cluster.signals import interrupts_reraised
from dist_iova.errors import DistIovaError

app = typer.Typer(
    help="Train variational-autoencoder recommenders, from a laptop to a GPU cluster.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for commands in (preparing, training, serving, nightly, study, machine):
    app.add_typer(commands.app)


def main() -> None:
    logging.getLogger("dist_iova").handlers = [logging.StreamHandler()]
    logging.getLogger("dist_iova").setLevel(logging.INFO)
    if "TORCHELASTIC_RUN_ID" in os.environ and os.environ["RANK"] != "0":
        sys.stdout = Path(os.devnull).open("w")  # noqa: SIM115  # under torchrun, one rank prints the result
    # So that a scheduler's SIGTERM, like Ctrl-C, removes partial output.
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    try:
        with interrupts_reraised():
            app(prog_name="dist-iova")
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except (DistIovaError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(error.exit_code if isinstance(error, DistIovaError) else 1)
