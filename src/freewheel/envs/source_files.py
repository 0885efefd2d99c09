"""An environment's source files as they were when it was loaded. A run keeps to these, whatever is edited."""

import ast
import hashlib
import linecache
import os
import sys
import sysconfig
from collections.abc import Iterator, Mapping, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import decode_source, resolve_name, spec_from_file_location
from pathlib import Path
from types import CodeType, ModuleType

LIBRARIES = (sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"), str(Path(__file__).parents[1]), "<")
_pinned: dict[str, bytes] = {}
_projects: list[str] = []
"""The folders of the files that have been loaded, with the newest last."""


def has_source(path: Path) -> bool:
    return str(path) in _pinned or path.is_file()


def read_source(path: Path) -> bytes:
    return _pinned[str(path)] if str(path) in _pinned else path.read_bytes()


def find_sources(env: type) -> dict[str, bytes]:
    """The files that define it, and what those import from their own package or from no library."""
    sources: dict[str, bytes] = {}
    modules = [sys.modules.get(ancestor.__module__) for ancestor in env.__mro__[:-2]]
    while modules:
        module = modules.pop()
        file = getattr(module, "__file__", None) or ""
        if module and file.endswith(".py") and file not in sources and Path(file).is_file():
            sources[file] = read_source(Path(file))
            modules += [other for other in _imports(module, sources[file]) if _is_own(other, module)]
    return sources


def hashes(sources: Mapping[str, bytes]) -> list[str]:
    return sorted(hashlib.sha256(source).hexdigest() for source in sources.values())


def pin_sources(sources: Mapping[str, bytes]) -> None:
    """Have this process import these in place of what is on disk, which on another node is nothing."""
    _pinned.update(sources)
    for file, source in sources.items():
        lines = [f"{line}\n" for line in decode_source(source).split("\n")]
        # For tracebacks. An entry with no modification time is never read again from the disk.
        linecache.cache[file] = (len(source), None, lines, file)
    _install_finder()


def import_from(folder: Path) -> None:
    """Let a file import the modules beside it, and not those of a copy of its project that came first."""
    if str(folder) not in sys.path:
        sys.path.append(str(folder))  # last, so that a user's `tokenize.py` shadows no library
    _projects.append(str(folder))
    _install_finder()
    shadowed = {name for name, module in list(sys.modules.items()) if _project_spec(name, _spec_of(module))}
    for name in [name for name in sys.modules if name.partition(".")[0] in shadowed]:
        del sys.modules[name]


def _install_finder() -> None:
    if _PinnedFinder not in sys.meta_path:
        sys.meta_path.insert(0, _PinnedFinder)


def _spec_of(module: object) -> ModuleSpec | None:
    # Lazy modules import something at any attribute that is asked of them.
    spec = getattr(module, "__dict__", {}).get("__spec__")
    return spec if isinstance(spec, ModuleSpec) else None


def _project_spec(name: str, usual: ModuleSpec | None) -> ModuleSpec | None:
    """The newest project's own module, if `usual` is the working folder's or another project's."""
    if not _projects or "." in name or name in ("__main__", "freewheel"):
        return None
    if usual is None or not usual.has_location:
        return None
    folder = Path(str(usual.origin)).parents[1 if usual.submodule_search_locations else 0]
    other_folders = {os.getcwd(), *_projects} - {_projects[-1]}
    is_elsewhere = str(folder) in other_folders
    if not (is_elsewhere or _pinned):
        return None
    own = PathFinder.find_spec(name, _projects[-1:])
    if own is None or own.origin in (None, usual.origin):
        return None
    return own if is_elsewhere or own.origin in _pinned else None


def _imports(module: ModuleType, source: bytes) -> Iterator[ModuleType]:
    """The loaded modules that it imports outside of functions."""
    nodes: list[ast.AST] = [ast.parse(source)]
    while nodes:
        node = nodes.pop()
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.expr):
            continue  # what a function imports may not be loaded yet
        nodes += ast.iter_child_nodes(node)
        if isinstance(node, ast.Import | ast.ImportFrom):
            for name in _imported_names(node, module.__package__):
                if name in sys.modules and name != "freewheel":
                    yield sys.modules[name]


def _imported_names(node: ast.Import | ast.ImportFrom, package: str | None) -> list[str]:
    """Every module that the statement may load, with the packages above it."""
    names = [alias.name for alias in node.names]
    if isinstance(node, ast.ImportFrom):
        if node.level and not package:
            return []  # it failed, inside a `try`
        origin = resolve_name("." * node.level + (node.module or ""), package)
        names = [origin, *(f"{origin}.{name}" for name in names)]
    parents = [name.rsplit(".", up)[0] for name in names for up in range(1, name.count(".") + 1)]
    return names + parents


def _is_own(module: ModuleType, importer: ModuleType) -> bool:
    same_package = module.__name__.partition(".")[0] == importer.__name__.partition(".")[0]
    return same_package or not (getattr(module, "__file__", None) or "<").startswith(LIBRARIES)


class _PinnedLoader(SourceFileLoader):
    """Compiles a file's pinned text in place of what is on disk."""

    def get_code(self, fullname: str) -> CodeType:
        return self.source_to_code(_pinned[self.path], self.path)


class _PinnedFinder:
    """Goes first in `sys.meta_path`, so that imports find pinned files and the newest project's modules."""

    @staticmethod
    def find_spec(
        name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path)
        own = _project_spec(name, spec)
        if own:
            return _pinned_spec(name, own.origin) if own.origin in _pinned else own
        if spec is not None and spec.origin is not None:
            return _pinned_spec(name, spec.origin) if spec.origin in _pinned else None
        stems = [os.path.join(folder, name.rpartition(".")[2]) for folder in path or sys.path]
        for stem in stems:
            for file in (f"{stem}/__init__.py", f"{stem}.py"):
                if file in _pinned:
                    return _pinned_spec(name, file)
        folders = [stem for stem in stems if _has_pinned_files(stem)]
        if folders:
            spec = spec or ModuleSpec(name, None)  # a package with no __init__.py
            spec.submodule_search_locations = [*folders, *(spec.submodule_search_locations or ())]
            return spec
        return None


def _has_pinned_files(folder: str) -> bool:
    return any(file.startswith(f"{folder}/") for file in _pinned)


def _pinned_spec(name: str, file: str) -> ModuleSpec | None:
    return spec_from_file_location(name, file, loader=_PinnedLoader(name, file))
