"""`shoal train` follows the planner where the user has chosen nothing."""

import re
import socket
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import yaml
from safetensors.torch import load_file

from shoal.diagnostics.planner import machine, memory, report
from shoal.launch.outcome import Outcome
from shoal.launch.rendezvous import Rendezvous
from shoal.recipes.train import checkpoints, fallback, layout
from tests.support import recipes

pytestmark = pytest.mark.cpu_only


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = recipes.save_model(tmp_path_factory.mktemp("model"))
    (folder / "fox.txt").write_text(recipes.TEXT)
    return folder


@pytest.fixture
def options(model, tmp_path):
    sizes = ["--seq-len", 64, "--steps", 3, "--batch-size", 16, "-n", 2, "--eval-samples", 0]
    return ["--model", model, "--data", model / "fox.txt", "--output", tmp_path / "out", *sizes]


@pytest.fixture
def limit_memory(monkeypatch):
    """To so many kB beside the processes."""
    monkeypatch.setattr(memory, "PROCESS_BYTES", 0)
    monkeypatch.setattr(report, "describe_bytes", lambda size: f"{size / 1e3:.1f} kB")
    return lambda kb: monkeypatch.setattr(machine, "available_memory", lambda: kb * 1e3)


def needed(*options):
    said = recipes.train(*options, "--preview")
    return float(re.search(r"Estimated memory: (\S+) kB", said)[1])


def have_same_bits(*folders):
    first, second = (load_file(each / "model.safetensors") for each in folders)
    return all(torch.equal(first[name], second[name]) for name in first)


@pytest.mark.medium
def test_a_run_that_does_not_fit_keeps_its_bits_if_it_can(options, limit_memory, tmp_path):
    options += ["--offload", "none", "--micro-batch-size", 4]
    assert "planner" not in recipes.train(*options, "--output", tmp_path / "usual")
    limit_memory(0.99 * needed(*options))
    assert "The planner adds --activation-checkpointing, which needs" in recipes.train(*options)
    assert have_same_bits(tmp_path / "usual", tmp_path / "out")


@pytest.mark.medium
def test_a_resumed_run_keeps_the_choices_that_decide_its_bits(
    options, limit_memory, tmp_path, monkeypatch, caplog
):
    options += ["--offload", "none", "--no-activation-checkpointing", "--save-every", 1]
    limit_memory(0.99 * needed(*options))
    monkeypatch.setattr(recipes, "Outcome", partial(Outcome, is_out_of_memory=True))
    code, said = recipes.attempt(*options, killed_at=2)
    added = re.search(r"The planner adds (.*), which needs", said)[1].split()
    assert "The nearest layout that fits has --" in caplog.text
    assert code and set(added) & {"--sequence-parallel", "--tensor-parallel", "--pipeline-parallel"}

    limit_memory(1e7)
    monkeypatch.setattr(recipes, "Outcome", Outcome)
    assert "Resuming from step 1" in recipes.train(*options)
    recipes.train(*options, *added, "--output", tmp_path / "typed")
    assert have_same_bits(tmp_path / "typed", tmp_path / "out")
    written = yaml.safe_load((tmp_path / "out/recipe.yaml").read_text())
    assert written[added[0][2:]] == int(added[1])


@pytest.mark.medium
def test_a_rescued_run_resumes_in_any_memory_and_a_typed_degree_is_recorded(
    options, limit_memory, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    options += ["--offload", "none", "--no-activation-checkpointing", "--save-every", 1]
    limit_memory(0.99 * needed(*options))
    added = re.search(r"adds (\S+)", recipes.attempt(*options, killed_at=2).said)[1]
    saved = tmp_path / "out/checkpoints"
    recipe = SimpleNamespace(identity=checkpoints.saved_identity(saved))
    saved.rename(fallback.list_folders(recipe)[1])

    limit_memory(1e7)
    assert f"has the planner's {added} 2" in recipes.refusal(*options, "-n", 1)
    assert "Resuming from step 1" in recipes.train(*options, added, 1)
    assert yaml.safe_load((tmp_path / "out/recipe.yaml").read_text())[added[2:]] == 1


@pytest.mark.medium
def test_the_advice_after_a_failure_needs_what_it_says(options, limit_memory, monkeypatch, caplog):
    options += ["--micro-batch-size", 8]
    limit_memory(0.99 * needed(*options))
    failed = needed(*options)
    monkeypatch.setattr(recipes, "Outcome", partial(Outcome, is_out_of_memory=True))
    assert "The planner adds" in recipes.attempt(*options, killed_at=1).said
    advice, size = re.search(r"that fits has (.*), and needs (\S+) kB", caplog.text).groups()
    assert needed(*options, *advice.split()) == float(size) < failed


def test_offload_to_the_host_saves_no_memory_on_cpus(options, limit_memory):
    assert needed(*options, "--offload", "all") == needed(*options) > 0


def test_a_degree_that_the_model_refuses_is_named_before_the_run(options):
    said = recipes.refusal(*options, "-n", 8, "--sequence-parallel", 8, "--preview")
    assert "sequence_parallel can be 4 at most" in said


def test_a_typed_stage_stays_on_several_hosts(options, monkeypatch):
    slow = replace(machine.describe_machine(2), network=1e5)
    monkeypatch.setattr(layout, "describe_machine", lambda _: slow)
    hosts = "--hosts", 2, "--rendezvous", "127.0.0.1:29871"
    said = recipes.train(*options, *hosts, "--stage", 1, "--preview")
    assert "The planner adds --replicas 2, which" in said


def test_what_was_typed_stays_and_the_nearest_layout_is_named(options, limit_memory):
    options += ["--offload", "none", "--no-activation-checkpointing", "--micro-batch-size", 8]
    options += [
        word for axis in ("tensor", "sequence", "pipeline") for word in (f"--{axis}-parallel", 1)
    ]
    limit_memory(0.9 * needed(*options))
    said = recipes.train(*options, "--preview")
    assert "The planner adds" not in said
    nearest = re.search(r"out of memory. The nearest layout that fits has (.*), and needs", said)[1]
    assert "out of memory" not in recipes.train(*options, *nearest.split(), "--preview")


@pytest.mark.medium
def test_a_pipeline_takes_the_fastest_schedule_and_keeps_its_bits(options, tmp_path, monkeypatch):
    slow = replace(machine.describe_machine(2), compute=1e6)
    monkeypatch.setattr(layout, "describe_machine", lambda _: slow)
    options += ["--pipeline-parallel", 2, "--micro-batch-size", 8]
    typed = "--pipeline-schedule", "1f1b", "--output", tmp_path / "typed"
    assert "planner" not in recipes.train(*options, *typed)
    assert "The planner adds --pipeline-schedule zero_bubble" in recipes.train(*options)
    assert have_same_bits(tmp_path / "typed", tmp_path / "out")


def test_a_config_takes_the_place_of_stage_and_offload(options, tmp_path):
    (config := tmp_path / "ds.json").write_text("{}")
    assert "the place of --stage" in recipes.refusal(*options, "--config", config, "--stage", 2)


def test_gpus_with_room_take_a_stage_that_sends_less(options, monkeypatch):
    gpus = replace(machine.describe_machine(2), on_gpu=True, memory=80e9, link=1e6)
    monkeypatch.setattr(layout, "describe_machine", lambda _: gpus)
    assert "The planner adds --stage 1, which should be" in recipes.train(*options, "--preview")
    assert "The planner" not in recipes.train(*options, "--preview", "--stage", 3)


@pytest.mark.parametrize(("counts", "expected"), [((2, 2), {"stage": 2}), ((2, 1), {})])
def test_like_hosts_follow_the_first(counts, expected):
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"
    hosts, choices = (
        [Rendezvous(2, address) for _ in counts],
        [partial(dict, stage=n) for n in (2, 1)],
    )
    with ThreadPoolExecutor() as pool:
        agreed = pool.map(layout.agree_on_changes, choices, counts, hosts, timeout=60)
        assert list(agreed) == [expected] * 2
