"""Finds the store of a study's data set, preparing it the first time."""

import logging
from collections.abc import Iterator
from pathlib import Path

from dist_iova import api
from dist_iova.errors import InputError
from dist_iova.ingest.listing import listed
from dist_iova.storage.files import Address, Location, fetched, locate, sha256
from dist_iova.store.folder import Store
from dist_iova.study.fingerprint import PREPARING, digest, package_digest
from dist_iova.study.folder import StudyFolder, locked, resolved
from dist_iova.study.plan import DataSet

log = logging.getLogger(__name__)


def store_for(name: str, data: DataSet, given: Address | None, home: Path, study: StudyFolder) -> Store:
    """Open a data set's store. `given` is a log or a store in place of the plan's, whose paths start from `home`."""
    if given is not None and locate(given).is_dir() and (locate(given) / "store.json").is_file():
        return Store.open(given)
    if data.store:
        return Store.open(resolved(data.store, home) if given is None else given)
    logs = [locate(given)] if given is not None else [resolved(each, home) for each in data.log or ()]
    tests = [resolved(each, home) for each in data.test or ()]
    if not logs and not data.fetch:
        raise InputError(f"The study does not say where {name} is. Give its log or store with --data {name}=PATH.")
    options = {"split": "per-user"} | data.prepare  # the published protocol, whether or not a log has times
    identity = list(_fingerprints(logs)) or data.fetch, list(_fingerprints(tests)), options, package_digest(PREPARING)
    path = study.path / "data" / name / digest(identity)
    with locked(path.parent):
        if not path.exists():
            log.info("Preparing %s.", name)
            if not logs and data.fetch:
                logs = [api.fetch(data.fetch)]
            api.prepare(logs, path, test=tests or None, **options)
    return Store.open(path)


def _fingerprints(logs: list[Location]) -> Iterator[object]:
    for address in logs:
        with listed(address) as files:
            for file in files:
                with fetched(file.path) as path:
                    yield [sha256(path), file.partition] if file.partition else sha256(path)
