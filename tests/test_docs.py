"""The links of the docs resolve, the manual builds, and its figures render offline."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest

PROJECT_DIRECTORY = Path(__file__).resolve().parents[1]
SITE_DIRECTORY = PROJECT_DIRECTORY / "_proc" / "_docs"
RELATIVE_LINK = re.compile(r'<a [^>]*href="(?!http|#)([^"#]+)')
MARKDOWN_LINK = re.compile(r"\]\((?!http|#)([^)#]+)")
EXPECTED_FIGURE_COUNTS = {
    "data": 4,
    "baseline": 2,
    "virtual_staining": 2,
    "cue_manipulation": 8,
    "overfitting": 4,
    "dimensionality": 4,
    "localization": 3,
    "uncertainty": 2,
    "robust_methods": 1,
    "fusion": 2,
}


def read_pages():
    """Return the cells of every notebook that is a page of the site, by path."""
    paths = PROJECT_DIRECTORY.glob("nbs/**/*.ipynb")
    pages = {path: nbformat.read(path, 4).cells for path in paths if path.parent.name != "runs"}
    assert pages
    return pages


def test_title_cells_hold_only_a_title_and_a_description():
    """The site drops any other text in a notebook's first cell."""
    for path, cells in read_pages().items():
        assert re.fullmatch(r"# .+\n\n> .+\n?", cells[0].source), path


def test_links_between_notebooks_resolve():
    links = [
        (path, link)
        for path, cells in read_pages().items()
        for cell in cells
        if cell.cell_type == "markdown"
        for link in MARKDOWN_LINK.findall(cell.source)
    ]
    assert links
    assert [(path, link) for path, link in links if not (path.parent / link).exists()] == []


@pytest.mark.skipif(not shutil.which("quarto"), reason="quarto is not on PATH")
def test_manual_has_valid_links_and_renders_figures_offline(page):
    script = PROJECT_DIRECTORY / "scripts" / "docs.py"
    subprocess.run([sys.executable, script, "--manual"], check=True)
    for path in SITE_DIRECTORY.rglob("*.html"):
        for link in RELATIVE_LINK.findall(path.read_text(encoding="utf-8")):
            assert link.endswith(".ipynb") or (path.parent / link).exists(), (path, link)

    page.route("http*://**", lambda route: route.abort())
    page.goto((SITE_DIRECTORY / "guides" / "verdict.html").as_uri())
    assert page.locator("main table", has_text="spectrum_suffices").count()
    for name, count in EXPECTED_FIGURE_COUNTS.items():
        page.goto((SITE_DIRECTORY / f"{name}.html").as_uri())
        page.wait_for_function(f"document.querySelectorAll('.js-plotly-plot').length == {count}")
