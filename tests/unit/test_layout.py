"""The rules of the layout that import-linter can't check."""

import ast
from collections import Counter

from support.paths import ROOT

MAX_FILES = 20
SOURCE_SUFFIXES = (".py", ".js", ".css")


def imported_names(path):
    """Every part of every module or name that the file imports."""
    names = set()
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.ImportFrom) and node.module:
            names.update(node.module.split("."))
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                names.update(alias.name.split("."))
    return names


def test_no_folder_of_the_package_has_too_many_source_files():
    files = (ROOT / "src" / "freewheel").rglob("*")
    counts = Counter(file.parent for file in files if file.suffix in SOURCE_SUFFIXES)
    assert counts
    assert {folder: count for folder, count in counts.items() if count > MAX_FILES} == {}


def test_no_test_file_or_helper_imports_a_test_file():
    files = list((ROOT / "tests").rglob("*.py"))
    test_modules = {file.stem for file in files if file.name.startswith("test_")}
    assert test_modules
    imported_tests = {file: imported_names(file) & test_modules for file in files}
    assert {file: modules for file, modules in imported_tests.items() if modules} == {}
