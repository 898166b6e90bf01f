"""`report` for Python. It imports what it needs when it is called."""

import os
from typing import Any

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
    from dist_iova.reporting.writing import PAGE, write_report

    with reserve_output(out, folder=True) as folder:
        write_report(locate(source), folder, data, reference, titles, reading)
    return locate(out) / PAGE
