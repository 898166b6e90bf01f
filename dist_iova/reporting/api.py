"""`report` for Python. It imports what it needs when it is called."""

import os
from pathlib import Path
from typing import Any

from dist_iova.errors import InputError
from dist_iova.storage.files import Address, Location, locate
from dist_iova.storage.output import reserve_output


def report(
    source: Address,
    out: Address,
    *,
    data: Address | None = None,
    reference: str | None = None,
    titles: str | os.PathLike[str] | None = None,
    **reading: Any,
) -> Location:
    """Write a page and tables on a run or a study to the folder `out`, and return the page's path.

    `data` is where a run's store is now, and `reference` the label that a study's models are tested against.
    `titles` is a file of item ids and their titles, read with the options `sep` and `encoding`.
    """
    from dist_iova.reporting import maps, of_run, of_study
    from dist_iova.reporting.writing import PAGE, write_report
    from dist_iova.runs.folder import RunFolder

    if reading and titles is None:
        raise InputError(f"--{next(iter(reading))} describes a file of titles, but no --titles was given. Give one.")
    source = locate(source)
    with reserve_output(out, folder=True) as folder:
        names = {} if titles is None else maps.read_titles(titles, reading)
        manifest = source if source.suffix == ".json" and source.name.startswith("study") else source / "study.json"
        if isinstance(manifest, Path) and manifest.is_file():
            if data is not None:
                raise InputError(f"--data is for a run, and {source} is a study. Give `compare` its --data instead.")
            write_report(of_study.study_report(manifest, reference, names), folder)
        elif not RunFolder.found_at(source):
            raise InputError(f"{source} is neither a run nor a study. Give a folder made by `train` or `compare`.")
        elif reference is not None:
            raise InputError(f"--reference is for a study, and {source} is a run. Leave it out.")
        else:
            write_report(of_run.run_report(RunFolder.open(source), data, names), folder)
    return locate(out) / PAGE
