"""Runs the manual's commands and Python. Those that need a cluster, a download or a nightly root are only parsed."""

import re
import runpy
import shlex
import shutil

import numpy as np
import pandas as pd
import pytest
import typer.main

import dist_iova
from dist_iova.cli import app
from dist_iova.preparing.synthetic import planted_tastes, timed_log
from helpers import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
OWN_TESTS = "tutorial.md", "vector-index.md"  # see test_tutorial.py and serving/test_reasons.py
NEEDS_MORE = re.compile(r"--workers \d|fetch|compare |nightly|s3://|\b(DATA|RUN)\b")


def blocks(page):
    return re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.fixture(scope="module")
def desk(tmp_path_factory):
    """The files that the pages speak of."""
    folder, entries = tmp_path_factory.mktemp("desk"), planted_tastes(60, 40, 3000, tastes=2).tocoo()
    item = np.r_[1193, 661, 914, 3:40][entries.col]
    frame = pd.DataFrame({"customer": entries.row, "sku": item, "rating": 3 + entries.row % 3})
    for name in ("ratings.csv", "today.csv"):
        frame.to_csv(folder / name, index=False)
    timed_log(60, 40, 3000).to_pandas().to_csv(folder / "sales.csv", index=False)
    texts = {"in-stock.txt": "1193\n661\n", "recalled.csv": "sku\n914\n", "my.yaml": "train: {epochs: 1}"}
    for name, text in texts.items():
        (folder / name).write_text(text)
    dist_iova.prepare(frame, folder / "other-store", split="none")
    store = dist_iova.prepare(frame, folder / "data")
    dist_iova.train(store, folder / "run", model="iova", settings={"train.epochs": 1}, quiet=True)
    return folder, frame


def clear(folder, outputs):
    for path in (folder / name for name in outputs):
        shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page) and page.name not in OWN_TESTS], ids=lambda page: page.name
)
def test_a_pages_commands_run(page, desk, call, tmp_path, monkeypatch):
    shutil.copytree(desk[0], tmp_path, dirs_exist_ok=True)
    monkeypatch.syspath_prepend(tmp_path)
    names = {"dist_iova": dist_iova, "frame": desk[1], "re": re, "cell": "'=1"}
    for language, text in blocks(page):
        if language == "python":
            (tmp_path / "mine.py").write_text(text)
            if ".train(" in text or ".prepare(" in text:
                clear(tmp_path, ["run"] * (".train(" in text) + ["data"] * (".prepare(" in text))
            clear(tmp_path, re.findall(r'dist_iova\.\w+\("run", "(.*?)"', text))
            exec(text, names)
        for line in re.findall(r"^(?:PYTHONPATH=\. )?(?:dist-iova|launch/submit\.sh) (.*)", text, re.MULTILINE):
            command, *words = shlex.split(line, comments=True)
            if NEEDS_MORE.search(line.partition("#")[0]):
                known = {
                    name for option in typer.main.get_command(app).commands[command].params for name in option.opts
                }
                assert set(re.findall(r"(?<!\w)--[\w-]+", " ".join(words))) <= known, line
                continue
            clear(tmp_path, [words[words.index("--out") + 1]] if "--out" in words else [])
            status, _, errors = call(command, *words)
            assert status == 0, f"{line}\n{errors}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE) if anchor else []
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings]


def test_the_reference_is_what_the_code_gives():
    script = runpy.run_path(str(ROOT / "scripts" / "reference.py"))
    assert script["PAGE"].read_text(encoding="utf-8") == script["reference"](), "Run python scripts/reference.py"
