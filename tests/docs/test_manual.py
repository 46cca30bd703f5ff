"""The manual's links, commands and first example."""

import re
import shlex

import pytest
import torch
import typer.main

from shoal.cli import app
from tests.support import ROOT, ranks, small_models

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def anchors(page):
    titles = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title).replace(" ", "-").lower() for title in titles}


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


def test_the_readmes_example_trains_once_however_often_it_is_run(tmp_path):
    example = blocks(ROOT / "README.md", "python")[0].replace('"run"', repr(str(tmp_path)))

    def run(rank):
        torch.manual_seed(0)
        dataset = [{"input_ids": row, "labels": row} for row in torch.randint(20, (32, 8))]
        names = {"model": small_models.llama(), "dataset": dataset}
        exec(example, names)
        return names["engine"].step_count, names["engine"].state_dict()

    first, second = ranks.run(run, 2)[0], ranks.run(run, 3)[0]
    assert first[0] == second[0] == 2
    torch.testing.assert_close(second[1], first[1], atol=0, rtol=0)
