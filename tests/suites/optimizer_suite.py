"""Other packages' optimizers, sharded, against one process. `make optimizer-suite` runs it."""

import importlib
import importlib.util
import sys
import warnings
from unittest import mock

import pytest
import torch

import shoal
from shoal.optim import registry
from shoal.optim.wrapper import Needs
from tests.support import loops, ranks, toys

KINDS = [
    *(f"timm.optim.{name}" for name in registry.PER_PARAMETER["timm"].split()),
    *(f"schedulefree.{name}" for name in registry.PER_PARAMETER["schedulefree"].split()),
    *(f"torchao.optim.{name}" for name in ("AdamW8bit", "AdamW4bit", "_AdamW")),
    *(f"bitsandbytes.optim.{name}" for name in ("AdamW", "AdamW8bit", "Lion8bit", "PytorchLARS")),
    "transformers.optimization.Adafactor",
]


def start(path):
    warnings.simplefilter("ignore")
    torch.compiler.set_stance("force_eager")
    # Timm's models need torchvision, and its optimizers do not.
    sys.modules["timm"] = importlib.util.module_from_spec(importlib.util.find_spec("timm"))
    sys.modules["timm.models"] = mock.Mock()
    module, _, name = path.rpartition(".")
    torch.manual_seed(0)
    toys.WIDTH = 64  # The quantized ones leave small tensors in fp32.
    model, options = toys.Net(), {"relative_step": False} if "transformers" in path else {}
    options |= {"momentum": 0.9} if "LARS" in path else {}
    optimizer = getattr(importlib.import_module(module), name)(model.parameters(), 1e-3, **options)
    getattr(optimizer, "train", int)()
    return model, optimizer


def train(model, optimizer, steps, parts):
    for step in steps:
        for part in parts:
            (model(toys.sentences(2, seed=10 * step + part)) / len(parts)).backward()
        optimizer.step()
        optimizer.zero_grad()


def for_evaluation(model, optimizer):
    getattr(optimizer, "eval", int)()
    return loops.through_a_file(model.state_dict())


@pytest.mark.parametrize("path", KINDS)
def test_it_is_sharded_and_trains_and_resumes_as_in_one_process(path, placement, tmp_path):
    def alone(rank):
        train(*(started := start(path)), range(4), [0, 1])
        return for_evaluation(*started)

    def sharded(rank):
        model, optimizer = start(path)
        assert registry.traits_of(optimizer).needs is not Needs.EVERYTHING
        engine = shoal.Engine(model, optimizer)
        train(model, optimizer, range(2), [rank])
        engine.save(tmp_path)
        engine.close()
        engine = shoal.Engine(*(started := start(path)))
        engine.load(tmp_path)
        train(*started, range(2, 4), [rank])
        return for_evaluation(*started)

    (expected,) = ranks.run(alone, 1)
    for actual in ranks.run(sharded, 2):
        torch.testing.assert_close(actual, expected, atol=1e-6, rtol=0)
