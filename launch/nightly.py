"""One night's job: prepare, warm start, a quality gate, recommend, publish.

    python launch/nightly.py JOB.yaml [--fresh]

Each night works in a folder of its own, and ends by replacing `current.json`, which names its files. A night that fails
exits non-zero and leaves `current.json`, and all that it names, as they were.
"""

import argparse
import json
import logging
import os
import re
import sys
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal

from pydantic import Field, PositiveInt

import dist_iova
from dist_iova.config import Fraction, Section, read_yaml
from dist_iova.storage.files import Location, entries, locate, reading, remove, staged
from dist_iova.typed_yaml import checked

CURRENT, NIGHTS = "current.json", "nights"


class Gate(Section):
    """The shares by which tonight may fall short of the last published night."""

    events: Fraction = 0.1
    score: Fraction = 0.1


class Job(Section):
    log: str | list[str]
    root: str
    prepare: dict[str, Any] = Field(default_factory=dict)  # keywords of the Python function
    train: dict[Literal["model", "config", "settings", "workers", "refit", "quiet"], Any] = Field(default_factory=dict)
    recommend: dict[Literal["k", "allow", "deny", "repeats", "workers", "device", "layout"], Any] = Field(
        default_factory=dict
    )
    gate: Gate = Gate()
    keep: PositiveInt = 7  # nights; the one that is published when a night begins is always kept


def run_night(job: Job, *, fresh: bool = False) -> dict[str, Any]:
    root = locate(job.root)
    if "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ and isinstance(root, Path) and not root.is_absolute():
        raise dist_iova.InputError(f"The root {root} is inside Ray's passing copy of this folder. Give a full address.")
    root = root.resolve()
    last, night = _published(root), root / NIGHTS / datetime.now(UTC).strftime("%Y%m%dT%H%M%S%f")
    _prune(root, job.keep - 1, last)
    store = dist_iova.prepare(job.log, night / "data", continues=last.get("data"), **job.prepare)
    events = store.summary.interactions
    _require_near("number of events", events, last.get("events"), job.gate.events)
    store.require("validation")

    warm_start = None if fresh else last.get("run")
    options: dict[str, Any] = {"refit": True} | job.model_dump()["train"]
    run = dist_iova.train(store, night / "run", warm_start=warm_start, **options)
    metric, best = run.config.train.metric, run.best_record()
    if (score := best.get(f"validation/{metric}")) is None:
        raise dist_iova.DistIovaError("The gate has no clean validation events to judge by. Give --fresh.")
    if last.get("metric") == metric:
        _require_near(f"validation {metric}", score, last["score"], job.gate.score, lower_is_better=metric == "rmse")

    lists = night / "lists.parquet"
    dist_iova.recommend(run, lists, **job.model_dump()["recommend"])
    files = {"lists": str(lists), "run": str(run.path), "data": str(store.path)}
    current = {"night": night.name, **files, "events": events, "metric": metric, "score": score}
    with staged(root / CURRENT) as draft:
        draft.write_text(json.dumps(current, indent=2) + "\n", encoding="utf-8")
    return current


def _published(root: Location) -> dict[str, Any]:
    with reading(root / CURRENT):
        return json.loads((root / CURRENT).read_bytes()) if (root / CURRENT).is_file() else {}


def _require_near(what: str, found: float, last: float | None, share: float, *, lower_is_better: bool = False) -> None:
    if last is not None and (found > last * (1 + share) if lower_is_better else found < last * (1 - share)):
        raise dist_iova.DistIovaError(
            f"The gate failed: the {what} is {found:,.6g}, more than {share:.0%} worse than the published {last:,.6g}. "
            "Nothing is published. Check the log or, if the change is real, widen the gate for one night."
        )


def _prune(root: Location, keep: int, last: dict[str, Any]) -> None:
    """Before the night's work, so that failed nights cannot fill the disk and readers keep last night's lists."""
    nights = [night for night in entries(root / NIGHTS) if re.fullmatch(r"\d{8}T\d{12}", night.name)]
    for night in nights[: max(len(nights) - keep, 0)]:
        if night.name != last.get("night"):
            remove(night)


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("job", type=Path, help="a YAML file, such as launch/nightly.yaml")
    parser.add_argument("--fresh", action="store_true", help="train from nothing; the gate still holds")
    given = parser.parse_args(arguments)
    try:
        job = checked(Job, read_yaml(given.job), given.job, "docs/nightly.md")
        print(json.dumps(run_night(job, fresh=given.fresh)))
    except (dist_iova.DistIovaError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return getattr(error, "exit_code", 1)
    return 0


if __name__ == "__main__":
    logging.basicConfig(format="%(message)s")
    logging.getLogger("dist_iova").setLevel(logging.INFO)
    sys.exit(main())
