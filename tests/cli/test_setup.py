"""scripts/setup, with stand-ins for the interpreters and for pip."""

import shutil
import subprocess
from importlib.metadata import version

import pytest
from packaging.requirements import Requirement
from setuptools import Distribution
from setuptools.config.pyprojecttoml import apply_configuration

from helpers import ROOT

PYTHON = """#!{bash}
case "$1 $2" in
  "--version ") echo "Python {version}" ;;
  "-m venv") rm -rf .venv; mkdir -p .venv/bin; cp "$0" .venv/bin/python; : >.venv/bin/pip ;;
  "-m pip") echo "${{@: -1}}" >>asked; [[ $* != *+cpu ]] ;;
  *) exit 1 ;;
esac
"""


class Clone:
    def __init__(self, folder):
        self.folder = folder
        shutil.copytree(ROOT / "scripts", folder / "scripts")
        for name in "pyproject.toml", ".python-version":
            shutil.copy(ROOT / name, folder)
        (folder / "bin").mkdir()
        for name in "bash", "dirname", "cmp", "cp", "rm", "mkdir", "sed":
            (folder / "bin" / name).symlink_to(shutil.which(name))
        self.program("bin/uname", "#!/bin/sh\necho Linux")
        self.python("bin/python3", "3.15.1")

    def program(self, name, text):
        (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (self.folder / name).write_text(text)
        (self.folder / name).chmod(0o755)

    def python(self, name, version):
        self.program(name, PYTHON.format(bash=shutil.which("bash"), version=version))

    def setup(self, **env):
        env["PATH"] = str(self.folder / "bin")
        return subprocess.run([self.folder / "scripts/setup"], env=env, capture_output=True, text=True)

    def read(self, name):
        return (self.folder / name).read_text()


@pytest.fixture
def clone(tmp_path):
    return Clone(tmp_path)


@pytest.mark.parametrize("found", ["bin/python3.14", "bin/python3", "from/uv"])
def test_setup_finds_its_python_and_installs_once_without_a_cpu_build_of_torch(clone, found):
    clone.python(found, "3.14.8")
    if found == "from/uv":
        clone.program("bin/uv", f"#!/bin/sh\necho {clone.folder / found}")
    first, second = clone.setup(), clone.setup()
    assert (first.returncode, second.returncode, second.stderr) == (0, 0, "")
    assert "takes the CUDA build" in first.stderr
    assert "Python 3.14.8" in clone.read(".venv/bin/python")
    torch, project = clone.read("asked").split()
    assert version("torch").partition("+")[0] + "+cpu" in Requirement(torch).specifier
    assert project == ".[dev]"


def test_setup_rebuilds_an_environment_of_another_python(clone):
    clone.python("bin/python3.14", "3.14.8")
    assert clone.setup().returncode == 0
    clone.python(".venv/bin/python", "3.11.7")
    assert "Rebuilding .venv" in clone.setup().stderr
    assert "Python 3.14.8" in clone.read(".venv/bin/python")
    assert clone.read("asked").count(".[dev]") == 2


@pytest.mark.parametrize("env", [{}, {"PYTHON": "python3"}])
def test_without_its_python_setup_says_in_one_line_how_to_get_it_and_removes_nothing(clone, env):
    clone.python(".venv/bin/python", "3.11.7")
    done = clone.setup(**env)
    assert (done.returncode, done.stderr.count("\n")) == (1, 1)
    assert "needs Python 3.14" in done.stderr
    assert "Python 3.11.7" in clone.read(".venv/bin/python")


def test_the_wheel_gets_every_package_and_the_recipes(monkeypatch):
    monkeypatch.chdir(ROOT)
    wheel = apply_configuration(Distribution(), "pyproject.toml")
    wheel.set_defaults()
    folders = {".".join(path.parent.relative_to(ROOT).parts) for path in ROOT.glob("dist_iova/**/*.py")}
    assert set(wheel.packages) == folders | {"dist_iova.recipes", "dist_iova.recipes.studies"}
