import re
import runpy

import pytest

from support.paths import ROOT

REFERENCE = runpy.run_path(str(ROOT / "tools" / "key_reference.py"))


def test_the_reference_is_current_and_describes_every_key():
    assert REFERENCE["PAGE"].read_text(encoding="utf-8") == REFERENCE["render"](), "Run `make keys`."
    assert REFERENCE["undescribed"]() == []


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name
)
def test_links_lead_to_files_and_headings(page):
    for name, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text(encoding="utf-8")):
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in {re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings}, (
                name
            )
