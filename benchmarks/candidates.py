"""How much of a run's top 10 the recipe in docs/vector-index.md finds, for up to 1,000 of its users.

python benchmarks/candidates.py RUN...
"""

import argparse
import contextlib
import io
import re
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

import dist_iova

PAGE, USERS, COUNTS = Path(__file__).parent.parent / "docs/vector-index.md", 1000, (25, 50, 100)


def shares_found(run: Path, counts: tuple[int, ...] = COUNTS) -> list[tuple[float, float]]:
    """Return, for each count, the share of the top 10 among the candidates, and their mean number."""
    recipe: dict[str, Any] = {}
    with tempfile.TemporaryDirectory() as scratch:
        dist_iova.export(run, Path(scratch, "export"), only=["items", "users"])
        with contextlib.chdir(scratch), contextlib.redirect_stdout(io.StringIO()):
            exec(re.findall(r"```python\n(.*?)```", PAGE.read_text(encoding="utf-8"), re.DOTALL)[0], recipe)
    users = recipe["users"].take(np.random.default_rng(0).permutation(len(recipe["users"]))[:USERS]).to_pylist()
    lists = dist_iova.load(run).recommend(users=[user["user"] for user in users]).to_pylist()
    shares = []
    for count in counts:
        found = {user["user"]: set(recipe["candidates"](user, count)) for user in users}
        hits = [row["item"] in found[row["user"]] for row in lists if not row["popular"]]
        shares.append((float(np.mean(hits)), float(np.mean(list(map(len, found.values()))))))
    return shares


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", type=Path, nargs="+")
    print("| Run |", *(f"`count={count}` |" for count in COUNTS))
    for run in parser.parse_args().runs:
        print(f"| {run.name} |", *(f"{share:.1%} in {size:.0f} |" for share, size in shares_found(run)))


if __name__ == "__main__":
    main()
