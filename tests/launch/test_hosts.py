"""Jobs on several hosts, and jobs that Slurm or MPI starts."""

import os
import signal
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor, wait

import pytest
import torch
from transformers import AutoModelForCausalLM

import shoal
from shoal.checkpoint.export import live_model
from shoal.checkpoint.format import model_folder
from shoal.comm.control import bootstrap
from shoal.launch import rendezvous, restarts
from shoal.launch.restarts import RestartHandler
from shoal.system.schedulers import find_task, first_host
from tests.support import groups, ranks, small_models, toys
from tests.support.commands import SHOAL, on_hosts, printed, write
from tests.support.namespaces import FIRST
from tests.support.recipes import TEXT
from tests.support.schedulers import mpirun, srun

SCRIPT = """
import hashlib, os, sys, torch, shoal
torch.set_num_threads(1)
torch.manual_seed(0)
model = torch.nn.Sequential(*(torch.nn.Linear(40, 40) for _ in range(3)))
engine = shoal.Engine(model, torch.optim.AdamW(model.parameters()), shoal.Config(device="cpu"))
for micro_batches in engine.batches(torch.randn(24, 40), 8, 2):
    for batch in micro_batches:
        engine.backward(model(batch).square().mean())
    if sys.argv[1:] == [str(engine.rank)]:
        raise ValueError("bad sample")
    engine.step()
weights = b"".join(value.numpy().tobytes() for value in engine.state_dict().values())
print(engine.world_size, os.environ.get("LOCAL_RANK"), hashlib.md5(weights).hexdigest())
"""


@pytest.fixture(scope="module")
def script(tmp_path_factory):
    return write(tmp_path_factory.mktemp("script"), SCRIPT)


@pytest.fixture(scope="module")
def digest(script):
    return printed(on_hosts((0, [sys.executable, script], {})))[0][2]


@pytest.mark.slow
def test_shoal_run_on_two_hosts(script, digest):
    def command(count):
        return [*SHOAL, "run", "-n", count, "--hosts", 2, "--rendezvous", FIRST, script]

    results = on_hosts((1, command(1), {}), (0, command(2), {}))
    assert printed(results) == [["3", local_rank, digest] for local_rank in "001"]


@pytest.mark.slow
def test_an_error_on_one_host_is_shown_on_both(script):
    command = [*SHOAL, "run", "-n", 1, "--hosts", 2, "--rendezvous", f"{FIRST}:4000", script, 1]
    (first_code, _, first), (second_code, _, second) = on_hosts((0, command, {}), (1, command, {}))
    assert first_code == second_code == 1
    assert "Rank 1 (pid" in first and "raised ValueError: bad sample" in first
    assert "Rank 1 failed:\nTraceback" in second


@pytest.mark.sweep(ci_stride=3)
@pytest.mark.slow
@pytest.mark.parametrize(
    ("scheduler", "start"),
    [(srun, [sys.executable]), (mpirun, [sys.executable]), (srun, [*SHOAL, "run"])],
    ids=["srun python", "mpirun python", "srun shoal run"],
)
def test_a_scheduler_starts_a_task_for_each_rank(scheduler, start, script, digest):
    tasks = [(r // 2, [*start, script], scheduler(r, 3, r % 2, hosts=2)) for r in range(3)]
    assert printed(on_hosts(*tasks)) == [["3", local_rank, digest] for local_rank in "001"]


@pytest.mark.sweep(ci_stride=2)
@pytest.mark.slow
@pytest.mark.parametrize(
    "start", [[sys.executable], [*SHOAL, "run", "-n", 1]], ids=["python", "run"]
)
def test_a_first_host_whose_name_it_resolves_to_loopback(start, script, digest, tmp_path):
    """As Debian and Ubuntu set up /etc/hosts."""
    tasks = []
    for rank, address in enumerate(["127.0.1.1", FIRST]):
        (hosts := tmp_path / str(rank)).write_text(f"127.0.0.1 localhost\n{address} node1\n")
        setup = f'hostname node{rank + 1} && mount --bind {hosts} /etc/hosts && exec "$@"'
        command = ["unshare", "--uts", "sh", "-c", setup, "sh", *start, script]
        tasks.append((rank, command, srun(rank, 2, 0, hosts=2) | {"MASTER_ADDR": "node1"}))
    assert printed(on_hosts(*tasks)) == [["2", "0", digest]] * 2


@pytest.mark.parametrize(
    ("hosts", "first"),
    [("a", "a"), ("a1,b", "a1"), ("gpu[07,09-12],b", "gpu07"), ("r[1-2]-n[3-4],x[5]", "r1-n3")],
)
def test_slurms_lists_of_hosts(hosts, first):
    assert first_host(hosts) == first


def test_scheduler_variables():
    assert find_task({"SLURM_PROCID": "0", "SLURM_NTASKS": "8"}) is None, "a batch script"
    task = {"OMPI_COMM_WORLD_RANK": "1", "OMPI_COMM_WORLD_SIZE": "2"}
    on_one_host = find_task(task | {"OMPI_COMM_WORLD_LOCAL_SIZE": "2", "MASTER_PORT": "77"})
    assert on_one_host.rendezvous_address() == ("127.0.0.1", 77)
    with pytest.raises(shoal.ConfigError, match="Give every rank MASTER_ADDR"):
        find_task(task).rendezvous_address()
    daemons = {"SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "1", "SLURM_STEP_NODELIST": "b"}
    in_slurm = find_task(task | daemons | {"SLURM_JOB_NODELIST": "a,b"})
    assert (in_slurm.rank, in_slurm.rendezvous_address()[0]) == (1, "a")


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return f"127.0.0.1:{free.getsockname()[1]}"


def test_the_first_host_does_not_start_before_the_others_have_their_ranks():
    address = free_address()
    first, second = (RestartHandler(rendezvous.Rendezvous(2, address)) for _ in range(2))
    with ThreadPoolExecutor() as pool:
        joined = pool.map(RestartHandler.next_rendezvous, (first, second))
        assert [each.rank for each in joined] == [0, 1]
        start = pool.submit(first.confirm, 0, 2)
        assert not wait([start], 0.3).done
        second.confirm(1, 2)
        start.result(10)


@pytest.mark.parametrize(
    ("name", "value", "words"),
    [("RANK", "", "RANK is not set"), ("RANK", "2", "no rank 2 of 2"), ("MASTER_PORT", "x", "'x'")],
)
def test_variables_that_describe_no_job(monkeypatch, name, value, words):
    usual = {"RANK": "0", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "4000"}
    for item in (usual | {name: value}).items():
        monkeypatch.setenv(*item)
    with pytest.raises(shoal.ConfigError, match=f"{words}.*Start the script with `shoal run`"):
        bootstrap._start_process_group(1)


def test_rendezvous_errors_name_their_cause(monkeypatch):
    monkeypatch.setattr(restarts, "JOIN_TIMEOUT", 0.5)
    first = rendezvous.Rendezvous(3, address := free_address())
    mistakes = {
        "needs --rendezvous": lambda: rendezvous.Rendezvous(2),
        "Give --hosts too": lambda: rendezvous.Rendezvous(None, address),
        "takes HOST or HOST:PORT": lambda: rendezvous.Rendezvous(2, "tcp://a:1"),
        "is for 3 hosts": lambda: RestartHandler(rendezvous.Rendezvous(2, address)),
        "2 of the 3 hosts did not join": lambda: RestartHandler(first).next_rendezvous(),
        "Give --max-restarts too": lambda: rendezvous.Rendezvous(2, address, 0, 2),
        "has only 2": lambda: rendezvous.Rendezvous(2, address, 1, 3),
    }
    for words, mistake in mistakes.items():
        with pytest.raises(shoal.ConfigError, match=words):
            mistake()


@pytest.mark.sweep
@pytest.mark.parametrize("fault", ["killed", "unplugged", "raises in backward"])
@pytest.mark.slow
def test_a_lost_host_is_an_error_on_every_other_rank(fault):
    def train(rank):
        model, engine = toys.start(timeout=4)
        toys.take_step(model, engine)

        def fail(_):
            if fault == "killed":
                os.kill(os.getpid(), signal.SIGKILL)
            if fault == "unplugged":
                return groups.ip("link set eth0 down")
            sys.excepthook(ValueError, ValueError("bad gradient"), None)
            return time.sleep(60)

        if rank == 2:
            model.blocks[1].up.weight.register_hook(fail)
        toys.take_step(model, engine)

    try:
        with groups.in_group(train, "001") as (joined, size), ranks.Job(joined, size) as job:
            for rank in (0, 1):
                error = job.result(rank, 40).error
                assert isinstance(error, shoal.RankFailure) and error.ranks == [2], error
                words = {"killed": "died", "unplugged": "its host does not answer"}
                assert words.get(fault, "raised ValueError: bad gradient") in str(error)
    finally:
        groups.plug_in()


@pytest.mark.exhaustive
@pytest.mark.sweep
@pytest.mark.slow
@pytest.mark.parametrize("options", [[], ["--lora-rank", 4, "--precision", "fp16"]], ids=str)
def test_shoal_train_gives_the_same_model_on_two_hosts(options, tmp_path):
    small_models.llama(vocabulary=257, attention_dropout=0.1).save_pretrained(tmp_path / "model")
    small_models.byte_tokenizer().save_pretrained(tmp_path / "model")
    (tmp_path / "fox.txt").write_text(TEXT)
    usual = [
        *SHOAL,
        "train",
        "--model",
        tmp_path / "model",
        "--data",
        tmp_path / "fox.txt",
        *options,
    ]
    usual += ["--seq-len", 32, "--steps", 6, "--lr", 0.01, "--threads", 1, "-n", 1, "--output"]
    spread = [*usual, tmp_path / "spread", "--hosts", 2, "--rendezvous", FIRST]
    printed(on_hosts((0, spread, {}), (1, spread, {}), (2, [*usual, tmp_path / "alone"], {})))
    spread, alone, before = (
        AutoModelForCausalLM.from_pretrained(tmp_path / name).state_dict()
        for name in ("spread", "alone", "model")
    )
    toys.assert_same_tensors(spread, alone)
    name = "model.layers.0.mlp.up_proj.weight"
    assert (spread[name] - before[name]).abs().max() > 1e-3


def test_a_sharded_model_is_exported_in_parts_with_its_adapter_merged(tmp_path):
    def save(rank):
        model_folder.FILE_BYTES = 20_000
        model, _engine = toys.start(
            lambda: small_models.with_lora(small_models.llama()), placement="partitioned"
        )
        if rank == 0:
            live_model.export(model, tmp_path)
            return model(input_ids=toys.sentences(2)).logits.detach()
        return None

    expected = ranks.run(save, 2)[0]
    assert len(list(tmp_path.glob("model-*.safetensors"))) > 2
    merged = AutoModelForCausalLM.from_pretrained(tmp_path)
    torch.testing.assert_close(merged(input_ids=toys.sentences(2)).logits, expected)
