"""The arguments that several commands take, and how results are printed."""

import json
from collections.abc import Mapping
from typing import Annotated, Any

from typer import Argument, Option

# Places are text, because they may be s3:// addresses.
Run = Annotated[str, Argument(metavar="RUN", help="A folder made by `train`.")]
Workers = Annotated[
    str, Option(metavar="N", help="1 runs in this process; more run under Ray Train. MIN:MAX is elastic.")
]
Layout = Annotated[str, Option(help="auto, users (each worker holds the whole model) or items (a slice each).")]
Device = Annotated[str, Option(help="auto, cpu or cuda.")]
Unfinished = Annotated[bool, Option("--unfinished", help="Use a run that was stopped, or is still training.")]
AsJson = Annotated[bool, Option("--json", help="Print one JSON object.")]
Model = Annotated[
    str | None, Option(help="iova-plus (the default), iova, mult-vae, ease, wmf, ...; an unknown name lists them all.")
]
Recipe = Annotated[str | None, Option(help="A YAML file of settings, or a shipped recipe's name.")]
Overrides = Annotated[list[str] | None, Argument(metavar="[KEY=VALUE]...", help="Settings, such as train.epochs=50.")]


def given(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def show(result: Mapping[str, Any], as_json: bool) -> None:
    from dist_iova.config import flatten

    if as_json:
        print(json.dumps(result))
        return
    lines = {name: value for name, value in flatten(result) if value is not None}
    for name, value in lines.items():
        if isinstance(value, int | float) and not isinstance(value, bool):
            value = f"{value:,.0f}" if isinstance(value, int) or value >= 1000 else f"{value:.4g}"
        print(f"{name:{max(map(len, lines))}}  {value}")


def show_metrics(metrics: Mapping[str, float]) -> None:
    from dist_iova.config import CUTOFFS
    from dist_iova.evaluation.comparison import METRIC, comparison_table

    print(f"Test split: {metrics['users']:,} users ({metrics['skipped_users']:,} more have nothing held out)")
    print(" " * 14 + "".join(f"{f'@{k}':>8}" for k in CUTOFFS))
    for name in dict.fromkeys(key.partition("@")[0] for key in metrics if "@" in key and "/" not in key):
        print(f"{name:14}" + "".join(f"{metrics[f'{name}@{k}']:8.4f}" for k in CUTOFFS))
    if "rmse" in metrics:
        print(f"{'rmse':14}{metrics['rmse']:8.4f}")
    if table := comparison_table(metrics):
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        print(f"\n{METRIC} beside the baselines. A lead is the run's, with its paired 95% interval.")
        for label, *cells in table:
            print(label.ljust(widths[0]), *map(str.rjust, cells, widths[1:]), sep="   ")
