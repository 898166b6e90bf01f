"""The failures that users see as one message, without a traceback."""


class DistIovaError(Exception):
    """A job could not finish. The command line exits with `exit_code`."""

    exit_code = 1


class InputError(DistIovaError, ValueError):
    """A file or setting is wrong. The message names it, the value found and the fix."""

    exit_code = 2


class DivergedError(DistIovaError):
    """Raised, with its symptom, on every worker at the same step."""

    def __str__(self) -> str:
        return (
            f"Training diverged: {self.args[0]}. Weights that are not finite are never saved. "
            "Lower model.optimizer.learning_rate."
        )
