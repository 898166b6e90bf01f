"""Times the cases of docs/performance.md, and prints their table.

python benchmarks/table.py [--yardstick dense_vae.py] [--only TEXT] [--json FILE]
"""

import argparse
import json
from pathlib import Path
from typing import Any, NamedTuple

import torch

from dist_iova.tools.bench import YARDSTICK_WAYS, bench

RECIPES = {"iova": "yardstick", "mult-vae": "yardstick-mult-vae"}
HEADER = """\
| Case | Training, users/s | At the floor | Yardstick | Ratio | Ratio to plain | Top-100, users/s | At the floor | Ratio | Peak GiB | Yardstick GiB |
|---|--:|--:|--:|--:|--:|--:|--:|--:|--:|--:|"""  # noqa: E501


class Case(NamedTuple):
    shape: str
    model: str
    batch: int
    cpu_epochs: int = 1
    cpu_users: int | None = None  # where a whole epoch on two cores would take too long
    recipe: str | None = None  # in place of the yardstick's networks
    stream: bool = False

    def __str__(self) -> str:
        return f"{self.shape}, {self.recipe or self.model}, batch {self.batch}" + ", streamed" * self.stream


CASES = [
    *(Case("ml-20m", model, 500, cpu_epochs=2) for model in RECIPES),
    *(Case("msd", model, 500) for model in RECIPES),
    *(Case("ml-20m", model, 4096) for model in RECIPES),
    *(Case("msd", model, 4096, cpu_users=20_480) for model in RECIPES),
    *(Case(shape, model, 500, cpu_epochs=3) for shape in ("ml-1m", "small-sparse") for model in RECIPES),
    *(Case("wide", "mult-vae", batch, cpu_users=batch) for batch in (500, 4096)),
    Case("ml-20m", "mult-vae", 500, stream=True),
    Case("ml-20m", "mult-vae", 24_576, recipe="nvidia-mult-vae"),
]


def measure(case: Case, yardstick: Path | None) -> dict[str, Any]:
    on_gpu = torch.cuda.is_available()
    ways = YARDSTICK_WAYS[2 if on_gpu else case.batch != 500 :]  # a GPU's time is short, and only compiled has graphs
    return bench(
        case.shape,
        config=case.recipe or RECIPES[case.model],
        settings={"train.batch_size": case.batch, "train.stream": case.stream},
        epochs=5 if on_gpu else case.cpu_epochs,  # on a GPU, the first two capture the graphs
        users=None if on_gpu else case.cpu_users,
        yardstick=None if case.shape == "wide" or case.recipe or case.stream else yardstick,
        ways=ways,
    )


def row(case: Case, report: dict[str, Any]) -> str:
    ways, rate = report.get("yardstick", {}), report["train_users_per_s"]
    fastest: dict[str, Any] = max(ways.values(), key=lambda way: way["train_users_per_s"], default={})
    cells = [
        (rate, "{:,.0f}"),
        (report["train_users_per_s_at_floor"], "{:,.0f}"),
        (fastest.get("train_users_per_s"), "{:,.0f}"),
        (report.get("train_over_yardstick"), "**{:.1f}×**"),
        (rate / ways["plain"]["train_users_per_s"] if "plain" in ways else None, "{:.1f}×"),
        (report["top100_users_per_s"], "{:,.0f}"),
        (report["top100_users_per_s_at_floor"], "{:,.0f}"),
        (report.get("top100_over_yardstick"), "**{:.1f}×**"),
        (report["peak_memory_gib"], "{:.2f}"),
        (fastest.get("peak_memory_gib"), "{:.2f}"),
    ]
    return f"| {case} | {' | '.join('' if value is None else form.format(value) for value, form in cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--yardstick", type=Path, help="the dense baseline's script")
    parser.add_argument("--only", default="", help="run the cases whose name contains this")
    parser.add_argument("--json", type=Path, help="append each case's full report to this file")
    arguments = parser.parse_args()
    print(HEADER)
    for case in CASES:
        if arguments.only in str(case):
            report = measure(case, arguments.yardstick)
            print(row(case, report), flush=True)
            if arguments.json:
                with arguments.json.open("a") as file:
                    print(json.dumps(report), file=file)


if __name__ == "__main__":
    main()
