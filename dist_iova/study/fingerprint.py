"""Hashes of the settings and the source code that decide a result. Comments, docstrings and layout do not count."""

import ast
import hashlib
import json
import sys
from collections.abc import Iterator
from functools import cache
from importlib.util import find_spec, resolve_name
from pathlib import Path

from dist_iova import models
from dist_iova.errors import InputError

# Files and folders of this package.
PREPARING = "ingest", "preparing", "store"
_SHARED = "config.py", "store", "parallel", "ops", "models/__init__.py", "runs", "evaluation", "training"
TRAINING, TUNING = (*_SHARED, "study/runner.py"), (*_SHARED, "study/runner.py", "study/tuning.py")

_PACKAGE = Path(__file__).parents[1]
_loaded: dict[str, tuple[object, str]] = {}  # by module: the import that is running, and its source


def digest(identity: object) -> str:
    return hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()[:16]


@cache
def package_digest(parts: tuple[str, ...]) -> str:
    paths = (path for part in parts for path in (_PACKAGE / part, *sorted((_PACKAGE / part).rglob("*.py"))))
    return digest([_code(path) for path in paths if path.is_file() and "monitoring" not in path.parts[-2:]])


def model_digest(name: str) -> str:
    """Hash a model's file and all that it imports, except installed libraries and what `package_digest` covers."""
    model = models.find(name)
    if not Path(getattr(sys.modules[model.__module__], "__file__", "")).is_file():
        raise InputError(f"The model {name} has no source file, so a change to it cannot be seen. Put it in a module.")
    waiting = [model.__module__, name.partition(":")[0] if ":" in name else model.__module__]
    own = {module.partition(".")[0] for module in waiting}  # even if it is installed
    waiting += [base.__module__ for base in model.__mro__]
    sources: dict[str, str] = {}
    while waiting:
        module = waiting.pop()
        if module not in sources and (path := _own_file(module, own)):
            sources[module] = _running_code(module, path)
            waiting += _imports(sources[module], module if path.stem == "__init__" else module.rpartition(".")[0])
    return digest(sources)


def _own_file(module: str, own: set[str]) -> Path | None:
    """Return the file of a shipped model's or a user's module, without importing it."""
    top, *inner = module.split(".")
    if top == "__main__":
        return None if inner else Path(str(sys.modules[top].__file__))
    if (top in sys.stdlib_module_names) or (top == "dist_iova" and not module.startswith("dist_iova.models.")):
        return None
    spec = find_spec(top)
    roots = [*(spec.submodule_search_locations or [str(spec.origin).removesuffix(".py")])] if spec else []
    paths = (Path(f"{Path(root, *inner)}{end}") for root in roots for end in (".py", "/__init__.py"))
    path = next(filter(Path.is_file, paths), None)
    installed = path and {"site-packages", "dist-packages"} & set(path.parts)
    return None if installed and top not in {*own, "dist_iova"} else path


def _running_code(name: str, path: Path) -> str:
    """Return a module's code. An edit to an imported module counts once it is reloaded, as it does in training."""
    module = sys.modules.get(name)
    running = module and (module.__spec__ or module)
    if running is None or _loaded.get(name, [None])[0] is not running:
        _loaded[name] = running, _code(path)
    return _loaded[name][1]


def _code(path: Path) -> str:
    tree = ast.parse(path.read_bytes(), path)
    for node in ast.walk(tree):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef) and ast.get_docstring(node) is not None:
            node.body = node.body[1:] or [ast.Pass()]
    return ast.unparse(tree)


def _imports(code: str, package: str) -> Iterator[str]:
    for node in ast.walk(ast.parse(code)):
        if isinstance(node, ast.Import):
            yield from (name for alias in node.names for name in (alias.name, alias.name.partition(".")[0]))
        elif isinstance(node, ast.ImportFrom) and (package or not node.level):
            base = resolve_name("." * node.level + (node.module or ""), package)
            yield from (base, *(f"{base}.{alias.name}" for alias in node.names))
