"""What the manual and the source refer to exists: pages, headings, files, names, keys and make targets."""

import re
import runpy
from pathlib import Path

import pytest

from support import manual
from support.paths import ROOT

REFERENCE = runpy.run_path(str(ROOT / "tools" / "key_reference.py"))
PACKAGE = ROOT / "src" / "freewheel"
CODE_TOURS = [ROOT / "CONTRIBUTING.md", ROOT / "docs" / "architecture.md"]


def assert_resolves(target, anchor, where):
    assert target.exists(), f"{where} refers to {target}"
    assert not anchor or anchor in manual.anchors(target), f"{where} refers to {target}#{anchor}"


def test_the_reference_is_current_and_describes_every_table_and_key():
    assert REFERENCE["PAGE"].read_text(encoding="utf-8") == REFERENCE["render"](), "Run `make keys`."
    assert REFERENCE["undescribed"]() == []
    assert [name for name, _, model in REFERENCE["sections"]() if not model.__doc__] == []


@pytest.mark.parametrize("page", manual.PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    for link in re.findall(r"\]\((?!https?:)([^)]*)\)", manual.prose(page)):
        name, _, anchor = link.partition("#")
        assert_resolves(page.parent / name if name else page, anchor, page.name)


def test_the_readme_lists_every_page():
    readme = manual.read(ROOT / "README.md")
    others = [page.relative_to(ROOT) for page in manual.PAGES if page.name != "README.md"]
    assert [page for page in others if f"]({page})" not in readme] == []


def test_pages_that_the_source_mentions_exist():
    """The settings' docstrings link without `docs/`, and are checked as part of the key reference."""
    mentions = 0
    examples = ("examples/*.*", "examples/cluster/*")
    for pattern in ("src/**/*.py", "src/**/*.toml", "src/**/*.js", "benchmarks/*.py", *examples):
        for file in ROOT.glob(pattern):
            for name, anchor in re.findall(r"\b(docs/[\w-]+\.md)(?:#([\w-]+))?", manual.read(file)):
                assert_resolves(ROOT / name, anchor, file)
                mentions += 1
    assert mentions


def test_files_of_the_checkout_that_pages_mention_exist():
    for page in manual.PAGES:
        for path in re.findall(
            r"(?<![\w/])(?:src|tests|benchmarks|tools|examples)/[\w./-]+", manual.read(page)
        ):
            assert_resolves(ROOT / path.rstrip("."), None, page.name)


def test_package_paths_in_the_code_tours_exist():
    spans = [span for span in manual.inline_code() if span.page in CODE_TOURS]
    paths = [span for span in spans if re.fullmatch(r"[a-z_/]+(\.py|/)", span.text)]
    assert {span.page for span in paths} == set(CODE_TOURS)
    for span in paths:
        assert (PACKAGE / span.text).exists() or (ROOT / span.text).exists(), f"{span}: {span.text}"


def test_names_that_contributing_links_to_are_defined_in_those_files():
    links = re.findall(r"\[`([\w.]+)`\]\(([\w/]+\.py)\)", manual.prose(ROOT / "CONTRIBUTING.md"))
    named = [(dotted, path) for dotted, path in links if not dotted.endswith(".py")]
    assert named
    for dotted, path in named:
        source = manual.read(ROOT / path)
        for name in dotted.split("."):
            assert re.search(rf"(def|class) {name}\b|^ *{name}( =|:) ", source, re.MULTILINE), (dotted, path)


def test_the_architecture_page_lists_every_package():
    page = manual.read(ROOT / "docs" / "architecture.md")
    packages = [init.parent.name for init in PACKAGE.glob("*/__init__.py")]
    assert [name for name in packages if f"| `{name}/`" not in page] == []


def test_recipe_keys_that_pages_mention_exist():
    tables = {name: model for name, _, model in REFERENCE["sections"]()}
    mentions = 0
    for span in manual.inline_code():
        found = re.fullmatch(r"([a-z_.]+)\.([a-z_0-9]+)( ?=.*)?", span.text)
        is_file_name = Path(span.text).suffix in (".py", ".safetensors", ".jsonl")
        if found and found[1] in tables and not is_file_name:
            assert found[2] in tables[found[1]].model_fields, f"{span}: {span.text}"
            mentions += 1
    assert mentions


def test_make_targets_that_pages_mention_exist():
    targets = re.findall(r"^([\w-]+):", manual.read(ROOT / "Makefile"), re.MULTILINE)
    for snippet in [*manual.inline_code(), *manual.blocks("sh")]:
        for target in re.findall(r"^make ([\w-]+)", snippet.text, re.MULTILINE):
            assert target in targets, f"{snippet}: make {target}"
