"""The manual's examples and the notebooks run, and its links resolve."""

import json
import re

import matplotlib.pyplot as plt
import pytest

from tests import api_page
from tests.support import ROOT, slow_except

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
NOTEBOOKS = sorted(ROOT.glob("notebooks/*.ipynb"))


def extract_code(path):
    text = path.read_text(encoding="utf-8")
    if path.suffix == ".md":
        return "\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL))
    return "\n".join(
        "".join(cell["source"]) for cell in json.loads(text)["cells"] if cell["cell_type"] == "code"
    )


EXAMPLES = [path for path in PAGES + NOTEBOOKS if extract_code(path)]
QUICK_EXAMPLES = [path for path in PAGES if path.stem not in ("sequences", "guarantees")]


@pytest.mark.parametrize("path", slow_except(EXAMPLES, *QUICK_EXAMPLES), ids=lambda path: path.name)
def test_the_examples_run(path, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(plt, "show", lambda: plt.close("all"))
    names = {}
    exec(compile(extract_code(path).replace("QUICK = False", "QUICK = True"), path, "exec"), names)
    assert names["result"].converged


@pytest.mark.parametrize("path", PAGES, ids=lambda path: path.name)
def test_the_links_resolve(path):
    links = re.findall(r"\]\((?!https:)([^)#]+)", path.read_text(encoding="utf-8"))
    assert [link for link in links if not (path.parent / link).exists()] == []
    for page, anchor in re.findall(r"\]\(([\w./]*)#([^)]+)", path.read_text(encoding="utf-8")):
        headings = re.findall(
            r"(?m)^#+ (.*)", (path.parent / (page or path.name)).read_text(encoding="utf-8")
        )
        assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_the_reference_is_current():
    assert (ROOT / "docs/api.md").read_text(encoding="utf-8") == api_page.render_page(), (
        "run python -m tests.api_page"
    )
