"""Every example in the manual runs, and every link in it leads somewhere."""

import re
import shlex
import shutil
from pathlib import Path

import pytest
from matplotlib import pyplot

import jqr
from jqr.cli import run

ROOT = Path(__file__).parents[1]
PAGES = {page.name: page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}


def blocks(name, language):
    return re.findall(rf"```{language}\n(.*?)```", PAGES[name].read_text(), re.DOTALL)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    yield
    pyplot.close("all")


def page(name):
    compiles_long = name in ("additive.md", "jax.md", "precision.md")
    return pytest.param(name, marks=[pytest.mark.slow] if compiles_long else [])


@pytest.mark.parametrize("name", [page(name) for name in PAGES if blocks(name, "python")])
def test_python_examples(name, folder):
    exec(compile("\n".join(blocks(name, "python")), name, "exec"), {})


def test_commands(folder):
    commands = "".join(blocks("command-line.md", "sh"))
    assert [run(shlex.split(line)[1:]) for line in commands.splitlines()] == [0] * 5


@pytest.mark.parametrize("name", PAGES)
def test_links(name):
    targets = re.findall(r"\]\((?!http)([^)#]+)", PAGES[name].read_text())
    assert [target for target in targets if not (PAGES[name].parent / target).exists()] == []


def test_the_reference_has_every_public_name():
    assert [name for name in jqr.__all__ if f"jqr.{name}" not in PAGES["api.md"].read_text()] == []
