"""`nightly` and `rollback` for Python. Each imports what it needs."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dist_iova.storage.files import Address

if TYPE_CHECKING:
    from dist_iova.publishing.root import Night


def nightly(job: str | os.PathLike[str] | Mapping[str, Any], *, fresh: bool = False) -> "Night":
    """Prepare, train and recommend as `job` (a YAML file, or its content) says, and publish what passes the gate.

    Returns the content of the root's new `current.json`. `fresh` trains from nothing instead of from last night.
    """
    from dist_iova.config import read_yaml
    from dist_iova.publishing.job import Job, run_night
    from dist_iova.typed_yaml import checked

    content, source = (job, "the job") if isinstance(job, Mapping) else (read_yaml(Path(job)), job)
    return run_night(checked(Job, content, source, "docs/nightly.md"), fresh=fresh)


def rollback(root: Address) -> "Night":
    """Publish again the night that was published before the current one, and return it."""
    from dist_iova.publishing.root import Root

    with Root.locked(root) as held:
        return held.roll_back()
