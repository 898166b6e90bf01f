import base64
import csv
import html
import json
import math
import os
import re
import shutil
from xml.etree import ElementTree

import numpy as np
import pyarrow as pa
import pytest
import yaml
from typer.testing import CliRunner

import dist_iova
from dist_iova import cli
from dist_iova.preparing.synthetic import planted_tastes, timed_log
from dist_iova.reporting import charts, maps
from dist_iova.reporting.api import report
from dist_iova.reporting.content import Chart
from dist_iova.reporting.training import reading_of
from dist_iova.runs.folder import RunFolder
from dist_iova.storage.output import reserve_output
from dist_iova.study.api import compare
from dist_iova.study.tables import TEXT, Table
from dist_iova.tools.demo import run_demo
from helpers import ROOT, isolated

QUICK = {"train.epochs": 2, "train.batch_size": 60, "model.latent": 8, "model.discriminator_layers": [8]}
MARKUP, MATHS, FORMULA = "</title><img id=planted src=x>", r"_$\nosuch$ 映画", "=1+1"
BROWSER = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)

# A frame has a phone's width, which a headless window cannot have.
_INSPECTOR = """<!doctype html><iframe src="report/index.html" width="360" height="700" onload="
    const page = this.contentDocument, all = selector => [...page.querySelectorAll(selector)];
    all('details').forEach(each => each.open = true);
    document.body.textContent = JSON.stringify({
        title: page.title,
        planted: all('#planted, script').length,
        images: all('img').map(image => image.naturalWidth),
        dots: all('circle').filter(dot => dot.getBoundingClientRect().width > 0).length,
        texts: all('td, circle title').map(each => each.textContent.trim()),
        overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
        outside: all('[src], [href]').map(each => each.src || each.getAttribute('href'))
            .filter(to => !/^(data:|#)/.test(to)),
    })"></iframe>"""


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """A study whose labels, ids and titles would all do something if they did not stay text, and its report."""
    home, events = tmp_path_factory.mktemp("home"), planted_tastes(120, 60, 2000, tastes=3).tocoo()
    log = pa.table({"user": [f"{MARKUP}{user}" for user in events.row], "item": [f"={item}" for item in events.col]})
    dist_iova.prepare(log, home / "data")
    models = [
        {"label": MARKUP, "model": "iova", "settings": QUICK},
        {"label": MATHS, "model": "iova-noiop", "settings": QUICK, "group": "ablation"},
        {"label": FORMULA, "model": "ease", "tune": {"trials": 2}, "group": "ablation"},
        {"label": "Size", "model": "iova", "settings": QUICK, "sweep": {"model.latent": [4, 8]}},
        {"label": "Huge", "model": "iova", "settings": {"model.latent": 10**9}},
    ]
    plan = {"title": MARKUP, "seeds": [0], "data": {"d": {"store": "data"}}, "models": models}
    (home / "study.yaml").write_text(yaml.safe_dump(plan))
    (home / "result.json").write_text(json.dumps(compare(home / "study.yaml", home / "study")))
    (home / "titles.dat").write_text(f"=0::Amélie, {MARKUP}::Comedy\n=1::Second::Drama\n", encoding="latin-1")
    report(home / "study", home / "report", titles=home / "titles.dat", encoding="latin-1")
    return home


def rows_of(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def sections_of(page):
    return re.findall("<h3>(.*)</h3>", page.read_text(encoding="utf-8"))


def test_a_studys_report_has_every_section_and_the_studys_scores(home):
    assert sections_of(home / "report/index.html") == [
        *("Scores", "Convergence", "Ablation", "Latent size", "Cost per epoch", "Discriminator health"),
        *("Items and users", "Tuning", "Failed or not run"),
    ]
    scores = json.loads((home / "result.json").read_text())["scores"]
    rows = rows_of(home / "report/d-significance-recall-20.csv")
    assert [row["model"] for row in rows] == [MARKUP, MATHS, "'" + FORMULA, "Size latent=4", "Size latent=8"]
    assert [float(row["recall@20"]) for row in rows] == [row["recall@20"]["mean"] for row in scores]
    assert float(rows_of(home / "report/d-ablation.csv")[1]["p"]) == scores[2]["ndcg@10"]["p_holm"]

    run = RunFolder.open(scores[0]["runs"][0])
    best, health = run.metrics()[run.best_epoch - 1], rows_of(home / "report/d-discriminator.csv")
    assert float(health[0]["KL0 - T"]) == pytest.approx(best["autoencoder/kl0"] - best["autoencoder/mean_t"])
    assert (float(health[0]["log users"]), len(health)) == (pytest.approx(math.log(120)), 3)
    tables = [{path.stem for path in home.glob(f"report/*.{kind}")} for kind in ("csv", "md", "tex")]
    assert tables[0] == tables[1] == tables[2]


def test_a_released_studys_report_has_its_trials(tmp_path, monkeypatch):
    monkeypatch.setattr(charts, "curves", lambda caption, *_, **__: Chart(caption, ""))
    report(shutil.copytree(ROOT / "tests/stored/0.2/study", tmp_path / "study"), tmp_path / "report")
    (row,) = rows_of(tmp_path / "report/shop-tuning.csv")
    assert (row["model"], row["trials"], float(row["minutes"])) == ("EASE", "2", pytest.approx(1.00285 / 60, rel=1e-4))
    assert "Failed or not run" not in sections_of(tmp_path / "report/index.html")


@pytest.mark.parametrize("command", ["report", "demo"])
def test_a_second_command_to_one_folder_is_refused(command, run, tmp_path):
    with reserve_output(tmp_path / "out", folder=True), pytest.raises(dist_iova.InputError, match="another process"):
        report(run, tmp_path / "out") if command == "report" else run_demo(tmp_path / "out")


def test_labels_stay_text_in_the_charts(home):
    images = re.findall(r'base64,([^"]+)"', (home / "report/index.html").read_text(encoding="utf-8"))
    texts = {text for image in images for text in ElementTree.fromstring(base64.b64decode(image)).itertext()}
    assert {MATHS, FORMULA} <= texts


@pytest.mark.skipif(not BROWSER, reason="needs Chromium")
def test_the_page_in_a_browser_at_a_phones_width(home, tmp_path):
    (home / "inspector.html").write_text(_INSPECTOR)
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"
    flags += " disable-sync allow-file-access-from-files dump-dom" + " no-sandbox" * (os.geteuid() == 0)
    words = *(f"--{flag}" for flag in flags.split()), f"--user-data-dir={tmp_path}"
    dom = isolated(BROWSER, *words, (home / "inspector.html").as_uri()).stdout
    seen = json.loads(html.unescape(re.search("<body>(.*)</body>", dom, re.DOTALL)[1]))
    assert (seen["title"], seen["planted"], seen["outside"], seen["overflow"]) == (MARKUP, 0, [], 0)
    assert (len(seen["images"]), all(seen["images"]), seen["dots"]) == (10, True, 180)
    assert {MARKUP, MATHS, f"{MARKUP}7", f"Amélie, {MARKUP}", "Second", "=2"} <= set(seen["texts"])


def test_text_stays_text_in_markdown_and_latex():
    table = Table("", {"a": TEXT, "b": "+.1%"}, [["[x](y)|<b>\n*z*", -0.5], [r"\input{x} & 5% $_#~^--", None]])
    assert [re.sub(" +", " ", line) for line in table.as_markdown().splitlines()[2:3]] == [
        r"| \[x\](y)\|\<b\> \*z\* | -50.0% |"
    ]
    assert [" ".join(line.split()) for line in table.as_latex().splitlines()[4:6]] == [
        r"{[}x{]}(y)\textbar{}\textless{}b\textgreater{} {*}z{*} & -50.0\% \\",
        r"\textbackslash{}input\{x\} \& 5\% \$\_\#\textasciitilde{}\textasciicircum{}-{}- & \\",
    ]


def test_labels_that_look_like_numbers_are_written_as_they_are():
    table = Table("", {"a": TEXT}, [["007"], ["1e3"], ["1.50"]])
    for text in (table.as_text(), table.as_markdown(), table.as_latex()):
        assert re.findall(r"\d[\d.e]*", text) == ["007", "1e3", "1.50"]


def test_a_runs_report_has_evaluates_scores_and_a_bounded_map(run, tmp_path, monkeypatch):
    monkeypatch.setattr(maps, "MOST_POINTS", 50)
    done = CliRunner().invoke(cli.app, ["report", str(run.path), "--out", str(tmp_path / "out")])
    assert (done.exit_code, done.stdout.strip()) == (0, str(tmp_path / "out/index.html"))
    table = {row["metric"]: row for row in rows_of(tmp_path / "out/scores.csv")}
    assert float(table["ndcg"]["k=20"]) == dist_iova.evaluate(run)["ndcg@20"]
    assert (tmp_path / "out/index.html").read_text(encoding="utf-8").count("<circle") == 100


def test_a_run_with_no_test_split_or_no_store_still_has_a_report(tmp_path):
    data = dist_iova.prepare(planted_tastes(40, 20, 300, tastes=2), tmp_path / "data", split="none")
    run = dist_iova.train(data, tmp_path / "run", model="wmf", settings={"model.factors": 4, "train.epochs": 1})
    assert "has no test split" in report(run, tmp_path / "first").read_text(encoding="utf-8")
    shutil.rmtree(data)
    page = report(run, tmp_path / "second").read_text(encoding="utf-8")
    assert ("which is gone" in page, page.count("<circle")) == (True, 20)


def test_an_unfinished_runs_report_has_its_scores_so_far(store, tmp_path, monkeypatch):
    monkeypatch.setattr(charts, "curves", lambda caption, *_, **__: Chart(caption, ""))
    monkeypatch.setattr(RunFolder, "finish", lambda *_: None)
    dist_iova.train(store, tmp_path / "run", model="pop", refit=False, quiet=True)
    assert "It did not finish" in report(tmp_path / "run", tmp_path / "out").read_text(encoding="utf-8")
    assert [row["metric"] for row in rows_of(tmp_path / "out/scores.csv")].count("ndcg") == 1


def test_a_report_says_which_weights_it_shows_and_whether_their_scores_are_clean(tmp_path, monkeypatch):
    monkeypatch.setattr(charts, "curves", lambda caption, *_, **__: Chart(caption, ""))  # most of a report's time
    log, how = planted_tastes(60, 30, 900, tastes=2), {"settings": QUICK | {"train.epochs": 1}, "quiet": True}
    old, new = (dist_iova.prepare(log, tmp_path / str(seed), seed=seed) for seed in (0, 1))
    first = dist_iova.train(old, tmp_path / "first", **how)
    clean = dist_iova.train(new, tmp_path / "clean", warm_start=first, refit=True, **how)
    shutil.rmtree(old)
    unclean = dist_iova.train(new, tmp_path / "unclean", warm_start=first, **how)
    seen = dist_iova.evaluate(clean)["test_events_seen_before"]
    for run, mark, phrases in (
        (clean, "yes", [f"leave out {seen} test events", "those of the first set", "vectors of the refit weights"]),
        (unclean, "no", ["<h3>Scores (not clean)", "started from the weights of first"]),
    ):
        page = report(run, tmp_path / mark).read_text(encoding="utf-8")
        assert [phrase for phrase in phrases if phrase not in page] == []
        row = next(row for row in rows_of(tmp_path / mark / "scores.csv") if row["metric"] == "ndcg")
        assert (row["clean"], float(row["k=10"])) == (mark, dist_iova.evaluate(run)["ndcg@10"])


def test_titles_that_differ_by_a_space_are_both_read(tmp_path):
    (tmp_path / "titles.csv").write_text("1,Up\n2,Up \n")
    assert maps.read_titles(tmp_path / "titles.csv", {}) == {"1": "Up", "2": "Up"}


def test_the_command_reads_titles_with_its_options(home, tmp_path):
    (tmp_path / "ids.txt").write_text("é\nb\n", encoding="latin-1")
    words = "report", home / "study", "--out", tmp_path / "out", "--titles", tmp_path / "ids.txt"
    done = CliRunner().invoke(cli.app, [*map(str, words), "--encoding", "latin-1"])
    assert (done.exception.exit_code, "has one column" in str(done.exception)) == (2, True)


def test_clusters_find_planted_groups_and_bear_vectors_that_are_all_alike():
    vectors = np.repeat(np.eye(8), 20, 0) + np.random.default_rng(0).normal(0, 0.01, (160, 8))
    assert (
        sorted(own.tolist() for own in maps.mapped("", vectors, [""] * 160)[1])
        == np.arange(160).reshape(8, 20).tolist()
    )
    drawn, members = maps.mapped("", np.zeros((3, 1)), ["a", "b", "c"])
    assert ({point[:3] for point in drawn.points}, len(members)) == ({(0.5, 0.5, 0)}, 1)


def test_the_discriminators_reading():
    readings = [reading_of(*values, bound=7) for values in ((0.7, 5), (0.995, 30), (0.6, -1))]
    assert readings == ["within bounds", "saturated, above log users", "below 0"]


@pytest.mark.parametrize(
    ("source", "out", "options", "message"),
    [
        ("study", "report", {}, "already exists"),
        ("data", "new", {}, "neither a run nor a study"),
        ("study", "new", {"reference": "nobody"}, "--reference is 'nobody'"),
        ("study", "new", {"titles": "titles.dat"}, "Give its --encoding"),
    ],
)
def test_bad_requests_are_refused_and_leave_nothing(source, out, options, message, home, monkeypatch):
    monkeypatch.chdir(home)
    with pytest.raises(dist_iova.InputError, match=message):
        report(source, out, **options)
    assert not (home / "new").exists()


def test_a_runs_report_has_users_newest_items_beside_their_lists(tmp_path):
    log = timed_log(40, 30, 900).to_pandas().drop_duplicates(["user", "time"])
    titles = pa.table({"item": range(30), "title": [f"Toy {item}" for item in range(30)]})
    store = dist_iova.prepare(log, tmp_path / "data", items=titles, split="none")
    run = dist_iova.train(store, tmp_path / "run", model="item-knn", quiet=True)
    report(run, tmp_path / "report")
    rows = rows_of(tmp_path / "report/examples.csv")[:5]
    newest = log[log.user == int(rows[0]["user"])].sort_values("time", ascending=False).item.unique()
    assert [row["their items, newest first"] for row in rows] == [f"Toy {item}" for item in newest[:5]]
    lists = dist_iova.load(run).recommend(users=[rows[0]["user"]], k=5, titles=True)
    assert [row["their list"] for row in rows] == lists["title"].to_pylist()
