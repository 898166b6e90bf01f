"""Writes a report's page and its tables."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jinja2

from dist_iova.errors import InputError
from dist_iova.reporting.content import COLOURS
from dist_iova.reporting.maps import read_titles
from dist_iova.reporting.of_run import run_report
from dist_iova.reporting.of_study import study_report
from dist_iova.runs.folder import RunFolder
from dist_iova.storage.files import Address, Location, staged_folder
from dist_iova.study.folder import MANIFEST, StudyFolder

PAGE = "index.html"


def write_report(
    source: Location,
    out: Location,
    data: Address | None,
    reference: str | None,
    titles: str | os.PathLike[str] | None,
    reading: Mapping[str, Any],
) -> None:
    if reading and titles is None:
        raise InputError(f"--{next(iter(reading))} describes a file of titles, but no --titles was given. Give one.")
    names = {} if titles is None else read_titles(titles, reading)
    manifest = source if source.suffix == ".json" and source.name.startswith("study") else source / MANIFEST
    if isinstance(manifest, Path) and manifest.is_file():
        if data is not None:
            raise InputError(f"--data is for a run, and {source} is a study. Give `compare` its --data instead.")
        report = study_report(StudyFolder(manifest.parent.resolve()), manifest.stem, reference, names)
    elif not RunFolder.found_at(source):
        raise InputError(f"{source} is neither a run nor a study. Give a folder made by `train` or `compare`.")
    elif reference is not None:
        raise InputError(f"--reference is for a study, and {source} is a run. Leave it out.")
    else:
        report = run_report(RunFolder.open(source), data, names)

    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    with staged_folder(out) as folder:
        page = templates.get_template("page.html").render(report=report, colours=COLOURS)
        (folder / PAGE).write_text(page, encoding="utf-8")
        for part in report.parts:
            for section in part.sections:
                for name, table in (section.tables | section.folded).items():
                    stem = f"{part.name}-{name}" if part.name else name
                    table.write_csv(folder / f"{stem}.csv")
                    (folder / f"{stem}.md").write_text(table.as_markdown(), encoding="utf-8")
                    (folder / f"{stem}.tex").write_text(table.as_latex(), encoding="utf-8")
