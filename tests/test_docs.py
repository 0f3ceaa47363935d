import re
import shlex
from pathlib import Path

import numpy as np
import pytest

from lowtide.cli import main

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)


def run(page):
    """A page's Python as one script, in a file since AutoGraph reads source. Returns its names."""
    script = Path(page).with_suffix(".py").absolute()
    script.write_text("\n".join(blocks(page, "python")))
    names = {"__name__": script.stem}
    exec(compile(script.read_text(), script, "exec"), names)
    return names


def test_the_guide_runs():
    names = run("guide.md")
    assert names["report"].peak <= names["report"].budget < names["report"].plain_peak
    assert all(gradient is not None for gradient in names["gradients"])


def test_the_ways_to_migrate_run():
    names = run("migrating.md")
    for name in ("gradients", "graph_gradients", "loop_gradients"):
        assert all(np.any(gradient) for gradient in names[name])


def test_the_page_on_the_command_runs():
    names = run("command.md")
    assert len(names["history"].history["peak_bytes"]) == 2
    commands = [line for block in blocks("command.md", "sh") for line in block.splitlines()]
    assert commands
    for command in commands:
        assert main(shlex.split(command, comments=True)[1:]) == 0
    assert {"plan.html", "report.html", "report.png"} <= {path.name for path in Path().iterdir()}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
