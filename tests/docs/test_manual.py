"""The manual's links, commands and names."""

import re
import shlex

import pytest
import typer.main

import shoal
from shoal.cli import app
from tests.support import ROOT
from tests.support.manual import MANUAL, PAGES, blocks

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def titles(page):
    return re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)


def anchors(page):
    return {re.sub(r"[^\w -]", "", title).replace(" ", "-").lower() for title in titles(page)}


@each_page
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


@each_page
def test_make_has_the_targets(page):
    rules = re.findall(r"^([\w%-]+):(?!=)", (ROOT / "Makefile").read_text(), re.MULTILINE)
    for target in re.findall(r"(?:^|`)make ([a-z][\w.-]*)", page.read_text(), re.MULTILINE):
        assert any(re.fullmatch(rule.replace("%", ".+"), target) for rule in rules), target


@each_page
def test_commands_have_the_options(page):
    for line in re.findall(r"^shoal (.*)", "".join(blocks(page, "sh")), re.MULTILINE):
        command, words = typer.main.get_command(app), shlex.split(line, comments=True)
        while hasattr(command, "commands"):
            command = command.commands[words.pop(0)]
        known = {name for option in command.params for name in option.opts}
        for word in words:
            if word.endswith(".py"):  # What follows is the script's.
                break
            assert word in known or not word.startswith("-"), line


@pytest.mark.parametrize(
    "term",
    [
        *("gradient accumulation", "mixed precision", "data parallel", "deterministic"),
        *("multi-node", "activation checkpointing", "out of memory", "resume"),
    ],
)
def test_what_readers_search_for_is_in_a_heading(term):
    assert any(term in title.lower() for page in MANUAL for title in titles(page))


def test_the_api_page_has_every_public_name():
    listed = re.findall(r"^::: (.*)", (ROOT / "docs/reference/api.md").read_text(), re.MULTILINE)
    modules = shoal, shoal.optim, shoal.symmetric
    assert {f"{each.__name__}.{name}" for each in modules for name in each.__all__} <= {*listed}


@pytest.mark.parametrize("page", ["docs/architecture.md", "CONTRIBUTING.md"])
def test_the_files_that_a_page_names_exist(page):
    paths = re.findall(r"`([\w/]+(?:/|\.py|\.h|\.cpp))`", (ROOT / page).read_text())
    bases = ROOT, ROOT / "src/shoal"
    missing = {path for path in paths if not any((base / path).exists() for base in bases)}
    assert paths and missing <= {"build/", "__init__.py"}
