"""Runs each page's Python blocks, in order and in one namespace, and checks what else in the manual can go stale."""

import importlib
import inspect
import re
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"^```python\n(.*?)^```$", re.MULTILINE | re.DOTALL)
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
SAVED = {
    name[1]: block
    for page in PAGES
    for block in BLOCK.findall(page.read_text())
    if (name := re.match(r"# (\w+)\.py\n", block))
}
MODULES = [name for page in ROOT.glob("docs/api/*.rst") for name in re.findall(r"public:: (\S+)", page.read_text())]


@pytest.mark.parametrize("page", [page for page in PAGES if BLOCK.search(page.read_text())], ids=lambda page: page.name)
def test_the_examples_of_a_page_run(page, tmp_path, monkeypatch):
    parts = BLOCK.split(page.read_text())
    # Prose becomes blank lines, so that an error names the page's own line; an opening fence takes one too.
    code = "".join("\n" + part if i % 2 else "\n" * part.count("\n") for i, part in enumerate(parts))
    for extra in re.findall(r"^import (torch|jax)\b", code, re.MULTILINE):
        pytest.importorskip(extra)
    script = tmp_path / f"{page.stem}.py"
    script.write_text(code)
    monkeypatch.chdir(tmp_path)
    # A tutorial may import the file that an earlier one had its reader save.
    for name in SAVED.keys() & re.findall(r"^from (\w+) import", code, re.MULTILINE):
        (saved := tmp_path / f"{name}.py").write_text(SAVED[name])
        monkeypatch.setitem(sys.modules, name, SimpleNamespace(**runpy.run_path(str(saved))))
    runpy.run_path(str(script), run_name="__main__")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("name", sorted(MODULES))
def test_public_functions_and_classes_have_docstrings(name):
    if name == "tilec.ops":
        pytest.importorskip("torch")
    module = importlib.import_module(name)
    public = {each: getattr(module, each) for each in module.__all__}
    bare = [each for each, value in public.items() if not value.__doc__]
    assert [each for each in bare if inspect.isfunction(public[each]) or inspect.isclass(public[each])] == []


def test_the_figures_show_todays_layouts():
    drawn = runpy.run_path(str(ROOT / "docs/figures/draw.py"))["drawn"]()
    assert drawn and [path.name for path, svg in drawn.items() if path.read_text() != svg] == []


def test_the_gallery_has_every_example():
    listed = re.findall(r"\]\(\.\./examples/(\w+\.py)\)", (ROOT / "docs/examples.md").read_text())
    assert set(listed) == {path.name for path in ROOT.glob("examples/[!_]*.py")}
