"""What a DeepSpeed config asks to be printed and recorded."""

import csv
import io
import re
import sys
from contextlib import redirect_stdout
from unittest import mock

import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn

import shoal.compat.deepspeed as deepspeed
from shoal import ConfigError
from shoal.compat import hf
from tests.support import ranks, trainers

CONFIG = {"train_batch_size": 8, "gradient_accumulation_steps": 2}
CONFIG["optimizer"] = {"type": "SGD", "params": {"lr": 0.01}}


def train(rank, **config):
    """What it printed, and this rank's mean loss in each step."""
    torch.manual_seed(rank)
    model, losses = nn.Sequential(nn.Linear(50, 60), nn.Linear(60, 1)), []
    with redirect_stdout(printed := io.StringIO()):
        engine = deepspeed.initialize(model=model, config=CONFIG | config)[0]
        for _ in range(8):
            engine.backward(loss := engine(torch.randn(2, 50)).square().mean())
            engine.step()
            losses.append(loss.item())
    return printed.getvalue(), torch.tensor(losses).view(4, 2).mean(1)


def test_progress_times_and_flops_are_printed_by_rank_0():
    config = {"steps_per_print": 2, "wall_clock_breakdown": True}
    config["flops_profiler"] = {"enabled": True, "profile_step": 1}
    (printed, _), (others, _) = ranks.run(lambda rank: train(rank, **config), 2)
    assert re.findall(r"step=(\d), skipped=0, lr=\[0.01\]", printed) == ["2", "4"] and not others
    times = re.findall(r"time \(ms\) \| fwd: (\S+) \| bwd: (\S+) \| step: (\S+)", printed)
    assert len(times) == 4 and all(float(each) > 0 for row in times for each in row)
    assert printed.count("FLOPs profile") == 1 and "Each module" in printed


def test_the_monitors_get_the_loss_by_the_number_of_samples(tmp_path):
    def monitored(rank):
        sys.modules["wandb"] = wandb = mock.Mock()
        where = {"enabled": True, "output_path": str(tmp_path), "job_name": "job"}
        config = {"tensorboard": where, "csv_monitor": where}
        _, losses = train(rank, wandb={"enabled": True, "project": "mine"}, **config)
        sent = [(c.kwargs["step"], c.args[0]) for c in wandb.init.return_value.log.call_args_list]
        return losses, [[step, each[name]] for step, each in sent if name in each]

    name = "Train/Samples/train_loss"
    (first, sent), (second, none) = ranks.run(monitored, 2)
    expected = torch.stack([8 * torch.arange(1, 5), (first + second) / 2], 1)
    header, *rows = csv.reader((tmp_path / "job/Train_Samples_train_loss.csv").open())
    board = EventAccumulator(str(tmp_path / "job")).Reload().Scalars(name)
    assert header == ["step", "train_loss"] and not none
    for found in (
        sent,
        [list(map(float, row)) for row in rows],
        [[e.step, e.value] for e in board],
    ):
        torch.testing.assert_close(torch.tensor(found), expected)


def test_a_monitor_that_cannot_start_is_named_on_every_rank(tmp_path):
    (tmp_path / "file").touch()
    config = {"csv_monitor": {"enabled": True, "output_path": str(tmp_path / "file")}}
    for error in ranks.errors(lambda rank: train(rank, **config), 2):
        assert isinstance(error, ConfigError) and "csv_monitor.output_path" in str(error)


def test_a_trainer_counts_the_samples_of_all_ranks(tmp_path):
    config = {"csv_monitor": {"enabled": True, "output_path": str(tmp_path), "job_name": "job"}}
    trainers.train(hf, tmp_path, 2, deepspeed=config, max_steps=2)
    _, *rows = csv.reader((tmp_path / "job/Train_Samples_lr.csv").open())
    assert [int(row[0]) for row in rows] == [trainers.BATCH, 2 * trainers.BATCH]
