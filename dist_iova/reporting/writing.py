"""Writes a report's page and its tables."""

import jinja2

from dist_iova.reporting.content import COLOURS, Report
from dist_iova.storage.files import Location, staged_folder

PAGE = "index.html"


def write_report(report: Report, out: Location) -> None:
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
