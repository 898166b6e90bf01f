import ast
import graphlib
import sys

import pytest

from dist_iova import models
from dist_iova.config import read_recipe
from helpers import ROOT, SMALL, isolated

LAYERS = [
    "errors",
    "progress",
    "storage",
    "config",
    "typed_yaml",
    "parallel",
    "cluster",
    "store",
    "ingest",
    "preparing",
    "ops",
    "models",
    "runs",
    "evaluation",
    "training",
    "serving",
    "exporting",
    "api",
    "study",
    "reporting",
    "publishing",
    "tools",
    "cli",
]


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}".split(".") for alias in node.names)


def test_imports_go_one_way_and_only_the_cluster_package_knows_ray():
    package = ROOT / "dist_iova"
    for path in package.rglob("*.py"):
        layer = path.relative_to(package).parts[0].removesuffix(".py")
        for root, *rest in imports(path) if layer in LAYERS else ():
            assert root != "ray" or layer == "cluster", path
            assert root != "dist_iova" or LAYERS.index(rest[0]) <= LAYERS.index(layer), path


def test_no_modules_import_each_other():
    paths = {
        ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
        for path in (ROOT / "dist_iova").rglob("*.py")
    }

    def module_of(parts):
        return next((name for stop in range(len(parts), 0, -1) if (name := ".".join(parts[:stop])) in paths), None)

    graph = {name: set(map(module_of, imports(path))) - {None, name} for name, path in paths.items()}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(paths)


def test_every_package_has_a_layer_and_about_a_dozen_modules_at_most():
    package = ROOT / "dist_iova"
    assert {path.stem for path in [*package.glob("[a-z]*.py"), *package.glob("[a-z]*/")]} == set(LAYERS)
    for folder in (path.parent for path in package.rglob("__init__.py")):
        assert len(list(folder.glob("[a-z]*.py"))) <= 14, folder


@pytest.mark.parametrize(
    ("work", "unwanted"),
    [
        ("import dist_iova.cli", {"torch", "numpy", "pyarrow", "pydantic"}),
        ("dist_iova.prepare(__import__('scipy.sparse').sparse.eye(3), out)", {"torch", "numba"}),
        (f"dist_iova.evaluate(dist_iova.train(data, out, settings={SMALL}))", {"ray", "wandb", "duckdb"}),
    ],
)
def test_a_job_imports_only_what_it_needs(work, unwanted, store, tmp_path):
    script = f"import sys, dist_iova; data, out = sys.argv[1:]; {work}; print(*sys.modules)"
    assert not unwanted & set(isolated(sys.executable, "-c", script, store.path, tmp_path).stdout.split())


@pytest.mark.parametrize("path", sorted((ROOT / "conf").glob("*.yaml")), ids=lambda path: path.stem)
def test_a_shipped_recipe_is_found_by_name_and_is_valid(path):
    assert models.configure(read_recipe(path.stem)).model.name == read_recipe(path)["model.name"]
