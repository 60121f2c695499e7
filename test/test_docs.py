"""Every Python block of the README and the manual runs, and every link leads somewhere."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def run(page):
    namespace = {"__name__": "__main__"}
    for block in re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE):
        exec(compile(block, str(page), "exec"), namespace)
    return namespace


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_examples_run(page, tmp_path, monkeypatch):
    links = re.findall(
        r"\]\((?!https?:)([^)#]+)[^)]*\)", re.sub(r"(?s)```.*?```", "", page.read_text())
    )
    assert [link for link in links if not (page.parent / link).exists()] == []
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("RLKIT_BACKEND", "trace")
    if page.name != "README.md":
        run(page)


def test_the_readmes_loop_learns_cartpole(capsys):
    namespace = run(ROOT / "README.md")
    assert namespace["collector"].compiled
    assert namespace["learner"].compiled
    assert float(capsys.readouterr().out.split()[-1]) > 195
