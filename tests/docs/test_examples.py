"""Runs the Python in the manual. The scripts of examples/ are run beside the code they show."""

import os
import re
import shlex
import subprocess
import sys
import warnings

import pytest
import torch

import shoal
from tests.support import ROOT, commands, ranks, small_models
from tests.support.manual import PAGES, blocks

TUTORIAL = ROOT / "docs/tutorial.md"
EXAMPLES = {
    f"{page.stem}-{number}": code
    for page in PAGES
    for number, code in enumerate(blocks(page, "python"), 1)
    if page != TUTORIAL and not code.startswith("--8<--")
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("model")
    small_models.llama(257).save_pretrained(path)
    small_models.byte_tokenizer().save_pretrained(path)
    return path


def run(code, directory, folder=None):
    """Gives the code the names that the manual's first page promises."""
    os.chdir(directory)
    os.environ["OMP_NUM_THREADS"] = "1"  # As launchers do.
    warnings.filterwarnings("ignore", ".*pin_memory")  # The Trainer's default, without a GPU.
    torch.manual_seed(0)
    model = small_models.llama()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    dataset = [{"input_ids": row, "labels": row} for row in torch.randint(20, (32, 8))]
    names = {"torch": torch, "shoal": shoal, "folder": folder}
    names |= {"model": model, "optimizer": optimizer, "dataset": dataset}
    if "engine." in code and not re.search(r"^engine\b.* = ", code, re.MULTILINE):
        names["engine"] = shoal.Engine(model, optimizer)
    exec(code, names)
    return names


@pytest.mark.medium
@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_runs_on_two_ranks(name, tmp_path, folder):
    code = EXAMPLES[name]
    assert ranks.run(lambda rank: bool(run(code, tmp_path, folder)), 2) == [True, True]


def test_the_readmes_example_trains_once_however_often_it_is_run(tmp_path):
    def train(rank):
        engine = run(EXAMPLES["README-1"], tmp_path)["engine"]
        return engine.step_count, engine.state_dict()

    first, second = ranks.run(train, 2)[0], ranks.run(train, 3)[0]
    assert first[0] == second[0] == 2
    torch.testing.assert_close(second[1], first[1], atol=0, rtol=0)


@pytest.mark.slow
def test_the_tutorials_commands_print_what_it_shows(tmp_path):
    for code in blocks(TUTORIAL, "python"):
        (tmp_path / code.split()[1]).write_text(code)  # Each begins with "# name.py".
    transcripts = "".join(blocks(TUTORIAL, "console")).split("$ ")[1:]
    assert transcripts
    for transcript in transcripts:
        line, shown = transcript.split("\n", 1)
        program, *arguments = shlex.split(line)
        command = [*{"python": [sys.executable], "shoal": commands.SHOAL}[program], *arguments]
        options = {"cwd": tmp_path, "env": commands.ENVIRONMENT, "timeout": 100}
        result = subprocess.run(command, capture_output=True, text=True, **options)
        assert (result.returncode, result.stdout) == (0, shown), result.stderr
