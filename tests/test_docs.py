"""The Python blocks of each page run, in order, as a reader would run them."""

import re
from pathlib import Path

import jax
import pytest

import autopm

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.filterwarnings("ignore::autopm.PlanWarning", "ignore:.*pkg_resources")
@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    script = tmp_path / "example.py"
    script.write_text("\n".join(blocks(page)))
    for name in ("jaxpm", "blackjax", "numpyro", "h5py"):
        if name in script.read_text():
            pytest.importorskip(name)
    namespace = {"__name__": "example"}
    with jax.enable_x64(False):
        exec(compile(script.read_text(), str(script), "exec"), namespace)
        jax.effects_barrier()
    assert namespace["autopm"] is autopm


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_readme_lists_every_page_and_the_api_page_every_name():
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in PAGES[0].read_text()] == []
    assert [name for name in autopm.__all__ if f"`{name}" not in (ROOT / "docs/api.md").read_text()] == []
